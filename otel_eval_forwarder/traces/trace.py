"""A trace's spans as a tree, and the agent spans that make up its turn.

Any bytes load. Parents may be missing and may form cycles, and every walk here is linear.
"""

from collections.abc import Iterator
from operator import attrgetter

import msgspec
from google.protobuf.message import DecodeError

from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, ResourceView, SpanView
from otel_eval_forwarder.traces.values import Attributes, text_of

AGENT, TOOL = "invoke_agent", "execute_tool"
MODEL_CALLS = frozenset({"chat", "generate_content", "text_completion"})
AGENT_NAME = "gen_ai.agent.name"
OPERATION = "gen_ai.operation.name"
ERROR_TYPE, TOOL_NAME, TOOL_STATUS = "error.type", "gen_ai.tool.name", "gen_ai.tool.status"
CONVERSATION_ID = "gen_ai.conversation.id"

_NO_PARENT = (b"", bytes(8))
_KNOWS_IF_REMOTE, _PARENT_IS_REMOTE = 0x100, 0x200  # OTLP's SpanFlags.
_SERVER, _CONSUMER = 2, 5
_STATUS_ERROR = 2

by_start = attrgetter("view.start")
by_end = attrgetter("view.end", "id")  # The ID settles a tie, so that the order of arrival never does.


class Span(msgspec.Struct, gc=False, eq=False):
    id: bytes
    parent_id: bytes
    operation: str
    attributes: Attributes
    view: SpanView
    item: bytes
    """The span as it was sent."""
    group: ResourceGroup
    scope: ScopeGroup
    logs: list[LogView] | None = None
    """Its log records, in order of time."""

    @property
    def failed(self) -> bool:
        return self.view.status.code == _STATUS_ERROR or ERROR_TYPE in self.attributes


class Trace(msgspec.Struct, frozen=True, gc=False):
    id: bytes
    bundle: Bundle
    size: int
    spans: dict[bytes, Span]
    children: dict[bytes, list[Span]]
    agents: list[Span]
    """The outermost agent spans, earliest first. Together they are one turn."""

    def ancestors(self, span: Span) -> Iterator[Span]:
        """Nearest first."""
        seen = {span.id}
        while (parent := self.spans.get(span.parent_id)) and parent.id not in seen:
            seen.add(parent.id)
            yield parent
            span = parent

    def work(self, agent: Span) -> list[Span]:
        """The spans below an agent's, earliest first. What happens inside a tool is the tool's affair."""
        found = [agent]
        for span in found:
            if span.id in self.children and span.operation != TOOL:
                found += [child for child in sorted(self.children[span.id], key=by_end) if child is not agent]
        return sorted(found[1:], key=by_start)


def load(trace_id: bytes, bundle: bytes) -> Trace:
    """Of a span that was sent twice, the first copy counts."""
    try:
        groups = Bundle.FromString(bundle)
    except DecodeError:
        groups = Bundle()
    spans: dict[bytes, Span] = {}
    children: dict[bytes, list[Span]] = {}
    agents = []
    # Slices, because iterating over a repeated field ends in an exception, which is slow.
    for group in groups.spans[:]:
        for scope in group.scopes[:]:
            for item in scope.items[:]:
                try:
                    view = SpanView.FromString(item)
                except DecodeError:
                    continue
                span_id, parent_id, attributes = view.span_id, view.parent_span_id, view.attributes
                if span_id in spans or not span_id:
                    continue
                operation = attributes[OPERATION].text if OPERATION in attributes else ""
                span = spans[span_id] = Span(
                    span_id, parent_id, operation, attributes, view, item, group, scope
                )
                children.setdefault(parent_id, []).append(span)
                if operation == AGENT:
                    agents.append(span)
    if groups.logs:
        _join_logs(groups, spans)
    if len(agents) > 1:
        agents = _outermost(agents, spans, children)
    return Trace(trace_id, groups, len(bundle), spans, children, agents)


def is_complete(trace: Trace) -> bool:
    """Whether there is an agent span whose ancestry reaches a root or a remote parent."""
    if not trace.agents:
        return False
    agent = trace.agents[0]
    return agent.parent_id in _NO_PARENT or _is_entry([agent, *trace.ancestors(agent)][-1])


def resource_of(group: ResourceGroup) -> Attributes:
    try:
        return ResourceView.FromString(group.resource).attributes
    except DecodeError:
        return {}


def _is_entry(span: Span) -> bool:
    if span.parent_id in _NO_PARENT:
        return True
    if span.view.flags & (_KNOWS_IF_REMOTE | _PARENT_IS_REMOTE):
        return bool(span.view.flags & _PARENT_IS_REMOTE)
    return span.view.kind in (_SERVER, _CONSUMER)  # Older exporters set no flags.


def _join_logs(groups: Bundle, spans: dict[bytes, Span]) -> None:
    records = []
    for item in dict.fromkeys(i for group in groups.logs for scope in group.scopes for i in scope.items):
        try:
            records.append(LogView.FromString(item))
        except DecodeError:
            continue
    for record in sorted(records, key=lambda record: record.time or record.observed_time):
        if span := spans.get(record.span_id):
            span.logs = span.logs or []
            span.logs.append(record)


def _outermost(agents: list[Span], spans: dict[bytes, Span], children: dict[bytes, list[Span]]) -> list[Span]:
    named = {span for span in agents if text_of(span.attributes, AGENT_NAME).strip()} or set(agents)
    found: list[tuple[Span, bool]] = []
    queue = [(span, span.parent_id in _NO_PARENT) for span in spans.values() if span.parent_id not in spans]
    for span, rooted in queue:
        if span in named:
            found.append((span, rooted))
        else:
            queue += [(child, rooted) for child in children.get(span.id, ())]
    if not found:  # Their parents form a cycle.
        return [min(named, key=_order)]
    found.sort(key=lambda pair: _order(pair[0]))
    first = found[0][0]
    # An agent that ran within the first one, and whose link to it is missing, is its sub-agent.
    return [
        span
        for span, rooted in found
        if span is first or rooted or span.parent_id == first.parent_id or span.view.end > first.view.end
    ]


def _order(span: Span) -> tuple[int, int, bytes]:
    return span.view.start, -span.view.end, span.id
