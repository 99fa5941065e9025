"""Delivers the repaired copies of stored traces."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from otel_eval_forwarder.appinsights.delivery import Deliverer, DeliveryError
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.packing import unpack
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.repair import judged_copy
from otel_eval_forwarder.traces.rules import rules_from
from otel_eval_forwarder.traces.stored import read_stored

log = logging.getLogger(__name__)


def needs_copy(settings: Settings, trace_id: bytes, packed: bytes) -> bool:
    """Where the application exports too, a second copy of a trace that Foundry can score as sent
    would only be judged twice."""
    if not settings.deliver_only_repairs:
        return True
    try:
        summary = read_stored(trace_id, packed, replace(rules_from(settings), delivering=False))
    except Exception:  # noqa: BLE001 (Its delivery reports it.)
        return True
    return summary.outcome is Outcome.CONTENT_ELSEWHERE


def deliver_traces(
    deliverer: Deliverer, settings: Settings, metrics: Metrics, batch: Sequence[tuple[bytes, bytes]]
) -> dict[bytes, DeliveryError]:
    """Takes trace IDs with their packed bundles. Returns the failures, by trace ID."""
    rules, exports, failures = rules_from(settings), [], {}
    for trace_id, packed in batch:
        try:
            exports.append(judged_copy(trace_id, unpack(packed), rules))
        except Exception as error:  # noqa: BLE001 (Whatever is wrong with one trace, the others must go.)
            cause = f"Its stored spans cannot be read ({type(error).__name__})."
            failures[trace_id] = DeliveryError(cause, retryable=False)
    failures |= deliverer.deliver_each(exports)
    metrics.deliveries.labels("delivered").inc(len(batch) - len(failures))
    for (retryable, cause), traces in Counter((f.retryable, str(f)) for f in failures.values()).items():
        metrics.deliveries.labels("retry" if retryable else "rejected").inc(traces)
        log.warning(
            "Delivery of %d trace(s) %s: %s", traces, "will be retried" if retryable else "failed", cause
        )
    return failures
