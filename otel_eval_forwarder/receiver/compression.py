"""HTTP's content encodings, undone no further than a limit."""

import gzip
import io
import zlib
from collections.abc import Callable

import zstandard

from otel_eval_forwarder.otlp.bundles import UndecodableError


def _gzip(body: bytes, most: int) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(body)).read(most)


def _deflate(body: bytes, most: int) -> bytes:
    stream = zlib.decompressobj()
    data = stream.decompress(body, most)
    if len(data) < most and not stream.eof:
        raise EOFError
    return data


def _zstd(body: bytes, most: int) -> bytes:
    codec = zstandard.ZstdDecompressor()
    data = codec.stream_reader(body, read_across_frames=True).read(most)
    if len(data) < most:  # The reader can be bounded, but does not notice a frame that is cut short.
        stream = codec.decompressobj()
        stream.decompress(body)
        if not stream.eof:
            raise EOFError
    return data


ENCODINGS: dict[str, Callable[[bytes, int], bytes]] = {
    "identity": lambda body, _: body,
    "gzip": _gzip,
    "x-gzip": _gzip,
    "deflate": _deflate,
    "zlib": _deflate,
    "zstd": _zstd,
}


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """A result longer than the limit is only the start of the data."""
    try:
        return ENCODINGS[encoding](body, limit + 1) if body else b""
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise UndecodableError(f"The body is not valid {encoding}, as Content-Encoding says.") from None
