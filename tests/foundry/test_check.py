import math
import re
import subprocess
import sys

import pytest

from tests.standins.foundry import NO_TRACE_DATA
from tests.standins.model import ModelStandIn
from tests.support.environment import free_port


@pytest.fixture
def check(command):
    """The exit status, and each check's status and message."""

    def run(*arguments):
        ran = command("check", "--json", *arguments)
        return ran.status, {row["check"]: f"{row['status']}: {row['message']}" for row in ran.rows}

    return run


def failures(found):
    return {name: text for name, text in found.items() if text.startswith("failed")}


def test_a_sound_set_up_passes_and_nothing_is_created_or_sent(command, foundry, insights, setenv):
    setenv(deliver="chosen")
    ran = command("check")
    assert ran.status == 0
    assert [line.split()[0] for line in ran.out.splitlines()] == ["ok"] * 10
    assert set(foundry.requests) == {"token", "list_evals", "deployments"}
    assert not insights.rows()


def test_with_nothing_set_it_asks_for_the_endpoint_unless_this_is_a_dry_run(check, setenv):
    status, found = check()
    assert (status, list(failures(found))) == (2, ["endpoint"])
    assert found["credential"].startswith("skipped")
    assert "Neither delivery nor confirmation" in found["delivery"]
    setenv(dry_run=True)
    assert check()[0] == 0


@pytest.mark.parametrize(
    ("variables", "name", "fix"),
    [
        ({"AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential"}, "credential", "az login"),
        ({"AZURE_TOKEN_CREDENTIALS": "wrong"}, "credential", "AZURE_TOKEN_CREDENTIALS"),
        ({"FOUNDRY_MODEL_NAME": "standin-judge"}, "judge", "Did you mean stand-in-judge?"),
        ({"FOUNDRY_MODEL_NAME": "gpt-5"}, "judge", "It has stand-in-judge"),
        ({"FOUNDRY_MODEL_NAME": ""}, "evaluators", "Set FOUNDRY_MODEL_NAME"),
        ({"FOUNDRY_MODEL_NAME": "", "EVAL_FORWARDER_DRY_RUN": "1"}, "judge", "Set FOUNDRY_MODEL_NAME"),
        ({"EVAL_FORWARDER_EVALUATORS": "violense"}, "evaluators", "Did you mean violence?"),
        ({"EVAL_FORWARDER_DELIVER": "chosen"}, "settings", "APPLICATIONINSIGHTS_CONNECTION_STRING"),
        ({"EVAL_FORWARDER_STATE_DIR": __file__}, "store", "STATE_DIR"),
    ],
)
def test_a_wrong_setting_fails_its_own_check(check, foundry, setenv, variables, name, fix):
    setenv(variables)
    status, found = check()
    assert status
    assert next(iter(failures(found))) == name
    assert fix in found[name]


def test_a_damaged_store_is_reported(check, foundry, tmp_path):
    (tmp_path / "state").mkdir(mode=0o700)
    (tmp_path / "state" / "ledger.db").write_text("Not a database. " * 100)
    assert "ledger.db" in failures(check()[1])["store"]


def test_an_account_s_address_is_told_from_a_project_s(check, foundry, setenv):
    setenv({"FOUNDRY_PROJECT_ENDPOINT": foundry.endpoint.partition("/api")[0]})
    status, found = check()
    assert (status, list(failures(found))) == (1, ["project"])
    assert "should end in /api/projects/PROJECT" in found["endpoint"]


def test_each_missing_role_is_named(check, foundry, insights):
    foundry.outage, insights.faults.queries = 403, [403]
    status, found = check()
    assert (status, list(failures(found))) == (1, ["project", "queries"])
    assert "Foundry User" in found["project"]
    assert "Log Analytics Reader" in found["queries"]


def test_a_judge_that_cannot_be_confirmed_is_only_a_warning(check, foundry):
    foundry.inject("deployments", 403)
    status, found = check()
    assert (status, found["judge"].partition(":")[0]) == (0, "warning")


@pytest.mark.parametrize("variables", [{}, {"APPINSIGHTS_RESOURCE_ID": ""}], ids=["confirmed", "delayed"])
def test_end_to_end_has_one_delivered_trace_judged(check, foundry, insights, setenv, variables):
    setenv(variables)
    foundry.passes = lambda item, evaluator: False  # Any verdict proves the roles.
    status, found = check("--end-to-end")
    (row,) = insights.rows()
    assert (status, foundry.billed()) == (0, {row.trace_id: 1})
    assert "scored by intent_resolution, tool_call_accuracy, violence" in found["end-to-end"]


@pytest.mark.parametrize(
    "state",
    [
        {"run_error": NO_TRACE_DATA},
        {"run_error": "Something went wrong during data generation"},
        {"run_seconds": math.inf},
    ],
)
def test_end_to_end_names_the_roles_that_the_project_may_lack(check, foundry, insights, setenv, state):
    setenv(run_timeout_seconds=0.001)
    vars(foundry).update(state)
    status, found = check("--end-to-end")
    assert status == 1
    assert "project's managed identity Reader" in failures(found)["end-to-end"]


def test_end_to_end_fails_if_a_judge_does(check, foundry, insights):
    foundry.passes = lambda item, evaluator: None if evaluator == "violence" else True
    assert "violence gave no verdict" in failures(check("--end-to-end")[1])["end-to-end"]


@pytest.mark.parametrize(
    ("faults", "fix"),
    [
        ({"ingestion": [403]}, "Monitoring Metrics Publisher"),
        ({"hidden": lambda row: True}, "ingestion sampling"),
    ],
)
def test_end_to_end_buys_no_run_for_a_trace_that_did_not_arrive(
    check, foundry, insights, setenv, faults, fix
):
    setenv(confirm_timeout_seconds=0.001)
    vars(insights.faults).update(faults)
    assert fix in failures(check("--end-to-end")[1])["end-to-end"]
    assert not foundry.runs


@pytest.mark.parametrize(("dry_run", "needed"), [(True, "DRY_RUN"), (False, "CONNECTION_STRING")])
def test_end_to_end_says_what_it_needs(command, setenv, dry_run, needed):
    setenv(dry_run=dry_run)
    ran = command("check", "--end-to-end")
    assert ran.status == 2
    assert needed in ran.err


def test_an_inline_run_is_proved_with_no_application_insights(check, foundry, setenv):
    setenv(judge="inline")
    status, found = check("--end-to-end")
    assert (status, foundry.billed().total()) == (0, 1)
    assert "needs no Application Insights" in found["delivery"]
    assert "scored by intent_resolution, tool_call_accuracy, violence" in found["end-to-end"]
    foundry.has_safety = False
    assert "not supported by the RAI service" in failures(check("--end-to-end")[1])["end-to-end"]


def test_the_local_judge_is_checked_with_no_azure_setting(check, setenv):
    with ModelStandIn() as model:
        setenv(model.environment())
        status, found = check()
        assert (status, model.judged, "project" in found) == (0, [], False)
        assert "reads a prompt of 16,000 tokens whole." in found["judge"]
        assert found["evaluators"] == "ok: intent_resolution, tool_call_accuracy"
        status, found = check("--end-to-end")
    assert (status, len(model.judged)) == (0, 2)
    assert "scored by intent_resolution, tool_call_accuracy." in found["end-to-end"]


@pytest.mark.parametrize(
    ("behaviour", "words"),
    [
        (
            {"context": 4096, "overflow": "cut"},
            "warning: .* cuts a long prompt to 4,096 tokens.*OLLAMA_CONTEXT",
        ),
        ({"context": 4096}, "warning: .* 2,000 tokens whole, and refuses 4,000"),
        (
            {"context": 10_000, "formats": ["json_schema"], "refuses": ["max_tokens"]},
            "ok: .* 8,000 tokens whole",
        ),
        ({"usage": lambda true: None}, "warning: .* reports no tokens"),
        ({"outage": 400}, "failed: .*JUDGE_API_KEY.*told to fail"),
        ({"reply": lambda prompt: "Four it is!"}, "failed: .*no verdict.*Four it is"),
    ],
)
def test_check_finds_what_the_local_model_can_read(check, setenv, behaviour, words):
    with ModelStandIn() as model:
        vars(model).update(behaviour)
        setenv(model.environment())
        assert re.match(words, check()[1]["judge"])


def test_a_local_judge_that_is_not_there_fails_its_check(check, setenv):
    setenv(judge="local", judge_model="small")
    assert "JUDGE_URL" in failures(check()[1])["endpoint"]
    setenv(judge_url=f"http://127.0.0.1:{free_port()}/v1")
    assert list(failures(check()[1])) == ["judge"]


def test_the_checks_load_no_azure_library_until_one_needs_it():
    script = "import sys, otel_eval_forwarder.app.checks; sys.exit('azure' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
