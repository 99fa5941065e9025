"""The review queue and its forms, without a browser."""

import re
from urllib.parse import urlencode

from otel_eval_forwarder.judging.evaluators import BUILT_IN
from otel_eval_forwarder.results.review_queue import BUILT_IN_QUESTIONS
from otel_eval_forwarder.results.reviews import review, text_hash
from tests.admin.story import add_finding
from tests.results.history import HOUR, NOON, NOW, Chosen, add_round, many

BLANK = {"note": "", "answer": "", "note_shown": text_hash(""), "answer_shown": text_hash("")}


def submit(admin, path, **fields):
    token = re.search(r'name="token" value="(\w+)"', admin.get("/budget").text)[1]
    body = urlencode(BLANK | fields | {"token": token}, doseq=True)
    return admin.send("POST", path, {"Content-Type": "application/x-www-form-urlencoded"}, body).status


def test_each_built_in_evaluator_has_a_question():
    assert BUILT_IN.keys() <= BUILT_IN_QUESTIONS.keys()


def test_only_random_reviews_give_the_rate_that_people_would_give(ledger, serve):
    wrong, right, suspects = many(10, "pass"), many(10, "pass"), many(3, "fail", "diverse")
    add_round(ledger, [*wrong, *suspects], valid=300, start=NOON - 5 * HOUR)
    add_round(ledger, right, valid=100)
    with ledger.write() as db:
        for pick in (*suspects, wrong[0]):
            review(db, pick.trace_id, "fail", now=NOW)
    admin, failing = serve(), {pick.trace_id for pick in wrong}
    assert admin.get("/api/agent", agent="shop").json["reviewed_rates"] == []
    for left in range(20, 0, -1):
        view = admin.get("/api/queue", agent="shop", since="1h").json  # The queue draws from whole days.
        assert view["waiting"] == left
        assert all(rate["pass_rate"] is None for rate in view["rates"])
        fails = ["coherence"] * ((turn_id := view["pick"]["turn_id"]) in failing)
        assert submit(admin, "/verdict", turn_id=turn_id, asked="coherence", fails=fails, at_random=1) == 303
    view = admin.get("/api/agent", agent="shop").json
    (rate,) = view["reviewed_rates"]
    assert (rate["n"], rate["pass_rate"], rate["judge_pass_rate"]) == (20, 0.25, 1)
    assert rate["low"] < 0.25 < rate["high"]
    assert admin.get("/api/queue").json["reviews"]["total"] == 23


def test_a_finding_s_examples_are_no_random_sample(ledger, serve):
    add_round(ledger, failed := many(2, "fail"))
    add_finding(ledger, "shop", failed)
    admin = serve()
    assert "at_random" not in admin.get("/queue", id="f1").text
    turn_id = admin.get("/api/queue", id="f1").json["pick"]["turn_id"]
    assert submit(admin, "/verdict", turn_id=turn_id, asked="fluency") == 400
    assert submit(admin, "/verdict", turn_id=turn_id, asked="coherence") == 303
    assert admin.get("/api/queue", id="f1").json["waiting"] == 1
    assert [row["random"] for row in admin.get("/api/queue").json["reviews"]["rows"]] == [False]


def test_a_second_reviewer_s_open_page_erases_nothing(ledger, serve):
    add_round(ledger, [pick := Chosen("pass")])
    admin, same = serve(), {"turn_id": pick.trace_id, "evaluator": "coherence", "verdict": "fail"}

    def stored():
        (row,) = admin.get("/api/queue").json["reviews"]["rows"]
        return row["note"], row["answer"]

    submit(admin, "/review", **same, note="Wrong day.", answer="Monday")
    submit(admin, "/review", **same)
    submit(admin, "/verdict", turn_id=pick.trace_id, asked="coherence")
    assert stored() == ("Wrong day.", "Monday")
    submit(admin, "/review", **same, note="Rude.", answer="Tuesday")
    assert stored() == ("Wrong day.\n\nRude.\n\nAnother right answer: Tuesday", "Monday")
    submit(admin, "/review", **same, note="", note_shown=text_hash(stored()[0]))
    assert stored() == ("", "Monday")
