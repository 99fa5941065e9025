"""Plays visits as traces, through OpenTelemetry's stock SDK and exporter."""

import json
from collections.abc import Iterable
from typing import Any

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import StatusCode, Tracer

from otel_eval_forwarder.demo.script import ADVISER_AGENT, Visit


def play(visits: Iterable[Visit], address: str) -> dict[str, Visit]:
    """Returns the visits by trace ID, once they are exported."""
    provider = TracerProvider(resource=Resource({"service.name": "demo"}), shutdown_on_exit=False)
    exporter = OTLPSpanExporter(address, insecure=True)
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=65_536))
    tracer = provider.get_tracer("demo")
    played = {_trace(tracer, visit): visit for visit in visits}
    provider.shutdown()
    return played


def _trace(tracer: Tracer, visit: Visit) -> str:
    identity = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": visit.agent,
        "gen_ai.agent.version": str(visit.version),
    }
    with tracer.start_as_current_span(f"invoke_agent {visit.agent}", attributes=identity) as agent:
        if visit.tool:
            named = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": visit.tool}
            with tracer.start_as_current_span(f"execute_tool {visit.tool}", attributes=named) as tool:
                if visit.tool_fails:
                    tool.set_status(StatusCode.ERROR)
                    tool.set_attribute("error.type", "timeout")
        with tracer.start_as_current_span("chat", attributes={"gen_ai.operation.name": "chat"}) as chat:
            (chat if visit.agent == ADVISER_AGENT else agent).set_attributes(_content(visit))
        return f"{agent.get_span_context().trace_id:032x}"


def _content(visit: Visit) -> dict[str, str]:
    output = []
    if visit.tool:
        result = "timed out" if visit.tool_fails else "ok"
        output += [
            _message("assistant", type="tool_call", id="1", name=visit.tool, arguments={}),
            _message("tool", type="tool_call_response", id="1", response=result),
        ]
    if visit.answer:
        output.append(_message("assistant", type="text", content=visit.answer))
    return {
        "gen_ai.input.messages": json.dumps([_message("user", type="text", content=visit.text)]),
        "gen_ai.output.messages": json.dumps(output if visit.answer else []),
    }


def _message(role: str, **part: object) -> dict[str, Any]:
    return {"role": role, "parts": [part]}
