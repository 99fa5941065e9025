"""A user's command as the owner of jobs: it has the driver judge its subjects, and waits for their scores.

The subjects and their scores stay in this process. The ledger gets only the jobs' states and the spending, so
a command counts in the day's figures and `pause` stops it.
"""

import logging
import random
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.driver import Driver
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY
from otel_eval_forwarder.judging.judge import Cause, Ending, JudgeError, Subject
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger import batches, jobs
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.jobs import JobFilter
from otel_eval_forwarder.ledger.judgements import Scored, Usage
from otel_eval_forwarder.ledger.judges import FAILURES_IN_A_ROW, Stage
from otel_eval_forwarder.ledger.states import UNFINISHED, UNSENT, JobState
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.selection.limits import refuse_if_paused

SEARCH_SECONDS = 30  # How long a user waits for a run whose reply was lost to be listed.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
# How many failures in a row end the command. Any other cause gets a second try, as with a new token.
_TRIES = {Cause.REJECTED: 1, Cause.UNCLEAR: 5, Cause.THROTTLED: 10}
_TRIES_FOR_A_PAID_RUN = 10

Advance = Callable[[int], None]


class Command:
    """Implements `driver.JobOwner`. Open one with `app.judging.open_command`."""

    def __init__(self, judges: Judges, tell: Callable[[str], None]) -> None:
        self.command, self.judges, self.ledger = uuid.uuid4().hex, judges, judges.ledger
        self.usage = Usage()
        self.failure: BaseException | None = None
        """What ended the judging early. Nothing more is sent after it."""
        self._tell, self._told = tell, {""}
        self._halted = threading.Event()
        self._driver = Driver(
            judges, self, Metrics(), replica=self.command, rng=random.Random(), stopping=self._halted
        )
        self._subjects: dict[str, Subject] = {}
        self._scored: dict[str, list[Scored]] = {}
        self._failures: Counter[Stage] = Counter()
        self._fatal: JudgeError | None = None
        self._lost_reply: JudgeError | None = None

    def criteria(
        self, agent: str, level: Level = Level.TURN, evaluators: str | None = None
    ) -> list[Criteria]:
        return self.judges.for_level(level).criteria(agent, level, evaluators)

    def ceiling(self, subjects: Sequence[Subject]) -> tuple[int, Usage | None]:
        """The most judgements that these subjects need, and the most tokens if those can be known."""
        bounds = [self.judges.for_level(subject.level).most_tokens(subject) for subject in subjects]
        if None in bounds:
            return sum(len(self.criteria(s.agent, s.level, s.evaluators)) for s in subjects), None
        calls = [call for some in bounds for call in some or ()]
        return len(calls), sum(calls, Usage())

    def judge(
        self, subjects: Sequence[Subject], advance: Advance = lambda _: None, *, wait: bool = True
    ) -> dict[str, list[Scored]]:
        """Each subject's scores, by its ID. After a failure or Ctrl-C it returns the scores so far.

        `advance` is told how many more subjects are done. Without `wait`, it returns once the runs exist.
        """
        self._subjects, self._scored = {subject.id: subject for subject in subjects}, {}
        if self.failure or not subjects:
            return {}
        groups = [(s.id, s.agent, f"{s.agent} {s.level} {s.evaluators}") for s in self._subjects.values()]
        try:
            with self.ledger.write() as db:
                refuse_if_paused(db)
                jobs.add_for_command(db, self.command, groups, self.judges.clock())
            self._drive(advance, UNFINISHED if wait else (*UNSENT, JobState.SUBMITTING))
        except (ForwarderError, KeyboardInterrupt) as error:
            self.failure = error
            self._abandon()
        finally:
            with self.ledger.write() as db:
                self.usage += batches.used_by(db, self.command) + self.judges.tested
                self.judges.tested = Usage()
                jobs.end_command(db, self.command)
        return self._scored

    def _drive(self, advance: Advance, unfinished: Sequence[JobState]) -> None:
        only, shown, pause = JobFilter(self.command), 0, _SHORTEST_PAUSE
        while True:
            self._driver.step()
            if self._lost_reply:
                self._search(self._lost_reply)
            with self.ledger.read() as db:
                counts, done = (
                    jobs.counts(db, only, self.judges.clock()),
                    batches.count_done(db, self.command),
                )
                if counts.count(*(UNFINISHED if self.judges.current.capacity.by_call else UNSENT)):
                    refuse_if_paused(db)
            if done > shown:
                self._failures[Stage.POLL] = 0
            advance(done - shown)
            shown = done
            if not counts.count(*unfinished):
                break
            if self._fatal:
                raise ForwarderError(self.judges.redaction.text(self._fatal.in_full))
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        for (state, note), count in counts.notes.items():
            if state not in (JobState.SCORED, *UNFINISHED) and note not in self._told:
                self._tell(f"{count} of the picks got no scores. {note}")

    def _search(self, error: JudgeError) -> None:
        """Look for a run whose reply was lost. A command never requests it again."""
        self._tell(f"{error} Looking for the run, in case it was created.")
        (batch,) = (batch for batch in self._open_batches() if batch.state == JobState.SUBMITTING)
        deadline = time.monotonic() + min(SEARCH_SECONDS, self.judges.settings.reconcile_seconds)
        self._halted.clear()
        while True:
            self._driver.follow()
            if any(one.key == batch.key and one.run_id for one in self._open_batches()):
                self._lost_reply = None
                return
            if time.monotonic() >= deadline:
                raise ForwarderError(
                    f"{error} The run is not listed, but may yet be. Before trying again, look in the portal "
                    f"under eval {batch.criteria.eval_id} for a run with {BATCH_KEY} {batch.key}."
                )
            time.sleep(_SHORTEST_PAUSE)

    def _abandon(self) -> None:
        self.judges.close()  # Calls that are on their way get to end.
        for batch in self._open_batches():
            if batch.by_call:
                self._driver.give_up(batch, "failed", "")
            elif batch.run_id:
                self._tell(f"Run {batch.run_id} goes on in Foundry.")

    def _open_batches(self) -> list[Batch]:
        with self.ledger.read() as db:
            return batches.open_batches(db, JobFilter(self.command))

    # What the driver asks of its jobs' owner.

    def subjects(self, ids: Sequence[str]) -> list[Subject]:
        return [self._subjects[id_] for id_ in ids]

    def unfit(self, subject_id: str) -> str:
        return ""

    def poll_after(self, age: float, seconds: float) -> float:
        """Someone is watching, so a young run is polled sooner."""
        return min(seconds, age / 2)

    def say(self, level: int, message: str) -> None:
        if level >= logging.WARNING and message not in self._told:
            self._told.add(message)
            self._tell(message)

    def worked(self, db: Connection, judge: str, *stages: Stage) -> None:
        """A poll of a run that is made call by call shows nothing by itself."""
        for stage in stages:
            if stage is not Stage.POLL or not self.judges.current.capacity.by_call:
                self._failures[stage] = 0

    def failed(self, db: Connection, judge: str, stage: Stage, error: JudgeError, times: int) -> None:
        self._failures[stage] += times
        tries = _TRIES.get(error.cause, 2)
        if stage is Stage.SCORE:
            tries = FAILURES_IN_A_ROW
        elif stage is Stage.POLL and not self.judges.current.capacity.by_call:
            tries = _TRIES_FOR_A_PAID_RUN
        if error.cause is Cause.UNCLEAR and stage is Stage.SEND and error.held_subjects:
            self._lost_reply = error
            self._halted.set()
        elif self._failures[stage] >= tries:
            self._fatal = error
            self._halted.set()
        elif error.cause in (Cause.THROTTLED, Cause.UNCLEAR):
            self.say(logging.WARNING, f"{error} Waiting to go on.")

    def finished(self, db: Connection, batch: Batch, ending: Ending, now: float) -> None:
        for advice in ending.advice.values():
            self.say(logging.WARNING, advice)
        for id_, judgements in ending.judged.items():
            trace_id = self._subjects[id_].trace_id if id_ in self._subjects else ""
            masked = (one.masked(self.judges.redaction, trace_id) for one in judgements)
            self._scored[id_] = list(map(batch.criteria.scored, masked))
