"""The words that tell a user how to fix a refusal, with each library's own switch for message content."""

from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.settings import PREFIX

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
    "com.anthropic.claude_code": "Claude Code: set OTEL_LOG_USER_PROMPTS=1, OTEL_LOG_TOOL_DETAILS=1, "
    "ENABLE_BETA_TRACING_DETAILED=1 and BETA_TRACING_ENDPOINT.",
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


_ANY_COPY = f"{PREFIX}DELIVER=chosen, or {PREFIX}JUDGE=inline or local"
_ONLY_MODEL_CALLS = (
    f"It has model calls with no agent or workflow span above them. Set {PREFIX}MODEL_CALLS_AS_TURNS=true to "
    "sample those, unless they are a judge's own or a background job's."
)
_TEXTS = {
    Hint.TEXT: "{}",
    Hint.READER_FAILED: "The sidecar failed to read it. Please report the line that it logged.",
    Hint.EXCLUDED: PREFIX + "{} excludes it.",
    Hint.REPLAY: "It belongs to a replay, which is no part of production's figures.",
    Hint.OVERFLOWED: f"The trace passed {PREFIX}MAX_TRACE_SPANS or {PREFIX}MAX_TRACE_BYTES. "
    "Raise that limit.",
    Hint.ONLY_LOGS: "Only its log records came. Export the spans too, and check that none are sampled out.",
    Hint.ONLY_MODEL_CALLS: _ONLY_MODEL_CALLS,
    Hint.STILL_RUNNING: f"{_ONLY_MODEL_CALLS} If an agent is still running, its turn is read when its span "
    "arrives.",
    Hint.CALLER_MISSING: "Only a sub-agent's span has arrived: its caller is still running, or that span was "
    "lost. The turn is read again when it arrives.",
    Hint.SHARED_TRACE: "Its trace holds several turns, and a trace run selects by trace ID. "
    f"Set {_ANY_COPY}.",
    Hint.NO_ARRAY: f"Foundry reads only JSON arrays of messages. Write one, or set {_ANY_COPY}.",
    Hint.NO_TEXT: "The user's message has pictures, audio or files, but no text to sample by.",
    Hint.NO_USER_MESSAGE: "The turn has no user message, and a judge needs one. Record its task under the "
    "role user.",
    Hint.MID_LOOP: "The messages hold none of the user's. Keep a tool loop in one trace, under a span of "
    "your own.",
    Hint.UPLOADED: "The content was uploaded, and references such as gen_ai.input.messages_ref are not "
    "fetched. Record the messages on the span too.",
    Hint.UNRECOGNISED_INPUT: "The span's input is recorded, but no request was recognised in it. Instrument "
    "the model's client too, or pass the request as an argument named question, query, input or messages.",
    Hint.UNKNOWN_ATTRIBUTES: "Its spans hold text in attributes that the sidecar does not read: {}. To have "
    "it read, copy the request to gen_ai.input.messages and the answer to gen_ai.output.messages, on a span "
    "with gen_ai.operation.name=invoke_agent. Plain text will do, and a Collector's transform processor can "
    "copy it.",
    Hint.PAUSED: "The turn paused for an approval or an outside tool. That is no failure: it is read when "
    "it resumes.",
    Hint.CRASHED: "The agent failed with {} before it answered. Look at the error on its span.",
    Hint.LOST_TURN: "It lost a turn, so it was not judged. The turn was refused or purged, found no room "
    f"within {PREFIX}MAX_HOLD_BYTES, or may have gone with a replica or the application's own sampling.",
    Hint.EXCLUDED_TURN: "A setting excludes one of its turns, or gives that turn's agent no budget.",
    Hint.RESUMED: "It went on after it had ended, and a conversation is counted and judged only once. If "
    f"users often pause for so long, raise {PREFIX}CONVERSATION_IDLE_SECONDS.",
}


def hint_text(outcome: str, code: str, detail: str = "") -> str:
    """The sentences for a stored outcome, `Hint` and detail. Empty for a valid turn."""
    match code:
        case Hint.CONTENT_OFF:
            return SWITCHES.get(detail, Outcome.NO_CONTENT.hint)
        case Hint.FAILED_UNRECORDED:
            error, _, library = detail.partition("/")
            switch = hint_text(outcome, Hint.CONTENT_OFF, library)
            failure = f"The agent failed with {error} and recorded no message."
            return f"{failure} If its other traces have none: {switch}"
    return _TEXTS[Hint(code)].format(detail) if code in _TEXTS else Outcome(outcome).hint


def switch_key(library: str) -> str:
    """A library's key in `SWITCHES`, or empty."""
    return next((start for start in SWITCHES if library.startswith(start)), "")
