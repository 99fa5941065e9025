"""Values in every position of every capture reach no file, table, request, page or log."""

import itertools
import json
import re
import sqlite3
import time
from contextlib import closing, suppress
from urllib.parse import urlencode

import pytest
import zstandard

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.tables import reviews
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.otlp.signals import Signal
from tests.redaction.values import ALL, VALUES, leaked
from tests.relay.backends import REQUESTS, HttpBackend
from tests.standins.appinsights import AppInsightsStandIn
from tests.standins.foundry import FoundryStandIn
from tests.standins.model import MODEL, ModelStandIn
from tests.support.commands import invoke
from tests.support.sidecar import Sidecar, fetch, until
from tests.support.traffic import traces
from tests.turns.captures import CAPTURES

SOME = itertools.cycle(VALUES.values())
USER = "grace@example.org"
# These say what a span or a message is. With values in them, no turn would reach the judge.
STRUCTURE = re.compile(r"(role|type|kind|name|id|reason|operationId|version)$", re.IGNORECASE)


def planted(value, key=""):
    """Every string of a JSON value gets a value, also in JSON that is inside a string."""
    if isinstance(value, dict):
        return {name: planted(one, name) for name, one in value.items()}
    if isinstance(value, list):
        return [planted(one, key) for one in value]
    if not isinstance(value, str) or STRUCTURE.search(key):
        return value
    with suppress(ValueError):
        if value.startswith(("[", "{")):
            return json.dumps(planted(json.loads(value)))
    return f"{value}\n{next(SOME)}"


def plant(message, shift, key=""):
    for field, value in message.ListFields():
        if field.name.endswith("time_unix_nano"):
            setattr(message, field.name, value + shift)
        elif field.name == "string_value":
            message.string_value = planted(value, key)
        elif field.message_type:
            for child in value if field.is_repeated else [value]:
                plant(child, shift, getattr(message, "key", key))
    if hasattr(message, "attributes"):
        message.attributes.add(key=VALUES["email"]).value.string_value = next(SOME)
    if hasattr(message, "status"):
        message.status.message = next(SOME)
        message.events.add(name=next(SOME))


def exports():
    for capture in CAPTURES.values():
        spans, logs = (REQUESTS[s].FromString(capture.export(s)) for s in (Signal.TRACES, Signal.LOGS))
        ends = (s.end_time_unix_nano for r in spans.resource_spans for g in r.scope_spans for s in g.spans)
        shift = time.time_ns() - max(ends, default=0) - 10**9
        for signal, request in ((Signal.LOGS, logs), (Signal.TRACES, spans)):
            plant(request, shift)
            yield signal, request.SerializeToString()


def readable(rows):
    """With what is compressed unpacked."""
    cells = [cell for row in rows for cell in row]
    packed = (cell for cell in cells if isinstance(cell, bytes) and cell.startswith(zstandard.FRAME_HEADER))
    return repr(cells).encode() + b"".join(map(unpack, packed))


def stored(sidecar):
    found = b"".join(readable(sidecar.rows(table)) for table in tables.metadata.sorted_tables)
    for path in sidecar.state.glob("*.db"):
        with closing(sqlite3.connect(path)) as db:
            for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                found += readable(db.execute(f"SELECT * FROM {name}"))
    return found + b"".join(path.read_bytes() for path in sidecar.state.iterdir())


@pytest.mark.parametrize(
    ("judge", "store"), [("traces", "sqlite"), ("inline", "postgres"), ("local", "sqlite")]
)
def test_no_planted_value_gets_anywhere(judge, store, tmp_path, request, capfd, monkeypatch):
    settings = {"database_url": request.getfixturevalue("database_url")} if store == "postgres" else {}
    settings |= {"redact": "all", "evaluators": "coherence", "hold_seconds": 600, "merge_grace_seconds": 0}
    settings |= {"deliver": "chosen"} if judge == "traces" else {}
    with (
        AppInsightsStandIn() as insights,
        FoundryStandIn(insights) as foundry,
        ModelStandIn() as model,
        HttpBackend() as relay,
        Sidecar(
            tmp_path,
            foundry.environment() | insights.environment(),
            **settings | {"judge": judge, "judge_url": model.url, "judge_model": MODEL},
            relay_endpoint=relay.url,
            relay_protocol=relay.protocol,
            budget=3,
        ) as sidecar,
    ):
        foundry.flaw = lambda request, answer: ALL
        model.reply = lambda prompt: json.dumps({"reason": ALL, "score": 1, "status": "completed"})
        by_signal = dict.fromkeys((Signal.LOGS, Signal.TRACES), b"")
        for signal, body in exports():
            by_signal[signal] += body
        by_signal[Signal.TRACES] += traces([1], text=ALL, attributes={"user.id": USER})
        for signal, body in by_signal.items():
            assert sidecar.send(body, signal.http_path) == b""
        assert sidecar.flush()["valid"] > len(CAPTURES) / 2
        until(lambda: {pick.state for pick in sidecar.rows(tables.jobs)} == {"scored"})
        until(lambda: len(relay.received) >= 2)
        for name, value in sidecar.env.items():
            monkeypatch.setenv(name, value)
        picks = sidecar.rows(tables.picks)
        ran = invoke(capfd, "review", picks[0].turn_id, "--verdict", "fail", "--note", ALL, "--answer", ALL)
        assert ran.status == 0, ran.err
        pages = ["", "metrics", *(f"trace?{urlencode({'id': pick.trace_id})}" for pick in picks[:5])]
        sent = [request.body for request in model.requests] + [
            i["datasource_item"] for run in foundry.runs for i in run.items
        ]
        places = {
            "stores": stored(sidecar),
            "relay": b"".join(body for _, body in relay.received),
            "judge": repr([sent, insights._rows]).encode(),
            "reasons": readable(sidecar.rows(tables.scores)),
            "notes": readable(sidecar.rows(reviews)),
            "pages": b"".join(fetch(f"http://{sidecar.admin}/{page}")[2] for page in pages),
            "export": invoke(capfd, "export").out.encode(),
        }
        for place, data in places.items():
            assert (place, leaked(data), b"[CARD_" in data) == (place, [], True)
        assert not leaked(sidecar.log.encode())

        (pick,) = (pick for pick in picks if pick.agent == "support")
        for erased in (1, 0):  # A second receipt still says where the copies are.
            (receipt,) = invoke(capfd, "purge", "--user", USER, "--json").rows
            assert receipt["erased"] == erased
            assert [(run["judge"], run["trace_ids"]) for run in receipt["runs"]] == [(judge, [pick.trace_id])]
            assert receipt["delivered_trace_ids"] == [pick.trace_id] * (judge == "traces")
        assert [score.reason for score in sidecar.rows(tables.scores) if score.turn_id == pick.turn_id] == [
            ""
        ]
