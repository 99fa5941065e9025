"""A trace's spans as a tree.

Any bytes load. Parents may be missing and may form cycles, and every walk here is linear.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, ResourceView
from otel_eval_forwarder.turns.dialects import Span, read_span
from otel_eval_forwarder.turns.dialects.conventions import (
    AGENT,
    ENVIRONMENTS,
    MODEL,
    RERANKER,
    RETRIEVER,
    TOOL,
    WORKFLOW,
)
from otel_eval_forwarder.turns.repeats import merge_tool_events, model_call_echoes
from otel_eval_forwarder.turns.values import Attributes, text_of

NO_PARENT = (b"", bytes(8))

REPLAY_STATE = "eval_forwarder=replay"
"""The entry in the trace state that marks a replay's spans."""
REPLAY_ATTRIBUTE = "eval_forwarder.replay"
"""The resource attribute that does the same, for a program that takes no trace state from its caller."""

_KNOWS_IF_REMOTE, _PARENT_IS_REMOTE = 0x100, 0x200  # OTLP's SpanFlags.
_SERVER, _CONSUMER = 2, 5
_NEAR_ANCESTORS = 64  # Each turn is stored with a copy of its ancestors. No real call stack is as deep.
_CACHED_RESOURCE_BYTES = 8192

by_start = attrgetter("view.start")
by_end = attrgetter("view.end", "id")  # The ID settles a tie, so that the order of arrival never does.


class LogRecord(msgspec.Struct, frozen=True, gc=False):
    """A log record as it was sent, with its resource and scope."""

    item: bytes
    group: ResourceGroup
    scope: ScopeGroup


class Trace(msgspec.Struct, frozen=True, gc=False):
    id: bytes
    sent: bytes
    overflowed: bool
    """Whether spans were dropped because the trace passed a limit."""
    spans: dict[bytes, Span]
    children: dict[bytes, list[Span]]
    agents: list[Span]
    """Every agent or workflow span."""
    logs: dict[bytes, list[LogRecord]]
    """The log records of each span, by its ID."""
    tops: list[Span]
    """The spans whose parents aren't here."""
    _top_of: dict[Span, Span] = {}
    _timeline: list[Span] = []
    """The agents' and retrievers' spans by start, once `retrievers_before` has needed them."""

    def top(self, span: Span) -> Span:
        """A span's furthest ancestor that is here, or the span itself."""
        if len(self.tops) == 1:
            return self.tops[0]
        path = set()
        while span not in self._top_of and span not in path and span.parent_id in self.spans:
            path.add(span)
            span = self.spans[span.parent_id]
        top = self._top_of.get(span, span)
        self._top_of.update(dict.fromkeys(path, top))
        return top

    def ancestors(self, span: Span) -> Iterator[Span]:
        """A span's near ancestors, nearest first."""
        seen = {span}
        while (parent := self.spans.get(span.parent_id)) and parent not in seen:
            if len(seen) > _NEAR_ANCESTORS:
                return
            seen.add(span := parent)
            yield parent

    def below(self, spans: Iterable[Span]) -> dict[Span, None]:
        """These spans and all their descendants, as an ordered set."""
        found = dict.fromkeys(spans)
        queue, children = list(found), self.children
        for span in queue:
            if span.id in children:
                for child in children[span.id]:
                    if child not in found:
                        found[child] = None
                        queue.append(child)
        return found

    def retrievers_before(self, agent: Span) -> list[Span]:
        """The retrievers that the application itself ran before this agent, and since any earlier one."""
        if not self._timeline:
            kinds = (AGENT, WORKFLOW, RETRIEVER, RERANKER)
            self._timeline.extend(sorted((s for s in self.spans.values() if s.kind in kinds), key=by_start))
        around, found = {agent, *self.ancestors(agent)}, list[Span]()
        for place in reversed(range(bisect_left(self._timeline, agent.view.start, key=by_start))):
            span = self._timeline[place]
            if span.kind in (AGENT, WORKFLOW):
                break
            if all(
                above in around or above.kind not in (AGENT, WORKFLOW, TOOL) for above in self.ancestors(span)
            ):
                found.append(span)
        return found[::-1]

    def work(self, agent: Span) -> list[Span]:
        """The spans below an agent's, earliest first. Those inside a tool are left out."""
        children = self.children
        found = [agent]
        for span in found:
            if span.id in children and span.kind is not TOOL and (span is not agent or len(found) == 1):
                found += sorted(children[span.id], key=by_end)
        del found[0]
        if agent in found:  # Parents form a cycle.
            found.remove(agent)
        found.sort(key=by_start)
        return found


def load(trace_id: bytes, bundle: bytes) -> Trace:
    """The tree of a bundle's spans. If a span was sent twice, the first copy counts."""
    try:
        groups = Bundle.FromString(bundle)
    except DecodeError:
        groups = Bundle()
    spans = _read_spans(groups)
    children: dict[bytes, list[Span]] = {}
    agents, steps = [], []
    for span in spans.values():
        children.setdefault(span.parent_id, []).append(span)
        if span.kind is AGENT or span.kind is WORKFLOW:
            agents.append(span)
        elif span.kind is MODEL or span.kind is TOOL:
            steps.append(span)
    logs = _join_logs(groups, spans) if groups.logs else {}
    if len(steps) > 1:
        _read_repeats_once(steps, children)
    tops = []
    for parent_id, some in children.items():
        if parent_id not in spans:
            tops += some
    return Trace(trace_id, bundle, groups.overflowed, spans, children, agents, logs, tops)


def _read_spans(groups: Bundle) -> dict[bytes, Span]:
    spans: dict[bytes, Span] = {}
    # Iterating over a slice spares the exception with which a repeated field's iterator ends.
    for group in groups.spans[:]:
        for scope in group.scopes[:]:
            for item in scope.items[:]:
                try:
                    span = read_span(item, group, scope)
                except DecodeError:
                    continue
                if span.id:
                    spans.setdefault(span.id, span)
    return spans


def _read_repeats_once(steps: list[Span], children: dict[bytes, list[Span]]) -> None:
    """A second record of a model call is moved below the first, where the reader expects it."""
    calls = [span for span in steps if span.kind is MODEL]
    if len(steps) - len(calls) > 1:
        merge_tool_events(steps)
    if len(calls) > 1 and len({span.scope.scope for span in calls}) > 1:
        echoes = model_call_echoes(calls)
        for parent_id in {echo.parent_id for echo in echoes}:
            children[parent_id] = [span for span in children[parent_id] if span not in echoes]
            if not children[parent_id]:
                del children[parent_id]
        for echo, first in echoes.items():
            echo.parent_id = first.id
            children.setdefault(first.id, []).append(echo)


def bundle_of(spans: Iterable[Span], logs: Iterable[LogRecord]) -> bytes:
    bundle = Bundle()
    for groups, items in ((bundle.spans, spans), (bundle.logs, logs)):
        scopes: dict[int, ScopeGroup] = {}
        for one in items:
            if id(one.scope) not in scopes:
                group = groups.add(resource=one.group.resource, schema_url=one.group.schema_url)
                scopes[id(one.scope)] = group.scopes.add(
                    scope=one.scope.scope, schema_url=one.scope.schema_url
                )
            scopes[id(one.scope)].items.append(one.item)
    return bundle.SerializeToString()


def is_entry(span: Span) -> bool:
    """Whether a span is a root or has a remote parent, so that no parent is to come from its process."""
    if span.parent_id in NO_PARENT:
        return True
    if span.view.flags & (_KNOWS_IF_REMOTE | _PARENT_IS_REMOTE):
        return bool(span.view.flags & _PARENT_IS_REMOTE)
    return is_served(span)  # Older exporters set no flags.


def is_served(span: Span) -> bool:
    return span.view.kind in (_SERVER, _CONSUMER)


def resource_of(span: Span) -> Attributes:
    return _attributes(span.group.resource)


class Service(NamedTuple):
    name: str
    version: str
    environment: str
    is_replayed: bool


def service_of(span: Span) -> Service:
    """What a span's resource says of the service. Resources repeat, so the small ones are cached."""
    resource = span.group.resource
    return (_service if len(resource) < _CACHED_RESOURCE_BYTES else _service.__wrapped__)(resource)


@lru_cache(maxsize=256)
def _service(resource: bytes) -> Service:
    attributes = _attributes(resource)
    name, version, *environments = (
        text_of(attributes, key).strip() for key in ("service.name", "service.version", *ENVIRONMENTS)
    )
    return Service(name, version, next(filter(None, environments), ""), REPLAY_ATTRIBUTE in attributes)


def _attributes(resource: bytes) -> Attributes:
    try:
        return ResourceView.FromString(resource).attributes
    except DecodeError:
        return {}


def _join_logs(groups: Bundle, spans: dict[bytes, Span]) -> dict[bytes, list[LogRecord]]:
    sent = {
        i: LogRecord(i, group, scope) for group in groups.logs for scope in group.scopes for i in scope.items
    }
    records: dict[bytes, list[LogRecord]] = {}
    views = []
    for item, record in sent.items():
        try:
            views.append(view := LogView.FromString(item))
        except DecodeError:
            continue
        records.setdefault(view.span_id, []).append(record)
    for view in sorted(views, key=lambda view: view.time or view.observed_time):
        if span := spans.get(view.span_id):
            span.logs = span.logs or []
            span.logs.append(view)
    return records
