"""Keeps the process's memory bounded: large data is worked on by one thread at a time, and then given back.

Limits bound what one export or trace takes to decode. Without the lock, each thread could take that at once.
"""

import ctypes
import platform
import threading
from contextlib import AbstractContextManager, nullcontext

LARGE_BYTES = 2**18  # Less than this takes under 10 MiB once it is decoded.
LARGE_WORK = threading.RLock()
"""Take it before the intake's lock, and never wait for the network while holding it."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.


def turn_for(size: int) -> AbstractContextManager[object]:
    """Wait for other threads' work on large data, if this data is large too."""
    return LARGE_WORK if size > LARGE_BYTES else nullcontext()


def give_back_freed_memory() -> None:
    """By default, glibc lets each thread keep the most that it ever used."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
