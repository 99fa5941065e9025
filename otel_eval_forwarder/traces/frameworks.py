"""Each framework's own switch for message content. A framework is known by its instrumentation scope."""

from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope

from otel_eval_forwarder.traces.outcomes import Outcome

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

# By the start of the scope's name.
SWITCHES = {
    "agent_framework": "Agent Framework: set ENABLE_SENSITIVE_DATA=true. Under azure-ai-agentserver, "
    f"don't set {_CAPTURE}=false.",
    "autogen": "AutoGen records no messages. Set gen_ai.input.messages and gen_ai.output.messages on an "
    "invoke_agent span of your own, or instrument its model client.",
    "azure.core.tracing": f"azure-ai-projects: set {_CAPTURE}=true and "
    "AZURE_EXPERIMENTAL_ENABLE_GENAI_TRACING=true.",
    "AzureAIOpenTelemetryTracer": "LangChain: pass enable_content_recording=True to "
    "AzureAIOpenTelemetryTracer.",
    "gcp.vertex.agent": f"Google ADK: set {_CAPTURE}=SPAN_AND_EVENT (true with schema 1), and don't set "
    "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=false.",
    "gen_ai": "Vercel AI SDK: don't set recordInputs or recordOutputs to false in the call's telemetry.",
    "opentelemetry.instrumentation.genai.openai_agents": f"OpenAI Agents: set {_CAPTURE}=SPAN_ONLY and "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental, and instrument the OpenAI client too.",
    "opentelemetry.instrumentation.openai_agents": f"OpenAI Agents (v2): set {_CAPTURE}=span_and_event.",
    "pydantic-ai": "Pydantic AI: use InstrumentationSettings(include_content=True).",
    "semantic_kernel": "Semantic Kernel: set "
    "SEMANTICKERNEL_EXPERIMENTAL_GENAI_ENABLE_OTEL_DIAGNOSTICS_SENSITIVE=true.",
    "strands": "Strands: remove gen_ai_unredacted_attributes= from OTEL_SEMCONV_STABILITY_OPT_IN.",
}


def content_switch(span: Any) -> str:
    try:
        scope = InstrumentationScope.FromString(span.scope.scope).name
    except DecodeError:
        scope = ""
    return switch_for(scope)


def switch_for(scope: str) -> str:
    return next((s for start, s in SWITCHES.items() if scope.startswith(start)), Outcome.NO_CONTENT.hint)
