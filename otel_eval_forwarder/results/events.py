"""Queues each score for an OTLP back end, as a `gen_ai.evaluation.result` event.

A score is marked `announced` only once it is in the queue, so a crash in between sends it twice.
"""

from collections.abc import Sequence
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, LogRecord
from sqlalchemy import Row

from otel_eval_forwarder import __version__
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.scores import mark_announced, unannounced
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.relay.queue import SCORES, Queue
from otel_eval_forwarder.settings import agent_names

EVENT_NAME = "gen_ai.evaluation.result"
_SERVICE = "otel-eval-forwarder"
_BATCH = 200  # With reasons of a few kilobytes, a request stays under the usual 1 MiB limit.


class ScoreEvents:
    def __init__(self, ledger: Ledger, queue: Queue) -> None:
        self._ledger, self._queue = ledger, queue

    def step(self) -> None:
        """Queue one batch, once the last has gone. A backlog is safer in the ledger, which a fleet shares."""
        if self._queue.waiting[SCORES]:
            return
        with self._ledger.read() as db:
            rows = unannounced(db, _BATCH)
        if rows:
            self._queue.announce(_export(rows))
            with self._ledger.write() as db:
                mark_announced(db, rows)


def _export(rows: Sequence[Row[Any]]) -> bytes:
    request = ExportLogsServiceRequest()
    group = request.resource_logs.add()
    group.resource.attributes.extend(_attributes({"service.name": _SERVICE}))
    scope = group.scope_logs.add(log_records=map(_event, rows))
    scope.scope.name, scope.scope.version = _SERVICE, __version__
    return request.SerializeToString()


def _event(row: Row[Any]) -> LogRecord:
    """A conversation's score belongs to no span, so that no back end counts it as a turn's."""
    errored, of_turn = row.verdict == Verdict.ERRORED, row.level == Level.TURN
    attributes = {
        "gen_ai.evaluation.name": row.evaluator,
        "gen_ai.evaluation.score.value": row.score,
        "gen_ai.evaluation.score.label": None if errored else row.verdict,
        "gen_ai.evaluation.explanation": row.reason,
        "error.type": "_OTHER" if errored else None,
        "gen_ai.agent.name": agent_names(row.agent)[-1],
        "gen_ai.conversation.id": row.conversation_id,
        "eval_forwarder.agent": row.agent,
        "eval_forwarder.kind": row.kind,
        "eval_forwarder.level": None if of_turn else row.level,
    }
    return LogRecord(
        event_name=EVENT_NAME,
        time_unix_nano=int(row.scored_at * 1e9),
        observed_time_unix_nano=int(row.scored_at * 1e9),
        severity_number=SEVERITY_NUMBER_INFO,
        trace_id=bytes.fromhex(row.trace_id) if of_turn else b"",
        span_id=bytes.fromhex(row.agent_span_id) if of_turn else b"",
        attributes=_attributes(attributes),
    )


def _attributes(values: dict[str, Any]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=AnyValue(string_value=v) if isinstance(v, str) else AnyValue(double_value=v))
        for key, v in values.items()
        if v not in (None, "")
    ]
