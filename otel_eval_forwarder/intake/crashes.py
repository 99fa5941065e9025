"""Notes on disk which trace is being read, so that one that kills the process cannot do so at every start."""

import mmap
from pathlib import Path

from otel_eval_forwarder.state import private_file

_FILE_NAME = "reading"
_ID_BYTES = 16
_NO_TRACE = bytes(_ID_BYTES)
_REMEMBERED = 255  # With the trace in hand, the last deaths' traces fill one page.
_MOST_DEATHS = 2  # One may be chance.


class CrashLog:
    """A mapped file outlives its process without a sync, so a note costs no more than a copy in memory."""

    def __init__(self, state_dir: Path) -> None:
        size = _ID_BYTES * (1 + _REMEMBERED)
        with private_file(state_dir, _FILE_NAME).open("r+b") as file:
            found = file.read(size).ljust(size, b"\0")
            if not found.startswith(_NO_TRACE):
                found = _NO_TRACE + found[:-_ID_BYTES]
            file.seek(0)
            file.write(found)
            file.flush()
            self._page = mmap.mmap(file.fileno(), size)
        deaths = [found[at : at + _ID_BYTES] for at in range(_ID_BYTES, size, _ID_BYTES)]
        self.deadly = {one for one in set(deaths) - {_NO_TRACE} if deaths.count(one) >= _MOST_DEATHS}
        """The IDs of the traces that must not be read again."""

    def note(self, trace_id: bytes = _NO_TRACE) -> None:
        """Note the trace that is about to be read, or that none is."""
        self._page[:_ID_BYTES] = trace_id

    def close(self) -> None:
        self._page.close()
