"""What the sampler keeps of each agent between selections: its picks, and samples of its traffic."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

from sqlalchemy import Connection, case, func, select

from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import examples, findings, memories, reference_samples, selections
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, ReferenceSample
from otel_eval_forwarder.sampling.choice import Choice
from otel_eval_forwarder.sampling.farthest_first import forget
from otel_eval_forwarder.sampling.learner import MOST_LABELLED, Labelled
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.agents import split_version

REFERENCE_TURNS = 2048
"""Kept of each agent's newest samples: enough to size a kind of request that is 1% of the traffic."""

OF_CONVERSATIONS = " [conversations]"

# A skipped or errored score says nothing of the turn.
_JUDGED = examples.join(
    verdicts,
    (verdicts.c.turn_id == examples.c.turn_id) & verdicts.c.verdict.in_([Verdict.PASS, Verdict.FAIL]),
)
_FAILED = case((verdicts.c.verdict == Verdict.FAIL, 1.0), else_=0.0)


def sampler_key(agent: str, level: Level) -> str:
    """The key of what is learned from an agent's subjects of one level. It reads as a family of its own."""
    return agent if level is Level.TURN else agent + OF_CONVERSATIONS


def memory_of(db: Connection, agent: str) -> bytes:
    return db.scalar(select(memories.c.record).where(memories.c.agent == agent)) or b""


def labelled_of(db: Connection, family: str) -> list[Labelled]:
    """The judged picks of all the agent's versions, newest first."""
    query = (
        select(examples.c.record, func.avg(_FAILED))
        .select_from(_JUDGED)
        .where(examples.c.family == family)
        .group_by(examples.c.turn_id)
        .order_by(examples.c.chosen_at.desc(), examples.c.turn_id)
    )
    return [Labelled(Candidate.FromString(record), float(failed)) for record, failed in db.execute(query)]


def verdict_stamps(db: Connection, most: int) -> dict[str, tuple[object, ...]]:
    """For the families judged last, a value that changes when their labelled turns do."""
    latest = func.max(verdicts.c.changed_at)
    query = select(examples.c.family, latest, func.count(), func.sum(_FAILED)).select_from(_JUDGED)
    rows = db.execute(query.group_by(examples.c.family).order_by(latest.desc()).limit(most))
    return {family: tuple(stamp) for family, *stamp in rows}


def reference_samples_of(
    db: Connection, agents: Collection[str]
) -> list[tuple[str, str, float, ReferenceSample]]:
    """Each with its selection's ID, agent and time, newest first."""
    query = select(reference_samples).where(reference_samples.c.agent.in_(agents))
    rows = db.execute(query.order_by(reference_samples.c.chosen_at.desc()))
    return [(r.selection_id, r.agent, r.chosen_at, ReferenceSample.FromString(r.record)) for r in rows]


def record_choice(db: Connection, agent: str, selection_id: str, choice: Choice, now: float) -> None:
    if choice.picked:
        values = {"updated_at": now, "record": choice.memory}
        remember = insert(db, memories).values(agent=agent, **values)
        db.execute(remember.on_conflict_do_update(index_elements=["agent"], set_=values))
        record_examples(db, agent, choice.picked, now)
    if choice.reference.turns:
        _record_reference(db, agent, selection_id, choice.reference, now)


def record_examples(db: Connection, agent: str, turns: Sequence[Candidate], now: float) -> None:
    """Picks whose verdicts are to be learned from. The family's oldest make room."""
    family = split_version(agent)[0]
    rows = [{"turn_id": turn.turn_id.hex(), "record": turn.SerializeToString()} for turn in turns]
    add = insert(db, examples).values(agent=agent, family=family, chosen_at=now)
    db.execute(add.on_conflict_do_nothing(), rows)
    own = select(examples.c.turn_id).where(examples.c.family == family)
    oldest = own.order_by(examples.c.chosen_at.desc(), examples.c.turn_id).offset(MOST_LABELLED)
    db.execute(examples.delete().where(examples.c.turn_id.in_(oldest)))


def _record_reference(
    db: Connection, agent: str, selection_id: str, sample: ReferenceSample, now: float
) -> None:
    table = reference_samples
    own = select(table.c.selection_id, table.c.turns).where(table.c.agent == agent)
    earlier = db.execute(own.order_by(table.c.chosen_at.desc())).all()
    totals = accumulate(row.turns for row in earlier)
    room = REFERENCE_TURNS - len(sample.turns)
    for some in chunks(
        [row.selection_id for row, total in zip(earlier, totals, strict=True) if total > room]
    ):
        db.execute(table.delete().where(table.c.selection_id.in_(some)))
    values = {"chosen_at": now, "turns": len(sample.turns), "record": sample.SerializeToString()}
    db.execute(table.insert().values(selection_id=selection_id, agent=agent, **values))


def erase(db: Connection, erased: Callable[[Candidate], bool]) -> None:
    with db.execute(select(examples.c.turn_id, examples.c.record).execution_options(yield_per=500)) as rows:
        found = [turn_id for turn_id, record in rows if erased(Candidate.FromString(record))]
    for some in chunks(found):
        db.execute(examples.delete().where(examples.c.turn_id.in_(some)))

    def thinned(record: bytes) -> bytes:
        sample = ReferenceSample.FromString(record)
        kept = [turn for turn in sample.turns if not erased(turn)]
        return ReferenceSample(valid=sample.valid, turns=kept).SerializeToString()

    rewrites = {
        memories: lambda record: forget(record, erased),
        reference_samples: thinned,
        findings: thinned,
    }
    for table, rewrite in rewrites.items():
        (key,) = table.primary_key
        for value in db.scalars(select(key)).all():
            record = db.execute(select(table.c.record).where(key == value)).scalar_one()
            if (rewritten := rewrite(record)) != record:
                db.execute(table.update().where(key == value).values(record=rewritten))


def erase_agents(db: Connection, covers: Callable[[str], bool]) -> None:
    for table in (memories, examples, reference_samples):
        for some in chunks(
            [
                key
                for key in db.scalars(select(table.c.agent).distinct())
                if covers(key.removesuffix(OF_CONVERSATIONS))
            ]
        ):
            db.execute(table.delete().where(table.c.agent.in_(some)))
    keys = db.scalars(select(selections.c.agent).distinct())
    for some in chunks(list({split_version(key)[0] for key in keys if covers(key)})):
        db.execute(findings.update().where(findings.c.agent.in_(some)).values(record=b""))
