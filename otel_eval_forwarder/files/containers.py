"""Finds the exports in a file's bytes: under gzip or zstd, framed by lengths, binary, or among JSON text."""

import io
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import zstandard
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from otel_eval_forwarder.files.formats import Export
from otel_eval_forwarder.otlp.bundles import TooLargeError, UndecodableError
from otel_eval_forwarder.otlp.json_encoding import BAD_JSON, leading_value
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup

MAX_FILE_BYTES = 2**30  # A file is decoded in memory, which takes about three times its size.
TOO_LARGE = "It holds over 1 GiB. Split it: a trace may be spread over several files."

_CODECS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    b"\x28\xb5\x2f\xfd": lambda: zstandard.ZstdDecompressor().decompressobj(),
}
_PIECE = 1024  # zstd has no bound on a call's output, but makes at most 32 MiB of this much.
# A length under 128 MiB, and then a message that is binary, JSON or compressed. No text starts like this.
_FRAMED = re.compile(rb"[\x00-\x07]...(?:\n|\{|\x1f\x8b|\x28\xb5\x2f\xfd)", re.DOTALL)
_ZEROS = re.compile(rb"\x00{8}")  # Not empty messages, but what a power cut leaves.
_CUT_SHORT = "It is cut short, perhaps because it is still being written. What comes before was read."


def payloads(data: bytes, warn: Callable[[str], None]) -> Iterator[bytes]:
    """A file's messages, unpacked. Together they take at most MAX_FILE_BYTES."""
    data = _decompressed(data, MAX_FILE_BYTES, warn)
    if not _FRAMED.match(data):
        yield data
        return
    room, start = MAX_FILE_BYTES, 0
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4])
        if end > len(data) or _ZEROS.match(data, start):
            warn(_CUT_SHORT)
            return
        yield (message := _decompressed(data[start + 4 : end], room, warn))
        room, start = room - len(message), end


def _decompressed(data: bytes, room: int, warn: Callable[[str], None]) -> bytes:
    """Compressed streams that were joined are read one after another."""
    new_stream = next((codec for magic, codec in _CODECS.items() if data.startswith(magic)), None)
    if not new_stream:
        return data
    stream, start, output = new_stream(), 0, io.BytesIO()
    while piece := data[start : start + _PIECE]:
        stream = new_stream() if stream.eof else stream
        try:
            output.write(stream.decompress(piece))
        except (zlib.error, zstandard.ZstdError):
            raise UndecodableError("Its compressed data is damaged. Copy it again, as binary.") from None
        if output.tell() > room:
            raise TooLargeError(TOO_LARGE)
        start += len(piece) - len(stream.unused_data)
    if not stream.eof:
        warn(_CUT_SHORT)
    return output.getvalue()


_FIXED64 = 1
_SPAN_TIMES = (7, 8)


def read_binary(data: bytes) -> list[Export] | None:
    """The exports, or None unless the bytes are binary OTLP. Only an export's items tell its signal."""
    if not data.startswith(b"\n"):  # The tag of an export's first field.
        return None
    try:
        groups = Bundle.FromString(data).spans
    except DecodeError:
        return None
    by_signal: defaultdict[Signal, list[ResourceGroup]] = defaultdict(list)
    for group in groups:
        by_signal[_signal_of(group)].append(group)
    if len(by_signal) == 1:
        return [(signal, data) for signal in by_signal]
    return [(signal, Bundle(spans=some).SerializeToString()) for signal, some in by_signal.items()]


def _signal_of(group: ResourceGroup) -> Signal:
    """A span starts with two IDs and has two times. A metric starts with a name, and a log record doesn't."""
    for item in (item for scope in group.scopes for item in scope.items):
        try:
            found = UnknownFieldSet(Empty.FromString(item))
        except DecodeError:
            continue
        fields = {found[n].field_number: found[n] for n in range(len(found))}
        sizes = [
            len(fields[n].data) if n in fields and isinstance(fields[n].data, bytes) else 0 for n in (1, 2)
        ]
        if sizes == [16, 8] and not _is_text(fields[1].data):
            return Signal.TRACES
        if any(n in fields and fields[n].wire_type == _FIXED64 for n in _SPAN_TIMES):
            return Signal.TRACES
        if fields:
            return Signal.METRICS if sizes[0] else Signal.LOGS
    return Signal.TRACES


def _is_text(value: bytes) -> bool:
    return value.isascii() and value.decode().isprintable()


# Files that were joined may each have a byte order mark.
_BLANK = re.compile(rb"(?:\s|\xef\xbb\xbf)*+")
# Where the next document starts after other text. The console exporter may follow an unfinished line.
_NEXT = re.compile(rb'(?<=\n)(?:\{\s*"|\[\s*\{)|\{\r?\n {4}"(?:name|body)"')
_OPENING = re.compile(rb'\{\s*["}]|\[\s*[]{]')


@dataclass(frozen=True)
class Stretch:
    """One JSON document of a text, or the lines between two."""

    line: int
    """The number of the first line."""
    document: msgspec.Raw | None
    problem: str = ""
    """Why the stretch is no document. Empty for text that never looked like one."""
    lines: int = 1


def stretches(text: bytes) -> Iterator[Stretch]:
    """A text holds one document, one on each line, or several pretty-printed among other lines."""
    view, line, counted, end = memoryview(text), 1, 0, 0
    while (blank := _BLANK.match(text, end)) and (start := blank.end()) < len(text):
        line, counted = line + text.count(b"\n", counted, start), start
        found = _document(view[start:]) if _OPENING.match(text, start) else ""
        if isinstance(found, msgspec.Raw):
            end = start + len(found)
            yield Stretch(line, found)
        else:
            end = following.start() if (following := _NEXT.search(text, start + 1)) else len(text)
            yield Stretch(line, None, found, text[start:end].rstrip().count(b"\n") + 1)


def _document(text: memoryview) -> msgspec.Raw | str:
    """The document that a text starts with, or what is wrong."""
    try:
        return leading_value(text)
    except BAD_JSON as error:
        cause = error if isinstance(error, msgspec.MsgspecError) else "it nests too deep"
        return f"Its JSON is broken or cut short ({cause})."
