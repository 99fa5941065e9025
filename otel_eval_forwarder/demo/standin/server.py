"""The JSON server on loopback that stand-ins answer through, and the faults that they can be told to have."""

import json
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

Json = dict[str, Any]
Answer = tuple[int | None, Json, Json]
"""A status, a body and headers. A status of None closes the connection without a reply."""


@dataclass
class Fault:
    status: int | None = None
    """None closes the connection without a reply."""
    applied: bool = False
    """Whether the request takes effect all the same."""
    delay: float = 0
    """Seconds before the reply, to cause a time-out."""
    retry_after: float | str | None = None
    message: str = "The stand-in was told to fail."
    times: float = 1
    when: Callable[[Json], bool] = lambda body: True


class JsonServer(ThreadingHTTPServer):
    """Serves from its creation. `handle` gets `METHOD /path`, the query, the headers and the body."""

    request_queue_size = 64

    def __init__(self, handle: Callable[[str, Json, Any, Json], Answer]) -> None:
        super().__init__(("127.0.0.1", 0), _JsonHandler)
        self.handle, self._closing = handle, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        self.shutdown()
        self.server_close()

    def fail(self, fault: Fault) -> Answer:
        self._closing.wait(fault.delay)
        wait = {} if fault.retry_after is None else {"Retry-After": fault.retry_after}
        return fault.status, error_body(fault.message), wait

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # Clients are killed on purpose.
            super().handle_error(request, client_address)


class _JsonHandler(BaseHTTPRequestHandler):
    server: JsonServer
    server_version = "StandIn"

    def do_POST(self) -> None:
        url = urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        if len(sent := self.rfile.read(length)) < length:
            return  # The client died while sending.
        try:
            body = json.loads(sent or "{}")
        except ValueError:
            self.send_error(400, "The body is not JSON.")
            return
        request, query = f"{self.command} {url.path}", dict(parse_qsl(url.query))
        status, reply, headers = self.server.handle(request, query, self.headers, body)
        if status is None:
            return
        content = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST  # noqa: N815 (http.server's spelling)

    def log_message(self, *_: Any) -> None:
        pass


def error_body(message: str) -> Json:
    return {"error": {"code": "StandIn", "message": message}}
