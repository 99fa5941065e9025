"""A run that a command waits for, kept in memory where the outbox would use the ledger."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from otel_eval_forwarder.judging.judge import Ending, Job
from otel_eval_forwarder.judging.manual import Bill
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.selection.budget import refuse_if_paused


@dataclass
class MemoryJournal:
    """Implements `judging.judge.Journal`."""

    ledger: Ledger
    calls: dict[tuple[str, str], Judgement | None] = field(default_factory=dict)

    def begin(self, turn_id: str, evaluator: str, seconds: float) -> bool:
        with self.ledger.read() as db:
            refuse_if_paused(db)
        new = (turn_id, evaluator) not in self.calls
        self.calls.setdefault((turn_id, evaluator), None)
        return new

    def finish(self, turn_id: str, judgement: Judgement) -> None:
        self.calls[turn_id, judgement.evaluator] = judgement

    def cancel(self, turn_id: str, evaluator: str) -> None:
        del self.calls[turn_id, evaluator]

    def read(self) -> dict[tuple[str, str], Judgement | None]:
        return self.calls.copy()


@dataclass
class WatchedRun:
    job: Job
    run_id: str
    bill: Bill
    ending: Ending | None = None
    retries: int = 0
    """How many runs before it lacked these turns."""
    listed_by: float = math.inf
    """Until when, on the monotonic clock, a provisional ending may yet show more."""

    @property
    def judged(self) -> Mapping[str, Sequence[Judgement]]:
        """So far."""
        if self.ending:
            return self.ending.judged
        found = defaultdict(list)
        for (turn_id, _), judgement in self.job.journal.read().items():
            if judgement:
                found[turn_id].append(judgement)
        return found

    @property
    def turns_done(self) -> int:
        if self.ending:
            return len(self.job.cases)
        return sum(len(some) == len(self.job.criteria.evaluators) for some in self.judged.values())
