"""Stores criteria, and knows which of them each agent is judged by now."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, fields
from typing import NamedTuple

from sqlalchemy import Connection, exists, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import agent_criteria, criteria, metadata, scores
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
        add = insert(db, criteria).values(values).on_conflict_do_nothing()
        if db.scalar(add.returning(criteria.c.id)) and each.complete:
            _adopt_incomplete(db, each)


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


def _adopt_incomplete(db: Connection, new: Criteria) -> None:
    """Let new criteria take over the same judge's scores whose threshold was not recorded.

    A verdict follows from the score and the threshold. So if the new threshold gives every one of those
    scores the verdict that it has, they are what the new criteria would have given. If not, they stay apart.
    """
    same = (criteria.c[name] == getattr(new, name) for name in _RECORDED_BY_FORMAT_2)
    old = db.execute(select(criteria.c.id, criteria.c.began_at).where(~criteria.c.complete, *same)).first()
    if not old:
        return
    if new.threshold is not None:
        passes = scores.c.score <= new.threshold if new.lower_is_better else scores.c.score >= new.threshold
        differs = (scores.c.verdict == Verdict.PASS) & ~passes | (scores.c.verdict == Verdict.FAIL) & passes
        if db.scalar(select(exists().where(scores.c.criteria_id == old.id, differs))):
            return
    for table in metadata.sorted_tables:
        if "criteria_id" in table.c:
            db.execute(table.update().where(table.c.criteria_id == old.id).values(criteria_id=new.id))
    db.execute(criteria.update().where(criteria.c.id == new.id).values(began_at=old.began_at))
    db.execute(criteria.delete().where(criteria.c.id == old.id))


_RECORDED_BY_FORMAT_2 = ("evaluator", "judge", "model", "level", "rubric_version")
