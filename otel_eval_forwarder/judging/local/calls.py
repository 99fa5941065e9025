"""Makes the model calls, a few at a time, on threads of their own.

A call is written to the job's journal before it is made, so none is bought twice. One that is dropped here,
or certainly was not billed, is left out of the journal, and so the next poll asks for it again.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue

from otel_eval_forwarder.errors import StoreUnavailableError, describe
from otel_eval_forwarder.judging.judge import REMOVED, Case, Cause, Job, JudgeError
from otel_eval_forwarder.judging.local.model import ChatModel
from otel_eval_forwarder.judging.local.scoring import Scorer, row_of
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.settings import Settings

log = logging.getLogger(__name__)

_NOT_AGAIN = "The call may have been billed, so it is not made again."
_LONGEST_HOLD_SECONDS = 60
_STORING_SECONDS = 60  # How long a paid answer waits for a ledger that is away.
_CLOSING_SECONDS = 10  # Leaves a stop its 30 s.


@dataclass(frozen=True)
class _Call:
    job: Job
    case: Case
    evaluator: str
    halted: threading.Event
    """Set once the journal refuses a call. Those queued with it are dropped, since it has changed."""


class CircuitBreaker:
    """After a failure it holds all calls for a while, and then lets one through at a time until one works."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._backoff = clock, Backoff(random.Random(), _LONGEST_HOLD_SECONDS)
        self._since = self._until = 0.0
        self.failure: JudgeError | None = None

    @property
    def holding(self) -> bool:
        """A clock that steps back ends the hold."""
        return self._since <= self._clock() < self._until

    def check(self) -> None:
        if (failure := self.failure) and self.holding:
            left = self._until - self._clock()
            raise JudgeError(failure.cause, str(failure), detail=failure.detail, retry_after=left)

    def failed(self, error: JudgeError) -> None:
        """Calls that were on their way together count as one failure."""
        now, holding = self._clock(), self.holding
        if not holding or now + error.retry_after > self._until:
            self.failure, self._since = error, now
            self._until = now + self._backoff.failed(error.retry_after)

    def succeeded(self) -> None:
        if not self.holding:
            self.failure = None
            self._backoff.reset()


class CallPool:
    def __init__(self, settings: Settings, model: ChatModel, scorer: Scorer, breaker: CircuitBreaker) -> None:
        self._model, self._scorer, self._breaker = model, scorer, breaker
        self._size = settings.judge_concurrency
        # The time-out applies to the reply's start and then to its end.
        self._lost_seconds = 2 * settings.judge_timeout_seconds + _STORING_SECONDS
        self._queue: SimpleQueue[_Call | None] = SimpleQueue()
        self._pending: set[tuple[str, str]] = set()
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()

    def pending(self) -> set[tuple[str, str]]:
        """The turn ID and evaluator of each call that is queued or on its way."""
        return self._pending.copy()

    def start(self, job: Job, calls: Iterable[tuple[Case, str]]) -> None:
        """Never blocks."""
        if self._breaker.failure:
            calls = islice(calls, 0 if self._pending or self._breaker.holding else 1)
        halted = threading.Event()
        for case, evaluator in calls:
            self._pending.add((case.turn_id, evaluator))
            self._queue.put(_Call(job, case, evaluator, halted))
            if len(self._threads) < self._size:
                # A daemon, so that a model that hangs cannot keep the process from ending.
                self._threads.append(threading.Thread(target=self._work, name="judge", daemon=True))
                self._threads[-1].start()

    def close(self) -> None:
        """Calls on their way get a few seconds to be stored."""
        self._closing.set()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while call := self._queue.get():
            try:
                if self._wanted(call):
                    self._make(call)
            except JudgeError as error:
                self._breaker.failed(error)
            except Exception as error:  # noqa: BLE001 (The next poll reports it, and the thread lives on.)
                self._breaker.failed(JudgeError(Cause.UNREACHABLE, describe(error)))
            finally:
                self._pending.discard((call.case.turn_id, call.evaluator))

    def _wanted(self, call: _Call) -> bool:
        return not (self._closing.is_set() or call.halted.is_set() or self._breaker.holding)

    def _make(self, call: _Call) -> None:
        journal, turn_id, failure = call.job.journal, call.case.turn_id, self._breaker.failure
        self._scorer.load(call.evaluator)
        if failure and failure.cause is Cause.UNCLEAR:
            self._model.models()  # A server that is still down then costs no further turn its score.
        packed = call.case.content()
        if not self._wanted(call) or not journal.begin(turn_id, call.evaluator, self._lost_seconds):
            call.halted.set()
            return
        try:
            judgement = self._judge(call, packed)
        except JudgeError as error:
            self._breaker.failed(error)
            self._store(lambda: journal.cancel(turn_id, call.evaluator))
        else:
            self._store(lambda: journal.finish(turn_id, judgement))

    def _judge(self, call: _Call, packed: bytes | None) -> Judgement:
        """Raises JudgeError only if nothing was billed and a later call may work."""
        scorer, evaluator = self._scorer, call.evaluator
        try:
            row = row_of(call.case.turn_id, packed)
            prompt = scorer.prompt(evaluator, row) if row else scorer.errored(evaluator, REMOVED)
            if isinstance(prompt, Judgement):
                return prompt
            reply = self._model.complete(prompt)
            self._breaker.succeeded()
            return scorer.read(evaluator, reply)
        except JudgeError as error:
            quote = error.detail and f"The server said: {error.detail}"
            if error.cause is Cause.REJECTED:
                self._breaker.succeeded()
                return scorer.errored(evaluator, str(error), quote)
            if error.cause is not Cause.UNCLEAR:
                raise
            self._breaker.failed(error)
            return scorer.errored(evaluator, f"{error} {_NOT_AGAIN}", quote)
        except Exception as error:  # noqa: BLE001 (One odd turn must not hold up the others.)
            return scorer.errored(evaluator, describe(error))

    def _store(self, write: Callable[[], None]) -> None:
        for _ in range(_STORING_SECONDS):
            try:
                return write()
            except StoreUnavailableError:
                if self._closing.wait(1):
                    break
        log.warning("The ledger is away, so the end of a model call was not stored.")
        return None
