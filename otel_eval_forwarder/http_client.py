"""The one HTTP client, for every request that no Azure SDK makes.

It never repeats a request, bounds each reply in time and size, and says whether a request that got no
reply may have arrived. The library is imported at the first request, since many sidecars make none.
"""

import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urljoin, urlsplit

from otel_eval_forwarder import __version__
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.retry import retry_after
from otel_eval_forwarder.settings.types import is_loopback

if TYPE_CHECKING:
    import httpx2

USER_AGENT = f"otel-eval-forwarder/{__version__}"

_CONNECT_SECONDS = 5
_MAX_REPLY_BYTES = 4 * 2**20  # Several times a model's longest output.
_MAX_REDIRECTS = 3


class NoReplyError(ForwarderError):
    """The message completes a sentence about the server, and holds nothing of the URL or the headers."""

    def __init__(self, message: str, *, sent: bool, timed_out: bool = False) -> None:
        super().__init__(message)
        self.sent = sent
        """Whether the request may have arrived, and so may have taken effect."""
        self.timed_out = timed_out


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: Mapping[str, str]
    """By lower-case name."""
    body: bytes
    """Cut at a few MiB."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def retry_after(self) -> float:
        return retry_after(self.headers.get("retry-after"))

    @property
    def is_web_page(self) -> bool:
        """Whether the body is markup, as from a proxy's sign-in page or a web application's own port."""
        start = self.body.removeprefix(b"\xef\xbb\xbf").lstrip()
        return start[:1] == b"<" and (start[1:2].isalpha() or start[1:2] in (b"!", b"?"))


class HttpClient:
    """Sends requests to one server. Any thread may use it.

    Without `reuse`, each request has a connection of its own. That is for requests that must not be
    repeated: on a kept connection that the server has closed, one would seem to be lost on its way.
    """

    def __init__(
        self, url: str, *, tls: ssl.SSLContext | None = None, reuse: bool = False, proxies: bool = True
    ) -> None:
        self._url, self._tls, self._reuse = urlsplit(url), tls, reuse
        self._proxies = proxies and not (self._url.scheme == "http" and is_loopback(self._url.hostname or ""))

    def request(
        self, path: str, body: bytes | None, headers: Mapping[str, str], *, seconds: float
    ) -> HttpReply:
        """POST the body, or GET without one, at `path` under the client's URL. Raises NoReplyError.

        A redirect that keeps the body is followed, but only within the server: any other would show the
        headers to another party.
        """
        url = self._url._replace(path=self._url.path + path).geturl()
        reply = self._send(url, body, headers, seconds)
        for _ in range(_MAX_REDIRECTS):
            if reply.status not in (307, 308) or not (moved := _same_server(url, reply)):
                break
            reply = self._send(url := moved, body, headers, seconds)
        return reply

    def close(self) -> None:
        if client := self.__dict__.pop("_client", None):
            client.close()

    @cached_property
    def _client(self) -> "httpx2.Client":
        import httpx2

        # Loading the system's authorities takes a megabyte and some time, which plain HTTP can be spared.
        plain = self._url.scheme == "http" and not self._proxies
        return httpx2.Client(
            headers={"user-agent": USER_AGENT},
            verify=self._tls or (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else True),
            trust_env=self._proxies,
            limits=httpx2.Limits(max_keepalive_connections=4 if self._reuse else 0),
        )

    def _send(self, url: str, body: bytes | None, headers: Mapping[str, str], seconds: float) -> HttpReply:
        import httpx2

        deadline, content = time.monotonic() + seconds, bytearray()
        try:
            with self._client.stream(
                "GET" if body is None else "POST",
                url,
                content=body,
                headers={k.encode(): v.encode(errors="surrogateescape") for k, v in headers.items()},
                timeout=httpx2.Timeout(seconds, connect=min(_CONNECT_SECONDS, seconds)),
            ) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > _MAX_REPLY_BYTES:
                        break
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("The reply does not end.")
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise no_reply(error, seconds) from None
        return HttpReply(response.status_code, dict(response.headers), bytes(content))


def no_reply(error: BaseException | None, seconds: float) -> NoReplyError:
    """What an error of httpx2's means. The OpenAI SDK gives one as the cause of its own."""
    import httpx2

    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return NoReplyError(f"cannot be reached ({error})", sent=False)
    if isinstance(error, httpx2.InvalidURL | httpx2.UnsupportedProtocol | httpx2.LocalProtocolError):
        return NoReplyError("has a URL or a header that cannot be sent", sent=False)
    if isinstance(error, httpx2.TimeoutException):
        return NoReplyError(f"gave no answer in {seconds:.3g} s", sent=True, timed_out=True)
    return NoReplyError("cut off its reply", sent=True)


def _same_server(url: str, redirect: HttpReply) -> str | None:
    """The redirect's target if it has the same origin, or is the same host's move from HTTP to HTTPS."""
    try:
        old, new = urlsplit(url), urlsplit(urljoin(url, redirect.headers.get("location", "")))
        ports = (old.scheme, old.port or _port(old.scheme)), (new.scheme, new.port or _port(new.scheme))
    except ValueError:
        return None
    same = ports[0] == ports[1] or ports == (("http", 80), ("https", 443))
    return new.geturl() if same and old.hostname == new.hostname and new != old else None


def _port(scheme: str) -> int:
    return 443 if scheme == "https" else 80
