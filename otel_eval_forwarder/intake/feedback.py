"""Finds, in an export, the requests that ALWAYS_JUDGE makes and the users' feedback on turns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.bundles import KEY_BYTES, SpanBatch
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, ResourceView, SpanView
from otel_eval_forwarder.turns.agents import any_matches
from otel_eval_forwarder.turns.dialects import may_matter
from otel_eval_forwarder.turns.dialects.conventions import OPERATION
from otel_eval_forwarder.turns.values import Attributes, text_of

_USUAL_NAME = "user.feedback"
_FEEDBACK_NAME = re.compile(
    r"feedback|thumb|(?<![a-z])(?:rating|vote|(?:dis)?like|satisf|csat|nps|helpful|reaction|stars)",
    re.IGNORECASE,
)
_DOWN = re.compile(r"(?:thumbs?)?down(?:vote)?|negative|disliked?|bad|(?:un|not)helpful|👎.?")
_UP = re.compile(r"(?:thumbs?)?up(?:vote)?|positive|liked?|good|helpful|👍.?")
_SEPARATORS = re.compile(r"[\s_*-]")
_LINKS = 8


class TurnRequest(NamedTuple):
    """A request to judge a turn, a user's feedback on it, or both."""

    trace_id: bytes
    span_ids: bytes
    """`ALL_TURNS`, or joined IDs that mean the turn with one of these spans, or else the latest turn."""
    judge: bool = True
    thumbs_down: bool | None = None
    """None unless it is feedback."""
    expected: bool = False
    """Whether the trace should hold a turn, so that its absence is worth telling."""


class Matcher:
    """Finds the spans and log records that match `NAME=PATTERN` pairs.

    Only an item whose bytes hold one of the names is decoded.
    """

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pairs, self._names = pairs, [name.encode() for name, _ in pairs]

    def may_match(self, raw: bytes) -> bool:
        return any(name in raw for name in self._names)

    def matches(self, batch: SpanBatch) -> SpanBatch:
        """The items with a match on themselves, their events or their resource."""
        if not self._pairs:
            return batch.where(())
        if any_matches([ResourceView.FromString(batch.origin.resource).attributes], self._pairs):
            return batch
        return batch.where(
            self.may_match(item) and any_matches(_attributes(batch, item), self._pairs)
            for item in batch.items
        )


class FeedbackReader:
    """Feedback is `user.feedback`, and each attribute of ALWAYS_JUDGE's whose name or pattern says so.

    A value such as `thumbs_up` speaks for itself. Any other is a thumbs-down if ALWAYS_JUDGE asks for it.
    """

    def __init__(self, always_judge: Sequence[tuple[str, str]]) -> None:
        self._always_judge = Matcher(always_judge)
        named = {n for n, pattern in always_judge if _FEEDBACK_NAME.search(n) or _meaning(pattern)}
        self._names = sorted(named | {_USUAL_NAME})
        self._marks = [name.encode() for name in self._names]
        self._complaints = [(n, pattern) for n, pattern in always_judge if n in named and pattern != "*"]

    def may_hold_any(self, raw: bytes) -> bool:
        """Whether an export or an item may hold a request or feedback."""
        return self._may_hold_feedback(raw) or self._always_judge.may_match(raw)

    def requests(self, batch: SpanBatch) -> Iterator[TurnRequest]:
        """An item is about the turn that it belongs to. A span of no turn may link to one instead."""
        wanted = set(self._always_judge.matches(batch).items)
        for trace_id, item in zip(batch.trace_ids, batch.items, strict=True):
            down = self._thumbs_down(_attributes(batch, item)) if self._may_hold_feedback(item) else None
            if not (judge := item in wanted) and down is None:
                continue
            if batch.origin.is_log:
                yield TurnRequest(trace_id, _key(LogView.FromString(item).span_id), judge, down, bool(down))
                continue
            span = Span.FromString(item)
            # Feedback may carry GenAI attributes, but names no operation.
            of_turn = may_matter(item) if down is None else OPERATION in _attributes(batch, item)[0]
            links = [] if of_turn else span.links[:_LINKS]
            own = span.span_id + _key(span.parent_span_id)
            yield TurnRequest(trace_id, own, judge, down, bool(down) and not links)
            for link in links:
                yield TurnRequest(link.trace_id[:16], _key(link.span_id), judge, down, bool(down))

    def traces_in(self, batches: Iterable[SpanBatch]) -> set[bytes]:
        """The traces that have an item of feedback."""
        return {
            trace_id
            for batch in batches
            for trace_id, item in zip(batch.trace_ids, batch.items, strict=True)
            if self._is_feedback(batch, item)
        }

    def is_all_feedback(self, batches: Iterable[SpanBatch]) -> bool:
        """Whether feedback alone makes these items look like an agent's."""
        marked = [(batch, item) for batch in batches for item in batch.items if may_matter(item)]
        return bool(marked) and all(self._is_feedback(*one) for one in marked)

    def _may_hold_feedback(self, raw: bytes) -> bool:
        return any(mark in raw for mark in self._marks)

    def _is_feedback(self, batch: SpanBatch, item: bytes) -> bool:
        sets = _attributes(batch, item) if self._may_hold_feedback(item) else ()
        return any(name in attributes for attributes in sets for name in self._names)

    def _thumbs_down(self, sets: Sequence[Attributes]) -> bool | None:
        said = [(name, text_of(one, name)) for one in sets for name in self._names if name in one]
        meanings = [meaning for _, value in said if (meaning := _meaning(value)) is not None]
        if meanings:
            return any(meanings)
        if any_matches(sets, self._complaints):
            return True
        known = dict(self._complaints)
        return False if any(value and name in known for name, value in said) else None


def _meaning(value: str) -> bool | None:
    """True for a word that means thumbs-down, False for thumbs-up, and None for any other."""
    word = _SEPARATORS.sub("", value[:40]).lower()
    return True if _DOWN.fullmatch(word) else False if _UP.fullmatch(word) else None


def _attributes(batch: SpanBatch, item: bytes) -> list[Attributes]:
    """An item's own attributes, and then those of each of its events."""
    if batch.origin.is_log:
        return [LogView.FromString(item).attributes]
    span = SpanView.FromString(item)
    return [span.attributes, *(event.attributes for event in span.events)]


def _key(span_id: bytes) -> bytes:
    return span_id if len(span_id) == KEY_BYTES else bytes(KEY_BYTES)
