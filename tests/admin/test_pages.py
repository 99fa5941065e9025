import pytest

from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.ledger.tables import batches, refusals
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.results.reviews import review
from tests.admin.story import add_finding
from tests.results.history import HOUR, NOON, NOW, Chosen, add_round, many, new_id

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
        {"day": "2026-02-28", "traces": 2, "tokens": 2000, "cached_tokens": 0, "cost": None, "dry_run": 0},
        {"day": "2026-03-01", "traces": 3, "tokens": 3000, "cached_tokens": 0, "cost": None, "dry_run": 0},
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
        ("finding?id=%00", 404, "No finding"),
        ("compare?agent=shop", 404, "no two versions"),
        ("compare?agent=nobody", 404, "No trace of that agent"),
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


@sqlite_only
def test_a_trace_that_fails_twice_is_listed_once_with_both_reasons(ledger, serve):
    add_round(ledger, [Chosen({"coherence": "fail", "fluency": "fail"}, text="Refund me", reason="Poor.")])
    page = serve().get("/agent", agent="shop").text
    assert (page.count("Refund me"), page.count("Poor.")) == (1, 2)


def test_a_page_of_failures_holds_whole_turns_and_can_be_narrowed(ledger, serve):
    twice = many(11, {"coherence": "fail", "fluency": "fail"})
    rare = Chosen({"tool_call_accuracy": "fail"}, text="Straße 5", answer="No such address.")
    add_round(ledger, [*twice, rare, passed := Chosen("pass", text="Deliver to STRASSE 7")])
    admin = serve()

    def view(**parameters):
        return admin.get("/api/agent", agent="shop", **parameters).json

    first, second = ({row["turn_id"] for row in view(page=page)["failing"]["rows"]} for page in (1, 2))
    assert (len(first), len(second), first & second, view()["failing"]["total"]) == (10, 2, set(), 12)
    for narrowed in ({"evaluator": "tool_call_accuracy"}, {"search": "strasse ADDRESS"}):
        assert [row["turn_id"] for row in view(**narrowed)["failing"]["rows"]] == [rare.trace_id]
    assert {row["turn_id"] for row in view(search="strasse")["matches"]["rows"]} == {
        passed.trace_id,
        rare.trace_id,
    }


def test_a_search_treats_all_picks_alike_and_pages_them(ledger, serve):
    template = "You are answering for the shop, and these are its rules. " * 12
    chosen = [
        Chosen("fail" if n < 2 else "pass", text=f"{template}Where is “ｃａｆé” parcel {n}?")
        for n in range(23)
    ]
    add_round(ledger, [*chosen, Chosen(answer="The CAFE has the parcel."), Chosen("fail", text="Hello")])
    admin = serve()
    first, second = (
        admin.get("/api/agent", agent="shop", search='"cafe" parcel', page=n).json for n in (1, 2)
    )
    assert (first["matches"]["total"], first["search"]["failed"], first["search"]["passed"]) == (24, 2, 21)
    assert len({row["turn_id"] for view in (first, second) for row in view["matches"]["rows"]}) == 24
    titles = first["titles"] | second["titles"]
    assert all(titles[pick.trace_id].endswith(f"parcel {n}?") for n, pick in enumerate(chosen))


@sqlite_only
def test_titles_lose_the_template_and_keep_the_topic_that_failures_share(ledger, serve):
    template, asked = "These are the shop's rules, to be kept. " * 9, "What customs duty applies to shipment"
    failed = [Chosen("fail", text=f"{template}{asked} {n}?") for n in range(10)]
    add_round(ledger, [*failed, *(Chosen("pass", text=f"{template}Hello {n}") for n in range(3))])
    titles = serve().get("/api/agent", agent="shop").json["titles"].values()
    assert len(set(titles)) == 10
    assert all(asked in title and len(title) < 100 for title in titles)


def test_rare_refusals_and_setbacks_are_added_up_and_never_left_out(ledger, serve):
    for number in range(53):
        add_round(ledger, agent=f"Agent {number}", refused={"no_content": 3})
    add_round(ledger, [Chosen(state="failed", note=f"Run {n}.") for n in range(13)], refused={"truncated": 1})
    view = serve().get("/api/overview").json
    assert [sum(row["traces"] for row in view["refusals"]), len(view["refusals"])] == [160, 52]
    assert (view["refusals"][0]["other_agents"], view["refusals"][-1]["outcome"]) == (2, "truncated")
    assert sum(row["picks"] for row in view["setbacks"]) == 13


def test_a_name_covers_its_versions(ledger, serve):
    add_round(ledger, many(3, "pass"), agent="support:1", start=NOON - 2 * HOUR)
    add_round(ledger, [Chosen("fail")], agent="support:2")
    add_round(ledger, [Chosen("fail")], agent="support-desk")
    admin = serve()
    view = admin.get("/api/agent", agent="support").json
    assert (view["keys"], view["funnel"]["scored"]) == (["support:1", "support:2"], 4)
    assert [rate["pass_rate"] for rate in view["rates"]] == [0.5]
    assert (view["comparison"]["old_version"], view["comparison"]["new_version"]) == ("1", "2")
    assert admin.get("/api/agent", agent="support:2").json["funnel"]["scored"] == 1
    assert "too early to tell" in admin.get("/compare", agent="support").text


def test_each_fix_has_its_own_count_and_agent_and_obeys_the_filter(ledger, serve):
    add_round(ledger, agent="planner", valid=0, refused={"no_content": 30})
    with ledger.write() as db:
        db.execute(refusals.update().values(hint_code="text", hint_detail="Turn on the planner's content."))
    add_round(ledger, [Chosen(state="expired", note="Too old.")], refused={"no_content": 1})
    admin = serve()
    assert [(r["agent"], r["traces"], r["hint"]) for r in admin.get("/api/overview").json["refusals"]] == [
        ("planner", 30, "Turn on the planner's content."),
        ("shop", 1, "The fix for no_content."),
    ]
    filtered = admin.get("/api/overview", find="plan").json
    assert ([r["agent"] for r in filtered["refusals"]], filtered["setbacks"]) == (["planner"], [])


def test_the_overview_s_findings_obey_the_filter(ledger, serve):
    add_round(ledger, failed := many(3, "fail"))
    add_round(ledger, agent="bank")
    add_finding(ledger, "shop", failed)
    admin = serve()
    totals = [admin.get("/api/overview", find=find).json["findings"]["total"] for find in ("", "sho", "bank")]
    assert totals == [1, 1, 0]


@sqlite_only
def test_a_judge_that_only_errored_is_not_shown_as_a_clean_result(ledger, serve):
    add_round(ledger, [*many(2, "errored"), *many(2, {"coherence": "errored", "tools": "skipped"})])
    add_round(ledger, many(2, {"coherence": "errored", "violence": "pass"}), agent="bank")
    admin = serve()
    assert "some lack a score" in admin.get("/agent", agent="bank").text
    assert "this range has none" in admin.get("/", find="shop").text
    page = admin.get("/agent", agent="shop").text
    assert "No pick has a verdict: the judge errored on 4 picks" in page
    assert "No pick failed" not in page
    assert "0% of submitted" in page
    assert "100% of submitted" not in page


@sqlite_only
def test_turns_that_are_like_no_pick_are_not_covered(ledger, serve):
    add_round(ledger, [Chosen(None, "diverse", decision={"stands_for": 1}) for _ in range(15)], valid=150)
    assert serve().get("/api/window", **LAST_WINDOW).json["not_covered"] == 135


@sqlite_only
def test_a_range_says_what_it_covers_and_a_page_past_the_end_says_so(ledger, serve):
    add_round(ledger, [Chosen("fail"), *many(101, None, "diverse")], valid=500)
    admin = serve()
    assert "Figures cover 2026-03-01 11:00 to 12:00" in admin.get("/", since="1h").text
    for path in ("/?page=2", "/agent?agent=shop&page=2", "/budget?page=2", "/budget?windows_page=2"):
        assert "Page 2 is past the end" in admin.get(path).text, path
    second = admin.get("/window", **LAST_WINDOW, page=2).text
    assert "They are on earlier pages" in second
    assert "has none" not in second


@sqlite_only
def test_a_trailing_slash_leads_to_the_page(serve):
    admin = serve()
    for path, target in (("/budget/?since=7d", "../budget?since=7d"), ("/api/overview/", "../overview")):
        reply = admin.get(path)
        assert (reply.status, reply.headers["Location"]) == (308, target)


@sqlite_only
def test_with_another_judge_no_page_speaks_of_foundry(ledger, serve):
    add_round(ledger, [pick := Chosen("fail", model="small-model", criteria={"judge": "local"})], report=None)
    with ledger.write() as db:
        db.execute(batches.update().values(judge="local", run_id=None))
    asked = ("/", "/budget", "/findings", "/agent?agent=shop", f"/trace?id={pick.trace_id}")
    for url in (None, "http://127.0.0.1:1/v1"):
        admin = serve(judge="local", judge_url=url, judge_model="small-model")
        pages = [admin.get(path).text for path in asked]
        assert not any("foundry" in page.lower() for page in pages)
        assert all("Judged by the local judge with <bdi>small-model" in page for page in pages[-2:])


def test_spending_shows_what_is_left_what_it_cost_and_why_it_stopped(ledger, serve):
    add_round(ledger, [*many(5, "pass"), Chosen("fail"), Chosen()])
    with ledger.write() as db:
        spend(db, NOW, manual=2)
    prices = {"input_price": 500, "output_price": 500, "currency": "EUR", "daily_limit": 10}
    page = serve(**prices).get("/budget").text
    for words in ("3 turns left", "the 1 waiting", "Half of the limit", "2 more turns judged", "3.00 EUR"):
        assert words in page
    assert "Sending has stopped" not in page
    admin = serve(**prices, daily_token_limit=6000)
    assert admin.get("/api/budget").json["agents"]["rows"][0]["cost_per_failure"] == 3
    for path in ("/", "/budget"):
        assert "EVAL_FORWARDER_DAILY_TOKEN_LIMIT is reached" in admin.get(path).text


@sqlite_only
def test_a_dry_run_hides_no_spending_and_buys_nothing(ledger, serve):
    add_round(ledger, many(3, "pass"), start=NOON - 2 * HOUR)
    add_round(ledger, many(2, None), dry_run=True)
    admin = serve(dry_run=True)
    view = admin.get("/api/budget").json
    assert [view["spending"][field] for field in ("sent", "tokens", "dry_run")] == [3, 3000, 2]
    assert [(row["picks"], row["dry_run"]) for row in view["agents"]["rows"]] == [(3, 2)]
    assert "What a dry run picked" in serve().get("/window", **LAST_WINDOW).text


def test_a_pause_is_on_every_page_until_it_is_resumed(ledger, serve):
    add_round(ledger, [pick := Chosen()])
    admin = serve()
    assert admin.send("POST", "/pause", body='{"reason": "Bill\\ntoo high"}').json["paused"]
    for path in ("/", "/budget", "/findings", "/agent?agent=shop", f"/trace?id={pick.trace_id}", "/agent"):
        assert "Bill too high" in admin.get(path).text, path
    assert admin.get("/api/budget").json["spending"]["stopped_by"] == "pause"
    for wrong in ('{"discard": "no"}', '{"discrad": true}'):
        assert admin.send("POST", "/resume", body=wrong).status == 400
    assert admin.send("POST", "/resume").json == {
        "paused": False,
        "was_paused": True,
        "waiting": 1,
        "discarded": 0,
    }
    assert admin.get("/api/budget").json["paused"] is None
    admin.send("POST", "/pause")
    assert admin.send("POST", "/resume", body='{"discard": true}').json["discarded"] == 1


def test_an_overturned_example_leaves_the_finding_s_data_set_at_once(ledger, serve):
    add_round(ledger, failed := many(3, "fail"))
    add_finding(ledger, "shop", failed)
    with ledger.write() as db:
        review(db, failed[0].trace_id, "pass", now=NOW)
    rows = serve().get("/dataset", id="f1").text
    assert [pick.trace_id in rows for pick in failed] == [False, True, True]


def test_a_finding_of_unanswered_turns_has_a_course_and_examples(ledger, serve):
    lost = [Chosen(), Chosen()]
    for hour, (turns, example) in enumerate(zip((3, 8), lost, strict=True)):
        hints = {"TimeoutError": (turns, example.trace_id), "KeyError": (1, new_id())}
        tallies = [
            Tally(
                outcome="no_response",
                hint_code="crashed",
                hint_detail=hint,
                traces=n,
                example=bytes.fromhex(trace_id),
            )
            for hint, (n, trace_id) in hints.items()
        ]
        add_round(ledger, agent=f"shop:{hour}", start=NOON - (3 - 2 * hour) * HOUR, tallies=tallies)
    add_finding(ledger, "shop", [*lost, Chosen()], evaluator=None, label="TimeoutError")
    admin = serve()
    view = admin.get("/api/finding", id="f1").json
    assert ([period["failed"] for period in view["course"]], view["unanswered"]["total"]) == ([3, 0, 8], 3)
    assert "11:00: 8 unanswered" in admin.get("/finding", id="f1").text
    assert "<h1>Unanswered</h1>" in admin.get("/trace", id=lost[0].trace_id).text


@sqlite_only
def test_a_long_trace_points_to_its_picks_and_the_id_box_takes_a_finding(ledger, serve):
    first = Chosen("pass")
    later = [Chosen("fail" if n == 10 else "pass", later_turn_of=first.trace_id) for n in range(11)]
    add_round(ledger, [first, *later])
    add_finding(ledger, "shop", later[-1:], id="3f9c2a71b0")
    admin = serve()
    link = f'page=2#turn-{later[-1].trace_id}">Turn 12 was picked, and failed'
    assert link in admin.get("/trace", id=first.trace_id).text
    assert f'id="turn-{later[-1].trace_id}"' in admin.get("/trace", id=first.trace_id, page=2).text
    assert admin.get("/trace", id=" 3f9c2a71b0").headers["Location"] == "./finding?id=3f9c2a71b0"
    assert ">3f9c2a71b0</a>" in admin.get("/findings").text


def test_a_broken_rubrics_file_is_shown_until_it_is_mended(serve, tmp_path):
    (rubrics := tmp_path / "rubrics.yaml").write_text("tone: It is <b>polite</b>: no insults.")
    admin = serve(rubrics_file=rubrics)
    assert "rubrics.yaml: line 1" in admin.get("/").text
    rubrics.write_text("tone: It is polite.")
    assert "rubrics.yaml" not in admin.get("/").text


@sqlite_only
def test_failures_can_be_narrowed_to_a_label_s_value(ledger, serve):
    add_round(ledger, [small := Chosen("fail", labels={"model": "small"}), Chosen("fail")])
    rows = serve().get("/api/agent", agent="shop", label="model", value="small").json["failing"]["rows"]
    assert [row["turn_id"] for row in rows] == [small.trace_id]
