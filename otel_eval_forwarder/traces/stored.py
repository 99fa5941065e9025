"""Reads a trace from its packed bundle."""

from otel_eval_forwarder.otlp.packing import unpack
from otel_eval_forwarder.traces.summary import Rules, Summary
from otel_eval_forwarder.traces.trace import load
from otel_eval_forwarder.traces.usual import read_usual
from otel_eval_forwarder.traces.validation import read


def read_stored(trace_id: bytes, packed: bytes, rules: Rules) -> Summary:
    bundle = unpack(packed)
    return read_usual(trace_id, bundle, rules) or read(load(trace_id, bundle), rules)
