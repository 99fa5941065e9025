"""What runs inside the image, against a real sidecar."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.deploy.files import DEPLOY, ROOT, instructions
from tests.support.environment import free_port
from tests.support.sidecar import Sidecar


def script(name, *arguments, **environment):
    command = [sys.executable, DEPLOY / name, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def health(port, **environment):
    return script("healthcheck.py", EVAL_FORWARDER_ADMIN_ADDRESS=f"0.0.0.0:{port}", **environment)


def test_the_build_context_holds_what_is_copied_and_nothing_else():
    copies = [line.split() for line in instructions("COPY") if "--from" not in line]
    copied = {path for words in copies for path in words[:-1] if not path.startswith("--")}
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] != "#"]
    assert patterns[0] == "*"
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == copied
    assert all((ROOT / path).exists() for path in copied)


def test_the_sample_agent_is_chosen_from_and_the_sidecar_is_healthy(tmp_path):
    with Sidecar(tmp_path, budget=5) as sidecar:
        endpoint = f"http://{sidecar.grpc}"
        agent = script("compose/agent.py", "--turns=200", "--pause=0", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
        assert (agent.returncode, agent.stderr) == (0, "")
        sidecar.settled(200)
        flushed = sidecar.flush()
        assert (flushed["valid"], flushed["chosen"]) == (200, 5)

        checked = health(sidecar.admin.rpartition(":")[2], http_proxy=f"http://127.0.0.1:{free_port()}")
        assert checked.returncode == 0, checked.stderr


def test_the_health_check_fails_when_nothing_listens():
    checked = health(free_port())
    assert checked.returncode == 1
    assert checked.stderr.startswith("No answer from 127.0.0.1:")


def test_the_health_check_fails_when_the_sidecar_says_so():
    class Unhealthy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Unhealthy) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        checked = health(server.server_port)
    assert checked.returncode == 1
    assert "answered 503" in checked.stderr
