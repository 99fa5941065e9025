"""The pages in real headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.settings import Settings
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
    settings = Settings(state_dir=tmp_path_factory.mktemp("state"), page_banner=MARKUP)
    ledger = Ledger(settings)
    for hour in (2, 3, 5):
        add_round(ledger, [*many(4, "pass"), Chosen("fail")], valid=12_345_678, start=NOON - hour * HOUR)
    add_round(ledger, [FAILED, Chosen("pass")], refused={"no_response": 7})
    lost = Chosen(state="failed", note=MARKUP)
    add_round(ledger, [ODD, lost], agent=ODD_AGENT, report=f"javascript:alert(1)//{MARKUP}")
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
    for name in ("Overview", agent, "See the latest window's picks", text):
        page.get_by_role("link", name=name).first.click()
        page.wait_for_load_state()
        yield


def test_users_text_stays_text_and_fits_a_phone(page, admin):
    page.set_viewport_size({"width": 320, "height": 640})
    for _ in tour(page, admin, ODD_AGENT, ODD.text[:100]):
        assert page.locator("#planted, script, a[href^=javascript i]").count() == 0
        assert ODD_AGENT in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator(".message p").all_inner_texts() == [ODD.text, ODD.answer]
    assert page.inner_text("blockquote") == ODD.reason
    page.goto(admin.url("/", find=MARKUP))
    assert page.get_by_label("Part of an agent's name").input_value() == MARKUP


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_in_light_and_dark(page, admin, scheme):
    page.emulate_media(color_scheme=scheme)
    for _ in tour(page, admin, "shop", FAILED.text):
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")


def test_the_keyboard_alone_reaches_an_agent_and_looks_up_a_trace(page, admin):
    def tab_to(name):
        for _ in range(40):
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
    tab_to("Trace ID")
    page.keyboard.insert_text(f" {FAILED.trace_id.upper()} ")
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
    page.get_by_text("Figures").click()
    assert "28.4% to 99.5%" in page.inner_text("details tbody tr")
