"""Follows the ledger in `serve`: assesses the agents that have changed, and raises the alerts that follow."""

import threading
import time
from collections.abc import Callable

from otel_eval_forwarder.ledger.alerts import raise_alerts
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.findings import prune_findings
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.alerts import conditions, stopped
from otel_eval_forwarder.results.assessment import assess, change_mark
from otel_eval_forwarder.settings import Settings

_CHORE_SECONDS = 600  # How long it may go without a pass while nothing changes.
_REST = 5  # After a pass it rests this many times its CPU time, so that intake keeps most of the core.


class Watcher:
    def __init__(
        self, settings: Settings, ledger: Ledger, clock: Callable[[], float], stopping: threading.Event
    ) -> None:
        self._settings, self._ledger, self._clock, self._stopping = settings, ledger, clock, stopping
        self._mark: object = None

    def step(self) -> None:
        began = time.thread_time()
        self.look()
        self._stopping.wait(_REST * (time.thread_time() - began))

    def look(self) -> None:
        settings, now = self._settings, self._clock()
        with self._ledger.read() as db:
            spending = stopped(db, settings, now) if settings.webhook_url else []
            mark = (change_mark(db), spending, now // _CHORE_SECONDS)
        if mark == self._mark:
            return
        with self._ledger.write() as db:
            prune_findings(db, now - settings.retention_days * DAY_SECONDS)
        assess(self._ledger, now, stopping=self._stopping.is_set)
        if settings.webhook_url:
            with self._ledger.read() as db:
                current = conditions(db, settings, now)
            with self._ledger.write() as db:
                raise_alerts(db, current, now)
        self._mark = mark
