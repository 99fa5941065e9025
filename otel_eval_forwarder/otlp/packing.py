"""Bundles are stored compressed: spans repeat their prompts, and shrink several times over."""

import threading

import xxhash
import zstandard


class _Codecs(threading.local):
    """A codec serves one thread, and costs more to make than a trace costs to pack."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=-1)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def pack(bundle: bytes) -> bytes:
    return _codecs.compressor.compress(bundle)


def unpack(packed: bytes) -> bytes:
    return _codecs.decompressor.decompress(packed)


def join(parts: list[bytes]) -> bytes:
    """Packed bundles as one."""
    return parts[0] if len(parts) == 1 else pack(b"".join(map(unpack, parts)))


def digest(bundle: bytes) -> int:
    """Tells a resent fragment from a new one. It fits SQLite's signed integers."""
    return xxhash.xxh3_64_intdigest(bundle) >> 1
