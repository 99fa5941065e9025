"""Sends queued traces to Application Insights, each span once.

Application Insights keeps every copy, and Foundry may judge each. So an agent's trace whose request got
no reply is sent again only if a query shows that it did not arrive. Other traces are simply sent again.
After such a request no more data goes out until an empty one gets a reply. Without a resource to query, an
unanswered agent's trace is given up, and one that a crash or a stop cut off is sent again.
"""

from collections.abc import Sequence

from otel_eval_forwarder.appinsights.ingestion import Deliverer, DeliveryError, Errors, failure_of
from otel_eval_forwarder.appinsights.queries import MARGIN_SECONDS, Logs, QueryError
from otel_eval_forwarder.appinsights.spans import Outgoing, outgoing
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.relay.exporter import Attempt, Result
from otel_eval_forwarder.relay.queue import APPINSIGHTS, Queue, Queued
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.repair import delivered_copy, judged_copy
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import Rules, rules_from

EXCLUDED = f"Not sent, because {PREFIX}DENY_AGENTS, ALLOW_AGENTS or EXCLUDE_ATTRIBUTES has excluded it since."


def is_excluded(turn_id: bytes, packed: bytes, rules: Rules) -> bool:
    can_exclude = bool(rules.allow_agents or rules.deny_agents or rules.exclude_attributes)
    return can_exclude and read_stored(turn_id, packed, rules).outcome == Outcome.FILTERED


_BATCH_TRACES, _BATCH_BYTES = 128, 2**20

_Traces = dict[Queued, list[Outgoing]]


class ToAppInsights:
    name = APPINSIGHTS
    longest_pause = 60

    def __init__(
        self, queue: Queue, deliverer: Deliverer, logs: Logs | None, settings: Settings, metrics: Metrics
    ) -> None:
        self._queue, self._deliverer, self._logs = queue, deliverer, logs
        self._settings, self._metrics, self._rules = settings, metrics, rules_from(settings)
        self._batch = _BATCH_TRACES
        """Halved while whole batches fail, in case one trace is the cause."""

    def send_next(self, now: float) -> list[tuple[Queued, Attempt]]:
        attempts: dict[Queued, Attempt] = {}
        traces: _Traces = {}
        for row in self._queue.due(self.name, now, self._batch, _BATCH_BYTES):
            try:
                if row.turn_id and is_excluded(row.turn_id, row.packed, self._rules):
                    attempts[row] = Attempt(Result.REJECTED, EXCLUDED)
                else:
                    traces[row] = self._spans(row)
            except Exception as error:  # noqa: BLE001 (Whatever is wrong with one trace, the others must go.)
                cause = f"Its stored spans cannot be read ({type(error).__name__})."
                attempts[row] = Attempt(Result.REJECTED, cause)
        unresolved = self._look_for({row: spans for row, spans in traces.items() if row.in_doubt})
        attempts |= unresolved
        attempts |= self._send({row: spans for row, spans in traces.items() if row not in unresolved}, now)
        self._record(attempts, traces, unresolved, now)
        return list(attempts.items())

    def count(self, result: Result) -> None:
        if result is not Result.DUPLICATE:
            self._metrics.deliveries.labels("delivered" if result is Result.SENT else result).inc()

    def describe(self, attempt: Attempt) -> str:
        fate = "will be retried" if attempt.result is Result.RETRY else f"is {attempt.result}"
        return f"Delivery of traces {fate}: {attempt.cause}"

    def _spans(self, row: Queued) -> list[Outgoing]:
        bundle = unpack(row.packed)
        if not row.turn_id:
            return outgoing(delivered_copy(row.key, bundle, self._rules), self._rules.max_content)
        copy = judged_copy(row.turn_id, bundle, self._rules)
        for group in copy.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                if span.trace_id != row.key:  # Its trace has gained other turns since it was stored.
                    span.links.add(trace_id=span.trace_id, span_id=span.span_id)
                    span.trace_id = row.key
        return outgoing(copy, self._rules.max_content)

    def _look_for(self, doubted: _Traces) -> dict[Queued, Attempt]:
        """Remember as sent those that did arrive. Returns those about which no answer could be had."""
        agents = {row: spans for row, spans in doubted.items() if _has_agent(spans)}
        if not agents or not self._logs:
            return {}
        since = min(one.span.start_time or 0 for spans in agents.values() for one in spans) / 1e9
        try:
            arrived = self._logs.arrived(
                [row.key.hex() for row in agents], since - MARGIN_SECONDS, delivered=True
            )
        except QueryError as error:
            return dict.fromkeys(agents, Attempt(Result.RETRY, str(error), error.retry_after))
        found = [row for row in agents if row.key.hex() in arrived.found]
        self._queue.sent_spans.add((one.digest for row in found for one in agents[row]), _agent_spans(agents))
        partial = Attempt(Result.RETRY, "Application Insights gave only part of a query's result.")
        return {} if arrived.complete else {row: partial for row in agents if row not in found}

    def _send(self, traces: _Traces, now: float) -> dict[Queued, Attempt]:
        seen = self._queue.sent_spans.among([one.digest for spans in traces.values() for one in spans])
        unsent: dict[int, Outgoing] = {}
        fresh = set()
        for row, spans in traces.items():
            if new := {
                one.digest: one for one in spans if one.digest not in seen and one.digest not in unsent
            }:
                unsent |= new
                fresh.add(row)
        if self._logs:  # In case this process dies before the reply.
            self._queue.postpone(fresh, now + self._settings.ingestion_delay_seconds, "", in_doubt=True)
        agents = [] if self._logs else filter(_has_agent, traces.values())
        never_twice = {one.digest for spans in agents for one in spans}
        errors: dict[int, DeliveryError | None] = {}
        for reply in self._deliverer.send(unsent.values()):
            errors |= reply
            sent = (d for d, error in reply.items() if not error or (error.in_doubt and d in never_twice))
            self._queue.sent_spans.add(sent, _agent_spans(traces))
        done = {row: Attempt(Result.SENT if row in fresh else Result.DUPLICATE) for row in traces}
        return {row: _failed(spans, errors) or done[row] for row, spans in traces.items()}

    def _record(
        self, attempts: dict[Queued, Attempt], traces: _Traces, unresolved: dict[Queued, Attempt], now: float
    ) -> None:
        final = {row: attempt for row, attempt in attempts.items() if attempt.result.final}
        self._queue.receipts.add(
            {
                row.key: one.cause
                for row, one in final.items()
                if row.turn_id or _has_agent(traces.get(row, []))
            }
        )
        kept: dict[tuple[str, bool], list[Queued]] = {}
        for row in attempts.keys() - final.keys():
            doubted = row in unresolved or attempts[row].result is Result.UNCONFIRMED
            kept.setdefault((attempts[row].cause, doubted and bool(self._logs)), []).append(row)
        for (cause, in_doubt), rows in kept.items():
            wait = self._settings.ingestion_delay_seconds if in_doubt else 0
            self._queue.postpone(rows, now + wait, cause, in_doubt=in_doubt)
        self._batch = max(1, len(attempts) // 2) if attempts and not final else _BATCH_TRACES


def _agent_spans(traces: _Traces) -> dict[int, bytes]:
    return {one.digest: row.key for row, spans in traces.items() for one in spans if one.is_agent}


def _has_agent(spans: Sequence[Outgoing]) -> bool:
    return any(one.is_agent for one in spans)


def _failed(spans: Sequence[Outgoing], errors: Errors) -> Attempt | None:
    if not (error := failure_of(spans, errors)):
        return None
    result = Result.UNCONFIRMED if error.in_doubt else Result.RETRY if error.retryable else Result.REJECTED
    return Attempt(result, str(error), error.retry_after)
