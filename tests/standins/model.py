"""A stand-in for an OpenAI-compatible chat endpoint. It is scripted, so its scores mean nothing.

Its attributes switch on the ways in which real servers differ.
"""

import json
import re
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from otel_eval_forwarder.demo.standins import LABEL, Answer, Json, error_body
from otel_eval_forwarder.settings import PREFIX
from tests.standins.faults import Fault, Faulty

MODEL = "stand-in-model"

WEB_PAGE = 200
"""As an `outage`, it is a proxy's sign-in page."""

_ROUTE = re.compile(r"POST (/v1|/openai/v1|/openai/deployments/[^/]+)/chat/completions")
_PASS_OR_FAIL = re.compile(r'"score": <?0|integer value of 0 or 1')  # As Microsoft's prompts ask for it.


@dataclass(frozen=True)
class ChatRequest:
    path: str
    query: Json
    headers: Any
    body: Json

    @property
    def prompt(self) -> str:
        return "\n".join(str(message["content"]) for message in self.body["messages"])

    @property
    def is_test(self) -> bool:
        """Whether it is one of the judge's test calls, which hold no turn."""
        return "What is 2 + 2?" in self.prompt

    @property
    def tokens(self) -> int:
        return len(self.prompt) // 4

    @property
    def cap(self) -> int:
        return self.body.get("max_tokens") or self.body.get("max_completion_tokens", 0)


class ModelStandIn(Faulty):
    def __init__(self) -> None:
        self.passes: Callable[[str], bool] = lambda prompt: True
        self.reply: Callable[[str], str | list | None] = self.verdict
        """The model's text for a prompt, or a list of blocks."""
        self.on_request: Callable[[ChatRequest], object] = lambda request: None
        """Called between billing a request and replying. It may block, or kill the client."""
        self.outage: int | None = None
        """A status, such as 503 or 401, that answers everything."""
        self.formats = ("json_object", "json_schema")
        self.refuses: tuple[str, ...] = ()
        """Parameters, such as `max_tokens` and `temperature`."""
        self.context = 1_000_000
        self.overflow = "refuse"
        """As vLLM, or else as Ollama: `cut` to the context, or `halve` it."""
        self.tokens_a_minute = 10_000_000
        """A request whose prompt and cap are over it always gets 429."""
        self.thinking_tokens = 0
        """They count against the cap, and show only in the total."""
        self.caches = False
        """Whether a prefix that an answered prompt had is reported as cached."""
        self.slots = nullcontext()
        """Set a semaphore to have calls queue."""
        self.usage: Callable[[Json], Json | None] = lambda true: true
        """What it reports, given the truth."""
        self.tokens = 0
        """The true total of all replies."""
        self._answered: list[str] = []
        self.faults: list[Fault] = []
        self.requests: list[ChatRequest] = []
        self.billed: list[ChatRequest] = []
        """The requests that a real service would charge for."""
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        return f"{self.origin}/v1"

    @property
    def judged(self) -> list[ChatRequest]:
        """The billed requests that hold a turn."""
        return [request for request in self.billed if not request.is_test]

    def environment(self) -> dict[str, str]:
        return {f"{PREFIX}JUDGE": "local", f"{PREFIX}JUDGE_URL": self.url, f"{PREFIX}JUDGE_MODEL": MODEL}

    def inject(self, status: int | None = None, **how: Any) -> None:
        """Fail the next request. The keywords are `Fault`'s."""
        self.faults.append(Fault(status, **how))

    def verdict(self, prompt: str) -> str:
        """The best or the worst score, under the keys that Microsoft's evaluators and rubrics ask for."""
        passes = self.passes(prompt)
        score = ((0, 1) if _PASS_OR_FAIL.search(prompt) else (1, 5))[passes]
        reason = f"{LABEL} told to {'pass' if passes else 'fail'} this."
        return json.dumps({"reason": reason, "score": score, "result": score, "status": "completed"})

    def handle(self, route: str, query: Json, headers: Any, body: Json) -> Answer:
        if route == "GET /v1/models":
            return self._fail(Fault(self.outage)) if self.outage else (200, {"data": [{"id": MODEL}]}, {})
        if not _ROUTE.fullmatch(route):
            return 404, error_body("No such route."), {}
        request = ChatRequest(route.removeprefix("POST "), query, headers, body)
        with self._lock:
            self.requests.append(request)
            fault = self._take_fault(body) or self._refusal(request)
            if billed := not fault or fault.applied:
                self.billed.append(request)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            with self.slots:
                if billed:
                    self.on_request(request)
                if self.outage == WEB_PAGE:
                    return 200, b"<!DOCTYPE html><title>Sign in</title>", {"Content-Type": "text/html"}
                return self._fail(fault) if fault else (200, self._completion(request), {})
        finally:
            with self._lock:
                self._at_once -= 1

    def _take_fault(self, body: Json) -> Fault | None:
        if self.outage:
            return Fault(self.outage)
        fault = next((fault for fault in self.faults if fault.times > 0 and fault.when(body)), None)
        if fault:
            fault.times -= 1
        return fault

    def _refusal(self, request: ChatRequest) -> Fault | None:
        """In words of no real vendor's, since the judge must not depend on them."""
        kind = request.body.get("response_format", {}).get("type")
        if (kind and kind not in self.formats) or request.body.keys() & set(self.refuses):
            return Fault(400, message="Not like that.")
        if self.overflow == "refuse" and request.tokens + request.cap > self.context:
            return Fault(400, message=f"{request.tokens} and {request.cap} are over {self.context}.")
        if request.tokens + request.cap > self.tokens_a_minute:
            return Fault(429, message="Not so much.")
        return None

    def _completion(self, request: ChatRequest) -> Json:
        prompt, taken = request.prompt, request.tokens
        if taken > self.context:
            taken = self.context if self.overflow == "cut" else self.context // 2 + 2
            prompt = prompt[-4 * taken :]
        finished = self.thinking_tokens < request.cap or not request.cap
        content = self.reply(prompt) if finished else ""
        given = len(str(content or "")) // 4
        total = taken + given + min(self.thinking_tokens, request.cap)
        used = {"prompt_tokens": taken, "completion_tokens": given, "total_tokens": total}
        with self._lock:
            self.tokens += total
            if self.caches:
                shared = max((_shared_start(prompt, one) for one in self._answered), default=0)
                used["prompt_tokens_details"] = {"cached_tokens": shared // 4}
                self._answered.append(prompt)
        message = {"role": "assistant", "content": content}
        return {
            "id": "chatcmpl-stand-in",
            "object": "chat.completion",
            "created": 0,
            "model": request.body.get("model"),
            "choices": [{"index": 0, "message": message, "finish_reason": "stop" if finished else "length"}],
            "usage": self.usage(used),
        }


def _shared_start(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))
