"""Which agents and which times a question is about."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings import agent_names
from otel_eval_forwarder.store.tables import rounds

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AGE = re.compile(
    r"(\d{1,9}(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)(?: ago)?"
)


@dataclass(frozen=True)
class Scope:
    """A window counts whole if any of it lies in the range, since its baseline was drawn from all of it."""

    since: float | None = None
    until: float | None = None
    agents: tuple[str, ...] | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        """On the table of rounds."""
        found = []
        if self.since is not None:
            found.append(rounds.c.window_end > int(self.since))
        if self.until is not None:
            found.append(rounds.c.window_start < self.until)
        if self.agents is not None:
            found.append(rounds.c.agent.in_(self.agents))
        return found


EVERYTHING = Scope()


def parse_time(text: str, now: float) -> float:
    """An age such as `24h`, or an ISO 8601 date or time, which is in UTC unless it says otherwise."""
    text = text.strip()
    if age := _AGE.fullmatch(text.lower()):
        return max(0, now - float(age[1]) * _UNITS[age[2][0]])
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
    except ValueError:
        raise UsageError(
            f"{text[:60]!r} is not a time. Give an age such as 90m, 24h or 7d, "
            "or a UTC date or time such as 2026-03-01 or 2026-03-01T14:30."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def parse_range(since: str | None, until: str | None, now: float) -> Scope:
    start, end = (parse_time(text, now) if text else None for text in (since, until))
    if start is not None and end is not None and start >= end:
        raise UsageError("The range is empty: `since` must come before `until`.")
    return Scope(start, end)


def known_agents(db: Connection) -> list[str]:
    return sorted(db.scalars(select(rounds.c.agent).distinct()))


def agents_called(name: str, keys: list[str]) -> tuple[str, ...]:
    """As in the settings, a name without a version covers every version."""
    return tuple(key for key in keys if name in agent_names(key))


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)
