"""How a trace divides into turns, and how each is stored and delivered."""

import pytest

from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.turns.reader import read_turns, remainder
from otel_eval_forwarder.turns.repair import delivered_copy, judged_copy
from otel_eval_forwarder.turns.stored import read_stored, stored_turn
from otel_eval_forwarder.turns.summary import Rules, own_trace_id
from otel_eval_forwarder.turns.trace import load
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    FAILED,
    INPUT,
    OUTPUT,
    QUESTION,
    TRACE_ID,
    agent,
    bundle,
    call,
    chat,
    judged_span,
    log,
    result,
    span,
    span_id,
    spans_of,
    summary,
    text,
    tool,
    turns,
)

RULES = Rules(delivering=True)
REMOTE = 0x300


def asked(n):
    return [text("user", f"Question {n}?")]


def answered(n):
    return [text("assistant", f"Answer {n}.")]


def turn(n, *, parent=1, time=None, name="support", **fields):
    """Its agent span is number 10 n, with the content on a model call."""
    time = time or (10 * n, 10 * n + 5)
    return [
        agent(None, None, number=10 * n, name=name, parent=parent, time=time, **fields),
        chat(10 * n + 1, asked(n), answered(n), parent=10 * n, time=time),
    ]


def job(count, **fields):
    return [one for n in range(1, count + 1) for one in turn(n, **fields)]


def pairs(*spans, **rules):
    return [(one.summary.user_text, one.summary.answer) for one in turns(*spans, delivering=True, **rules)]


def right_pairs(count):
    return [(f"Question {n}?", f"Answer {n}.") for n in range(1, count + 1)]


ROOTS = {
    "plain": span(1, time=(0, 9999)),
    "workflow": span(1, "invoke_workflow", time=(0, 9999)),
    "named workflow": span(1, "invoke_workflow", {"gen_ai.agent.name": "nightly"}, time=(0, 9999)),
    "workflow with a task": span(1, "invoke_workflow", {INPUT: [text("user", "Run all")]}, time=(0, 9999)),
    "silent agent": agent(None, None, name="session", time=(0, 9999)),
    "nameless agent": agent(None, None, name=None, time=(0, 9999)),
}


@pytest.mark.parametrize("root", ROOTS.values(), ids=ROOTS)
def test_a_job_gives_a_right_pair_for_each_turn_and_stores_each_apart(root):
    read = turns(root, *job(40), delivering=True)
    assert [(one.summary.user_text, one.summary.answer) for one in read] == right_pairs(40)
    assert [one.summary.turn_id for one in read] == [
        TRACE_ID,
        *(own_trace_id(TRACE_ID, span_id(10 * n)) for n in range(2, 41)),
    ]
    for one in read:
        found, packed = one.summary, pack(one.bundle())
        assert (found.outcome, found.agent, found.many_turns, one.finished) == (
            "eligible",
            "support",
            True,
            True,
        )
        assert read_stored(found.turn_id, packed, RULES) == found
        assert [m.text for m in stored_turn(found.turn_id, packed).messages] == [
            found.user_text,
            found.answer,
        ]
        assert len(load(TRACE_ID, one.bundle()).spans) == 3


@pytest.mark.parametrize("fields", [{"time": (1, 9)}, {"parent": 7, "flags": REMOTE}], ids=str)
def test_concurrent_and_remote_turns_stay_apart(fields):
    assert pairs(span(1), *job(4, **fields)) == right_pairs(4)


def test_concurrent_requests_from_one_client_are_no_sub_agents():
    spans = [*turn(1, parent=7, time=(0, 9), flags=REMOTE), *turn(2, parent=8, time=(1, 5), flags=REMOTE)]
    assert pairs(*spans) == right_pairs(2)


def test_thousands_of_turns_are_read_and_delivered():
    """Quadratic work would run into the suite's timeout."""
    sent = bundle(ROOTS["workflow"], *job(2000))
    read = read_turns(TRACE_ID, sent, RULES)
    assert [(one.summary.user_text, one.summary.answer) for one in read] == right_pairs(2000)
    assert sum(len(one.bundle()) for one in read) < 2 * len(sent)
    assert len(spans_of(delivered_copy(TRACE_ID, sent, RULES))) == 4001


def test_interleaved_tool_loops_each_find_their_own_result():
    spans = [
        agent(asked(1), [call(call_id="a")], number=2, parent=1),
        agent(asked(2), [call(call_id="b")], number=3, parent=1),
        agent([result(call_id="a")], answered(1), number=4, parent=1),
        agent([*asked(2), call(call_id="b"), result(call_id="b")], answered(2), number=5, parent=1),
    ]
    assert pairs(span(1), *spans) == right_pairs(2)


def test_each_turn_of_a_session_may_have_a_handoff():
    spans = []
    for n in (1, 2):
        spans += [
            agent(asked(n), [call("transfer")], number=10 * n, name="triage", parent=1),
            agent([*asked(n), call("transfer"), result()], answered(n), number=10 * n + 1, parent=1),
        ]
    assert pairs(span(1), *spans) == right_pairs(2)


def test_the_same_request_after_an_answer_is_another_turn():
    again = agent([*ASKED, *ANSWERED, *ASKED], answered(2), number=3, parent=1)
    assert pairs(span(1), agent(number=2, parent=1), again) == [(QUESTION, ANSWER), (QUESTION, "Answer 2.")]


@pytest.mark.parametrize("ending", [{"outputs": None, "status": FAILED}, {"outputs": [call()]}], ids=str)
def test_an_unanswered_turn_does_not_take_the_next_ones_answer(ending):
    assert pairs(span(1), agent(number=2, parent=1, **ending), *turn(1)) == [(QUESTION, ""), *right_pairs(1)]


def test_a_retry_is_the_same_turn():
    crashed = agent(ASKED, None, number=2, parent=1, status=FAILED)
    assert pairs(span(1), crashed, agent(number=3, parent=1)) == [(QUESTION, ANSWER)]


def test_a_pipeline_that_passes_the_answer_on_is_one_turn():
    draft = "A first draft, of some length."
    writer = agent(ASKED, [text("assistant", draft)], number=2, name="writer", parent=1)
    editor = agent([text("user", f"Edit this: {draft}")], number=3, name="editor", parent=1)
    assert pairs(span(1), writer, editor) == [(QUESTION, ANSWER)]


@pytest.mark.parametrize(
    "outer",
    [
        [span(1, "invoke_workflow", {INPUT: ASKED, OUTPUT: ANSWERED}, time=(0, 99))],
        [agent(name="boss", time=(0, 99))],
        [ROOTS["workflow"], chat(2, ASKED, [call()]), chat(90, None, ANSWERED)],
    ],
    ids=["workflow", "agent", "planner"],
)
def test_sub_agents_that_work_on_one_request_are_one_turn(outer):
    assert pairs(*outer, *job(3)) == [(QUESTION, ANSWER)]


def test_turns_without_content_are_counted_each():
    silent = [agent(None, None, number=n, parent=1) for n in range(2, 6)]
    assert [one.summary.outcome for one in turns(span(1), *silent)] == ["no_content"] * 4


def test_a_workflow_that_involves_no_model_is_no_turn():
    assert summary(span(1, "invoke_workflow", {INPUT: ASKED, OUTPUT: ANSWERED})).outcome == "no_agent_span"


def test_without_delivery_many_turns_are_refused_with_the_fix():
    for one in turns(span(1), agent(number=2, parent=1), agent(asked(2), number=3, parent=1)):
        assert one.summary.outcome == "content_elsewhere"
        assert "several turns" in one.summary.hint
        assert "EVAL_FORWARDER_DELIVER=chosen" in one.summary.hint


def test_an_excluded_turn_spares_its_neighbours():
    spans = [span(1), *turn(1), *turn(2, attributes={"synthetic": True})]
    read = turns(*spans, delivering=True, exclude_attributes=(("synthetic", "true"),))
    assert [one.summary.outcome for one in read] == ["eligible", "filtered"]


def test_a_picked_turn_is_delivered_as_a_trace_of_its_own():
    for one in turns(ROOTS["nameless agent"], *job(2), delivering=True):
        found = one.summary
        export = judged_copy(found.turn_id, one.bundle(), RULES)
        root = judged_span(export)
        assert [s.trace_id for s in spans_of(export)] == [own_trace_id(TRACE_ID, found.agent_span_id)] * 2
        assert (root.parent_span_id, root.links[0].trace_id, root.links[0].span_id) == (
            b"",
            TRACE_ID,
            found.agent_span_id,
        )
        assert (summary(root).user_text, summary(root).answer) == (found.user_text, found.answer)


def test_a_session_that_arrives_in_parts_keeps_its_ids():
    sent = bundle(*turn(1, flags=REMOTE), turn(2)[1], log(21, "gen_ai.choice"))
    (first,) = read_turns(TRACE_ID, sent, RULES)
    assert (first.finished, first.summary.turn_id, first.summary.many_turns) == (True, TRACE_ID, False)
    assert (first.span_ids, first.missing_parent) == ([span_id(10), span_id(11)], span_id(1))

    rest = remainder(sent, [first])
    assert (list(load(TRACE_ID, rest).spans), list(load(TRACE_ID, rest).logs)) == ([span_id(21)],) * 2
    (second,) = read_turns(TRACE_ID, rest + bundle(turn(2, flags=REMOTE)[0]), RULES, span_id(10))
    assert (second.summary.turn_id, second.summary.answer) == (
        own_trace_id(TRACE_ID, span_id(20)),
        "Answer 2.",
    )
    assert read_stored(second.summary.turn_id, pack(second.bundle()), RULES) == second.summary


@pytest.mark.parametrize("root", [ROOTS["plain"], ROOTS["workflow"], ROOTS["nameless agent"]])
def test_a_sessions_root_that_comes_last_is_no_turn(root):
    assert read_turns(TRACE_ID, bundle(root), RULES, span_id(10))[0].summary.outcome == "no_agent_span"


def test_a_parent_that_came_earlier_is_not_waited_for():
    assert read_turns(TRACE_ID, bundle(*turn(2)), RULES, span_id(10), {span_id(1)})[0].finished


@pytest.mark.parametrize(
    "early",
    [[tool(2), *turn(1, parent=2)], [chat(2, ASKED, [call()]), *turn(1)]],
    ids=["in a tool", "beside"],
)
def test_a_sub_agent_that_ends_first_waits_for_its_caller(early):
    (alone,) = turns(*early, delivering=True)
    assert (alone.summary.outcome, alone.finished) == ("no_agent_span", False)
    sent = bundle(*early, agent(name="boss", time=(0, 99)))
    (whole,) = read_turns(TRACE_ID, sent, RULES, alone.summary.agent_span_id)
    assert (whole.summary.agent, whole.summary.turn_id, whole.summary.many_turns) == ("boss", TRACE_ID, False)


def test_a_tool_loop_under_a_remote_parent_is_unfinished_while_it_waits():
    waiting = agent(ASKED, [call()], parent=9, flags=REMOTE)
    assert [(one.summary.hint_code, one.finished) for one in turns(waiting)] == [(Hint.PAUSED, False)]
    (resumed,) = turns(waiting, agent([result()], number=2, parent=9, flags=REMOTE))
    assert (resumed.summary.outcome, resumed.finished) == ("eligible", True)


LOOP = [span(1, time=(0, 9)), chat(2, ASKED, [call()]), chat(3, [*ASKED, call(), result()], ANSWERED)]


def test_model_calls_alone_name_their_setting():
    assert "EVAL_FORWARDER_MODEL_CALLS_AS_TURNS" in summary(*LOOP).hint
    assert "MODEL_CALLS_AS_TURNS" not in summary(span(1)).hint


def test_model_calls_make_a_turn_with_an_agent_span_added():
    rules = Rules(model_calls_as_turns=True, delivering=True)
    found = summary(*LOOP, model_calls_as_turns=True, delivering=True)
    assert (found.agent, found.answer, found.tools, found.agent_span_id) == (
        "shop",
        ANSWER,
        ("lookup",),
        span_id(1),
    )
    export = judged_copy(TRACE_ID, bundle(*LOOP), rules)
    added = summary(judged_span(export))
    assert spans_of(export)[:3] == LOOP
    assert (added.outcome, added.agent, added.answer, added.tools) == (
        "eligible",
        "shop",
        ANSWER,
        ("lookup",),
    )


def test_unrelated_model_calls_are_turns_each():
    calls = [chat(n + 1, asked(n), answered(n)) for n in range(1, 4)]
    assert pairs(span(1), *calls, model_calls_as_turns=True) == right_pairs(3)


@pytest.mark.parametrize("system", [[], [text("system", "Be brief.")]])
@pytest.mark.parametrize("model_calls", [False, True])
def test_a_workflow_of_unrelated_model_calls_is_a_job(system, model_calls):
    calls = [chat(n + 1, system + asked(n), answered(n)) for n in range(1, 4)]
    read = turns(ROOTS["workflow"], *calls, delivering=True, model_calls_as_turns=model_calls)
    assert [(one.summary.user_text, one.summary.answer) for one in read] == right_pairs(3)
    for one in read:
        assert read_stored(one.summary.turn_id, pack(one.bundle()), RULES) == one.summary
        assert summary(judged_span(judged_copy(one.summary.turn_id, one.bundle(), RULES))).answer == (
            one.summary.answer
        )


def test_a_chat_in_one_workflow_has_a_turn_for_each_request():
    calls = chat(2, asked(1), answered(1)), chat(3, asked(1) + answered(1) + asked(2), answered(2))
    assert pairs(ROOTS["workflow"], *calls) == right_pairs(2)


DRAFT = "A first draft, of some length."


@pytest.mark.parametrize(
    ("recorded", "last"),
    [
        ({}, [text("system", "Now answer."), *asked(2)]),
        ({}, [text("user", f"Shorten this: {DRAFT}")]),
        ({}, [*ASKED, text("assistant", DRAFT), text("user", "Observation: shipped")]),
        ({}, [*ASKED, call(), result()]),
        ({INPUT: ASKED}, asked(2)),
        ({OUTPUT: ANSWERED}, asked(2)),
    ],
    ids=["another step", "passed on", "loop in text", "tool loop", "own request", "own answer"],
)
def test_a_chain_of_model_calls_is_one_turn(recorded, last):
    first = [call()] if call() in last else [text("assistant", DRAFT)]
    spans = span(1, "invoke_workflow", recorded, time=(0, 9)), chat(2, ASKED, first), chat(3, last, ANSWERED)
    assert pairs(*spans) == [(QUESTION, ANSWER)]


@pytest.mark.parametrize("ending", [[call()], [call(), result()]], ids=["pause", "tool's answer"])
def test_another_agents_request_after_a_tool_is_no_handoff(ending):
    first = agent(asked(1), ending, number=2, parent=1)
    found = pairs(ROOTS["plain"], first, *turn(2, name="billing"))
    assert found == [("Question 1?", "shipped" if ending[1:] else ""), ("Question 2?", "Answer 2.")]


@pytest.mark.parametrize(
    "given", ["The request in full, number {}", "A first draft of the answer, number {}"]
)
def test_concurrent_pipelines_are_a_turn_each(given):
    request, draft = "The request in full, number {}", "A first draft of the answer, number {}"
    spans = [ROOTS["plain"]]
    for n in (1, 2, 3):
        writing = [text("user", request.format(n))], [text("assistant", draft.format(n))]
        spans.append(agent(*writing, number=10 + n, name="writer", parent=1, time=(n, n + 5)))
        editing = [text("user", given.format(n))], answered(n)
        spans.append(agent(*editing, number=20 + n, name="editor", parent=1, time=(10 + n, 15 + n)))
    assert pairs(*spans) == [(request.format(n), f"Answer {n}.") for n in (1, 2, 3)]
