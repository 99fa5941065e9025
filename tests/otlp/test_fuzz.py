"""Any bytes give fragments or a clear refusal."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.files.insights import InsightsRows
from otel_eval_forwarder.files.loader import FileReader
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import MAX_ITEMS, Rejections, TooLargeError, split
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.receiver.compression import ENCODINGS, decompress
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.summary import rules_from
from tests.receiver.clients import otlp_json
from tests.support.traffic import agent_span, child_span, export, request

SPANS = [child_span(1, end=100), agent_span(1, end=101), agent_span(2, end=102)]
FIELDS = ["traceId", "spanId", "kind", "attributes", "key", "value", "stringValue", "arrayValue", "links"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("ab" * 16),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4),
    max_leaves=10,
)


def outcomes(data):
    """None for a refusal."""
    try:
        exports = FileReader(InsightsRows()).exports(data)
        fragments = [fragment for export in exports for fragment in split(*export, Rejections())]
    except ForwarderError:
        return None
    rules = rules_from(Settings())
    return [
        turn.summary.outcome for each in fragments for turn in read_turns(each.trace_id, each.bundle, rules)
    ]


def damaged(data, rng):
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data))
        data = data[:at] + rng.randbytes(rng.randint(0, 2)) + data[at + rng.randint(0, 2) :]
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


@pytest.mark.parametrize("whole", [export(SPANS), json.dumps(otlp_json(SPANS)).encode()], ids=["pb", "json"])
def test_damaged_exports(whole):
    rng = random.Random(0)
    results = [outcomes(damaged(whole, rng)) for _ in range(1500)]
    assert None in results
    assert Outcome.ELIGIBLE in {outcome for result in results for outcome in result or ()}


@given(st.binary(max_size=60))
def test_any_bytes(data):
    assert not outcomes(data)


@given(VALUES)
def test_any_json_in_a_span_s_place_spares_its_neighbours(value):
    document = otlp_json(SPANS)
    document["resourceSpans"][0]["scopeSpans"][0]["spans"].insert(0, value)
    text = json.dumps(document).replace("NaN", "0").replace("Infinity", "1")
    assert outcomes(text.encode()).count(Outcome.ELIGIBLE) == 2


@given(st.sampled_from(sorted(ENCODINGS)), st.binary(max_size=40))
def test_any_compressed_body(encoding, body):
    try:
        result = decompress(body, encoding, 100)
    except ForwarderError:
        result = b""
    assert len(result) <= 101


@pytest.mark.parametrize(("depth", "refused"), [(30, 0), (60, 1), (150, 1)])
def test_nesting_is_limited_span_by_span(depth, refused):
    value = {"stringValue": "deep"}
    for _ in range(depth):
        value = {"arrayValue": {"values": [value]}}
    document, rejections = otlp_json(SPANS), Rejections()
    document["resourceSpans"][0]["scopeSpans"][0]["spans"][2]["attributes"].append(
        {"key": "x", "value": value}
    )
    encoded = to_protobuf(Signal.TRACES, json.dumps(document).encode(), rejections)
    assert len(split(Signal.TRACES, encoded, rejections)) == 2 - refused
    assert (rejections.count, "nests" in rejections.cause) == (refused, bool(refused))


def test_the_items_of_one_export_are_limited():
    bundle = Bundle()
    items = bundle.spans.add().scopes.add(items=[b""] * MAX_ITEMS).items
    assert split(Signal.LOGS, bundle.SerializeToString(), Rejections()) == []
    items.append(b"")
    with pytest.raises(TooLargeError):
        split(Signal.LOGS, bundle.SerializeToString(), Rejections())


def test_a_huge_resource_is_not_copied_without_end():
    huge = request(agent_span(number) for number in range(100))
    huge.resource_spans[0].resource.attributes.add(key="blob").value.string_value = "x" * 2**21
    with pytest.raises(TooLargeError):
        split(Signal.TRACES, huge.SerializeToString(), Rejections())
