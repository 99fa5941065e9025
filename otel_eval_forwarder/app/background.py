"""Wires up the work behind the ports, and answers the admin port's questions about it."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict

from otel_eval_forwarder.app.delivery import Exporters
from otel_eval_forwarder.app.loops import Loop
from otel_eval_forwarder.app.results import results_steps
from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.errors import describe
from otel_eval_forwarder.intake.accepting import overload
from otel_eval_forwarder.intake.closing import follow_clock, save_learned
from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.retention import IntakeRetention
from otel_eval_forwarder.intake.settling import settle_due
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.retention import prune
from otel_eval_forwarder.selection.choosing import Chooser
from otel_eval_forwarder.selection.purging import Subject

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.25
_STEP_SECONDS = 0.5
_POLL_SECONDS = 1  # Each replica reads one small table this often.
_CHORE_SECONDS = 30
_STUCK_SECONDS = 120
_DRAIN_SECONDS = 8
_STOP_SECONDS = 22  # With the ports' grace, this is inside Kubernetes' 30 s.


class Background:
    def __init__(self, local: Local, ledger: Ledger) -> None:
        self._local, self._ledger = local, ledger
        self.stopping = threading.Event()
        self._chooser = Chooser(local, ledger, self.stopping)
        self._retention = IntakeRetention(local)
        self._loops: list[Loop] = []
        self._settling = self._add("settle", self._settle, _SETTLE_SECONDS)
        self._add("choose", self._chooser.step, _STEP_SECONDS)
        self._add("tidy", self._tidy, _CHORE_SECONDS)
        self._add("prune", self._as_forwarder(self._prune), 2 * _CHORE_SECONDS)
        settings = local.settings
        if ledger.shared:
            self._add("lease", self._chooser.poll, _POLL_SECONDS)
        runtime = Runtime(
            settings,
            ledger,
            local.queue,
            local.metrics,
            local.intake.replica,
            local.clock.now,
            random.Random(),
            self.stopping,
        )
        self._exporters = Exporters(runtime)
        for step in [*self._exporters.steps, *results_steps(runtime), *self._azure_steps(runtime)]:
            self._add(step.name, self._as_forwarder(step.run) if step.leader_only else step.run, step.seconds)

    def start(self) -> None:
        for loop in self._loops:
            loop.thread.start()

    def stop(self) -> bool:
        """Returns whether every step ended in time."""
        self.stopping.set()
        latest = time.monotonic() + _STOP_SECONDS
        threads = [loop.thread for loop in self._loops if loop.thread.is_alive()]
        if self._ledger.shared:
            threads.append(threading.Thread(target=self._hand_over, daemon=True))
            threads[-1].start()
        else:
            self._exporters.drain(_DRAIN_SECONDS)
        for thread in threads:
            thread.join(max(0, latest - time.monotonic()))
        return not any(thread.is_alive() for thread in threads)

    def alive(self) -> bool:
        running = all(loop.thread.is_alive() for loop in self._loops)
        return self.stopping.is_set() or (
            running and time.monotonic() - self._settling.stepped_at < _STUCK_SECONDS
        )

    def unready_reason(self) -> str | None:
        if self.stopping.is_set():
            return "The sidecar is stopping."
        return self._local.failure or self._settling.failure or overload(self._local)

    def flush(self) -> Mapping[str, object]:
        return asdict(self._chooser.flush())

    def purge(self, kind: str, value: str) -> Mapping[str, object]:
        return {"erased": self._chooser.purge(Subject(kind, value))}

    def _add(self, name: str, step: Callable[[], object], seconds: float) -> Loop:
        self._loops.append(Loop(name, step, seconds, self._local.metrics, self.stopping))
        return self._loops[-1]

    def _azure_steps(self, runtime: Runtime) -> Iterator[Step]:
        """Azure's libraries are loaded only if the settings call for them."""
        if runtime.settings.sending:
            from otel_eval_forwarder.app.judging import judging_steps

            yield from judging_steps(runtime)

    def _as_forwarder(self, step: Callable[[], object]) -> Callable[[], object]:
        return lambda: self._chooser.lease.held and step()

    def _settle(self) -> None:
        local = self._local
        local.probe_disk()
        while True:
            follow_clock(local)
            more = settle_due(local)
            self._settling.stepped_at = time.monotonic()
            if not more or self.stopping.is_set():
                return

    def _tidy(self) -> None:
        save_learned(self._local)
        self._retention.step()

    def _prune(self) -> None:
        local = self._local
        while prune(self._ledger, local.settings, local.clock.now()) and not self.stopping.wait(0.1):
            pass

    def _hand_over(self) -> None:
        try:
            self._chooser.hand_over(lambda: self._exporters.drain(_DRAIN_SECONDS))
        except Exception as error:  # noqa: BLE001 (the stop must go on)
            log.error("Candidates stay on this replica's disk until its next start. %s", describe(error))
