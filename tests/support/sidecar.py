"""A real `serve` process on free loopback ports."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select

from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.settings import load_settings
from tests.support.environment import OFFLINE, free_port

COMMAND = [sys.executable, "-m", "otel_eval_forwarder"]
QUICK = {"settle_seconds": 0.2, "ingestion_delay_seconds": 0, "poll_seconds": 0.2, "window_seconds": 86_400}


def until(condition, seconds=60):
    """The first true result. The limit is only there to end a test that would hang."""
    latest = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < latest, "waited in vain"
        time.sleep(0.05)
    return result


def run(*arguments, env=None, **options):
    environment = os.environ | OFFLINE | (env or {})
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def rows(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def fetch(url, body=None, headers=(), context=None):
    """The status, headers and body, whatever the status."""
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, body, dict(headers)), timeout=60, context=context
        ) as reply:
            return reply.status, reply.headers, reply.read()
    except urllib.error.HTTPError as reply:
        return reply.code, reply.headers, reply.read()


class Sidecar:
    """Keywords are settings without their prefix; `env` holds any other variables."""

    def __init__(self, folder, env=None, command=(*COMMAND, "serve"), **settings):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.state, self.log_path = Path(folder) / "state", Path(folder) / "serve.log"
        self.grpc, self.http, self.admin = (f"127.0.0.1:{free_port()}" for _ in range(3))
        addresses = {"grpc_address": self.grpc, "http_address": self.http, "admin_address": self.admin}
        named = {"state_dir": self.state, **addresses, **QUICK, **settings}
        self.env = (env or {}) | {f"EVAL_FORWARDER_{k.upper()}": str(v) for k, v in named.items()}
        self.command, self.process = command, None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def launch(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=os.environ | OFFLINE | self.env, stdout=log, stderr=log
            )
        return self

    def start(self):
        self.launch()
        try:
            return self.ready()
        except BaseException:
            self.kill()
            raise

    def ready(self):
        def answers():
            assert self.process.poll() is None, self.log
            try:
                return fetch(f"http://{self.admin}/healthz")[0] == 200
            except OSError:
                return False

        until(answers)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """SIGTERM, with Kubernetes' patience. Returns the exit status."""
        self.process.terminate()
        return self.process.wait(30)

    @property
    def log(self):
        return self.log_path.read_text()

    def post(self, body, path="/v1/traces", **headers):
        named = {"Content-Type": "application/x-protobuf"} | {
            k.replace("_", "-"): v for k, v in headers.items()
        }
        return fetch(f"http://{self.http}{path}", body, named)

    def send(self, body, path="/v1/traces"):
        """Resends, as an exporter would."""
        status, _, reply = until(lambda: (found := self.post(body, path))[0] != 503 and found)
        assert status == 200, reply
        return reply

    def metrics(self):
        return fetch(f"http://{self.admin}/metrics")[2].decode()

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.metrics())
            for sample in family.samples
            if sample.name == f"eval_forwarder_{name}" and labels.items() <= sample.labels.items()
        )

    def settled(self, count):
        until(lambda: self.metric("traces_total") >= count)

    def flush(self):
        status, _, body = fetch(f"http://{self.admin}/flush", b"")
        assert status == 200, body
        return json.loads(body)

    @property
    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def rows(self, table):
        with closing(Ledger(load_settings(self.env))) as ledger, ledger.read(overdue=True) as db:
            return db.execute(select(table)).all()

    def run(self, *arguments, **options):
        """Another command, with the same settings."""
        return run(*arguments, env=self.env, **options)
