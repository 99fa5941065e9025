"""A library's recorded traces, put under one root as a job would, read as they do apart."""

from collections import defaultdict

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import TRACE_ID, bundle, span, span_id
from tests.turns.captures import CAPTURES
from tests.turns.instrumentations import RECORDINGS

RULES = Rules(delivering=True, model_calls_as_turns=True)
MINUTE = 60 * 10**9

BY_LIBRARY = defaultdict(list)
for one in (*CAPTURES.values(), *RECORDINGS.values()):
    BY_LIBRARY[one.framework].append(one)


def moved(capture, minute):
    """Its bundle, under span 1 and starting at that minute."""
    trace, whole = capture.trace, Bundle.FromString(capture.whole)
    shift = minute * MINUTE - min(one.view.start for one in trace.spans.values())
    for scope in (scope for group in whole.spans for scope in group.scopes):
        spans = list(map(Span.FromString, scope.items))
        for one in spans:
            one.parent_span_id = one.parent_span_id if one.parent_span_id in trace.spans else span_id(1)
            one.start_time_unix_nano += shift
            one.end_time_unix_nano += shift
        scope.items[:] = [one.SerializeToString() for one in spans]
    return whole.SerializeToString()


def gist(found):
    return found.agent, found.outcome, found.user_text, found.answer, found.tools, found.conversation_id


# AutoGen records no messages.
JOBS = [
    (library, operation)
    for library in BY_LIBRARY
    for operation in (None, "invoke_workflow")
    if library != "autogen"
]


@pytest.mark.parametrize(("library", "operation"), JOBS)
def test_a_job_of_recorded_turns(library, operation):
    apart = {}
    for capture in BY_LIBRARY[library]:
        found = read_turns(capture.trace_id, capture.whole, RULES)[0].summary
        if found.user_text:
            apart.setdefault(found.user_text, (capture, gist(found)))
    assert len(apart) > 1
    root = bundle(span(1, operation, time=(0, 3600)))
    sent = root + b"".join(moved(capture, n) for n, (capture, _) in enumerate(apart.values(), 1))

    turns = read_turns(TRACE_ID, sent, RULES)
    assert [gist(one.summary) for one in turns] == [expected for _, expected in apart.values()]
    for one in turns:
        assert read_stored(one.summary.turn_id, pack(one.bundle()), RULES) == one.summary
