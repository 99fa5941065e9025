"""The queue and its exporters as `serve` wires them, without their threads, on a clock that tests move."""

import random
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.relay.delivery import ToAppInsights
from otel_eval_forwarder.relay.exporter import Exporter
from otel_eval_forwarder.relay.queue import Queue


@contextmanager
def exporting(settings, destinations, clock=None):
    """`destinations(queue, metrics)` gives those to send to."""
    metrics, clock = Metrics(), clock or SimpleNamespace(now=time.time())
    with closing(Queue(settings, metrics)) as queue:
        exporters = [
            Exporter(queue, one, clock=lambda: clock.now, rng=random.Random(0))
            for one in destinations(queue, metrics)
        ]
        yield SimpleNamespace(
            queue=queue,
            metrics=metrics,
            clock=clock,
            run=lambda: [exporter.run(threading.Event()) for exporter in exporters],
        )


def delivering(settings, deliverer, logs=None, clock=None):
    return exporting(
        settings, lambda queue, metrics: [ToAppInsights(queue, deliverer, logs, settings, metrics)], clock
    )
