import io
import math
import time
from contextlib import closing

import pytest
from sqlalchemy import select

from otel_eval_forwarder.appinsights.ingestion import Deliverer
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.spending import Spent, pause, spent_on
from otel_eval_forwarder.ledger.tables import evaluated, jobs, picks
from otel_eval_forwarder.settings import load_settings
from otel_eval_forwarder.turns.summary import own_trace_id
from tests.support.traffic import ROOT, agent_span, request, trace_id, traces

A, B, C, D = IDS = [digit * 32 for digit in "abcd"]


@pytest.fixture
def evaluate(command, foundry, setenv):
    setenv(evaluators="coherence")
    return lambda *arguments: command("evaluate", *arguments)


@pytest.fixture
def past(insights):
    """Three turns of one conversation with `support:3`, ten minutes ago."""
    attributes = {"gen_ai.agent.id": "support:3", "gen_ai.conversation.id": "Conv_1"}
    with closing(Deliverer(load_settings(), None)) as deliverer:
        deliverer.deliver(
            request(agent_span(n, attributes=attributes, end=time.time() - 600) for n in range(3))
        )
    return {trace_id(number).hex() for number in range(3)}


def of_type(ran, kind):
    return [row for row in ran.rows if row["type"] == kind]


def kept_from_the_sidecar():
    with closing(Ledger(load_settings())) as ledger, ledger.read() as db:
        return set(db.scalars(select(evaluated.c.turn_id)))


def spent_today():
    with closing(Ledger(load_settings())) as ledger, ledger.read() as db:
        return spent_on(db, time.time())


def test_what_is_judged_counts_in_the_day_s_figures_but_not_against_the_limit(evaluate, foundry):
    foundry.missing = {D}
    evaluate("traces", *IDS)
    foundry.inject("create_run", 400)
    evaluate("traces", A)
    assert spent_today() == Spent(traces=0, tokens=3000, output_tokens=300, manual=3)


def test_a_pause_stops_it(evaluate, foundry):
    with closing(Ledger(load_settings())) as ledger, ledger.write() as db:
        pause(db, "The bill", time.time())
    ran = evaluate("traces", A)
    assert (ran.status, foundry.runs, kept_from_the_sidecar()) == (1, [], set())
    assert "paused" in ran.err


def test_traces_are_judged_and_each_verdict_is_printed(evaluate, foundry, setenv):
    setenv({"TRACE_LOOKBACK_HOURS": 1})
    foundry.verdicts[B], foundry.errored, foundry.missing = False, {C}, {D}
    ran = evaluate("traces", A.upper(), f"{B},{C}", D, A)
    (run,) = foundry.runs
    assert run.data_source == {"type": "azure_ai_traces", "trace_ids": IDS, "lookback_hours": 168}
    assert ran.status == 0
    shown = " ".join(ran.out.split())
    for part in (f"{A} coherence pass 5", f"{B} coherence fail 1 Stand-in", f"{C} coherence errored"):
        assert part in shown
    assert f"{D} not judged" in shown
    assert "coherence 50.0% 1 1 0 1" in shown
    assert f"3,000 tokens Report: https://stand-in.invalid/runs/{run.id}" in shown
    assert "1 of 4 were not judged" in ran.err
    assert kept_from_the_sidecar() == {A, B, C}


def test_a_trace_that_never_arrived_is_named_before_a_run_is_bought(evaluate, foundry, past):
    ran = evaluate("traces", A)
    assert (ran.status, foundry.runs) == (1, [])
    assert "never delivered" in ran.err
    ran = evaluate("traces", A, *past)
    assert (ran.status, set(foundry.billed())) == (0, past)
    assert f"not find 1 of 4 traces: {A}" in ran.err
    evaluate("traces", A, "--force")
    assert foundry.runs[-1].trace_ids == [A]


@pytest.fixture
def delivered_pick(foundry, replica, setenv):
    """The sidecar has delivered one turn of a many-turn trace, which is one of Conv_1's two."""
    setenv(deliver="chosen")
    sidecar = replica(foundry_endpoint=foundry.endpoint, budget=1, merge_grace_seconds=0)
    sidecar.take(traces(range(2), attributes={"gen_ai.conversation.id": "Conv_1"}, end=sidecar.time.now))
    sidecar.close_window()
    with sidecar.ledger.write() as db:
        db.execute(picks.update().values(many_turns=True))
        db.execute(jobs.update().values(state="delivered"))
    return sidecar.picks[0].trace_id


def test_without_a_query_the_ledger_tells_what_was_delivered_and_as_what(evaluate, foundry, delivered_pick):
    (unchosen,) = {trace_id(number).hex() for number in range(2)} - {delivered_pick}
    ran = evaluate("traces", unchosen)
    assert (ran.status, foundry.runs) == (1, [])
    assert "never delivered" in ran.err
    assert evaluate("traces", delivered_pick).status == 0
    assert foundry.runs[0].trace_ids == [own_trace_id(bytes.fromhex(delivered_pick), ROOT).hex()]


def test_a_conversation_of_which_only_the_picks_were_delivered_gets_a_warning(evaluate, delivered_pick):
    ran = evaluate("conversations", "Conv_1")
    assert ran.status == 0
    assert "only its picks: 1 turn of these" in ran.err


def test_json_has_scores_missing_ids_summaries_and_the_run(evaluate, foundry):
    foundry.missing, foundry.max_page_size = {D}, 2
    ran = evaluate("traces", *IDS, "--json", "--lookback-hours", 5, "--name", "Release 7")
    assert [row["type"] for row in ran.rows] == ["score", "score", "score", "missing", "summary", "run"]
    assert [row["trace_id"] for row in ran.rows[:4]] == IDS
    assert (ran.rows[4]["pass_rate"], ran.rows[5]["run_id"]) == (1, foundry.runs[0].id)
    assert (foundry.runs[0].request["name"], foundry.runs[0].data_source["lookback_hours"]) == (
        "Release 7",
        5,
    )


def test_an_agent_is_judged_with_the_defaults_of_the_environment(evaluate, foundry, past, setenv):
    setenv({"AGENT_ID": "support:3", "TRACE_LOOKBACK_HOURS": 2}, agent_evaluators="support=fluency")
    scores = of_type(evaluate("agent", "--json"), "score")
    assert foundry.runs[0].data_source == {
        "type": "azure_ai_traces",
        "agent_id": "support:3",
        "max_traces": 50,
        "lookback_hours": 2,
    }
    assert {(row["trace_id"], row["evaluator"]) for row in scores} == {(id_, "fluency") for id_ in past}
    assert kept_from_the_sidecar() == past


def test_smart_filtering_pads_the_end_of_its_range(evaluate, foundry, past):
    before = int(time.time())
    ran = evaluate("agent", "support:3", "--smart", "--max-traces", 15, "--lookback-hours", 1, "--json")
    source = foundry.runs[0].data_source
    start = source["trace_source"]["start_time"]
    assert before <= start + 3600 <= time.time()
    assert source == {
        "type": "azure_ai_trace_data_source",
        "trace_source": {
            "type": "agent_filter",
            "agent_id": "support:3",
            "start_time": start,
            "end_time": start + 3600 + 600,
            "max_traces": 15,
            "filter_strategy": "smart_filtering",
        },
    }
    assert {row["trace_id"] for row in of_type(ran, "score")} == past


def test_an_agent_id_without_its_version_gets_that_hint(evaluate, past):
    ran = evaluate("agent", "support")
    assert ran.status == 1
    assert "with its version" in ran.err


def test_responses_are_judged_under_an_eval_of_their_own(evaluate, foundry):
    foundry.missing = {"resp_2"}
    ran = evaluate("responses", "resp_Ab", "resp_2", "--json")
    (run,) = foundry.runs
    assert foundry.evals[run.eval_id]["data_source_config"]["scenario"] == "responses"
    assert run.data_source == {
        "type": "azure_ai_responses",
        "item_generation_params": {
            "type": "response_retrieval",
            "data_mapping": {"response_id": "{{item.resp_id}}"},
            "source": {
                "type": "file_content",
                "content": [{"item": {"resp_id": "resp_Ab"}}, {"item": {"resp_id": "resp_2"}}],
            },
        },
    }
    assert [row["response_id"] for row in ran.rows[:2]] == ["resp_Ab", "resp_2"]
    assert ran.rows[0]["verdict"] == "pass"
    assert "only those stored in this project" in ran.err


def test_conversations_are_judged_whole(evaluate, foundry, past):
    scores = of_type(evaluate("conversations", "Conv_1", "--json"), "score")
    (run,) = foundry.runs
    assert run.request["evaluation_level"] == "conversation"
    assert run.data_source == {
        "type": "azure_ai_trace_data_source",
        "trace_source": {
            "type": "conversation_id_source",
            "conversation_ids": ["Conv_1"],
            "lookback_hours": 168,
        },
    }
    assert [(row["conversation_id"], row["evaluator"]) for row in scores] == [
        ("Conv_1", "coherence"),
        ("Conv_1", "task_completion"),
    ]


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        (["traces", A], "azure_ai_traces_preview"),
        (["agent", "a:1"], "azure_ai_traces_preview"),
        (["agent", "a:1", "--smart"], "azure_ai_trace_data_source_preview"),
        (["conversations", "c"], "azure_ai_trace_data_source_preview"),
        (["responses", "r"], "azure_ai_responses"),
    ],
)
def test_settings_switch_the_spellings_and_a_dry_run_only_prints(command, setenv, arguments, kind):
    setenv({"FOUNDRY_MODEL_NAME": "judge"}, dry_run=True, preview_data_sources=True, judge_parameter="model")
    (row,) = command("evaluate", *arguments).rows
    assert row["run"]["data_source"]["type"] == kind
    assert row["eval"]["testing_criteria"][0]["initialization_parameters"] == {"model": "judge"}


def test_ids_come_from_files_and_standard_input(evaluate, foundry, tmp_path, monkeypatch):
    (tmp_path / "query_data.csv").write_text(f"\ufeffname,operation_Id\r\nx,{B}\r\n", encoding="utf-8")
    for arguments in ([], [A, "--file", tmp_path / "query_data.csv", "-"]):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{C.upper()}\n\n{D}\n".encode())))
        assert evaluate("traces", "--no-wait", *arguments).status == 0
    assert [run.trace_ids for run in foundry.runs] == [[C, D], IDS]
    assert "get_run" not in foundry.requests


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["traces", "00f067aa0ba902b7"], "looks like a span ID"),
        (["traces", __file__], "use --file"),
        (["traces", "--file", "absent.csv"], "Cannot read absent.csv"),
        (["traces", " "], "No trace IDs"),
        (["traces", ",".join(f"{n:032x}" for n in range(1, 1002))], "at most 1,000"),
        (["traces", A, "--fail-under", "90"], "from 0 to 1"),
        (["traces", A, "--fail-under", "nan"], "from 0 to 1"),
        (["traces", A, "--fail-under", "0.9", "--no-wait"], "needs results"),
        (["traces", A, "--evaluators", "coherance"], "Did you mean coherence?"),
        (["agent"], "set AGENT_ID"),
        (["agent", "a:1", "--smart", "--max-traces", "14"], "from 15 to 1000"),
        (["conversations", "c", "--lookback-hours", "169"], "168"),
        (["responses", "r"], "Set FOUNDRY_PROJECT_ENDPOINT"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_wrong_call_says_how_to_mend_it(command, arguments, message):
    ran = command("evaluate", *arguments)
    assert ran.status == 2
    assert message in ran.err


@pytest.mark.parametrize(
    ("failed", "errored", "missing", "rate", "status"),
    [
        ([A], [], [], "0.75", 0),
        ([A], [], [], "76%", 3),
        ([], [A, B], [], "0.5", 0),
        ([], [A], [B], "0.6", 1),
        ([], IDS, [], "0", 1),
        ([], [], IDS, "0", 1),
    ],
    ids=[
        "at the rate",
        "under it",
        "errors are not failures",
        "they could hide some",
        "all errored",
        "none found",
    ],
)
def test_fail_under_sets_the_exit_status(evaluate, foundry, failed, errored, missing, rate, status):
    foundry.verdicts, foundry.errored, foundry.missing = dict.fromkeys(failed, False), {*errored}, {*missing}
    assert evaluate("traces", *IDS, "--fail-under", rate).status == status


def test_fail_under_looks_at_each_evaluator_and_passes_over_one_that_skipped_all(evaluate, foundry, past):
    foundry.passes = lambda item, evaluator: evaluator != "violence"
    ran = evaluate("traces", *past, "--evaluators", "fluency,violence", "--fail-under", 0.5)
    assert ran.status == 3
    assert "violence 0%" in ran.err
    assert evaluate("traces", *past, "--evaluators", "fluency,tool_selection", "--fail-under", 1).status == 0
    assert evaluate("traces", *past, "--evaluators", "tool_selection", "--fail-under", 0).status == 1


def test_jobs_with_no_state_share_an_eval_and_a_deleted_one_is_replaced(evaluate, foundry, setenv, tmp_path):
    for job in "ab":
        setenv(state_dir=tmp_path / job)
        evaluate("traces", A)
    foundry.delete_evals()
    assert evaluate("traces", A).status == 0
    first, second, third = (run.eval_id for run in foundry.runs)
    assert first == second != third


@pytest.mark.parametrize(
    ("route", "fault"),
    [
        ("list_evals", {"status": 500}),
        ("create_run", {"status": 429, "times": 2}),
        ("create_run", {"status": 401}),
        ("create_run", {"status": 502, "applied": True}),
        ("get_run", {"status": 503, "times": 3}),
        ("list_items", {}),
    ],
)
def test_a_passing_fault_still_gives_one_run(evaluate, foundry, route, fault):
    foundry.inject(route, **fault)
    assert evaluate("traces", A).status == 0
    assert foundry.billed() == {A: 1}


def test_a_run_that_may_exist_is_left_to_the_user(evaluate, foundry, setenv):
    setenv(reconcile_seconds=0)
    foundry.listing_delay = math.inf
    foundry.inject("create_run", 500, applied=True)
    ran = evaluate("traces", A)
    (run,) = foundry.runs
    assert ran.status == 1
    assert f"batch_key {run.metadata['batch_key']}" in ran.err
    assert kept_from_the_sidecar() == {A}


@pytest.mark.parametrize(
    ("status", "fix"),
    [(400, "PREVIEW_DATA_SOURCES=true"), (403, "Foundry User"), (404, "api/projects"), (429, "throttling")],
)
def test_a_refusal_names_its_fix_and_leaves_the_traces_to_the_sidecar(evaluate, foundry, status, fix):
    foundry.inject("create_run", status, times=math.inf, message="Its own words.")
    ran = evaluate("traces", A)
    assert ran.status == 1
    assert fix in ran.err
    assert "Its own words." in ran.err
    assert not kept_from_the_sidecar()


def test_a_judge_that_is_not_deployed_is_named(evaluate, setenv):
    setenv({"FOUNDRY_MODEL_NAME": "absent"})
    assert "Set FOUNDRY_MODEL_NAME to a deployment" in evaluate("traces", A).err


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"run_seconds": math.inf}, "lacks quota"),
        ({"items_delay": math.inf}, "lists fewer results"),
        ({"run_error": "Something went wrong during data generation"}, "managed identity Reader"),
        ({"missing": {A}, "no_data_error": None}, "may not be ingested yet"),
    ],
)
def test_a_run_that_gives_no_score_is_a_failure_with_a_cause(evaluate, foundry, state, cause):
    vars(foundry).update(state)
    ran = evaluate("traces", A, "--timeout", 0)
    assert ran.status == 1
    assert cause in ran.err


def test_it_waits_for_a_run_and_then_for_its_items(evaluate, foundry):
    foundry.run_seconds = foundry.items_delay = math.inf

    def at_second(route, field):
        def count(_):
            if foundry.requests.count(route) == 2:
                setattr(foundry, field, 0)

        foundry.inject(route, when=count)

    at_second("get_run", "run_seconds")
    at_second("list_items", "items_delay")
    assert len(of_type(evaluate("traces", A, "--json"), "score")) == 1
