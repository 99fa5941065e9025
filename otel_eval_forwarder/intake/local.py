"""This replica's share of the work: its intake on disk, and the mirror of it in memory.

The disk is the truth. Whenever a change fails halfway, memory is rebuilt from the disk, exactly as
after a crash.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from otel_eval_forwarder.delivery.queue import Queue
from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.intake.assembly import Assembler
from otel_eval_forwarder.intake.parcels import Parcels
from otel_eval_forwarder.intake.pooling import Pools
from otel_eval_forwarder.intake.store import Intake
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.settings import Settings


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.time
    """Unix time, for windows. It may step."""
    elapsed: Callable[[], float] = time.monotonic
    """For how long a trace has been quiet."""


class Local:
    def __init__(self, settings: Settings, metrics: Metrics, clock: Clock) -> None:
        self.settings, self.metrics, self.clock = settings, metrics, clock
        self.queue = Queue(settings, metrics)
        self.intake = Intake(settings.state_dir)
        self._lock = threading.Lock()
        self.failure: str | None = None
        """Why the last export could not be written."""
        self._load()
        metrics.open_traces.set_function(lambda: self.open_traces)
        metrics.intake_bytes.set_function(lambda: self.size)

    @property
    def size(self) -> int:
        return self.assembler.packed_size + self.parcels.packed_size + self.intake.candidates.size

    @property
    def open_traces(self) -> int:
        return len(self.assembler.traces) + len(self.parcels.holding)

    @contextmanager
    def held(self, timeout: float = -1) -> Iterator[None]:
        """The caller's turn. It may change memory only after its own transaction has committed."""
        if not self._lock.acquire(timeout=timeout):
            raise StoreUnavailableError("The sidecar is busy with earlier exports.")
        try:
            if self._stale:
                self._load()
            yield
        finally:
            self._lock.release()

    @contextmanager
    def changing(self) -> Iterator[Intake]:
        """A turn and a transaction, in which memory may be changed along with the disk."""
        with self.held(), self.mirrored():
            yield self.intake

    @contextmanager
    def mirrored(self) -> Iterator[None]:
        """That transaction, for a caller that already has its turn."""
        self._stale = True
        with self.intake.file.transaction():
            yield
        self._stale = False

    def probe_disk(self) -> None:
        """An unready replica gets no exports, so it must find out by itself that the disk has room again."""
        if self.failure:
            with self.held(), self.intake.file.transaction():
                self.intake.fragments.probe()
            self.failure = None

    def restore_pool(self, agent: str, learned: bytes) -> None:
        candidates = map(Candidate.FromString, self.intake.candidates.pool(agent).values())
        self.pools.sampler.restore(agent, list(candidates), learned)

    def close(self) -> None:
        with self._lock:
            self.intake.file.close()
            self.queue.close()

    def _load(self) -> None:
        settings, intake = self.settings, self.intake
        self.assembler = Assembler(settings.settle_seconds, settings.trace_timeout_seconds)
        self.parcels = Parcels(settings.settle_seconds)
        self.pools = Pools(settings)
        with intake.file.transaction():
            self.assembler.add(intake.fragments, self.clock.elapsed())
            for parcel in intake.parcels.load(self.clock.elapsed()):
                self.parcels.add(parcel)
            self.last_row = intake.fragments.last_row()
            self.window = intake.round.window()
            intake.candidates.recount()
            learned, agents = intake.round.learned(), intake.round.agents()
            self.pools.agents.update(agents)
            for agent in dict.fromkeys([*learned, *agents]):
                self.restore_pool(agent, learned.get(agent, b""))
        self._stale = False
