"""Conversations' figures, pages and commands, beside the turns' and never mixed with them."""

import json
import re
from html import unescape

import pytest

from otel_eval_forwarder.results.comparison import compare
from otel_eval_forwarder.turns.conversations import subject_id
from tests.admin.server import serving
from tests.support.chats import chat, said, turn
from tests.support.commands import invoke
from tests.support.replica import HOUR
from tests.support.traffic import WORDS, export, sentence, trace_id

FAILING = subject_id("c0").hex()


def window(sidecar, spans):
    sidecar.take(export(spans))
    sidecar.wait(HOUR)
    sidecar.forward_for(90)


@pytest.fixture
def judged(start, foundry):
    """Every turn passes, and one of four whole conversations fails. A fifth lost a turn."""
    settings = {"judge": "inline", "conversation_evaluators": "task_completion"}
    sidecar = start(conversation_budget=9, budget=99, **settings)
    foundry.verdicts[FAILING] = False
    models = ({"gen_ai.request.model": f"m{n % 2}"} for n in range(4))
    chats = [span for n, model in enumerate(models) for span in chat(f"c{n}", attributes=model)]
    window(sidecar, [*chats, turn("lost", 0), turn("lost", 1, [said("user", "")])])
    return sidecar


def test_commands_show_review_and_export_a_conversation(judged, capfd):
    def run(*arguments):
        ran = invoke(capfd, *arguments)
        assert ran.status == 0, ran.err
        return ran

    rows = {row["level"]: row for row in run("results", "--json").rows}
    assert [(row["pass_rate"], row["valid"]) for row in rows.values()] == [(1, 13), (0.75, 4)]
    assert (rows["conversation"]["refused"], rows["conversation"]["failing"][0]["turn_id"]) == (1, FAILING)
    sliced = [row for row in run("results", "--by", "model", "--json").rows if row["level"] == "conversation"]
    assert {row["value"]: row["pass_rate"] for row in sliced if row["value"]} == {"m0": 0.5, "m1": 1}
    text = run("results").out
    assert all(part in text for part in ("4 whole conversations", "1 lost a turn", "1 of 1 conversation"))

    (found,) = run("explain", "c0", "--json").rows
    turns = [trace_id(f"c0-{place}").hex() for place in range(3)]
    assert (found["level"], found["turns"], found["scores"][0]["verdict"]) == ("conversation", turns, "fail")
    assert run("explain", turns[1], "--json").rows[0]["conversation"] == FAILING
    assert "lost a turn" in run("explain", "lost").out

    (row,) = run("export", "--level", "conversation", "--verdict", "fail").rows
    assert (row["level"], row["conversation_id"], row["weight"]) == ("conversation", "c0", 1)
    assert len(re.findall("result c0-", json.dumps(row["query"] + row["response"]))) == 3
    assert {row["level"] for row in run("export").rows} == {"turn"}
    run("review", FAILING, "--verdict", "pass")
    assert [one["turn_id"] for one in run("review", "--list", "--json").rows] == [FAILING]
    assert not run("export", "--level", "conversation", "--verdict", "fail").rows


def test_pages_lead_from_an_agent_to_a_conversation_and_between_it_and_its_turns(judged):
    with serving(judged.settings, judged.ledger, lambda: judged.time.now) as admin:

        def follow(page, words):
            links = re.findall(r'href="\.(/[^"#]*)[^"]*"[^>]*>([^<]*)', page)
            reply = admin.send("GET", unescape(next(link for link, text in links if words in text)))
            assert reply.status == 200
            return reply.text

        assert "Whole conversations" in admin.get("/").text
        agent = admin.get("/agent", agent="support").text
        assert "Leaves out 1 that lost a turn" in agent
        whole = follow(agent, "See them")
        assert all(part in whole for part in ("Failing conversations", "75%", "It lost a turn"))
        assert "ask c3-0" in follow(whole, "latest window")
        page = follow(whole, "ask c0-0")
        assert [page.count(f"result c0-{place}") for place in range(3)] == [1, 1, 1]
        assert "Before this turn" not in page
        assert (
            follow(admin.get("/trace", id=trace_id("c0-1").hex()).text, "Its whole conversation").count(
                "result c0-"
            )
            == 3
        )
        found = admin.get("/api/agent", agent="support", level="conversation", search="answer c2-0.").json
        assert [pick["turn_id"] for pick in found["matches"]["rows"]] == [subject_id("c2").hex()]
        assert "result c" in admin.get("/queue", agent="support", level="conversation").text
        assert admin.get("/agent", agent="support", level="both").status == 400


def test_an_agents_page_suggests_the_budget_when_its_turns_carry_conversation_ids(start):
    sidecar = start(judge="inline")
    sidecar.choose(2, ["plain"])
    window(sidecar, chat("c"))
    with serving(sidecar.settings, sidecar.ledger, lambda: sidecar.time.now) as admin:
        suggested = [
            "CONVERSATION_BUDGET" in admin.get("/agent", agent=name).text for name in ("support", "plain")
        ]
    assert suggested == [True, False]


def test_compare_calls_a_version_worse_whose_turns_pass_and_whose_conversations_fail(start, foundry):
    sidecar = start(
        judge="inline", conversation_budget=30, budget=5, conversation_evaluators="task_completion"
    )
    foundry.passes = lambda item, _: "ask v2" not in json.dumps(item.get("messages"))
    for version in "12":
        about = {"attributes": {"gen_ai.agent.version": version}}
        window(sidecar, [span for n in range(30) for span in chat(f"v{version}n{n}", 1, **about)])
    with sidecar.ledger.read() as db:
        found = compare(db, "support")
    assert found.conclusion == "worse"
    assert "task_completion on 0% of conversations, against 100%" in found.sentence
    assert [(one.level, one.new) for one in found.pass_rates] == [("turn", 1), ("conversation", 0)]


def test_a_kind_of_conversation_that_fails_is_a_finding_of_its_own(start, foundry, capfd):
    sidecar = start(
        judge="inline", conversation_budget=60, budget=0, conversation_evaluators="task_completion"
    )
    foundry.passes = lambda item, _: "cancel" not in json.dumps(item["messages"])
    thanks = [said("user", "Thanks, bye."), said("assistant", "Goodbye.")]
    asks = [f"Please cancel my flight booking to {WORDS[n]}" if n < 10 else sentence(n) for n in range(60)]
    chats = (
        chat(f"c{n}", [[said("user", ask), said("assistant", sentence(-n))], thanks])
        for n, ask in enumerate(asks)
    )
    window(sidecar, [span for spans in chats for span in spans])
    (found,) = invoke(capfd, "findings", "--json").rows
    assert (found["level"], found["failed"]) == ("conversation", 10)
    assert "cancel my flight" in found["label"]
    assert {row["level"] for row in invoke(capfd, "export", "--finding", found["id"]).rows} == {
        "conversation"
    }
    with serving(sidecar.settings, sidecar.ledger, lambda: sidecar.time.now) as admin:
        assert admin.get("/api/finding", id=found["id"]).json["failing"]["total"] == 10
        assert admin.get("/dataset", id=found["id"]).text.count('"level":"conversation"') == 10


def test_sample_picks_conversations_from_a_file(tmp_path, capfd):
    resumed = [turn("a", 9, at=1_700_000_000 + 2 * HOUR)]
    (path := tmp_path / "chats.pb").write_bytes(
        export([*chat("a"), *chat("b", recall=9), *chat("c"), *resumed])
    )
    ran = invoke(capfd, "sample", str(path), "--conversations", "--budget", "2", "--json")
    assert len({row["conversation_id"] for row in ran.rows}) == 2
    assert "Chose 2 of 4 conversations; 3 were valid." in ran.err
    rows = invoke(capfd, "sample", str(path), "--conversations", "--format", "agent").rows
    assert [json.dumps(row["query"] + row["response"]).count("ask ") for row in rows] == [3, 3, 3]
