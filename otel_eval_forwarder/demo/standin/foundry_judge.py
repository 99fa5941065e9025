"""What the stand-in reads of a trace, and how it scores. No model judges: its scores mean nothing."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from otel_eval_forwarder.demo.standin.server import Json
from otel_eval_forwarder.judging.evaluators import BUILT_IN, BuiltIn

LABEL = "Stand-in, not a real judgement:"


class SpanRow(Protocol):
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
    def rows(self) -> Iterable[SpanRow]: ...


def agent_spans(telemetry: Telemetry, start: float, end: float) -> list[SpanRow]:
    """Only `invoke_agent` spans count, and the documented query reads `dependencies` alone."""
    return [
        row
        for row in telemetry.rows()
        if row.table == "dependencies"
        and row.properties.get("gen_ai.operation.name") == "invoke_agent"
        and start <= row.time <= end
    ]


def turn(span: SpanRow) -> Json:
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


def last_text(messages: Any) -> str:
    """Of a query or a response, whether it came from a span or a row."""
    last = (_objects(messages) or [{}])[-1]
    content = last.get("parts") or last.get("content")
    if isinstance(content, str):
        return content
    return " ".join(
        p.get("content") or p.get("text", "") for p in _objects(content) if p.get("type") == "text"
    )


def errored(criterion: Mapping[str, Any], message: str) -> Json:
    error = {"code": "FAILED_EXECUTION", "message": f"{LABEL} {message}"}
    return {**_unscored(criterion), "passed": False, "sample": {"error": error}}


def result(criterion: Mapping[str, Any], item: Mapping[str, Any], *, passes: bool, reason: str = "") -> Json:
    """`passes` is the verdict to give if the item can be scored."""
    unscored = _unscored(criterion)
    entry, inputs = BUILT_IN.get(unscored["metric"], BuiltIn(())), _inputs(criterion, item)
    if entry.needs_model and not (item.get("query") or item.get("response")):
        return {**unscored, "reason": f"{LABEL} the agent span has no messages."}
    if problem := _problem(unscored["metric"], entry, inputs, item):
        return errored(criterion, problem)
    if unscored["metric"].startswith("tool_") and not item.get("tool_calls"):
        return {
            **unscored,
            "status": "skipped",
            "label": "not_applicable",
            "reason": f"{LABEL} no tool calls.",
        }
    low, high = entry.scale or (0, 1)
    word = "pass" if passes else "fail"
    return {
        **unscored,
        "status": "completed",
        "score": float(high if passes != entry.lower_is_better else low),
        "label": word,
        "passed": passes,
        "threshold": criterion.get("initialization_parameters", {}).get("threshold", min(3, high)),
        "reason": f"{LABEL} {reason or f'told to {word} this.'}",
    }


def _unscored(criterion: Mapping[str, Any]) -> Json:
    metric = criterion["evaluator_name"].removeprefix("builtin.")
    named = {"type": "azure_ai_evaluator", "name": criterion["name"], "metric": metric}
    return {**named, "score": None, "label": None, "passed": None, "sample": {"error": None}}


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
    if isinstance(query, list) and not any(message.get("role") == "user" for message in _objects(query)):
        return "Query list cannot be empty."
    if not metric.startswith("tool_"):
        return ""
    for call in _objects(item.get("tool_calls")):
        if not isinstance(call.get("tool_call_id", call.get("id")), str):
            return "Each tool call must have a string tool_call_id."
        if not isinstance(call.get("arguments"), dict):
            return "Each tool call's arguments must be a dictionary."
    if inputs.get("tool_definitions") == []:
        return "Tool definitions input is required but not provided."
    if any("parameters" not in tool for tool in _objects(inputs.get("tool_definitions"))):
        return "Each tool definition must contain a 'parameters' field."
    return ""


def _array(span: SpanRow, attribute: str) -> list[Json]:
    try:
        return _objects(json.loads(span.properties.get(attribute, "[]")))
    except ValueError:
        return []


def _objects(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
