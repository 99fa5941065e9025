from pathlib import Path

import pytest

from otel_eval_forwarder.otlp.packing import pack
from otel_eval_forwarder.results.transcript import Line, transcript
from otel_eval_forwarder.traces.conversation import Message, Text, ToolCall, ToolResult, Turn
from otel_eval_forwarder.traces.stored import stored_turn
from tests.results.history import HOUR, NOON, Chosen, add_round, many, new_id

LAST_WINDOW = {"agent": "shop", "since": "2026-03-01T11:00:00Z", "until": "2026-03-01T12:00:00Z"}
sqlite_only = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


def test_with_no_traffic_it_shows_where_to_point_an_exporter(serve):
    admin = serve(http_address="0.0.0.0:14318", grpc_address="127.0.0.1:14317")
    page = admin.get("/").text
    assert "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:14318" in page
    assert "127.0.0.1:14317" in page
    assert admin.get("/budget").status == 200


def test_the_funnel_shows_how_far_traces_got_and_why_the_rest_stopped(ledger, serve):
    add_round(ledger, many(2, "pass"), start=NOON - 40 * HOUR, refused={"too_large": 1})
    chosen = [*many(3, "pass"), Chosen(state="submitted"), Chosen(), Chosen(state="expired", note="Too old.")]
    add_round(ledger, chosen, refused={"no_response": 25, "no_content": 40}, limited=4)
    add_round(ledger, agent="bank", valid=0, refused={"no_content": 2})
    admin = serve()
    overview, agent = admin.get("/api/overview").json, admin.get("/api/agent", agent="shop").json
    stages = {"received": 165, "valid": 100, "distinct": 50, "chosen": 6, "submitted": 4, "scored": 3}
    others = {"unanswered": 25, "unanswered_share": 0.2, "limited": 4, "under_way": 2, "dry_run": 0}
    others |= {"errored": 0, "refused": 40, "refused_share": 40 / 165}
    assert agent["funnel"] == overview["agents"]["rows"][0]["funnel"] == stages | others
    assert overview["funnel"]["received"] == 167
    assert [(r["outcome"], r["traces"], r["hint"]) for r in overview["refusals"]] == [
        ("no_content", 40, "The fix for no_content."),
        ("no_response", 25, "The fix for no_response."),
        ("no_content", 2, "The fix for no_content."),
    ]
    assert agent["setbacks"] == [
        {"state": "expired", "picks": 1, "example": chosen[-1].trace_id, "note": "Too old."}
    ]
    assert admin.get("/api/overview", since="7d").json["funnel"]["scored"] == 5
    for page in (admin.get("/").text, admin.get("/agent", agent="shop").text):
        assert "The fix for no_content." in page
        assert "Too old." in page


def test_a_window_sets_its_diverse_picks_beside_its_baseline(ledger, serve):
    rare, common = (Chosen("fail", "diverse", decision={"stands_for": traces}) for traces in (2, 60))
    add_round(ledger, [rare, common])
    add_round(ledger, [flushed := Chosen("pass")], valid=50)
    add_round(ledger, [Chosen("pass")], start=NOON - HOUR, seconds=2 * HOUR)
    view = serve().get("/api/window", **LAST_WINDOW).json
    assert (view["window"]["valid"], view["window"]["chosen"]) == (150, 3)
    assert [(p["trace_id"], p["stands_for"]) for p in view["diverse"]["rows"]] == [
        (common.trace_id, 60),
        (rare.trace_id, 2),
    ]
    assert [pick["trace_id"] for pick in view["baseline"]["rows"]] == [flushed.trace_id]
    assert view["scores"][rare.trace_id][0]["verdict"] == "fail"


def test_the_budget_sets_spending_against_the_limits(ledger, serve):
    add_round(ledger, many(2, "pass"), start=NOON - 20 * HOUR, agent="bank", limited=3)
    add_round(ledger, many(3, "pass"))
    admin = serve(daily_limit=0, daily_token_limit=9000)
    view = admin.get("/api/budget").json
    assert view["limits"] == {"traces": 0, "tokens": 9000}
    assert view["days"][-2:] == [
        {"day": "2026-02-28", "traces": 2, "tokens": 2000, "cost": None, "dry_run": 0},
        {"day": "2026-03-01", "traces": 3, "tokens": 3000, "cost": None, "dry_run": 0},
    ]
    assert [tuple(row.values())[:4] for row in view["agents"]["rows"]] == [
        ("shop", 3, 0, 3000),
        ("bank", 2, 3, 2000),
    ]
    assert "of 9,000" in admin.get("/budget").text


def test_long_lists_come_in_pages_that_leave_nothing_out(ledger, serve):
    for number in range(51):
        add_round(ledger, agent=f"Agent {number:02}", valid=99 - number)
    failed = many(13, "fail")
    for hour, pick in enumerate(failed):
        add_round(ledger, [pick], start=NOON - (hour + 1) * HOUR)
    admin = serve()

    def pages(path, listing, key="page", **parameters):
        first, second = (admin.get(path, **parameters, **{key: page}).json[listing] for page in (1, 2))
        assert (first["more"], second["more"]) == (True, False)
        return first["rows"] + second["rows"]

    assert len({row["agent"] for row in pages("/api/overview", "agents")}) == 52
    assert [row["trace_id"] for row in pages("/api/agent", "failing", agent="shop")] == [
        p.trace_id for p in failed
    ]
    assert len({row["start"] for row in pages("/api/agent", "windows", "windows_page", agent="shop")}) == 13
    assert [row["agent"] for row in admin.get("/api/overview", find="NT 50").json["agents"]["rows"]] == [
        "Agent 50"
    ]


@sqlite_only
def test_a_dry_run_and_a_banner_are_on_every_page(ledger, serve):
    add_round(ledger, [pick := Chosen()], dry_run=True)
    admin = serve(dry_run=True, page_banner="Stand-in scores")
    asked = {"agent": {"agent": "shop"}, "window": LAST_WINDOW, "budget": {}, "trace": {"id": pick.trace_id}}
    for name, parameters in (asked | {"overview": {}}).items():
        page = admin.get("/" + name.replace("overview", ""), **parameters).text
        assert "Stand-in scores" in page
        assert "Dry run." in page
        view = admin.get(f"/api/{name}", **parameters).json
        assert (view["dry_run"], view["banner"]) == (True, "Stand-in scores")
    assert (view["today"]["traces"], view["today"]["dry_run"]) == (0, 1)
    later = serve().get("/").text
    assert "Dry run." not in later
    assert "1 pick from a dry run" in later


def test_a_wrong_address_gets_a_message(ledger, serve):
    add_round(ledger, [Chosen("skipped"), Chosen("pass", "diverse")])
    admin = serve()
    for path, status, words in (
        ("agent", 400, "Name the agent"),
        ("agent?agent=nobody%00%FF%ED%A0%80", 404, "No trace of that agent"),
        ("window?agent=shop", 404, "No window"),
        ("trace", 400, "not a trace ID"),
        (f"trace?id={new_id()}", 404, "Nothing is stored"),
        ("budget?since=soon", 400, "not a time"),
        ("budget?page=0", 400, "page number"),
        (f"budget?windows_page={'9' * 30}", 400, "page number"),
        ("agent?agent=shop&since=0001-01-01&until=9999-12-31T23:59-23:00", 200, "coherence"),
        ("agent?agent=shop&since=9999-12-31&page=1000000", 200, "shop"),
    ):
        for reply in (admin.get(f"/{path}"), admin.get(f"/api/{path}")):
            assert (reply.status, words in reply.text) == (status, True), path


def test_a_transcript_shows_a_framework_s_tool_calls():
    export = (Path(__file__).parents[1] / "fixtures/captures/pydantic-ai/tool.traces.pb").read_bytes()
    roles = [line.role for line in transcript(stored_turn(b"1" * 16, pack(export)))]
    assert roles[-4:] == ["user", "tool call", "tool", "assistant"]


def test_a_huge_transcript_is_cut_and_says_so():
    loop = (
        Message.of("assistant", [ToolCall("1", "look", {"n": 1})]),
        Message.of("tool", [ToolResult("1", "ok")]),
    )
    request, answer = Message.of("user", [Text("x" * 4001)]), Message.of("assistant", [Text("Done.")])
    lines = transcript(Turn(history=(), request=request, response=(*loop * 500, answer)))
    assert lines[0].text.endswith("(1 more characters)")
    assert lines[1] == Line("omitted", "921 more are left out here.")
    assert lines[-3:] == [Line("tool call", 'look({"n":1})'), Line("tool", "ok"), Line("assistant", "Done.")]


@sqlite_only
def test_a_trace_that_fails_twice_is_listed_once_with_both_reasons(ledger, serve):
    add_round(ledger, [Chosen({"coherence": "fail", "fluency": "fail"}, text="Refund me", reason="Poor.")])
    page = serve().get("/agent", agent="shop").text
    assert (page.count("Refund me"), page.count("Poor.")) == (1, 2)
