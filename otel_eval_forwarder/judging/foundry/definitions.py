"""The evals that the settings call for, as Foundry takes them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.foundry.replies import FINGERPRINT
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)


class Material(StrEnum):
    """What an eval's runs are given."""

    TRACES = "traces"
    RESPONSES = "responses"
    CONVERSATIONS = "conversations"


@dataclass(frozen=True)
class Eval:
    """What Foundry needs to create an eval. Equal definitions in one project have one fingerprint."""

    fingerprint: str
    body: Mapping[str, Any]
    evaluators: tuple[str, ...]


class Definitions:
    def __init__(self, settings: Settings, material: Material = Material.TRACES) -> None:
        self._settings, self._material = settings, material
        self.catalog = EvaluatorCatalog(settings)

    def check(self) -> None:
        """Raises UsageError. A model is asked for only where runs will be created."""
        used = self.catalog.used
        self.of(sorted(used))
        for name in sorted(self.catalog.customs.keys() - used - set(self.catalog.names(whole=True))):
            log.warning("The custom evaluator %r is in no list. Add it to %sEVALUATORS.", name, PREFIX)

    def for_agent(self, agent: str = "", chosen: str | None = None) -> Eval:
        return self.of(self.catalog.names(agent, chosen, whole=self._material is Material.CONVERSATIONS))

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
        return Eval(fingerprint, body, tuple(names))

    def _source(self) -> dict[str, Any]:
        scenario = "responses" if self._material is Material.RESPONSES else "traces"
        return {"type": "azure_ai_source", "scenario": scenario}

    def _criterion(self, name: str) -> dict[str, Any]:
        custom = self.catalog.customs.get(name)
        criterion = {
            "type": "azure_ai_evaluator",
            "name": name,
            "evaluator_name": (custom.evaluator_name or name) if custom else f"builtin.{name}",
            "data_mapping": self._mapping(name),
            "initialization_parameters": self._parameters(name),
        }
        if custom and custom.evaluator_version is not None:
            criterion["evaluator_version"] = str(custom.evaluator_version)
        return {key: value for key, value in criterion.items() if value}

    def _mapping(self, name: str) -> Mapping[str, str]:
        if custom := self.catalog.customs.get(name):
            return custom.data_mapping
        inputs = ("messages",) if self._material is Material.CONVERSATIONS else BUILT_IN[name].inputs
        return {field: f"{{{{item.{field}}}}}" for field in inputs}

    def _parameters(self, name: str) -> dict[str, Any]:
        settings, custom = self._settings, self.catalog.customs.get(name)
        parameters = dict(custom.initialization_parameters) if custom else {}
        needs_model = custom.judge if custom else BUILT_IN[name].needs_model
        if needs_model and not parameters.keys() & {"model", "deployment_name"}:
            if settings.foundry_model:
                parameters[settings.judge_parameter] = settings.foundry_model
            elif settings.sending:
                raise UsageError(
                    f"The evaluator {name} needs a judge. Set FOUNDRY_MODEL_NAME to the name of a model "
                    "deployment in the project."
                )
        if name in self.catalog.thresholds:
            parameters["threshold"] = self.catalog.thresholds[name]
        return parameters
