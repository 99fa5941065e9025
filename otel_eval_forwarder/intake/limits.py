"""Holds each trace to its limits in spans, bytes and values, which bound the memory that reading it takes.

The middle of any text or tool's data of over 1 MiB is cut. A trace that is still too large keeps what a judge
needs most: media goes first, then the middles of shorter values, and last every span but the agent's own.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice

import msgspec
from msgspec.structs import replace
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.bundles import (
    Fragment,
    Rejections,
    batches_in,
    digest,
    encode,
    join,
    pack,
    set_utf8,
    utf8_of,
)
from otel_eval_forwarder.otlp.costs import values_in
from otel_eval_forwarder.otlp.json_encoding import BAD_JSON, leading_value
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.dialects import read_span
from otel_eval_forwarder.turns.dialects.conventions import AGENT, TOOL, WORKFLOW
from otel_eval_forwarder.turns.judged import CUT_MARK
from otel_eval_forwarder.turns.values import MAX_CONTENT

MAX_VALUES = 400_000  # Each takes up to 120 bytes once it is read.
_MAX_VALUES_ONCE_CUT = 600_000  # Or one large result would cost a trace all its later spans.
_UNCOUNTED_BYTES = (
    2**16
)  # The values in a trace's first bytes are not counted, so most traces are spared that.
# In bytes. Even of the widest characters, it leaves more than a judge or Application Insights takes.
_LONGEST_VALUE = 4 * MAX_CONTENT
_CUT_LENGTHS = (2**18, 2**14, 2**10)  # The bytes that a value is cut to, until its trace fits.
_WIDE, _WIDE_BYTES_A_VALUE = re.compile(rb"\xf0[\x80-\xbf]{3}|\\ud8"), 12
_BARE_SPANS = 8  # Enough to say whose trace it was.
_ATTRIBUTES = 128
_ATTRIBUTE_BYTES = 512
_MEDIA_BYTES = 65_536
_MEDIA = re.compile(rb"(?<![\w+/\\])[A-Za-z0-9+/]{%d,}={0,2}" % _MEDIA_BYTES)  # Base64.
_TOOL_DATA_KEY = re.compile(rb'"(?:response|result|arguments)"\s*+:\s*+(?=[\[{])')
_OUTSIDE_ESCAPE = re.compile(
    rb'(?<=[^\\]{6})(?![\x80-\xbf])|(?<!\\)(?=\\)|(?="\Z)'
)  # A place in a JSON string.


class Load(msgspec.Struct, frozen=True, gc=False):
    """What a trace has stored, or has room for."""

    items: int = 0
    size: int = 0
    values: int = 0

    def plus(self, fragment: Fragment) -> "Load":
        size = self.size + len(fragment.bundle)
        values = values_in(fragment.bundle) if size > _UNCOUNTED_BYTES else 0
        if len(fragment.bundle) > _LONGEST_VALUE:
            values += sum(_wide_values(item) for batch in batches_in(fragment.bundle) for item in batch.items)
        return Load(self.items + fragment.items, size, self.values + values)

    def fits(self, settings: Settings, share: float = 1, max_values: int = MAX_VALUES) -> bool:
        """Whether it is within that share of every limit."""
        return (
            self.items <= share * settings.max_trace_spans
            and self.size <= share * settings.max_trace_bytes
            and self.values <= share * max_values
        )


def _wide_values(item: bytes) -> int:
    """One emoji makes Python keep a whole text at four bytes a character, which counts as values."""
    return len(item) // _WIDE_BYTES_A_VALUE if len(item) > _LONGEST_VALUE and _WIDE.search(item) else 0


def within_limits(
    fragment: Fragment, stored: Load, settings: Settings, rejections: Rejections
) -> Fragment | None:
    """What to keep of a fragment, for a trace that has already stored so much."""
    if len(fragment.bundle) > _LONGEST_VALUE:
        fragment = replace(fragment, bundle=_edited(fragment.bundle, _LONGEST_VALUE, _cut_longest))
    if (whole := stored.plus(fragment)).fits(settings):
        return fragment
    if whole.items <= settings.max_trace_spans:
        for lighter in _lighter(fragment):
            load = stored.plus(fragment := lighter)
            if load.fits(settings, 1, _MAX_VALUES_ONCE_CUT if lighter.overflowed else MAX_VALUES):
                return lighter
    rejections.add(_passed_limit(stored.plus(fragment), settings), fragment.items)
    # For its agent spans alone, a trace has as much room again.
    room = Load(
        2 * settings.max_trace_spans - stored.items,
        2 * settings.max_trace_bytes - stored.size,
        2 * MAX_VALUES - stored.values,
    )
    if min(room.items, room.size, room.values) <= 0:
        return None
    return Fragment.of(fragment.trace_id, _agent_spans(fragment.bundle, room).SerializeToString())


def _passed_limit(load: Load, settings: Settings) -> str:
    if load.items > settings.max_trace_spans:
        return f"A trace is past {PREFIX}MAX_TRACE_SPANS ({settings.max_trace_spans})."
    if load.size > settings.max_trace_bytes:
        return f"A trace is past {PREFIX}MAX_TRACE_BYTES ({settings.max_trace_bytes:d})."
    return f"A trace may hold {MAX_VALUES:,} events, attributes and JSON values."


def _lighter(fragment: Fragment) -> Iterator[Fragment]:
    """Ever lighter forms of a fragment. One that has lost more than media counts as overflowed."""
    bundle = _edited(fragment.bundle, _MEDIA_BYTES, lambda _, text: _MEDIA.sub(b"", text))
    yield Fragment(fragment.trace_id, bundle, fragment.keys)
    for length in _CUT_LENGTHS:
        cut = _edited(bundle, length, partial(_cut, length)) + Bundle(overflowed=True).SerializeToString()
        yield Fragment(fragment.trace_id, cut, fragment.keys, overflowed=True)


def _edited(content: bytes, least: int, edit: Callable[[bool, bytes], bytes]) -> bytes:
    """Edit each text of over `least` bytes, and empty such binary values.

    `edit` is first told whether the text is on a tool's span.
    """
    batches = batches_in(content)
    for batch in batches:
        items, is_log = batch.items, batch.origin.is_log
        origin = ResourceGroup(resource=batch.origin.resource), ScopeGroup(scope=batch.origin.scope)
        for place in [place for place, item in enumerate(items) if len(item) > least]:
            is_tool = not is_log and read_span(items[place], *origin).kind is TOOL
            record = LogRecord.FromString(items[place]) if is_log else Span.FromString(items[place])
            items[place] = b""  # One copy fewer is in memory.
            items[place] = _edited_item(record, least, partial(edit, is_tool))
    return encode(batches)


def _edited_item(record: Span | LogRecord, least: int, edit: Callable[[bytes], bytes]) -> bytes:
    record.DiscardUnknownFields()
    for value in _leaves(record):
        if len(value.bytes_value) > _MEDIA_BYTES:
            value.bytes_value = b""
        elif len(text := utf8_of(value)) > least:
            set_utf8(value, edit(text))
    return record.SerializeToString()


def _leaves(record: Span | LogRecord) -> Iterator[AnyValue]:
    def within(value: AnyValue) -> Iterator[AnyValue]:
        yield value
        for inner in chain(value.array_value.values, (one.value for one in value.kvlist_value.values)):
            yield from within(inner)

    events = record.events if isinstance(record, Span) else ()
    attributes = chain(record.attributes, *(event.attributes for event in islice(events, _ATTRIBUTES)))
    for value in chain([record.body] if isinstance(record, LogRecord) else (), (a.value for a in attributes)):
        yield from within(value)


def _cut_longest(is_tool: bool, text: bytes) -> bytes:
    """Base64 is cut first, which leaves the JSON around it valid even where that is quoted in a string."""
    text = _MEDIA.sub(
        lambda m: m[0] if len(m[0]) <= MAX_CONTENT else m[0][:MAX_CONTENT] + CUT_MARK.encode(), text
    )
    return _cut(_LONGEST_VALUE, is_tool, text) if len(text) > _LONGEST_VALUE else text


def _cut(length: int, is_tool: bool, text: bytes) -> bytes:
    """Cut a text. In messages, which must stay JSON, cut each long string and each tool's long data."""
    if is_tool or not text[:64].lstrip().startswith((b"[", b"{")):
        return _both_ends(text, length)
    result, view, done, place = bytearray(), memoryview(text), 0, 0
    while (skipped := _short_parts(length).match(text, place)) and (start := skipped.end()) < len(text):
        key = _TOOL_DATA_KEY.match(text, start)
        start = key.end() if key else start
        try:
            place = start + len(leading_value(view[start:]))
        except BAD_JSON:
            return _both_ends(text, length)
        if place - start > length:
            value = view[start:place]
            result += view[done:start]
            result += (
                msgspec.json.encode(_both_ends(value, length).decode())
                if key
                else _string_ends(value, length)
            )
            done = place
    return bytes(result + view[done:])


@cache
def _short_parts(length: int) -> re.Pattern[bytes]:
    """A pattern for JSON up to its next long string or tool's data."""
    return re.compile(
        rb'(?:[^"]++|(?!%s)"(?:[^"\\]|\\.){0,%d}+")*+' % (_TOOL_DATA_KEY.pattern, length), re.DOTALL
    )


def _both_ends(text: bytes | memoryview, length: int) -> bytes:
    """A question often follows what was pasted, so the end is kept too."""
    start, end = (str(part, errors="ignore") for part in (text[: length // 2], text[-length // 2 :]))
    return f"{start}{CUT_MARK} {end}".encode()


def _string_ends(string: memoryview, length: int) -> bytes:
    """As `_both_ends`, for a JSON string with its quotes."""
    places = (_OUTSIDE_ESCAPE.search(string, place) for place in (length // 2, len(string) - length // 2))
    end, start = (found.start() if found else len(string) - 1 for found in places)
    return b"%s%s %s" % (string[:end], CUT_MARK.encode(), string[start:])


def _agent_spans(content: bytes, room: Load) -> Bundle:
    """The last agent spans, which are the outermost. A span that does not fit loses its content."""
    bundle, size, values = Bundle.FromString(content), room.size, room.values
    found = (
        (group, scope, item)
        for group in reversed(bundle.spans)
        for scope in reversed(group.scopes)
        for item in reversed(scope.items)
        if read_span(item, group, scope).kind in (AGENT, WORKFLOW)
    )
    outline, bare = Bundle(overflowed=True), 0
    for group, scope, item in islice(found, room.items):
        resource = Resource(
            attributes=_short(Resource.FromString(group.resource).attributes)
        ).SerializeToString()
        size -= len(resource) + len(scope.scope) + len(item)
        values -= values_in(item) + _wide_values(item)
        if size > 0 and values > 0:
            outline.spans.add(resource=resource).scopes.add(scope=scope.scope, items=[item])
        elif (bare := bare + 1) <= _BARE_SPANS:
            outline.spans.add(resource=resource).scopes.add(items=[_bare(item)])
    return outline


def _bare(item: bytes) -> bytes:
    span = Span.FromString(item)
    return Span(
        trace_id=span.trace_id,
        span_id=span.span_id,
        parent_span_id=span.parent_span_id[:8],
        flags=span.flags,
        name=span.name[:_ATTRIBUTE_BYTES],
        start_time_unix_nano=span.start_time_unix_nano,
        end_time_unix_nano=span.end_time_unix_nano,
        attributes=_short(span.attributes),
    ).SerializeToString()


def _short(attributes: Iterable[KeyValue]) -> list[KeyValue]:
    return [one for one in islice(attributes, _ATTRIBUTES) if one.ByteSize() <= _ATTRIBUTE_BYTES]


class _Gathered(msgspec.Struct, gc=False):
    packed: dict[int, bytes] = {}
    load: Load = Load()


class TraceCollector:
    """Gathers fragments into whole traces in memory, under the limits that `serve` applies."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._traces: defaultdict[bytes, _Gathered] = defaultdict(_Gathered)

    def add(self, fragments: Iterable[Fragment], rejections: Rejections) -> None:
        for fragment in fragments:
            trace, key = self._traces[fragment.trace_id], digest(fragment.bundle)
            if key in trace.packed:
                continue
            if kept := within_limits(fragment, trace.load, self._settings, rejections):
                trace.packed[key] = pack(kept.bundle)
                trace.load = trace.load.plus(kept)

    def bundles(self) -> dict[bytes, bytes]:
        """Each trace's packed bundle, by its ID."""
        return {trace_id: join(list(trace.packed.values())) for trace_id, trace in self._traces.items()}
