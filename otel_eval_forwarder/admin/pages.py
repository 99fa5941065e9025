"""Serves each view as a page, and as JSON under /api."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache, partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from otel_eval_forwarder import __version__
from otel_eval_forwarder.admin import views
from otel_eval_forwarder.admin.views import PageRequest, Query
from otel_eval_forwarder.admin.worker import Worker
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.ledger.database import Ledger, storable
from otel_eval_forwarder.results import figures
from otel_eval_forwarder.results.scope import NotFoundError, moment
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.traces.outcomes import Outcome

if TYPE_CHECKING:
    from jinja2 import Environment

_VIEWS: Mapping[str, Callable[[PageRequest], msgspec.Struct]] = {
    "overview": views.overview,
    "agent": views.agent,
    "window": views.window,
    "budget": views.budget,
    "trace": views.trace,
}
_ASSETS = {"style.css": "text/css", "icon.svg": "image/svg+xml"}


class Pages:
    def __init__(
        self, settings: Settings, ledger: Ledger, worker: Worker, clock: Callable[[], float]
    ) -> None:
        self._settings, self._ledger, self._worker, self._clock = settings, ledger, worker, clock

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(f"/{_path(name)}", partial(self._serve, name, False)) for name in _VIEWS),
            *(web.get(f"/api/{name}", partial(self._serve, name, True)) for name in _VIEWS),
            *(web.get(f"/{name}", partial(_serve_asset, name)) for name in _ASSETS),
        ]

    async def _serve(self, name: str, as_json: bool, request: web.Request) -> web.Response:
        given = {key: storable(value) for key, value in request.query.items() if value}
        key = (name, as_json, *sorted(given.items()))
        status, body = await self._worker.run(key, partial(self._prepare, name, as_json, given))
        content_type = "application/json" if as_json else "text/html"
        return web.Response(status=status, body=body, content_type=content_type, charset="utf-8")

    def _prepare(self, name: str, as_json: bool, given: Mapping[str, str]) -> tuple[int, bytes]:
        now, query = self._clock(), Query()
        try:
            query = _query(given)
            with self._ledger.read() as db:
                view = _VIEWS[name](PageRequest(db, self._settings, query, now))
        except ForwarderError as error:
            if as_json:
                return status_of(error), msgspec.json.encode({"error": str(error)})
            return status_of(error), self._render("error", query, now, error=error, status=status_of(error))
        if as_json:
            caveats = {"dry_run": not self._settings.sending, "banner": self._settings.page_banner}
            return 200, msgspec.json.encode(caveats | msgspec.structs.asdict(view))
        return 200, self._render(name, query, now, view=view)

    def _render(self, name: str, query: Query, now: float, **values: object) -> bytes:
        page = _templates().get_template(f"{name}.html")
        return page.render(
            name=name,
            query=query,
            now=moment(now),
            settings=self._settings,
            link=partial(_link, query),
            here=partial(_here, query, name),
            **values,
        ).encode()


def status_of(error: ForwarderError) -> int:
    if isinstance(error, NotFoundError):
        return 404
    return 400 if isinstance(error, UsageError) else 503


def _query(given: Mapping[str, str]) -> Query:
    try:
        return msgspec.convert(given, Query, strict=False)
    except msgspec.ValidationError:
        raise UsageError("A page number is a whole number from 1 to 1,000,000.") from None


async def _serve_asset(name: str, _: web.Request) -> web.Response:
    return web.Response(body=_asset(name), content_type=_ASSETS[name], charset="utf-8")


@cache
def _asset(name: str) -> bytes:
    return files(__package__).joinpath("static", name).read_bytes()


def _path(name: str) -> str:
    return "" if name == "overview" else name


def _address(name: str, parameters: Mapping[str, Any]) -> str:
    """Relative, so that the pages also work under a proxy's path prefix."""
    plain = Query()
    given = {
        key: f"{value:%Y-%m-%dT%H:%M:%SZ}" if isinstance(value, datetime) else value
        for key, value in parameters.items()
        if value != getattr(plain, key)
    }
    return f"./{_path(name)}?{urlencode(given)}".removesuffix("?")


def _link(query: Query, name: str, **parameters: object) -> str:
    """To another page, over the same range."""
    return _address(name, {"since": query.since, "until": query.until} | parameters)


def _here(query: Query, name: str, prefix: str = "", **changes: object) -> str:
    return _address(prefix + name, msgspec.structs.asdict(query) | changes)


def _is_web_address(url: str | None) -> bool:
    """Any other scheme could run a script when it is clicked."""
    return (url or "").lower().startswith(("https://", "http://"))


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(version=__version__, prefix=PREFIX, interval=figures.interval)
    templates.filters.update(
        percent=figures.percent,
        number=figures.number,
        counted=figures.counted,
        when=figures.when,
        why={reason.value: reason.text for reason in Reason}.get,
        meaning=lambda outcome: Outcome(outcome).meaning,
        share=lambda share: f"{100 * min(1, share):.2f}%",  # A length in a drawing.
    )
    templates.tests["web_address"] = _is_web_address
    return templates
