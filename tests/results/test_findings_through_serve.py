"""Findings from real traces: through `serve` and a judge, and through `sample`."""

import json
import random
from itertools import count

from otel_eval_forwarder.demo.standins import JUDGE_MODEL
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.turns.conversations import subject_id
from tests.sampling.texts import answered, topics_in
from tests.standins.foundry import FoundryStandIn
from tests.support.chats import chat
from tests.support.commands import invoke
from tests.support.sidecar import Sidecar, fetch, until
from tests.support.traffic import agent_span, export, trace_id

SOUND = ["rent", "heating", "keys", "leak"]
WRONG = {2: "Sorry, that service is unavailable.", 4: "Please ask at the front desk."}


def test_a_kind_breaks_is_named_is_fixed_in_other_words_closes_and_opens_again(tmp_path):
    rng, numbers = random.Random(0), count()
    settings = {"judge": "inline", "foundry_model_name": JUDGE_MODEL, "evaluators": "coherence", "budget": 40}
    with FoundryStandIn() as foundry, Sidecar(tmp_path, foundry.environment(), **settings) as sidecar:
        foundry.flaw = lambda _, answer: (
            "It gives no help with the noise." if answer in WRONG.values() else ""
        )

        def release(version, state):
            wrong = {"answer": WRONG[version]} if version in WRONG else {}
            turns = answered(22, rng, SOUND) + [one | wrong for one in answered(10, rng, ["noise"])]
            rng.shuffle(turns)
            sent = [(next(numbers), turn) for turn in turns]
            sidecar.send(
                export(
                    agent_span(n, f"flats:{version}", f"{t['user_text']} {n}", t["answer"]) for n, t in sent
                )
            )
            sidecar.settled(32 * version)
            sidecar.flush()
            until(lambda: len(sidecar.rows(tables.scores)) == 32 * version)
            return until(lambda: state == [one["state"] for one in listed()] and [listed()])[0]

        def listed():
            return json.loads(fetch(f"http://{sidecar.admin}/api/findings")[2])["findings"]["rows"]

        release(1, [])
        (broken,) = release(2, ["open"])
        assert (topics_in([broken["label"]]), broken["version"]) == ({"noise"}, "2")
        assert broken["reason"].endswith("It gives no help with the noise.")
        (fixed,) = release(3, ["closed"])
        assert "It fixed the kind" in sidecar.run("compare", "flats").stdout
        (again,) = release(4, ["open"])
        assert (again["version"], fixed["why_closed"]) == ("4", "fixed")
        assert {(one["id"], one["label"]) for one in (fixed, again)} == {(broken["id"], broken["label"])}


def said(role, *parts):
    return {
        "role": role,
        "parts": [{"type": "text", "content": one} if isinstance(one, str) else one for one in parts],
    }


def findings_of(tmp_path, capfd, turns):
    """Each turn is its input and output messages, and whether it passes."""
    spans, verdicts = [], []
    for n, (asked, answer, passed) in enumerate(turns):
        messages = {"gen_ai.input.messages": json.dumps(asked), "gen_ai.output.messages": json.dumps(answer)}
        spans.append(agent_span(n, attributes=messages))
        verdicts.append(json.dumps({"trace_id": trace_id(n).hex(), "passed": passed}))
    return sampled(tmp_path, capfd, spans, verdicts)


def sampled(tmp_path, capfd, spans, verdicts, *more):
    (tmp_path / "traces").write_bytes(export(spans))
    (tmp_path / "verdicts").write_text("\n".join(verdicts))
    flags = ("--budget=200", "--findings", "--json", f"--verdicts={tmp_path / 'verdicts'}")
    return invoke(capfd, "sample", tmp_path / "traces", *flags, *more).rows


def test_a_follow_up_is_of_the_kind_that_it_follows_up(tmp_path, capfd):
    rng, turns = random.Random(0), []
    for one in answered(48, rng, SOUND) + answered(12, rng, ["noise"]):
        opening = [said("user", one["user_text"]), said("assistant", "Shall I open a case?")]
        consent = said("user", rng.choice(["Yes, please proceed with that.", "Sounds good, go ahead."]))
        sound = "noise" not in topics_in([one["user_text"]])
        turns += [(opening[:1], opening[1:], True)] * sound
        turns.append(([*opening, consent], [said("assistant", "Done.")], sound))
    (row,) = findings_of(tmp_path, capfd, turns)
    assert topics_in([row["label"], *row["examples"][0]["earlier_requests"]]) == {"noise"}
    assert row["failed"] >= 9


def test_a_tools_error_is_named_and_shown_whatever_was_asked(tmp_path, capfd):
    rng, turns = random.Random(0), []
    for n, one in enumerate(answered(80, rng, SOUND)):
        broken, tool = n % 8 == 0, "search" if n % 2 else "calendar"
        result = {"isError": True, "content": "Token expired"} if broken else "ok"
        answer = [
            said("assistant", {"type": "tool_call", "id": "1", "name": tool, "arguments": {"n": n}}),
            said("tool", {"type": "tool_call_response", "id": "1", "response": result}),
            said("assistant", one["answer"]),
        ]
        turns.append(([said("user", one["user_text"])], answer, not broken))
    (row,) = findings_of(tmp_path, capfd, turns)
    assert (row["cause"], row["tools"], row["failed"]) == ("the tool calendar fails", ["calendar"], 10)
    (call,) = row["examples"][0]["tool_calls"]
    assert (call["failed"], "Token expired" in call["result"]) == (True, True)


def test_conversations_have_findings_of_their_own(tmp_path, capfd):
    rng, spans, verdicts = random.Random(0), [], []
    thanks = [said("user", "Thank you, that is all."), said("assistant", "Goodbye.")]
    for n, one in enumerate(answered(50, rng, SOUND) + answered(10, rng, ["noise"])):
        spans += chat(
            f"chat {n}", [[said("user", one["user_text"]), said("assistant", one["answer"])], thanks]
        )
        verdicts.append(json.dumps({"trace_id": subject_id(f"chat {n}").hex(), "passed": n < 50}))
    (row,) = sampled(tmp_path, capfd, spans, verdicts, "--conversations")
    assert (row["level"], topics_in([row["label"]])) == ("conversation", {"noise"})
