"""What the model is asked about a turn.

Microsoft's evaluators check the turn, decide whether they apply and word the prompt. They are stopped where
they would send it, for two reasons: their retries and time-outs cannot be set, and they parse the finished
prompt as markup, so that a user's `system:` line would become a message and `![x](URL)` an image to fetch.
"""

import json
import re
import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from itertools import takewhile
from typing import Any

from otel_eval_forwarder.judging.rubrics import NOT_APPLICABLE, SCALE, Rubric
from otel_eval_forwarder.turns.row_formats import Row, why_ungroundable

LIBRARY = "azure.ai.evaluation"

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}")
_LOADING = threading.Lock()  # Two threads that import the library at once can deadlock.
_RUBRIC_OUTPUT_TOKENS = 800  # As much as Microsoft's shorter evaluators allow.
_RUBRIC_REPLY = {
    "type": "object",
    "properties": {
        "reason": {"type": "string"},
        "result": {"type": "integer", "enum": list(range(NOT_APPLICABLE, SCALE[1] + 1))},
    },
    "required": ["reason", "result"],
    "additionalProperties": False,
}
_BUILT_IN_REPLY = {
    "type": "object",
    "properties": {
        "reason": {"type": "string"},
        "score": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "status": {"type": "string", "enum": ["completed", "skipped"]},
    },
    "required": ["reason", "score", "status"],
    "additionalProperties": False,
}
_TEST_QUESTION = (
    'This is a test. An assistant was asked "What is 2 + 2?" and answered "4". Rate that from 1 (wrong) to 5 '
    '(right). Return only a JSON object with the keys "reason", one sentence, and "{key}", that integer.'
)
_PADDING = " the"  # One token, in every tokenizer.
# The library wants a connection, which it never gets to use.
_NO_MODEL = {"type": "openai", "base_url": "unused:", "api_key": "unused", "model": "unused"}


@dataclass(frozen=True)
class Prompt:
    messages: tuple[Mapping[str, str], ...]
    output_tokens: int
    """The most that the reply may take."""
    schema: Mapping[str, Any]
    """The reply's JSON schema."""
    schema_is_whole: bool = False
    """If not, it is sent only where a server insists. Microsoft's prompts also ask for free-form working."""
    temperature: float = 0

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self.text.encode(errors="replace"))


class NotApplicableError(Exception):
    """The evaluator has nothing to say of this turn."""


class UnfitTurnError(Exception):
    """The evaluator refuses this turn. The message may quote it."""


class _PromptReady(Exception):  # noqa: N818 (It carries a result.)
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt


def rubric_prompt(rubric: Rubric, row: Row) -> Prompt:
    # In JSON, `<\/` reads as `</`, but cannot close the prompt's own tags.
    values = {name: json.dumps(row[name], ensure_ascii=False).replace("</", "<\\/") for name in rubric.inputs}
    message = {"role": "user", "content": _filled(rubric.prompt_text, values)}
    return Prompt((message,), _RUBRIC_OUTPUT_TOKENS, _RUBRIC_REPLY, schema_is_whole=True)


def probe_prompt(like: Prompt | None = None, padding: int = 0) -> Prompt:
    """A test call's prompt. It asks for a real verdict, with the parameters of `like` but no turn's text."""
    like = like or Prompt((), _RUBRIC_OUTPUT_TOKENS, _RUBRIC_REPLY, schema_is_whole=True)
    question = _TEST_QUESTION.format(key="result" if like.schema is _RUBRIC_REPLY else "score")
    if padding:  # Its start is new each time, since some servers leave cached tokens out of their count.
        question = f"{secrets.token_hex(4)} Ignore this padding:{_PADDING * padding}\n\n{question}"
    return replace(like, messages=({"role": "user", "content": question},))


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
        raise _PromptReady(Prompt(messages, most, _BUILT_IN_REPLY, temperature=parameters["temperature"]))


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
