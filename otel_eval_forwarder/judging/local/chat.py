"""An OpenAI-compatible chat endpoint, and the parameters that its server takes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.http_client import HttpClient, HttpReply, NoReplyError
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.judging.local.prompts import Prompt
from otel_eval_forwarder.judging.local.replies import shows_thoughts
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.credential import Credential

_AZURE_HOST = re.compile(r".+\.(?:openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)")
_AZURE_DEPLOYMENT = "/openai/deployments/"
_AZURE_API_VERSION = "api-version=2024-10-21"
_MAX_DETAIL = 1000
_MAX_TOKENS = 2**31
_SKIPPED_SEARCHES = 10  # If no dialect works, the cause is most likely another, such as a bad key.

# Caps on output. A server may count the cap against its context and its rate limit, so it starts modest.
_LEAST_CAP = 400  # A verdict with its reason.
_TEST_CAP = 2000
_LEAST_THINKING_CAP, _THINKING_CAP = 4000, 16_000
_MOST_THINKING_CAP = 60_000  # What Microsoft's library allows a reasoning model.

_CHECK_URL = f"Check {PREFIX}JUDGE_URL, which usually ends in /v1"
_DENIED = f"The model's server denied access. Check {PREFIX}JUDGE_API_KEY, or on Azure the role."
_ABSENT = f"There is no such endpoint or model. {_CHECK_URL}, and {PREFIX}JUDGE_MODEL."
_BUSY = "The model is busy or still loading."
_PASSING_REFUSALS = {
    401: (Cause.DENIED, _DENIED),
    402: (Cause.DENIED, "The model's account has no credit left."),
    403: (Cause.DENIED, _DENIED),
    404: (Cause.DENIED, _ABSENT),
    405: (Cause.DENIED, _ABSENT),
    429: (Cause.THROTTLED, "The model is throttling requests. If that lasts, check its quota and credit."),
    503: (Cause.THROTTLED, _BUSY),
    529: (Cause.THROTTLED, _BUSY),
}


class Failure(Enum):
    """How a call failed. Only a test call can then tell whether the judge or the turn is the cause."""

    PASSING = auto()
    """It was not billed, and the same call may work later."""
    REFUSED = auto()
    """It was not billed, and the same call would be refused again."""
    BROKEN = auto()
    """The server failed. If it fails a test call too, no model was reached. Otherwise it may be billed."""
    LOST = auto()
    """It may have been billed, whatever a test call shows."""


class CallError(JudgeError):
    """The message names the fix for the case that every call fails like this."""

    def __init__(
        self, failure: Failure, cause: Cause, message: str, reply: HttpReply | None = None, detail: str = ""
    ) -> None:
        super().__init__(cause, message, detail=detail, retry_after=reply.retry_after if reply else 0)
        self.failure, self.status = failure, reply.status if reply else 0


class Dialect(NamedTuple):
    """The parameters that a server takes."""

    cap_name: str
    temperature: bool
    formats: tuple[str, ...]


# The likeliest come first, since the search stops at the first that works.
_DIALECTS = [
    Dialect(cap_name, temperature, formats)
    for formats, cap_name, temperature in product(
        [("json_schema", "json_object"), ("json_schema",), ("json_object",), ()],
        ["max_tokens", "max_completion_tokens"],
        [True, False],
    )
]
_REASONING_DIALECT = _DIALECTS[3]


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str
    usage: Usage | None
    """None if the server reported none."""
    thought: bool = False
    """Whether the model shows signs of thinking before it answers."""


class _Message(msgspec.Struct):
    content: str | list[Any] | None = None
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    usage: Any = None


class ChatModel:
    """Raises UsageError if a setting is missing. Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        if not settings.judge_url or not settings.judge_model:
            raise UsageError(
                f"The local judge needs {PREFIX}JUDGE_URL, such as http://localhost:11434/v1, "
                f"and {PREFIX}JUDGE_MODEL, the name of a model there."
            )
        self.name, self._seconds = settings.judge_model, settings.judge_timeout_seconds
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
        self._dialect = _REASONING_DIALECT if settings.judge_reasoning else _DIALECTS[0]
        self._thinking_cap = _MOST_THINKING_CAP if settings.judge_reasoning else None
        """None until a reply shows whether the model thinks, and 0 if it does not."""
        self._longest_output = 0
        self._searches_to_skip, self._searched_after = 0, ""
        """While a refusal stays the same, a search for which no dialect worked is seldom repeated."""

    def parameters(self, prompt: Prompt) -> dict[str, Any]:
        """What would be sent with this prompt now."""
        return _parameters(prompt, self._dialect, self.output_cap(prompt))

    def output_cap(self, prompt: Prompt) -> int:
        room = _LEAST_THINKING_CAP if self._thinking_cap is None else self._thinking_cap
        return max(prompt.output_tokens, room)

    def lower_cap(self) -> None:
        """Ask less of a rate limit, as far as the replies so far allow."""
        if cap := self._thinking_cap:
            self._thinking_cap = min(cap, max(cap // 2, _LEAST_THINKING_CAP, 2 * self._longest_output))

    def complete(self, prompt: Prompt) -> Completion:
        """At most one of its requests is billed. Raises CallError."""
        completion = self._complete(prompt, self._dialect, self.output_cap(prompt))
        if completion.thought and completion.finish_reason == "length":
            self._thinking_cap = min(_MOST_THINKING_CAP, 2 * (self._thinking_cap or _THINKING_CAP))
        self._longest_output = max(self._longest_output, (completion.usage or Usage()).output_tokens)
        return completion

    def negotiate(self, prompt: Prompt) -> Completion:
        """Like `complete`, but a refusal starts a search for the dialect. So it is given no turn's text."""
        cap = min(self.output_cap(prompt), _TEST_CAP)
        try:
            return self._complete(prompt, self._dialect, cap)
        except CallError as error:
            if error.failure is not Failure.REFUSED:
                raise
            refusal = error
        words = re.sub(r"[\w-]*\d[\w-]*", "", refusal.detail)  # Without the request's ID.
        if self._searches_to_skip and words == self._searched_after:
            self._searches_to_skip -= 1
            raise refusal
        for dialect in self._other_dialects(prompt):
            try:
                completion = self._complete(prompt, dialect, cap)
            except CallError as error:
                if error.failure is not Failure.REFUSED:
                    raise
                continue
            self._dialect = dialect
            return completion
        self._searches_to_skip, self._searched_after = _SKIPPED_SEARCHES, words
        raise refusal

    def models(self) -> list[str]:
        """Free. Empty if the server lists none, or lists models where calls name deployments."""
        try:
            listed = json.loads(self._request("models", None, min(10, self._seconds)).body)["data"]
            return [] if self._azure else [str(model["id"]) for model in listed]
        except (CallError, ValueError, RecursionError, LookupError, TypeError):
            return []

    def close(self) -> None:
        self._client.close()

    def _other_dialects(self, prompt: Prompt) -> Iterator[Dialect]:
        """Those that make another request of this prompt, and that keep a known format where they can."""
        tried = [_parameters(prompt, self._dialect, 0)]
        for dialect in sorted(_DIALECTS, key=lambda each: each.formats != self._dialect.formats):
            if (parameters := _parameters(prompt, dialect, 0)) not in tried:
                tried.append(parameters)
                yield dialect

    def _complete(self, prompt: Prompt, dialect: Dialect, cap: int) -> Completion:
        """A refusal that quotes the cap on output says that the context has no room for it."""
        while True:
            body = {"model": self.name, "messages": prompt.messages, **_parameters(prompt, dialect, cap)}
            reply = self._request("chat/completions", body, self._seconds)
            if reply.ok and (completion := _completion(reply.body)):
                # Only a reasoning model insists on that name for the cap.
                thinks = completion.thought or dialect.cap_name == _REASONING_DIALECT.cap_name
                self._thinking_cap = self._thinking_cap or _THINKING_CAP * thinks
                return completion
            error = self._error(reply)
            about_cap = re.search(rf"\b{cap}\b|{cap:,}|{dialect.cap_name}.*\d{{3}}", error.detail)
            if error.failure is not Failure.REFUSED or not about_cap or cap <= _LEAST_CAP:
                raise error
            cap = max(_LEAST_CAP, cap // 2)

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
            message = f"{PREFIX}JUDGE_API_KEY is not set. {error}"
            raise CallError(Failure.PASSING, Cause.DENIED, message) from None

    def _request(self, path: str, body: Any, seconds: float) -> HttpReply:
        headers = {"Content-Type": "application/json", **self._authorization()}
        try:
            return self._client.request(
                f"/{path}", body and json.dumps(body).encode(), headers, seconds=seconds
            )
        except NoReplyError as error:
            if not error.sent:
                message = f"Cannot connect to the model: {self.host} {error}. Is it running? {_CHECK_URL}."
                raise CallError(Failure.PASSING, Cause.UNREACHABLE, message) from None
            fix = f" If it is only slow, raise {PREFIX}JUDGE_TIMEOUT_SECONDS." if error.timed_out else ""
            raise CallError(Failure.LOST, Cause.UNCLEAR, f"The model {error}.{fix}") from None

    def _error(self, reply: HttpReply) -> CallError:
        status, said = reply.status, " ".join(reply.body.decode(errors="replace").split())
        if status in _PASSING_REFUSALS or 300 <= status < 400:
            failure, (cause, message) = (
                Failure.PASSING,
                _PASSING_REFUSALS.get(status, (Cause.DENIED, _ABSENT)),
            )
        elif status in (408, 499, 504, 524):
            failure, cause, message = Failure.LOST, Cause.UNCLEAR, "A gateway gave up waiting for the model."
        elif status >= 500:
            failure, cause, message = (
                Failure.BROKEN,
                Cause.UNREACHABLE,
                "The model's server fails. See its log.",
            )
        elif status >= 400:
            failure, cause = Failure.REFUSED, Cause.DENIED
            message = (
                f"The model's server refuses every call. Check {PREFIX}JUDGE_API_KEY, {PREFIX}JUDGE_MODEL "
                "and the account's credit."
            )
        else:
            failure, cause = Failure.BROKEN, Cause.DENIED
            what = "a web page, such as a proxy's sign-in," if reply.is_web_page else "something else,"
            message = f"The reply is {what} not a chat completion. {_CHECK_URL}."
        detail = (said.replace(self._key, "[key]") if self._key else said)[:_MAX_DETAIL]
        return CallError(failure, cause, f"HTTP {status}: {message}", reply, detail)


def _parameters(prompt: Prompt, dialect: Dialect, cap: int) -> dict[str, Any]:
    parameters: dict[str, Any] = {dialect.cap_name: cap}
    if dialect.temperature:
        parameters["temperature"] = prompt.temperature
    if "json_object" in dialect.formats and not (prompt.schema_is_whole and "json_schema" in dialect.formats):
        parameters["response_format"] = {"type": "json_object"}
    elif dialect.formats:
        schema = {"name": "verdict", "strict": True, "schema": prompt.schema}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    return parameters


def _completion(body: bytes) -> Completion | None:
    try:
        reply = msgspec.convert(json.loads(body), _Reply, strict=False)
        choice = reply.choices[0]
    except (ValueError, RecursionError, IndexError):
        return None
    message = choice.message
    text = (
        "".join(map(_text, message.content)) if isinstance(message.content, list) else message.content or ""
    )
    thought = not text.strip() or bool(message.reasoning or message.reasoning_content) or shows_thoughts(text)
    usage = _usage(reply.usage)
    thought |= bool(usage and usage.output_tokens > len(text.encode()))  # No token is shorter than a byte.
    finish_reason = "content_filter" if message.refusal and not text else choice.finish_reason or ""
    return Completion(text, finish_reason, usage, thought)


def _text(block: Any) -> str:
    """Blocks of any other type hold thoughts."""
    if isinstance(block, dict) and block.get("type", "text") in ("text", "output_text"):
        block = "" if block.get("thought") else block.get("text")
    return block if isinstance(block, str) else ""


def _usage(reported: Any) -> Usage | None:
    def count(*path: str) -> int:
        value = reported
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return int(value) if isinstance(value, int | float) and 0 < value < _MAX_TOKENS else 0

    cached = count("prompt_tokens_details", "cached_tokens") or count("prompt_cache_hit_tokens")
    usage = Usage.reported(count("prompt_tokens"), count("completion_tokens"), count("total_tokens"), cached)
    return usage if usage.tokens else None
