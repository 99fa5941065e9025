"""What the stand-in reads of a trace, and how it scores. No model judges: its scores mean nothing."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from otel_eval_forwarder.demo.standin.server import Json
from otel_eval_forwarder.judging.evaluators import BUILT_IN, BuiltIn

LABEL = "Stand-in, not a real judgement:"


class Span(Protocol):
    """A row of Application Insights."""

    @property
    def trace_id(self) -> str: ...
    @property
    def table(self) -> str: ...
    @property
    def time(self) -> float: ...
    @property
    def properties(self) -> Mapping[str, str]: ...


class Telemetry(Protocol):
    def rows(self) -> Iterable[Span]: ...


def agent_spans(telemetry: Telemetry, start: float, end: float) -> list[Span]:
    """Only `invoke_agent` spans count, and the documented query reads `dependencies` alone."""
    return [
        row
        for row in telemetry.rows()
        if row.table == "dependencies"
        and row.properties.get("gen_ai.operation.name") == "invoke_agent"
        and start <= row.time <= end
    ]


def turn(span: Span) -> Json:
    """The item that Foundry makes of one agent span."""
    inputs, outputs = _array(span, "gen_ai.input.messages"), _array(span, "gen_ai.output.messages")
    response = [message for message in inputs if message.get("role") in ("assistant", "tool")] + outputs
    parts = [part for message in response for part in _objects(message.get("parts"))]
    return {
        "trace_id": span.trace_id,
        "conversation_id": span.properties.get("gen_ai.conversation.id"),
        "query": [message for message in inputs if message.get("role") in ("user", "system")],
        "response": response,
        "tool_calls": [part for part in parts if part.get("type") == "tool_call"],
        "tool_definitions": _array(span, "gen_ai.tool.definitions"),
    }


def made_up_turn(**identity: str) -> Json:
    """For a stand-in without telemetry, which takes every ID on trust."""
    text = [{"role": "user", "parts": [{"type": "text", "content": "(stand-in)"}]}]
    return {
        "query": text,
        "response": text,
        "messages": text,
        "tool_calls": [{"name": "stand_in"}],
        **identity,
    }


def result(criterion: Mapping[str, Any], item: Mapping[str, Any], passes: bool | None) -> Json:
    """`passes` is the verdict to give if the item can be scored, or None for a judge that fails."""
    metric = criterion["evaluator_name"].removeprefix("builtin.")
    entry = BUILT_IN.get(metric, BuiltIn(()))
    named = {"type": "azure_ai_evaluator", "name": criterion["name"], "metric": metric}
    unscored = {**named, "score": None, "label": None, "passed": None, "sample": {"error": None}}
    if passes is None:
        error = {"code": "FAILED_EXECUTION", "message": f"{LABEL} told to fail."}
        return {**unscored, "passed": False, "sample": {"error": error}}
    needed = criterion["data_mapping"].keys() & {"query", "response", "messages"}
    if entry.needs_model and not all(item.get(field) for field in needed):
        return {**unscored, "reason": f"{LABEL} the agent span has no messages."}
    if metric.startswith("tool_") and not item.get("tool_calls"):
        return {
            **unscored,
            "status": "skipped",
            "label": "not_applicable",
            "reason": f"{LABEL} no tool calls.",
        }
    low, high = entry.scale or (0, 1)
    return {
        **unscored,
        "status": "completed",
        "score": float(high if passes != entry.lower_is_better else low),
        "label": "pass" if passes else "fail",
        "passed": passes,
        "threshold": criterion.get("initialization_parameters", {}).get("threshold", min(3, high)),
        "reason": f"{LABEL} told to {'pass' if passes else 'fail'} this.",
    }


def _array(span: Span, attribute: str) -> list[Json]:
    try:
        return _objects(json.loads(span.properties.get(attribute, "[]")))
    except ValueError:
        return []


def _objects(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
