"""The one table of evaluators, and the evals that the settings make of it."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum
from typing import Any

import msgspec

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry.replies import FINGERPRINT
from otel_eval_forwarder.settings import PREFIX, Settings, agent_names

log = logging.getLogger(__name__)


class Scope(StrEnum):
    TRACES = "traces"
    RESPONSES = "responses"
    CONVERSATIONS = "conversations"


@dataclass(frozen=True)
class BuiltIn:
    inputs: tuple[str, ...]
    """What it reads of a turn. Empty if it judges whole conversations only."""
    scale: tuple[int, int] | None = (1, 5)
    """None if it only passes or fails."""
    judge: bool = True
    lower_is_better: bool = False
    conversations: bool = False


_TURN = ("query", "response")
_WITH_TOOLS = (*_TURN, "tool_definitions")
_WITH_CALLS = (*_WITH_TOOLS, "tool_calls")
_SAFETY = BuiltIn(_TURN, scale=(0, 7), judge=False, lower_is_better=True)

BUILT_IN = {
    "coherence": BuiltIn(_TURN, conversations=True),
    "relevance": BuiltIn(_TURN),
    "fluency": BuiltIn(("response",)),
    "groundedness": BuiltIn(_WITH_TOOLS, conversations=True),
    "intent_resolution": BuiltIn(_TURN),
    "task_adherence": BuiltIn(_TURN, scale=None),
    "task_completion": BuiltIn(_TURN, scale=None, conversations=True),
    "customer_satisfaction": BuiltIn((), conversations=True),
    "tool_call_accuracy": BuiltIn(_WITH_CALLS),
    "tool_selection": BuiltIn(_WITH_CALLS, scale=None),
    "tool_input_accuracy": BuiltIn(_WITH_TOOLS, scale=None),
    "tool_output_utilization": BuiltIn(_WITH_TOOLS, scale=None),
    "tool_call_success": BuiltIn(("response",), scale=None),
    "violence": _SAFETY,
    "sexual": _SAFETY,
    "self_harm": _SAFETY,
    "hate_unfairness": _SAFETY,
}


class _Custom(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    data_mapping: dict[str, str]
    evaluator_name: str | None = None
    evaluator_version: str | int | None = None
    initialization_parameters: dict[str, Any] = {}
    judge: bool = True
    lower_is_better: bool = False


@dataclass(frozen=True)
class Eval:
    """What Foundry needs to create an eval. Equal definitions in one project have one fingerprint."""

    fingerprint: str
    body: Mapping[str, Any]
    evaluators: tuple[str, ...]
    lower_is_better: frozenset[str]


def check_settings(settings: Settings) -> None:
    """Raises UsageError. A judge is asked for only where runs will be created."""
    customs = _customs(settings)
    used = set(define(settings).evaluators)
    for agent in settings.agent_evaluators:
        used.update(define(settings, agent=agent).evaluators)
    used.update(_names(settings, Scope.CONVERSATIONS, ""))
    for name in sorted(customs.keys() - used):
        log.warning("The custom evaluator %r is in no list. Add it to %sEVALUATORS.", name, PREFIX)


def define(
    settings: Settings, scope: Scope = Scope.TRACES, *, agent: str = "", chosen: str | None = None
) -> Eval:
    """`chosen` is a list from the command line, which overrides the settings' lists."""
    customs, thresholds = _customs(settings), _thresholds(settings)
    names = _names(settings, scope, agent, chosen)
    criteria = [_criterion(settings, scope, name, customs.get(name), thresholds.get(name)) for name in names]
    scenario = Scope.RESPONSES if scope is Scope.RESPONSES else Scope.TRACES
    source = {"type": "azure_ai_source", "scenario": scenario.value}
    essence = [settings.foundry_endpoint, source, sorted(criteria, key=lambda criterion: criterion["name"])]
    fingerprint = hashlib.sha256(msgspec.json.encode(essence, order="sorted")).hexdigest()[:32]
    body = {
        "name": f"otel-eval-forwarder {scope}: {', '.join(names)}"[:200],
        "metadata": {"created_by": "otel-eval-forwarder", FINGERPRINT: fingerprint},
        "data_source_config": source,
        "testing_criteria": criteria,
    }
    lower = frozenset(name for name in names if (customs.get(name) or BUILT_IN[name]).lower_is_better)
    return Eval(fingerprint, body, names, lower)


def _criterion(
    settings: Settings, scope: Scope, name: str, custom: _Custom | None, threshold: float | None
) -> dict[str, Any]:
    criterion: dict[str, Any] = {"type": "azure_ai_evaluator", "name": name}
    parameters = dict(custom.initialization_parameters) if custom else {}
    if custom:
        criterion |= {"evaluator_name": custom.evaluator_name or name, "data_mapping": custom.data_mapping}
        if custom.evaluator_version is not None:
            criterion["evaluator_version"] = str(custom.evaluator_version)
    else:
        inputs = ("messages",) if scope is Scope.CONVERSATIONS else BUILT_IN[name].inputs
        mapping = {field: f"{{{{item.{field}}}}}" for field in inputs}
        criterion |= {"evaluator_name": f"builtin.{name}", "data_mapping": mapping}
    if (custom or BUILT_IN[name]).judge and not parameters.keys() & {"model", "deployment_name"}:
        if settings.foundry_model:
            parameters[settings.judge_parameter] = settings.foundry_model
        elif settings.sending:
            raise UsageError(
                f"The evaluator {name} needs a judge. Set FOUNDRY_MODEL_NAME to the name of a model "
                "deployment in the project."
            )
    if threshold is not None:
        parameters["threshold"] = int(threshold) if threshold == int(threshold) else threshold
    return criterion | ({"initialization_parameters": parameters} if parameters else {})


def _names(settings: Settings, scope: Scope, agent: str, chosen: str | None = None) -> tuple[str, ...]:
    own = next((name for name in agent_names(agent) if name in settings.agent_evaluators), None)
    typed: Iterable[str]
    if chosen is not None:
        variable, typed = "--evaluators", chosen.strip(", ").split(",")
    elif scope is Scope.CONVERSATIONS:
        variable, typed = f"{PREFIX}CONVERSATION_EVALUATORS", settings.conversation_evaluators
    elif own is not None:
        variable, typed = f"{PREFIX}AGENT_EVALUATORS", settings.agent_evaluators[own].split("+")
    else:
        variable, typed = f"{PREFIX}EVALUATORS", settings.evaluators
    names = tuple(dict.fromkeys(_known(settings, variable, name) for name in typed))
    whole = scope is Scope.CONVERSATIONS
    suitable = [name for name, entry in BUILT_IN.items() if (entry.conversations if whole else entry.inputs)]
    for name in names:
        if name not in suitable and name not in settings.custom_evaluators:
            raise UsageError(
                f"{variable}: {name} cannot judge {'a whole conversation' if whole else 'one turn'}. "
                f"These can: {', '.join(suitable)}."
            )
    return names


def _known(settings: Settings, variable: str, typed: str) -> str:
    if (typed := typed.strip()) in settings.custom_evaluators:
        return typed
    name = typed.lower().removeprefix("builtin.").replace("-", "_").replace(" ", "_")
    if name in BUILT_IN:
        return name
    nearest = get_close_matches(name, [*BUILT_IN, *settings.custom_evaluators], n=1, cutoff=0)[0]
    raise UsageError(
        f"{variable}: {typed[:100]!r} is not an evaluator. Did you mean {nearest}? "
        f"Declare one of your own in {PREFIX}CUSTOM_EVALUATORS."
    )


def _thresholds(settings: Settings) -> dict[str, float]:
    variable = f"{PREFIX}EVALUATOR_THRESHOLDS"
    thresholds = {_known(settings, variable, n): value for n, value in settings.evaluator_thresholds.items()}
    for name, value in thresholds.items():
        if name in settings.custom_evaluators:
            continue
        if (scale := BUILT_IN[name].scale) is None:
            raise UsageError(f"{variable}: {name} only passes or fails, so it takes no threshold.")
        if not scale[0] <= value <= scale[1]:
            raise UsageError(f"{variable}: {name} scores {scale[0]} to {scale[1]}, not {value:g}.")
    return thresholds


def _customs(settings: Settings) -> dict[str, _Custom]:
    """Each is given as its mapping alone, or as an object that holds `data_mapping`."""
    customs = {}
    for name, given in settings.custom_evaluators.items():
        try:
            whole = given if "data_mapping" in given else {"data_mapping": given}
            customs[name] = msgspec.convert(whole, _Custom)
        except msgspec.ValidationError as error:
            raise UsageError(f"{PREFIX}CUSTOM_EVALUATORS: {name!r} is wrong: {error}.") from None
        mapping = customs[name].data_mapping
        if not mapping or not all("{{" in template for template in mapping.values()):
            raise UsageError(
                f"{PREFIX}CUSTOM_EVALUATORS: {name!r} needs a mapping such as "
                '{"response": "{{item.response}}"}.'
            )
    return customs
