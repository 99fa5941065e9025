"""Reads OTLP files: binary exports, JSON exports, and the JSON Lines of the Collector's file exporter."""

import json
from collections.abc import Callable, Iterator

from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, UndecodableError, split
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from otel_eval_forwarder.otlp import json_encoding
from otel_eval_forwarder.otlp.signals import Signal

_BINARY_START = b"\n"  # The tag of an export's first field, which is also a line feed.
_FORMATS = (
    "It is not binary OTLP, nor OTLP JSON or JSON Lines, which start with `{`. "
    "It may be compressed or cut short."
)
_ARRAY = "It is a JSON array. Put each export on a line of its own, as `jq -c '.[]'` does."


def read_exports(
    data: bytes, rejections: Rejections, warn: Callable[[str], None]
) -> Iterator[list[Fragment]]:
    """The fragments of each export. A line that cannot be read is reported, and its neighbours kept."""
    if data.startswith(_BINARY_START):
        try:
            yield _binary(data, rejections)
        except UndecodableError:
            pass
        else:
            return
    document = _utf8(data)
    lines = [(number, line) for number, line in enumerate(document.splitlines(), 1) if line.strip()]
    if not lines:
        return
    if not any(_is_export(line) for _, line in lines[:2]):
        if (opening := lines[0][1].lstrip()[:1]) != b"{":
            raise UndecodableError(_ARRAY if opening == b"[" else _FORMATS)
        yield _json(document, rejections)
        return
    for number, line in lines:
        try:
            yield _json(line, rejections)
        except UndecodableError as error:
            warn(f"line {number}. {error}")


def _utf8(data: bytes) -> bytes:
    """Bytes that are not text stay as they are, and fail only the span that holds them."""
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape").encode(errors="surrogateescape")
    except UnicodeError:
        raise UndecodableError(_FORMATS) from None


def _binary(export: bytes, rejections: Rejections) -> list[Fragment]:
    """Nothing but its items says which signal a binary export holds."""
    as_spans = Rejections()
    fragments = split(Signal.TRACES, export, as_spans)
    if not fragments and (records := split(Signal.LOGS, export, Rejections())):
        return records
    rejections.add(as_spans.cause, as_spans.count)
    return fragments


def _json(document: bytes, rejections: Rejections) -> list[Fragment]:
    signal = signal_of(document)
    if signal is None and b"".join(document.split()) != b"{}":
        raise UndecodableError("This JSON has no `resourceSpans`, so it is not an OTLP export.")
    if signal is None or signal is Signal.METRICS:
        return []
    return split(signal, to_protobuf(signal, document, rejections), rejections)


def signal_of(document: bytes) -> Signal | None:
    try:
        return json_encoding.signal_of(dict(json.loads(document.decode(errors="replace"))))
    except (ValueError, TypeError, RecursionError):
        raise UndecodableError("This is not an OTLP JSON export.") from None


def _is_export(line: bytes) -> bool:
    try:
        return signal_of(line) is not None
    except UndecodableError:
        return False
