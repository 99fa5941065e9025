"""Keeps each agent's findings from one assessment to the next."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, exists, func, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.tables import assessments, contents, finding_turns, findings


@dataclass(frozen=True, kw_only=True)
class Member:
    """A row of `finding_turns`."""

    turn_id: str
    trace_id: str
    version: str
    at: float
    failed: bool = True
    counted: bool = True
    quoted: int | None = None


@dataclass(frozen=True, kw_only=True)
class FindingRecord:
    """A finding as one assessment sees it."""

    id: str
    agent: str
    evaluator: str | None
    label: str
    tools: Sequence[str] = ()
    version: str
    first_seen: float
    last_seen: float
    failed: int
    judged: int = 0
    others_failure_rate: float | None = None
    traffic_share: float
    hurt_per_day: float
    is_open: bool = True
    members: Sequence[Member]


def save_findings(
    db: Connection, agent: str, found: Sequence[FindingRecord], horizon: float, now: float
) -> None:
    """Closes the agent's others. The assessment saw no turn from before `horizon`, so those are kept."""
    unsupported = (findings.c.agent == agent, findings.c.id.not_in([one.id for one in found]))
    db.execute(findings.update().where(*unsupported, findings.c.closed_at.is_(None)).values(closed_at=now))
    for one in found:
        _save(db, one, horizon, now)


def _save(db: Connection, found: FindingRecord, horizon: float, now: float) -> None:
    values: dict[str, Any] = asdict(found) | {"label": storable(found.label)}
    members, is_open = values.pop("members"), values.pop("is_open")
    before = db.execute(select(findings).where(findings.c.id == found.id)).first()
    own, recent = finding_turns.c.finding_id == found.id, finding_turns.c.at >= horizon
    db.execute(finding_turns.delete().where(own, recent if found.evaluator else own))
    if before is None or (is_open and before.closed_at):
        values |= {"opened_at": now, "closed_at": None}
        db.execute(finding_turns.update().where(own).values(counted=False))
    else:
        values |= {"opened_at": before.opened_at, "closed_at": before.closed_at}
        if before.first_seen < (horizon if found.evaluator else found.first_seen):
            values |= {"first_seen": before.first_seen, "version": before.version}
    db.execute(finding_turns.update().where(own).values(quoted=None))
    older = select(func.count().filter(finding_turns.c.failed), func.count()).where(
        own, finding_turns.c.counted
    )
    failed, judged = db.execute(older).one()
    values |= {"failed": found.failed + failed, "judged": found.judged + judged}
    values["closed_at"] = None if is_open else values["closed_at"] or now
    db.execute(insert(db, findings).values(values).on_conflict_do_update(index_elements=["id"], set_=values))
    db.execute(insert(db, finding_turns).values(finding_id=found.id).on_conflict_do_nothing(), members)


def save_assessment(
    db: Connection, agent: str, basis: str, now: float, worse_version: str | None, undecided: bool
) -> None:
    values = {"basis": basis, "worse_version": worse_version, "undecided": undecided, "at": now}
    change = insert(db, assessments).values(agent=agent, **values)
    db.execute(change.on_conflict_do_update(index_elements=["agent"], set_=values))


def is_undecided(db: Connection, agent: str) -> bool:
    return bool(db.scalar(select(assessments.c.undecided).where(assessments.c.agent == agent)))


def dismiss(db: Connection, finding_id: str, now: float | None) -> None:
    """None takes a dismissal back."""
    db.execute(findings.update().where(findings.c.id == finding_id).values(dismissed_at=now))
    agent = select(findings.c.agent).where(findings.c.id == finding_id)
    db.execute(assessments.update().where(assessments.c.agent.in_(agent)).values(basis=""))


def erase_labels(db: Connection) -> None:
    """Those made from a turn whose content is gone. The next assessment makes them from what is left."""
    gone = ~exists().where(contents.c.turn_id == finding_turns.c.turn_id)
    affected = select(finding_turns.c.finding_id).where(finding_turns.c.quoted.is_not(None), gone)
    agents = select(findings.c.agent).where(findings.c.id.in_(affected))
    db.execute(assessments.update().where(assessments.c.agent.in_(agents)).values(basis=""))
    db.execute(findings.update().where(findings.c.id.in_(affected)).values(label="", tools=[]))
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
