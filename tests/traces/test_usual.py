"""The short cut gives what the general reader gives, or nothing."""

import json
import random

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.traces.summary import Rules
from otel_eval_forwarder.traces.trace import is_complete, load
from otel_eval_forwarder.traces.usual import read_usual
from otel_eval_forwarder.traces.validation import read
from tests.traces import builders as b
from tests.traces.captures import CAPTURES

RULES = [
    Rules(),
    Rules(delivering=True),
    Rules(exclude_attributes=(("gen_ai.tool.name", "f*"), ("gen_ai.agent.version", "3"))),
    Rules(exclude_attributes=(("service.name", "sh?p"),)),
    Rules(deny_agents=("sup*",)),
    Rules(key_attributes=("service.name",)),
]
TEXTS = [
    "",
    " ",
    "[REDACTED]",
    " a\0b ",
    "é" * 64,
    "x" * 20_000,
    "Use the tool.",
    "Hm.\n\nFix the errors and try again.",
]
TEXTS += ["ResponseFunctionToolCall(name='f', arguments='{')", None, 7, "x" * 127, "y" * 62]


def agrees(trace_id, bundle, rules):
    """Whether the short cut applied."""
    if quick := read_usual(trace_id, bundle, rules):
        trace = load(trace_id, bundle)
        assert quick == read(trace, rules)
        assert is_complete(trace)
    return quick is not None


class Dice(random.Random):
    def mostly(self, usual, *others):
        return usual if self.random() < 0.93 else self.choice(others)

    def text(self, role):
        said = b.text(
            self.mostly(role, "user", "Human", "tool", "system"),
            self.mostly(f"Text {self.randrange(4)}", *TEXTS),
        )
        return self.mostly(
            said, said | {"parts": said["parts"] * 2}, said | {"parts": []}, {"role": role, "content": "Hi"}
        )

    def exchange(self):
        deep = json.loads("[" * 210 + "]" * 210)
        name, call_id = (
            self.mostly(self.choice("fg"), " f ", "", None, "(merged tools)"),
            self.choice(["1", "2", None]),
        )
        arguments = self.mostly(None, '{"a": 1}', "{", " ", "[REDACTED]", json.dumps(deep), {"a": deep})
        asked = b.call(name, arguments, call_id)
        answered = b.result(
            self.mostly("ok", {"a": 1}, deep), call_id, self.mostly("tool", "user", "assistant")
        )
        return self.mostly([asked, answered], [answered], [asked], [asked, answered, self.text("assistant")])

    def messages(self, *groups):
        messages = [
            message for group in groups for _ in range(self.choice([0, 0, 1, 2])) for message in group()
        ]
        return messages * self.mostly(1, 9)

    def written(self, messages):
        return self.mostly(
            messages, None, json.dumps(messages)[:-3], b.Structured(b.ASKED), [], messages[:-1]
        )

    def how(self, parent):
        return {
            "parent": self.mostly(parent, 0, 2, 3, 9, 99),
            "time": (self.randrange(3), self.randrange(3, 6)),
            "status": self.mostly(self.choice([None, Status(code=1)]), b.FAILED),
        }

    def trace(self):
        def turn():
            return [self.text("user"), *self.messages(self.exchange), self.text("assistant")]

        inputs = [*self.messages(lambda: [self.text("system")], turn), self.text("user")]
        outputs = [*self.messages(self.exchange), self.text("assistant")]
        extra = self.choice(
            [{}, {"gen_ai.conversation.id": self.mostly("c\n", 5, "")}, {"gen_ai.agent.id": "support:2"}]
        )
        extra |= self.mostly(
            {}, {"gen_ai.agent.version": 3}, {"error.type": ""}, {b.DEFINITIONS: "[{"}, {b.DEFINITIONS: []}
        )
        root = self.choice([0, 9])
        spans = [
            b.agent(
                self.written(inputs),
                self.written(outputs),
                extra,
                name=self.mostly("support", " ", None),
                **self.how(root),
            )
        ]
        spans += [b.span(9, self.mostly(None, "invoke_agent", "chat", "embeddings"), **self.how(0))] * bool(
            root
        )
        for number in range(2, 2 + self.randrange(4)):
            said = self.choice(
                [outputs, [self.text("assistant")], self.mostly(outputs, None, self.exchange())]
            )
            recorded = self.choice([(), (), ("{}",), (None, "ok"), ("[REDACTED]",)])
            chat = b.chat(self.mostly(number, 2), inputs, said and self.written(said), **self.how(1))
            spans.append(
                self.choice(
                    [chat, b.tool(number, self.mostly(self.choice("fg"), None, 5), *recorded, **self.how(1))]
                )
            )
        if self.random() < 0.3:
            for below in spans[1 + bool(root) :]:
                below.parent_span_id = self.choice([below.parent_span_id, b.span_id(8)])
            spans.append(b.span(8, **self.how(1)))
        self.shuffle(spans)
        return b.bundle(*spans, *self.mostly([], [b.log(1, "gen_ai.user.message", "Hi")]))


def test_on_made_up_traces():
    dice = Dice(0)
    taken = [agrees(b.TRACE_ID, dice.trace(), dice.choice([*RULES, *RULES[:3] * 3])) for _ in range(4_000)]
    assert 0.1 < sum(taken) / len(taken) < 0.9


@pytest.mark.parametrize("rules", RULES[:2])
def test_on_the_captures(rules):
    taken = [
        agrees(capture.trace_id, capture.bundle(Signal.TRACES) + logs, rules)
        for capture in CAPTURES.values()
        for logs in {b"", capture.bundle(Signal.LOGS)}
    ]
    assert any(taken)
