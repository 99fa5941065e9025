"""The running sidecar: opens its state and its ports, and closes them at a signal."""

import asyncio
import gc
import logging
import math
import os
import signal
from contextlib import AsyncExitStack, ExitStack, closing, suppress

from aiohttp import web

from otel_eval_forwarder import state
from otel_eval_forwarder.admin.app import create_app
from otel_eval_forwarder.app.background import Background
from otel_eval_forwarder.appinsights import setup as appinsights
from otel_eval_forwarder.delivery.relay import target as relay_target
from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.intake.accepting import accept
from otel_eval_forwarder.intake.closing import follow_clock, save_learned
from otel_eval_forwarder.intake.local import Clock, Local
from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.judging import judges
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.receiver.exports import Exports, Sink
from otel_eval_forwarder.receiver.over_grpc import serve_grpc
from otel_eval_forwarder.receiver.over_http import serve_http
from otel_eval_forwarder.receiver.ports import GRACE_SECONDS, listen
from otel_eval_forwarder.results import events
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.settings.types import is_loopback

log = logging.getLogger(__name__)


def serve(settings: Settings, clock: Clock) -> None:
    for part in (judges, appinsights, relay_target, events):
        part.check_settings(settings)
    metrics = Metrics()
    with ExitStack() as stack:
        stack.enter_context(state.exclusive(settings.state_dir))
        ledger = stack.enter_context(closing(Ledger(settings)))
        _prepare(ledger)
        local = stack.enter_context(closing(Local(settings, metrics, clock)))
        with suppress(StoreUnavailableError):  # The background step tries again, and says why.
            follow_clock(local)
        background = Background(local, ledger)

        def store(signal: Signal, export: bytes, rejections: Rejections) -> None:
            # In this order, an export that must be resent is not relayed twice.
            accept(local, signal, export, rejections)
            if settings.relay_endpoint:
                local.queue.relay(signal, export)

        asyncio.run(_listen(local, ledger, background, store))
        ended = background.stop()
        with suppress(StoreUnavailableError):
            save_learned(local)
        log.info("Stopped.")
        if not ended:  # A call hangs. What it began is stored, and is taken up at the next start.
            os._exit(0)


def _prepare(ledger: Ledger) -> None:
    ledger.check_integrity()
    try:
        ledger.prepare()
    except StoreUnavailableError as error:
        if not ledger.shared:
            raise
        log.warning("%s Traces are received meanwhile.", error)


async def _listen(local: Local, ledger: Ledger, background: Background, sink: Sink) -> None:
    settings, stop = local.settings, asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        exports = stack.enter_context(closing(Exports(settings, local.metrics, sink)))
        await stack.enter_async_context(serve_http(settings, exports))
        await stack.enter_async_context(serve_grpc(settings, exports))
        app = create_app(settings, ledger, local.metrics, background, clock=local.clock.now)
        admin = web.AppRunner(app, access_log=None, shutdown_timeout=GRACE_SECONDS / 2)
        await stack.enter_async_context(listen(admin, settings.admin_address, "ADMIN_ADDRESS"))
        gc.freeze()  # What start-up made lasts, so the collector need never look at it again.
        background.start()
        _announce(settings)
        await stop.wait()
        log.info("Stopping.")
        background.stopping.set()


def _announce(settings: Settings) -> None:
    log.info(
        "Receiving OTLP at %s (gRPC) and %s (HTTP). Dashboard: http://%s/",
        settings.grpc_address,
        settings.http_address,
        settings.admin_address.dialable,
    )
    log.info("%s", _spending(settings))
    warnings = appinsights.setup_warnings(settings) if settings.sending else []
    exposed = not all(is_loopback(a.host) for a in (settings.grpc_address, settings.http_address))
    if exposed and not (settings.otlp_token or settings.tls_client_ca_file):
        warnings.append(f"Whoever reaches the OTLP ports can spend the budget. See {PREFIX}OTLP_TOKEN.")
    if settings.deliver == "all" and not settings.sending:
        warnings.append(f"With {PREFIX}DELIVER=all even a dry run delivers traces, and ingestion is billed.")
    for warning in warnings:
        log.warning("%s", warning)


def _spending(settings: Settings) -> str:
    budget = max([settings.budget, *settings.agent_budgets.values()])
    each = min(settings.daily_limit, budget * math.ceil(DAY_SECONDS / settings.window_seconds))
    limits = (
        f"at most {settings.daily_limit} traces a day (UTC) in all, and {each} for one agent: "
        f"up to {budget} in each window of {settings.window_seconds} s."
    )
    if settings.sending:
        return f"Foundry will judge {limits}"
    cause = f"{PREFIX}DRY_RUN is set" if settings.dry_run else "FOUNDRY_PROJECT_ENDPOINT is not set"
    return f"Dry run, since {cause}: no run is created and nothing is judged. It records {limits}"
