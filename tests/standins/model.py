"""A stand-in for an OpenAI-compatible chat endpoint. It is scripted, so its scores mean nothing."""

import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otel_eval_forwarder.demo.standins import LABEL, Answer, Json, error_body
from otel_eval_forwarder.settings import PREFIX
from tests.standins.faults import Fault, Faulty

MODEL = "stand-in-model"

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


class ModelStandIn(Faulty):
    def __init__(self) -> None:
        self.passes: Callable[[str], bool] = lambda prompt: True
        self.reply: Callable[[str], str | None] = self.verdict
        """The model's text for a prompt."""
        self.on_request: Callable[[ChatRequest], object] = lambda request: None
        """Called between billing a request and replying. It may block, or kill the client."""
        self.outage: int | None = None
        """A status, such as 503 or 401, that answers everything."""
        self.faults: list[Fault] = []
        self.requests: list[ChatRequest] = []
        self.billed: list[ChatRequest] = []
        """The requests that a real service would charge for."""
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        return f"{self.origin}/v1"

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
            fault = self._take_fault(body)
            if billed := not fault or fault.applied:
                self.billed.append(request)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            if billed:
                self.on_request(request)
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

    def _completion(self, request: ChatRequest) -> Json:
        text = self.reply(request.prompt)
        used = {"prompt_tokens": len(request.prompt) // 4, "completion_tokens": len(text or "") // 4}
        message = {"role": "assistant", "content": text}
        return {
            "id": "chatcmpl-stand-in",
            "object": "chat.completion",
            "created": 0,
            "model": request.body.get("model"),
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {**used, "total_tokens": sum(used.values())},
        }
