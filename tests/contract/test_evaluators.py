"""Microsoft's own evaluators, unchanged, as the independent check of what each judge is given."""

import json
import logging
import re
import ssl
import sys
from functools import cache
from pathlib import Path

import pytest

from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Material
from otel_eval_forwarder.judging.foundry.replies import read_item
from otel_eval_forwarder.judging.local.chat import ChatModel
from otel_eval_forwarder.judging.local.prompts import Prompt, evaluator_class
from otel_eval_forwarder.judging.local.scoring import prompt_for, read
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.row_formats import why_ungroundable
from tests.contract.roads import RECORDED, Recorded, inline_item, trace_item
from tests.standins.model import MODEL, ModelStandIn
from tests.turns.builders import ANSWER, ANSWERED, ASKED, QUESTION, TRACE_ID, agent, bundle, call
from tests.turns.builders import result as tool_result

NAMES = [name for name, entry in BUILT_IN.items() if entry.runs_locally]
# Where each prompt that shows tool results has them.
RESULTS = {
    **dict.fromkeys(["task_adherence", "task_completion", "tool_output_utilization"], "response"),
    **dict.fromkeys(["tool_call_accuracy", "tool_call_success", "tool_input_accuracy"], "tool_calls"),
}
# The evaluators whose verdict depends on the passages. A rubric is given all of the query.
PASSAGES = {"groundedness", "task_adherence", "task_completion"}
ROADS = {"traces": (Material.TRACES, trace_item), "inline": (Material.ROWS, inline_item)}


class Library:
    """Each distinct input goes through an evaluator once."""

    def __init__(self, model):
        self.model = model
        connection = {"type": "openai", "base_url": model.url, "api_key": "none", "model": MODEL}
        self.evaluators = {name: evaluator_class(name)(connection) for name in NAMES}
        settings = Settings(judge_url=model.url, judge_model=MODEL)
        self.chat = ChatModel(settings)
        self.catalog = EvaluatorCatalog(settings)
        self.run, self.run_locally = cache(self._run), cache(self._run_locally)

    def _run(self, name, inputs):
        """The result, and the request that the model got, if any."""
        self.model.billed.clear()
        return self.evaluators[name](**json.loads(inputs)), next(iter(self.model.billed), None)

    def _run_locally(self, name, row):
        criteria = self.catalog.criteria(name, "local", MODEL)
        prompt = prompt_for(criteria, json.loads(row))
        if not isinstance(prompt, Prompt):
            return prompt, None
        return read(criteria, prompt, self.chat.complete(prompt)), self.model.billed.pop()


@pytest.fixture(scope="module")
def library():
    from azure.ai.evaluation._legacy.prompty import _prompty, _utils

    with ModelStandIn() as model, pytest.MonkeyPatch.context() as patch:
        # Each call would load every root certificate and compile its template, and some parse it too.
        patch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))
        patch.setattr(_utils._SANDBOXED_ENV, "from_string", cache(_utils._SANDBOXED_ENV.from_string))
        patch.setattr(_prompty, "load_yaml_string", cache(_prompty.load_yaml_string))
        yield Library(model)


@cache
def mapping(material, name):
    (criterion,) = Definitions(Settings(), material).of([name]).body["testing_criteria"]
    return {field: re.fullmatch(r"{{item\.(\w+)}}", to)[1] for field, to in criterion["data_mapping"].items()}


@cache
def placeholders(name):
    """Each of the evaluator's template, with the words before it and after it."""
    folder = Path(sys.modules[evaluator_class(name).__module__].__file__).parent
    template = min(folder.glob("*.prompty")).read_text(encoding="utf-8")
    return re.findall(r"^(\S[^\n{]*?)\s*{{(\w+)}}(?=\s*(\S[^\n{]*))", template, re.MULTILINE)


def slots(name, prompt):
    """What stands in the prompt for each placeholder."""
    found, start = {}, 0
    for before, slot, after in placeholders(name):
        start = prompt.index(before, start) + len(before)
        found[slot] = prompt[start : (start := prompt.index(after.strip(), start))]
    return found


def letters(text):
    """Evaluators indent a text, or print it as Python does."""
    return re.sub(r"\\+[nt]|\W", "", text)


def texts_in(value):
    if isinstance(value, dict | list):
        return [
            text for each in (value.values() if isinstance(value, dict) else value) for text in texts_in(each)
        ]
    return [value] if isinstance(value, str) else []


def check_prompt(name, prompt, recorded, turn, road):
    raw = slots(name, prompt)
    filled = {slot: letters(text) for slot, text in raw.items()}
    assert filled.keys() & {"response", "tool_calls"}, name
    if "query" in filled:
        assert letters(recorded.request) in letters(raw["query"].rpartition("User turn ")[2]), name
        history = [*recorded.earlier, *(message.text for message in turn.history)]
        assert not [text for text in history if letters(text) not in filled["query"]], name
    if name in PASSAGES:
        shown = filled.get("context", "") + filled["query"] + filled.get("system_message", "")
        assert not [text for text in recorded.passages if letters(text) not in shown], name
    if "response" in filled:
        assert letters(recorded.answer or turn.answer) in filled["response"], name
        earlier = [
            m.text for m in turn.history if m.text and m.text not in (recorded.request, recorded.answer)
        ]
        assert not [text for text in earlier if letters(text) in filled["response"]], name
    if {"query", "response"} <= filled.keys() and recorded.answer:
        assert letters(recorded.answer) not in filled["query"], name
    results = [text for result in turn.results for text in texts_in(result.response)]
    if name == "groundedness":
        assert not [text for text in results if letters(text) not in filled["context"] + filled["response"]]
        assert filled["context"] or road == "traces", "A trace run has no field for the context."
    if name in RESULTS:
        missing = [text for text in [*recorded.tools, *results] if letters(text) not in filled[RESULTS[name]]]
        assert not missing, name


def is_read_as_skipped(name, error):
    result = {"name": name, "passed": False, "sample": {"error": {"message": str(error)}}}
    return read_item({"results": [result]}).judgements[0].verdict == "skipped"


def test_every_recording_with_an_answer_is_checked():
    assert len(RECORDED) > 190
    assert [str(each) for each in RECORDED if not each.is_valid] == []


@pytest.mark.parametrize("recorded", RECORDED, ids=str)
def test_each_road_gives_every_evaluator_this_turn(library, recorded, caplog):
    caplog.set_level(logging.WARNING)
    turn, row = recorded.turn, json.dumps(recorded.subject.row())
    is_groundable = not why_ungroundable(json.loads(row))
    assert is_groundable or not recorded.passages

    def applies(name):
        return is_groundable if name == "groundedness" else turn.calls or not name.startswith("tool_")

    for road, (material, make_item) in ROADS.items():
        item = make_item(recorded)
        for name in NAMES:
            inputs = json.dumps({field: item[source] for field, source in mapping(material, name).items()})
            if applies(name):
                result, request = library.run(name, inputs)
                assert result[f"{name}_result"] == "pass", (road, name)
                check_prompt(name, request.prompt, recorded, turn, road)
    for name in NAMES:
        judgement, request = library.run_locally(name, row)
        assert judgement.verdict == ("pass" if applies(name) else "skipped"), name
        if request:
            check_prompt(name, request.prompt, recorded, turn, "local")
    assert not re.search("(history|response) could not be parsed|Empty agent response", caplog.text)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("tool_")])
@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("has_definitions", [False, True])
def test_a_turn_that_called_no_tool_is_never_errored_by_a_tool_evaluator(
    library, road, name, has_definitions
):
    """Foundry runs every evaluator on every row, and these raise where there is no tool at all."""
    from azure.ai.evaluation._exceptions import EvaluationException

    material, make_item = ROADS[road]
    turns = ((each, each.turn) for each in RECORDED)
    item = make_item(
        next(r for r, turn in turns if not turn.calls and bool(turn.definitions) == has_definitions)
    )
    try:
        result, _ = library.run(name, json.dumps({f: item[to] for f, to in mapping(material, name).items()}))
        fine = result[f"{name}_result"] in ("pass", "not_applicable")
    except EvaluationException as error:
        fine = is_read_as_skipped(name, error)
    assert fine


@pytest.mark.parametrize("name", ["groundedness", "tool_output_utilization", "tool_call_success"])
@pytest.mark.parametrize("road", ROADS)
def test_a_tool_that_an_evaluator_does_not_support_is_judged_or_skipped_and_never_errored(
    library, road, name
):
    from azure.ai.evaluation._exceptions import EvaluationException

    material, make_item = ROADS[road]
    searched = bundle(agent(ASKED, [call("web_search"), tool_result(), *ANSWERED]))
    item = make_item(Recorded("search", TRACE_ID, searched, QUESTION, ANSWER, ["web_search"]))
    inputs = json.dumps({field: item[source] for field, source in mapping(material, name).items()})
    if (road, name) == ("inline", "groundedness"):
        assert library.run(name, inputs)[0]["groundedness_result"] == "pass"
    else:
        with pytest.raises(EvaluationException) as refused:
            library.run(name, inputs)
        assert is_read_as_skipped(name, refused.value)


@pytest.mark.parametrize("name", NAMES)
def test_the_local_judge_asks_and_decides_as_the_library_does(library, name, monkeypatch):
    recorded = next(each for each in RECORDED if str(each) == "strands/tool")
    row = inline_item(recorded)
    inputs = {"response": row["response_text"]} if name == "fluency" else row
    inputs = {field: inputs[field] for field in ("query", "response", "tool_definitions") if field in inputs}
    if name == "groundedness":
        inputs = {field: row[source] for field, source in mapping(Material.ROWS, name).items()}
    for score in (2, 3) if BUILT_IN[name].scale else (0, 1):
        monkeypatch.setattr(library.model, "reply", lambda _, score=score: json.dumps({"score": score}))
        result, theirs = library._run(name, json.dumps(inputs))
        judgement, ours = library._run_locally(name, json.dumps(row))
        assert ours.prompt.split() == theirs.prompt.split()
        assert (judgement.verdict, judgement.score) == (result[f"{name}_result"], result[name])
