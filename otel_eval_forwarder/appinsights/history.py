"""Reads an agent's past traces back from Application Insights.

A query that hits a limit returns some of its rows and says so. Such rows are never used, since a trace
that lacks a span reads as another conversation. The query is halved instead.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from typing import Any

import msgspec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from xxhash import xxh64_digest

from otel_eval_forwarder.appinsights.connection import CONTENT_COLUMNS, DELIVERED
from otel_eval_forwarder.appinsights.queries import (
    IS_AGENT_SPAN,
    MARGIN_SECONDS,
    TRACE_ID,
    Logs,
    QueryError,
    literal,
    literals,
)
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.turns.dialects.conventions import INPUT, OUTPUT

Record = Mapping[str, Any]

_POINTER = "_MS.GenAIContentId"
_MESSAGES = (INPUT, OUTPUT)


def bundle_of(trace_id: bytes, spans: Sequence[Record], contents: Sequence[Record]) -> bytes:
    """Rebuild a trace from its rows. Where a span has two copies, the sidecar's repaired one is kept."""
    copies = {row.get("id"): row for row in sorted(spans, key=lambda row: DELIVERED in _dimensions(row))}
    held: defaultdict[object, list[Record]] = defaultdict(list)
    for content in contents:
        columns = {name.lower(): value for name, value in content.items()}
        held[columns.get("spanid") or columns.get("id")].append(columns)
    by_role: defaultdict[str, list[Span]] = defaultdict(list)
    for span_id, row in copies.items():
        by_role[row.get("cloud_RoleName") or ""].append(_span(trace_id, row, held[span_id]))
    export = ExportTraceServiceRequest()
    for role, members in by_role.items():
        group = export.resource_spans.add()
        group.resource.attributes.extend(_attributes({"service.name": role} if role else {}))
        group.scope_spans.add(spans=members)
    return export.SerializeToString()


def has_pointer(span: Record) -> bool:
    """Whether the span's messages were moved to the content table."""
    values = _dimensions(span)
    return any(_is_pointer(values.get(key, "")) for key in _MESSAGES)


def _span(trace_id: bytes, row: Record, contents: Sequence[Record]) -> Span:
    values = _dimensions(row)
    if pointer := values.get(_POINTER):
        contents = [content for content in contents if content.get("id") == pointer] or contents
    for key, column in CONTENT_COLUMNS.items():
        if whole := max(
            (_text(content.get(column.lower()) or "") for content in contents), key=len, default=""
        ):
            values[key] = whole
        elif key in _MESSAGES and _is_pointer(values.get(key, "")):
            del values[key]
    time, parent = row.get("timestamp"), row.get("operation_ParentId")
    start = max(0, round(time.timestamp() * 1e6) * 1000) if isinstance(time, datetime) else 0
    failed = str(row.get("success")).lower() == "false"
    return Span(
        trace_id=trace_id,
        span_id=_span_id(row.get("id") or ""),
        # A root's parent is stored as the trace's own ID.
        parent_span_id=_span_id(parent) if parent and parent != trace_id.hex() else b"",
        name=row.get("name") or "",
        kind=Span.SPAN_KIND_SERVER if "request" in str(row.get("tbl")).lower() else Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=start,
        end_time_unix_nano=start + max(0, round((row.get("duration") or 0) * 1e6)),
        attributes=_attributes(values),
        status=Status(code=Status.STATUS_CODE_ERROR) if failed else None,
    )


def _span_id(text: str) -> bytes:
    """Older SDKs write IDs of other forms."""
    is_hex = len(text) == 16 and not text.strip("0123456789abcdefABCDEF")
    return bytes.fromhex(text) if is_hex else xxh64_digest(text.encode())


def _is_pointer(messages: str) -> bool:
    """The pointer's form is not documented. Messages, even cut ones, start a list."""
    return bool(messages) and not messages.lstrip().startswith("[")


def _dimensions(row: Record) -> dict[str, str]:
    """A dynamic column comes as JSON text."""
    try:
        values = msgspec.json.decode(_text(row.get("customDimensions") or {}), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return {}
    return {key: _text(value) for key, value in values.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _attributes(values: Mapping[str, str]) -> list[KeyValue]:
    return [
        KeyValue(key=k, value=AnyValue(string_value=v.encode(errors="replace").decode()))
        for k, v in values.items()
    ]


_TRACES_A_QUERY = 100  # At a few hundred kilobytes each, well under the limit of about 100 MiB.
_HELD_BYTES = 512 * 2**20  # Packed, in memory.
_MOST_HALVINGS = 8
# The table's documented name, then its name in the classic schema, each with its trace ID column.
_CONTENT_TABLES = (("AppGenAIContent", "TraceId"), ("genAIContent", "operation_Id"))


@dataclass
class Past:
    bundles: dict[bytes, bytes] = field(default_factory=dict)
    """Each trace's packed bundle, by its ID."""
    unreadable: int = 0
    """Traces that even a query of their own did not return whole."""
    withheld: int = 0
    """Traces whose messages are in a table that this identity cannot read."""
    cut_short: bool = False


class HistoryReader:
    def __init__(self, logs: Logs, start: float, end: float) -> None:
        self._logs, self._start, self._end = logs, start, end
        self._content_tables = list(_CONTENT_TABLES)

    def trace_ids(self, agent: str, most: int) -> list[str]:
        """List the agent's traces in the order of a hash, so that the first are a uniform sample."""
        query = (
            f"let agent = {literal(agent)};\n"
            "union dependencies, requests\n"
            f"| where {IS_AGENT_SPAN}\n"
            '| extend agent_id = tostring(customDimensions["gen_ai.agent.id"]),\n'
            '    agent_name = tostring(customDimensions["gen_ai.agent.name"]),\n'
            '    agent_version = tostring(customDimensions["gen_ai.agent.version"])\n'
            "| where agent_id == agent or agent_name == agent\n"
            '    or strcat(agent_name, ":", agent_version) == agent\n'
            "| distinct operation_Id\n"
            f"| top {most} by hash_sha256(operation_Id) asc"
        )
        found = self._list(query, self._start, self._end, _MOST_HALVINGS)
        return sorted(filter(TRACE_ID.fullmatch, found), key=lambda t: sha256(t.encode()).digest())[:most]

    def read(self, trace_ids: Sequence[str], advance: Callable[[int], None]) -> Past:
        """Stops early once the traces fill the memory that is set aside for them."""
        past = Past()
        for start in range(0, len(trace_ids), _TRACES_A_QUERY):
            some = trace_ids[start : start + _TRACES_A_QUERY]
            self._read(some, past)
            advance(len(some))
            if past.unreadable >= _TRACES_A_QUERY and not past.bundles:
                raise _always_partial()
            if sum(map(len, past.bundles.values())) > _HELD_BYTES:
                past.cut_short = True
                break
        return past

    def _list(self, query: str, start: float, end: float, halvings: int) -> set[str]:
        answer = self._logs.query(query, start, end)
        if answer.complete:
            return {str(row.get("operation_Id")) for row in answer.rows}
        if not halvings:
            raise _always_partial()
        middle = (start + end) / 2
        return self._list(query, start, middle, halvings - 1) | self._list(query, middle, end, halvings - 1)

    def _read(self, trace_ids: Sequence[str], past: Past) -> None:
        spans = self._by_trace(
            "union withsource=tbl dependencies, requests\n"
            f"| where operation_Id in {literals(trace_ids)}\n"
            "| project tbl, timestamp, operation_Id, id, operation_ParentId, name, duration, success,\n"
            "    cloud_RoleName, customDimensions",
            "operation_Id",
        )
        contents = None if spans is None else self._contents(trace_ids)
        if spans is not None and contents is not None:
            for trace_id in filter(spans.__contains__, trace_ids):
                key, held = bytes.fromhex(trace_id), contents.get(trace_id, [])
                past.bundles[key] = pack(bundle_of(key, spans[trace_id], held))
                past.withheld += not held and any(map(has_pointer, spans[trace_id]))
        elif half := len(trace_ids) // 2:
            self._read(trace_ids[:half], past)
            self._read(trace_ids[half:], past)
        else:
            past.unreadable += 1

    def _contents(self, trace_ids: Sequence[str]) -> dict[str, list[Record]] | None:
        """A table that is unknown or forbidden here is not asked for again."""
        for table, column in self._content_tables.copy():
            try:
                found = self._by_trace(f"{table}\n| where {column} in {literals(trace_ids)}", column)
            except QueryError as error:
                if error.status not in (400, 403):
                    raise
                self._content_tables.remove((table, column))
                continue
            if found is None or found:
                return found
        return {}

    def _by_trace(self, query: str, column: str) -> dict[str, list[Record]] | None:
        """None if the result is partial."""
        answer = self._logs.query(query, self._start - MARGIN_SECONDS, self._end + MARGIN_SECONDS)
        rows: defaultdict[str, list[Record]] = defaultdict(list)
        for row in answer.rows:
            rows[str(row.get(column))].append(row)
        return dict(rows) if answer.complete else None


def _always_partial() -> QueryError:
    return QueryError(
        "Application Insights returns only part of each result, however small the query. "
        "Try a shorter --lookback-hours, or try later."
    )
