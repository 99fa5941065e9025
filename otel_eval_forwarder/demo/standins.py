"""Loopback stand-ins for Application Insights and Foundry, as far as the demo needs them.

They follow Microsoft's documents and were never compared with the live services. No model judges, so their
scores mean nothing. The tests extend them with strict checks, queries and faults.
"""

import json
import re
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, ClassVar, Self
from urllib.parse import parse_qsl, urlsplit

from otel_eval_forwarder.appinsights.connection import CONNECTION_STRING, OFF_SWITCHES
from otel_eval_forwarder.judging.evaluators import BUILT_IN, BuiltIn

Json = dict[str, Any]
Answer = tuple[int | None, Json | bytes, Json]
"""A status, a body and headers. A status of None closes the connection without a reply."""

LABEL = "Stand-in, not a real judgement:"
JUDGE_MODEL = "stand-in-judge"
TOKENS_PER_JUDGEMENT = 1000  # A tenth of them are output.
INSTRUMENTATION_KEY = "00000000-0000-4000-8000-00000000c0de"
IDENTITY_HEADER = "stand-in"
PROJECT = "/api/projects/stand-in"

_EVALS = f"{PROJECT}/openai/v1/evals"
_USAGE_ROWS = (JUDGE_MODEL, "azure_ai_evaluation")  # The second repeats the total.
_TABLES = {
    "RemoteDependencyData": "dependencies",
    "RequestData": "requests",
    "MessageData": "traces",
    "ExceptionData": "exceptions",
}


class StandIn:
    """A JSON server on loopback, which runs within a `with` block."""

    def __enter__(self) -> Self:
        self._server = _Server(self)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def origin(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}"

    def handle(self, request: str, query: Json, headers: Any, body: Any) -> Answer:
        """`request` is `METHOD /path`."""
        raise NotImplementedError


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stand_in = stand_in

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A client may be killed at any time.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    server_version = "StandIn"

    def do_POST(self) -> None:
        url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        if len(sent := self.rfile.read(length)) < length:
            return  # The client died while sending.
        try:
            body = json.loads(sent or "{}")
        except ValueError:
            self.send_error(400, "The body is not JSON.")
            return
        request, query = f"{self.command} {url.path}", dict(parse_qsl(url.query))
        status, reply, headers = self.server.stand_in.handle(request, query, self.headers, body)
        if status is None:
            return
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(content)} | headers
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST  # noqa: N815 (http.server's spelling)

    def log_message(self, *_: Any) -> None:
        pass


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_body(message: str) -> Json:
    return {"error": {"code": "StandIn", "message": message}}


@dataclass(frozen=True)
class InsightsRow:
    trace_id: str
    span_id: str
    """Empty for a span's event."""
    parent_id: str
    table: str
    name: str
    time: float
    properties: Mapping[str, str]
    seconds: float = 0.0
    success: bool = True
    role: str = ""

    @classmethod
    def from_envelope(cls, envelope: Json) -> Self:
        tags, data = envelope.get("tags", {}), envelope["data"]["baseData"]
        days, _, clock = data.get("duration", "0.0:0:0").partition(".")
        hours, minutes, seconds = map(float, clock.split(":"))
        return cls(
            trace_id=tags.get("ai.operation.id", ""),
            span_id=data.get("id", ""),
            parent_id=tags.get("ai.operation.parentId", ""),
            table=_TABLES.get(envelope["data"]["baseType"], "customMetrics"),
            name=data.get("name") or data.get("message", ""),
            time=datetime.fromisoformat(envelope["time"]).timestamp(),
            properties=data.get("properties", {}),
            seconds=((int(days) * 24 + hours) * 60 + minutes) * 60 + seconds,
            success=data.get("success", True),
            role=tags.get("ai.cloud.role", ""),
        )

    @property
    def is_agent(self) -> bool:
        return bool(self.span_id) and self.properties.get("gen_ai.operation.name") == "invoke_agent"


class DemoAppInsights(StandIn):
    """Keeps what the Azure Monitor exporter posts."""

    def __init__(self) -> None:
        self._rows: list[InsightsRow] = []

    @property
    def connection_string(self) -> str:
        return f"InstrumentationKey={INSTRUMENTATION_KEY};IngestionEndpoint={self.origin}/"

    def environment(self) -> dict[str, str]:
        return {CONNECTION_STRING: self.connection_string}

    def rows(self) -> Sequence[InsightsRow]:
        """In the order of arrival."""
        return self._rows.copy()

    def handle(self, request: str, query: Json, headers: Any, body: Any) -> Answer:
        if not request.endswith("/v2.1/track"):
            return 404, error_body("No such route."), {}
        self._rows += [InsightsRow.from_envelope(envelope) for envelope in body]
        return 200, {"itemsReceived": len(body), "itemsAccepted": len(body), "errors": []}, {}


@dataclass
class StoredRun:
    id: str
    eval_id: str
    created_at: float
    request: Json
    """The body that created the run."""
    items: list[Json] = field(default_factory=list)

    @property
    def data_source(self) -> Json:
        return dict(self.request["data_source"])

    @property
    def inline_rows(self) -> list[Json]:
        return [row["item"] for row in self.data_source.get("source", {}).get("content", ())]

    @property
    def trace_ids(self) -> list[str]:
        """The traces that the run names, or those of its inline rows."""
        return [
            *self.data_source.get("trace_ids", ()),
            *(row.get("trace_id", "") for row in self.inline_rows),
        ]

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.request.get("metadata") or {})


class DemoFoundry(StandIn):
    """A managed identity, and the evals API for trace runs and inline runs. A run is judged at once."""

    routes: ClassVar[Mapping[str, str]] = {
        "token": "GET /msi/?",
        "deployments": f"GET {PROJECT}/deployments",
        "create_eval": f"POST {_EVALS}",
        "list_evals": f"GET {_EVALS}",
        "create_run": f"POST {_EVALS}/([^/]+)/runs",
        "list_runs": f"GET {_EVALS}/([^/]+)/runs",
        "get_run": f"GET {_EVALS}/([^/]+)/runs/([^/]+)",
        "list_items": f"GET {_EVALS}/([^/]+)/runs/([^/]+)/output_items",
    }

    def __init__(self, insights: DemoAppInsights | None, clock: Callable[[], float] = time.time) -> None:
        self._insights, self._clock = insights, clock
        self.evals: dict[str, Json] = {}
        self.runs: list[StoredRun] = []
        self.flaw: Callable[[str, str], str] = lambda request, answer: ""
        """Given a turn's texts, the reason for which the quality evaluators fail it, if they do."""

    @property
    def endpoint(self) -> str:
        return self.origin + PROJECT

    def environment(self) -> dict[str, str]:
        """The variables that point the real SDKs here, and keep them from calling anywhere else."""
        return {
            "FOUNDRY_PROJECT_ENDPOINT": self.endpoint,
            "FOUNDRY_MODEL_NAME": JUDGE_MODEL,
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "IDENTITY_ENDPOINT": f"{self.origin}/msi",
            "IDENTITY_HEADER": IDENTITY_HEADER,
            **dict.fromkeys(OFF_SWITCHES, "true"),
        }

    def billed(self) -> Counter[str]:
        """How many runs have judged each trace, or each turn that came as an inline row."""
        runs = ([item["datasource_item"] for item in run.items] for run in list(self.runs))
        judged = ({item.get("turn_id") or item.get("trace_id") for item in items} for items in runs)
        return Counter(id_ for ids in judged for id_ in ids if id_)

    def handle(self, request: str, query: Json, headers: Any, body: Any) -> Answer:
        for route, pattern in self.routes.items():
            if match := re.fullmatch(pattern, request):
                return self._serve(route, match.groups(), query, headers, body)
        return 404, error_body("No such route."), {}

    def _serve(self, route: str, ids: Sequence[str], query: Json, headers: Any, body: Json) -> Answer:
        try:
            return 200, self._answer(route, ids, query, body), {}
        except RefusalError as refusal:
            return refusal.status, error_body(str(refusal)), {}

    def _answer(self, route: str, ids: Sequence[str], query: Json, body: Json) -> Json:
        match route:
            case "token":
                return {
                    "access_token": f"stand-in-{uuid.uuid4().hex}",
                    "expires_on": str(int(time.time()) + 3600),
                    "resource": query.get("resource", ""),
                    "token_type": "Bearer",
                }
            case "deployments":
                return {"value": [{"type": "ModelDeployment", "name": JUDGE_MODEL}]}
            case "create_eval":
                id_ = f"eval_{uuid.uuid4().hex}"
                self.evals[id_] = {**body, "id": id_, "object": "eval", "created_at": int(self._clock())}
                return self.evals[id_]
            case "list_evals":
                return self._page(list(self.evals.values()), query)
            case "create_run":
                self.runs.append(run := self._create_run(ids[0], body))
                return self._describe(run, "queued")
            case "list_runs":
                return self._page([self._describe(run) for run in self._listed(ids[0])], query)
            case "get_run":
                return self._describe(self._run(*ids))
            case _:
                return self._page(self._items(self._run(*ids)), query)

    def _page(self, rows: list[Json], query: Json) -> Json:
        rows = rows[::-1] if query.get("order") == "desc" else rows
        start = next((n + 1 for n, row in enumerate(rows) if row["id"] == query.get("after")), 0)
        page = rows[start : start + int(query.get("limit", 20))]
        last_id = page[-1]["id"] if page else None
        return {"object": "list", "data": page, "last_id": last_id, "has_more": start + len(page) < len(rows)}

    def _eval(self, eval_id: str) -> Json:
        if eval_id not in self.evals:
            raise RefusalError(404, "No such eval.")
        return self.evals[eval_id]

    def _run(self, eval_id: str, run_id: str) -> StoredRun:
        self._eval(eval_id)
        for run in self.runs:
            if (run.eval_id, run.id) == (eval_id, run_id):
                return run
        raise RefusalError(404, "No such run.")

    def _listed(self, eval_id: str) -> list[StoredRun]:
        self._eval(eval_id)
        return [run for run in self.runs if run.eval_id == eval_id]

    def _items(self, run: StoredRun) -> list[Json]:
        return run.items

    def _create_run(self, eval_id: str, body: Json) -> StoredRun:
        run = StoredRun(f"evalrun_{uuid.uuid4().hex}", eval_id, self._clock(), body)
        named = set(run.trace_ids)
        turns = [turn for turn in self._turns() if turn["trace_id"] in named and turn["query"]]
        self._judge(run, run.inline_rows or turns)
        return run

    def _turns(self, start: float = 0, end: float = float("inf")) -> list[Json]:
        """The items that Foundry makes of agent spans. Its documented query reads `dependencies` alone."""
        rows = self._insights.rows() if self._insights else ()
        return [_turn(r) for r in rows if r.is_agent and r.table == "dependencies" and start <= r.time <= end]

    def _judge(self, run: StoredRun, items: Sequence[Json]) -> None:
        criteria = self._eval(run.eval_id)["testing_criteria"]
        for number, item in enumerate(items):
            results = [self._result(criterion, item) for criterion in criteria]
            run.items.append(
                {
                    "object": "eval.run.output_item",
                    "id": f"{run.id}_{number}",
                    "eval_id": run.eval_id,
                    "run_id": run.id,
                    "created_at": int(run.created_at),
                    "status": "fail" if any(result["label"] == "fail" for result in results) else "pass",
                    "datasource_item_id": number,
                    "datasource_item": item,
                    "sample": {"error": None},
                    "results": results,
                }
            )

    def _result(self, criterion: Json, item: Json, *, passes: bool = True) -> Json:
        entry = BUILT_IN.get(unscored(criterion)["metric"], BuiltIn(()))
        texts = _last_text(item.get("query")), _last_text(item.get("response"))
        flaw = self.flaw(*texts) if entry.needs_model else ""
        passes, (low, high) = passes and not flaw, entry.scale or (0, 1)
        word = "pass" if passes else "fail"
        return unscored(criterion) | {
            "status": "completed",
            "score": float(high if passes != entry.lower_is_better else low),
            "label": word,
            "passed": passes,
            "threshold": criterion.get("initialization_parameters", {}).get("threshold", min(3, high)),
            "reason": f"{LABEL} {flaw or f'told to {word} this.'}",
        }

    def _describe(self, run: StoredRun, status: str = "completed") -> Json:
        items = run.items if status not in ("queued", "in_progress") else []
        counts = Counter(item["status"] for item in items)
        tokens = TOKENS_PER_JUDGEMENT * sum(len(item["results"]) for item in items)
        used = {
            "prompt_tokens": tokens - tokens // 10,
            "completion_tokens": tokens // 10,
            "total_tokens": tokens,
        }
        return run.request | {
            "object": "eval.run",
            "id": run.id,
            "eval_id": run.eval_id,
            "created_at": int(run.created_at),
            "status": status,
            "report_url": f"https://stand-in.invalid/runs/{run.id}",
            "result_counts": {
                "total": len(items),
                "passed": counts["pass"],
                "failed": counts["fail"],
                "errored": counts["error"],
            },
            "per_model_usage": [{"model_name": name, **used} for name in _USAGE_ROWS] if tokens else [],
            "error": None,
        }


def unscored(criterion: Json) -> Json:
    """An evaluator's result with no score in it."""
    metric = criterion["evaluator_name"].removeprefix("builtin.")
    named = {"type": "azure_ai_evaluator", "name": criterion["name"], "metric": metric}
    return {**named, "score": None, "label": None, "passed": None, "sample": {"error": None}}


def objects_in(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _turn(span: InsightsRow) -> Json:
    inputs, outputs = _array(span, "gen_ai.input.messages"), _array(span, "gen_ai.output.messages")
    response = [message for message in inputs if message.get("role") in ("assistant", "tool")] + outputs
    parts = [part for message in response for part in objects_in(message.get("parts"))]
    return {
        "trace_id": span.trace_id,
        "agent_id": span.properties.get("gen_ai.agent.id"),
        "conversation_id": span.properties.get("gen_ai.conversation.id"),
        "query": [message for message in inputs if message.get("role") in ("user", "system")],
        "response": response,
        "tool_calls": [part for part in parts if part.get("type") == "tool_call"],
        "tool_definitions": _array(span, "gen_ai.tool.definitions"),
    }


def _array(span: InsightsRow, attribute: str) -> list[Json]:
    try:
        return objects_in(json.loads(span.properties.get(attribute, "[]")))
    except ValueError:
        return []


def _last_text(messages: Any) -> str:
    """The last message's text, whether the messages came from a span or an inline row."""
    last = (objects_in(messages) or [{}])[-1]
    content = last.get("parts") or last.get("content")
    if isinstance(content, str):
        return content
    return " ".join(
        p.get("content") or p.get("text", "") for p in objects_in(content) if p.get("type") == "text"
    )
