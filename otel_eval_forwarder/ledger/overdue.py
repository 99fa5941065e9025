"""Hides the texts that are past their retention and that no sidecar has yet deleted.

They are hidden, not deleted, since the reader's clock may be the one that is wrong. While any exist, each
query of a reading transaction gets a WITH clause that puts a view in the place of each table that holds
texts. So no page or command can forget the rule.
"""

import math
import re
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, case, event, exists, literal, select

from otel_eval_forwarder.ledger.states import UNFINISHED
from otel_eval_forwarder.ledger.tables import (
    PICK_JOB,
    contents,
    finding_turns,
    findings,
    jobs,
    picks,
    reviews,
    scores,
    signals,
)
from otel_eval_forwarder.ledger.texts import UserText
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.settings import Settings

_RECHECK_SECONDS = 5
_CONTENT_DAYS = "content_days"
_SETTINGS = frozenset({"retention_days", "content_retention_days"})
_QUERY = re.compile(r"\s*(?:WITH (?!RECURSIVE)|(?P<plain>(?=\(*SELECT)))")


def store_retention(db: Connection, settings: Settings) -> None:
    """Store the sidecar's retention, for commands that are run without its settings."""
    db.execute(signals.delete().where(signals.c.name == _CONTENT_DAYS))
    db.execute(signals.insert().values(name=_CONTENT_DAYS, replica="", at=settings.content_days))


def oldest_shown(db: Connection, settings: Settings, now: float) -> float:
    """The time before which content is past its retention."""
    days = [*db.scalars(select(signals.c.at).where(signals.c.name == _CONTENT_DAYS))]
    days += [settings.content_days] if settings.model_fields_set & _SETTINGS else []
    return now - min(days) * DAY_SECONDS if days else 0


class OverdueTexts:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self._settings, self._clock = settings, clock
        self._views, self._made_at = "", -math.inf

    def hide(self, db: Connection) -> None:
        """Hide them from this connection's queries."""
        if time.monotonic() - self._made_at > _RECHECK_SECONDS:
            self._views, self._made_at = _views(db, self._settings, self._clock()), time.monotonic()
        if self._views:
            event.listen(db, "before_cursor_execute", self._with_views, retval=True)

    def _with_views(self, _: Any, __: Any, statement: str, parameters: Any, *___: Any) -> tuple[str, Any]:
        if (views := self._views) and (query := _QUERY.match(statement)):
            statement = f"WITH {views}{' ' if query.lastgroup else ', '}{statement[query.end() :]}"
        return statement, parameters


def _views(db: Connection, settings: Settings, now: float) -> str:
    """A pick that waits for its judge keeps its content, for as long as it could still be sent."""
    if not (before := oldest_shown(db, settings, now)):
        return ""
    sendable = picks.c.chosen_at > now - DAY_SECONDS - settings.max_lookback_hours * 3600
    waits = exists().where(PICK_JOB, jobs.c.state.in_(UNFINISHED)) & sendable
    overdue = select(picks.c.turn_id).where(picks.c.chosen_at < before, ~waits)
    if not db.scalar(select(overdue.join(contents, contents.c.turn_id == picks.c.turn_id).exists())):
        return ""
    quoting = select(finding_turns.c.finding_id).where(
        finding_turns.c.quoted.is_not(None), finding_turns.c.turn_id.in_(overdue)
    )
    views = {
        contents: select(contents).where(contents.c.turn_id.not_in(overdue)),
        scores: _blanked(scores, scores.c.turn_id.in_(overdue)),
        reviews: _blanked(reviews, reviews.c.turn_id.in_(overdue)),
        findings: _blanked(findings, findings.c.id.in_(quoting) | findings.c.reason_turn_id.in_(overdue)),
    }
    return ", ".join(_as_clause(db, table, view) for table, view in views.items())


def _blanked(table: Table, condition: ColumnElement[bool]) -> Select[Any]:
    return select(
        *(
            case((condition, literal("")), else_=one).label(one.name)
            if isinstance(one.type, UserText)
            else one
            for one in table.c
        )
    )


def _as_clause(db: Connection, table: Table, view: Select[Any]) -> str:
    sql = str(view.compile(db, compile_kwargs={"literal_binds": True}))
    if db.dialect.name == "sqlite":  # It would take the table's name for the view's own.
        sql = sql.replace(f"FROM {table.name}", f"FROM main.{table.name}")
    return f"{table.name} AS NOT MATERIALIZED ({sql})"
