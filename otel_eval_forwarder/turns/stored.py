"""Reads a turn back from the bundle that was stored of it, and writes a bundle for a turn that has none."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SentSpan
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from otel_eval_forwarder.memory import turn_for
from otel_eval_forwarder.otlp.bundles import unpack, unpacked_size
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.records.v1.turn_pb2 import TurnMark
from otel_eval_forwarder.turns.boundaries import split_into_turns
from otel_eval_forwarder.turns.dialects import DIALECTS, may_matter
from otel_eval_forwarder.turns.dialects.conventions import (
    AGENT_NAME,
    DEFINITIONS,
    DOCUMENTS,
    INPUT,
    INSTRUCTIONS,
    INVOKE_AGENT,
    OPERATION,
    OUTPUT,
)
from otel_eval_forwarder.turns.dialects.span import Span
from otel_eval_forwarder.turns.evidence import full_turn
from otel_eval_forwarder.turns.extraction import TurnSpans, extract_turn
from otel_eval_forwarder.turns.grounding import brings_material, not_in
from otel_eval_forwarder.turns.judged import in_words, recorded, result_or_error
from otel_eval_forwarder.turns.messages import (
    MEDIA,
    Message,
    Other,
    Part,
    ToolCall,
    ToolResult,
    Turn,
    results_in,
)
from otel_eval_forwarder.turns.reader import summarize, summarize_turnless
from otel_eval_forwarder.turns.summary import Rules, Summary
from otel_eval_forwarder.turns.trace import Trace, load
from otel_eval_forwarder.turns.values import UnreadableError, as_text

_WHOLE = "eval_forwarder.whole_conversation"


class StoredTurn(msgspec.Struct, frozen=True, gc=False):
    turn_id: bytes
    trace: Trace
    turns: list[TurnSpans]
    """The spans of each turn in the bundle. The first is the stored turn."""
    many_turns: bool

    def summary(self, rules: Rules) -> Summary:
        trace = self.trace
        if not self.turns:
            return summarize_turnless(trace, rules)
        own, first, spans = self.turns[0], self.turn_id == trace.id, trace.spans.values()
        return summarize(
            trace, own, extract_turn(trace, own), spans, rules, first=first, many=self.many_turns
        )

    def turn(self) -> Turn | None:
        turn = full_turn(self.trace, self.turns[0]) if self.turns else None
        is_whole = turn and self.turns[0].agents[0].text(_WHOLE)
        return msgspec.structs.replace(turn, is_whole=True) if turn and is_whole else turn

    def has_passages_in_place(self) -> bool:
        """Whether the agent spans' messages, as they were sent, hold every passage."""
        turn, said = self.turn(), "\n".join(message.text for message in self._in_place())
        return turn is not None and not not_in(said, turn.passages)

    def has_context_in_place(self) -> bool:
        """Whether those messages give groundedness its context, though it drops system messages."""
        turn, sent = self.turn(), self._in_place()
        said = "\n".join(message.text for message in sent if message.role != "system")
        if turn is None or not_in(said, turn.passages) or len(results_in(sent)) < len(turn.results):
            return False
        return bool(turn.passages or results_in(sent)) or brings_material(turn.user_text)

    def _in_place(self) -> list[Message]:
        sent: list[Message] = []
        for span in self.trace.agents:
            with suppress(UnreadableError):
                sent += [m for some, in_place in (span.inputs(), span.outputs()) if in_place for m in some]
        return sent


def trace_id_of(turn_id: bytes, bundle: bytes) -> bytes:
    return _mark(bundle).trace_id or turn_id


def _mark(bundle: bytes) -> TurnMark.Turn:
    try:
        return TurnMark.FromString(bundle).turn
    except DecodeError:
        return TurnMark.Turn()


def reopen(turn_id: bytes, bundle: bytes, *, model_calls: bool) -> StoredTurn:
    """A bundle without a mark is a whole trace, and stands for its first turn."""
    mark = _mark(bundle)
    trace = load(mark.trace_id or turn_id, bundle)
    agents, wrappers = (
        [trace.spans[i] for i in ids if i in trace.spans] for ids in (mark.agents, mark.wrappers)
    )
    if agents:
        return StoredTurn(turn_id, trace, [TurnSpans(agents, wrappers)], many_turns=True)
    turns = split_into_turns(trace, model_calls=False) or split_into_turns(trace, model_calls=model_calls)
    return StoredTurn(turn_id, trace, turns, many_turns=False)


def read_stored(turn_id: bytes, packed: bytes, rules: Rules) -> Summary:
    with turn_for(unpacked_size(packed)):
        return reopen(turn_id, unpack(packed), model_calls=rules.model_calls_as_turns).summary(rules)


def stored_turn(turn_id: bytes, packed: bytes) -> Turn | None:
    """The whole turn, or None if it has neither a readable request nor an error."""
    with turn_for(unpacked_size(packed)):
        return reopen(turn_id, unpack(packed), model_calls=True).turn()


def write_turn(
    turn: Turn, trace_id: bytes, agent: str, at: float = 0, more: Iterable[tuple[str, str]] = ()
) -> bytes:
    """A bundle, not yet packed, that reads back as this turn of this agent, at that time.

    `more` are further attributes, whose names may repeat.
    """
    response = recorded(turn.response)
    if turn.reply and turn.reply not in response[-1:]:
        response.append(turn.reply)
    attributes = {
        OPERATION: INVOKE_AGENT,
        AGENT_NAME: agent,
        INSTRUCTIONS: as_text([{"type": "text", "content": turn.instructions}]),
        INPUT: written_messages([*recorded(turn.history), turn.request]),
        OUTPUT: written_messages(response),
        DEFINITIONS: as_text(turn.definitions),
        DOCUMENTS: as_text([{"content": passage} for passage in turn.passages]),
    } | ({_WHOLE: "true"} if turn.is_whole else {})
    span = SentSpan(
        trace_id=trace_id,
        span_id=trace_id[:8],
        name=f"{INVOKE_AGENT} {agent}",
        start_time_unix_nano=int(at * 1e9),
        end_time_unix_nano=int(at * 1e9),
        attributes=[
            KeyValue(key=key, value=AnyValue(string_value=text)) for key, text in (*attributes.items(), *more)
        ],
        status=Status(code=Status.STATUS_CODE_ERROR, message=turn.error) if turn.error else None,
    )
    bundle = Bundle()
    bundle.spans.add().scopes.add(items=[span.SerializeToString()])
    return bundle.SerializeToString()


def written_messages(messages: Iterable[Message]) -> str:
    """Messages as the conventions spell them. An attachment is only named, since evaluators raise on one."""
    return as_text(
        [
            {
                "role": message.role,
                "parts": [
                    _part(p) for p in message.parts if not isinstance(p, Other) or p.fields["type"] in MEDIA
                ],
            }
            | ({"finish_reason": message.finish_reason} if message.finish_reason else {})
            for message in messages
        ]
    )


def _part(part: Part) -> dict[str, Any]:
    match part:
        case ToolCall(call_id, name, arguments):
            return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
        case ToolResult(call_id):
            return {"type": "tool_call_response", "id": call_id, "response": result_or_error(part)}
    return {"type": "text", "content": in_words(part)}


def _keys(general: str, names: Iterable[str]) -> re.Pattern[bytes]:
    """A pattern of every dialect's names, since one library's attribute may be set on another's span."""
    return re.compile(f"(?:{'|'.join([general, *map(re.escape, set(names))])})".encode())


_USER = _keys(r"[uU]ser[._]?[iI][dD]", (name for one in DIALECTS for name in one.USERS))
_SESSION = _keys(  # `thread.id` is the operating system's.
    r"(?:(?:session|conversation)[._]?|thread_?)[iI][dD]", (name for one in DIALECTS for name in one.SESSIONS)
)


def users_in(trace_id: bytes, bundle: bytes) -> set[str]:
    """Every user that a bundle names. A turn's summary has only one."""
    return {*(span.user() for span in _read(trace_id, bundle)), *_values(bundle, _USER)} - {""}


def conversations_in(trace_id: bytes, bundle: bytes) -> set[str]:
    return {*(span.session() for span in _read(trace_id, bundle)), *_values(bundle, _SESSION)} - {""}


def _read(trace_id: bytes, bundle: bytes) -> list[Span]:
    return list(load(trace_id, bundle).spans.values()) if may_matter(bundle) else []


def _values(bundle: bytes, key: re.Pattern[bytes]) -> Iterator[str]:
    """The values of the attributes whose names end so, on any span, event, log record or resource."""
    if not key.search(bundle):
        return
    groups = Bundle.FromString(bundle)
    for kind, some in ((SentSpan, groups.spans), (LogRecord, groups.logs)):
        for group in some:
            items = [kind.FromString(item) for scope in group.scopes for item in scope.items]
            events = (event for item in items for event in getattr(item, "events", ()))
            for holder in (_resource(group.resource), *items, *events):
                for one in holder.attributes:
                    if any(match.end() == len(match.string) for match in key.finditer(one.key.encode())):
                        is_number = one.value.HasField("int_value")
                        yield (
                            str(one.value.int_value)
                            if is_number
                            else one.value.string_value.strip().strip('"')
                        )


def _resource(data: bytes) -> Resource:
    try:
        return Resource.FromString(data)
    except DecodeError:  # The relay queues exports as they were sent.
        return Resource()
