"""What the runs of a user's own commands share: `evaluate`, `sample --judge` and `check --end-to-end`.

They are outside the budget and the daily limit, but count in the day's figures, and a pause stops them.
"""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TypeVar

from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.ledger import batches
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Criteria, Usage
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.ledger.states import MANUAL, PickState
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.selection.budget import refuse_if_paused

T = TypeVar("T")

SEARCH_SECONDS = 30  # How long a user waits for a run, or for its items, to be listed.
_LONGEST_POLL_SECONDS = 10  # Someone is watching.
_LONGEST_WAIT_SECONDS = 300
_PASSING = {Cause.THROTTLED: 10, Cause.UNCLEAR: 5}  # The tries for each, with no progress between them.


class Bill:
    """One run's part of the day's figures."""

    def __init__(self, ledger: Ledger, criteria: Criteria, turns: int) -> None:
        self._ledger, self.criteria, self.turns = ledger, criteria, turns
        self.key, self.at, self.usage = uuid.uuid4().hex, time.time(), Usage()

    def charge(self, db: Connection) -> None:
        """Before the request, so that the turns count if this process dies."""
        refuse_if_paused(db)
        spend(db, self.at, manual=self.turns)

    def refund(self, turns: int) -> None:
        with self._ledger.write() as db:
            spend(db, self.at, manual=-turns)

    def book(self, usage: Usage) -> Usage:
        """Takes the run's use so far. Returns the part that is new."""
        if (new := usage.beyond(self.usage)).tokens:
            with self._ledger.write() as db:
                spend(db, time.time(), tokens=new.tokens, output_tokens=new.output_tokens)
            self.usage += new
        return new

    def hand_over(self, judge: str, run_id: str) -> None:
        """Leaves an open Foundry run to `serve`, which books the rest of its tokens."""
        batch = batches.Batch(
            key=self.key,
            selection_id="",
            agent=f"({MANUAL})",
            kind=MANUAL,
            replica="",
            size=self.turns,
            created_at=self.at,
            judge=judge,
            criteria=self.criteria,
            unclear_until=self.at + SEARCH_SECONDS,
            state=PickState.SUBMITTED,
            run_id=run_id,
        )
        with self._ledger.write() as db:
            batches.add(db, batch, due_at=time.time(), **asdict(self.usage))


class Waiter:
    """Waits and retries in the foreground, and tells the user why."""

    def __init__(self, poll_seconds: float, redaction: Redaction, tell: Callable[[str], None]) -> None:
        self.seconds = min(poll_seconds, _LONGEST_POLL_SECONDS)
        self._redaction, self._tell, self._told = redaction, tell, {""}
        self._failures: Counter[Cause] = Counter()

    def ticks(self, seconds: float) -> Iterator[None]:
        """At once, and then ever less often. The last is at the deadline."""
        deadline, pause = time.monotonic() + seconds, 0.02
        yield
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(pause := min(1.5 * pause, self.seconds, left))
            yield

    def patiently(self, request: Callable[[], T]) -> T:
        """A fault that does not pass by itself gets one more try, as for a new token or a new eval."""
        while True:
            try:
                return request()
            except JudgeError as error:
                self._failures[error.cause] += 1
                tries = 1 if error.cause is Cause.REJECTED else _PASSING.get(error.cause, 2)
                if self._failures[error.cause] >= tries:
                    raise ForwarderError(self._redaction.text(error.in_full)) from None
                if error.cause in _PASSING:
                    self.tell_once(f"{error} Waiting to go on.")
                asked = min(error.retry_after, _LONGEST_WAIT_SECONDS)
                time.sleep(asked or (self.seconds if error.cause in _PASSING else 0))

    def progressed(self) -> None:
        self._failures.clear()

    def search(self, find: Callable[[], T | None], bill: Bill, cause: JudgeError, seconds: float) -> T:
        """For a run whose reply was lost. It is never requested again."""
        self._tell(f"{cause} Looking for the run, in case it was created.")
        for _ in self.ticks(min(seconds, SEARCH_SECONDS)):
            try:
                if run := find():
                    return run
            except JudgeError as error:
                self.tell_once(str(error))
        raise ForwarderError(
            f"{cause} The run is not listed, but may yet be. Before trying again, look in the portal under "
            f"eval {bill.criteria.eval_id} for a run with {BATCH_KEY} {bill.key}."
        )

    def tell_once(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            self._tell(line)
