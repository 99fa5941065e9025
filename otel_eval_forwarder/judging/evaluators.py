"""The one table of built-in evaluators, and the lists that the settings make of them for every judge."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

import msgspec

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.rubrics import (
    LOCAL_CONVERSATION_CRITERIA,
    SCALE,
    THRESHOLD,
    Rubric,
    load_rubrics,
)
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.settings import PREFIX, Settings, agent_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuiltIn:
    inputs: tuple[str, ...]
    """What it reads of a turn."""
    scale: tuple[int, int] | None = (1, 5)
    """None if it only passes or fails."""
    needs_model: bool = True
    """False if a service of the Foundry project judges instead."""
    lower_is_better: bool = False
    conversations: bool = False
    text_only: bool = False
    """Whether it takes plain texts, and no message arrays."""
    hosted_only: bool = False
    """Whether Microsoft's library lacks it, though a model judges."""

    @property
    def runs_locally(self) -> bool:
        return self.needs_model and not self.hosted_only


_LAST_GOOD = "The last good rubrics stay in use, but a restart would fail."

_TURN = ("query", "response")
_WITH_TOOLS = (*_TURN, "tool_definitions")
_WITH_CALLS = (*_WITH_TOOLS, "tool_calls")
_SAFETY = BuiltIn(_TURN, scale=(0, 7), needs_model=False, lower_is_better=True, text_only=True)
# One call to the model gives several evaluators' scores, and an overall verdict.
_COMPOSITE = BuiltIn(_WITH_TOOLS, scale=None, conversations=True, hosted_only=True)

BUILT_IN = {
    "coherence": BuiltIn(_TURN, conversations=True),
    "relevance": BuiltIn(_TURN),
    "fluency": BuiltIn(("response",), text_only=True),
    "groundedness": BuiltIn(_WITH_TOOLS, conversations=True),
    "intent_resolution": BuiltIn(_TURN),
    "task_adherence": BuiltIn(_TURN, scale=None),
    "task_completion": BuiltIn(_TURN, scale=None, conversations=True),
    "customer_satisfaction": BuiltIn(_TURN, conversations=True, hosted_only=True),
    "output_quality": _COMPOSITE,
    "tool_use_quality": _COMPOSITE,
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


class Custom(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An evaluator that the team has registered in its Foundry project."""

    data_mapping: dict[str, str]
    type: Literal["prompt", "code", "rubric"] = "prompt"
    evaluator_name: str | None = None
    evaluator_version: str | int | None = None
    initialization_parameters: dict[str, Any] = {}
    judge: bool = True
    lower_is_better: bool = False


class EvaluatorCatalog:
    """Raises UsageError for a wrong setting, as its methods do for a wrong list."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.customs = {name: _custom(name, given) for name, given in settings.custom_evaluators.items()}
        self.rubrics = load_rubrics(settings.rubrics_file, reserved=[*BUILT_IN, *self.customs])
        self.thresholds = dict(map(self._threshold, settings.evaluator_thresholds.items()))
        self._problem = ""

    def refresh(self) -> None:
        """Take up an edit of the rubrics file. A broken file is logged, and the last good one stays."""
        try:
            rubrics = _valid_rubrics(self._settings)
        except UsageError as error:
            if str(error) != self._problem:
                log.error("%s %s", error, _LAST_GOOD)
            self._problem = str(error)
            return
        if rubrics != self.rubrics:
            log.info("The rubrics file has changed. New picks are judged by: %s.", ", ".join(rubrics))
        self.rubrics, self._problem = rubrics, ""

    @property
    def used(self) -> set[str]:
        """Every evaluator that judges some agent's turns."""
        agents = ("", *self._settings.agent_evaluators)
        return {name for agent in agents for name in self.names(agent)} | set(self.rubrics_of(Level.TURN))

    @property
    def lower_is_better(self) -> set[str]:
        entries: dict[str, BuiltIn | Custom] = {**BUILT_IN, **self.customs}
        return {name for name, entry in entries.items() if entry.lower_is_better}

    def rubrics_of(self, level: Level) -> list[str]:
        return [name for name, rubric in self.rubrics.items() if rubric.level is level]

    def version(self, name: str) -> str:
        """Empty unless it is a rubric."""
        return self.rubrics[name].version if name in self.rubrics else ""

    def criteria(self, name: str, judge: str, model: str, level: Level = Level.TURN) -> Criteria:
        """What these settings make of an evaluator. It needs neither a ledger nor the judge."""
        custom, rubric = self.customs.get(name), self.rubrics.get(name)
        if judge == "local" and level is Level.CONVERSATION and not rubric:
            rubric = Rubric(name, LOCAL_CONVERSATION_CRITERIA[name], level=level)
        has_scale = rubric or (not custom and BUILT_IN[name].scale)
        declared = custom and hashlib.sha256(msgspec.json.encode(custom, order="sorted")).hexdigest()[:8]
        return Criteria(
            evaluator=name,
            judge=judge,
            model=model,
            level=level,
            rubric_version=declared or (rubric.version if rubric else ""),
            rubric=rubric.criterion if rubric else "",
            threshold=self.thresholds.get(name, THRESHOLD if has_scale else None),
            lower_is_better=name in self.lower_is_better,
        )

    def names(self, agent: str = "", chosen: str | None = None, *, whole: bool = False) -> tuple[str, ...]:
        """For turns or `whole` conversations. `chosen`, from the command line, overrides the settings."""
        settings = self._settings
        own = next((name for name in agent_names(agent) if name in settings.agent_evaluators), None)
        typed: Iterable[str]
        if chosen is not None:
            variable, typed = "--evaluators", chosen.strip(", ").split(",")
        elif whole:
            variable, typed = f"{PREFIX}CONVERSATION_EVALUATORS", settings.conversation_evaluators
        elif own is not None:
            variable, typed = f"{PREFIX}AGENT_EVALUATORS", settings.agent_evaluators[own].split("+")
        else:
            variable, typed = f"{PREFIX}EVALUATORS", settings.evaluators
        names = [self._known(variable, name) for name in typed]
        is_for_this_agent = own is not None and not whole if chosen is None else not agent
        if not is_for_this_agent:  # A list for many agents does not override a rubric's `agents`.
            names = [n for n in names if n not in self.rubrics or self.rubrics[n].applies_to(agent)]
        suitable = [name for name, each in BUILT_IN.items() if each.conversations or not whole]
        suitable += (rubrics := self.rubrics_of(Level.CONVERSATION if whole else Level.TURN))
        if chosen is None:
            names += [name for name in rubrics if self.rubrics[name].applies_to(agent)]
        for name in names:
            if name not in suitable and name not in self.customs:
                raise UsageError(
                    f"{variable}: {name} cannot judge {'a whole conversation' if whole else 'one turn'}. "
                    f"These can: {', '.join(suitable)}."
                )
        return tuple(dict.fromkeys(names))

    def _known(self, variable: str, typed: str) -> str:
        if (typed := typed.strip()) in self.customs:
            return typed
        name = typed.lower().removeprefix("builtin.").replace("-", "_").replace(" ", "_")
        if name in BUILT_IN or name in self.rubrics:
            return name
        known = [*BUILT_IN, *self.rubrics, *self.customs]
        nearest = get_close_matches(name, known, n=1)
        fix = f"Did you mean {nearest[0]}?" if nearest else f"There are {', '.join(known)}."
        raise UsageError(
            f"{variable}: {typed[:100]!r} is not an evaluator. {fix} "
            f"Declare one of your own in {PREFIX}RUBRICS_FILE or {PREFIX}CUSTOM_EVALUATORS."
        )

    def _threshold(self, given: tuple[str, float]) -> tuple[str, float]:
        variable = f"{PREFIX}EVALUATOR_THRESHOLDS"
        name, value = self._known(variable, given[0]), given[1]
        if name not in self.customs:
            if (scale := SCALE if name in self.rubrics else BUILT_IN[name].scale) is None:
                raise UsageError(f"{variable}: {name} only passes or fails, so it takes no threshold.")
            if not scale[0] <= value <= scale[1]:
                raise UsageError(f"{variable}: {name} scores {scale[0]} to {scale[1]}, not {value:g}.")
        return name, int(value) if value == int(value) else value


def rubrics_problem(settings: Settings) -> str:
    """What is wrong with the rubrics file as it is now, if anything."""
    try:
        _valid_rubrics(settings)
    except UsageError as error:
        return f"{error} {_LAST_GOOD}"
    return ""


def _valid_rubrics(settings: Settings) -> dict[str, Rubric]:
    """Raises UsageError if the file is broken, or lacks a rubric that a setting names."""
    if settings.rubrics_file is None:
        return {}
    catalog = EvaluatorCatalog(settings)
    for agent in ("", *settings.agent_evaluators):
        catalog.names(agent)
        catalog.names(agent, whole=True)
    return catalog.rubrics


def _custom(name: str, given: dict[str, Any]) -> Custom:
    """It is given as its mapping alone, or as an object that holds `data_mapping`."""
    try:
        custom = msgspec.convert(given if "data_mapping" in given else {"data_mapping": given}, Custom)
    except msgspec.ValidationError as error:
        raise UsageError(f"{PREFIX}CUSTOM_EVALUATORS: {name!r} is wrong: {error}.") from None
    if not custom.data_mapping or not all("{{" in template for template in custom.data_mapping.values()):
        raise UsageError(
            f"{PREFIX}CUSTOM_EVALUATORS: {name!r} needs a mapping such as "
            '{"response": "{{item.response}}"}.'
        )
    return custom
