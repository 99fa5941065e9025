"""Reads an agent's past traces back from Application Insights.

A query that hits a limit returns some of its rows and says so. Such rows are never used, since a
trace that lacks a span reads as another conversation. The query is halved instead.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from otel_eval_forwarder.appinsights.queries import (
    IS_AGENT_SPAN,
    MARGIN_SECONDS,
    TRACE_ID,
    Logs,
    QueryError,
    literal,
    literals,
)
from otel_eval_forwarder.appinsights.rows import Record, bundle_of, has_pointer
from otel_eval_forwarder.otlp.bundles import pack

_TRACES_A_QUERY = 100  # At a few hundred kilobytes each, well under the limit of about 100 MiB.
_HELD_BYTES = 512 * 2**20  # Packed, in memory.
_MOST_HALVINGS = 8
# The table's documented name, then its name in the classic schema, each with its trace ID column.
_CONTENT_TABLES = (("AppGenAIContent", "TraceId"), ("genAIContent", "operation_Id"))


@dataclass
class Past:
    bundles: dict[bytes, bytes] = field(default_factory=dict)
    """Packed, by trace ID."""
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
        """In the order of a hash, so that the first of them are a uniform sample of all."""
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
