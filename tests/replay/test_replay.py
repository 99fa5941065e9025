"""`replay`, from a file of cases to its exit status."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest

from otel_eval_forwarder.demo.standins import JUDGE_MODEL, StandIn
from otel_eval_forwarder.ledger import spending, tables
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.settings import load_settings
from tests.standins.foundry import FoundryStandIn
from tests.support.commands import invoke
from tests.support.environment import free_port
from tests.support.sidecar import COMMAND, until
from tests.support.traffic import agent_span, export, sentence

GOOD, BAD = "print('Here you are.')", "print('BAD')"


def recorded(*answers):
    return [{"query": sentence(n), "response": answer} for n, answer in enumerate(answers)]


def about_turns(model):
    return [request.prompt for request in model.judged]


class Endpoint(StandIn):
    """A chat endpoint that calls the first tool that it is offered, and then answers."""

    def __init__(self):
        self.requests = []

    def handle(self, route, query, headers, body):
        self.requests.append((headers, body))
        message = {"role": "assistant", "content": "It is on its way."}
        if body.get("tools") and body["messages"][-1]["role"] != "tool":
            call = {"name": body["tools"][0]["function"]["name"], "arguments": '{"number": 7741}'}
            message = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return (
            200,
            {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]},
            {},
        )


def test_it_shows_what_was_fixed_what_still_fails_and_what_broke(replay, tmp_path):
    cases = recorded("BAD one", "BAD two", "Fine.", "Fine too.")
    candidate = f"print('BAD <b>\\x1b' if text in {[sentence(1), sentence(2)]} else 'Here you are.')"
    ran = replay(cases, "--junit", tmp_path / "report.xml", candidate=candidate)
    assert ran.status == 0
    assert re.search(
        r"Fixed \(1\).*BAD one.*Here you are.*Still failing \(1\).*Broke \(1\)", ran.out, re.DOTALL
    )
    assert "\x1b" not in ran.out
    assert "tools really run" in ran.err
    report = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert (report.get("tests"), report.get("failures")) == ("4", "2")
    changes = [row["change"] for row in replay(cases, "--json", candidate=candidate).rows]
    assert changes == ["fixed", "same", "broken", "same"]


@pytest.mark.parametrize(
    ("count", "options", "status"), [(4, (), 0), (5, (), 3), (1, ("--fail-under", "90%"), 3)]
)
def test_a_candidate_is_worse_only_by_a_paired_test_or_a_pass_mark(replay, count, options, status):
    assert replay(recorded(*["Fine."] * count), *options, candidate=BAD).status == status


@pytest.mark.parametrize("candidate", ["sys.exit(1)", "pass", "import time; time.sleep(60)"])
def test_a_candidate_that_gives_no_answer_never_passes(replay, candidate):
    ran = replay(recorded("BAD"), "--timeout", 1, candidate=candidate)
    assert (ran.status, "proves nothing" in ran.err) == (1, True)


def test_a_candidate_or_a_judge_that_is_down_never_passes(replay, model):
    assert replay(recorded("BAD"), "--url", f"http://127.0.0.1:{free_port()}/v1").status == 1
    model.outage = 401
    ran = replay(recorded("BAD"), candidate=GOOD)
    assert (ran.status, "JUDGE_API_KEY" in ran.err) == (1, True)


def test_the_candidate_gets_the_history_and_only_the_judge_the_right_answer(replay, model):
    history = [{"role": "user", "content": "Cancel $(it)"}, {"role": "assistant", "content": "Shall I?"}]
    case = {"history": history, "query": sentence(0), "response": "RECORDED", "ground_truth": "RIGHT ANSWER"}
    with Endpoint() as endpoint:
        assert replay([case], "--url", f"{endpoint.origin}/v1").status == 0
    ((headers, body),) = endpoint.requests
    assert body["messages"] == [*history, {"role": "user", "content": sentence(0)}]
    assert re.fullmatch(r"00-\w{32}-\w{16}-01", headers["traceparent"])
    assert all("RIGHT ANSWER" in prompt for prompt in about_turns(model))
    (row,) = replay([case], "--json", candidate="print(repr(case))").rows
    assert not re.search("RECORDED|RIGHT", row["answer"])


def test_a_recorded_answer_is_judged_again_only_under_other_criteria(replay, model, exported, tmp_path):
    rows = exported("BAD")
    assert [row["change"] for row in replay(rows, "--json", candidate=GOOD).rows] == ["fixed"]
    assert len(about_turns(model)) == 2
    (tmp_path / "rubrics.yaml").write_text("helpful: The answer is very helpful.")
    assert [row["change"] for row in replay(rows, "--json", candidate=GOOD).rows] == ["fixed"]
    assert len(about_turns(model)) == 4


@pytest.fixture
def exported(model, capfd, tmp_path):
    """Takes answers, and gives their judged rows."""

    def rows(*answers):
        (tmp_path / "traces.pb").write_bytes(export(agent_span(n, answer=a) for n, a in enumerate(answers)))
        return invoke(capfd, "sample", tmp_path / "traces.pb", "--judge", "--format", "agent").rows

    return rows


@pytest.mark.parametrize(("answer", "by_person"), [("BAD", "pass"), ("Fine.", "fail")])
def test_a_judge_that_repeats_an_overruled_verdict_shows_no_change(replay, exported, answer, by_person):
    rows = exported(*[answer] * 5)
    for (score,) in (row["scores"] for row in rows):
        score |= {"verdict": by_person, "review": {"judge_verdict": score["verdict"]}}
    ran = replay(rows, "--json", candidate=f"print('{answer} Again.')")
    assert (ran.status, [row["change"] for row in ran.rows]) == (0, ["unknown"] * 5)
    assert "5 cases that the judge cannot decide" in ran.err


def test_both_answers_are_judged_with_the_right_answer(replay, model, exported):
    (row,) = exported("Fine.")
    model.passes = lambda prompt: "RIGHT" not in prompt
    (pair,) = replay([row | {"ground_truth": "RIGHT"}], "--json", candidate="print('Fine.')").rows
    assert (pair["before"], pair["change"]) == ("fail", "same")


CALL = [
    {"role": "assistant", "content": [{"type": "tool_call", "tool_call_id": "c", "name": "RECORDED_TOOL"}]},
    {"role": "tool", "tool_call_id": "c", "content": [{"type": "tool_result", "tool_result": "In Lisbon."}]},
]
REPLY = {"role": "assistant", "content": "RECORDED"}


def test_a_candidate_may_print_its_steps_as_export_writes_them(replay, model):
    replay([sentence(0)], candidate=f"print(json.dumps({[*CALL, REPLY]}))")
    (prompt,) = about_turns(model)
    assert "In Lisbon." in prompt


def test_a_command_gets_nothing_of_the_recorded_turn_but_its_request(replay):
    asked = [{"role": "system", "content": "RECORDED"}, {"role": "user", "content": sentence(0)}]
    case = {"query": [*asked, *CALL, REPLY], "labels": {"tool": ["RECORDED_TOOL"], "tier": "gold"}}
    (row,) = replay([case], "--json", candidate="print(repr(case))").rows
    assert "RECORDED" not in row["answer"]
    assert "gold" in row["answer"]


def test_a_case_is_not_passed_over_because_its_tool_calls_were_not_seen(replay, monkeypatch):
    monkeypatch.setenv("EVAL_FORWARDER_EVALUATORS", "groundedness")
    cases = [{"query": sentence(0), "response": [*CALL, REPLY]}, "Context: It costs 5. Question: How much?"]
    ran = replay(cases, candidate=GOOD)
    assert (ran.status, "no span brought them" in ran.err) == (1, True)


def test_two_answers_to_one_request_are_two_cases(replay):
    cases = [{"query": sentence(0), "response": answer} for answer in ("BAD", "Fine.", "Fine.")]
    assert [row["after"] for row in replay(cases, "--json").rows] == ["fail", "pass"]


def test_a_cancelled_job_ends_the_candidate_quietly(model, tmp_path):
    (tmp_path / "cases").write_text("\n".join(map(sentence, range(8))))
    command = f"sh -c 'echo $$ >> {tmp_path}/pids; exec sleep 60'"
    arguments = [*COMMAND, "replay", tmp_path / "cases", "--command", command]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: (tmp_path / "pids").exists() and len((tmp_path / "pids").read_text().split()) == 4)
        process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    for pid in (tmp_path / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_with_no_candidate_the_judge_is_held_against_people(replay):
    cases = recorded("BAD", "Wrong, but it looks fine.", "Fine.", "BAD, but right.")
    for case, verdict in zip(cases, ["fail", "fail", "pass", "pass"], strict=True):
        case["scores"] = [{"evaluator": "helpful", "verdict": verdict, "review": {}}]
    ran = replay(cases)
    assert re.search(r"helpful +people +2 of 4 \(50.0%\) +1 of 2 \(50.0%\) +1 of 2", ran.out)
    assert "it looks fine" in ran.out


def test_it_counts_in_the_day_changes_no_rate_and_obeys_a_pause(replay, model, tmp_path):
    replay([sentence(0)], candidate=GOOD)
    with closing(Ledger(load_settings())) as ledger, ledger.write() as db:
        assert spending.spent_on(db, time.time()).manual == 1
        assert not db.execute(tables.scores.select()).all()
        spending.pause(db, "", time.time())
    ran = replay([sentence(0)], candidate=f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert (ran.status, "paused" in ran.err, (tmp_path / "ran").exists()) == (1, True, False)


def test_an_inline_run_stands_in_for_a_trace_run(replay, monkeypatch):
    with FoundryStandIn() as foundry:
        for name, value in foundry.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("FOUNDRY_MODEL_NAME", JUDGE_MODEL)
        monkeypatch.setenv("EVAL_FORWARDER_JUDGE", "traces")
        foundry.passes = lambda item, _: "BAD" not in item["response_text"]
        assert [row["change"] for row in replay(recorded("BAD"), "--json", candidate=GOOD).rows] == ["fixed"]
        assert {run.data_source["type"] for run in foundry.runs} == {"jsonl"}


def test_a_real_agent_s_tool_calls_reach_the_judge(replay, model):
    with Endpoint() as endpoint:
        agent = shlex.join(
            [sys.executable, str(Path(__file__).with_name("agent.py")), f"{endpoint.origin}/v1"]
        )
        (row,) = replay([sentence(0)], "--json", "--command", agent).rows
    assert (row["answer"], row["after"]) == ("It is on its way.", "pass")
    (prompt,) = about_turns(model)
    assert "find_order" in prompt
    assert "Order 7741 is in the Lisbon depot." in prompt


@pytest.mark.parametrize(
    "content",
    [
        'Où est mon colis ?\n{"query": "Cancel it."}\n'.encode(),
        '\ufeff```jsonl\r\nOù est mon colis ?\r\n```\r\n\ufeff{"Query": "Cancel it."}'.encode(),
        'Où est mon colis ?\r\n{"query": "Cancel it."}\r\n'.encode("utf-16"),
        json.dumps(["Où est mon colis ?", {"query": "Cancel it."}, "Cancel it."], indent=2).encode(),
    ],
    ids=["plain", "joined on Windows", "UTF-16", "an array with a repeat"],
)
def test_files_are_read_as_people_save_them(model, capfd, tmp_path, content):
    (tmp_path / "cases").write_bytes(content)
    with Endpoint() as endpoint:
        ran = invoke(capfd, "replay", tmp_path / "cases", "--json", "--url", endpoint.origin)
    assert [row["request"] for row in ran.rows] == ["Où est mon colis ?", "Cancel it."]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"query": "a"}\n{"query": ', "line 2"),
        ("query,response\na,b", "neither JSON"),
        ("id;Question\n1;a", "neither JSON"),
        ("", "no case"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(model, capfd, tmp_path, content, cause):
    (tmp_path / "cases").write_text(content)
    ran = invoke(capfd, "replay", tmp_path / "cases", "--command", "cat")
    assert (ran.status, cause in ran.err, model.requests) == (2, True, [])


def test_a_masked_case_says_so(replay):
    assert "may break a tool" in replay(["Write to [EMAIL_4kqzmtab]."], candidate=GOOD).err


@pytest.mark.skipif(not shutil.which("actionlint"), reason="It needs actionlint.")
def test_actionlint_accepts_the_manual_s_job():
    (job,) = re.findall(
        r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/fix.md").read_text(), re.DOTALL
    )
    subprocess.run(["actionlint", "-"], input=job, text=True, check=True)
