"""The running sidecar: opens its state and its ports, and closes them at a signal."""

import asyncio
import gc
import logging
import math
import os
import random
import signal
import threading
from contextlib import AsyncExitStack, ExitStack, closing

from aiohttp import web

from otel_eval_forwarder import state
from otel_eval_forwarder.admin.server import create_app
from otel_eval_forwarder.app.background import Background
from otel_eval_forwarder.app.runtime import Runtime
from otel_eval_forwarder.appinsights import connection as appinsights
from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.judging import judges
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.clocks import RetentionClock
from otel_eval_forwarder.ledger.database import Ledger, last_used
from otel_eval_forwarder.ledger.judges import forget_faults
from otel_eval_forwarder.ledger.overdue import store_retention
from otel_eval_forwarder.ledger.redaction_key import redaction_for
from otel_eval_forwarder.memory import give_back_freed_memory
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.windows import DAY_SECONDS, Clock
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.receiver.exports import Exports, Sink
from otel_eval_forwarder.receiver.over_grpc import serve_grpc
from otel_eval_forwarder.receiver.over_http import serve_http
from otel_eval_forwarder.receiver.ports import GRACE_SECONDS, listen
from otel_eval_forwarder.relay import targets as relay_target
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.selection.chooser import Chooser
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.settings.types import is_loopback

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    for part in (judges, appinsights, relay_target):
        part.check_settings(settings)
    give_back_freed_memory()
    metrics, stopping = Metrics(), threading.Event()
    with ExitStack() as stack:
        stack.enter_context(state.exclusive(settings.state_dir))
        used_at = last_used(settings)
        ledger = stack.enter_context(closing(Ledger(settings, holds_state=True)))
        _prepare(ledger, settings)
        clock = Clock(ledger.clock.now)
        redaction = redaction_for(settings, ledger)
        queue = stack.enter_context(closing(Queue(settings, metrics, redaction, clock.now)))
        intake = stack.enter_context(closing(Intake(settings, metrics, clock, queue)))
        runtime = Runtime(
            settings, ledger, queue, metrics, intake.replica, clock.now, random.Random(), stopping
        )
        chooser = Chooser(settings, intake, queue, ledger, metrics, clock, stopping)
        background = Background(runtime, intake, chooser, RetentionClock(settings, clock, used_at))

        def store(signal: Signal, export: bytes, rejections: Rejections) -> None:
            export = redaction.export(signal, export, rejections)
            # In this order, an export that must be resent is not relayed twice.
            intake.accept(signal, export, rejections)
            if settings.relay_endpoint:
                queue.relay(signal, export)

        admin = create_app(settings, ledger, metrics, background, redaction, clock.now)
        asyncio.run(_listen(runtime, background, store, admin))
        ended = background.stop()
        if background.kept_from_fleet:
            log.error("Stopped without handing everything over. Start it again on the same disk.")
        else:
            log.info("Stopped.")
        if not ended:  # A call hangs. What it began is stored, and is taken up at the next start.
            os._exit(background.kept_from_fleet)
    if background.kept_from_fleet:
        raise SystemExit(1)


def _prepare(ledger: Ledger, settings: Settings) -> None:
    """The first use of the ledger creates or upgrades it."""
    try:
        with ledger.write() as db:
            forget_faults(db, but_judge=settings.judge if settings.sending else "")
            store_retention(db, settings)
            if paused := spending.current_pause(db):
                log.warning("%s", paused.note)
    except StoreUnavailableError as error:
        if not ledger.shared:
            raise
        log.warning("%s Traces are received meanwhile.", error)


async def _listen(runtime: Runtime, background: Background, sink: Sink, admin: web.Application) -> None:
    settings, stop = runtime.settings, asyncio.Event()

    def begin_stop(number: signal.Signals) -> None:
        log.info("Stopping, on %s.", number.name)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`.
            asyncio.get_running_loop().add_signal_handler(number, begin_stop, number)
    async with AsyncExitStack() as stack:
        exports = stack.enter_context(closing(Exports(settings, runtime.metrics, sink)))
        await stack.enter_async_context(serve_http(settings, exports))
        await stack.enter_async_context(serve_grpc(settings, exports))
        runner = web.AppRunner(admin, access_log=None, shutdown_timeout=GRACE_SECONDS / 2)
        await stack.enter_async_context(listen(runner, settings.admin_address, "ADMIN_ADDRESS"))
        gc.freeze()  # What start-up made lasts, so the collector need never look at it again.
        background.start()
        _announce(settings)
        await stop.wait()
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
    windows = math.ceil(DAY_SECONDS / settings.window_seconds)
    each = min(
        settings.daily_limit, (budget + settings.request_budget + settings.conversation_budget) * windows
    )
    limits = (
        f"at most {settings.daily_limit} turns a day (UTC) in all, and {each} for one agent: up to {budget} "
        f"sampled and {settings.request_budget} requested in each window of {settings.window_seconds} s."
    )
    if settings.conversation_budget:
        limits += f" Each of up to {settings.conversation_budget} conversations in a window counts as a turn."
    if settings.daily_cost_limit is not None:
        limits += f" Spending stops at {settings.money(settings.daily_cost_limit)} a day."
    if settings.sending:
        return f"{settings.judge_kind.title} will judge {limits}"
    endpoint = settings.judge_kind.endpoint_variable
    cause = f"{PREFIX}DRY_RUN is set" if settings.dry_run else f"{endpoint} is not set"
    return f"Dry run, since {cause}: no run is created and nothing is judged. It records {limits}"
