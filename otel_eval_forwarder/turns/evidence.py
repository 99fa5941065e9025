"""A turn with all that its judge needs: history, instructions, passages, tools and errors.

Sampling needs none of this, so it is looked for only in the turns that are judged or shown.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, TypeGuard

from msgspec.structs import replace

from otel_eval_forwarder.turns.dialects import Span, ToolExecution
from otel_eval_forwarder.turns.dialects.conventions import MODEL, RERANKER, TOOL
from otel_eval_forwarder.turns.dialects.payloads import passages_in
from otel_eval_forwarder.turns.extraction import TurnSpans, extract_turn, failure_of, speakers
from otel_eval_forwarder.turns.grounding import brings_material, states_facts
from otel_eval_forwarder.turns.messages import (
    COMPACTION,
    Message,
    Other,
    Part,
    Text,
    ToolCall,
    ToolResult,
    Turn,
    calls_in,
    last_reply,
    results_in,
)
from otel_eval_forwarder.turns.trace import Trace
from otel_eval_forwarder.turns.user_request import is_reminder, looks_supplied, own_words, request_index
from otel_eval_forwarder.turns.values import UnreadableError, as_text, first_of

_SUMMARY, _NOT_RECORDED = "[A summary, in place of the earlier conversation] ", "Its text was not recorded."
_LAST_LABEL = re.compile(r"\n[^\n]{0,30}:\Z")  # As in `Question:`, before the request in a template.
_MOST_PASSAGES = 256  # Passages that are looked for in a prompt, which keeps a huge turn linear.
_SHORTEST_PASSAGE = 20  # Characters. A shorter text is found in a prompt by chance.
_MATCHING: tuple[Callable[[ToolCall | ToolExecution], str], ...] = (
    lambda one: one.id,
    lambda one: as_text(one.arguments),
    lambda _: "any",
)


def error_of(span: Span) -> str:
    kind, message = span.error_type(), span.error_message()
    if message.startswith(kind):
        return message or "It failed, and recorded no error."
    return f"{kind}: {message}" if message else kind


def with_tool_spans(turn: Turn, work: list[Span]) -> list[Message]:
    """The response, with what only the tool spans show: further calls, results and failures."""
    spans = [span for span in work if span.kind is TOOL and span.tool_name()]
    if not spans:
        return list(turn.response)
    ran, unmatched = _spans_of_calls(calls_in(turn.response), spans)
    messages = _with_outcomes(turn.response, ran)
    extra = [message for span in unmatched for message in _call_of_unmatched_span(span)]
    end = len(messages) - bool(turn.reply and messages and messages[-1].text == turn.reply.text)
    return messages[:end] + extra + messages[end:]


def _spans_of_calls(calls: list[ToolCall], spans: list[Span]) -> tuple[list[Span | None], list[Span]]:
    """Each call's span, by ID, then by arguments, then in order, and the spans that match no call."""
    ran: list[Span | None] = [None] * len(calls)
    left = {span: span.tool_execution() for span in spans}
    for key in _MATCHING:
        waiting: defaultdict[tuple[str, str], deque[Span]] = defaultdict(deque)
        for span, execution in left.items():
            waiting[span.tool_name(), key(execution)].append(span)
        for place, call in enumerate(calls):
            if ran[place] is None and key(call) and (queue := waiting[call.name, key(call)]):
                ran[place] = span = queue.popleft()
                del left[span]
    return ran, list(left)


def _with_outcomes(response: tuple[Message, ...], ran: list[Span | None]) -> list[Message]:
    """Results are marked where their tool failed, and those that the messages lack follow their call."""
    spans = iter(ran)
    waiting: defaultdict[str, deque[tuple[int, Span | None]]] = defaultdict(deque)
    messages = []
    for place, message in enumerate(response):
        parts: list[Part] = []
        for part in message.parts:
            parts.append(part)
            if isinstance(part, ToolCall):
                waiting[part.id].append((place, next(spans)))
            elif (
                isinstance(part, ToolResult) and waiting[part.id] and (span := waiting[part.id].popleft()[1])
            ):
                # Without IDs, only their spans tell the results of parallel calls apart.
                own = None if part.id else span.tool_execution().result
                parts[-1] = _with_failure(part if own is None else replace(part, response=own), span)
        messages.append([replace(message, parts=tuple(parts))])
    for call_id, calls in waiting.items():
        for place, span in calls:
            messages[place] += _result(call_id, span) if span else []
    return [message for some in messages for message in some]


def _call_of_unmatched_span(span: Span) -> list[Message]:
    ran = span.tool_execution()
    recorded = ran.arguments is not None or ran.result is not None
    call = ToolCall(ran.id or span.id.hex(), span.tool_name(), ran.arguments, recorded=recorded)
    return [Message.of("assistant", [call]), *_result(call.id, span)]


def _result(call_id: str, span: Span) -> list[Message]:
    result = _with_failure(ToolResult(call_id, span.tool_execution().result), span)
    return [Message.of("tool", [result])] if result.failed or result.response is not None else []


def _with_failure(result: ToolResult, span: Span) -> ToolResult:
    if not span.failed:
        return result
    is_told_by_result = result.response is not None and not (span.error_type() or span.error_message())
    return replace(result, failed=True, error="" if is_told_by_result else error_of(span))


def full_turn(trace: Trace, turn_spans: TurnSpans) -> Turn | None:
    """The whole turn, or None if it has neither a readable request nor an error."""
    found = extract_turn(trace, turn_spans)
    turn = found.turn or Turn((), Message.of("user", []))
    failure = None if turn.reply else failure_of(turn_spans, found)
    if not turn.user_text and not failure:
        return None
    response = with_tool_spans(turn, found.work)
    # Where no tool's result was recorded, the retrievers inside the tools show what these found.
    silent_tools = [] if results_in(response) else [span for span in found.work if span.kind is TOOL]
    retrieved = _retrieved(trace, turn_spans, [*found.work, *trace.below(silent_tools)])
    spoken = speakers(found.work)
    acting = [turn_spans.agents[0], *_acting_spans(trace, spoken, turn.answer)]
    prompts = {span: _prompt(span, turn.user_text, retrieved) for span in (*acting, *spoken[:2])}
    added = list(
        dict.fromkeys(text for span in acting for text in prompts[span].added if text != turn.answer)
    )
    passages = [text for text in added if states_facts(text) and not is_reminder(text)]
    system = [text for span in acting for text in prompts[span].system]
    definitions: dict[str, dict[str, Any]] = {}
    for span in (*turn_spans.agents, *spoken, *(span for span in found.work if span.kind is TOOL)):
        with suppress(UnreadableError):
            for definition in span.definitions():
                definitions[definition["name"]] = definition | definitions.get(definition["name"], {})
    histories = (*(prompt.history for prompt in prompts.values()), _spoken_history(turn.history))
    return replace(
        turn,
        history=tuple(
            m for m in next(filter(None, histories), ()) if m.role != "user" or m.text not in added
        ),
        response=tuple(response),
        instructions=_merged_instructions([*system, *(text for text in added if text not in passages)]),
        definitions=tuple(definitions.values()),
        error=error_of(failure) if failure else "",
        passages=tuple(dict.fromkeys([*retrieved, *passages])),
    )


def _retrieved(trace: Trace, turn_spans: TurnSpans, work: list[Span]) -> list[str]:
    """The documents on the turn's spans, and on the retrievers that ran just before them.

    A reranker has the last word, and so has a retriever that filters what the ones below it found.
    """
    before = (span for agent in turn_spans.tops for span in trace.retrievers_before(agent))
    spans = (*before, *turn_spans.agents, *work)
    found = {span: texts for span in spans if span.kind is not TOOL and (texts := span.passages())}
    outer = [span for span in found if not any(above in found for above in trace.ancestors(span))]
    reranked = max((span.view.start for span in outer if span.kind is RERANKER), default=0)
    kept = (span for span in outer if span.kind is RERANKER or span.view.start >= reranked)
    return list(dict.fromkeys(text for span in kept for text in found[span]))


def _acting_spans(trace: Trace, spoken: list[Span], answer: str) -> list[Span]:
    """The model call that answered, the first if it called a tool, and the spans around and inside these.

    Other model calls are helpers with instructions of their own, which reword a question or check an answer.
    """
    calls = [span for span in spoken if span.kind is MODEL]
    if not calls:
        return spoken[:1]

    def share_of_answer(span: Span) -> int:
        said = reply.text if (reply := last_reply(_readable(span.outputs))) else ""
        return min(len(said), len(answer)) if said in answer or answer in said else 0

    chosen = {max(reversed(calls), key=share_of_answer)}
    if calls_in(_readable(calls[0].outputs)):
        chosen.add(calls[0])
    related = {*trace.below(chosen), *(above for span in chosen for above in trace.ancestors(span))}
    return [span for span in spoken if span in related]


def _readable(side: Callable[[], tuple[list[Message], bool]]) -> list[Message]:
    with suppress(UnreadableError):
        return side()[0]
    return []


class _Prompt(NamedTuple):
    """What one span was given beside the request. Many frameworks record it only on a model call."""

    system: list[str]
    history: tuple[Message, ...] = ()
    added: Sequence[str] = ()
    """What the application said in the user's name: a template around the request, passages and reminders."""


def _prompt(span: Span, request: str, retrieved: list[str]) -> _Prompt:
    inputs = _readable(span.inputs)
    system = [message.text for message in inputs if message.role == "system"]
    with suppress(UnreadableError):
        system.append(span.instructions())
    last = request_index(inputs)
    earlier = (i for i in range(last - 1, -1, -1) if inputs[i].role == "user" and inputs[i].text == request)
    index = last if last < 0 or request in inputs[last].text else next(earlier, -1)
    if last < 0:
        return _Prompt(system)
    is_reworded = index < 0
    start = index = last if is_reworded else index
    while start and _is_material(inputs[start - 1]):
        start -= 1
    own, supplied = own_words(inputs[index])
    if is_reworded:
        has_sections = "\n" in own.text or own.text.startswith("{")
        template = own.text if brings_material(own.text) or (has_sections and states_facts(own.text)) else ""
    else:
        before, _, after = _without_passages(own.text, retrieved).rpartition(request or own.text or " ")
        template = "" if own.text == request else _LAST_LABEL.sub("", before.rstrip()) + after
    beside = takewhile(lambda message: message.role != "assistant", inputs[index + 1 :])
    added = [
        *(message.text for message in inputs[start:index]),
        *supplied,
        template,
        *(message.text for message in beside if message.role == "user"),
        *(message.text for message in inputs[index + 1 :] if message.role == "passage"),
        *(text for message in inputs[start:] for part in message.parts for text in _document(part)),
    ]
    summaries = [replace(inputs[index], parts=(part,)) for part in own.parts if _is_summary(part)]
    texts = (_without_passages(text, retrieved).strip() for text in added)
    history = () if is_reworded else _spoken_history([*inputs[:start], *summaries])
    return _Prompt(system, history, list(filter(None, texts)))


def _is_material(message: Message) -> bool:
    """Whether a message just before the request is the application's, and no earlier one of the user's."""
    text = message.text
    if message.role != "user":
        return message.role == "passage"
    return looks_supplied(text) or (brings_material(text) and not text.endswith("?"))


def _without_passages(text: str, passages: list[str]) -> str:
    for passage in passages[:_MOST_PASSAGES]:
        text = text.replace(passage, "") if len(passage) >= _SHORTEST_PASSAGE else text
    return text


def _document(part: Part) -> list[str]:
    """The text of a document or a search result that was given as a block of its own."""
    match part:
        case Other(
            {"source": {"type": "text", "data": content}} | {"type": "search_result", "content": content}
        ):
            return passages_in(content)
    return []


def _is_summary(part: Part) -> TypeGuard[Other]:
    return type(part) is Other and part.fields["type"] == COMPACTION


def _spoken_history(messages: Sequence[Message]) -> tuple[Message, ...]:
    """What the user, the agent and its tools said. A summary of earlier turns becomes the agent's words."""
    kept = []
    for message in messages:
        if summaries := [part for part in message.parts if _is_summary(part)]:
            texts = (as_text(first_of(part.fields, "content", "summary", "text")) for part in summaries)
            kept.append(Message.of("assistant", [Text(_SUMMARY + (text or _NOT_RECORDED)) for text in texts]))
            message = Message.of(message.role, [part for part in message.parts if part not in summaries])
        if message.role not in ("system", "context", "passage") and (message.parts or not summaries):
            kept.append(message)
    return tuple(kept)


def _merged_instructions(texts: list[str]) -> str:
    """Several records of the instructions as one. A later record adds the lines that are new."""
    merged = ""
    for text in filter(None, texts):
        if merged in text:
            merged = text
        elif text not in merged:
            known = set(filter(None, map(str.strip, merged.splitlines())))
            new = "\n".join(line for line in text.splitlines() if line.strip() not in known)
            merged = f"{merged}\n\n{new.strip()}".strip()
    return merged
