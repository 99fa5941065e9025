"""The sidecar's steps in this process, with no ports, on a clock that the test moves."""

import threading
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from sqlalchemy import select

from otel_eval_forwarder.erasure.erasers import receipt_for
from otel_eval_forwarder.erasure.targets import PurgeTarget
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import Note
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.windows import Clock
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.selection.chooser import Chooser
from otel_eval_forwarder.settings import Settings

HOUR, DAY = 3_600, 86_400
MIDNIGHT = 20_000 * DAY
NEVER_CALLED = "http://127.0.0.1:9"  # A Foundry endpoint that makes picks real. A replica sends nothing.


@dataclass
class Time:
    now: float = MIDNIGHT
    """Set it to step the wall clock."""
    elapsed: float = 0

    def advance(self, seconds):
        self.now += seconds
        self.elapsed += seconds


def picks_in(ledger):
    """Each pick with the state of its job, and that job's note in words."""
    state = (column for column in tables.jobs.c if column.name not in tables.picks.c)
    with ledger.read() as db:
        rows = db.execute(select(tables.picks, *state).where(tables.PICK_JOB)).mappings().all()
    return [SimpleNamespace(**row, note=Note(row["note_code"], row["note_detail"]).text) for row in rows]


class Replica:
    def __init__(self, time, **settings):
        self.time, self.settings, self.metrics = time, Settings(**settings), Metrics()
        self._open()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.intake.close()
        self.queue.close()
        self.ledger.close()

    def _open(self):
        self.ledger = Ledger(self.settings, holds_state=True)
        self.queue, clock = (
            Queue(self.settings, self.metrics),
            Clock(lambda: self.time.now, lambda: self.time.elapsed),
        )
        self.intake = Intake(self.settings, self.metrics, clock, self.queue)
        parts = self.settings, self.intake, self.queue, self.ledger, self.metrics
        self.chooser = Chooser(*parts, clock, threading.Event())
        self.intake.settle()

    def restart(self):
        """As after a crash: nothing is saved first."""
        self.__exit__()
        self._open()

    def send(self, export, signal=Signal.TRACES):
        rejections = Rejections()
        self.intake.accept(signal, export, rejections)
        return rejections

    def settle(self):
        while self.intake.settle():
            pass

    def step(self):
        self.settle()
        self.chooser.poll()
        self.chooser.step()

    def wait(self, seconds):
        self.time.advance(seconds)
        self.step()

    def take(self, export):
        """Send it, and let it settle."""
        self.send(export)
        self.wait(self.settings.settle_seconds)

    def purge(self, kind, value):
        """Returns the receipt, without waiting for other replicas."""
        erasure = self.chooser.purge(subject := PurgeTarget(kind, value))
        with self.ledger.read() as db:
            return receipt_for(db, self.settings, erasure, subject)

    def close_window(self):
        self.wait(self.settings.window_seconds - self.time.now % self.settings.window_seconds)

    @property
    def counted(self):
        """By agent and outcome, over all restarts, less what was taken back."""
        return self._by_outcome(self.metrics.traces) - self._by_outcome(self.metrics.corrected_traces)

    def _by_outcome(self, counter):
        (family,) = counter.collect()
        return Counter({(s.labels["agent"], s.labels["outcome"]): s.value for s in family.samples})

    def gauge(self, name):
        samples = (sample for family in self.metrics.registry.collect() for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == f"eval_forwarder_{name}")

    def rows(self, table):
        with self.ledger.read(overdue=True) as db:
            return db.execute(select(table)).all()

    @property
    def picks(self):
        return picks_in(self.ledger)

    @property
    def selections(self):
        return sorted(self.rows(tables.selections), key=lambda row: row.chosen_at)
