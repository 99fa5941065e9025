"""Serves each view as a page and as JSON under /api, and a finding's examples as a file."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files

import msgspec
from aiohttp import hdrs, web

from otel_eval_forwarder.admin.links import Links, path_of
from otel_eval_forwarder.admin.problems import status_of
from otel_eval_forwarder.admin.rendering import render
from otel_eval_forwarder.admin.views import VIEWS
from otel_eval_forwarder.admin.views.overview import Overview
from otel_eval_forwarder.admin.views.request import PageRequest, Query
from otel_eval_forwarder.admin.worker import Worker
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.ledger import pause
from otel_eval_forwarder.ledger.database import Ledger, storable
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.results import dataset
from otel_eval_forwarder.results.findings import finding_by_id
from otel_eval_forwarder.results.scope import EVERYTHING, moment
from otel_eval_forwarder.settings import Settings

_ASSETS = {"style.css": "text/css", "icon.svg": "image/svg+xml"}
_ROW_FORMATS = ("agent", "evaluation", "chat")
_MAX_REUSED_BYTES = 2**20  # A conversation is shown whole, and can take many megabytes.


@dataclass(frozen=True)
class _Prepared:
    status: int
    body: bytes
    reusable: bool
    """Not if its reader is waiting for it to change."""


@dataclass(frozen=True)
class Pages:
    settings: Settings
    ledger: Ledger
    metrics: Metrics
    worker: Worker
    clock: Callable[[], float]
    form_token: str

    def routes(self) -> list[web.RouteDef]:
        views = {f"/{path_of(name)}": partial(self._serve, name, False) for name in VIEWS}
        views |= {f"/api/{name}": partial(self._serve, name, True) for name in VIEWS}
        return [
            *(web.get(path, handler) for path, handler in views.items()),
            *(web.get(f"{path}/", _drop_slash) for path in views if path != "/"),
            *(web.get(f"/{name}", partial(_serve_asset, name)) for name in _ASSETS),
            web.get("/dataset", self._download, allow_head=False),
        ]

    async def _serve(self, name: str, as_json: bool, request: web.Request) -> web.Response:
        given = {key: storable(value) for key, value in request.query.items() if value}
        key = (name, as_json, *sorted(given.items()))
        page = await self.worker.run(key, partial(self._prepare, name, as_json, given))
        if not page.reusable or len(page.body) > _MAX_REUSED_BYTES:
            self.worker.drop(key)
        content_type = "application/json" if as_json else "text/html"
        return web.Response(status=page.status, body=page.body, content_type=content_type, charset="utf-8")

    def _prepare(self, name: str, as_json: bool, given: Mapping[str, str]) -> _Prepared:
        now, query, paused = self.clock(), Query(), None
        try:
            with self.ledger.read() as db:
                paused = current.note if (current := pause.current(db)) else None
                query = Query.of(name, given)
                view = VIEWS[name](PageRequest(db, self.settings, self.metrics, query, now))
        except ForwarderError as error:
            status = status_of(error)
            if as_json:
                return _Prepared(status, msgspec.json.encode({"error": str(error)}), reusable=False)
            body = self._render("error", Links(name, query), now, paused, error=str(error), status=status)
            return _Prepared(status, body, reusable=False)
        if as_json:
            caveats = {"dry_run": not self.settings.sending, "banner": self.settings.page_banner}
            body = msgspec.json.encode(caveats | {"paused": paused} | msgspec.structs.asdict(view))
        else:
            body = self._render(name, Links(name, query), now, paused, view=view)
        return _Prepared(200, body, reusable=not isinstance(view, Overview) or view.has_traffic)

    def _render(self, name: str, links: Links, now: float, paused: str | None, **values: object) -> bytes:
        return render(
            name,
            name=name,
            links=links,
            query=links.query,
            now=moment(now),
            paused=paused,
            settings=self.settings,
            form_token=self.form_token,
            **values,
        )

    async def _download(self, request: web.Request) -> web.StreamResponse:
        row_format = request.query.get("format", _ROW_FORMATS[0])
        if row_format not in _ROW_FORMATS:
            raise UsageError(f"The formats are {', '.join(_ROW_FORMATS)}.")
        finding_id, turn_ids = await asyncio.to_thread(self._examples, storable(request.query.get("id", "")))
        reply = web.StreamResponse()
        reply.content_type = "application/jsonl"
        reply.headers[hdrs.CONTENT_DISPOSITION] = f'attachment; filename="finding-{finding_id}.jsonl"'
        await reply.prepare(request)
        rows = dataset.exported(self.ledger, turn_ids, row_format)
        while row := await asyncio.to_thread(next, rows, None):
            await reply.write(msgspec.json.encode(row) + b"\n")
        return reply

    def _examples(self, given: str) -> tuple[str, list[str]]:
        with self.ledger.read() as db:
            finding_id = finding_by_id(db, given).id
            return finding_id, dataset.matching(db, EVERYTHING, finding=finding_id)


async def _drop_slash(request: web.Request) -> web.Response:
    address = f"../{request.rel_url.parts[-2]}?{request.rel_url.raw_query_string}"
    return web.Response(status=308, headers={hdrs.LOCATION: address.removesuffix("?")})


async def _serve_asset(name: str, _: web.Request) -> web.Response:
    return web.Response(body=_asset(name), content_type=_ASSETS[name], charset="utf-8")


@cache
def _asset(name: str) -> bytes:
    return files(__package__).joinpath("static", name).read_bytes()
