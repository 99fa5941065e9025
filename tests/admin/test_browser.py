"""The pages in real headless Chromium."""

import json
import os
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import sync_playwright

from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.settings import Settings
from tests.admin import story
from tests.admin.server import serving
from tests.results.history import HOUR, NOON, REPORT, Chosen, add_round, many

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = """"'></title></a><img id=planted src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"""
ODD_AGENT = f"../a&page=2#?% {MARKUP}"
ODD = Chosen({MARKUP: "fail"}, "diverse", text=MARKUP + "W" * 300, answer=MARKUP, reason=MARKUP + "W" * 300)
FAILED = Chosen("fail", "diverse", text="Refund my order", reason="It never refunds.")
QUEUED = many(3, {"coherence": "fail", "fluency": "pass"})

# The lowest contrast between any text and the nearest background behind it, by WCAG's formula.
LEAST_CONTRAST = """() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(c => c / 255)
    .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const fill = e => getComputedStyle(e).backgroundColor;
  const behind = e => fill(e) == "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : fill(e);
  return Math.min(...[...document.body.querySelectorAll("*")]
    .filter(e => [...e.childNodes].some(n => n.nodeType == Node.TEXT_NODE && n.data.trim()))
    .map(e => light(getComputedStyle(e).color) / light(behind(e))).map(r => Math.max(r, 1 / r)));
}"""
# Where some words are drawn within an element.
BOX_OF = """(element, words) => {
  const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
  while (nodes.nextNode() && !nodes.currentNode.data.includes(words));
  const start = nodes.currentNode.data.indexOf(words);
  range.setStart(nodes.currentNode, start);
  range.setEnd(nodes.currentNode, start + words.length);
  return range.getBoundingClientRect();
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        if os.environ.get("CI"):
            pytest.fail("CI never skips the browser tests, and `chromium` is missing")
        pytest.skip("Chromium is not installed, so the pages are not tested in a browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    settings = Settings(state_dir=tmp_path_factory.mktemp("state"), page_banner=MARKUP, **story.PRICES)
    ledger = Ledger(settings)
    for hour in (2, 3, 5):
        add_round(ledger, [*many(4, "pass"), Chosen("fail")], valid=12_345_678, start=NOON - hour * HOUR)
    add_round(ledger, [FAILED, Chosen("pass")], refused={"no_response": 7})
    lost = Chosen(state="failed", note=MARKUP)
    add_round(ledger, [ODD, lost], agent=ODD_AGENT, report=f"javascript:alert(1)//{MARKUP}")
    story.add_finding(ledger, ODD_AGENT, [ODD], id="odd", label=MARKUP, evaluator=MARKUP, tools=[MARKUP])
    add_round(ledger, QUEUED, agent="mail")
    story.tell(ledger)
    with serving(settings, ledger) as running:
        yield running
    ledger.close()


@pytest.fixture
def page(browser, admin):
    """Fails the test if anything was blocked, failed to load or came from elsewhere."""
    trouble = []
    with browser.new_page() as opened:
        opened.on("console", lambda message: trouble.append(message.text))
        opened.on("request", lambda r: r.url.startswith(admin.url("/")[:-1]) or trouble.append(r.url))
        yield opened
    assert trouble == []


def tour(page, admin, agent, text):
    """Follows links through every page."""
    page.goto(admin.url("/budget"))
    yield
    for name in ("Findings", "Overview", agent, "See the latest window's picks", text):
        page.get_by_role("link", name=name).first.click()
        page.wait_for_load_state()
        yield


def test_users_text_stays_text_and_fits_a_phone(page, admin):
    page.set_viewport_size({"width": 320, "height": 640})
    for _ in tour(page, admin, ODD_AGENT, ODD.text[-30:]):
        assert page.locator("#planted, script, a[href^=javascript i]").count() == 0
        assert ODD_AGENT in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator(".message p").all_inner_texts() == [ODD.text, ODD.answer]
    assert page.inner_text("blockquote") == ODD.reason
    page.goto(admin.url("/finding", id="odd"))
    assert (page.locator("#planted, script").count(), page.inner_text("h1 bdi")) == (0, MARKUP)
    page.goto(admin.url("/agent", agent="shop", search=MARKUP, evaluator=MARKUP))
    assert (page.locator("#planted, script").count(), page.input_value("select")) == (0, MARKUP)
    page.goto(admin.url("/", find=MARKUP))
    assert page.get_by_label("Part of an agent's name").input_value() == MARKUP


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_in_light_and_dark(page, admin, scheme):
    page.emulate_media(color_scheme=scheme)
    for _ in tour(page, admin, "shop", FAILED.text):
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
    for path in story.PAGES:
        page.goto(f"http://127.0.0.1:{admin.port}{path}")
        assert page.evaluate(LEAST_CONTRAST) >= 4.5, path
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")


def test_the_keyboard_alone_reaches_an_agent_and_looks_up_a_trace(page, admin):
    def tab_to(name):
        for _ in range(60):
            page.keyboard.press("Tab")
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
            if page.evaluate("document.activeElement.ariaLabel || document.activeElement.innerText") == name:
                return
        pytest.fail(f"Tab never reaches {name}")

    page.goto(admin.url("/"))
    tab_to("shop")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.inner_text("h1") == "shop"
    tab_to("Trace or finding ID")
    page.keyboard.insert_text(f" {FAILED.trace_id[:16].upper()} {FAILED.trace_id[16:]} ")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.inner_text("h1") == "Chosen as a diverse pick"
    assert page.get_by_role("link", name="Foundry report").get_attribute("href") == REPORT


def test_the_chart_draws_each_rate_at_its_height(page, admin):
    page.goto(admin.url("/agent", agent="shop"))
    chart = page.get_by_role("img", name="Pass rate over time")
    heights = chart.evaluate(
        "svg => [...svg.querySelectorAll('.point')].map(p => 1 - p.cy.baseVal.value / svg.clientHeight)"
    )
    assert heights == pytest.approx([0.8, 0.8, 0.8, 1], abs=0.01)
    page.get_by_text("Figures", exact=True).click()
    assert "28.4% to 99.5%" in page.inner_text("details tbody tr")


def test_nothing_is_clipped_or_scrolls_sideways_on_a_phone(page, admin):
    page.set_viewport_size({"width": 390, "height": 800})
    for path in story.PAGES:
        page.goto(f"http://127.0.0.1:{admin.port}{path}")
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        beyond = "all => all.filter(e => e.getBoundingClientRect().right > 390).map(e => e.outerHTML)"
        assert page.locator("main *").evaluate_all(beyond) == [], path


def test_a_long_conversation_is_all_there_and_folded(page, admin):
    page.goto(admin.url("/trace", id=story.LONG.trace_id))
    assert not page.get_by_text("Question 0.", exact=True).is_visible()
    page.get_by_text("Before this turn: 58 messages").click()
    assert page.get_by_text("Question 0.", exact=True).is_visible()
    request = page.locator(".message.user").last
    folded = request.bounding_box()["height"]
    request.get_by_text("Show all of it").click()
    assert request.bounding_box()["height"] > 2 * folded
    assert request.locator("p").text_content() == story.LONG.text
    lines = admin.get("/api/trace", id=story.LONG.trace_id).json["conversation"]
    assert (len(lines), lines[-2]["text"]) == (60, story.LONG.text)


def test_each_result_stands_with_its_call_and_a_failed_call_is_marked(page, admin):
    page.goto(admin.url("/trace", id=story.TOOLS.trace_id))
    tokyo, cairo, booking = page.locator(".call").all_inner_texts()
    assert all(words in tokyo for words in ("Tokyo", "吾輩は猫である"))
    assert all(words in cairo for words in ("Cairo", story.ARABIC))
    assert all(words in booking for words in ("book_flight", "failed", "No seats are left"))
    assert page.locator(".call.failed").count() == 1


def test_a_path_an_error_a_picture_and_a_huge_line_are_shown_as_they_are(page, admin):
    page.goto(admin.url("/trace", id=story.AWKWARD.trace_id))
    assert story.PATH in page.inner_text(".call.failed")
    assert page.get_by_text("[A picture, image/png: not shown]").is_visible()
    assert len(page.inner_text("main")) < 5000  # Nothing more is laid out while it is folded.
    page.get_by_text("Show all of it").click()
    assert page.locator(".unfolded").text_content().strip() == story.JAPANESE
    assert len(page.inner_text(".unfolded")) < len(story.JAPANESE) / 4
    assert page.locator(".unfolded").bounding_box()["height"] < page.viewport_size["height"]


def test_arabic_reads_from_the_right_and_a_reason_keeps_its_lines(page, admin):
    page.goto(admin.url("/trace", id=story.TOOLS.trace_id))
    for element in (page.locator(".call .result").nth(1), page.locator(".message").last):
        assert element.evaluate(BOX_OF, "!")["x"] < element.evaluate(BOX_OF, story.ARABIC[:5])["x"]
    reason = page.locator("blockquote").first
    assert reason.evaluate(BOX_OF, "2.")["y"] > reason.evaluate(BOX_OF, "1.")["y"]


def test_a_crashed_turn_shows_its_request_and_error(page, admin):
    page.goto(admin.url("/trace", id=story.CRASHED.trace_id))
    request, error = page.locator(".message p").all_inner_texts()
    assert (request, "The model is overloaded" in error) == (story.CRASHED.text, True)


def test_an_evaluator_s_card_leads_to_its_failures_which_can_be_searched(page, admin):
    page.goto(admin.url("/agent", agent="bank"))
    card = page.locator("section", has=page.get_by_role("heading", name="tool_call_accuracy"))
    assert "Leaves out" in card.inner_text()
    with page.expect_navigation():
        card.get_by_role("link", name="See its failures").click()
    assert page.locator("#failing .request").all_inner_texts() == [story.TOOLS.text]
    page.get_by_label("Evaluator", exact=True).select_option("")
    page.get_by_label("Words in the request").fill("YEN rate")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.inner_text("#failing h2 .tag") == "6"
    assert "3 failed, 3 passed" in page.inner_text("#failing")
    assert page.locator("#failing mark").all_inner_texts()[:2] == ["rate", "yen"]


def test_links_keep_the_range_and_the_filter(page, admin):
    page.goto(admin.url("/", since="7d", find="ban"))
    names = ("bank:2", "See the latest window's picks", "exchange rate", "bank:2", "Budget", "Overview")
    for name in names:
        page.get_by_role("link", name=name).first.click()
        page.wait_for_load_state()
        assert "since=7d&find=ban" in page.url, name


def test_the_overview_leads_to_a_finding_which_can_be_exported_and_dismissed(page, admin):
    page.goto(admin.url("/"))
    assert page.locator("main h2").first.inner_text().startswith("Open findings")
    assert page.get_by_role("heading", name="Version 2 of bank is worse").is_visible()
    page.get_by_role("link", name=story.LABEL).click()
    assert page.get_by_role("img", name="Verdicts over time").locator(".failed").count() == 3
    assert story.BROKEN[0].reason in page.inner_text("#failing")
    with page.expect_download() as started:
        page.get_by_role("link", name="Agent rows").click()
    assert started.value.suggested_filename == "finding-f1-agent.jsonl"
    rows = [json.loads(line) for line in started.value.path().read_text().splitlines()]
    assert {row["trace_id"] for row in rows} == {pick.trace_id for pick in story.BROKEN}
    for button, state in (("Dismiss", "dismissed"), ("Restore", "open")):
        with page.expect_navigation():
            page.get_by_role("button", name=button).click()
        assert page.inner_text("h1 .tag") == state
        assert (story.LABEL in admin.get("/").text) == (state == "open")


def test_a_person_overturns_a_verdict_and_the_pass_rate_stays_the_judge_s(page, admin):
    before = admin.get("/api/agent", agent="bank").json["rates"]
    page.goto(admin.url("/trace", id=story.LONG.trace_id, since="7d"))
    page.get_by_text("Review this verdict").click()
    page.get_by_label("Note").fill(f"Two\nlines {MARKUP}")
    page.get_by_label("The right answer").fill("はい")
    with page.expect_navigation():
        page.get_by_role("button", name="Overturn: it passes").click()
    assert "since=7d" in page.url
    assert "Overturned: passed" in page.inner_text(".reviewed")
    assert page.locator(".reviewed .text").all_inner_texts() == [f"Two\nlines {MARKUP}", "はい"]
    assert page.get_by_label("Note").input_value() == f"Two\nlines {MARKUP}"
    assert admin.get("/api/agent", agent="bank").json["rates"] == before
    page.goto(admin.url("/agent", agent="bank"))
    assert page.get_by_text("People agreed with 0 of 1").is_visible()
    page.get_by_role("link", name="See the latest window's picks").click()
    listed = page.locator("li.pick", has_text="Why was I charged twice?").inner_text()
    assert "intent_resolution passed by a person; the judge failed it" in listed
    assert "Stands for" not in page.inner_text("main")


def test_the_queue_hides_the_judge_s_verdict_and_takes_a_key_or_two_for_each_pick(page, admin):
    def press(*keys):
        with page.expect_navigation():
            for key in keys:
                page.keyboard.press(key)

    page.goto(admin.url("/queue"))
    page.get_by_role("link", name="Review mail").click()
    assert "3 picks left" in page.inner_text("main")
    assert not any(hint in page.content() for hint in ("passed", "failed", QUEUED[0].reason))
    press("s")
    press("p")
    assert "The judge failed it. " + QUEUED[0].reason in page.inner_text("#last")
    page.get_by_text("Add a note").click()
    page.get_by_label("Note").press_sequentially("p, f and s")
    page.get_by_label("Note").blur()
    press("2", "f")
    assert page.locator("#last .tag").all_inner_texts() == ["coherence passed", "fluency failed"]
    assert page.inner_text("#reviews blockquote") == "p, f and s"
    page.get_by_role("link", name="1 pick skipped").click()
    assert "2 of the 20 random reviews" in page.inner_text("#reviewed-rates")


def test_spending_is_paused_and_resumed_with_a_button(page, admin):
    page.goto(admin.url("/budget"))
    page.get_by_label("Reason for the pause").fill("Bill too high")
    page.get_by_role("button", name="Pause spending").click()
    page.get_by_role("link", name="Findings").click()
    assert "Bill too high" in admin.get("/api/budget").json["paused"]
    with page.expect_navigation():
        page.get_by_role("button", name="Resume").click()
    assert admin.get("/api/budget").json["paused"] is None


def test_the_start_page_keeps_its_steps_and_the_selection_until_an_agent_s_turn_comes(browser, tmp_path):
    settings = Settings(state_dir=tmp_path)
    with closing(Ledger(settings)) as ledger, serving(settings, ledger) as admin, browser.new_page() as page:
        admin.metrics.exports.labels("traces", "denied").inc(2)
        assert "refused 2 exports with 401" in admin.get("/").text
        page.goto(admin.url("/"))
        page.locator("pre").first.click()
        admin.metrics.exports.labels("traces", "accepted").inc()
        add_round(ledger, agent="web", valid=0, refused={"no_agent_span": 1})
        page.get_by_text("The exporter works").wait_for()
        assert "OTEL_EXPORTER_OTLP_ENDPOINT" in page.evaluate("getSelection().toString()")
        add_round(ledger)
        page.get_by_role("heading", name="Overview").wait_for()


def test_a_wrong_address_gets_a_styled_page_that_leads_back(browser, admin):
    with browser.new_page() as page:
        page.goto(admin.url("/no/such/page"))
        assert page.evaluate("getComputedStyle(document.body).maxWidth") != "none"
        page.get_by_role("link", name="Go to the overview").click()
        assert page.inner_text("h1") == "Overview"
