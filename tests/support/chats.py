"""Conversations for tests, with a trace for each turn."""

import json
from itertools import chain

from tests.support.traffic import sentence, span


def said(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def lookup(call_id, result="found"):
    call = {"type": "tool_call", "id": call_id, "name": "lookup", "arguments": {"key": call_id}}
    answer = {"type": "tool_call_response", "id": call_id, "response": result}
    return [{"role": "assistant", "parts": [call]}, {"role": "tool", "parts": [answer]}]


def exchange(name, place):
    """A request, a call, its result and an answer, each with words of its own."""
    key = f"{name}-{place}"
    request, answer = f"ask {key} {sentence(key)}", f"answer {key}."
    return [said("user", request), *lookup(f"call-{key}", f"result {key}"), said("assistant", answer)]


def turn(name, place, own=None, history=(), *, agent="support", attributes=(), at=1_700_000_000):
    """One turn of the conversation with that ID. Its trace has the number `name-place`."""
    request, *response = own or exchange(name, place)
    content = {
        "gen_ai.agent.name": agent,
        "gen_ai.conversation.id": name,
        "gen_ai.input.messages": json.dumps([*history, request]),
        "gen_ai.output.messages": json.dumps(response),
    }
    return span(
        f"{name}-{place}", f"invoke_agent {agent}", end=at + 10 * place, attributes=content | dict(attributes)
    )


def chat(name, exchanges=3, *, recall=0, system=(), **options):
    """A span for each exchange, or for so many. Each repeats up to `recall` earlier exchanges."""
    if isinstance(exchanges, int):
        exchanges = [exchange(name, place) for place in range(exchanges)]
    return [
        turn(name, place, own, [*system, *chain(*exchanges[max(0, place - recall) : place])], **options)
        for place, own in enumerate(exchanges)
    ]
