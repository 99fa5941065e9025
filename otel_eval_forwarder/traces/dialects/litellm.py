"""LiteLLM. Beside the conventions' attributes, a span of its own has the provider's payloads as Python reprs.

That span is often all there is: by default LiteLLM writes the rest onto the application's span, too late.
"""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.older import OlderSpan
from otel_eval_forwarder.traces.dialects.payloads import request_in, response_in
from otel_eval_forwarder.traces.values import decoded, text_of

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


class LiteLlmSpan(OlderSpan):
    MARKS = (
        "litellm.call_id",
        *(prefix + field for prefix in _PREFIXES for field in ("messages", "contents")),
    )
    CONTENT = _PREFIXES
    LIBRARY = "litellm"
    USERS = (*OlderSpan.USERS, "llm.user", "metadata.user_api_key_end_user_id")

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
