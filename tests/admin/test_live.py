"""The pages and commands beside a real `serve`, before and after it chooses."""

import json
import time

from tests.standins.foundry import FoundryStandIn
from tests.support.sidecar import Sidecar, fetch, rows, until
from tests.support.traffic import agent_span, export, sentence, trace_id, traces


def test_a_trace_can_be_followed_from_the_open_window_to_its_score(tmp_path):
    with FoundryStandIn() as foundry, Sidecar(tmp_path, foundry.environment(), budget=5) as sidecar:
        foundry.passes = lambda item, evaluator: evaluator == "violence"

        def api(path):
            return json.loads(fetch(f"http://{sidecar.admin}/api/{path}")[2])

        def explained(number):
            return api(f"trace?id={trace_id(number).hex()}")["trace"]

        sidecar.send(traces(range(20)))
        sidecar.send(traces([20], answer=""))
        sidecar.settled(21)
        overview = api("overview")
        assert (overview["open_window"]["received"], overview["funnel"]["valid"]) == (21, 20)
        assert overview["refusals"][0]["example"] == trace_id(20).hex()
        assert (explained(3)["reason"], explained(3)["user_text"]) == ("candidate", sentence(3))
        assert explained(20)["outcome"] == "no_response"
        assert explained(20)["hint"]
        assert "The open window has 21 turns" in sidecar.run("results").stderr

        sidecar.flush()
        until(lambda: api("overview")["funnel"]["scored"] == 5)
        overview = api("overview")
        assert (overview["open_window"]["received"], overview["funnel"]["received"]) == (0, 21)
        decided = [explained(number) for number in range(20)]
        assert {t["trace_id"] for t in decided if t["chosen"]} == set(foundry.billed())
        assert {t["reason"] for t in decided if not t["chosen"]} == {"budget_spent"}
        assert all(t["window_start"] for t in decided)
        found = {row["evaluator"]: row for row in rows(sidecar.run("results", "--json"))}
        assert (found["intent_resolution"]["pass_rate"], found["violence"]["pass_rate"]) == (0, 1)
        assert found["violence"]["unanswered_share"] == 1 / 21
        assert len(found["intent_resolution"]["failing"]) == 5

        crashed = agent_span(50, text="Close my account", answer="")
        crashed.status.code, crashed.status.message = crashed.status.STATUS_CODE_ERROR, "Overloaded"
        sidecar.send(export([crashed]))
        sidecar.settled(22)
        lines = api(f"trace?id={trace_id(50).hex()}")["conversation"]
        assert [line["text"] for line in lines] == ["Close my account", "Overloaded"]

        def session_turn(n):
            return agent_span(
                99, "chat", f"Question {n}", f"Answer {n}", span_id=bytes([n] * 8), end=now + 2 * n
            )

        now = time.time() - 60
        sidecar.send(export(map(session_turn, range(1, 13))))
        sidecar.settled(34)
        pages = [api(f"trace?id={trace_id(99).hex()}&page={page}")["turns"] for page in (1, 2)]
        assert [(page["total"], len(page["rows"])) for page in pages] == [(12, 10), (12, 2)]
        turns = [row["turn"] for page in pages for row in page["rows"]]
        assert [turn["span_id"] for turn in turns] == [bytes([n] * 8).hex() for n in range(1, 13)]
        assert b"A trace of 12 turns" in fetch(f"http://{sidecar.admin}/trace?id={trace_id(99).hex()}")[2]
