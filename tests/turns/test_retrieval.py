"""Passages reach every judge, however the application retrieved them."""

import json

import pytest

from otel_eval_forwarder.judging.local.prompts import NotApplicableError, built_in_prompt, rubric_prompt
from otel_eval_forwarder.judging.rubrics import Rubric
from otel_eval_forwarder.results.transcript import transcript
from otel_eval_forwarder.turns.judged import CUT_MARK
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import LEFT_OUT, judged_copy
from otel_eval_forwarder.turns.row_formats import agent_row, chat_row, evaluation_row
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    INPUT,
    QUESTION,
    TRACE_ID,
    Structured,
    agent,
    attributes_of,
    call,
    chat,
    copy_of,
    result,
    span,
    span_id,
    spans_of,
    text,
    tool,
    turn_of,
)
from tests.turns.retrievals import BELFRY, CHAINS, PASSAGES

NOTE, OTHER_NOTE = "Order 7 left the depot on Monday.", "Parcels to the islands take a week."
DOCUMENTS = [{"page_content": NOTE, "metadata": {"page": 3}}, {"page_content": OTHER_NOTE}]
KIND = "openinference.span.kind"


def retriever(attributes, number=2, parent=1, **fields):
    return span(number, None, attributes, parent=parent, **fields)


def groundedness(turn):
    return built_in_prompt("groundedness", agent_row(turn)).messages[-1]["content"].rpartition("CONTEXT: ")[2]


@pytest.mark.parametrize("name", CHAINS)
def test_a_real_application_s_passages_are_the_context_of_groundedness_and_reach_a_rubric(name):
    rules = Rules(delivering=True, model_calls_as_turns=True)
    (only,) = read_turns(TRACE_ID, CHAINS[name], rules)
    assert (only.summary.agent, only.summary.user_text, only.summary.answer) == ("guide", *BELFRY)
    turn = reopen(TRACE_ID, CHAINS[name], model_calls=True).turn()
    context = groundedness(turn).partition("QUERY: ")[0]
    rubric = rubric_prompt(Rubric("kind", "It is kind."), agent_row(turn)).messages[0]["content"]
    assert [(context.count(passage), rubric.count(passage)) for passage in PASSAGES] == [(1, 1)] * 2
    others = spans_of(judged_copy(TRACE_ID, CHAINS[name], rules))
    unprotected = [a for span in others for a in span.attributes if not a.key.startswith("gen_ai.")]
    assert "belfry" not in str([*unprotected, *(span.events for span in others)])


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "gen_ai.operation.name": "retrieval",
            "gen_ai.retrieval.documents": Structured([{"id": "a", "content": NOTE}, {"text": OTHER_NOTE}]),
        },
        {KIND: "RETRIEVER"}
        | {f"retrieval.documents.{n}.document.content": text for n, text in enumerate((NOTE, OTHER_NOTE))},
        {KIND: "RETRIEVER", "output.value": [{"node": {"text": NOTE}, "score": 0.5}, OTHER_NOTE]},
        {"langfuse.observation.type": "retriever", "langfuse.observation.output": DOCUMENTS},
        {"langsmith.span.kind": "retriever", "gen_ai.completion": {"documents": DOCUMENTS}},
        {"mlflow.spanType": '"RETRIEVER"', "mlflow.spanOutputs": DOCUMENTS},
        {
            "traceloop.span.kind": "task",
            "gen_ai.operation.name": "vector_db_retrieve",
            "traceloop.entity.output": {"documents": DOCUMENTS, "count": 2},
        },
    ],
)
def test_each_dialect_s_retriever_gives_passages(attributes):
    assert turn_of(agent(), retriever(attributes)).passages == (NOTE, OTHER_NOTE)


def test_a_vector_store_s_matches_are_passages_and_are_not_delivered_as_events():
    found = retriever(
        {"db.system": "chroma"},
        events=[("db.query.result", {"db.query.result.id": "a", "db.query.result.document": NOTE})],
    )
    assert turn_of(agent(), found).passages == (NOTE,)
    assert [span.events for span in spans_of(copy_of(agent(), found)) if span.events] == []


def documents(*texts):
    return {
        "gen_ai.operation.name": "retrieval",
        "gen_ai.retrieval.documents": [{"content": t} for t in texts],
    }


@pytest.mark.parametrize(
    ("spans", "passages"),
    [
        ([span(9), retriever(documents(NOTE), 1, 9), agent(number=2, parent=9)], (NOTE,)),
        ([agent(), retriever(documents(NOTE)), retriever(documents(NOTE, OTHER_NOTE), 3, 2)], (NOTE,)),
        (
            [
                agent(),
                retriever(documents(NOTE, OTHER_NOTE)),
                retriever({KIND: "RERANKER", "reranker.output_documents.0.document.content": NOTE}, 3),
            ],
            (NOTE,),
        ),
        ([agent(), tool(2, response=NOTE), retriever(documents(OTHER_NOTE), 3, 2)], ()),
        ([agent(), retriever({"gen_ai.retrieval.documents": [{"id": "a", "score": 0.9}]})], ()),
        ([agent(), retriever(documents("[REDACTED]"))], ()),
    ],
    ids=["before the agent", "filtered", "reranked", "inside a tool", "only IDs", "withheld"],
)
def test_the_passages_are_those_that_were_handed_on(spans, passages):
    assert turn_of(*spans).passages == passages


def user(content):
    return text("user", content)


PROMPTS = {
    "before": [user(f"Notes:\n{NOTE}\n\nQuestion: {QUESTION}")],
    "after": [user(f"{QUESTION}\n\n{NOTE}")],
    "reworded": [user(f"Context:\n{NOTE}\n\nQuestion: Where is order 7 at present?")],
    "reworded in Finnish": [user(f"{NOTE}\nKysymys: Missä tilaus 7 on?")],
    "reworded, with no label": [user(f"{NOTE}\n\nwhere is my order")],
    "before a reworded request": [user(f"Context: {NOTE}"), user("Where is order 7 at present?")],
    "an earlier message": [user(f"Context: {NOTE}"), *ASKED],
    "a later message": [*ASKED, user(f"<documents>{NOTE}</documents>")],
    "a later system message": [text("system", "Be brief."), *ASKED, text("system", NOTE)],
    "the system message": [text("system", f"Answer from this: {NOTE}"), *ASKED],
    "a document block": [
        {
            "role": "user",
            "content": [
                {"type": "document", "source": {"type": "text", "data": NOTE}},
                {"type": "text", "text": QUESTION},
            ],
        }
    ],
}


@pytest.mark.parametrize("shape", PROMPTS)
def test_a_passage_in_the_model_s_prompt_reaches_every_row_the_page_and_the_delivered_query(shape):
    spans = agent(), chat(2, PROMPTS[shape], ANSWERED)
    turn = turn_of(*spans)
    assert turn.user_text == QUESTION
    assert groundedness(turn).partition("QUERY: ")[0].count(NOTE) == 1
    assert NOTE in evaluation_row(turn)["context"]
    assert NOTE in chat_row(turn)["messages"][0]["content"]
    assert any(NOTE in line.text for line in transcript(turn))
    delivered = json.loads(attributes_of(copy_of(*spans), span_id(1))[INPUT])
    assert (NOTE in str(delivered[-2]), delivered[-2]["role"], delivered[-1]["parts"][-1]) == (
        True,
        "user",
        ASKED[0]["parts"][0],
    )


@pytest.mark.parametrize(
    "inputs",
    [
        PROMPTS["before"],
        PROMPTS["reworded in Finnish"],
        [user(f"Kontext: {NOTE} Wo ist meine Bestellung?")],
        [user(f"Documents: {NOTE}"), text("assistant", "I have read them."), *ASKED],
    ],
)
def test_a_request_that_was_recorded_with_its_template_is_context(inputs):
    assert NOTE in agent_row(turn_of(agent(inputs)))["context"]


def test_the_instructions_are_those_of_the_call_that_answered_and_history_survives_a_template():
    earlier = [user("I ordered a lamp."), text("assistant", "Good choice.")]
    turn = turn_of(
        agent(),
        chat(
            2,
            [text("system", "Reword it, and do not answer."), *ASKED],
            [text("assistant", "Where is the lamp?")],
        ),
        chat(3, [text("system", "Be brief."), *earlier, *PROMPTS["before"]], ANSWERED),
        chat(4, [text("system", "Say whether this is safe."), user(ANSWER)], [text("assistant", "safe")]),
    )
    assert (turn.instructions, turn.passages) == ("Be brief.", (f"Notes:\n{NOTE}",))
    assert [message.text for message in turn.history] == ["I ordered a lamp.", "Good choice."]


@pytest.mark.parametrize(
    ("instructions", "counts"),
    [
        ("Answer from these notes.\nOnly members may return a lamp.", True),
        ("Use this context: Never return a lamp unboxed.", True),
        ("あなたは店員です。返品は三十日以内です。", True),
        ("Answer from the context.\nBe brief.", False),
        ("Use this context:\n", False),
        ("Du bist ein hilfreicher Assistent. Antworte knapp.", False),
        ("あなたは親切なアシスタントです。", False),
    ],
)
def test_instructions_are_context_if_they_hold_more_than_orders(instructions, counts):
    assert bool(agent_row(turn_of(agent([text("system", instructions), *ASKED])))["context"]) == counts


@pytest.mark.parametrize(
    ("returned", "passages"), [(None, (NOTE, OTHER_NOTE)), ("Order 7 is on its way", ())]
)
def test_a_retriever_inside_a_tool_counts_only_if_the_tool_s_result_was_not_recorded(returned, passages):
    retriever = span(3, "retrieval", {"gen_ai.retrieval.documents": DOCUMENTS}, parent=2)
    assert turn_of(agent(), tool(2, response=returned), retriever).passages == passages


def test_an_earlier_turn_s_tool_result_is_context():
    assert NOTE in groundedness(turn_of(agent([user("Hi"), call(), result(NOTE), *ANSWERED, *ASKED])))


HOSTED_SEARCH = {"role": "assistant", "parts": [{"type": "web_search_call", "action": {"query": "order 7"}}]}


@pytest.mark.parametrize(
    "spans",
    [
        [agent()],
        [agent([text("system", "You are a helpful assistant. Be brief."), user("Hi"), *ANSWERED, *ASKED])],
        [agent(), chat(2, [user(f"Answer in one line.\nQuestion: {QUESTION}\nAnswer:")], ANSWERED)],
        [agent([text("system", NOTE), *ASKED], [HOSTED_SEARCH, *ANSWERED])],
    ],
    ids=["bare", "orders only", "a template without passages", "a search without results"],
)
def test_groundedness_is_not_bought_without_the_evidence(spans):
    with pytest.raises(NotApplicableError):
        groundedness(turn_of(*spans))


def test_groundedness_judges_a_tool_named_web_search_by_its_result():
    assert NOTE in groundedness(turn_of(agent(ASKED, [call("web_search"), result(NOTE), *ANSWERED])))


@pytest.mark.parametrize("groundedness", [False, True])
def test_long_instructions_are_delivered_twice_only_for_groundedness(groundedness):
    copy = copy_of(agent([text("system", "Rule 1 holds. " * 100 + NOTE), *ASKED]), groundedness=groundedness)
    assert attributes_of(copy, span_id(1))[INPUT].count(NOTE) == 1 + groundedness


def test_passages_that_do_not_fit_are_cut_and_the_judge_is_told():
    many = documents(*(f"Passage {n}. " + "word " * 400 for n in range(20)))
    written = attributes_of(copy_of(agent(), retriever(many), max_content=20_000), span_id(1))
    assert len(written[INPUT]) <= 20_000
    assert (written[LEFT_OUT], written[INPUT].count(CUT_MARK)) == ("parts of the passages", 19)
    assert "parts of the passages" in written[INPUT]
