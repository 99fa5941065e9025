"""Every valid recorded turn, and the item that each of Foundry's two roads makes of it."""

import json
from dataclasses import dataclass

from otel_eval_forwarder.appinsights.spans import outgoing
from otel_eval_forwarder.judging.foundry import runs
from otel_eval_forwarder.judging.judge import Subject
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.stored import stored_turn
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.values import MAX_CONTENT
from tests.turns import captures
from tests.turns.builders import TRACE_ID, agent, bundle, call, result, text
from tests.turns.instrumentations import RECORDINGS
from tests.turns.retrievals import BELFRY, CHAINS, PASSAGES
from tests.turns.test_cases import sent

RULES = Rules(delivering=True, model_calls_as_turns=True, groundedness=True)
CASES = captures.FOLDER.with_name("cases")


@dataclass(frozen=True)
class Recorded:
    """The fields after `bundle` come from the recording's own account, not from the product."""

    name: str
    trace_id: bytes
    bundle: bytes
    request: str
    answer: str
    tools: list
    passages: tuple = ()
    earlier: tuple = ()
    """What was said before the request."""

    def __str__(self):
        return self.name

    @property
    def turn(self):
        return stored_turn(self.trace_id, pack(self.bundle))

    @property
    def subject(self):
        return Subject(self.trace_id.hex(), "support", lambda: pack(self.bundle), self.trace_id.hex())

    @property
    def is_valid(self):
        return read_turns(self.trace_id, self.bundle, RULES)[0].summary.outcome == "eligible"


def _recorded():
    for each in [*captures.VALID, *RECORDINGS.values()]:
        told = each.expected
        if told["final_answer"] and each.scenario != "no_content":
            account = told["user_text"], told["final_answer"], told["tool_names"]
            yield Recorded(str(each), each.trace_id, each.whole, *account)
    for name, told in json.loads((CASES / "expected.json").read_text(encoding="utf-8")).items():
        if told["outcome"] == "valid":
            account = told["user_text"], told.get("answer", ""), told.get("tools", [])
            earlier = told["judge_sees"] if name == "compacted-history.json" else []
            yield Recorded(
                name, TRACE_ID, sent(name), *account, [told["passage"]] if "passage" in told else [], earlier
            )
    for name, chain in CHAINS.items():
        yield Recorded(name, TRACE_ID, chain, *BELFRY, [], [] if "monocle" in name else PASSAGES)
    said = "Cancel order 7741", "Shall I cancel it?"
    history = [text("system", "Be brief."), text("user", said[0]), text("assistant", said[1])]
    follow_up = agent(
        [*history, text("user", "Yes please")],
        [call("cancel"), result("cancelled"), text("assistant", "Done.")],
    )
    yield Recorded("a follow-up", TRACE_ID, bundle(follow_up), "Yes please", "Done.", ["cancel"], [], said)


RECORDED = list(_recorded())


def inline_item(recorded):
    return json.loads(runs._encoded(recorded.subject, recorded.subject.row()))


def trace_item(recorded):
    """As Microsoft documents it: one item for each `invoke_agent` span, from three of its attributes.

    The conventions' parts are renamed to the evaluators' and nothing is mended, since Foundry may not.
    """
    delivered = outgoing(judged_copy(recorded.trace_id, recorded.bundle, RULES), MAX_CONTENT)
    spans = [each.span.attributes for each in delivered]
    (span,) = [each for each in spans if each.get("gen_ai.operation.name") == "invoke_agent"]
    inputs, outputs, definitions = (
        json.loads(span.get(f"gen_ai.{name}", "[]"))
        for name in ("input.messages", "output.messages", "tool.definitions")
    )
    response = _messages([each for each in inputs if each["role"] in ("assistant", "tool")] + outputs)
    return {
        "query": _messages([each for each in inputs if each["role"] in ("user", "system")]),
        "response": response,
        "tool_calls": [part for each in response for part in each["content"] if part["type"] == "tool_call"],
        "tool_definitions": definitions,
    }


def _messages(messages):
    converted = []
    for message in messages:
        if message["role"] == "tool":
            converted += [
                {"role": "tool", "tool_call_id": p.get("id"), "content": [_part(p)]} for p in message["parts"]
            ]
        else:
            converted.append({"role": message["role"], "content": list(map(_part, message["parts"]))})
    return converted


def _part(part):
    match part["type"]:
        case "text":
            return {"type": "text", "text": part["content"]}
        case "tool_call":
            call = {
                "tool_call_id": part.get("id"),
                "name": part.get("name"),
                "arguments": part.get("arguments"),
            }
            return {"type": "tool_call", **call}
        case "tool_call_response":
            return {"type": "tool_result", "tool_result": part["response"]}
    return part
