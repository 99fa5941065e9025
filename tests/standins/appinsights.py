"""A stand-in for Application Insights on loopback. It is not Azure, and was never compared with it.

It adds faults and queries to the demo's. It runs no Kusto: it knows this project's queries by their shape.
"""

import json
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from otel_eval_forwarder.appinsights.connection import (
    CONTENT_COLUMNS,
    DELIVERED,
    RESOURCE_ID,
)
from otel_eval_forwarder.demo.standins import INSTRUMENTATION_KEY, DemoAppInsights, InsightsRow
from otel_eval_forwarder.settings import PREFIX

LOST_REPLY = 0
"""In place of a status: the request takes effect, and the connection is then dropped."""

_OLDEST_SECONDS = 2 * 86_400  # An older timestamp is replaced by the time of arrival.
_POINTER = "See AppGenAIContent"
_LITERAL = r'"(?:[^"\\\n\r\t]|\\.)*"'
_Reply = tuple[int, dict[str, Any]]


class UnknownQueryError(Exception):
    pass


class TakenRow(InsightsRow):
    @property
    def unprotected(self) -> str:
        """All the text that any reader of the resource sees."""
        return " ".join([self.name, *(v for k, v in self.properties.items() if k not in CONTENT_COLUMNS)])


@dataclass
class Faults:
    ingestion: list[int] = field(default_factory=list)
    """Statuses for the next ingestion requests, one each."""
    queries: list[int] = field(default_factory=list)
    """Statuses for the next queries, one each."""
    retry_after: int | None = None
    item: Callable[[TakenRow], tuple[int, str] | None] = lambda _: None
    """The status and message with which to refuse one item."""
    hidden: Callable[[TakenRow], bool] = lambda _: False
    """Rows that were taken but cannot be read, as through lag or sampling."""
    cut_at: int | None = None
    """The length at which the service cuts values, unasked. One user has reported about 64 KB."""
    entra_only: bool = False
    max_rows: int = 500_000
    """Past it, a query's result is partial."""
    content_table: str | None = "AppGenAIContent"
    """The name under which queries find content. None leaves content in `customDimensions`."""
    content_denied: bool = False
    """The caller lacks Privileged Monitoring Data Reader, and sees no rows of content."""


class AppInsightsStandIn(DemoAppInsights):
    resource_id = "/subscriptions/0/resourceGroups/stand-in/providers/microsoft.insights/components/stand-in"

    def __init__(self) -> None:
        super().__init__()
        self.faults = Faults()
        self.queries: list[str] = []
        self.authorizations: list[str | None] = []
        """The header of each ingestion request."""
        self._lock = threading.Lock()

    @property
    def url(self):
        return self.origin

    def query_environment(self) -> dict[str, str]:
        return {RESOURCE_ID: self.resource_id, f"{PREFIX}LOGS_ENDPOINT": self.url}

    def rows(self) -> list[TakenRow]:
        """What can be read now, in the order of arrival, with content in place."""
        return [row for row in self._rows.copy() if not self.faults.hidden(row)]

    def handle(self, request, query, headers, body):
        authorization, (status, reply) = headers["Authorization"], _error(404)
        with self._lock:
            if request.endswith("/v2.1/track"):
                status, reply = self._track(authorization, body)
            elif request.lower().replace("//", "/") == f"POST /v1{self.resource_id}/query".lower():
                status, reply = self._query(authorization, body)
        waits = status != 200 and self.faults.retry_after is not None
        return status or None, reply, {"Retry-After": self.faults.retry_after} if waits else {}

    def _track(self, authorization: str | None, envelopes: list[dict[str, Any]]) -> _Reply:
        self.authorizations.append(authorization)
        fault = self.faults.ingestion.pop(0) if self.faults.ingestion else None
        if fault or (self.faults.entra_only and not authorization):
            return fault or 401, {"itemsReceived": len(envelopes), "itemsAccepted": 0, "errors": []}
        errors = []
        for index, envelope in enumerate(envelopes):
            row, now = TakenRow.from_envelope(envelope), time.time()
            values = {key: value[: self.faults.cut_at] for key, value in row.properties.items()}
            row = replace(row, properties=values, time=row.time if row.time > now - _OLDEST_SECONDS else now)
            refusal = (
                self.faults.item(row)
                if envelope["iKey"] == INSTRUMENTATION_KEY
                else (400, "Invalid instrumentation key")
            )
            if refusal:
                errors.append({"index": index, "statusCode": refusal[0], "message": refusal[1]})
            else:
                self._rows.append(row)
        accepted = len(envelopes) - len(errors)
        invalid = not accepted and all(error["statusCode"] == 400 for error in errors)
        status = LOST_REPLY if fault == LOST_REPLY else 400 if invalid else 206 if errors else 200
        return status, {"itemsReceived": len(envelopes), "itemsAccepted": accepted, "errors": errors}

    def _query(self, authorization: str | None, request: dict[str, str]) -> _Reply:
        self.queries.append(request["query"])
        if self.faults.queries or not authorization:
            return _error(self.faults.queries.pop(0) if authorization else 401)
        faults = self.faults
        try:
            table = _query_result(
                request, self.rows(), faults.content_table, content_denied=faults.content_denied
            )
        except UnknownQueryError:
            return _error(400)
        if len(table["rows"]) <= faults.max_rows:
            return 200, {"tables": [table]}
        partial = {"code": "PartialError", "message": "The result is too large for the stand-in."}
        return 200, {"tables": [table | {"rows": table["rows"][: faults.max_rows]}], "error": partial}


def _error(status: int) -> _Reply:
    return status, {"error": {"code": "StandInError", "message": f"The stand-in answers {status}."}}


def _query_result(
    request: Mapping[str, str], rows: Sequence[TakenRow], content_table: str | None, *, content_denied: bool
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


def _names(row: TakenRow) -> tuple[str, ...]:
    id_, name, version = (row.properties.get(f"gen_ai.agent.{key}", "") for key in ("id", "name", "version"))
    return id_, name, f"{name}:{version}"


def _span(row: TakenRow, *, pointers: bool) -> dict[str, Any]:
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


def _content(row: TakenRow, *, classic: bool) -> dict[str, Any]:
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
