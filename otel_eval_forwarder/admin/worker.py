"""Keeps database and rendering work off the event loop, which the receiver shares."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from otel_eval_forwarder.errors import StoreUnavailableError

T = TypeVar("T")

_MAX_JOBS = 32  # Counts waiting jobs and cached results. A cached page has a megabyte at most.
# A result is reused for this many times as long as it took, so reloading it costs a tenth of a core.
_REUSE_FACTOR = 10
_MAX_REUSE_SECONDS = 10


class CachingWorker:
    """Runs one job at a time, and each once for all who ask for it at about the same time."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="admin")
        self._jobs: dict[Hashable, asyncio.Future[Any]] = {}

    async def run(self, key: Hashable, job: Callable[[], T]) -> T:
        if key not in self._jobs:
            self._make_room()
            self._jobs[key] = self._start(key, job)
        result: T = await asyncio.shield(self._jobs[key])
        return result

    def drop(self, key: Hashable) -> None:
        """Keeps one result from being reused."""
        self._jobs.pop(key, None)

    def clear(self) -> None:
        """Forgets every result, after a change that outdates them."""
        self._jobs.clear()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _make_room(self) -> None:
        if len(self._jobs) >= _MAX_JOBS:
            oldest = next((key for key, job in self._jobs.items() if job.done()), None)
            if oldest is None:
                raise StoreUnavailableError("Too many pages are being prepared. Try again shortly.")
            del self._jobs[oldest]

    def _start(self, key: Hashable, job: Callable[[], T]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        started = loop.time()
        future = loop.run_in_executor(self._pool, job)

        def expire() -> None:
            if self._jobs.get(key) is future:
                del self._jobs[key]

        def finished(_: object) -> None:
            if future.cancelled() or future.exception():
                expire()
            else:
                loop.call_later(min(_REUSE_FACTOR * (loop.time() - started), _MAX_REUSE_SECONDS), expire)

        future.add_done_callback(finished)
        return future
