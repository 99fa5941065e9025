"""Takes exports off the queue and sends them, each signal in its own order and at its own pace."""

import logging
import random
from collections.abc import Callable

from otel_eval_forwarder.delivery.relay.queue import Queue
from otel_eval_forwarder.delivery.relay.senders import Result, Sender
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.rate_limited_log import RateLimitedLog

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 10  # One small request every few seconds does a struggling back end no harm.
# One request for each export cannot keep up over a long round trip. Past this backlog, exports are
# joined end to end, which in protobuf is the export that holds them all.
_BACKLOG = 64
_JOINED_BYTES = 2**20  # Well under the 4 MiB that gRPC servers take by default.
_FATES = {
    Result.PARTIAL: "They are not sent again",
    Result.RETRY: "They are kept, and sent again",
    Result.REJECTED: "OTLP forbids a retry, so they are lost",
}


class Courier:
    def __init__(
        self,
        queue: Queue,
        sender: Sender,
        metrics: Metrics,
        *,
        clock: Callable[[], float],
        rng: random.Random,
    ) -> None:
        self._queue, self._sender, self._metrics, self._clock = queue, sender, metrics, clock
        self._backoffs = {signal: Backoff(rng, _LONGEST_PAUSE) for signal in Signal}
        self._resume_at = dict.fromkeys(Signal, 0.0)
        self._singly_until = dict.fromkeys(Signal, 0)
        """The last ID of a joined request that was rejected, perhaps for one export's sake."""
        self.notices = RateLimitedLog(log, clock)

    def step(self) -> bool:
        """Make at most one request for each signal. Returns whether any was made."""
        ready = [s for s in Signal if self._queue.waiting[s] and self._clock() >= self._resume_at[s]]
        for signal in ready:
            self._send(signal)
        return bool(ready)

    def _send(self, signal: Signal) -> None:
        joining = self._queue.waiting[signal] > _BACKLOG and not self._singly_until[signal]
        exports = self._queue.oldest(signal, _JOINED_BYTES if joining else 0)
        if not exports:
            return
        attempt = self._sender.send(signal, b"".join(queued.export for queued in exports))
        if attempt.result is Result.REJECTED and len(exports) > 1:
            self._singly_until[signal] = exports[-1].id
            return
        if attempt.result is Result.RETRY:
            self._resume_at[signal] = self._clock() + self._backoffs[signal].failed(attempt.retry_after)
        else:
            self._queue.remove(exports)
            self._backoffs[signal].reset()
            if exports[-1].id >= self._singly_until[signal]:
                self._singly_until[signal] = 0
        self._metrics.relayed.labels(signal, attempt.result).inc(len(exports))
        if fate := _FATES.get(attempt.result):
            self.notices.warn(
                (signal, attempt.result), f"Relaying {signal}: the back end {attempt.cause}. {fate}."
            )
