"""Seeded properties and fuzzing. FUZZ_ROUNDS multiplies the number of damaged captures."""

import json
import os
import random

import msgspec
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.reader import read_turns, remainder
from otel_eval_forwarder.turns.repair import delivered_copy, judged_copy
from otel_eval_forwarder.turns.row_formats import agent_row, chat_row, evaluation_row
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.values import is_placeholder
from tests.turns.builders import (
    ANSWERED,
    ASKED,
    TRACE_ID,
    Structured,
    agent,
    any_value,
    bundle,
    call,
    chat,
    copy_of,
    judged_span,
    result,
    span,
    spans_of,
    summary,
    text,
    tool,
    turn_of,
    turns,
)
from tests.turns.captures import CAPTURES

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
RULES = Rules(key_attributes=("service.name",), exclude_attributes=(("url.path", "/health*"),))
ODDITIES = [
    *(
        None,
        True,
        0,
        1.5,
        "",
        " ",
        "\0",
        "{",
        '{"',
        '[{"text":',
        "[REDACTED]",
        "null",
        "user",
        "tool",
        "text",
    ),
    *("tool_call", "function", "ResponseFunctionToolCall(name='\\ud83d'", "{'annotations': 'text': '\\x'"),
    *([], [[]], [None], ["x"], [{}], {}, {"type": []}, {"role": "user"}, {"parts": 1}, {"name": {}}),
    *({"content": {"parts": [1]}}, {"function": []}, {"toolResult": 1}, {"type": {}, "name": "x"}),
]


def survives(data):
    """Everything that is done with a trace works, and a repaired trace is valid without delivery."""
    read = read_turns(TRACE_ID, data, RULES)
    remainder(data, read)
    delivered_copy(TRACE_ID, data, RULES)
    for one in read:
        found, stored = one.summary, one.bundle()
        for value in (
            found.agent,
            found.user_text,
            found.earlier_text,
            found.answer,
            found.user_id,
            found.conversation_id,
            *found.tools,
        ):
            assert b"\0" not in value.encode()
        assert 0 < len(found.agent) <= 200
        assert bool(found.hint) == (found.outcome != "eligible")
        if turn := reopen(found.turn_id, stored, model_calls=True).turn():
            msgspec.json.encode([evaluation_row(turn), chat_row(turn), agent_row(turn)])
        export = judged_copy(found.turn_id, stored, RULES)
        is_whole = all(map(decodes, one.trace.spans.values()))
        if found.outcome in ("eligible", "content_elsewhere") and is_whole:
            alone = summary(judged_span(export))
            assert (alone.outcome, alone.user_text) == ("eligible", found.user_text)


def decodes(span):
    try:
        Span.FromString(span.item)
        Resource.FromString(span.group.resource)
        InstrumentationScope.FromString(span.scope.scope)
    except DecodeError:
        return False
    return True


def damaged(value, rng):
    """The same JSON value, with one place in it replaced, removed or cut."""
    if isinstance(value, str) and value.startswith(("[", "{")) and rng.random() < 0.9:
        try:
            return json.dumps(damaged(json.loads(value), rng))
        except ValueError:
            pass
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[place]
        else:
            value[place] = damaged(value[place], rng)
        return value
    if isinstance(value, str) and rng.random() < 0.2:
        return value[: rng.randrange(len(value) + 1)]
    return json.loads(json.dumps(rng.choice(ODDITIES)))


def damage(value, rng):
    nested = [field.value for field in value.kvlist_value.values] + list(value.array_value.values)
    if nested and rng.random() < 0.85:
        damage(rng.choice(nested), rng)
    else:
        value.CopyFrom(any_value(damaged(value.string_value, rng)))


@pytest.mark.parametrize("framework", sorted({capture.framework for capture in CAPTURES.values()}))
def test_captures_with_damaged_values_get_an_outcome(framework):
    rng = random.Random(framework)
    traces = [capture.trace for capture in CAPTURES.values() if capture.framework == framework]
    for _ in range(200 * ROUNDS):
        original = rng.choice(traces)
        spans = [Span.FromString(s.item) for s in original.spans.values() if rng.random() < 0.95]
        logs = [LogRecord.FromString(record.item) for records in original.logs.values() for record in records]
        holders = [*spans, *logs, *(event for s in spans for event in s.events)]
        values = [a.value for holder in holders for a in holder.attributes] + [r.body for r in logs]
        contents = [value for value in values if value.ByteSize() > 50]
        for value in rng.choices(contents, k=3) if contents else ():
            damage(value, rng)
        for value in rng.sample(values, min(2, len(values))):
            damage(value, rng)
        survives(bundle(*spans, *logs))


def test_captures_with_damaged_bytes_get_an_outcome():
    rng = random.Random(0)
    bundles = [capture.bundle(Signal.TRACES) + capture.bundle(Signal.LOGS) for capture in CAPTURES.values()]
    for _ in range(2000 * ROUNDS):
        data = bytearray(rng.choice(bundles))
        for _ in range(rng.randrange(1, 6)):
            data[rng.randrange(len(data))] = rng.randrange(rng.choice([128, 256]))
        survives(bytes(data))


@given(st.binary(max_size=200))
def test_any_bytes_get_an_outcome(data):
    survives(data)


@pytest.mark.parametrize("depth", [150, 250, 700, 900, 960, 990, 5000])
def test_deep_nesting_gets_an_outcome(depth):
    nested = "[" * depth + "]" * depth
    for message in (call(arguments="@"), result("@"), text("assistant", "@"), call(call_id="@")):
        outputs = json.dumps([message | {"finish_reason": "@"}, *ANSWERED]).replace('"@"', nested)
        survives(bundle(agent(ASKED, outputs)))
    survives(bundle(agent(attributes={"gen_ai.tool.definitions": nested}), tool(2, arguments=nested)))


words = st.text(min_size=1).filter(lambda t: t.strip() and not is_placeholder(t) and "\0" not in t)
data = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
uses = st.tuples(st.sampled_from(["a", "b"]), st.dictionaries(st.text(), data, min_size=1, max_size=2), words)


@settings(max_examples=60)
@given(words, st.lists(uses, max_size=4), words, st.booleans())
def test_a_turn_reads_the_same_wherever_it_is_recorded(question, used, answer, reuse_ids):
    inputs, outputs, children = [text("user", question)], [], []
    for n, (name, arguments, response) in enumerate(used):
        call_id = "same" if reuse_ids else str(n)
        children.append(chat(2 + n, inputs + outputs, [call(name, arguments, call_id)]))
        outputs = [*outputs, call(name, arguments, call_id), result(response, call_id)]
    children.append(chat(9, inputs + outputs, [text("assistant", answer)]))
    outputs = [*outputs, text("assistant", answer)]

    turn = turn_of(agent(inputs, outputs))
    assert (turn.user_text, turn.answer) == (question.strip(), answer.strip())
    assert [(made.name, made.arguments) for made in turn.calls] == [use[:2] for use in used]
    assert turn_of(agent(Structured(inputs), Structured(outputs))) == turn
    assert turn_of(agent(None, None), *children) == turn
    mended = spans_of(copy_of(agent(None, None), *children))
    assert agent_row(turn_of(mended[0])) == agent_row(turn)
    assert spans_of(copy_of(*mended)) == mended


def test_any_shape_of_tree_reads_the_same_in_any_order():
    rng = random.Random(0)
    kinds = [
        lambda n, **f: agent(number=n, name=rng.choice(["a", "b", None]), **f),
        lambda n, **f: agent(None, None, number=n, **f),
        lambda n, **f: chat(n, ASKED, rng.choice([ANSWERED, [call()]]), **f),
        lambda n, **f: tool(n, response="shipped", **f),
        span,
    ]
    for _ in range(400 * ROUNDS):
        times = [(rng.randrange(3), rng.randrange(3, 6)) for _ in range(6)]
        spans = [rng.choice(kinds)(n, parent=rng.randrange(8), time=t) for n, t in enumerate(times, 1)]
        survives(bundle(*spans))
        shuffled = turns(*rng.sample(spans, len(spans)), *spans[:2])
        assert [one.summary for one in turns(*spans)] == [one.summary for one in shuffled]
