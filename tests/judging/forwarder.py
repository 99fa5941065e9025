"""The whole sidecar in this process, through the real SDKs to the stand-in, on a clock that tests move."""

import itertools
import random
import threading
from collections import Counter
from time import sleep

from sqlalchemy import select

from otel_eval_forwarder.judging.arrival import Arrivals
from otel_eval_forwarder.judging.driver import Driver
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.judging.picks import Picks
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.judges import current_fault
from otel_eval_forwarder.ledger.spending import spent_on
from otel_eval_forwarder.selection.limits import today
from otel_eval_forwarder.settings import Settings
from tests.support.replica import Replica
from tests.support.traffic import trace_id, traces

POLL, RECONCILE = 30, 600  # The defaults.


class Forwarder(Replica):
    def __init__(self, time, **settings):
        self._given, self._numbers = settings, itertools.count()
        super().__init__(time, **settings)

    def __exit__(self, *_):
        self.judges.close()
        super().__exit__()

    def _open(self):
        super()._open()
        self.judges = Judges(self.settings, self.ledger, lambda: self.time.now)
        self.stopping = threading.Event()
        rng, parts = random.Random(1), (self.settings, self.ledger, self.metrics)
        self.arrivals = Arrivals(*parts, None, None, clock=self.judges.clock, rng=rng)
        own = {"replica": self.intake.replica, "rng": rng, "stopping": self.stopping}
        self.driver = Driver(self.judges, Picks(self.judges), self.metrics, **own)

    def restart(self, **changes):
        self._given |= changes
        self.settings = Settings(**self._given)
        super().restart()

    def choose(self, count=3, agents=("support",)):
        """A window with that many new traces of each agent. Returns their IDs."""
        sent = []
        for agent in agents:
            numbers = list(itertools.islice(self._numbers, count))
            self.send(traces(numbers, agent, end=self.time.now))
            sent += (trace_id(number).hex() for number in numbers)
        self.wait(self.settings.settle_seconds)
        self.close_window()
        return sorted(sent)

    def forward(self, after=0):
        self.time.advance(after)
        if self.settings.judge == "traces":
            self.arrivals.step()
        if self.settings.sending:
            self.driver.step()
        while (local := self.judges._opened.get("local")) and local._pool.busy:
            sleep(0.002)  # Its calls are made on other threads.

    def forward_for(self, seconds, every=POLL):
        for _ in range(seconds // every):
            self.forward(every)

    @property
    def states(self):
        return Counter(pick.state for pick in self.picks)

    @property
    def notes(self):
        return " ".join({pick.note for pick in self.picks})

    @property
    def scores(self):
        """Each with its criteria."""
        own = tables.criteria.c["judge", "model", "rubric_version", "threshold", "complete"]
        query = select(tables.scores, *own).where(tables.criteria.c.id == tables.scores.c.criteria_id)
        return self.rows(query.subquery())

    @property
    def verdicts(self):
        return {(score.turn_id, score.evaluator): score.verdict for score in self.rows(tables.scores)}

    @property
    def spent(self):
        with self.ledger.read() as db:
            return spent_on(db, self.time.now)

    @property
    def fault(self):
        with self.ledger.read() as db:
            return current_fault(db, self.time.now)

    @property
    def today(self):
        with self.ledger.read() as db:
            return today(db, self.settings, self.time.now)
