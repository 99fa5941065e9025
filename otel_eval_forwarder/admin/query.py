"""What a page was asked for: its parameters, its links, and what several views read for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Annotated, Generic, Self, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec.structs import asdict
from sqlalchemy import Connection

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.intake.view import OpenTally, open_tallies
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.results import funnel
from otel_eval_forwarder.results.failures import Failure, failures
from otel_eval_forwarder.results.funnel import WindowSummary
from otel_eval_forwarder.results.scope import Scope, moment, parse_range
from otel_eval_forwarder.results.traffic import Traffic
from otel_eval_forwarder.settings import Settings

T = TypeVar("T")

_FAILURES_PER_PAGE, _WINDOWS_PER_PAGE = 10, 12
_BY_LEVEL = ("agent", "window", "queue")  # The pages that show either turns or whole conversations.
_PageNumber = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]


class Query(msgspec.Struct, frozen=True):
    """The parameters of a page's address."""

    agent: str = ""
    level: Level = Level.TURN
    id: str = ""
    start: str = ""
    end: str = ""
    by: str = VERSION
    old: str = ""
    new: str = ""
    since: str = "24h"
    until: str = ""
    find: str = ""
    evaluator: str = ""
    label: str = ""
    value: str = ""
    search: str = ""
    single: bool = False
    details: bool = False
    after: str = ""
    """The review queue goes on after this place."""
    last: str = ""
    """The turn that was just reviewed."""
    page: _PageNumber = 1
    windows_page: _PageNumber = 1
    reviews_page: _PageNumber = 1

    @classmethod
    def of(cls, name: str, given: Mapping[str, str]) -> Self:
        if name == "window" and "start" not in given:  # A window may also be named by the range.
            ends = {"since": "start", "until": "end"}
            given = {ends.get(key, key): value for key, value in given.items()}
        if name not in _BY_LEVEL:
            given = {key: value for key, value in given.items() if key != "level"}
        elif given.get("level", Level.TURN) not in list(Level):
            raise UsageError("`level` is `turn` or `conversation`.")
        try:
            return msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError:
            raise UsageError(
                "A page number is a whole number from 1 to 1,000,000, and `single` and `details` are 0 or 1."
            ) from None


class Listing(msgspec.Struct, Generic[T], frozen=True):
    rows: Sequence[T]
    page: int
    more: bool
    total: int | None
    """The rows on all pages. None for windows, which are not counted."""


def page_of(rows: Sequence[T], page: int, size: int) -> Listing[T]:
    return Listing(rows[(page - 1) * size : page * size], page, len(rows) > page * size, len(rows))


class OpenWindow(msgspec.Struct, frozen=True):
    """What this replica has settled since it last chose. The funnel includes it."""

    closes_at: datetime
    received: int
    valid: int


class CoveredTimes(msgspec.Struct, frozen=True):
    """The times that a page's figures are from. Windows count whole, so they can pass the range."""

    start: datetime
    end: datetime


@dataclass(frozen=True)
class PageRequest:
    """Everything that a view reads from."""

    db: Connection
    settings: Settings
    metrics: Metrics
    query: Query
    now: float

    @property
    def scope(self) -> Scope:
        return replace(parse_range(self.query.since, self.query.until, self.now), level=self.query.level)

    @property
    def agent(self) -> str:
        if not self.query.agent:
            raise UsageError("Name the agent: add ?agent=NAME to the address.")
        return self.query.agent

    def passes_filter(self, agent: str) -> bool:
        return self.query.find.strip().casefold() in agent.casefold()

    @cached_property
    def open_tallies(self) -> list[OpenTally]:
        return open_tallies(self.settings.state_dir)

    @property
    def tallies_in_range(self) -> list[OpenTally]:
        """The open window's tallies, or none if that window lies outside the range."""
        scope, (start, end) = self.scope, self._window
        in_range = (scope.since or 0) < end and (scope.until is None or scope.until > start)
        return self.open_tallies if in_range and scope.level is Level.TURN else []

    def open_window(self, seen: Traffic) -> OpenWindow:
        return OpenWindow(moment(self._window.end), seen.received, seen.valid)

    def covered_times(self, scope: Scope, in_open_window: Traffic) -> CoveredTimes | None:
        ends: list[float] = [*funnel.earliest_and_latest(self.db, scope)]
        if in_open_window.received:
            ends += [self._window.start, self.now]
        return CoveredTimes(moment(min(ends)), moment(min(max(ends), self.now))) if ends else None

    def windows(self, scope: Scope) -> Listing[WindowSummary]:
        page = self.query.windows_page
        rows = funnel.windows(self.db, scope, most=_WINDOWS_PER_PAGE + 1, skip=(page - 1) * _WINDOWS_PER_PAGE)
        return Listing(rows[:_WINDOWS_PER_PAGE], page, more=len(rows) > _WINDOWS_PER_PAGE, total=None)

    def failing(self, scope: Scope, evaluator: str | None, finding: str | None = None) -> Listing[Failure]:
        """A page holds whole turns, with a row for each evaluator that failed them."""
        query = self.query
        found = failures(
            self.db,
            scope,
            most=_FAILURES_PER_PAGE,
            skip=(query.page - 1) * _FAILURES_PER_PAGE,
            evaluator=evaluator,
            search=query.search,
            finding=finding,
            single=query.single,
            label=(query.label, query.value) if query.label else None,
        )
        return Listing(found.rows, query.page, found.total > query.page * _FAILURES_PER_PAGE, found.total)

    @property
    def _window(self) -> Window:
        return Window.at(self.now, self.settings.window_seconds)


_DEFAULTS = asdict(Query())


def path_of(name: str) -> str:
    return "" if name == "overview" else name


@dataclass(frozen=True)
class Links:
    """Addresses as seen from one page. They are relative, so they work under a proxy's path prefix too."""

    name: str
    query: Query

    @property
    def kept(self) -> dict[str, str]:
        """The range, the filter and the level, which links and forms carry on."""
        return _non_default({name: getattr(self.query, name) for name in ("since", "until", "find", "level")})

    def to(self, name: str, **parameters: object) -> str:
        level = {} if name in _BY_LEVEL else {"level": Level.TURN}
        return _address(path_of(name), parameters | self.kept | level | parameters)

    def here(self, **changes: object) -> str:
        return _address(path_of(self.name), asdict(self.query) | changes)

    def with_parameters(self, path: str, **changes: object) -> str:
        """Another route with this page's parameters: its JSON, or the target of one of its forms."""
        return _address(path, asdict(self.query) | changes)


def _address(path: str, parameters: dict[str, object]) -> str:
    return f"./{path}?{urlencode(_non_default(parameters))}".removesuffix("?")


def _non_default(parameters: dict[str, object]) -> dict[str, str]:
    return {
        key: f"{value:%Y-%m-%dT%H:%M:%SZ}" if isinstance(value, datetime) else str(value)
        for key, value in parameters.items()
        if value != _DEFAULTS.get(key)
    }
