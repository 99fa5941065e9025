"""Alerts, each raised once while its condition lasts, and handed to one replica at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.tables import alerts

_CLAIM_SECONDS = 60  # Far longer than a request may take. After it, the sender is taken to have died.
_UNSENT_SECONDS = 3 * 86_400  # An alert outlasts a weekend's outage of the webhook.


@dataclass(frozen=True)
class Alert:
    key: str
    """The same for as long as it is the same news."""
    title: str
    text: str
    page: str
    finding_id: str | None = None
    quiet_seconds: float = 3600
    """How long its condition must have been over before it is news again."""


def raise_alerts(db: Connection, current: Sequence[Alert], now: float) -> None:
    """`current` are all the conditions that hold now."""
    over = alerts.c.key.not_in([alert.key for alert in current])
    done = alerts.c.due_at.is_(None) | (alerts.c.raised_at < now - _UNSENT_SECONDS)
    db.execute(alerts.delete().where(over, done, alerts.c.expires_at < now))
    for alert in current:
        lasting = {"expires_at": now + alert.quiet_seconds}
        new = insert(db, alerts).values(
            key=alert.key,
            title=alert.title,
            text=storable(alert.text),
            page=alert.page,
            finding_id=alert.finding_id,
            raised_at=now,
            due_at=now,
            **lasting,
        )
        db.execute(new.on_conflict_do_update(index_elements=["key"], set_=lasting))


def waiting_alerts(db: Connection) -> int:
    return db.scalar(select(func.count()).where(alerts.c.due_at.is_not(None))) or 0


def claim_alert(db: Connection, now: float) -> Alert | None:
    due = select(alerts).where(alerts.c.due_at <= now).order_by(alerts.c.due_at, alerts.c.key)
    if not (row := db.execute(due.limit(1)).first()):
        return None
    set_due(db, row.key, now + _CLAIM_SECONDS)
    return Alert(row.key, row.title, row.text, row.page, row.finding_id)


def set_due(db: Connection, key: str, at: float | None) -> None:
    """None means that it has been sent."""
    db.execute(alerts.update().where(alerts.c.key == key).values(due_at=at))
