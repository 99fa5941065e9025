"""A stand-in for Application Insights on loopback. It is not Azure, and was never compared with it.

It takes what the Azure Monitor exporter posts, and answers this project's own queries about that.
"""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from otel_eval_forwarder.appinsights.connection import CONNECTION_STRING, RESOURCE_ID
from otel_eval_forwarder.demo.standin.appinsights_tables import Row, UnknownQueryError, answer, row_of
from otel_eval_forwarder.settings import PREFIX

__all__ = ["AppInsightsStandIn", "Faults", "Row"]

LOST_REPLY = 0
"""In place of a status: the request takes effect, and the connection is then dropped."""

_KEY = "00000000-0000-4000-8000-00000000c0de"
_Reply = tuple[int, dict[str, Any]]


@dataclass
class Faults:
    ingestion: list[int] = field(default_factory=list)
    """Statuses for the next ingestion requests, one each."""
    queries: list[int] = field(default_factory=list)
    """Statuses for the next queries, one each."""
    retry_after: int | None = None
    item: Callable[[Row], tuple[int, str] | None] = lambda _: None
    """The status and message with which to refuse one item."""
    hidden: Callable[[Row], bool] = lambda _: False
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


class AppInsightsStandIn:
    resource_id = "/subscriptions/0/resourceGroups/stand-in/providers/microsoft.insights/components/stand-in"

    def __init__(self) -> None:
        self.faults = Faults()
        self.queries: list[str] = []
        self.authorizations: list[str | None] = []
        """The header of each ingestion request."""
        self._rows: list[Row] = []
        self._lock = threading.Lock()
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.connection_string = f"InstrumentationKey={_KEY};IngestionEndpoint={self.url}/"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def environment(self) -> dict[str, str]:
        return {CONNECTION_STRING: self.connection_string}

    def query_environment(self) -> dict[str, str]:
        return {RESOURCE_ID: self.resource_id, f"{PREFIX}LOGS_ENDPOINT": self.url}

    def rows(self) -> list[Row]:
        """What can be read now, in the order of arrival, with content in place."""
        return [row for row in self._rows.copy() if not self.faults.hidden(row)]

    def reply(self, path: str, authorization: str | None, body: Any) -> _Reply:
        with self._lock:
            if path.endswith("/v2.1/track"):
                return self._track(authorization, body)
            if path.lower().replace("//", "/") == f"/v1{self.resource_id}/query".lower():
                return self._query(authorization, body)
        return _error(404)

    def _track(self, authorization: str | None, envelopes: list[dict[str, Any]]) -> _Reply:
        self.authorizations.append(authorization)
        fault = self.faults.ingestion.pop(0) if self.faults.ingestion else None
        if fault or (self.faults.entra_only and not authorization):
            return fault or 401, {"itemsReceived": len(envelopes), "itemsAccepted": 0, "errors": []}
        errors = []
        for index, envelope in enumerate(envelopes):
            row = row_of(envelope, time.time(), self.faults.cut_at)
            refusal = (
                self.faults.item(row) if envelope["iKey"] == _KEY else (400, "Invalid instrumentation key")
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
            table = answer(request, self.rows(), faults.content_table, content_denied=faults.content_denied)
        except UnknownQueryError:
            return _error(400)
        if len(table["rows"]) <= faults.max_rows:
            return 200, {"tables": [table]}
        partial = {"code": "PartialError", "message": "The result is too large for the stand-in."}
        return 200, {"tables": [table | {"rows": table["rows"][: faults.max_rows]}], "error": partial}


def _error(status: int) -> _Reply:
    return status, {"error": {"code": "StandInError", "message": f"The stand-in answers {status}."}}


class _Server(ThreadingHTTPServer):
    def __init__(self, stand_in: AppInsightsStandIn) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stand_in = stand_in


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    server_version = "ApplicationInsightsStandIn"

    def do_POST(self) -> None:
        stand_in = self.server.stand_in
        length = int(self.headers["Content-Length"])
        request = self.rfile.read(length)
        if len(request) < length:  # The client has died.
            return
        status, reply = stand_in.reply(self.path, self.headers["Authorization"], json.loads(request))
        if status == LOST_REPLY:
            return
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status != 200 and stand_in.faults.retry_after is not None:
            self.send_header("Retry-After", str(stand_in.faults.retry_after))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Stay quiet."""
