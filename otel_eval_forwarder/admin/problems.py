"""The reply to a request that is refused: a page for a browser, and JSON for any other client."""

import base64
import hashlib

from aiohttp import hdrs, web
from markupsafe import Markup

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.results.scope import NotFoundError

# The page stands alone, since whoever is refused cannot load the style sheet either.
_STYLE = (
    ":root{color-scheme:light dark;font:16px/1.5 system-ui,sans-serif}"
    "body{max-width:36rem;margin:15vh auto;padding:0 1.25rem;overflow-wrap:anywhere}"
    "h1{margin:0;font-size:1.6rem}small{opacity:.75}"
)
STYLE_SOURCE = f"'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'"
"""Lets that style through the content security policy."""

_PAGE = Markup("""<!doctype html>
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


def problem(request: web.Request, status: int, message: str) -> web.Response:
    if request.path.startswith("/api/") or "text/html" not in request.headers.get(hdrs.ACCEPT, ""):
        return web.json_response({"error": message}, status=status)
    page = _PAGE.format(
        heading=_HEADINGS.get(status, "That did not work"),
        style=_STYLE,
        message=message,
        root="" if status == 401 else "./" + "../" * (request.rel_url.raw_path.count("/") - 1),
        way_on="Try again" if status == 401 else "Go to the overview",
    )
    return web.Response(status=status, text=page, content_type="text/html")
