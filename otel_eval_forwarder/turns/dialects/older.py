"""Earlier drafts of the conventions, as Koog, Sentry, any-agent, Semantic Kernel and others write them."""

from typing import Any, ClassVar

from otel_eval_forwarder.turns.dialects.chat_formats import messages_from, said
from otel_eval_forwarder.turns.dialects.conventions import MODEL, OTHER, GenAiKind
from otel_eval_forwarder.turns.dialects.payloads import request_in, response_in
from otel_eval_forwarder.turns.dialects.span import Span, ToolExecution, numbered, tokens_in
from otel_eval_forwarder.turns.messages import Message
from otel_eval_forwarder.turns.values import as_text, decoded, leniently, text_of

PROMPT, COMPLETION = "gen_ai.prompt", "gen_ai.completion"
_INPUTS = ("gen_ai.request.messages", "gen_ai.agent.invocation_input", PROMPT)
_OUTPUTS = ("gen_ai.response.text", "gen_ai.agent.invocation_output", "gen_ai.output", COMPLETION)
_CALLS, _TOOLS = "gen_ai.response.tool_calls", "gen_ai.request.available_tools"
_ARGUMENTS, _RESULT = ("gen_ai.tool.input", "gen_ai.tool.args"), ("gen_ai.tool.output", "gen_ai.output")
_REQUEST_TYPE = "llm.request.type"


class OlderSpan(Span):
    MARKS: ClassVar[tuple[str, ...]] = (
        *(*_INPUTS, *_OUTPUTS, _CALLS, _ARGUMENTS[0], _REQUEST_TYPE),
        *(f"{name}.0.{field}" for name in (PROMPT, COMPLETION) for field in ("role", "content")),
    )
    CONTENT: ClassVar[tuple[str, ...]] = (
        *(*_INPUTS[:2], *_OUTPUTS[:2], f"{PROMPT}.", COMPLETION, _CALLS, _TOOLS, *_ARGUMENTS, _RESULT[0]),
        *("gen_ai.content.", "llm.request.functions"),
    )

    def classify(self) -> GenAiKind:
        if self.operation and self.operation not in ("completion", "acompletion"):
            return super().classify()
        return OTHER if self.text(_REQUEST_TYPE).startswith(("embed", "aembed", "rerank")) else MODEL

    def own_inputs(self) -> list[Message]:
        return self._numbered(PROMPT, "user") or request_in(decoded(self._first(_INPUTS)))

    def own_outputs(self) -> list[Message]:
        if messages := self._numbered(COMPLETION, "assistant"):
            return messages
        output, calls = self._first(_OUTPUTS), leniently(self.content(_CALLS))
        match content := leniently(output):
            case [{"tool.name": _}, *_]:  # any-agent's calls.
                named = [call for call in content if isinstance(call, dict)]
                calls = [{"name": call.get("tool.name"), "args": call.get("tool.args")} for call in named]
            case [*_, str(text)]:
                messages = said("assistant", text)
            case _:
                messages = response_in(content) or said("assistant", as_text(output))
        return messages + messages_from({"role": "assistant", "tool_calls": calls})

    def own_tools(self) -> Any:
        return numbered(self, "llm.request.functions") or decoded(self.content(_TOOLS)) or super().own_tools()

    def tool_execution(self) -> ToolExecution:
        ran = super().tool_execution()
        arguments = leniently(self._first(_ARGUMENTS)) if ran.arguments is None else ran.arguments
        return ToolExecution(ran.id, arguments, self._first(_RESULT) if ran.result is None else ran.result)

    def finish_reason(self) -> str:
        return super().finish_reason() or self.text(f"{COMPLETION}.0.finish_reason")

    def _numbered(self, name: str, role: str) -> list[Message]:
        entries = numbered(self, name)
        return [m for fields in entries for m in messages_from(fields | {"role": fields.get("role") or role})]

    def _first(self, keys: tuple[str, ...]) -> Any:
        return next((value for value in map(self.content, keys) if value is not None), None)


_PROVIDERS = (
    *("openai", "azure", "azure_ai", "anthropic", "bedrock", "gemini", "vertex_ai", "vertex_ai_beta", "groq"),
    *(
        "mistral",
        "deepseek",
        "xai",
        "openrouter",
        "ollama_chat",
        "together_ai",
        "hosted_vllm",
        "litellm_proxy",
    ),
)
_PREFIXES = tuple(f"llm.{provider}." for provider in _PROVIDERS)
_USAGES = tuple(prefix + "usage" for prefix in _PREFIXES)


class LiteLlmSpan(OlderSpan):
    """LiteLLM has the provider's payloads as Python reprs, on a span of its own.

    That span is often all there is: by default LiteLLM writes the conventions' attributes onto the
    application's span, too late.
    """

    MARKS = (
        "litellm.call_id",
        *(prefix + field for prefix in _PREFIXES for field in ("messages", "contents")),
    )
    CONTENT = _PREFIXES
    LIBRARY = "litellm"
    USERS = (*OlderSpan.USERS, "llm.user", "metadata.user_api_key_end_user_id")
    MODELS = (*OlderSpan.MODELS, *(prefix + "model" for prefix in _PREFIXES))

    def tokens(self) -> tuple[int, int]:
        return counts if any(counts := super().tokens()) else tokens_in(leniently(self.text(*_USAGES)))

    def own_inputs(self) -> list[Message]:
        return request_in(self._raw("messages", "contents", "system")) or super().own_inputs()

    def own_outputs(self) -> list[Message]:
        response = self._raw("choices", "candidates", "role", "content", "output")
        return response_in(response) or super().own_outputs()

    def own_tools(self) -> Any:
        return self._raw("tools").get("tools") or super().own_tools()

    def _raw(self, *fields: str) -> dict[str, Any]:
        keys = {key.rpartition(".")[2]: key for key in sorted(self.names) if key.startswith(_PREFIXES)}
        return {field: decoded(text_of(self.attributes, keys[field])) for field in fields if field in keys}
