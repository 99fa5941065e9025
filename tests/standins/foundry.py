"""The demo's stand-in for Foundry, with strict checks, every data source, and faults on demand."""

import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from otel_eval_forwarder.demo.standins import (
    IDENTITY_HEADER,
    JUDGE_MODEL,
    LABEL,
    PROJECT,
    DemoFoundry,
    Json,
    RefusalError,
    StoredRun,
    error_body,
    objects_in,
    unscored,
)
from otel_eval_forwarder.judging.evaluators import BUILT_IN, BuiltIn
from tests.standins.faults import Fault, Faulty
from tests.standins.foundry_requests import check_eval, check_evaluator, read_run

NO_SAFETY = "The needed capability 'content harm' is not supported by the RAI service in this region."
NO_TRACE_DATA = "No trace data found where customDimensions.gen_ai.input.messages or output.messages exist."
_RESOURCE = "https://ai.azure.com"


@dataclass
class FaultyRun(StoredRun):
    error: Any = None
    canceled: bool = False

    def cancel(self) -> None:
        """As a user might in the portal, before it has judged anything."""
        self.canceled, self.items = True, []


class FoundryStandIn(Faulty, DemoFoundry):
    """With `telemetry` it scores only the spans found there; without, it takes every ID on trust.

    The public attributes may be changed at any time.
    """

    routes: ClassVar = DemoFoundry.routes | {
        "create_evaluator": f"POST {PROJECT}/evaluators/([^/]+)/versions",
        "list_evaluator": f"GET {PROJECT}/evaluators/([^/]+)/versions",
    }

    def __init__(self, telemetry=None, clock=time.time):
        super().__init__(telemetry, clock)
        self.evaluators: dict[str, list[Json]] = {}
        """Each custom evaluator's versions."""
        self.beside_the_point: set[str] = set()
        """The IDs of turns for which a rubric gives 0."""
        self.verdicts: dict[str, bool] = {}
        """Whether a trace, conversation or response passes, by its ID."""
        self.passes: Callable[[Json, str], bool | None] = lambda item, evaluator: True
        """The verdict on any other item, or None for a judge that fails."""
        self.has_safety = True
        """Whether its region has the safety evaluators."""
        self.errored: set[str] = set()
        """IDs on which the judge fails."""
        self.missing: set[str] = set()
        """IDs that are not found."""
        self.run_error: Any = None
        """If set, new runs judge nothing and fail with it."""
        self.no_data_error: Any = {"code": "UserError", "message": NO_TRACE_DATA}
        """With None, a run that finds nothing completes with no items instead."""
        self.run_seconds = 0.0
        """How long a run is in progress."""
        self.listing_delay = 0.0
        """How long a new run is left out of listings."""
        self.items_delay = 0.0
        """How long after a run's end its items are listed."""
        self.result_counts = True
        """Whether a run says how many items it has."""
        self.faults: list[tuple[str, Fault]] = []
        self.requests: list[str] = []
        self.outage: int | None = None
        """A status, such as 503 or 403, that answers everything but token requests."""
        self.on_run_created: Callable[[StoredRun], object] = lambda run: None
        """Called between creating a run and replying. It may block, or kill the client."""
        self.max_page_size = 100
        self._tokens: dict[str, str] = {}
        self._lock = threading.Lock()

    def inject(self, route: str, status: int | None = None, **how: Any) -> None:
        """Fail the next request on that route. The keywords are `Fault`'s."""
        self.faults.append((route, Fault(status, **how)))

    def expire_tokens(self) -> None:
        self._tokens.clear()

    def delete_evals(self) -> None:
        """As a user might in the portal. Their runs stay on the bill."""
        self.evals.clear()

    def _serve(self, route, ids, query, headers, body):
        with self._lock:
            self.requests.append(route)
            fault, status, reply = self._take_fault(route, body), 200, {}
            try:
                if not fault or fault.applied:
                    self._admit(route, headers)
                    reply = self._answer(route, ids, query, body)
            except RefusalError as refusal:
                status, reply = refusal.status, error_body(str(refusal))
            created = self.runs[-1] if route == "create_run" and "id" in reply else None
        if created:
            self.on_run_created(created)
        return self._fail(fault) if fault else (status, reply, {})

    def _take_fault(self, route: str, body: Json) -> Fault | None:
        if self.outage and route != "token":
            return Fault(self.outage)
        for target, fault in self.faults:
            if target == route and fault.times > 0 and fault.when(body):
                fault.times -= 1
                return fault
        return None

    def _admit(self, route: str, headers: Any) -> None:
        if route == "token":
            if headers.get("X-IDENTITY-HEADER") != IDENTITY_HEADER:
                raise RefusalError(401, "X-IDENTITY-HEADER is wrong.")
        elif self._tokens.get(headers.get("Authorization", "").removeprefix("Bearer ")) != _RESOURCE:
            raise RefusalError(401, "The token is missing, has expired or is for another resource.")
        elif route.endswith("_evaluator") and headers.get("Foundry-Features") != "Evaluations=V1Preview":
            raise RefusalError(403, "Custom evaluators are in preview, which takes a header.")

    def _answer(self, route, ids, query, body):
        if route.endswith("_evaluator"):
            return self._evaluator_versions(ids[0], body)
        if route == "create_eval":
            check_eval(body, JUDGE_MODEL, self.evaluators)
        reply = super()._answer(route, ids, query, body)
        if route == "token":
            self._tokens[reply["access_token"]] = reply["resource"].rstrip("/")
        return reply

    def _page(self, rows, query):
        limit = query.get("limit", str(min(20, self.max_page_size)))
        if not limit.isdecimal() or not 0 < int(limit) <= self.max_page_size:
            raise RefusalError(400, "The limit is out of range.")
        return super()._page(rows, query | {"limit": limit})

    def _evaluator_versions(self, name: str, new: Json) -> Json:
        if new:
            check_evaluator(new)
            versions = self.evaluators.setdefault(name, [])
            versions.append({**new, "version": str(len(versions) + 1)})
            return versions[-1]
        if name not in self.evaluators:
            raise RefusalError(404, "No such evaluator.")
        return {"value": self.evaluators[name]}

    def _create_run(self, eval_id, body):
        wanted = read_run(body, self._eval(eval_id), self._clock())
        run = FaultyRun(f"evalrun_{uuid.uuid4().hex}", eval_id, self._clock(), body, error=self.run_error)
        if not run.error:
            self._judge(run, self._find(wanted))
            run.error = None if run.items else self.no_data_error
        for item in run.items:
            if self.errored.intersection(_ids(item["datasource_item"])):
                item["status"] = "error"
        return run

    def _listed(self, eval_id):
        until = self._clock() - self.listing_delay
        return [run for run in super()._listed(eval_id) if run.created_at <= until]

    def _items(self, run: StoredRun) -> list[Json]:
        return run.items if self._clock() >= run.created_at + self.run_seconds + self.items_delay else []

    def _describe(self, run, status=""):
        ended = not status and self._clock() >= run.created_at + self.run_seconds
        final = "canceled" if run.canceled else "failed" if run.error else "completed"
        described = super()._describe(run, status or (final if ended else "in_progress"))
        counts = described["result_counts"] if self.result_counts else None
        return described | {"result_counts": counts, "error": run.error if ended else None}

    def _find(self, criteria) -> list[Json]:
        by, wanted = criteria.field, [value for value in criteria.values if value not in self.missing]
        if by == "row":
            return [row for row in criteria.rows if row.get("trace_id") not in self.missing]
        if self._insights is None or by == "resp_id":
            return [] if by == "agent_id" else [_made_up_turn(**{by: v}) for v in wanted[: criteria.most]]
        turns = self._turns(criteria.start, criteria.end)
        if by == "agent_id":
            matches = (turn["trace_id"] for turn in turns if turn["agent_id"] in wanted)
            by, wanted = "trace_id", list(dict.fromkeys(matches))
        readable = {turn[by] for turn in turns if turn["query"] or turn["response"]}
        groups = [[t for t in turns if t[by] == value] for value in wanted if value in readable][
            : criteria.most
        ]
        if by == "trace_id":
            return [turn for group in groups for turn in group]
        return [
            {**group[-1], "messages": [m for turn in group for m in turn["query"] + turn["response"]]}
            for group in groups
        ]

    def _result(self, criterion, item):
        metric, ids = unscored(criterion)["metric"], _ids(item)
        entry = BUILT_IN.get(metric, BuiltIn(()))
        if not entry.needs_model and not self.has_safety:
            return _errored(criterion, NO_SAFETY)
        told = next((self.verdicts[id_] for id_ in ids if id_ in self.verdicts), None)
        passes = self.passes(item, criterion["name"]) if told is None else told
        if passes is None or self.errored.intersection(ids):
            return _errored(criterion, "told to fail.")
        if entry.needs_model and not (item.get("query") or item.get("response") or item.get("messages")):
            return unscored(criterion) | {"reason": f"{LABEL} the agent span has no messages."}
        if problem := _problem(metric, entry, _inputs(criterion, item), item):
            return _errored(criterion, problem)
        if metric.startswith("tool_") and not (item.get("tool_calls") or item.get("messages")):
            skipped = {"status": "skipped", "label": "not_applicable", "reason": f"{LABEL} no tool calls."}
            return unscored(criterion) | skipped
        if self.beside_the_point.intersection(ids) and metric not in BUILT_IN:
            return super()._result(criterion, item, passes=False) | {"score": 0.0}
        return super()._result(criterion, item, passes=passes)


def _ids(item):
    return [item[key] for key in ("turn_id", "trace_id", "conversation_id", "resp_id") if item.get(key)]


def _made_up_turn(**identity: str) -> Json:
    """For a stand-in without telemetry, which takes every ID on trust."""
    text = {"type": "text", "content": "(stand-in)"}
    call = {"type": "tool_call", "id": "call_1", "name": "stand_in", "arguments": {}}
    query, response = [{"role": "user", "parts": [text]}], [{"role": "assistant", "parts": [text]}]
    return {
        "query": query,
        "response": response,
        "messages": query + response,
        "tool_calls": [call],
        "tool_definitions": [{"name": "stand_in", "parameters": {}}],
        **identity,
    }


def _errored(criterion: Mapping[str, Any], message: str) -> Json:
    error = {"code": "FAILED_EXECUTION", "message": f"{LABEL} {message}"}
    return {**unscored(criterion), "passed": False, "sample": {"error": error}}


def _inputs(criterion: Mapping[str, Any], item: Mapping[str, Any]) -> Json:
    """What the data mapping hands to the evaluator. A stored response's item holds nothing but its ID."""
    inputs = {}
    for field, template in criterion.get("data_mapping", {}).items():
        origin, _, name = template.strip("{}").partition(".")
        inputs[field] = (
            item["response"] if origin == "sample" else None if "resp_id" in item else item.get(name)
        )
    return inputs


def _problem(metric: str, entry: BuiltIn, inputs: Json, item: Mapping[str, Any]) -> str:
    """What Microsoft's open evaluators raise for, in their words where users have reported them."""
    if absent := [field for field, value in inputs.items() if value is None]:
        return f"The item has nothing for {absent[0]}."
    if entry.text_only and "turn_id" in item and not all(isinstance(text, str) for text in inputs.values()):
        return f"{metric} takes strings."
    query = inputs.get("query")
    if isinstance(query, list) and not any(message.get("role") == "user" for message in objects_in(query)):
        return "Query list cannot be empty."
    if not metric.startswith("tool_"):
        return ""
    for call in objects_in(item.get("tool_calls")):
        if not isinstance(call.get("tool_call_id", call.get("id")), str):
            return "Each tool call must have a string tool_call_id."
        if not isinstance(call.get("arguments"), dict):
            return "Each tool call's arguments must be a dictionary."
    if inputs.get("tool_definitions") == []:
        return "Tool definitions input is required but not provided."
    if any("parameters" not in tool for tool in objects_in(inputs.get("tool_definitions"))):
        return "Each tool definition must contain a 'parameters' field."
    return ""
