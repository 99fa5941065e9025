"""Which spans make the turn, and when a trace is whole."""

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    FAILED,
    QUESTION,
    agent,
    call,
    chat,
    copy_of,
    result,
    span,
    spans_of,
    summary,
    text,
    tool,
    turn_of,
    turns,
)

LOCAL, REMOTE = 0x100, 0x300


@pytest.mark.parametrize(
    ("spans", "complete"),
    [
        ([agent()], True),
        ([agent(parent=2), span(2, parent=3), span(3)], True),
        ([agent(parent=9, flags=REMOTE)], True),
        ([agent(parent=2), span(2, parent=9, flags=REMOTE)], True),
        ([agent(parent=2), span(2, parent=9, kind=Span.SPAN_KIND_SERVER)], True),
        ([agent(parent=2), span(2, parent=9, kind=Span.SPAN_KIND_SERVER, flags=LOCAL)], False),
        ([agent(parent=9)], False),
        ([agent(parent=9), span(3)], False),
        ([span(1), chat(2, ASKED, ANSWERED)], True),
        ([chat(2, ASKED, ANSWERED)], False),
        ([agent(parent=2), span(2, parent=1)], False),
        ([], False),
    ],
)
def test_a_trace_is_complete_once_its_agent_span_reaches_a_root_or_remote_parent(spans, complete):
    assert turns(*spans)[0].finished == complete


def test_a_parent_id_of_zeros_is_no_parent():
    root = agent()
    root.parent_span_id = bytes(8)
    assert turns(root)[0].finished


def test_a_trace_whose_root_never_arrives_is_eligible():
    assert summary(agent(parent=9)).outcome == "eligible"


def test_a_resent_span_counts_once():
    twice = [agent(), tool(2)] * 2
    assert turn_of(*twice).tools == ("lookup",)
    assert len(spans_of(copy_of(*twice))) == 2


def test_a_handoff_is_one_turn_of_the_earliest_agent():
    first = agent(ASKED, [call("transfer")], parent=9, time=(0, 5))
    second = agent([*ASKED, call("transfer"), result()], number=2, name="billing", parent=9, time=(65, 70))
    found = summary(second, first)
    assert (found.agent, found.outcome, found.tools) == ("support", "eligible", ("transfer",))
    assert (found.started_at, found.ended_at) == (0, 70)
    assert [m.role for m in turn_of(second, first).response] == ["assistant", "tool", "assistant"]


def test_a_handoff_to_an_agent_that_crashes_has_no_answer():
    first = agent(ASKED, [text("assistant", "Passing you on.")], parent=9)
    second = agent(ASKED, None, number=2, name="billing", parent=9, status=FAILED)
    assert summary(first, second).outcome == "no_response"


def test_a_client_side_tool_loop_may_reuse_its_call_id():
    loop = turn_of(
        agent(ASKED, [call()], parent=9),
        agent([result("one")], [call()], number=2, parent=9),
        agent([result("two")], number=3, parent=9),
    )
    assert [message.role for message in loop.response] == ["assistant", "tool"] * 2 + ["assistant"]


@pytest.mark.parametrize("client_has_content", [True, False])
def test_the_agent_spans_of_client_and_server_are_one_turn(client_has_content):
    client = agent(time=(0, 9)) if client_has_content else agent(None, None, time=(0, 9))
    found = summary(agent(number=3, name="hosted", parent=2, flags=REMOTE), span(2, parent=1), client)
    assert (found.agent, found.outcome, found.user_text) == ("support", "eligible", QUESTION)


def test_a_nameless_wrapper_is_passed_over_but_may_hold_the_content():
    found = summary(agent(name=None, time=(0, 9)), agent(None, None, number=2, parent=1))
    assert (found.agent, found.outcome, found.agent_span_id[-1]) == ("support", "eligible", 2)


def test_a_sub_agent_inside_a_tool_never_speaks_for_its_caller():
    inner = agent([text("user", "inner")], [text("assistant", "inner")], number=3, name="expert", parent=2)
    assert summary(agent(None, None, time=(0, 9)), tool(2), inner).outcome == "no_content"
    assert summary(agent(ASKED, None, time=(0, 9)), tool(2), inner).outcome == "no_response"


def test_a_sub_agent_whose_link_is_lost_adds_nothing_to_the_turn():
    inner = agent([text("user", "inner")], [text("assistant", "inner")], number=3, name="expert", parent=2)
    turn = turn_of(inner, agent(time=(0, 9)))
    assert [message.text for message in turn.messages] == [QUESTION, ANSWER]


@pytest.mark.parametrize(
    "spans",
    [
        [agent(parent=1)],
        [agent(parent=2), agent(number=2, parent=1)],
        [agent(parent=3), span(2, parent=1), span(3, parent=2)],
    ],
)
def test_parents_that_form_a_cycle_are_read(spans):
    assert summary(*spans).outcome == "eligible"


# Quadratic work on any of these would run into the suite's timeout.
MANY = 20_000


@pytest.mark.parametrize(
    "build",
    [
        lambda: [agent(parent=2), *(span(n, parent=n + 1) for n in range(2, MANY))],
        lambda: [agent(), *(agent(None, None, number=n, parent=n - 1) for n in range(2, MANY))],
        lambda: [agent(number=n, inputs=[*ASKED, call(call_id=str(n))]) for n in range(1, MANY // 2)],
        lambda: [agent(), *(tool(n, arguments="{}", call_id=str(n)) for n in range(2, MANY))],
    ],
    ids=["deep ancestry", "nested agents", "sibling agents", "many tools"],
)
def test_huge_traces_are_read_and_repaired(build):
    spans = build()
    assert len(spans_of(copy_of(*spans))) == len(spans)
    assert turn_of(*spans).answer == ANSWER
