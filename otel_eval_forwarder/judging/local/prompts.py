"""What the model is asked about a turn.

Microsoft's evaluators check the turn, decide whether they apply and word the prompt. They are stopped where
they would send it, for two reasons: their retries and time-outs cannot be set, and they parse the finished
prompt as markup, so that a user's `system:` line would become a message and `![x](URL)` an image to fetch.
"""

import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import takewhile
from typing import Any

from otel_eval_forwarder.judging.rubrics import SCALE, Rubric
from otel_eval_forwarder.turns.row_formats import Row, why_ungroundable

LIBRARY = "azure.ai.evaluation"

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}")
_LOADING = threading.Lock()  # Two threads that import the library at once can deadlock.
_RUBRIC_OUTPUT_TOKENS = 800  # As much as Microsoft's shorter evaluators allow.
_RUBRIC_REPLY = {
    "type": "object",
    "properties": {
        "reason": {"type": "string"},
        "result": {"type": "integer", "enum": list(range(SCALE[0], SCALE[1] + 1))},
    },
    "required": ["reason", "result"],
    "additionalProperties": False,
}
# The library wants a connection, which it never gets to use.
_NO_MODEL = {"type": "openai", "base_url": "unused:", "api_key": "unused", "model": "unused"}


@dataclass(frozen=True)
class Prompt:
    messages: tuple[Mapping[str, str], ...]
    output_tokens: int
    """The most that the reply may take."""
    temperature: float = 0
    schema: Mapping[str, Any] | None = None
    """Of the reply. llama.cpp holds a model to JSON only if it is given one."""


class NotApplicableError(Exception):
    """The evaluator has nothing to say of this turn."""


class UnfitTurnError(Exception):
    """The evaluator refuses this turn. The message may quote it."""


class _PromptReady(Exception):  # noqa: N818 (It carries a result.)
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt


def rubric_prompt(rubric: Rubric, row: Row) -> Prompt:
    # In JSON, `<\/` reads as `</`, but cannot close the prompt's own tags.
    values = {
        name: json.dumps(row[name], ensure_ascii=False).replace("</", "<\\/")
        for name in ("query", "response")
    }
    message = {"role": "user", "content": _filled(rubric.prompt_text, values)}
    return Prompt((message,), _RUBRIC_OUTPUT_TOKENS, schema=_RUBRIC_REPLY)


def built_in_prompt(name: str, row: Row) -> Prompt:
    """Raises NotApplicableError or UnfitTurnError."""
    evaluator, inputs = load_evaluator(name), _inputs(name, row)
    from azure.ai.evaluation._exceptions import ErrorCategory, EvaluationException

    try:
        skipped = evaluator(**inputs)
    except _PromptReady as ready:
        return ready.prompt
    except EvaluationException as error:
        kind = NotApplicableError if error.category is ErrorCategory.NOT_APPLICABLE else UnfitTurnError
        raise kind(error.message) from None
    raise NotApplicableError(skipped[f"{name}_reason"].removeprefix("Not applicable: "))


def evaluator_class(name: str) -> Any:
    """The first call takes seconds, since the library imports pandas and NLTK."""
    module = import_module(f"{LIBRARY}._evaluators._{name}")
    public = f"{name.title().replace('_', '')}Evaluator"
    return getattr(module, public, None) or getattr(module, f"_{public}")


def load_evaluator(name: str) -> Any:
    """One that raises `_PromptReady` in place of calling a model."""
    with _LOADING:
        return _stopped_evaluator(name)


@cache
def _stopped_evaluator(name: str) -> Any:
    original = evaluator_class(name)
    flow = original._flow
    # A property, since groundedness sets a new flow with each call.
    stopping = property(flow.fget, lambda self, prompty: flow.fset(self, _StoppedFlow(prompty)))
    evaluator = type(original.__name__, (original,), {"_flow": stopping})(_NO_MODEL)
    evaluator._flow = evaluator._flow
    return evaluator


@dataclass(frozen=True)
class _StoppedFlow:
    prompty: Any

    async def __call__(self, **inputs: Any) -> None:
        """The template is parsed with placeholders in it, and gets the turn's text only afterwards."""
        template = self.prompty.render(**{name: f"{{{{{name}}}}}" for name in inputs})
        # Two templates have the turn in a system message, where its text would carry the most weight.
        opening = list(takewhile(lambda each: not _PLACEHOLDER.search(each["content"]), template))
        rest = "\n\n".join(each["content"] for each in template[len(opening) :])
        messages = (*opening, {"role": "user", "content": _filled(rest, inputs)})
        parameters = self.prompty._model.parameters
        most = parameters.get("max_tokens") or parameters["max_completion_tokens"]
        raise _PromptReady(Prompt(messages, most, parameters["temperature"]))


def _inputs(name: str, row: Row) -> Row:
    if name.startswith("tool_") and not row["tool_calls"]:
        raise NotApplicableError("The turn called no tool.")
    if name == "groundedness":  # The context has the tools' results, so the response is the answer alone.
        if why := why_ungroundable(row):
            raise NotApplicableError(why)
        return {"query": row["query"], "response": row["response"][-1:], "context": row["context"]}
    if name != "fluency":
        return {field: row[field] for field in ("query", "response", "tool_definitions")}
    if not row["response_text"]:
        raise NotApplicableError("The answer has no text.")
    return {"response": row["response_text"]}


def _filled(template: str, values: Mapping[str, Any]) -> str:
    """In one pass, so that a placeholder in a value stays as it is."""
    return _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), template)
