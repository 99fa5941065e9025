"""Sends one signal's exports to the relay's back end, in order and at least once."""

from otel_eval_forwarder.delivery.exporter import Attempt, Result
from otel_eval_forwarder.delivery.queue import Queue, Queued
from otel_eval_forwarder.delivery.relay.senders import Sender
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.otlp.signals import Signal

# One request for each export cannot keep up over a long round trip. Past this backlog, exports are
# joined end to end, which in protobuf is the export that holds them all.
_BACKLOG = 64
_JOINED_EXPORTS, _JOINED_BYTES = 1000, 2**20  # Well under the 4 MiB that gRPC servers take by default.
_FATES = {
    Result.PARTIAL: "They are not sent again",
    Result.RETRY: "They are kept, and sent again",
    Result.REJECTED: "OTLP forbids a retry, so they are lost",
}


class ToRelay:
    longest_pause = 10  # One small request every few seconds does a struggling back end no harm.

    def __init__(self, queue: Queue, signal: Signal, sender: Sender, metrics: Metrics) -> None:
        self.name = signal
        self._queue, self._sender, self._metrics = queue, sender, metrics
        self._singly_until = 0
        """The last row of a joined request that was rejected, perhaps for one export's sake."""
        for loss in ("partial", "rejected", "dropped"):  # An alert on a rate needs the zero before a loss.
            metrics.relayed.labels(signal, loss)

    def send_next(self, now: float) -> list[tuple[Queued, Attempt]]:
        rows: list[Queued] = []
        body = bytearray()
        most = _JOINED_EXPORTS if self._queue.waiting[self.name] > _BACKLOG else 1
        for row in self._queue.due(self.name, now, most, _JOINED_BYTES):
            export = unpack(row.packed)
            if rows and (rows[0].id <= self._singly_until or len(body) + len(export) > _JOINED_BYTES):
                break
            rows.append(row)
            body += export
        if not rows:
            return []
        attempt = self._sender.send(self.name, bytes(body))
        if attempt.result is Result.REJECTED and len(rows) > 1:
            self._singly_until = rows[-1].id
            return self.send_next(now)
        return [(row, attempt) for row in rows]

    def count(self, result: Result) -> None:
        self._metrics.relayed.labels(self.name, result).inc()

    def describe(self, attempt: Attempt) -> str:
        return f"Relaying {self.name}: the back end {attempt.cause}. {_FATES[attempt.result]}."
