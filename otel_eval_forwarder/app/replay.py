"""Wires a replay's candidate to a loopback OTLP receiver, so that its tool calls and passages are seen."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.receiver.exports import Exports
from otel_eval_forwarder.receiver.over_grpc import serve_grpc
from otel_eval_forwarder.receiver.over_http import serve_http
from otel_eval_forwarder.replay.answers import Answer, CandidateSpans, Limits, get_answers
from otel_eval_forwarder.replay.candidates import Candidate, CommandCandidate, EndpointCandidate
from otel_eval_forwarder.replay.cases import Case
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.settings.types import Address

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Bench:
    """A candidate, and the address at which its spans are received if they are."""

    settings: Settings
    candidate: Candidate
    otlp: Address | None
    grpc: bool

    def answers(self, cases: Sequence[Case], limits: Limits, advance: Callable[[], None]) -> list[Answer]:
        return asyncio.run(self._answers(cases, limits, advance))

    async def _answers(
        self, cases: Sequence[Case], limits: Limits, advance: Callable[[], None]
    ) -> list[Answer]:
        spans = CandidateSpans(self.settings)
        async with AsyncExitStack() as stack:
            if self.otlp:
                # The sidecar's token and certificate guard production's ports, and the candidate has neither.
                changes = {"otlp_token": None, "tls_cert_file": None}
                own = self.settings.model_copy(
                    update=changes | {"http_address": self.otlp, "grpc_address": self.otlp}
                )
                exports = stack.enter_context(closing(Exports(own, Metrics(), spans.take)))
                await stack.enter_async_context((serve_grpc if self.grpc else serve_http)(own, exports))
            late = self.otlp is not None and isinstance(self.candidate, EndpointCandidate)
            return await get_answers(cases, self.candidate, limits, spans, advance, spans_come_late=late)


def open_bench(
    settings: Settings, *, url: str | None, command: str | None, model: str | None, otlp_port: int | None
) -> Bench:
    """A command is told where to send its spans. A server must have been told, so it needs a known port."""
    grpc = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "").strip().lower() == "grpc"
    if command is not None:
        otlp = _free_address(otlp_port or 0)
        return Bench(settings, CommandCandidate(command, f"http://{otlp}", grpc=grpc), otlp, grpc)
    key = settings.candidate_api_key and settings.candidate_api_key.get_secret_value()
    candidate = EndpointCandidate(url or "", model, key or None)
    return Bench(settings, candidate, _free_address(otlp_port) if otlp_port else None, grpc)


def _free_address(port: int) -> Address:
    try:
        with socket.create_server((_LOOPBACK, port)) as probe:
            return Address(_LOOPBACK, probe.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise UsageError(f"Cannot listen on --otlp-port {port}: {cause}.") from None
