import base64
import re
from unittest.mock import Mock
from urllib.parse import urlencode

import pytest
from aiohttp.test_utils import make_mocked_request

from otel_eval_forwarder.admin.access import check_access
from otel_eval_forwarder.admin.client import post
from otel_eval_forwarder.settings import Settings
from tests.results.history import Chosen, add_round

pytestmark = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)

TOKEN = "s3cret:wörd"
BEARER = {"Authorization": f"Bearer {TOKEN}".encode()}
PAGES = ("/", "/budget", "/agent", "/window", "/trace", "/api/overview", "/api/trace", "/style.css")
PAGES += ("/findings", "/finding", "/compare", "/dataset")
COMMANDS = ("/flush", "/purge", "/judge", "/pause", "/resume")


def test_probes_are_open_and_say_what_is_wrong(serve):
    admin = serve(admin_token=TOKEN)
    anyone = {"Host": "pod.example", "X-Forwarded-For": "192.0.2.1"}
    assert [admin.get(path, anyone).status for path in ("/healthz", "/readyz")] == [200, 200]
    admin.sidecar.living, admin.sidecar.unready = False, "The disk is full."
    assert [admin.get(path).status for path in ("/healthz", "/readyz")] == [503, 503]
    assert admin.get("/readyz").text == "The disk is full.\n"


def test_with_a_token_everything_else_needs_it(serve):
    admin = serve(admin_token=TOKEN)
    wrong = ("Bearer s3cret", "Bearer ", "Basic !!!", "Basic é", "Token s3cret")
    for headers in ({}, *({"Authorization": value} for value in wrong)):
        assert {admin.get(path, headers).status for path in (*PAGES, "/metrics", "/nowhere")} == {401}
        assert {admin.send("POST", path, headers).status for path in (*COMMANDS, "/review", "/dismiss")} == {
            401
        }
    assert admin.sidecar.asked == []
    refused = admin.get("/")
    assert refused.headers["WWW-Authenticate"].startswith("Basic ")
    assert "s3cret" not in refused.text


def test_the_token_works_as_a_bearer_token_or_a_password(serve):
    admin = serve(admin_token=TOKEN, otlp_token="s3cret-too")
    basic = {"Authorization": b"Basic " + base64.b64encode(f"anyone:{TOKEN}".encode())}
    for headers in (BEARER, basic):
        replies = [admin.get(path, headers) for path in ("/", "/metrics", "/api/overview")]
        assert [(reply.status, "s3cret" in reply.text) for reply in replies] == [(200, False)] * 3


@pytest.mark.parametrize(
    ("path", "token", "status"),
    [
        ("/", None, 403),
        ("/api/trace", None, 403),
        ("/flush", None, 403),
        ("/metrics", None, None),
        ("/", "t", None),
    ],
)
def test_beyond_loopback_pages_need_a_token(store_settings, path, token, status):
    transport = Mock(get_extra_info={"peername": ("192.0.2.7", 50000)}.get)
    headers = {"Host": "localhost", "Authorization": "Bearer t"}
    reply = check_access(
        Settings(admin_token=token), make_mocked_request("GET", path, headers, transport=transport)
    )
    assert (None if reply is None else reply.status) == status


def test_a_local_proxy_does_not_count_as_loopback(serve):
    admin = serve()
    for name in ("Via", "Forwarded", "X-Forwarded-For", "x-forwarded-host", "X-Forwarded-Proto", "X-Real-IP"):
        refused = admin.get("/", {name: "192.0.2.1"})
        assert (name, refused.status) == (name, 403)
        assert "EVAL_FORWARDER_ADMIN_TOKEN" in refused.text


@pytest.mark.parametrize("token", [None, TOKEN])
def test_pages_answer_only_to_known_host_names(serve, token):
    admin = serve(admin_token=token, admin_hosts="https://Evals.example:8443/")
    known = ("localhost:4319", "LOCALHOST.", "127.0.0.1:9", "[::1]:4319", "evals.example")
    unknown = ("rebound.example", "localhost.rebound.example", "127.0.0.1.rebound.example:4319", "")
    assert {admin.get("/", BEARER | {"Host": host}).status for host in known} == {200}
    assert {admin.get(path, BEARER | {"Host": host}).status for host in unknown for path in PAGES} == {403}
    assert admin.get("/metrics", BEARER | {"Host": "sidecar.monitoring"}).status == 200


def test_the_command_line_may_flush_and_purge_but_a_web_page_may_not(serve):
    admin = serve()
    for origin in ("https://other.example", f"http://127.0.0.1:{admin.port}"):
        assert {admin.send("POST", path, {"Origin": origin}).status for path in COMMANDS} == {403}
    assert admin.get("/flush").status == 405
    assert admin.send("POST", "/flush").json == {"flushed": True}
    assert admin.send("POST", "/purge", body='{"kind": "trace", "value": "ab"}').json == {"erased": 1}
    assert admin.sidecar.asked == ["flush", "ab"]


def test_a_wrong_purge_is_refused(serve):
    admin = serve()
    for body in (
        b"",
        b"[]",
        b"\xff",
        b'{"kind": "trace"}',
        b'{"kind": "x", "value": ""}',
        b'{"a":' + b"[" * 9999,
    ):
        assert admin.send("POST", "/purge", body=body).status == 400
    assert admin.send("POST", "/purge", body=b" " * (64 * 1024 + 1)).status == 413
    assert admin.sidecar.asked == []


def test_no_reply_may_be_cached_framed_or_run_a_script(serve):
    admin = serve()
    for path in (*PAGES, "/nowhere"):
        headers = admin.get(path).headers
        assert headers["Cache-Control"] == "no-store"
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]


def test_a_command_can_send_a_token_that_is_not_ascii(serve):
    admin = serve(admin_token="wörd-合言葉")
    settings = Settings(admin_token="wörd-合言葉", admin_address=f"127.0.0.1:{admin.port}")
    assert post(settings, "/flush") == {"flushed": True}


def test_a_browser_is_refused_with_a_page_that_gives_nothing_away(serve):
    admin = serve(admin_token=TOKEN, page_banner="Staging")
    refused = admin.get("/", {"Accept": "text/html,*/*"})
    assert (refused.status, refused.headers.get_content_type()) == (401, "text/html")
    assert "EVAL_FORWARDER_ADMIN_TOKEN" in refused.text
    assert "Staging" not in refused.text
    assert "error" in admin.get("/").json


def test_a_form_needs_its_page_s_token_and_origin(ledger, serve):
    add_round(ledger, [pick := Chosen("fail")])
    admin = serve()
    token = re.search(r'name="token" value="(\w+)"', admin.get("/trace", id=pick.trace_id).text)[1]
    own = {"Origin": f"http://127.0.0.1:{admin.port}"}

    def send(headers, path="/review", **changes):
        fields = {"token": token, "turn_id": pick.trace_id, "evaluator": "coherence", "verdict": "pass"}
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        return admin.send("POST", path, form | headers, urlencode(fields | changes)).status

    def verdict():
        return admin.get("/api/trace", id=pick.trace_id).json["trace"]["scores"][0]["verdict"]

    for path in ("/review", "/dismiss"):
        assert {send(own, path, token=wrong) for wrong in ("", "0" * 64, "é")} == {403}
        for foreign in ({"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
            assert {send(foreign, path), send(foreign | {"Sec-Fetch-Site": "same-site"}, path)} == {403}
    assert {send(own, verdict="maybe"), send(own, note="x" * 20_001), send(own, "/dismiss")} == {400}
    assert verdict() == "fail"
    assert send(own, note="🙂" * 20_000, answer="🙂" * 20_000) == 303
    assert verdict() == "pass"
    assert send({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, verdict="fail") == 303
    assert verdict() == "fail"
