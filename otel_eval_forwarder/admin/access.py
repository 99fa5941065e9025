"""Who may use which route of the admin port, and the reply to a request that is refused."""

import base64
import hashlib
import hmac
import ipaddress
import re
import secrets

from aiohttp import hdrs, web
from markupsafe import Markup

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.results.scope import NotFoundError
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.settings.types import is_loopback

# The error page has a style of its own, since whoever is refused cannot load the style sheet either.
_STYLE = (
    ":root{color-scheme:light dark;font:16px/1.5 system-ui,sans-serif}"
    "body{max-width:36rem;margin:15vh auto;padding:0 1.25rem;overflow-wrap:anywhere}"
    "h1{margin:0;font-size:1.6rem}small{opacity:.75}"
)
STYLE_SOURCE = f"'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'"
"""The hash that lets that style through the content security policy."""

_ERROR_PAGE = Markup("""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{heading} · otel-eval-forwarder</title><style>{style}</style>
<main><small>otel-eval-forwarder</small><h1>{heading}</h1><p>{message}</p>
<p><a href="{root}">{way_on}</a></p></main></html>
""")
_HEADINGS = {401: "Sign in", 403: "Not allowed", 404: "Not found"}


def status_of(error: ForwarderError) -> int:
    if isinstance(error, NotFoundError):
        return 404
    return 400 if isinstance(error, UsageError) else 503


def error_reply(request: web.Request, status: int, message: str) -> web.Response:
    """A page for a browser, and JSON for any other client."""
    if request.path.startswith("/api/") or "text/html" not in request.headers.get(hdrs.ACCEPT, ""):
        return web.json_response({"error": message}, status=status)
    page = _ERROR_PAGE.format(
        heading=_HEADINGS.get(status, "That did not work"),
        style=_STYLE,
        message=message,
        root="" if status == 401 else "./" + "../" * (request.rel_url.raw_path.count("/") - 1),
        way_on="Try again" if status == 401 else "Go to the overview",
    )
    return web.Response(status=status, text=page, content_type="text/html")


_PROBES = frozenset({"/healthz", "/readyz"})
_FORMS = frozenset({"/review", "/verdict", "/dismiss", "/spending"})
# A proxy on this machine makes every peer look like loopback. These headers give it away.
_PROXY_HEADER = re.compile(
    r"(?i)via|forwarded|x-(?:forwarded|original|envoy)-.*|(?:x-real|.*-client|.*-connecting)-ip"
)
_NO_TOKEN = f"Send {PREFIX}ADMIN_TOKEN as a bearer token, or as the password of any user."
_NOT_LOCAL = f"Beyond loopback or through a proxy, this needs {PREFIX}ADMIN_TOKEN to be set."


def check_access(settings: Settings, request: web.Request) -> web.Response | None:
    """Returns the reply that refuses the request, or None if it may go on."""
    if request.path in _PROBES:
        return None
    token = settings.admin_token
    if token and not hmac.compare_digest(_offered_token(request), _bytes(token.get_secret_value())):
        reply = error_reply(request, 401, _NO_TOKEN)
        reply.headers[hdrs.WWW_AUTHENTICATE] = 'Basic realm="otel-eval-forwarder", charset="UTF-8"'
        return reply
    if request.path == "/metrics":
        return None
    if not token and not _is_local(request):
        return error_reply(request, 403, _NOT_LOCAL)
    if not _knows_host(settings, request):
        return error_reply(request, 403, f"This host name is not in {PREFIX}ADMIN_HOSTS.")
    if request.method == hdrs.METH_POST and hdrs.ORIGIN in request.headers:  # A browser always sends it.
        if request.path not in _FORMS:
            return error_reply(request, 403, "A web page may not do this. Use the command line.")
        if not _is_same_origin(request):
            return error_reply(request, 403, "This form came from another site, so nothing was changed.")
    return None


def form_token(settings: Settings) -> str:
    """The secret that each form carries against forgery. Replicas with one admin token share it."""
    secret = settings.admin_token.get_secret_value() if settings.admin_token else secrets.token_hex()
    return hmac.new(_bytes(secret), b"form", "sha256").hexdigest()


def _is_same_origin(request: web.Request) -> bool:
    """`Sec-Fetch-Site` holds behind a proxy too, but browsers send it only over HTTPS and on loopback."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return request.headers[hdrs.ORIGIN].partition("://")[2] == request.host


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _offered_token(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() == "bearer":
        return _bytes(value.strip())
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _is_local(request: web.Request) -> bool:
    return is_loopback(request.remote or "") and not any(map(_PROXY_HEADER.fullmatch, request.headers))


def _knows_host(settings: Settings, request: web.Request) -> bool:
    """An outside page can point its own name at this port, but cannot pose as an address."""
    host = _host_name(request.headers.get(hdrs.HOST, ""))
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host in map(_host_name, ("localhost", settings.admin_address.host, *settings.admin_hosts))
    return True


def _host_name(authority: str) -> str:
    """The host name alone, also where a setting gives it with a scheme or a port."""
    host = authority.lower().removeprefix("http://").removeprefix("https://").rstrip("/")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].rstrip(".")
