"""Agent traffic made from public corpora, and its OTLP encoding. docs/benchmarks.md lists the corpora.

To write a file for `sample`: python -m benchmarks.traffic --corpora DIR banking77 5000 out.pb
"""

import argparse
import gzip
import json
import random
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

EPOCH = 1_790_002_800  # On the hour.
SYSTEM_PROMPT = "You are a support agent. Use the tools, follow the policy and be brief. " * 9
ANSWER = "I have looked into this and here is what you can do next. " * 6
TEMPLATE = (
    "You are helping a signed-in customer of our service. Answer briefly, follow the policy "
    "handbook, never reveal internal notes, and escalate to a human when unsure.\n"
    "Visit: {visit}\nTime: {time}\nOrder: {order}\nCustomer message: {text}\n"
    "Reply in the customer's language."
)
_SKEW = 1.2  # Zipf's exponent.
_JUNK_SHARE = 0.03

Corpus = dict[str, list[str]]
"""The texts of each topic."""
Message = dict[str, Any]


@dataclass(frozen=True)
class Request:
    trace_id: str
    text: str
    topic: str | None
    """What a pick is scored by. It is never sent, and junk has none."""
    earlier: tuple[str, ...] = ()
    """The conversation so far: the user and the agent in turn."""
    tools: tuple[str, ...] = ()
    tool_error: bool = False
    """Whether the last tool call failed."""


def load_corpus(corpora: Path, name: str) -> Corpus:
    corpus: Corpus = {}
    with (corpora / f"{name}.jsonl").open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            corpus.setdefault(row["topic"], []).append(row["text"])
    return corpus


def request(text: str, topic: str | None, rng: random.Random) -> Request:
    return Request(rng.randbytes(16).hex(), text, topic)


def skewed(corpus: Corpus, count: int, rng: random.Random) -> list[Request]:
    """A few topics make up most of the traffic, and texts repeat."""
    ranked = rng.sample(sorted(corpus), len(corpus))
    topics = rng.choices(ranked, [rank**-_SKEW for rank, _ in enumerate(ranked, 1)], k=count)
    return [request(rng.choice(corpus[topic]), topic, rng) for topic in topics]


def templated(requests: list[Request], rng: random.Random, template: str = TEMPLATE) -> list[Request]:
    """Each text within an application's prompt, beside IDs and a time of its own."""
    wrapped = []
    for one in requests:
        moment = datetime.fromtimestamp(EPOCH + rng.randrange(2_000_000), UTC)
        visit, order = uuid.UUID(bytes=rng.randbytes(16)), rng.randrange(10**6, 10**7)
        text = template.format(visit=visit, time=f"{moment:%Y-%m-%dT%H:%M:%SZ}", order=order, text=one.text)
        wrapped.append(replace(one, text=text))
    return wrapped


def junk_text(rng: random.Random) -> str:
    """Keyboard mash half of the time, and otherwise a pasted hash or number."""
    mash = "".join(rng.choices("asdfghjklqwe", k=rng.randrange(4, 14)))
    return rng.choice([rng.randbytes(12).hex(), str(rng.randrange(10**9)), mash, mash])


def with_junk(
    requests: list[Request], rng: random.Random, make: Callable[[random.Random], str] = junk_text
) -> list[Request]:
    return [request(make(rng), None, rng) if rng.random() < _JUNK_SHARE else one for one in requests]


def encode(timed: Iterable[tuple[Request, float]], agent: str = "support", children: bool = False) -> bytes:
    """One export of requests, each with its end time. `children` adds two model calls and a tool call,
    which makes a trace about 5 KB."""
    return export(span for one, end in timed for span in _spans(one, end, agent, children))


@dataclass(frozen=True)
class Episode:
    """A recorded conversation."""

    system: list[Message]
    exchanges: list[list[Message]]
    """Each request that the agent answered, with its response."""
    succeeded: bool


def load_tau_bench(corpora: Path) -> dict[str, Episode]:
    """By conversation ID."""
    episodes = {}
    for episode in json.loads(gzip.decompress((corpora / "tau-bench-airline.json.gz").read_bytes())):
        messages = [_recorded(turn) for turn in episode["traj"]]
        asks = [place for place, message in enumerate(messages) if message["role"] == "user"]
        exchanges = [messages[ask:end] for ask, end in pairwise([*asks, len(messages)]) if end > ask + 1]
        name = f"task-{episode['task_id']}-trial-{episode['trial']}"
        episodes[name] = Episode(messages[: asks[0]], exchanges, episode["reward"] == 1)
    return episodes


def encode_tau_bench(corpora: Path, count: int, end: float) -> bytes:
    """The first so many recorded conversations, with a trace for each turn that the agent answered."""
    rng = random.Random(0)
    spans = []
    for name, episode in list(load_tau_bench(corpora).items())[:count]:
        history = episode.system
        for ask, *answer in episode.exchanges:
            attributes = _identity("airline") | {
                "gen_ai.conversation.id": name,
                "gen_ai.input.messages": [*history, ask],
                "gen_ai.output.messages": answer,
            }
            spans.append(_span(rng.randbytes(16), 0, "invoke_agent airline", end, attributes))
            history = [*history, ask, *answer]
    return export(spans)


def tool_run(
    trace_id: str, model: str, text: str, steps: list[dict[str, Any]], answer: str, end: float
) -> Span:
    """One recorded turn. Each step has a tool, its arguments and its result."""
    output = []
    for number, step in enumerate(steps):
        call = _call(str(number), step["tool"], step["arguments"])
        output += [{"role": "assistant", "parts": [call]}, _result(str(number), step["result"])]
    attributes = _identity("office") | {
        "gen_ai.request.model": model,
        "gen_ai.input.messages": [_text("user", text)],
        "gen_ai.output.messages": [*output, _text("assistant", answer)],
    }
    return _span(bytes.fromhex(trace_id), 0, "invoke_agent office", end, attributes)


def _spans(one: Request, end: float, agent: str, children: bool) -> list[Span]:
    said = [_text(("user", "assistant")[i % 2], text) for i, text in enumerate([*one.earlier, one.text])]
    calls = [
        message
        for number, tool in enumerate(one.tools)
        for message in (
            {"role": "assistant", "parts": [_call(str(number), tool, {})]},
            _result(str(number), "done"),
        )
    ]
    content = {
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-5-mini",
        "gen_ai.usage.input_tokens": 180,
        "gen_ai.usage.output_tokens": 75,
        "gen_ai.input.messages": [_text("system", SYSTEM_PROMPT), *said],
        "gen_ai.output.messages": [*calls, _text("assistant", ANSWER) | {"finish_reason": "stop"}],
    }
    steps: list[tuple[str, dict[str, Any]]] = [
        (f"execute_tool {tool}", {"gen_ai.tool.name": tool}) for tool in one.tools or ("lookup",) * children
    ]
    if children:
        steps = [("chat gpt-5-mini", content), *steps, ("chat gpt-5-mini", content)]
    trace_id = bytes.fromhex(one.trace_id)
    spans = [_span(trace_id, index, name, end, values) for index, (name, values) in enumerate(steps, 1)]
    if one.tool_error:
        spans[-1 - children].status.code = Status.STATUS_CODE_ERROR
    return [*spans, _span(trace_id, 0, f"invoke_agent {agent}", end, _identity(agent) | content)]


def _identity(agent: str) -> dict[str, Any]:
    return {"gen_ai.agent.id": f"{agent}:1", "gen_ai.agent.name": agent}


def _span(trace_id: bytes, index: int, name: str, end: float, attributes: dict[str, Any]) -> Span:
    """Index 0 is the root, and the parent of the others."""
    named = {"gen_ai.operation.name": name.split()[0]} | attributes
    return Span(
        trace_id=trace_id,
        span_id=trace_id[:7] + bytes([index + 1]),
        parent_span_id=trace_id[:7] + b"\x01" if index else b"",
        name=name,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=int((end - 0.5) * 1e9),
        end_time_unix_nano=int(end * 1e9),
        attributes=[_attribute(key, value) for key, value in named.items()],
    )


def _attribute(key: str, value: object) -> KeyValue:
    if isinstance(value, int):
        return KeyValue(key=key, value=AnyValue(int_value=value))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return KeyValue(key=key, value=AnyValue(string_value=text))


def export(spans: Iterable[Span]) -> bytes:
    resource_spans = ResourceSpans(scope_spans=[ScopeSpans(spans=spans)])
    resource_spans.resource.attributes.append(_attribute("service.name", "support-app"))
    return ExportTraceServiceRequest(resource_spans=[resource_spans]).SerializeToString()


def _text(role: str, text: str | None) -> Message:
    return {"role": role, "parts": [{"type": "text", "content": text}] if text else []}


def _call(call_id: str, name: str, arguments: object) -> Message:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def _result(call_id: str, response: str) -> Message:
    return {"role": "tool", "parts": [{"type": "tool_call_response", "id": call_id, "response": response}]}


def _recorded(turn: Message) -> Message:
    if turn["role"] == "tool":
        return _result(turn["tool_call_id"], turn["content"])
    message = _text(turn["role"], turn["content"])
    message["parts"] += [
        _call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in turn.get("tool_calls") or ()
    ]
    return message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=Path, required=True, help="The folder that holds the corpora.")
    parser.add_argument("name", choices=["banking77", "clinc150", "jsquad", "tau-bench"])
    parser.add_argument("count", type=int, help="Requests, or for tau-bench conversations.")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    if args.name == "tau-bench":
        args.out.write_bytes(encode_tau_bench(args.corpora, args.count, time.time()))
    else:
        requests = skewed(load_corpus(args.corpora, args.name), args.count, random.Random(0))
        args.out.write_bytes(encode(((one, time.time()) for one in requests), children=True))


if __name__ == "__main__":
    main()
