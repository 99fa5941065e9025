"""The admin port on a loop of its own, as `serve` runs it."""

import asyncio
import http.client
import json
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

from aiohttp import web

from otel_eval_forwarder.admin.server import create_app
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.redaction_key import redaction_for
from otel_eval_forwarder.metrics import Metrics
from tests.results.history import NOW


class Sidecar:
    """Its `Control`."""

    def __init__(self):
        self.living, self.unready, self.asked = True, None, []

    def alive(self):
        return self.living

    def unready_reason(self):
        return self.unready

    def flush(self):
        self.asked.append("flush")
        return {"flushed": True}

    def purge(self, kind, value):
        if kind != "trace":
            raise UsageError("No such kind.")
        self.asked.append(value)
        return {"erased": 1}


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


@dataclass(frozen=True)
class Admin:
    port: int
    sidecar: Sidecar
    metrics: Metrics

    def url(self, path, **parameters):
        return f"http://127.0.0.1:{self.port}{path}?{urlencode(parameters)}"

    def get(self, path, headers=None, **parameters):
        return self.send("GET", f"{path}?{urlencode(parameters)}" if parameters else path, headers)

    def send(self, method, path, headers=None, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read().decode())


@contextmanager
def serving(settings, ledger, clock=lambda: NOW):
    sidecar, metrics, loop = Sidecar(), Metrics(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run(step):
        return asyncio.run_coroutine_threadsafe(step, loop).result()

    app = create_app(settings, ledger, metrics, sidecar, redaction_for(settings, ledger), clock)
    runner = web.AppRunner(app)
    try:
        run(runner.setup())
        run(web.TCPSite(runner, "127.0.0.1", 0).start())
        yield Admin(runner.addresses[0][1], sidecar, metrics)
    finally:
        run(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
