"""Stores criteria, and knows which of them each agent is judged by now."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, fields
from typing import NamedTuple

from sqlalchemy import Connection, exists, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import agent_criteria, criteria, scores
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.turns.agents import split_version


class StoredCriteria(NamedTuple):
    criteria: Criteria
    began_at: float


def stored_criteria(db: Connection) -> dict[str, StoredCriteria]:
    """All criteria by ID, the oldest first. They are few, and never deleted."""
    found = {}
    for row in db.execute(select(criteria).order_by(criteria.c.began_at, criteria.c.id)).mappings():
        values = {field.name: row[field.name] for field in fields(Criteria)}
        values["level"] = Level(row["level"])
        found[row["id"]] = StoredCriteria(Criteria(**values), row["began_at"])
    return found


def current_criteria(db: Connection, agents: Collection[str], level: Level = Level.TURN) -> list[Criteria]:
    """The criteria that any of these agent keys is judged by now, in the order of their evaluators."""
    ids = set(db.scalars(select(agent_criteria.c.criteria_id).where(agent_criteria.c.agent.in_(agents))))
    found = (each.criteria for id_, each in stored_criteria(db).items() if id_ in ids)
    return sorted((each for each in found if each.level == level), key=lambda each: each.evaluator)


def register_criteria(db: Connection, given: Iterable[Criteria], now: float) -> None:
    """Store those criteria that are new."""
    for each in given:
        values = asdict(each) | {"id": each.id, "rubric": storable(each.rubric), "began_at": now}
        db.execute(insert(db, criteria).values(values).on_conflict_do_nothing())


def use_criteria(
    db: Connection, agent: str, given: Collection[Criteria], now: float, level: Level = Level.TURN
) -> None:
    """Record that the agent's picks of this level are judged by just these criteria from now on.

    The agent's other versions follow for the evaluators that they share, so that whatever reads current
    scores over several versions meets one set of criteria for each evaluator.
    """
    if {each.id for each in current_criteria(db, [agent], level)} == {each.id for each in given}:
        return
    register_criteria(db, given, now)
    wanted, family = {each.evaluator: each.id for each in given}, split_version(agent)[0]
    in_use = select(agent_criteria, criteria.c.evaluator).where(criteria.c.level == level)
    rows = {(agent, id_) for id_ in wanted.values()}
    for key, id_, evaluator in db.execute(
        in_use.join_from(agent_criteria, criteria, criteria.c.id == agent_criteria.c.criteria_id)
    ).all():
        if key == agent or (evaluator in wanted and split_version(key)[0] == family):
            same = (agent_criteria.c.agent == key, agent_criteria.c.criteria_id == id_)
            db.execute(agent_criteria.delete().where(*same))
            if evaluator in wanted:
                rows.add((key, wanted[evaluator]))
    if rows:
        db.execute(agent_criteria.insert(), [{"agent": key, "criteria_id": id_} for key, id_ in rows])
    adopt_incomplete(db)


def adopt_incomplete(db: Connection) -> None:
    """Let complete criteria take over the same judge's scores whose threshold was not recorded.

    A verdict follows from the score and the threshold. So if the new threshold gives every one of those
    scores the verdict that it has, they are what the new criteria would have given. If not, they stay apart.
    """
    old, new, twin = criteria.alias("old_criteria"), criteria.alias("new_criteria"), scores.alias("twin")
    lower, mark = new.c.lower_is_better, new.c.threshold
    passes = lower & (scores.c.score <= mark) | ~lower & (scores.c.score >= mark)
    differs = (scores.c.verdict == Verdict.PASS) & ~passes | (scores.c.verdict == Verdict.FAIL) & passes
    has_both = exists().where(twin.c.turn_id == scores.c.turn_id, twin.c.criteria_id == new.c.id)
    apart = exists().where(scores.c.criteria_id == old.c.id, differs | has_both.correlate_except(twin))
    same = (old.c[name] == new.c[name] for name in ("evaluator", "judge", "model", "level", "rubric_version"))
    pairs = select(old.c.id, new.c.id, old.c.began_at).where(~old.c.complete, new.c.complete, *same, ~apart)
    while pair := db.execute(pairs.order_by(new.c.began_at).limit(1)).first():
        old_id, new_id, began_at = pair
        for table in (scores, agent_criteria):
            db.execute(table.update().where(table.c.criteria_id == old_id).values(criteria_id=new_id))
        earlier = criteria.update().where(criteria.c.id == new_id, criteria.c.began_at > began_at)
        db.execute(earlier.values(began_at=began_at))
        db.execute(criteria.delete().where(criteria.c.id == old_id))
