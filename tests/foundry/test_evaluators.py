import json
import re
from pathlib import Path

import pytest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.evaluators import BUILT_IN
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Material
from otel_eval_forwarder.judging.judges import check_settings
from otel_eval_forwarder.settings import Settings

PROJECT = {"foundry_endpoint": "http://127.0.0.1:1/api/projects/p", "foundry_model": "judge"}
MAPPING = {"response": "{{item.response}}"}


def settings(**given):
    return Settings(**PROJECT | given)


def define(given, material=Material.TRACES):
    definitions = Definitions(given, material)
    return definitions.of(definitions.names())


def criteria(material=Material.TRACES, **given):
    return define(settings(**given), material).body["testing_criteria"]


def test_the_default_eval_is_as_microsoft_documents_it():
    turn = {"query": "{{item.query}}", **MAPPING}
    tools = {"tool_definitions": "{{item.tool_definitions}}", "tool_calls": "{{item.tool_calls}}"}
    judge = {"initialization_parameters": {"deployment_name": "judge"}}
    body = define(settings()).body
    assert body["data_source_config"] == {"type": "azure_ai_source", "scenario": "traces"}
    assert body["testing_criteria"] == [
        {"type": "azure_ai_evaluator", "name": name, "evaluator_name": f"builtin.{name}", **rest}
        for name, rest in {
            "intent_resolution": {"data_mapping": turn, **judge},
            "tool_call_accuracy": {"data_mapping": turn | tools, **judge},
            "violence": {"data_mapping": turn},
        }.items()
    ]


def test_a_conversation_is_mapped_as_its_messages():
    assert [c["data_mapping"] for c in criteria(Material.CONVERSATIONS)] == [
        {"messages": "{{item.messages}}"}
    ] * 2


def test_names_are_taken_as_people_write_them():
    typed = "builtin.coherence, Task-Adherence, self harm,COHERENCE"
    assert Definitions(settings(evaluators=typed)).names() == ("coherence", "task_adherence", "self_harm")


def test_thresholds_are_passed_on_and_safety_needs_no_judge():
    (criterion,) = criteria(evaluators="violence", evaluator_thresholds="violence=0", foundry_model=None)
    assert json.dumps(criterion["initialization_parameters"]) == '{"threshold": 0}'


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("support:2", "fluency"),
        ("support:1", "relevance"),
        ("support:1 [env=prod]", "relevance"),
        ("x", "sexual"),
    ],
)
def test_an_agent_gets_the_list_that_names_it_most_exactly(agent, expected):
    given = settings(evaluators="sexual", agent_evaluators="support=relevance,support:2=fluency")
    assert Definitions(given).names(agent) == (expected,)


def test_a_custom_evaluator_is_given_by_its_mapping_or_in_full():
    full = {"data_mapping": MAPPING, "evaluator_name": "len", "evaluator_version": 2, "judge": False}
    tone, length = criteria(
        evaluators="Tone,length", custom_evaluators=json.dumps({"Tone": MAPPING, "length": full})
    )
    shared = {"type": "azure_ai_evaluator", "data_mapping": MAPPING}
    judge = {"initialization_parameters": {"deployment_name": "judge", "threshold": 3}}
    assert tone == {**shared, "name": "Tone", "evaluator_name": "Tone", **judge}
    assert length == {**shared, "name": "length", "evaluator_name": "len", "evaluator_version": "2"}


@pytest.mark.parametrize(
    ("kind", "thresholds", "expected"),
    [
        ("prompt", "", {"deployment_name": "judge", "threshold": 3}),
        ("prompt", "tone=0.8", {"deployment_name": "judge", "threshold": 0.8}),
        ("code", "", {"deployment_name": "judge", "pass_threshold": 0.5}),
        ("code", "tone=1", {"deployment_name": "judge", "pass_threshold": 1}),
        ("rubric", "", {"model": "judge"}),
    ],
)
def test_each_kind_of_custom_evaluator_gets_the_parameters_that_it_needs(kind, thresholds, expected):
    custom = json.dumps({"tone": {"data_mapping": MAPPING, "type": kind}})
    (criterion,) = criteria(evaluators="tone", custom_evaluators=custom, evaluator_thresholds=thresholds)
    assert criterion["initialization_parameters"] == expected


def test_a_stored_response_is_never_mapped_from_its_item():
    own = {"response": "{{sample.output_items}}"}
    customs = json.dumps({"tone": MAPPING, "own": own})
    found = criteria(Material.RESPONSES, evaluators="coherence,tone,own", custom_evaluators=customs)
    assert [criterion.get("data_mapping") for criterion in found] == [None, None, own]


def test_a_custom_evaluator_in_no_list_gets_a_warning(caplog):
    check_settings(settings(custom_evaluators=json.dumps({"tone": MAPPING})))
    assert "'tone' is in no list" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"foundry_model": "other"},
        {"judge_parameter": "model"},
        {"evaluator_thresholds": "violence=1"},
        {"foundry_endpoint": "http://127.0.0.1:1/api/projects/other"},
    ],
)
def test_any_change_to_what_is_judged_or_where_makes_another_eval(change):
    assert define(settings(**change)).fingerprint != define(settings()).fingerprint


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"evaluators": "intent_resolutoin"}, "EVALUATORS: .* Did you mean intent_resolution?"),
        ({"agent_evaluators": "a=fluency+relevence"}, "AGENT_EVALUATORS: .* Did you mean relevance?"),
        ({"evaluators": "xyzzy"}, "not an evaluator. There are .*coherence"),
        ({"conversation_evaluators": "violence"}, "cannot judge a whole conversation"),
        ({"evaluator_thresholds": "coherence=6"}, "scores 1 to 5"),
        ({"evaluator_thresholds": "task_adherence=1"}, "takes no threshold"),
        ({"custom_evaluators": '{"tone": {"response": "response"}}'}, "needs a mapping"),
        ({"custom_evaluators": json.dumps({"tone": {"data_mapping": MAPPING, "jugde": 1}})}, "jugde"),
        ({"foundry_model": None}, "Set FOUNDRY_MODEL_NAME"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_fix(given, message):
    with pytest.raises(UsageError, match=message):
        check_settings(settings(**given))


def test_the_manual_s_table_is_the_code_s():
    def row(name, entry):
        score = f"{entry.scale[0]}–{entry.scale[1]}" if entry.scale else "pass or fail"
        cells = [
            f"`{name}`",
            ", ".join(entry.inputs) or "–",
            score + (", lower is better" if entry.lower_is_better else ""),
            *("yes" if flag else "no" for flag in (entry.needs_model, entry.conversations)),
        ]
        return f"| {' | '.join(cells)} |"

    manual = (Path(__file__).parents[2] / "docs" / "foundry.md").read_text(encoding="utf-8")
    (table,) = re.findall(r"^\| Evaluator \|.*\n.*\n((?:\|.*\n)+)", manual, re.MULTILINE)
    assert table.splitlines() == [row(name, entry) for name, entry in BUILT_IN.items()]
