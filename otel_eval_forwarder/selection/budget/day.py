"""The limits of a UTC day, over all agents."""

from sqlalchemy import Connection

from otel_eval_forwarder.ledger.picks import unsent
from otel_eval_forwarder.ledger.spending import spent_on
from otel_eval_forwarder.settings import PREFIX, Settings


def room(db: Connection, settings: Settings, now: float) -> tuple[int, str]:
    """How many more turns may be sent today, and a note for the picks that must wait."""
    spent, tokens = spent_on(db, now), settings.daily_token_limit
    out_of_tokens = tokens is not None and spent.tokens >= tokens
    note = (
        f"{PREFIX}DAILY_{'TOKEN_' if out_of_tokens else ''}LIMIT is reached. Picks wait for the next UTC day."
    )
    return 0 if out_of_tokens else max(0, settings.daily_limit - spent.traces), note


def committed(db: Connection, now: float, *, dry_run: bool) -> int:
    """How much of today's limit is spent, or owed to picks that are not yet sent."""
    return spent_on(db, now, dry_run=dry_run).traces + (0 if dry_run else unsent(db))
