"""The time by which data is deleted and days are counted, which one wrong clock must not be able to move.

A fleet goes by its database's clock. A lone sidecar has only its own, so it doubts a jump for a day.
"""

import logging
import time
from pathlib import Path

import msgspec
from sqlalchemy import Connection, text

from otel_eval_forwarder.model.windows import DAY_SECONDS, Clock
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import private_file

log = logging.getLogger(__name__)

MAX_SKEW_SECONDS = 60


class DatabaseClock:
    """PostgreSQL's time, as last read and carried forward. Until the first reading it is this machine's."""

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        return time.time() if self._offset is None else time.monotonic() + self._offset

    def read(self, db: Connection) -> None:
        asked = time.monotonic()
        found = float(db.scalar(text("SELECT extract(epoch FROM clock_timestamp())")))
        # The database read its clock at some moment between question and answer. Within that, time runs on.
        if self._offset is None or not found - time.monotonic() <= self._offset <= found - asked:
            self._offset = found - time.monotonic()

    def disagreement(self) -> str | None:
        if abs(skew := time.time() - self.now()) <= MAX_SKEW_SECONDS:
            return None
        return (
            f"This machine's clock is {_in_words(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the "
            "database's. Retention and spending go by the database's. Correct the one that is wrong."
        )


_FILE_NAME = "clock.json"
_DOUBT_SECONDS = DAY_SECONDS  # Of running, in which somebody can see the warning and correct the clock.
_BELIEVED_SHARE, _BELIEVED_SECONDS = (
    0.1,
    3_600,
)  # A jump within this share of retention, or this long, counts.


class _Reading(msgspec.Struct):
    believed: float
    doubted_for: float = 0


class RetentionClock:
    """Follows a clock, except that it runs on evenly through a long jump forward, until that has held a day.

    A long stop looks the same as a jump, so what expired during one is also deleted a day late.
    """

    def __init__(self, settings: Settings, clock: Clock, last_used: float | None = None) -> None:
        """`last_used` is when the state was last written. It counts only if no reading is stored."""
        self._clock, self._path = clock, private_file(settings.state_dir, _FILE_NAME)
        self._most_believed = max(_BELIEVED_SECONDS, _BELIEVED_SHARE * settings.retention_days * DAY_SECONDS)
        self._last = _stored(self._path) or _Reading(last_used or clock.now()), clock.elapsed()
        self._has_warned = False

    def now(self) -> float:
        """Safe to call from any thread."""
        return self._read()[0].believed

    def step(self) -> None:
        """Store a reading for the next start, and warn of a jump."""
        self._last = reading, _ = self._read()
        is_doubted = (jump := self._clock.now() - reading.believed) > self._most_believed
        if is_doubted and not self._has_warned:
            log.warning(
                "The clock has jumped %s ahead, or the sidecar was stopped for that long. If the clock is "
                "wrong, correct it: what has expired by it is hidden now, and is deleted in %s.",
                _in_words(jump),
                _in_words(_DOUBT_SECONDS - reading.doubted_for),
            )
        self._has_warned = is_doubted
        with self._path.open("r+b") as file:  # In place, which needs no room on a full disk.
            file.write(msgspec.json.encode(reading).ljust(100))

    def _read(self) -> tuple[_Reading, float]:
        (last, at), now, elapsed = self._last, self._clock.now(), self._clock.elapsed()
        even = _Reading(last.believed + elapsed - at, last.doubted_for + elapsed - at)
        is_doubted = now - even.believed > self._most_believed and even.doubted_for < _DOUBT_SECONDS
        return even if is_doubted else _Reading(now), elapsed


def _stored(path: Path) -> _Reading | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Reading)
    except msgspec.MsgspecError:
        return None


def _in_words(seconds: float) -> str:
    for length, unit in ((DAY_SECONDS, "days"), (3_600, "hours")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds / 60:.0f} minutes"
