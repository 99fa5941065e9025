"""The stand-in's tables. It runs no Kusto: it knows this project's queries by their shape."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from otel_eval_forwarder.appinsights.values import CONTENT_COLUMNS, DELIVERED

_TABLES = {
    "RemoteDependencyData": "dependencies",
    "RequestData": "requests",
    "MessageData": "traces",
    "ExceptionData": "exceptions",
}
_OLDEST_SECONDS = 2 * 86_400  # An older timestamp is replaced by the time of arrival.
_POINTER = "See AppGenAIContent"
_LITERAL = r'"(?:[^"\\\n\r\t]|\\.)*"'


class UnknownQueryError(Exception):
    pass


@dataclass(frozen=True)
class Row:
    trace_id: str
    span_id: str
    """Empty for a span's event."""
    parent_id: str
    table: str
    name: str
    time: float
    properties: Mapping[str, str]
    seconds: float = 0.0
    success: bool = True
    role: str = ""

    @property
    def is_agent(self) -> bool:
        return bool(self.span_id) and self.properties.get("gen_ai.operation.name") == "invoke_agent"

    @property
    def unprotected(self) -> str:
        """All the text that any reader of the resource sees."""
        return " ".join([self.name, *(v for k, v in self.properties.items() if k not in CONTENT_COLUMNS)])


def row_of(envelope: Mapping[str, Any], now: float, cut_at: int | None = None) -> Row:
    tags, data = envelope.get("tags", {}), envelope["data"]["baseData"]
    time = datetime.fromisoformat(envelope["time"]).timestamp()
    days, _, clock = data.get("duration", "0.0:0:0").partition(".")
    hours, minutes, seconds = map(float, clock.split(":"))
    return Row(
        trace_id=tags.get("ai.operation.id", ""),
        span_id=data.get("id", ""),
        parent_id=tags.get("ai.operation.parentId", ""),
        table=_TABLES.get(envelope["data"]["baseType"], "customMetrics"),
        name=data.get("name") or data.get("message", ""),
        time=time if time > now - _OLDEST_SECONDS else now,
        properties={key: value[:cut_at] for key, value in data.get("properties", {}).items()},
        seconds=((int(days) * 24 + hours) * 60 + minutes) * 60 + seconds,
        success=data.get("success", True),
        role=tags.get("ai.cloud.role", ""),
    )


def answer(
    request: Mapping[str, str], rows: Sequence[Row], content_table: str | None, *, content_denied: bool
) -> dict[str, Any]:
    query = request["query"]
    start, end = (datetime.fromisoformat(edge).timestamp() for edge in request["timespan"].split("/"))
    spans = [row for row in rows if row.span_id and start <= row.time <= end]
    if agent := re.match(
        rf"let agent = ({_LITERAL});\nunion .*\| top (\d+) by hash_sha256", query, re.DOTALL
    ):
        ids = {
            row.trace_id
            for row in spans
            if row.is_agent and json.loads(agent[1], strict=False) in _names(row)
        }
        first = sorted(ids, key=lambda trace_id: sha256(trace_id.encode()).digest())[: int(agent[2])]
        return _table([{"operation_Id": trace_id} for trace_id in first])
    named = set(re.findall(r'"([0-9a-f]{32})"', query))
    spans = [row for row in spans if row.trace_id in named]
    if "| summarize spans = count() by operation_Id, tbl" in query:
        counted = (
            row for row in spans if row.is_agent and (DELIVERED not in query or DELIVERED in row.properties)
        )
        counts = Counter((row.trace_id, row.table) for row in counted)
        return _table([{"operation_Id": t, "tbl": table, "spans": n} for (t, table), n in counts.items()])
    if query.startswith("union withsource=tbl dependencies, requests\n"):
        return _table([_span(row, pointers=content_table is not None) for row in spans])
    if query.partition("\n")[0] == content_table:
        held = (row for row in spans if not content_denied and CONTENT_COLUMNS.keys() & row.properties.keys())
        return _table([_content(row, classic=content_table == "genAIContent") for row in held])
    raise UnknownQueryError


def _names(row: Row) -> tuple[str, ...]:
    id_, name, version = (row.properties.get(f"gen_ai.agent.{key}", "") for key in ("id", "name", "version"))
    return id_, name, f"{name}:{version}"


def _span(row: Row, *, pointers: bool) -> dict[str, Any]:
    moved = {key: _POINTER for key in row.properties if pointers and key in CONTENT_COLUMNS}
    return {
        "tbl": row.table,
        "timestamp": datetime.fromtimestamp(row.time, UTC).isoformat(),
        "operation_Id": row.trace_id,
        "id": row.span_id,
        "operation_ParentId": row.parent_id or row.trace_id,
        "name": row.name,
        "duration": row.seconds * 1000,
        "success": str(row.success),
        "cloud_RoleName": row.role,
        "customDimensions": json.dumps({**row.properties, **moved}),
    }


def _content(row: Row, *, classic: bool) -> dict[str, Any]:
    values = {column: row.properties.get(key, "") for key, column in CONTENT_COLUMNS.items()}
    if classic:
        lowered = {column[0].lower() + column[1:]: value for column, value in values.items()}
        return {"operation_Id": row.trace_id, "id": row.span_id} | lowered
    return {"TraceId": row.trace_id, "SpanId": row.span_id} | values


def _table(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    types = {"timestamp": "datetime", "duration": "real", "spans": "long", "customDimensions": "dynamic"}
    return {
        "name": "PrimaryResult",
        "columns": [
            {"name": name, "type": types.get(name, "string")} for record in records[:1] for name in record
        ],
        "rows": [list(record.values()) for record in records],
    }
