"""The evals that the settings call for, and each run's data source, as Foundry takes them."""

import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.foundry.replies import FINGERPRINT
from otel_eval_forwarder.judging.rubrics import NOT_APPLICABLE, SCALE, THRESHOLD, Rubric
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)

_ROW_SCHEMA = {
    "type": "object",
    "properties": {
        **{
            name: {"type": "string"}
            for name in ("turn_id", "trace_id", "query_text", "response_text", "context")
        },
        **{
            name: {"type": "array"}
            for name in ("query", "response", "answer", "tool_calls", "tool_definitions")
        },
    },
    "required": ["query", "response"],
}
_CONVERSATION_SCHEMA = {
    "type": "object",
    "properties": {
        **{name: {"type": "string"} for name in ("turn_id", "trace_id")},
        **{name: {"type": "array"} for name in ("messages", "tool_definitions")},
    },
    "required": ["messages"],
}
# A row's context has the tools' results, so the response is the answer alone.
_GROUNDEDNESS_OF_A_ROW = {
    "query": "{{item.query}}",
    "response": "{{item.answer}}",
    "context": "{{item.context}}",
    "tool_definitions": "{{item.tool_definitions}}",
}
_RUBRIC_INPUTS = ("query", "response")
_CODE_PASS_MARK = 0.5  # A code evaluator scores 0 to 1.


class Material(StrEnum):
    """What an eval's runs are given."""

    TRACES = "traces"
    ROWS = "rows"
    RESPONSES = "responses"
    CONVERSATIONS = "conversations"
    CONVERSATION_ROWS = "conversation rows"

    @property
    def is_whole(self) -> bool:
        """Whether it is whole conversations."""
        return self in (Material.CONVERSATIONS, Material.CONVERSATION_ROWS)


@dataclass(frozen=True)
class Eval:
    """What Foundry needs to create an eval. Equal definitions in one project have one fingerprint."""

    fingerprint: str
    body: Mapping[str, Any]


class Definitions:
    def __init__(self, settings: Settings, material: Material = Material.TRACES) -> None:
        self._settings, self._material = settings, material
        self.catalog = EvaluatorCatalog(settings)
        self.model = settings.foundry_model or ""

    def check(self) -> None:
        """Raises UsageError. A model is asked for only where runs will be created."""
        used = self.catalog.used
        self.of(sorted(used))
        if self._settings.conversation_budget:
            self.of(self.catalog.names(whole=True))
        for name in sorted(self.catalog.customs.keys() - used - set(self.catalog.names(whole=True))):
            log.warning("The custom evaluator %r is in no list. Add it to %sEVALUATORS.", name, PREFIX)
        for name, custom in self.catalog.customs.items():
            marked = name in self.catalog.thresholds or "threshold" in custom.initialization_parameters
            if name in used and custom.type == "prompt" and custom.judge and not marked:
                log.warning(
                    "The custom evaluator %r gets the pass mark %d. Unless it scores 1 to 5, set its own in "
                    "%sEVALUATOR_THRESHOLDS.",
                    name,
                    THRESHOLD,
                    PREFIX,
                )

    def names(self, agent: str = "", chosen: str | None = None) -> tuple[str, ...]:
        return self.catalog.names(agent, chosen, whole=self._material.is_whole)

    def registered_name(self, name: str) -> str:
        """What the project calls that evaluator."""
        if custom := self.catalog.customs.get(name):
            return custom.evaluator_name or name
        return _versioned(self.catalog.rubrics[name]) if name in self.catalog.rubrics else f"builtin.{name}"

    def of(self, names: Sequence[str]) -> Eval:
        criteria, source = list(map(self._criterion, names)), self._source()
        essence = [self._settings.foundry_endpoint, source, sorted(criteria, key=lambda each: each["name"])]
        fingerprint = hashlib.sha256(msgspec.json.encode(essence, order="sorted")).hexdigest()[:32]
        body = {
            "name": f"otel-eval-forwarder {self._material}: {', '.join(names)}"[:200],
            "metadata": {"created_by": "otel-eval-forwarder", FINGERPRINT: fingerprint},
            "data_source_config": source,
            "testing_criteria": criteria,
        }
        return Eval(fingerprint, body)

    def _source(self) -> dict[str, Any]:
        if self._material is Material.ROWS:
            return {"type": "custom", "item_schema": _ROW_SCHEMA}
        if self._material is Material.CONVERSATION_ROWS:
            return {"type": "custom", "item_schema": _CONVERSATION_SCHEMA}
        scenario = "responses" if self._material is Material.RESPONSES else "traces"
        return {"type": "azure_ai_source", "scenario": scenario}

    def _criterion(self, name: str) -> dict[str, Any]:
        custom = self.catalog.customs.get(name)
        criterion = {
            "type": "azure_ai_evaluator",
            "name": name,
            "evaluator_name": self.registered_name(name),
            "data_mapping": self._mapping(name),
            "initialization_parameters": self._parameters(name),
        }
        if custom and custom.evaluator_version is not None:
            criterion["evaluator_version"] = str(custom.evaluator_version)
        return {key: value for key, value in criterion.items() if value}

    def _mapping(self, name: str) -> Mapping[str, str]:
        custom, built_in = self.catalog.customs.get(name), BUILT_IN.get(name)
        if self._material is Material.RESPONSES:  # Foundry maps these itself, and an item holds only an ID.
            own = custom.data_mapping if custom else {}
            return {field: template for field, template in own.items() if "sample." in template}
        if custom:
            return custom.data_mapping
        inputs = built_in.inputs if built_in else _RUBRIC_INPUTS
        if self._material.is_whole:
            has_tools = self._material is Material.CONVERSATION_ROWS and "tool_definitions" in inputs
            inputs = ("messages", "tool_definitions") if has_tools else ("messages",)
        if self._material is Material.ROWS and name == "groundedness":
            return _GROUNDEDNESS_OF_A_ROW
        suffix = "_text" if self._material is Material.ROWS and built_in and built_in.text_only else ""
        return {field: f"{{{{item.{field}{suffix}}}}}" for field in inputs}

    def _parameters(self, name: str) -> dict[str, Any]:
        """Each kind of evaluator has its own names for its model and its pass mark, and some need a mark."""
        custom, threshold = self.catalog.customs.get(name), self.catalog.thresholds.get(name)
        model_key, mark_key = str(self._settings.judge_parameter), "threshold"
        mark: float | None = None
        if name in self.catalog.rubrics:
            model_key, mark = "deployment_name", THRESHOLD
        elif custom and custom.type == "code":
            mark_key, mark = "pass_threshold", _CODE_PASS_MARK
        elif custom and custom.type == "rubric":
            model_key = "model"
        elif custom and custom.judge:
            mark = THRESHOLD
        parameters = {} if mark is None else {mark_key: mark}
        parameters |= custom.initialization_parameters if custom else {}
        parameters |= {} if threshold is None else {mark_key: threshold}
        needs_model = custom.judge if custom else name not in BUILT_IN or BUILT_IN[name].needs_model
        if needs_model and not parameters.keys() & {"model", "deployment_name"}:
            return self._model(name, model_key) | parameters
        return parameters

    def _model(self, name: str, key: str) -> dict[str, Any]:
        if self._settings.foundry_endpoint and not (self._settings.dry_run or self.model):
            raise UsageError(
                f"The evaluator {name} needs a judge. Set FOUNDRY_MODEL_NAME to the name of a model "
                "deployment in the project."
            )
        return {key: self.model} if self.model else {}


def registration(rubric: Rubric) -> dict[str, Any]:
    """The body that makes a rubric a prompt evaluator of the project."""
    parameters = {"deployment_name": {"type": "string"}, "threshold": {"type": "number"}}
    inputs = {field: {"anyOf": [{"type": "string"}, {"type": "array"}]} for field in rubric.inputs}
    scale = {
        "type": "ordinal",
        "desirable_direction": "increase",
        "min_value": NOT_APPLICABLE,
        "max_value": SCALE[1],
    }
    definition = {
        "type": "prompt",
        "prompt_text": rubric.prompt_text,
        "init_parameters": {"type": "object", "properties": parameters, "required": list(parameters)},
        "data_schema": {"type": "object", "properties": inputs, "required": list(inputs)},
        "metrics": {"custom_prompt": scale},
    }
    levels = {} if rubric.level is Level.TURN else {"supported_evaluation_levels": [rubric.level.value]}
    return {"name": _versioned(rubric), "categories": ["quality"], "definition": definition, **levels}


def _versioned(rubric: Rubric) -> str:
    return f"{rubric.name}_{rubric.version}"


MAX_IDS = 1000  # Foundry's default `max_traces`, which may also cut a list of IDs.
MAX_ROWS = 100_000
MIN_SMART_TRACES = 15
MAX_CONVERSATION_HOURS = 168
HOUR_SECONDS = 3600
_FOUNDRY_DELAY_SECONDS = 300  # Foundry's own allowance for ingestion, which may hide a younger trace.
_END_PADDING_SECONDS = 600  # An agent filter leaves out traces within five minutes of either edge.


@dataclass(frozen=True)
class Source:
    material: Material
    data: Mapping[str, Any]
    ids: tuple[str, ...] = ()
    """What it names, unless Foundry chooses."""
    agent: str = ""
    most: int = 0
    """How many Foundry may choose."""

    @property
    def size(self) -> int:
        return len(self.ids) or self.most

    def request(self, name: str, metadata: Mapping[str, str]) -> dict[str, Any]:
        """The body that creates its run."""
        level = {"evaluation_level": "conversation"} if self.material.is_whole else {}
        fitted = {key: value[:512] for key, value in metadata.items()}
        return {"name": name[:200], "metadata": fitted, "data_source": self.data, **level}


def lookback_hours(age_seconds: float) -> int:
    """Covers a trace of that age, with an hour for the run to wait in Foundry's queue."""
    return max(1, math.ceil(age_seconds / HOUR_SECONDS)) + 1


def traces(settings: Settings, ids: Sequence[str], hours: int, youngest_seconds: float = math.inf) -> Source:
    data = {"type": _spelt(settings, "azure_ai_traces"), "trace_ids": list(ids), "lookback_hours": hours}
    if youngest_seconds < _FOUNDRY_DELAY_SECONDS:
        data["ingestion_delay_seconds"] = 0
    return Source(Material.TRACES, data, tuple(ids))


def agent(settings: Settings, agent_id: str, max_traces: int, hours: int) -> Source:
    data = {"agent_id": agent_id, "max_traces": max_traces, "lookback_hours": hours}
    return Source(
        Material.TRACES,
        {"type": _spelt(settings, "azure_ai_traces"), **data},
        agent=agent_id,
        most=max_traces,
    )


def smart(settings: Settings, agent_id: str, max_traces: int, hours: int, now: float) -> Source:
    chosen = {
        "type": "agent_filter",
        "agent_id": agent_id,
        "start_time": int(now) - hours * HOUR_SECONDS,
        "end_time": int(now) + _END_PADDING_SECONDS,
        "max_traces": max_traces,
        "filter_strategy": "smart_filtering",
    }
    return Source(Material.TRACES, _trace_source(settings, chosen), agent=agent_id, most=max_traces)


def conversations(settings: Settings, ids: Sequence[str], hours: int) -> Source:
    chosen = {"type": "conversation_id_source", "conversation_ids": list(ids), "lookback_hours": hours}
    return Source(Material.CONVERSATIONS, _trace_source(settings, chosen), tuple(ids))


def responses(ids: Sequence[str]) -> Source:
    retrieval = {
        "type": "response_retrieval",
        "data_mapping": {"response_id": "{{item.resp_id}}"},
        "source": {"type": "file_content", "content": [{"item": {"resp_id": id_}} for id_ in ids]},
    }
    data = {"type": "azure_ai_responses", "item_generation_params": retrieval}
    return Source(Material.RESPONSES, data, tuple(ids))


def rows(items: Sequence[Mapping[str, Any]], material: Material = Material.ROWS) -> Source:
    content = {"type": "file_content", "content": [{"item": item} for item in items]}
    return Source(material, {"type": "jsonl", "source": content})


def _trace_source(settings: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": _spelt(settings, "azure_ai_trace_data_source"), "trace_source": chosen}


def _spelt(settings: Settings, kind: str) -> str:
    return f"{kind}_preview" if settings.preview_data_sources else kind
