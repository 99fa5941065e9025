"""The admin port's routes."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from otel_eval_forwarder.admin.access import refusal
from otel_eval_forwarder.admin.control import Control
from otel_eval_forwarder.admin.gauges import Gauges
from otel_eval_forwarder.admin.pages import Pages, status_of
from otel_eval_forwarder.admin.worker import Worker
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.settings import Settings

_MAX_BODY_BYTES = 64 * 2**10  # Bodies hold only IDs and names.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

T = TypeVar("T")


class _Purge(msgspec.Struct, frozen=True):
    kind: str
    value: str


class _Judge(msgspec.Struct, frozen=True):
    trace_id: str


class _Operations:
    """The routes that machines use."""

    def __init__(self, metrics: Metrics, gauges: Gauges, control: Control, pages: Worker) -> None:
        self._metrics, self._gauges, self._control, self._pages = metrics, gauges, control, pages
        self._acting = asyncio.Lock()  # One thread at most is lent to flushes, requests and purges.

    async def health(self, _: web.Request) -> web.Response:
        if self._control.alive():
            return web.Response(text="ok\n")
        return web.Response(status=503, text="Background work has stopped.\n")

    async def readiness(self, _: web.Request) -> web.Response:
        reason = self._control.unready_reason()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    async def scrape(self, _: web.Request) -> web.Response:
        stored = await self._gauges.text()
        counted = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return web.Response(body=counted + stored, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def flush(self, _: web.Request) -> web.Response:
        return await self._act(self._control.flush)

    async def purge(self, request: web.Request) -> web.Response:
        asked = await _body(request, _Purge, 'the strings "kind" and "value"')
        return await self._act(partial(self._control.purge, asked.kind, asked.value))

    async def judge(self, request: web.Request) -> web.Response:
        asked = await _body(request, _Judge, 'the string "trace_id"')
        return await self._act(partial(self._control.judge, identifiers.trace_id(asked.trace_id)))

    async def _act(self, action: Callable[[], Mapping[str, object]]) -> web.Response:
        async with self._acting:
            try:
                done = await asyncio.to_thread(action)
            finally:
                self._pages.forget()
        return web.Response(body=msgspec.json.encode(dict(done)), content_type="application/json")


async def _body(request: web.Request, shape: type[T], fields: str) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (ValueError, RecursionError):
        raise UsageError(f"The body must be JSON with {fields}.") from None


def create_app(
    settings: Settings,
    ledger: Ledger,
    metrics: Metrics,
    control: Control,
    *,
    clock: Callable[[], float] = time.time,
) -> web.Application:
    pages, scrapes = Worker(), Worker()  # Apart, so that a slow page does not hold up a scrape.
    operations = _Operations(metrics, Gauges(settings, ledger, scrapes, clock), control, pages)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refused := refusal(settings, request)) is not None:
            return refused
        try:
            return await handler(request)
        except ForwarderError as error:
            return web.json_response({"error": str(error)}, status=status_of(error))

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def close(_: web.Application) -> None:
        pages.close()
        scrapes.close()

    app = web.Application(middlewares=[guard], client_max_size=_MAX_BODY_BYTES)
    app.on_response_prepare.append(add_headers)
    app.on_cleanup.append(close)
    app.add_routes(
        [
            web.get("/healthz", operations.health),
            web.get("/readyz", operations.readiness),
            web.get("/metrics", operations.scrape),
            web.post("/flush", operations.flush),
            web.post("/judge", operations.judge),
            web.post("/purge", operations.purge),
            *Pages(settings, ledger, pages, clock).routes(),
        ]
    )
    return app
