"""Finds the spans that record one call several times over, so that it is read once."""

import re
from collections import deque
from contextlib import suppress

from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import CALL_ID, MODEL, OTHER
from otel_eval_forwarder.turns.values import UnreadableError, as_text

_MOST_PARALLEL = 64  # Calls that are searched for a match, which keeps a huge trace linear.
_STATUS_ERROR = 2
_STARTS = re.compile(r"start(ed)?(-\d+)?$")


def model_call_echoes(calls: list[Span]) -> dict[Span, Span]:
    """Each model call that another instrumentation had begun to record, with that other's span.

    A framework's instrumentation and its client's may write their spans side by side, and not nested.
    """
    echoes: dict[Span, Span] = {}
    recent: deque[Span] = deque(maxlen=_MOST_PARALLEL)
    parents = {span.parent_id for span in calls}
    ids = {span.id for span in calls}
    taken: set[tuple[Span, bytes]] = set()
    for span in sorted(calls, key=lambda span: (span.view.start, -span.view.end, span.id)):
        library = span.scope.scope
        running = [
            one for one in reversed(recent) if one.scope.scope != library and span.view.start < one.view.end
        ]
        is_nested = span.parent_id in ids or span.id in parents
        same = [] if is_nested else [one for one in running if _have_one_prompt(one, span)]
        if first := next((one for one in same if (one, library) not in taken), same[0] if same else None):
            echoes[span] = first
            taken.add((first, library))
        else:
            recent.append(span)
    return echoes


def _have_one_prompt(first: Span, second: Span) -> bool:
    """A span without content is known by its time alone."""
    texts = [_last_request(span) for span in (first, second)]
    return texts[0] == texts[1] if all(texts) else second.view.end <= first.view.end


def _last_request(span: Span) -> str:
    with suppress(UnreadableError):
        return next((message.text for message in reversed(span.inputs()[0]) if message.role == "user"), "")
    return ""


def merge_tool_events(steps: list[Span]) -> None:
    """Leaves one tool span for each call, with all that the spans of its events recorded.

    `steps` are a trace's model calls and tool spans. The events of a call share its ID, or follow each other.
    """
    latest: dict[str, Span] = {}
    for span in sorted(steps, key=lambda span: (span.view.start, -span.view.end, span.id)):
        if span.kind is MODEL:
            latest.clear()  # Some models give the calls of each step the same IDs.
        elif (call_id := span.text(CALL_ID)) or span.is_event():
            if (first := latest.get(call_id)) and _is_same_call(first, span):
                _absorb(first, span)
            else:
                latest[call_id] = span


def _is_same_call(first: Span, later: Span) -> bool:
    names = {re.sub(r"[\W_]", "", span.tool_name().casefold()) for span in (first, later)} - {""}
    begun, added = first.tool_execution(), later.tool_execution()
    arguments = {as_text(one.arguments) for one in (begun, added) if one.arguments}
    if len(names) > 1 or len(arguments) > 1:
        return False
    if begun.result is None and not first.failed:
        return True
    if later.is_event():  # An event may repeat the result, but a call that has ended does not start again.
        return added.result in (None, begun.result) and not _STARTS.search(later.view.name)
    return later.view.start < first.view.end


def _absorb(first: Span, later: Span) -> None:
    """Only the views change, so the spans are stored and delivered as they were sent."""
    for key in later.names:
        if first.text(key) in ("", "null", "{}"):
            first.view.attributes[key].CopyFrom(later.attributes[key])
    first.names |= later.names
    if later.failed:
        first.view.status.CopyFrom(later.view.status)
        first.view.status.code = _STATUS_ERROR
        first.view.events.extend(later.view.events)
    later.kind = OTHER
