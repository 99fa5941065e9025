"""The requests that Foundry documents. The stand-in refuses anything else.

It is stricter than Foundry in one way: it refuses a misplaced field, which Foundry drops silently.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from otel_eval_forwarder.demo.standins import Json, RefusalError
from otel_eval_forwarder.judging.evaluators import BUILT_IN

_TraceId = Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
_Positive = Annotated[int, Meta(ge=1)]
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
T = TypeVar("T")

_MAX_ROW_BYTES = 2_000_000
_JSON_TYPES = {"string": str, "array": list}
_REQUIRED = {  # Of each kind of custom evaluator.
    "prompt": {"deployment_name", "threshold"},
    "code": {"deployment_name", "pass_threshold"},
    "rubric": {"model"},
}


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _Criterion(_Strict):
    type: Literal["azure_ai_evaluator"]
    name: str
    evaluator_name: str
    data_mapping: dict[str, Annotated[str, Meta(pattern=r"^\{\{(item|sample)\.\w+\}\}$")]] = {}
    evaluator_version: str = ""
    initialization_parameters: dict[str, Any] = {}


class _Scenario(_Strict, tag="azure_ai_source"):
    scenario: Literal["traces", "responses"]


class _RowSchema(_Strict, tag="custom"):
    item_schema: dict[str, Any]


class _Prompt(_Strict):
    type: Literal["prompt"]
    prompt_text: str
    init_parameters: dict[str, Any]
    data_schema: dict[str, Any]
    metrics: dict[str, Any]


class _Evaluator(_Strict):
    name: str
    categories: list[str]
    definition: _Prompt
    supported_evaluation_levels: tuple[Literal["turn", "conversation"]] = ("turn",)


class _Eval(_Strict):
    data_source_config: _Scenario | _RowSchema
    testing_criteria: Annotated[list[_Criterion], Meta(min_length=1)]
    name: str = ""
    metadata: _Metadata | None = None


class _Run(_Strict):
    data_source: dict[str, Any]
    name: str = ""
    metadata: _Metadata | None = None
    evaluation_level: Literal["turn", "conversation"] = "turn"


class _Traces(_Strict):
    trace_ids: tuple[_TraceId, ...] = ()
    agent_id: str = ""
    ingestion_delay_seconds: Annotated[int, Meta(ge=0)] = 300
    max_traces: _Positive = 1000
    lookback_hours: _Positive = 168


class _ByTrace(_Strict, tag="trace_id_source"):
    trace_ids: tuple[_TraceId, ...]
    lookback_hours: _Positive = 168


class _ByConversation(_Strict, tag="conversation_id_source"):
    conversation_ids: tuple[str, ...]
    lookback_hours: Annotated[int, Meta(ge=1, le=168)] = 168


class _ByAgent(_Strict, tag="agent_filter"):
    start_time: int
    end_time: int
    agent_id: str = ""
    agent_name: str = ""
    agent_version: str = ""
    max_traces: _Positive = 1000
    filter_strategy: Literal["random_sampling", "smart_filtering"] = "random_sampling"


class _TraceSource(_Strict):
    trace_source: _ByTrace | _ByConversation | _ByAgent


class _Rows(_Strict):
    type: Literal["file_content"]
    content: list[dict[Literal["item"], dict[str, Any]]]


class _Inline(_Strict):
    source: _Rows


class _Retrieval(_Strict):
    type: Literal["response_retrieval"]
    data_mapping: dict[Literal["response_id"], str]
    source: _Rows


class _Responses(_Strict):
    item_generation_params: _Retrieval


@dataclass(frozen=True)
class Wanted:
    """What a run asks for, whichever way its data source spells it."""

    field: Literal["trace_id", "conversation_id", "resp_id", "agent_id", "row"]
    values: tuple[str, ...]
    start: float = 0
    end: float = 0
    most: int = 100_000
    rows: tuple[Json, ...] = ()


def check_evaluator(body: Any) -> None:
    _read(body, _Evaluator)


def check_eval(body: Any, judge_model: str, registered: Mapping[str, list[Json]]) -> None:
    eval_ = _read(body, _Eval)
    for criterion in eval_.testing_criteria:
        name, parameters = criterion.evaluator_name, criterion.initialization_parameters
        judges = [parameters[key] for key in ("deployment_name", "model") if key in parameters]
        if name in registered:
            if lacking := _REQUIRED[registered[name][-1]["definition"]["type"]] - parameters.keys():
                raise RefusalError(400, f"The evaluator {name} lacks {', '.join(sorted(lacking))}.")
        elif (
            not name.startswith("builtin.") or (entry := BUILT_IN.get(name.removeprefix("builtin."))) is None
        ):
            raise RefusalError(400, f"No evaluator is called {name}.")
        elif entry.needs_model and len(judges) != 1:
            raise RefusalError(400, f"{name} needs either deployment_name or model.")
        elif eval_.data_source_config != _Scenario(scenario="responses"):
            mapped = criterion.data_mapping.keys()
            whole = entry.conversations and "messages" in mapped
            if not whole and not (entry.inputs and mapped >= set(entry.inputs) - {"tool_calls"}):
                raise RefusalError(400, f"The data mapping of {name} lacks an input.")
        if judges and judges != [judge_model]:
            raise RefusalError(400, "DeploymentNotFound")


def read_run(body: Any, eval_: Mapping[str, Any], now: float) -> Wanted:
    run, config = _read(body, _Run), eval_["data_source_config"]
    source = dict(run.data_source)
    wanted = _select(str(source.pop("type", "")), source, now)
    if not wanted.values or not all(wanted.values):
        raise RefusalError(400, "The data source selects nothing.")
    if config.get("scenario") != {"resp_id": "responses", "row": None}.get(wanted.field, "traces"):
        raise RefusalError(400, "The data source does not fit the eval's scenario.")
    whole = any("messages" in criterion.get("data_mapping", ()) for criterion in eval_["testing_criteria"])
    if whole != (run.evaluation_level == "conversation"):
        raise RefusalError(400, "The evaluation level does not fit the data mappings.")
    for row in wanted.rows:
        _check_row(row, config["item_schema"])
    return wanted


def _check_row(row: Json, schema: Json) -> None:
    if len(msgspec.json.encode(row)) > _MAX_ROW_BYTES:
        raise RefusalError(400, "A row is over 2 MB.")
    for name, shape in schema["properties"].items():
        expected = name in row or name in schema["required"]
        if expected and not isinstance(row.get(name), _JSON_TYPES[shape["type"]]):
            raise RefusalError(400, f"A row's {name} does not fit the item schema.")


def _select(kind: str, source: Mapping[str, Any], now: float) -> Wanted:
    if kind in ("azure_ai_traces", "azure_ai_traces_preview"):
        traces = _read(source, _Traces)
        start = now - traces.lookback_hours * 3600
        if traces.trace_ids:
            return Wanted("trace_id", traces.trace_ids, start, now, traces.max_traces)
        return Wanted("agent_id", (traces.agent_id,), start, now, traces.max_traces)
    if kind in ("azure_ai_trace_data_source", "azure_ai_trace_data_source_preview"):
        return _select_from(_read(source, _TraceSource).trace_source, now)
    if kind == "jsonl":
        rows = tuple(row["item"] for row in _read(source, _Inline).source.content)
        return Wanted("row", tuple(str(row.get("turn_id", n)) for n, row in enumerate(rows)), rows=rows)
    if kind == "azure_ai_responses":
        retrieval = _read(source, _Responses).item_generation_params
        column = retrieval.data_mapping.get("response_id", "").removeprefix("{{item.").removesuffix("}}")
        return Wanted(
            "resp_id", tuple(row.get("item", {}).get(column, "") for row in retrieval.source.content)
        )
    raise RefusalError(400, f"No data source has the type {kind!r}.")


def _select_from(source: _ByTrace | _ByConversation | _ByAgent, now: float) -> Wanted:
    if isinstance(source, _ByTrace):
        return Wanted("trace_id", source.trace_ids, now - source.lookback_hours * 3600, now)
    if isinstance(source, _ByConversation):
        return Wanted("conversation_id", source.conversation_ids, now - source.lookback_hours * 3600, now)
    if source.end_time - source.start_time < 900:
        raise RefusalError(400, "An agent filter's window is at least 900 seconds.")
    if source.filter_strategy == "smart_filtering" and not 15 <= source.max_traces <= 1000:
        raise RefusalError(400, "smart_filtering needs max_traces from 15 to 1000.")
    agent = source.agent_id or ":".join(filter(None, (source.agent_name, source.agent_version)))
    return Wanted("agent_id", (agent,), source.start_time + 300, source.end_time - 300, source.max_traces)


def _read(body: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(body, shape)
    except msgspec.ValidationError as error:
        raise RefusalError(400, str(error)) from None
