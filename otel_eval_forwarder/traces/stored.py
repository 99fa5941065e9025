"""Reads a turn back from its packed bundle."""

from otel_eval_forwarder.otlp.packing import unpack
from otel_eval_forwarder.traces.context import full_turn
from otel_eval_forwarder.traces.conversation import Turn
from otel_eval_forwarder.traces.summary import Rules, Summary
from otel_eval_forwarder.traces.trace import load
from otel_eval_forwarder.traces.validation import read


def read_stored(turn_id: bytes, packed: bytes, rules: Rules) -> Summary:
    return read(load(turn_id, unpack(packed)), rules)


def stored_turn(turn_id: bytes, packed: bytes) -> Turn | None:
    """None if it has no readable request and no error."""
    return full_turn(load(turn_id, unpack(packed)))
