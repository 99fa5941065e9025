import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.alerts import Alert, claim_alert
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.results.alerts import Watcher, Webhook, message
from otel_eval_forwarder.settings import Settings
from tests.results.history import HOUR, NOON, NOW, Chosen, add_round
from tests.support.replica import NEVER_CALLED
from tests.support.sidecar import Sidecar, rows, until
from tests.support.sidecar import run as run_command
from tests.support.traffic import traces

sqlite_only = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers, reply = self.server.replies.pop(0) if self.server.replies else (200, {}, b"ok")
        self.server.texts.append(body["text"])
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.replies, server.texts = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(ledger, hook):
    """A new process's pass at that time. Returns the messages that it posted."""

    def run(now=NOW, **given):
        url = f"http://127.0.0.1:{hook.server_port}/SECRET"
        settings = Settings(webhook_url=url, foundry_endpoint=NEVER_CALLED, foundry_model="judge", **given)
        hook.texts.clear()
        Watcher(settings, ledger, lambda: now, threading.Event()).look()
        sender = Webhook(settings, ledger, Metrics(), clock=lambda: now)
        for _ in range(5):
            sender.step()
        return list(hook.texts)

    return run


def test_a_finding_and_a_worse_version_are_each_told_once_without_users_words(shop, run):
    shop.windows(4, agent="shop:1")
    assert run() == []
    shop.windows(2, ["rates"], "shop:2")
    finding, worse = run(dashboard_url="https://evals.example/app/")
    assert "It began in version 2." in finding
    assert "<https://evals.example/app/finding?id=" in finding
    assert worse.startswith("*Version 2 of shop is worse*")
    assert "exchange" not in finding + worse
    shop.window(["rates"], "shop:2")
    assert run(NOW + 48 * HOUR) == []


@sqlite_only
def test_evaluators_that_fail_one_kind_make_one_message_with_the_label_if_asked(shop, run, command):
    both = {"coherence": "fail", "relevance": "fail"}
    for _ in range(2):
        others = [shop.turn(f"topic {n}", {"relevance": "pass"}) for n in range(17)]
        add = [*others, *(shop.turn("rates", both) for _ in range(6))]
        shop.window(["rates"], suspects=0, extra=add)
    (text,) = run(webhook_user_text=True)
    assert "exchange" in text
    assert run(NOW + 60) == []
    listed = command("findings").out
    assert (listed.count("like it failed"), listed.count("Also:")) == (1, 1)
    (first,) = command("findings", "--json").rows
    command("findings", "--dismiss", first["id"])
    assert (command("findings", "--json").rows, run(NOW + 120)) == ([], [])


def test_a_safety_failure_and_a_jump_are_told_and_a_steady_share_is_not(ledger, run):
    steady = {"no_response": 20, "truncated": 1}
    add_round(ledger, refused=steady, start=NOON - 3 * HOUR, valid=300)
    add_round(ledger, refused=steady, start=NOON - 2 * HOUR, valid=300)
    assert run(NOON - HOUR) == []
    unsafe = [Chosen({"violence": "fail"}, reason="QUOTE") for _ in range(2)]
    add_round(ledger, unsafe, refused={"no_response": 200, "truncated": 90}, valid=300)
    refused, unanswered, safety = run()
    assert "90 of the latest window's 590 turns were refused" in refused
    assert "200 of" in unanswered
    assert "violence*\n2 turns" in safety
    assert "QUOTE" not in safety


@sqlite_only
def test_each_stop_of_spending_is_told_once(ledger, run):
    add_round(ledger, [Chosen("pass")])
    assert "DAILY_LIMIT is reached" in run(daily_limit=1)[0]
    assert run(NOW + HOUR, daily_limit=1) == []
    with ledger.write() as db:
        spending.pause(db, "Audit", NOW)
    assert ["Audit" in text for text in run(NOW + HOUR)] == [True]


@sqlite_only
@pytest.mark.parametrize(
    "reply",
    [
        (429, {"Retry-After": "30"}, b""),
        (404, {}, b"no_service"),
        (200, {}, b"Microsoft Teams endpoint returned HTTP error 429"),
    ],
)
def test_an_alert_waits_through_a_refusal_and_a_restart(ledger, hook, run, caplog, reply):
    with ledger.write() as db:
        spending.pause(db, "", NOW)
    hook.replies.append(reply)
    assert [len(run(NOW + seconds)) for seconds in (0, 0.1, 31, 62)] == [1, 0, 1, 0]
    assert "WEBHOOK_URL answered" in caplog.text
    assert "SECRET" not in caplog.text


def test_an_alert_that_another_replica_is_sending_is_left_alone_unless_it_dies(ledger, hook, run):
    with ledger.write() as db:
        spending.pause(db, "", NOW)
    hook.replies.append((500, {}, b""))
    run()
    with ledger.write() as db:
        assert claim_alert(db, NOW + 10)
    assert [len(run(NOW + seconds)) for seconds in (11, 80)] == [0, 1]


def test_each_service_gets_its_own_form_and_a_name_stays_text():
    alert = Alert("key", "<!channel> [a](b)", "R&D", "agent?agent=a&evaluator=b")
    slack = message(Settings(webhook_url="https://hooks.slack.com/services/T/B/X"), alert)
    assert slack["text"] == (
        "*&lt;!channel&gt; [a](b)*\nR&amp;D\n"
        "<http://127.0.0.1:4319/agent?agent=a&amp;evaluator=b|Open the page>"
    )
    for given in (
        {"webhook_url": "https://prod-1.westus.logic.azure.com:443/workflows/1?sig=x"},
        {"webhook_url": "https://default1.2.environment.api.powerplatform.com/powerautomate/x"},
        {"webhook_url": "https://proxy.example/hook", "webhook_format": "Teams"},
    ):
        teams = message(Settings(**given), alert)
        (attachment,) = teams["attachments"]
        card = attachment["content"]
        assert (teams["type"], attachment["contentType"]) == (
            "message",
            "application/vnd.microsoft.card.adaptive",
        )
        assert card["body"][0]["inlines"] == [{"type": "TextRun", "text": alert.title, "weight": "bolder"}]
        assert card["actions"][0]["url"].endswith(alert.page)


@sqlite_only
@pytest.mark.parametrize("url", ["hooks.slack.com/SECRET", "file:///SECRET", "https://a b/SECRET"])
def test_a_wrong_url_is_refused_without_being_shown(command, monkeypatch, url):
    monkeypatch.setenv("EVAL_FORWARDER_WEBHOOK_URL", url)
    ran = command("findings")
    assert (ran.status, "WEBHOOK_URL" in ran.err, "SECRET" in ran.err) == (2, True, False)


def test_a_real_sidecar_tells_of_a_jump_and_lists_its_finding(tmp_path, hook):
    with Sidecar(tmp_path, webhook_url=f"http://127.0.0.1:{hook.server_port}/") as sidecar:
        for numbers, answer in ((range(60), "Here."), (range(60, 120), "")):
            sidecar.send(traces(numbers, answer=answer))
            assert run_command("flush", env=sidecar.env).returncode == 0
        (text,) = until(lambda: hook.texts)
        (row,) = rows(run_command("findings", "--json", env=sidecar.env))
    assert f"http://{sidecar.admin}/agent?agent=support#refusals" in text
    assert (row["evaluator"], row["failed"], row["traffic_share"]) == (None, 60, 0.5)
