"""What exports are wrapped in: gzip, zstd, and the four-byte lengths of the Collector's file exporter."""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from otel_eval_forwarder.otlp.bundles import TooLargeError, UndecodableError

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
    """Together they take at most MAX_FILE_BYTES."""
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
