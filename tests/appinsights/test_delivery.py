import json
import os
import socket
import subprocess
import sys

import pytest
from azure.core.exceptions import ClientAuthenticationError
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from otel_eval_forwarder.appinsights import ingestion
from otel_eval_forwarder.appinsights.connection import OFF_SWITCHES
from otel_eval_forwarder.appinsights.ingestion import Deliverer, DeliveryError
from otel_eval_forwarder.appinsights.spans import SHORTENED, properties
from otel_eval_forwarder.settings import Settings
from tests.appinsights.spans import (
    AGENT_SPAN,
    CHAT_SPAN,
    INPUT,
    Credential,
    attributes,
    messages,
    spans_of,
    trace,
    trace_id,
)
from tests.standins.appinsights import LOST_REPLY
from tests.support.environment import free_port


def agent_row(insights):
    (row,) = (row for row in insights.rows() if row.is_agent)
    return row


def failure_of(deliverer, export):
    with pytest.raises(DeliveryError) as error:
        deliverer.deliver(export)
    return error.value


def test_a_trace_keeps_its_ids_times_events_status_and_resource(insights, deliverer):
    export = trace(7)
    agent, chat = spans_of(export)
    chat.status.code = Status.STATUS_CODE_ERROR
    chat.events.add(name="retry", time_unix_nano=chat.start_time_unix_nano, attributes=attributes({"n": 2}))
    deliverer.deliver(export)
    child, event, parent = insights.rows()
    assert {row.trace_id for row in insights.rows()} == {trace_id(7).hex()}
    assert (parent.span_id, parent.parent_id, parent.success) == (AGENT_SPAN.hex(), "", True)
    assert (child.span_id, child.parent_id, child.success) == (CHAT_SPAN.hex(), AGENT_SPAN.hex(), False)
    assert (parent.time, parent.seconds) == (pytest.approx(agent.start_time_unix_nano / 1e9, abs=0.002), 2)
    assert (event.table, event.name, event.parent_id, event.properties) == (
        "traces",
        "retry",
        CHAT_SPAN.hex(),
        {"n": "2"},
    )
    assert (parent.role, parent.properties["deployment.environment.name"]) == ("shop", "prod")


def test_structured_values_arrive_as_json(insights, deliverer):
    structured = [{"role": "user", "parts": [{"type": "text", "content": "l'été"}], "done": True}]
    deliverer.deliver(trace(1, extra={INPUT: structured, "reasons": ["stop"], "raw": b"\x00\x01"}))
    found = agent_row(insights).properties
    assert json.loads(found[INPUT]) == structured
    assert (found["reasons"], found["raw"]) == ('["stop"]', "AAE=")


def test_values_over_a_limit_are_marked_and_json_stays_json(insights, deliverer):
    at_limit = "y" * 8192
    long = {
        INPUT: messages("user", '語"' * 200_000),
        "history": messages("user", "x" * 9000),
        "note": "z" * 8193,
    }
    deliverer.deliver(trace(1, extra=long | {"whole": at_limit}))
    found = agent_row(insights).properties
    for key, limit in ((INPUT, 262_144), ("history", 8192)):
        (message,) = json.loads(found[key])
        assert message["role"] == "user"
        assert message["parts"][0]["content"].endswith("[cut]")
        assert limit - 10 < len(found[key]) <= limit
    assert found["note"].endswith("[cut]")
    assert (found["whole"], found[SHORTENED]) == (at_limit, f"{INPUT},history,note")


@pytest.mark.parametrize("value", [list(range(5000)), "\ud800" * 9000, {"a": [{"b": "\n" * 700}] * 20}])
def test_json_of_any_shape_fits_and_parses(value):
    text = properties(attributes({"key": json.dumps(value)}))["key"]
    assert len(text) <= 8192
    assert "[cut]" in str(json.loads(text))


def test_a_server_span_with_the_only_messages_lands_where_foundry_reads(insights, deliverer):
    export = trace(1)
    for span in spans_of(export):
        span.kind = Span.SPAN_KIND_SERVER
    deliverer.deliver(export)
    assert [row.table for row in insights.rows()] == ["requests", "dependencies"]
    assert agent_row(insights).properties["eval_forwarder.original_span_kind"] == "SERVER"


@pytest.mark.parametrize(
    ("status", "fix"),
    [
        (401, "DELIVER_WITH_ENTRA"),
        (402, "daily cap"),
        (403, "Monitoring Metrics Publisher"),
        (404, "CONNECTION_STRING"),
        (429, "429"),
        (500, "500"),
        (503, "503"),
        (LOST_REPLY, "did not answer"),
    ],
)
def test_a_failure_that_can_pass_costs_one_request_and_names_its_fix(insights, deliverer, status, fix):
    insights.faults.ingestion, insights.faults.retry_after = [status], 7
    failure = failure_of(deliverer, trace(1))
    assert (failure.retryable, failure.retry_after) == (True, 7 if status else 0)
    assert fix in str(failure)
    assert len(insights.authorizations) == 1


def test_a_wrong_key_can_be_mended_so_the_trace_waits(insights):
    wrong = insights.connection_string.replace("c0de", "0bad")
    failure = failure_of(Deliverer(Settings(appinsights_connection_string=wrong), None), trace(1))
    assert failure.retryable
    assert "CONNECTION_STRING" in str(failure)


def test_a_closed_port_is_retryable(insights):
    elsewhere = insights.connection_string.replace(insights.url, f"http://127.0.0.1:{free_port()}")
    assert failure_of(Deliverer(Settings(appinsights_connection_string=elsewhere), None), trace(1)).retryable


def test_a_server_that_never_answers_times_out(insights, monkeypatch):
    monkeypatch.setattr(ingestion, "_READ_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = Settings(
            appinsights_connection_string=insights.connection_string.replace(insights.url, url)
        )
        assert "did not answer" in str(failure_of(Deliverer(settings, None), trace(1)))


def test_a_rejected_child_span_does_not_cost_the_trace(insights, deliverer):
    insights.faults.item = lambda row: None if row.is_agent else (400, "no")
    deliverer.deliver(trace(1))
    assert [row.is_agent for row in insights.rows()] == [True]


def test_ingestion_sampling_is_named(insights, deliverer):
    insights.faults.item = lambda row: (206, "Telemetry sampled out.")
    failure = failure_of(deliverer, trace(1))
    assert not failure.retryable
    assert "Data sampling" in str(failure)


def test_entra_authentication(insights, azure):
    insights.faults.entra_only, credential = True, Credential()
    assert "401" in str(failure_of(Deliverer(Settings(**azure), credential), trace(1)))
    Deliverer(Settings(deliver_with_entra=True, **azure), credential).deliver(trace(1))
    assert insights.authorizations == [None, "Bearer token"]
    assert credential.scopes == ["https://monitor.azure.com//.default"]


def test_a_missing_token_is_retryable(insights, azure):
    class NoCredential:
        def get_token(self, *_, **__):
            raise ClientAuthenticationError("no")

    failure = failure_of(Deliverer(Settings(deliver_with_entra=True, **azure), NoCredential()), trace(1))
    assert failure.retryable
    assert "no token" in str(failure)
    assert not insights.authorizations


SWITCHES_SCRIPT = """
import os, sys

class Spy:
    def find_spec(self, name, *_):
        if name == "azure.monitor.opentelemetry.exporter":
            print(*(os.environ.get(switch) for switch in sys.argv[1:]), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Spy())
from otel_eval_forwarder.appinsights.ingestion import Deliverer
from otel_eval_forwarder.settings import load_settings
Deliverer(load_settings(), None)
"""


def test_the_off_switches_are_set_before_the_exporter_is_even_imported(insights):
    """The child ends at that import, so it can call nobody whatever the switches say."""
    environment = os.environ | insights.environment() | dict.fromkeys(OFF_SWITCHES, "false")
    command = [sys.executable, "-c", SWITCHES_SCRIPT, *OFF_SWITCHES]
    assert (
        subprocess.run(command, env=environment, capture_output=True, text=True).stdout.split()
        == ["true"] * 4
    )


def test_a_failed_delivery_leaves_nothing_in_the_temporary_directory(insights, azure, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    insights.faults.ingestion = [503]
    failure_of(Deliverer(Settings(**azure), None), trace(1))
    assert not list(tmp_path.iterdir())
