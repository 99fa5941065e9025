"""Wires up the work behind the ports, and answers the admin port's questions about it."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

import msgspec

from otel_eval_forwarder.app.delivery import Exporters
from otel_eval_forwarder.app.runtime import Loop, Runtime, Step
from otel_eval_forwarder.erasure.targets import PurgeTarget
from otel_eval_forwarder.errors import StoreUnavailableError, describe
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.ledger.clocks import RetentionClock
from otel_eval_forwarder.ledger.retention import prune
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.rate_limited_log import RateLimitedLog
from otel_eval_forwarder.results.alerts import Watcher, Webhook
from otel_eval_forwarder.results.events import ScoreEvents
from otel_eval_forwarder.selection.chooser import Chooser
from otel_eval_forwarder.selection.learning import Trainer

# The background steps that follow from scores.


def results_steps(runtime: Runtime) -> list[Step]:
    settings, ledger, metrics, clock = runtime.settings, runtime.ledger, runtime.metrics, runtime.clock
    steps = [Step("assess", Watcher(settings, ledger, clock, runtime.stopping).step, seconds=2)]
    if settings.webhook_url:
        steps.append(Step("alert", Webhook(settings, ledger, metrics, clock=clock).step, seconds=1))
    if settings.results_endpoint:
        steps.append(Step("announce", ScoreEvents(ledger, runtime.queue).step))
    return steps


log = logging.getLogger(__name__)

_POLL_SECONDS = 1  # Each replica reads one small table this often.
_CLOCK_SECONDS = 5
_CHORE_SECONDS = 30
_STUCK_SECONDS = 120
_DRAIN_SECONDS = 8
_STOP_SECONDS = 22  # With the ports' grace, this is inside Kubernetes' 30 s.


class Background:
    def __init__(self, runtime: Runtime, intake: Intake, chooser: Chooser, retention: RetentionClock) -> None:
        self._retention, self._notices = retention, RateLimitedLog(log, time.monotonic)
        self._runtime, self._intake, self._chooser = runtime, intake, chooser
        self.stopping = runtime.stopping
        self._exporters = Exporters(runtime)
        self._loops = [Loop(step, runtime, lambda: chooser.lease.held) for step in self._steps()]
        self._settling = self._loops[0]
        self._handed_over = False

    def start(self) -> None:
        for loop in self._loops:
            loop.thread.start()

    def stop(self) -> bool:
        """Returns whether every step ended in time."""
        self.stopping.set()
        latest = time.monotonic() + _STOP_SECONDS
        threads = [threading.Thread(target=self._hand_over, daemon=True)]
        threads[0].start()
        threads += [loop.thread for loop in self._loops if loop.thread.is_alive()]
        for thread in threads:
            thread.join(max(0, latest - time.monotonic()))
        if left := self._intake.left_on_disk():
            log.warning("Left in %s for the next start: %s.", self._runtime.settings.state_dir, left)
        return not any(thread.is_alive() for thread in threads)

    @property
    def kept_from_fleet(self) -> bool:
        """After a stop: whether this replica's disk holds what the others needed."""
        return self._runtime.ledger.shared and not self._handed_over

    def alive(self) -> bool:
        running = all(loop.thread.is_alive() for loop in self._loops)
        return self.stopping.is_set() or (
            running and time.monotonic() - self._settling.stepped_at < _STUCK_SECONDS
        )

    def unready_reason(self) -> str | None:
        if self.stopping.is_set():
            return "The sidecar is stopping."
        return (
            self._runtime.ledger.clock.disagreement()
            or self._intake.unready_reason()
            or self._settling.failure
        )

    def flush(self) -> Mapping[str, object]:
        return asdict(self._chooser.flush())

    def judge(self, trace_id: str) -> Mapping[str, object]:
        replies = self._chooser.judge(bytes.fromhex(trace_id))
        return {"turns": replies, "dry_run": not self._runtime.settings.sending}

    def purge(self, kind: str, value: str) -> Mapping[str, object]:
        subject = PurgeTarget(kind, value)
        return msgspec.structs.asdict(self._chooser.eraser.receipt(self._chooser.purge(subject), subject))

    def _steps(self) -> Iterator[Step]:
        runtime, chooser = self._runtime, self._chooser
        trainer = Trainer(runtime.settings, runtime.ledger)
        # Larger batches cost less for each trace.
        yield Step(
            "settle", self._settle, min(1, max(0.25, runtime.settings.settle_seconds / 2)), leader_only=False
        )
        yield Step("publish", chooser.publish, leader_only=False)
        yield Step("choose", chooser.merge)
        if runtime.settings.conversation_budget:
            yield Step("conversations", chooser.conversations.step, _POLL_SECONDS)
        yield Step(
            "learn", lambda: self._intake.use_models(trainer.models()), _POLL_SECONDS, leader_only=False
        )
        yield Step("clock", self._check_clocks, _CLOCK_SECONDS, leader_only=False)
        yield Step("tidy", self._tidy, _CHORE_SECONDS, leader_only=False)
        yield Step("prune", self._prune, 2 * _CHORE_SECONDS)
        if runtime.ledger.shared:
            yield Step("lease", chooser.poll, _POLL_SECONDS, leader_only=False)
        for step in self._exporters.steps:
            yield replace(step, run=partial(self._once_caught_up, step))
        yield from results_steps(runtime)
        if runtime.settings.sending:  # A judge's libraries are loaded only if the settings call for them.
            from otel_eval_forwarder.app.judging import judging_steps

            yield from judging_steps(runtime)

    def _once_caught_up(self, step: Step) -> None:
        if self._chooser.eraser.caught_up.is_set():
            step.run()

    def _settle(self) -> None:
        while self._intake.settle() and not self.stopping.is_set():
            self._settling.stepped_at = time.monotonic()

    def _check_clocks(self) -> None:
        ledger = self._runtime.ledger
        with suppress(StoreUnavailableError):  # Other steps report that.
            ledger.read_clock()
        if disagreement := ledger.clock.disagreement():
            self._notices.warn("clock", f"{disagreement} Until then this replica is not ready.")
        self._retention.step()

    def _tidy(self) -> None:
        runtime, now = self._runtime, self._retention.now()
        self._intake.tidy(now)
        runtime.queue.expire(now - runtime.settings.content_days * DAY_SECONDS)

    def _prune(self) -> None:
        runtime = self._runtime
        while prune(runtime.ledger, runtime.settings, self._retention.now()) and not self.stopping.wait(0.1):
            pass

    def _hand_over(self) -> None:
        try:
            self._intake.save_learned()
            self._handed_over = self._chooser.hand_over(lambda: self._exporters.drain(_DRAIN_SECONDS))
        except Exception as error:  # noqa: BLE001 (the stop must go on)
            log.error("Candidates stay on this replica's disk until its next start. %s", describe(error))
