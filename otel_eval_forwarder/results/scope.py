"""Which agents and which times a question is about."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from difflib import get_close_matches

from sqlalchemy import ColumnElement, Connection, select

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.ledger.tables import picks, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.settings import agent_names
from otel_eval_forwarder.turns.agents import split_version

# Under a binding daily limit most selections have no pick, and their count saves looking for one.
PICKED = selections.join(picks, (selections.c.chosen > 0) & (picks.c.selection_id == selections.c.id))
_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
_MAX_PERIODS = 33  # A month by the day, and still legible on a phone.
_ROUND_STEPS = (10, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86_400, 7 * 86_400)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AGE = re.compile(
    r"(\d{1,9}(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)(?: ago)?"
)


class NotFoundError(ForwarderError):
    """Nothing is stored under that name."""


@dataclass(frozen=True)
class Scope:
    """A window counts whole if any of it lies in the range, since its baseline was drawn from all of it."""

    since: float | None = None
    until: float | None = None
    agents: tuple[str, ...] | None = None
    exact: bool = False
    """Only the window that starts and ends just so, and not a backfill's that overlaps it."""
    by_start: bool = False
    """Only the windows that start in the range, so that adjoining ranges share none."""
    picked: bool = False
    """Only the selections that made a pick."""
    level: Level = Level.TURN
    both_levels: bool = False
    """For lists and for spending. No rate may be taken over both."""

    def conditions(self) -> list[ColumnElement[bool]]:
        """The conditions that the scope puts on the table of selections."""
        since, until = int(self.since or 0), math.ceil(_LATEST if self.until is None else self.until)
        if self.exact:
            found = [selections.c.window_start == since, selections.c.window_end == until]
        else:  # SQLite takes an index for a range only when it has both ends.
            found = [
                selections.c.window_end.between(since + 1, int(_LATEST)),
                selections.c.window_start < until,
            ]
        if self.picked:
            found.append(selections.c.chosen > 0)
        if self.by_start:
            found.append(selections.c.window_start >= since)
        if not self.both_levels:
            found.append(selections.c.level == self.level)
        if self.agents is not None:
            found.append(selections.c.agent.in_(self.agents))
        return found


EVERYTHING = Scope()


def parse_time(text: str, now: float) -> float:
    """An age such as `24h`, or an ISO 8601 date or time, which is in UTC unless it says otherwise."""
    text = text.strip()
    if age := _AGE.fullmatch(text.lower()):
        return max(0, now - float(age[1]) * _UNITS[age[2][0]])
    try:
        given = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
    except ValueError:
        raise UsageError(
            f"{text[:60]!r} is not a time. Give an age such as 90m, 24h or 7d, "
            "or a UTC date or time such as 2026-03-01 or 2026-03-01T14:30."
        ) from None
    return min(max(0, given.replace(tzinfo=given.tzinfo or UTC).timestamp()), _LATEST)


def parse_range(since: str | None, until: str | None, now: float) -> Scope:
    start, end = (parse_time(text, now) if text else None for text in (since, until))
    if start is not None and end is not None and start >= end:
        raise UsageError("The range is empty: `since` must come before `until`.")
    return Scope(start, end)


def narrowed(db: Connection, scope: Scope, names: Sequence[str]) -> Scope:
    """Narrow a scope to the agents that are named, if any are."""
    if not names:
        return scope
    keys = scope.agents or stored_agents(db)
    agents = []
    for name in map(str.strip, names):
        called = keys_called(name, keys)
        if keys and not called:
            nearest = get_close_matches(name, keys, n=1, cutoff=0.5)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else "`results` lists the agents."
            raise UsageError(f"No window of an agent {name!r} is stored. {advice}")
        agents += called
    return replace(scope, agents=tuple(agents))


def stored_agents(db: Connection) -> list[str]:
    return list(db.scalars(select(selections.c.agent).distinct().order_by(selections.c.agent)))


def keys_called(name: str, keys: Iterable[str]) -> list[str]:
    """As in the settings, a name alone covers every version."""
    return [key for key in keys if name in (*agent_names(key), split_version(key)[0])]


def period_length(seconds: int, window_seconds: int) -> int:
    """The step for a chart of so many seconds: a window, or a round length if windows would be too many."""
    least = seconds // (_MAX_PERIODS - 2) + 1
    steps = (window_seconds, *(step for step in _ROUND_STEPS if step > window_seconds))
    return next((step for step in steps if step >= least), least)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)
