"""Passes every export on to another OTLP back end, at least once, without holding up the receiver."""

import random
import threading
import time
from typing import Self

from otel_eval_forwarder.delivery.relay.courier import Courier
from otel_eval_forwarder.delivery.relay.queue import Queue
from otel_eval_forwarder.delivery.relay.senders import GrpcSender, HttpSender, Sender
from otel_eval_forwarder.delivery.relay.target import target_of
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.settings import PREFIX, Settings

_IDLE_SECONDS = 0.25
_FAILED_SECONDS = 5  # After the queue itself has failed, when the last export may be sent again.
_DRAIN_SECONDS = 3  # At a stop. What is left then waits on disk for the next start.


class Relay:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._metrics, target = metrics, target_of(settings)
        self._queue = Queue(settings.state_dir, int(settings.relay_queue_bytes))
        self._sender: Sender = GrpcSender(target) if settings.relay_protocol == "grpc" else HttpSender(target)
        self._courier = Courier(self._queue, self._sender, metrics, clock=time.monotonic, rng=random.Random())
        self._work, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        metrics.relay_queue_bytes.set_function(lambda: self._queue.size)
        for signal in Signal:  # An alert on a rate needs the zero before the first loss.
            for loss in ("partial", "rejected", "dropped"):
                metrics.relayed.labels(signal, loss)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._work.set()
        self._thread.join(_DRAIN_SECONDS)
        self._queue.close()
        self._sender.close()

    def put(self, signal: Signal, export: bytes) -> None:
        """Takes binary OTLP, which is on disk when this returns. Raises `StoreUnavailableError` if not."""
        if not export:
            return
        for lost, exports in self._queue.put(signal, export).items():
            self._metrics.relayed.labels(lost, "dropped").inc(exports)
            self._courier.notices.warn(
                "dropped",
                f"The relay's queue is full, so exports are dropped. Mend the back end, or raise "
                f"{PREFIX}RELAY_QUEUE_BYTES.",
            )
        self._work.set()

    def _run(self) -> None:
        while True:
            stopping = self._stopping.is_set()
            self._work.clear()
            try:
                if self._courier.step():
                    continue
            except Exception as error:  # noqa: BLE001 (The thread must outlive any one failure.)
                if self._stopping.is_set():
                    return
                self._metrics.errors.labels("relay").inc()
                cause = error if isinstance(error, ForwarderError) else type(error).__name__
                self._courier.notices.warn("failed", f"The relay failed, and will try again: {cause}")
                self._stopping.wait(_FAILED_SECONDS)
            if stopping:
                return
            self._work.wait(_IDLE_SECONDS)
