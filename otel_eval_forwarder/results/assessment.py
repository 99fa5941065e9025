"""Brings each agent's findings and its comparison of versions up to date with the ledger.

An agent's `basis` sums up what they were made from. Whoever sees that it has changed assesses the agent
again, and stores the result only if nobody else has done so meanwhile.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection, func, select
from xxhash import xxh3_64_hexdigest

from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.findings import (
    erase_labels,
    load_findings,
    save_assessment,
    save_finding,
    save_standing,
)
from otel_eval_forwarder.ledger.learning import REFERENCE_TURNS
from otel_eval_forwarder.ledger.states import JobState, Verdict
from otel_eval_forwarder.ledger.tables import (
    assessments,
    contents,
    erasures,
    examples,
    finding_turns,
    findings,
    jobs,
    label_counts,
    pick_labels,
    picks,
    reference_samples,
    refusals,
    reviews,
    selections,
)
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, ReferenceSample
from otel_eval_forwarder.results.comparison import standing
from otel_eval_forwarder.results.lifecycle import Evidence, Judged, TrafficSample, Unanswered, follow
from otel_eval_forwarder.results.scope import PICKED, Scope
from otel_eval_forwarder.results.traffic import CRASH_ERROR, REFUSED, Traffic, traffic
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.stored import stored_turn

_SUSPECTED = (Reason.SUSPECT, Reason.REQUESTED)
_LAST_PURGE = select(func.max(erasures.c.at))


def assess(
    ledger: Ledger,
    now: float,
    keys: Sequence[str] | None = None,
    stopping: Callable[[], bool] = lambda: False,
) -> None:
    """Every agent whose basis has changed, or only those that have one of these keys."""
    wanted = None if keys is None else {split_version(key)[0] for key in keys}
    with ledger.read() as db:
        current = _bases(db)
        stored = dict(db.execute(select(assessments.c.agent, assessments.c.basis)).all())
    for agent, (own, basis) in current.items():
        if basis != stored.get(agent) and (wanted is None or agent in wanted) and not stopping():
            _assess(ledger, agent, own, basis, stored.get(agent), now)


def change_mark(db: Connection) -> tuple[object, ...]:
    """Cheap to read, and different whenever some agent's basis may be."""
    marks = (
        select(func.max(selections.c.chosen_at)),
        select(func.count()).select_from(selections),
        select(func.count()).where(jobs.c.state == JobState.SCORED),
        select(func.max(reviews.c.reviewed_at)),
        select(func.count()).where(assessments.c.basis == ""),
    )
    return tuple(db.scalar(mark) for mark in marks)


def _bases(db: Connection) -> dict[str, tuple[list[str], str]]:
    """Each agent's keys and its basis."""
    judged = select(picks.c.agent, func.count(), func.max(verdicts.c.changed_at))
    judged = judged.join_from(picks, verdicts, verdicts.c.turn_id == picks.c.turn_id).group_by(picks.c.agent)
    by_key = {key: rest for key, *rest in db.execute(judged)}
    keys, sums = defaultdict(list), defaultdict[str, list[object]](list)
    chosen = select(selections.c.agent, func.count(), func.max(selections.c.chosen_at))
    for key, *rest in db.execute(chosen.group_by(selections.c.agent).order_by(selections.c.agent)):
        keys[split_version(key)[0]].append(key)
        sums[split_version(key)[0]] += [*rest, *by_key.get(key, ())]
    return {agent: (keys[agent], xxh3_64_hexdigest(repr(sums[agent]).encode())) for agent in keys}


def _assess(ledger: Ledger, agent: str, keys: list[str], basis: str, stored: str | None, now: float) -> None:
    changed = []
    with ledger.read() as db:
        purged = db.scalar(_LAST_PURGE)
        levels = db.scalars(select(selections.c.level).where(selections.c.agent.in_(keys)).distinct()).all()
    for level in map(Level, levels):
        with ledger.read() as db:
            known = load_findings(db, agent, level)
            evidence = _evidence(ledger, db, agent, Scope(agents=tuple(keys), level=level))
        changed += [one for one in follow(evidence, known) if one not in known]
    with ledger.write() as db:
        current = db.scalar(select(assessments.c.basis).where(assessments.c.agent == agent))
        if (current, db.scalar(_LAST_PURGE)) != (stored, purged):
            return
        for one in changed:
            save_finding(db, one, now)
        save_assessment(db, agent, basis, now)
        if changed:
            erase_labels(db)  # Retention may have taken a quoted turn meanwhile.
    with ledger.read() as db:
        worse_version, undecided = standing(db, agent, keys)
    with ledger.write() as db:
        save_standing(db, agent, worse_version, undecided=undecided)


def _evidence(ledger: Ledger, db: Connection, agent: str, scope: Scope) -> Evidence:
    latest = db.scalar(select(func.max(selections.c.window_end)).where(*scope.conditions()))
    day = replace(scope, since=(latest or 0) - DAY_SECONDS)
    own = PICKED.join(verdicts, verdicts.c.turn_id == picks.c.turn_id)
    members = select(finding_turns.c.turn_id).where(
        finding_turns.c.finding_id == findings.c.id, findings.c.agent == agent
    )
    recent = select(examples.c.turn_id).where(examples.c.turn_id == picks.c.turn_id).exists()
    query = select(*verdicts.c["evaluator", "turn_id", "verdict", "judge_verdict"]).select_from(own)
    query = query.where(*scope.conditions(), verdicts.c.verdict.in_((Verdict.PASS, Verdict.FAIL)))
    failed, overturned = defaultdict[str, dict[str, bool]](dict), set()
    for evaluator, turn_id, verdict, judges in db.execute(query.where(recent | picks.c.turn_id.in_(members))):
        failed[evaluator][turn_id] = verdict == Verdict.FAIL
        if (judges, verdict) == (Verdict.FAIL, Verdict.PASS):
            overturned.add((evaluator, turn_id))
    return Evidence(
        agent=agent,
        level=scope.level,
        judged=[turn for turn in _picks(db, scope) if any(turn.turn_id in some for some in failed.values())],
        failed=dict(failed),
        overturned=overturned,
        traffic=_traffic_samples(db, scope),
        unanswered=_unanswered(db, day),
        turns=sum(traffic(db, day).values(), Traffic()).turns,
        read=partial(_content, ledger),
        reasons=partial(_reasons, ledger),
    )


def _traffic_samples(db: Connection, scope: Scope) -> list[TrafficSample]:
    """The newest over all of the agent's versions, up to the number of turns that one version keeps."""
    query = select(selections.c.window_end, reference_samples.c.record).where(
        reference_samples.c.selection_id == selections.c.id, *scope.conditions()
    )
    samples, turns = [], 0
    for end, record in db.execute(query.order_by(selections.c.window_end.desc(), selections.c.agent)).all():
        if turns < REFERENCE_TURNS and (sample := ReferenceSample.FromString(record)).turns:
            samples.append(TrafficSample(end, sample.valid, sample.turns))
            turns += len(sample.turns)
    return samples


def _unanswered(db: Connection, scope: Scope) -> list[Unanswered]:
    """An error is not counted by `service.version`, so it goes to the one that left the most unanswered."""
    service_version = (
        select(label_counts.c.value)
        .where(label_counts.c.name == VERSION)
        .where(label_counts.c.selection_id == selections.c.id, label_counts.c.unanswered > 0)
        .order_by(label_counts.c.unanswered.desc())
        .limit(1)
        .scalar_subquery()
    )
    crashes = select(
        selections.c.agent, selections.c.window_start, service_version.label("version"), refusals, CRASH_ERROR
    )
    crashed = (
        refusals.c.outcome == Outcome.NO_RESPONSE,
        refusals.c.hint_code != Hint.PAUSED,
        refusals.c.traces > 0,
    )
    return [
        Unanswered(
            version=split_version(row.agent)[1] or row.version or "",
            error=row.error,
            at=row.window_start,
            turns=row.traces,
            example=row.example,
        )
        for row in db.execute(crashes.select_from(REFUSED).where(*crashed, *scope.conditions()))
    ]


def _picks(db: Connection, scope: Scope) -> list[Judged]:
    """The picks that the sampler still learns from, oldest first."""
    own = PICKED.join(examples, examples.c.turn_id == picks.c.turn_id)
    labels = defaultdict(list)
    labelled = own.join(pick_labels, pick_labels.c.turn_id == picks.c.turn_id)
    for turn_id, name, value in db.execute(
        select(pick_labels).select_from(labelled).where(*scope.conditions())
    ):
        labels[turn_id].append((name, value))
    query = select(*picks.c["turn_id", "trace_id", "agent", "ended_at", "reason"], examples.c.record)
    query = query.select_from(own).where(*scope.conditions()).order_by(picks.c.ended_at, picks.c.turn_id)
    return [
        Judged(
            turn_id=row.turn_id,
            trace_id=row.trace_id,
            version=split_version(row.agent)[1] or dict(labels[row.turn_id]).get(VERSION, ""),
            at=row.ended_at,
            candidate=Candidate.FromString(row.record),
            suspected=row.reason in _SUSPECTED,
            labels=tuple(labels[row.turn_id]),
        )
        for row in db.execute(query)
    ]


def _content(ledger: Ledger, turn_id: str) -> Turn | None:
    with ledger.read() as db:
        content = db.scalar(select(contents.c.content).where(contents.c.turn_id == turn_id))
    return stored_turn(bytes.fromhex(turn_id), content) if content else None


def _reasons(ledger: Ledger, evaluator: str, turn_ids: Sequence[str]) -> dict[str, str]:
    """The judge's reasons for the verdicts that stand, in the order of the IDs."""
    query = select(verdicts.c.turn_id, verdicts.c.reason).where(
        verdicts.c.turn_id.in_(turn_ids),
        verdicts.c.evaluator == evaluator,
        verdicts.c.verdict == verdicts.c.judge_verdict,
    )
    with ledger.read() as db:
        found = dict(db.execute(query).all())
    return {turn_id: found[turn_id] for turn_id in turn_ids if found.get(turn_id)}
