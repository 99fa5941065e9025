"""The admin port: its guard, and the routes that probes, Prometheus and commands use."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Protocol, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from otel_eval_forwarder.admin.access import STYLE_SOURCE, check_access, error_reply, form_token, status_of
from otel_eval_forwarder.admin.gauges import Gauges
from otel_eval_forwarder.admin.pages import Forms, Pages
from otel_eval_forwarder.admin.worker import CachingWorker
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.settings import Settings


class Control(Protocol):
    """What the admin port asks of the running sidecar."""

    def alive(self) -> bool:
        """False once only a restart can help. Called on the event loop, so it must not block."""

    def unready_reason(self) -> str | None:
        """Why exports should go elsewhere for now. Called on the event loop, so it must not block."""

    def flush(self) -> Mapping[str, object]:
        """Makes the open window's picks now. May block."""

    def judge(self, trace_id: str) -> Mapping[str, object]:
        """Picks the turns of a trace, whose ID is 32 hex digits. May block."""

    def purge(self, kind: str, value: str) -> Mapping[str, object]:
        """Erases the stored content of a trace, a conversation, a user or an agent. May block."""


_MAX_BODY_BYTES = 64 * 2**10  # JSON bodies hold only IDs, names and a pause's reason.
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'self' {STYLE_SOURCE}; img-src 'self'; form-action 'self'; "
        "script-src 'self'; connect-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With none, a browser would not name the origin of a form either.
    "X-Content-Type-Options": "nosniff",
}

T = TypeVar("T")


class _PurgeBody(msgspec.Struct, frozen=True):
    kind: str
    value: str


class _JudgeBody(msgspec.Struct, frozen=True):
    trace_id: str


class _PauseBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    reason: Annotated[str, msgspec.Meta(max_length=500)] = ""


class _ResumeBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    discard: bool = False


class _MachineRoutes:
    """Probes, metrics, and the routes behind `flush`, `judge` and `purge`."""

    def __init__(self, metrics: Metrics, gauges: Gauges, control: Control, pages: CachingWorker) -> None:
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
        body = await _read_body(request, _PurgeBody, 'the strings "kind" and "value"')
        return await self._act(partial(self._control.purge, body.kind, body.value))

    async def judge(self, request: web.Request) -> web.Response:
        body = await _read_body(request, _JudgeBody, 'the string "trace_id"')
        return await self._act(partial(self._control.judge, identifiers.trace_id(body.trace_id)))

    async def _act(self, action: Callable[[], Mapping[str, object]]) -> web.Response:
        async with self._acting:
            return await _apply_change(action, self._pages)


@dataclass(frozen=True)
class _PauseSwitch:
    """Stops and restarts spending. It never waits behind a flush."""

    ledger: Ledger
    pages: CachingWorker
    clock: Callable[[], float]

    async def pause(self, request: web.Request) -> web.Response:
        body = await _read_body(request, _PauseBody, 'at most "reason", a string of up to 500 characters')
        return await _apply_change(partial(self._pause, " ".join(body.reason.split())), self.pages)

    async def resume(self, request: web.Request) -> web.Response:
        body = await _read_body(request, _ResumeBody, 'at most "discard", which is true or false')
        return await _apply_change(partial(self._resume, body.discard), self.pages)

    def _pause(self, reason: str) -> Mapping[str, object]:
        with self.ledger.write() as db:
            return spending.pause(db, reason, self.clock()).reply

    def _resume(self, discard: bool) -> Mapping[str, object]:
        with self.ledger.write() as db:
            return spending.resume(db, self.clock(), discard=discard)


async def _apply_change(action: Callable[[], Mapping[str, object]], pages: CachingWorker) -> web.Response:
    try:
        done = await asyncio.to_thread(action)
    finally:
        pages.clear()
    return web.Response(body=msgspec.json.encode(dict(done)), content_type="application/json")


async def _read_body(request: web.Request, shape: type[T], fields: str) -> T:
    try:
        return msgspec.json.decode(await request.read() or b"{}", type=shape)
    except (ValueError, RecursionError):
        raise UsageError(f"The body must be JSON with {fields}.") from None


def create_app(
    settings: Settings,
    ledger: Ledger,
    metrics: Metrics,
    control: Control,
    redaction: Redaction,
    clock: Callable[[], float],
) -> web.Application:
    pages, scrapes = CachingWorker(), CachingWorker()  # A slow page must not hold up a scrape.
    machine = _MachineRoutes(metrics, Gauges(settings, ledger, scrapes, clock), control, pages)
    switch, token = _PauseSwitch(ledger, pages, clock), form_token(settings)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refused := check_access(settings, request)) is not None:
            return refused
        try:
            return await handler(request)
        except ForwarderError as error:
            return error_reply(request, status_of(error), str(error))
        except web.HTTPNotFound:
            return error_reply(request, 404, "Nothing is at this address.")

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
            web.get("/healthz", machine.health),
            web.get("/readyz", machine.readiness),
            web.get("/metrics", machine.scrape),
            web.post("/flush", machine.flush),
            web.post("/judge", machine.judge),
            web.post("/purge", machine.purge),
            web.post("/pause", switch.pause),
            web.post("/resume", switch.resume),
            *Pages(settings, ledger, metrics, pages, clock, token).routes(),
            *Forms(ledger, redaction, pages, clock, token).routes(),
        ]
    )
    return app
