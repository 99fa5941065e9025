"""Sends each score to an OTLP back end as a `gen_ai.evaluation.result` event, at least once.

A score is marked `announced` only after the back end has answered, so a crash in between sends it
again. The OpenTelemetry SDK's exporter is not used: it sleeps between its own retries, and does not
tell an outage from a rejection.
"""

import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, LogRecord
from sqlalchemy import Row, select, tuple_

from otel_eval_forwarder import __version__
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import picks, scores
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.targets import base_url, headers
from otel_eval_forwarder.results.posting import post
from otel_eval_forwarder.settings import PREFIX, Settings, agent_names

log = logging.getLogger(__name__)

EVENT_NAME = "gen_ai.evaluation.result"
_SERVICE = "otel-eval-forwarder"
_BATCH = 200  # With reasons of a few kilobytes, a request stays under the usual 1 MiB limit.
_MAX_PAUSE_SECONDS = 300
# The back end will never take these events. Any other refusal can be mended, so they wait.
_REJECTIONS = (400, 413)


def check_settings(settings: Settings) -> None:
    if settings.results_endpoint:
        _logs_url(settings.results_endpoint)
        _headers(settings)


class ScoreEvents:
    def __init__(
        self, settings: Settings, ledger: Ledger, metrics: Metrics, *, clock: Callable[[], float] = time.time
    ) -> None:
        self._url = _logs_url(settings.results_endpoint) if settings.results_endpoint else ""
        self._headers = _headers(settings) if self._url else {}
        self._ledger, self._metrics, self._clock = ledger, metrics, clock
        self._backoff = Backoff(random.Random(), _MAX_PAUSE_SECONDS)
        self._pause = self._failed_at = 0.0

    def step(self) -> None:
        """Send one batch, unless there is no endpoint or it failed a short while ago."""
        if not self._url or 0 <= self._clock() - self._failed_at < self._pause:
            return
        with self._ledger.read() as db:
            rows = db.execute(
                select(
                    scores,
                    picks.c.trace_id,
                    picks.c.agent,
                    picks.c.kind,
                    picks.c.agent_span_id,
                    picks.c.conversation_id,
                )
                .join(picks, picks.c.turn_id == scores.c.turn_id)
                .where(~scores.c.announced)
                .limit(_BATCH)
            ).all()
        if rows and self._send(_export(rows)):
            self._backoff.reset()
            sent = tuple_(scores.c.turn_id, scores.c.evaluator).in_([(r.turn_id, r.evaluator) for r in rows])
            ids = scores.c.turn_id.in_({row.turn_id for row in rows})
            with self._ledger.write() as db:
                db.execute(scores.update().where(ids, sent).values(announced=True))

    def _send(self, body: bytes) -> bool:
        """Whether the back end has given its last word on these events."""
        reply = post(self._url, body, self._headers)
        if reply.status in _REJECTIONS:
            self._report(f"rejected some scores with status {reply.status}. They are not sent again")
        elif not reply.taken:
            self._failed_at, self._pause = self._clock(), self._backoff.failed(reply.retry_after)
            self._report(f"{reply.problem}. Scores are kept, and sent again in {self._pause:.0f} s")
            return False
        return True

    def _report(self, problem: str) -> None:
        self._metrics.errors.labels("score_events").inc()
        log.warning("%sRESULTS_ENDPOINT %s.", PREFIX, problem)


def _logs_url(endpoint: str) -> str:
    url = base_url("RESULTS", endpoint)
    return url._replace(path=url.path + Signal.LOGS.http_path).geturl()


def _headers(settings: Settings) -> dict[str, str]:
    return headers("RESULTS", settings.results_headers) | {"content-type": "application/x-protobuf"}


def _export(rows: Sequence[Row[Any]]) -> bytes:
    request = ExportLogsServiceRequest()
    group = request.resource_logs.add()
    group.resource.attributes.extend(_attributes({"service.name": _SERVICE}))
    scope = group.scope_logs.add(log_records=map(_event, rows))
    scope.scope.name, scope.scope.version = _SERVICE, __version__
    return request.SerializeToString()


def _event(row: Row[Any]) -> LogRecord:
    errored = row.verdict == Verdict.ERRORED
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
    }
    return LogRecord(
        event_name=EVENT_NAME,
        time_unix_nano=int(row.scored_at * 1e9),
        observed_time_unix_nano=int(row.scored_at * 1e9),
        severity_number=SEVERITY_NUMBER_INFO,
        trace_id=bytes.fromhex(row.trace_id),
        span_id=bytes.fromhex(row.agent_span_id),
        attributes=_attributes(attributes),
    )


def _attributes(values: dict[str, Any]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=AnyValue(string_value=v) if isinstance(v, str) else AnyValue(double_value=v))
        for key, v in values.items()
        if v not in (None, "")
    ]
