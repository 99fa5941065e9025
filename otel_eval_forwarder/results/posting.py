"""One POST to a back end that a setting names."""

import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

from otel_eval_forwarder.otlp.backoff import retry_after

_TIMEOUT_SECONDS = 10  # OTLP's default.
_REPLY_BYTES = 1024


@dataclass(frozen=True)
class Posted:
    status: int | None
    """None if no answer came."""
    body: bytes = b""
    """Its start."""
    retry_after: float = 0

    @property
    def taken(self) -> bool:
        return self.status is not None and self.status < 300

    @property
    def problem(self) -> str:
        return f"answered {self.status}" if self.status else "cannot be reached"


def post(url: str, body: bytes, headers: Mapping[str, str]) -> Posted:
    request = urllib.request.Request(url, body, dict(headers))
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as reply:
            return Posted(reply.status, reply.read(_REPLY_BYTES))
    except urllib.error.HTTPError as error:
        error.close()
        return Posted(error.code, retry_after=retry_after(error.headers.get("Retry-After")))
    except (OSError, HTTPException):
        return Posted(None)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would drop the body, and show the headers to another host."""

    def redirect_request(self, *_: Any) -> None:
        return None
