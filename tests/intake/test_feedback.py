"""Users' feedback, from its spans to the figures."""

import pytest

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.results.feedback import feedback_by_agent, unmet
from otel_eval_forwarder.results.scope import EVERYTHING
from otel_eval_forwarder.settings import Settings, load_settings
from tests.admin.server import serving
from tests.intake.test_requests import feedback, hexes, requested
from tests.results.history import add_score
from tests.support.commands import invoke
from tests.support.traffic import ROOT, export, trace_id, traces, web_span

RULE = {"always_judge": "user.feedback=thumbs_down", "budget": 0}


def figures(sidecar):
    with sidecar.ledger.read() as db:
        return feedback_by_agent(db, EVERYTHING)


def unmet_by_cause(sidecar):
    with sidecar.ledger.read() as db:
        return {one.cause: one.turns for one in unmet(db, EVERYTHING)}


def linked(number, value="thumbs_down", name="user.feedback", **more):
    """A trace of its own, as a feedback route makes it."""
    span = web_span(-number, span_id=b"f" * 8, parent=b"r" * 8)
    for key, text in {name: value, **more}.items():
        span.attributes.add(key=key).value.string_value = text
    span.links.add(trace_id=trace_id(number), span_id=ROOT)
    return span


def test_turns_are_held_by_default_only_where_a_request_can_follow():
    assert [Settings(**given).hold_seconds for given in ({}, RULE, RULE | {"hold_seconds": 0})] == [0, 900, 0]
    assert load_settings({"EVAL_FORWARDER_ALWAYS_JUDGE": "a=b"}).hold_seconds == 900


def test_late_feedback_is_judged_counted_once_by_label_and_no_service_of_its_own(replica):
    sidecar = replica(**RULE)
    for model, numbers in (("small", range(1, 5)), ("large", range(5, 21))):
        sidecar.take(traces(numbers, attributes={"gen_ai.request.model": model}))
    sidecar.wait(600)
    sidecar.take(export([linked(1), linked(5, "thumbs_up"), linked(6)]))
    sidecar.take(export([web_span(-1, span_id=b"r" * 8)]))
    sidecar.restart()
    sidecar.take(export([linked(2, **{"gen_ai.response.id": "r2"})]))
    sidecar.close_window()
    sidecar.take(export([linked(1), linked(6, "Thumbs Up"), linked(7, "thumbs_up")]))
    sidecar.close_window()
    sidecar.intake.tidy(sidecar.time.now)
    sidecar.wait(1)
    assert requested(sidecar) == hexes(1, 2, 6)
    counts = {row.value: (row.rated, row.thumbs_down) for row in sidecar.rows(tables.label_counts)}
    assert (counts[""], counts["small"], counts["large"]) == ((5, 2), (2, 2), (3, 0))
    assert {selection.agent for selection in sidecar.selections} == {"support"}
    ((agent, found),) = figures(sidecar).items()
    assert (agent, found.thumbs_down_share, unmet_by_cause(sidecar)) == ("support", 0.1, {})


@pytest.mark.parametrize(
    ("rule", "name", "values", "expected"),
    [
        ("", "user.feedback", ["down", "👍", "hello"], (2, 1)),
        ("app.rating=1,app.rating=2", "app.rating", ["1", "2", "5"], (3, 2)),
        ("verdict=negative", "verdict", ["negative", "positive", "negative"], (3, 2)),
        ("user.feedback=*", "user.feedback", ["thumbs_up", "thumbs_down", "hello"], (2, 1)),
        ("customer.tier=gold", "customer.tier", ["gold", "gold", "basic"], None),
    ],
)
def test_only_feedback_counts_as_feedback(replica, rule, name, values, expected):
    sidecar = replica(always_judge=rule, budget=0)
    sidecar.take(traces([1, 2, 3]))
    sidecar.take(export([linked(number, value, name) for number, value in enumerate(values, 1)]))
    sidecar.close_window()
    found = figures(sidecar).get("support")
    assert (found and (found.rated, found.thumbs_down)) == expected


def test_each_unmet_request_is_shown_with_its_cause_until_it_is_met(replica):
    sidecar = replica(**RULE, request_budget=1)
    sidecar.take(traces([1]))
    sidecar.wait(1000)
    sidecar.take(traces([2, 3, 4]) + traces([5], answer=""))
    for number in (1, 2, 3, 4, 5, 6):
        sidecar.send(*feedback(number, "log" if number % 2 else "span"))
        sidecar.wait(10)
    sidecar.wait(400)
    sidecar.intake.tidy(sidecar.time.now)
    sidecar.wait(1)
    assert unmet_by_cause(sidecar) == {"content_gone": 1, "over_budget": 2, "refused": 1, "not_seen": 1}
    sidecar.settings = sidecar.settings.model_copy(update={"request_budget": 2})
    sidecar.restart()
    sidecar.take(export([linked(3)]))
    assert unmet_by_cause(sidecar)["over_budget"] == 1


def test_the_judge_s_agreement_counts_only_turns_with_a_clear_verdict(replica):
    sidecar = replica(always_judge="user.feedback=*", budget=0)
    given = {
        1: ("thumbs_down", "fail", "pass"),
        2: ("thumbs_down", "pass", "skipped"),
        3: ("thumbs_down", "pass", "errored"),
        4: ("thumbs_down", "errored", "fail"),
        5: ("thumbs_up", "pass", "pass"),
    }
    sidecar.take(traces(given))
    sidecar.take(export([linked(number, rating) for number, (rating, *_) in given.items()]))
    with sidecar.ledger.write() as db:
        for number, (_, *verdicts) in given.items():
            for evaluator, verdict in zip(("coherence", "tone"), verdicts, strict=True):
                add_score(db, trace_id(number).hex(), evaluator, verdict)
    found = figures(sidecar)["support"]
    assert (found.down_failed, found.down_judged, found.up_passed, found.agreement) == (2, 3, 1, 0.75)
    assert "failed 2 of 3 with a thumbs-down, and passed 1 of 1" in found.sentences[-1]


def test_feedback_and_unmet_requests_show_on_the_pages_and_in_results(replica, time, capfd, monkeypatch):
    sidecar = replica(**RULE, request_budget=1)
    sidecar.take(traces(range(1, 11)))
    sidecar.take(export([linked(1), linked(2), linked(3, "thumbs_up")]))
    sidecar.close_window()
    with sidecar.ledger.write() as db:
        add_score(db, *requested(sidecar), "coherence", "fail")
    with serving(sidecar.settings, sidecar.ledger, lambda: time.now) as admin:
        overview, page = admin.get("/").text, admin.get("/agent", agent="support").text
    monkeypatch.setenv("EVAL_FORWARDER_STATE_DIR", str(sidecar.settings.state_dir))
    printed = invoke(capfd, "results")
    for shown in (overview, page, printed.err):
        assert "1 requested turn not judged" in shown
        assert "REQUEST_BUDGET" in shown
    for shown in (page, printed.out):
        assert "thumbs-down to 2 of 10 turns (20.0%), and a thumbs-up to 1." in shown
        assert "failed 1 of 1 with a thumbs-down" in shown
    (row,) = invoke(capfd, "results", "--json").rows
    assert (row["feedback"]["thumbs_down_share"], row["feedback"]["agreement"]) == (0.2, 1)
