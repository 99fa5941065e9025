"""What was stored under other settings leaves only under today's."""

import time as clock

import pytest

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.overdue import store_retention
from tests.redaction.values import VALUES
from tests.relay.backends import HttpBackend
from tests.standins.model import ModelStandIn
from tests.support.commands import invoke
from tests.support.environment import free_port
from tests.support.replica import DAY
from tests.support.sidecar import Sidecar, fetch, until
from tests.support.traffic import trace_id, traces

SECRET = VALUES["secret"]


def test_open_pooled_waiting_and_queued_turns_are_masked_once_masking_is_on(tmp_path):
    with ModelStandIn() as model, HttpBackend() as backend:
        judged = {"env": model.environment(), "evaluators": "coherence"}
        with Sidecar(
            tmp_path, redact="none", relay_endpoint=f"http://127.0.0.1:{free_port()}", **judged
        ) as old:
            assert fetch(f"http://{old.admin}/pause", b"")[0] == 200
            old.send(traces([1], text=f"Waiting with {SECRET}"))
            old.flush()
            old.send(traces([2], text=f"Pooled, and the key is {SECRET}"))
            old.settled(2)
            old.send(traces([3], text=f"Still open? Try {SECRET}"))
        with Sidecar(tmp_path, relay_endpoint=backend.url, **judged) as new:
            shown = [fetch(f"http://{new.admin}/api/trace?id={trace_id(2).hex()}")[2].decode()]
            fetch(f"http://{new.admin}/resume", b"")
            new.flush()
            until(lambda: len(model.requests) == 3 and new.metric("relayed_total") == 3)
            shown += [
                new.run("export").stdout,
                str(backend.received),
                *(one.prompt for one in model.requests),
            ]
    assert [(SECRET in text, "[SECRET_" in text) for text in shown] == [(False, True)] * 6


@pytest.mark.parametrize("told_by", ["the sidecar", "the command's settings"])
def test_content_past_its_retention_is_hidden_though_no_sidecar_has_pruned_it(
    replica, time, store_settings, capfd, monkeypatch, told_by
):
    time.now = clock.time() - 9 * DAY
    sidecar = replica(**store_settings, merge_grace_seconds=0, content_retention_days=7)
    for number, text in enumerate(["An old request", "A recent request"]):
        sidecar.take(traces([number], text=text))
        sidecar.close_window()
        time.advance(5 * DAY)
    if told_by == "the sidecar":
        with sidecar.ledger.write() as db:
            store_retention(db, sidecar.settings)
    else:
        monkeypatch.setenv("EVAL_FORWARDER_CONTENT_RETENTION_DAYS", "7")
    monkeypatch.setenv("EVAL_FORWARDER_DATABASE_URL", store_settings["database_url"] or "")
    commands = [["export"], ["results"], ["findings"], *(["explain", trace_id(n).hex()] for n in (0, 1))]
    shown = [invoke(capfd, *command) for command in commands]
    assert [one.status for one in shown] == [0] * 5
    assert [one.out.count("A recent request") > 0 for one in shown] == [True, False, False, False, True]
    assert not any("An old request" in one.out for one in shown)
    assert len(sidecar.rows(tables.contents)) == 2
    assert "1 trace" in invoke(capfd, "purge", "--trace", trace_id(0).hex()).out
