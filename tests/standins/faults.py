"""The faults that a stand-in can be told to have."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from otel_eval_forwarder.demo.standins import Json, StandIn, error_body


@dataclass
class Fault:
    status: int | None = None
    """None closes the connection without a reply."""
    applied: bool = False
    """Whether the request takes effect all the same."""
    delay: float = 0
    """Seconds before the reply, to cause a time-out."""
    retry_after: float | str | None = None
    message: str = "The stand-in was told to fail."
    times: float = 1
    when: Callable[[Json], bool] = lambda body: True


class Faulty(StandIn):
    def __enter__(self):
        self._closing = threading.Event()
        return super().__enter__()

    def __exit__(self, *error):
        self._closing.set()
        super().__exit__(*error)

    def _fail(self, fault):
        self._closing.wait(fault.delay)
        wait = {} if fault.retry_after is None else {"Retry-After": fault.retry_after}
        return fault.status, error_body(fault.message), wait
