"""An OpenAI-compatible chat endpoint. Each failure says whether the call may have been billed."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.http_client import HttpClient, HttpReply, NoReplyError
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.judging.local.prompts import Prompt
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.credential import Credential

_AZURE_HOST = re.compile(r".+\.(?:openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)")
_AZURE_DEPLOYMENT = "/openai/deployments/"
_AZURE_API_VERSION = "api-version=2024-10-21"
_REASONING_TOKENS = 60_000  # What Microsoft's library allows a reasoning model.
_MAX_DETAIL = 1000
_NO_SCHEMAS = re.compile(rb"response.format|json.schema", re.IGNORECASE)

_CHECK_URL = f"Check {PREFIX}JUDGE_URL, which usually ends in /v1"
_BUSY = (Cause.THROTTLED, "The model is busy or still loading.")
_DENIED = (
    Cause.DENIED,
    f"The model's server denied access. Check {PREFIX}JUDGE_API_KEY, or on Azure the role.",
)
_ABSENT = (Cause.DENIED, f"There is no such endpoint or model. {_CHECK_URL}, and {PREFIX}JUDGE_MODEL.")
_NO_CREDIT = (Cause.DENIED, "The model's account has no credit left.")
_STATUSES = {
    401: _DENIED,
    402: _NO_CREDIT,
    403: _DENIED,
    404: _ABSENT,
    405: _ABSENT,
    429: (Cause.THROTTLED, "The model is throttling requests."),
    503: _BUSY,
    529: _BUSY,
}
# Of a refusal. One that every turn would get is DENIED, so that picks wait for the setting to be mended.
_SYMPTOMS = (
    ("model_not_found|deploymentnotfound|invalid model", _ABSENT),
    (
        "unsupported.(parameter|value)",
        (Cause.DENIED, f"The model refuses a parameter. For a reasoning model, set {PREFIX}JUDGE_REASONING."),
    ),
    (
        "response_format.{0,40}(must be|not supported)",
        (Cause.DENIED, "The model's server must take `response_format: json_object`."),
    ),
    (
        "context.(length|size|window)",
        (Cause.REJECTED, "The turn does not fit the model's context. Give the model a larger one."),
    ),
    ("content_filter", (Cause.REJECTED, "The model's content filter refused the turn.")),
)


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str
    usage: Usage


class _ChatMessage(msgspec.Struct):
    content: str | None = None


class _ChatChoice(msgspec.Struct):
    message: _ChatMessage
    finish_reason: str | None = None


class _ChatUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _ChatReply(msgspec.Struct):
    choices: list[_ChatChoice]
    usage: _ChatUsage | None = None


class ChatModel:
    """Raises UsageError if a setting is missing. Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        if not settings.judge_url or not settings.judge_model:
            raise UsageError(
                f"The local judge needs {PREFIX}JUDGE_URL, such as http://localhost:11434/v1, "
                f"and {PREFIX}JUDGE_MODEL, the name of a model there."
            )
        self.name, self._settings = settings.judge_model, settings
        self._key = settings.judge_api_key.get_secret_value() if settings.judge_api_key else ""
        url = urlsplit(settings.judge_url)
        self.host = url.netloc.rpartition("@")[2]
        azure = _AZURE_HOST.fullmatch(url.hostname or "")
        if _AZURE_DEPLOYMENT in url.path:
            url = url._replace(query=url.query or _AZURE_API_VERSION)
        elif azure:
            url = url._replace(path="/openai/v1", query="")
        self._client = HttpClient(url.geturl())
        self._url, self._azure = url, bool(azure) or _AZURE_DEPLOYMENT in url.path
        self._scope = f"https://cognitiveservices.azure.{azure[1]}/.default" if azure else ""
        self._takes_schemas = True

    def output_tokens(self, prompt: Prompt) -> int:
        return _REASONING_TOKENS if self._settings.judge_reasoning else prompt.output_tokens

    def complete(self, prompt: Prompt) -> Completion:
        """Raises JudgeError. After any cause but UNCLEAR and REJECTED, nothing was billed."""
        body: dict[str, Any] = {"model": self.name, "messages": prompt.messages}
        if schema := self._takes_schemas and prompt.schema:
            wanted = {"name": "verdict", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        else:
            body["response_format"] = {"type": "json_object"}
        if self._settings.judge_reasoning:
            body["max_completion_tokens"] = self.output_tokens(prompt)
        else:
            body |= {"max_tokens": self.output_tokens(prompt), "temperature": prompt.temperature}
        response = self._request("chat/completions", body, self._settings.judge_timeout_seconds)
        if schema and response.status in (400, 422) and _NO_SCHEMAS.search(response.body):
            self._takes_schemas = False
            return self.complete(prompt)
        if not response.ok:
            raise self._failure(response)
        try:
            reply = msgspec.convert(json.loads(response.body), _ChatReply, strict=False)
            choice, used = reply.choices[0], reply.usage or _ChatUsage()
        except (ValueError, RecursionError, IndexError):
            raise JudgeError(Cause.UNCLEAR, f"The reply is not a chat completion. {_CHECK_URL}.") from None
        taken, given = max(0, used.prompt_tokens or 0), max(0, used.completion_tokens or 0)
        usage = Usage.reported(taken, given, used.total_tokens or 0)
        return Completion(choice.message.content or "", choice.finish_reason or "", usage)

    def models(self) -> list[str] | None:
        """Free. None if the server answers but lists none, or lists models where calls name deployments."""
        response = self._request("models", None, min(10, self._settings.judge_timeout_seconds))
        if response.status == 401 or (response.status >= 500 and response.status != 501):
            raise self._failure(response)
        try:
            return None if self._azure else [str(model["id"]) for model in json.loads(response.body)["data"]]
        except (ValueError, RecursionError, LookupError, TypeError):
            return None

    def close(self) -> None:
        self._client.close()

    @cached_property
    def _credential(self) -> "Credential":
        from otel_eval_forwarder.judging.foundry.credential import Credential

        return Credential()

    def _authorization(self) -> dict[str, str]:
        if self._key:
            return {"api-key": self._key} if self._azure else {"Authorization": f"Bearer {self._key}"}
        if not self._scope or self._url.scheme != "https":
            return {}
        try:
            return {"Authorization": f"Bearer {self._credential.get_token(self._scope).token}"}
        except ForwarderError as error:
            raise JudgeError(Cause.DENIED, f"{PREFIX}JUDGE_API_KEY is not set. {error}") from None

    def _request(self, path: str, body: Any, seconds: float) -> HttpReply:
        headers = {"Content-Type": "application/json", **self._authorization()}
        try:
            return self._client.request(
                f"/{path}", body and json.dumps(body).encode(), headers, seconds=seconds
            )
        except NoReplyError as error:
            if not error.sent:
                message = f"Cannot connect to the model: {self.host} {error}. Is it running? {_CHECK_URL}."
                raise JudgeError(Cause.UNREACHABLE, message) from None
            if error.timed_out:
                raise JudgeError(
                    Cause.UNCLEAR, f"The model {error} ({PREFIX}JUDGE_TIMEOUT_SECONDS)."
                ) from None
            raise JudgeError(Cause.UNCLEAR, "The model's reply was cut off.") from None

    def _failure(self, response: HttpReply) -> JudgeError:
        status, said = response.status, " ".join(response.body.decode(errors="replace").split())
        detail = (said.replace(self._key, "[key]") if self._key else said)[:_MAX_DETAIL]
        if status in _STATUSES or status < 400:
            known = _STATUSES.get(status, _ABSENT)
        elif status < 500 and status not in (408, 499):
            known = (Cause.REJECTED, "The model's server rejected the call.")
        else:  # The model may have answered, and a gateway have lost it.
            known = (Cause.UNCLEAR, "The model's server failed.")
        if known[0] is Cause.REJECTED:
            known = next((found for sign, found in _SYMPTOMS if re.search(sign, detail.lower())), known)
        elif status == 429 and "insufficient_quota" in detail:
            known = _NO_CREDIT
        return JudgeError(
            known[0], f"HTTP {status}: {known[1]}", detail=detail, retry_after=response.retry_after
        )
