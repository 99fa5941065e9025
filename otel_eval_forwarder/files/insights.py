"""Rows that were exported from Application Insights, under its classic or its workspace's column names."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
from dateutil import parser

from otel_eval_forwarder.appinsights.connection import CONTENT_COLUMNS
from otel_eval_forwarder.appinsights.history import Record, bundle_of, has_pointer
from otel_eval_forwarder.files.containers import MAX_FILE_BYTES
from otel_eval_forwarder.files.formats import MISTYPED, Export
from otel_eval_forwarder.otlp.bundles import Rejections, UndecodableError
from otel_eval_forwarder.otlp.json_encoding import whole_characters
from otel_eval_forwarder.otlp.signals import Signal

# Each column that a span is rebuilt from, and what an export may call it, best first.
_COLUMNS = {
    "timestamp": ("timestamp", "timegenerated"),
    "id": ("id",),
    "operation_Id": ("operationid", "traceid"),
    "operation_ParentId": ("operationparentid", "parentid"),
    "name": ("name",),
    "duration": ("duration", "durationms"),
    "success": ("success",),
    "cloud_RoleName": ("cloudrolename", "approlename"),
    "customDimensions": ("customdimensions", "properties"),
    "tbl": ("tbl", "itemtype", "type"),
}
_NEEDED = ("id", "customDimensions")
_CONTENTS = [column.lower() for column in CONTENT_COLUMNS.values()]
_HEADER_LINES, _HEADER_BYTES = 50, 2**16  # How far down a header is looked for.
_DATE = re.compile(r"\s*(\d\d?)([./-]) ?(\d\d?)[./-]")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_YEARS = range(1970, 2500)  # As far as OTLP's times reach.
_LONGEST_MILLISECONDS = 10**11
_NO_DATE = datetime(1, 1, 1)  # noqa: DTZ001 (It only shows that a time came without a date.)
_WITHHELD = (
    "{} trace(s) keep their messages in the table AppGenAIContent (or genAIContent). "
    "Export that too, and give both files."
)


class _BadRowError(Exception):
    pass


class _Table(msgspec.Struct):
    columns: list[dict[str, Any]]
    rows: list[list[Any]]


def is_row(names: Sequence[str]) -> bool:
    """Whether these are the columns of a table of spans, or of their content."""
    plain = set(map(_plain, names))
    return "operationid" in plain or ("traceid" in plain and not plain.isdisjoint(_CONTENTS))


def table_rows(tables: msgspec.Raw) -> Iterator[dict[str, Any]]:
    """The rows of a query's reply, as the API and the Azure CLI give it."""
    for table in msgspec.json.decode(tables, type=list[_Table]):
        if not is_row(names := [str(column.get("name")) for column in table.columns]):
            raise UndecodableError("This query's result has no `operation_Id`. Export all the columns.")
        yield from (dict(zip(names, row, strict=False)) for row in table.rows)


def csv_rows(text: bytes) -> list[dict[str, Any]] | None:
    """The rows, or None without a header. A spreadsheet may have added a title or changed the delimiter."""
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = islice(_lines(text[:_HEADER_BYTES]), _HEADER_LINES)
    headers = (
        (number, mark, names)
        for number, line in enumerate(lines)
        for mark in ",;\t"
        if "{" not in line and is_row(names := line.split(mark)) and len(list(filter(str.strip, names))) > 1
    )
    if not (header := next(headers, None)):
        return None
    body = islice(_lines(text), header[0], None)
    names, *rows = csv.reader(body, delimiter=header[1], skipinitialspace=True)
    return [dict(zip(names, row, strict=False)) for row in rows if row != names]


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8-sig", errors="replace")


class InsightsRows:
    """Gathers the rows of every file, since a span and its content are in different tables."""

    def __init__(self) -> None:
        self._spans: defaultdict[bytes, list[Record]] = defaultdict(list)
        self._contents: defaultdict[bytes, list[Record]] = defaultdict(list)

    def add(
        self, rows: Sequence[Mapping[str, Any]], rejections: Rejections, warn: Callable[[str], None]
    ) -> None:
        """Adds one file's rows. Rows of other tables, such as logs and exceptions, are passed over."""
        cells = [{_plain(name): _cell(value) for name, value in row.items()} for row in rows]
        named = [
            {to: row[found] for to, names in _COLUMNS.items() if (found := _first(names, row))}
            for row in cells
        ]
        day_first = _day_comes_first([str(row.get("timestamp")) for row in named], warn)
        if any(_THOUSANDS.fullmatch(str(row.get("duration"))) for row in named):
            warn("A `duration` such as 6,000 could be read two ways. Its comma is taken as the decimal mark.")
        for row, span in zip(cells, named, strict=True):
            content = any(map(row.get, _CONTENTS))
            try:
                if not span.get("operation_Id"):
                    continue
                trace_id = _trace_id(span["operation_Id"])
                if content:
                    self._contents[trace_id].append(
                        row | {key: str(row.get(key, "")) for key in ("id", "spanid")}
                    )
                if span.get("id") != "" and (not content or span.get("duration", "") != ""):
                    self._spans[trace_id].append(_span(span, day_first))
            except _BadRowError as error:
                rejections.add(str(error))

    def exports(self, warn: Callable[[str], None]) -> Iterator[Export]:
        withheld = 0
        for trace_id, spans in self._spans.items():
            contents = self._contents.get(trace_id, [])
            withheld += not contents and any(map(has_pointer, spans))
            yield Signal.TRACES, bundle_of(trace_id, spans, contents)
        if withheld:
            warn(_WITHHELD.format(withheld))


@lru_cache(maxsize=1024)
def _plain(column: str) -> str:
    """The portal writes `timestamp [UTC]`."""
    return re.sub(r"[^a-z0-9]", "", column[:100].lower().partition("[")[0])


def _first(names: Sequence[str], row: Mapping[str, Any]) -> str | None:
    """The first of these columns with a value, or else that the row has. A union has each table's."""
    return min((name for name in names if name in row), key=lambda name: row[name] == "", default=None)


def _cell(value: Any) -> Any:
    """The Azure CLI prints a workspace's nulls as `None`."""
    value = value.strip() if isinstance(value, str) else value
    return "" if value in (None, "None") else value


def _trace_id(value: Any) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{32}", digits := str(value).replace("-", "")):
        raise _BadRowError("An `operation_Id` is not a trace ID, which has 32 hex digits.")
    return bytes.fromhex(digits)


def _span(row: Mapping[str, Any], day_first: bool) -> Record:
    if missing := [column for column in _NEEDED if column not in row]:
        raise _BadRowError(f"A row has no `{missing[0]}`. Export all the columns of `dependencies`.")
    return {column: str(value) for column, value in row.items()} | {
        "operation_ParentId": str(row.get("operation_ParentId", "")).lower(),
        "id": str(row["id"]).lower(),
        "timestamp": _time(str(row["timestamp"]), day_first) if row.get("timestamp") else None,
        "duration": _milliseconds(str(row.get("duration") or 0)),
        "customDimensions": _dimensions(row["customDimensions"] or {}),
    }


def _dimensions(value: Any) -> dict[str, Any]:
    try:
        text = whole_characters(value.encode()) if isinstance(value, str) else msgspec.json.encode(value)
        return msgspec.json.decode(text, type=dict[str, Any])
    except MISTYPED:
        raise _BadRowError(
            "Its `customDimensions` is not whole JSON. A spreadsheet cuts a cell at 32,767 characters, "
            "so give the file as it was downloaded."
        ) from None


def _milliseconds(text: str) -> float:
    """The last point or comma is the decimal mark, and any before it set off thousands."""
    with suppress(ValueError):
        value = float(re.sub(r"\s|\.(?=.*\.)", "", text[:50].replace(",", ".")))
        if 0 <= value < _LONGEST_MILLISECONDS:
            return value
    raise _BadRowError("A `duration` is not a number of milliseconds.")


def _time(text: str, day_first: bool) -> datetime:
    """A time without an offset is taken as UTC."""
    with suppress(*MISTYPED, ArithmeticError):
        time = parser.parse(
            " ".join(text[:100].split()),
            default=_NO_DATE,
            dayfirst=day_first and bool(_DATE.match(text)),
            tzinfos=lambda name, offset: offset or 0,
        )
        if time.year in _YEARS:
            return time.astimezone(UTC)
    raise _BadRowError("A `timestamp` is not a date and time. Give the file as it was downloaded.")


def _day_comes_first(times: Sequence[str], warn: Callable[[str], None]) -> bool:
    """The portal writes dates as the browser's language does."""
    dates = [found for found in map(_DATE.match, times) if found]
    if any(int(date[1]) > 12 or date[2] == "." for date in dates):
        return True
    if any(int(date[3]) > 12 or date.string.endswith(("AM", "PM")) for date in dates):
        return False
    if unclear := next((date for date in dates if int(date[1]) != int(date[3])), None):
        warn(f"The date {unclear[0].strip()}… could be either way round, and is read with the day first.")
    return True
