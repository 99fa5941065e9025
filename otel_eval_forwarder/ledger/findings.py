"""Keeps each agent's findings from one assessment to the next."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.tables import assessments, contents, finding_turns, findings
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.findings import Cause, Closing


class Member(NamedTuple):
    """A row of `finding_turns`."""

    turn_id: str
    trace_id: str
    version: str
    at: float
    failed: bool = True
    counted: bool = True
    quoted: int | None = None
    typicality: float = 0


@dataclass(frozen=True, kw_only=True)
class FindingRecord:
    """A row of `findings` with its members, oldest first."""

    id: str
    agent: str
    level: Level
    evaluator: str | None
    first_seen: float
    last_seen: float
    also_fails: Sequence[str] = ()
    cause: Cause | None = None
    record: bytes = b""
    causes: Sequence[Cause] = ()
    label: str = ""
    reason: str = ""
    reason_turn_id: str = ""
    reason_share: float = 0
    tools: Sequence[str] = ()
    version: str = ""
    failed: int = 0
    judged: int = 0
    others_failure_rate: float | None = None
    traffic_share: float = 0
    hurt_per_day: float = 0
    closing: Closing | None = None
    dismissed_at: float | None = None
    members: Sequence[Member] = ()


_COLUMNS = [field.name for field in fields(FindingRecord) if field.name != "members"]


def load_findings(db: Connection, agent: str, level: Level) -> list[FindingRecord]:
    """The oldest first."""
    own = (findings.c.agent == agent, findings.c.level == level)
    members = defaultdict(list)
    query = select(finding_turns.c.finding_id, *finding_turns.c[Member._fields])
    query = query.where(finding_turns.c.finding_id == findings.c.id, *own)
    for finding_id, *member in db.execute(query.order_by(finding_turns.c.at, finding_turns.c.turn_id)):
        members[finding_id].append(Member(*member))
    found = []
    for row in db.execute(select(findings).where(*own).order_by(findings.c.opened_at, findings.c.id)):
        values: dict[str, Any] = {name: getattr(row, name) for name in _COLUMNS} | {
            "level": level,
            "cause": row.cause and tuple(row.cause),
            "causes": [*map(tuple, row.causes)],
            "closing": row.closing and Closing(row.closing),
        }
        found.append(FindingRecord(**values, members=members[row.id]))
    return found


def save_finding(db: Connection, found: FindingRecord, now: float) -> None:
    """A dismissal is a person's, so it is left as it stands."""
    values = {name: getattr(found, name) for name in _COLUMNS if name != "dismissed_at"}
    values |= {"label": storable(found.label), "reason": storable(found.reason)}
    closed_at = db.scalar(select(findings.c.closed_at).where(findings.c.id == found.id))
    values["closed_at"] = (closed_at or now) if found.closing else None
    add = insert(db, findings).values(**values, opened_at=now)
    db.execute(add.on_conflict_do_update(index_elements=["id"], set_=values))
    db.execute(finding_turns.delete().where(finding_turns.c.finding_id == found.id))
    if rows := [member._asdict() for member in found.members]:
        db.execute(insert(db, finding_turns).values(finding_id=found.id).on_conflict_do_nothing(), rows)


def save_assessment(db: Connection, agent: str, basis: str, now: float) -> None:
    values = {"basis": basis, "at": now}
    change = insert(db, assessments).values(agent=agent, **values)
    db.execute(change.on_conflict_do_update(index_elements=["agent"], set_=values))


def save_standing(db: Connection, agent: str, worse_version: str | None, *, undecided: bool) -> None:
    own = assessments.update().where(assessments.c.agent == agent)
    db.execute(own.values(worse_version=worse_version, undecided=undecided))


def is_undecided(db: Connection, agent: str) -> bool:
    return bool(db.scalar(select(assessments.c.undecided).where(assessments.c.agent == agent)))


def dismiss(db: Connection, finding_id: str, now: float | None) -> None:
    """None takes a dismissal back."""
    db.execute(findings.update().where(findings.c.id == finding_id).values(dismissed_at=now))
    agent = select(findings.c.agent).where(findings.c.id == finding_id)
    db.execute(assessments.update().where(assessments.c.agent.in_(agent)).values(basis=""))


def erase_labels(db: Connection) -> None:
    """Erase what findings quote of turns whose content is gone. The next assessment quotes others."""
    unsourced = ~exists().where(contents.c.turn_id == findings.c.reason_turn_id)
    db.execute(findings.update().where(findings.c.reason != "", unsourced).values(reason=""))
    gone = ~exists().where(contents.c.turn_id == finding_turns.c.turn_id)
    affected = select(finding_turns.c.finding_id).where(finding_turns.c.quoted.is_not(None), gone)
    agents = select(findings.c.agent).where(findings.c.id.in_(affected))
    db.execute(assessments.update().where(assessments.c.agent.in_(agents)).values(basis=""))
    db.execute(findings.update().where(findings.c.id.in_(affected)).values(label=""))
    db.execute(finding_turns.update().where(finding_turns.c.quoted.is_not(None), gone).values(quoted=None))


def prune_findings(db: Connection, before: float) -> None:
    db.execute(findings.delete().where(findings.c.last_seen < before))
    orphaned = finding_turns.c.finding_id.not_in(select(findings.c.id))
    db.execute(
        finding_turns.delete().where(
            orphaned | ((finding_turns.c.at < before) & finding_turns.c.quoted.is_(None))
        )
    )
    db.execute(assessments.delete().where(assessments.c.at < before))
    erase_labels(db)
