"""Each library's own switch for message content."""

from otel_eval_forwarder.model.outcomes import Outcome

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_LATEST = f"set {_CAPTURE}=SPAN_ONLY and OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental"

# By the start of an instrumentation scope's name, or by a dialect's LIBRARY. The first match counts.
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
    "langfuse": "Langfuse: don't set LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED=false, "
    "capture_input=False or capture_output=False, and let the client's mask keep the messages.",
    "langsmith": "LangSmith: don't set LANGSMITH_HIDE_INPUTS=true or LANGSMITH_HIDE_OUTPUTS=true.",
    "litellm": "LiteLLM: don't set turn_off_message_logging=True, and set "
    "USE_OTEL_LITELLM_REQUEST_SPAN=true.",
    "logfire": "Logfire: it records messages unless its scrubbing removes them. Let a "
    "ScrubbingOptions callback keep them.",
    "@mastra": "Mastra: don't set hideInput or hideOutput in tracingOptions.",
    "mlflow": "MLflow: it records messages unless a span processor removes them. Turn on autolog for the "
    "model's client, or call set_inputs and set_outputs on the agent's span.",
    "openinference": "OpenInference: don't set OPENINFERENCE_HIDE_INPUTS=true or "
    "OPENINFERENCE_HIDE_OUTPUTS=true, nor their like for messages and text, nor the same in TraceConfig.",
    "openlit": "OpenLIT: don't pass capture_message_content=False to openlit.init.",
    "opentelemetry.instrumentation.genai.openai_agents": f"OpenAI Agents: {_LATEST}, and instrument the "
    "OpenAI client too.",
    "opentelemetry.instrumentation.openai_agents": f"OpenAI Agents (v2): set {_CAPTURE}=span_and_event.",
    "opentelemetry.instrumentation.openai_v2": "OpenTelemetry's OpenAI instrumentation: set "
    f"{_CAPTURE}=true, and export its logs to the sidecar too.",
    "opentelemetry.util.genai": f"OpenTelemetry's GenAI instrumentation: {_LATEST}.",
    "pydantic-ai": "Pydantic AI: use InstrumentationSettings(include_content=True).",
    "semantic_kernel": "Semantic Kernel: set "
    "SEMANTICKERNEL_EXPERIMENTAL_GENAI_ENABLE_OTEL_DIAGNOSTICS_SENSITIVE=true.",
    "strands": "Strands: remove gen_ai_unredacted_attributes= from OTEL_SEMCONV_STABILITY_OPT_IN.",
    **dict.fromkeys(
        (
            "traceloop",
            "opentelemetry.instrumentation.anthropic",
            "opentelemetry.instrumentation.bedrock",
            "opentelemetry.instrumentation.crewai",
            "opentelemetry.instrumentation.google_generativeai",
            "opentelemetry.instrumentation.langchain",
            "opentelemetry.instrumentation.llamaindex",
            "opentelemetry.instrumentation.openai.v1",
        ),
        "OpenLLMetry: don't set TRACELOOP_TRACE_CONTENT=false.",
    ),
}


def switch_for(library: str) -> str:
    return next((s for start, s in SWITCHES.items() if library.startswith(start)), Outcome.NO_CONTENT.hint)
