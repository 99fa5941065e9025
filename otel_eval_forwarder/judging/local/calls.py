"""Makes the local judge's model calls, on threads of its own.

A call is written to its run's journal before it is made, so none is bought twice. One that certainly was not
billed is taken out again. A subject's calls go one after another, so that their shared prefix is cached.

After a failure no further call starts until a test call, which holds no turn's text, has worked. If the test
fails too, the judge is at fault, and subjects wait. If it works, the fault lies with that one subject.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import median

from otel_eval_forwarder.errors import StoreUnavailableError, describe
from otel_eval_forwarder.judging.evaluators import BUILT_IN
from otel_eval_forwarder.judging.judge import BYTES_A_TOKEN, REMOVED, Cause, JudgeError, Subject, Submission
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.judging.local import prompts, scoring
from otel_eval_forwarder.judging.local.chat import CallError, ChatModel, Completion, Failure
from otel_eval_forwarder.judging.local.context import CutDetector
from otel_eval_forwarder.judging.local.prompts import Prompt
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.judgements import Judgement, Usage
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.retry import RetryGate
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30
_LONGEST_PAID_PAUSE_SECONDS = 900  # Between test calls that fail and may be billed.
_RATE_LIMIT_SECONDS = 60  # Rate limits are counted by the minute.
_STRIKES = 3  # So many failures in a row are no accident.
_REQUESTS_A_CALL = 6  # The call and the tests that it can lead to, each timed at its start and at its end.
_STORING_SECONDS = 60  # How long a paid answer waits for a ledger that is away.
_CLOSING_SECONDS = 10  # Leaves a stop its 30 s.
_LOOK_SECONDS = 0.05  # How often a pause is checked for its end.

_NOT_AGAIN = "The call may have been billed, so it is not made again."
_ONLY_THIS = "The model's server answers a test call, but"
_NO_VERDICT = (
    f"The model gives no verdict as JSON, even for a tiny test. Set {PREFIX}JUDGE_MODEL to a larger model "
    "that follows instructions."
)


class Concurrency:
    """How many calls may run at once. It starts at one, and doubles while that helps.

    A server that queues calls takes twice as long over each when it is given twice as many. Its queue counts
    against the time-out, so the limit is raised only where even such a server would answer in time.
    """

    _ROUND = 3  # Calls whose median time is compared.
    _REST = 10  # Rounds before a limit that did not help is tried again.

    def __init__(self, settings: Settings) -> None:
        self._most, self._slow = settings.judge_concurrency, 0.75 * settings.judge_timeout_seconds
        self._times: list[float] = []
        self._lower: list[tuple[int, float]] = []
        """Each lower limit on the way up, with a call's usual time under it."""
        self._resting = 0
        self.limit = 1

    def answered(self, seconds: float, running: int) -> None:
        """Takes a call's time, and how many ran once it had begun. Only calls at the limit show anything."""
        if seconds > self._slow:
            self.reset()
        elif running == self.limit:
            self._times.append(seconds)
            if len(self._times) == self._ROUND:
                self._adjust(median(self._times), max(self._times))
                self._times.clear()

    def reset(self) -> None:
        self._resting = self._REST if self.limit > 1 else self._resting
        self.limit, self._times, self._lower = 1, [], []

    def _adjust(self, usual: float, slowest: float) -> None:
        lower, before = self._lower[-1] if self._lower else (1, usual)
        higher = min(self._most, 2 * self.limit)
        if usual > before * (1 + self.limit / lower) / 2:  # That is nearer to queueing than to no delay.
            self.limit, self._resting = self._lower.pop()[0], self._REST
        elif self._resting:
            self._resting -= 1
        elif higher > self.limit and slowest * higher / self.limit < self._slow:
            self._lower.append((self.limit, usual))
            self.limit = higher


class Prober:
    """Makes test calls, and charges their tokens to the day."""

    def __init__(self, model: ChatModel, judges: Judges) -> None:
        self._model, self._judges = model, judges

    @property
    def paused(self) -> bool:
        with self._judges.ledger.read() as db:
            return spending.current_pause(db) is not None

    def ask_for_verdict(self, test: Prompt) -> None:
        """Raises CallError unless the model gives one."""
        reply = self._call(test)
        still_thinking = reply.thought and reply.finish_reason == "length"
        if not still_thinking and not scoring.tries_a_verdict(reply):
            detail = " ".join(reply.text[:300].split())
            raise CallError(Failure.LOST, Cause.DENIED, _NO_VERDICT, detail=detail)

    def count_tokens(self, padding: int) -> int:
        """Implements `context.Measure`."""
        reply = self._call(prompts.probe_prompt(padding=padding))
        return reply.usage.input_tokens if reply.usage else 0

    def _call(self, prompt: Prompt) -> Completion:
        estimate = Usage(prompt.size // BYTES_A_TOKEN)
        try:
            reply = self._model.negotiate(prompt)
        except CallError as error:
            if error.failure is Failure.LOST:
                self._charge(estimate)
            raise
        self._charge(reply.usage or estimate + Usage(0, len(reply.text) // BYTES_A_TOKEN))
        return reply

    def _charge(self, usage: Usage) -> None:
        self._judges.tested += usage
        parts = {"output_tokens": usage.output_tokens, "cached_tokens": usage.cached_tokens}
        try:
            with self._judges.ledger.write() as db:
                spending.spend(db, self._judges.clock(), tokens=usage.tokens, dry_run=False, **parts)
        except StoreUnavailableError:
            log.warning("The ledger is away, so a test call's %d tokens were not counted.", usage.tokens)


@dataclass
class _Task:
    """The calls that one subject still needs."""

    submission: Submission
    subject: Subject
    criteria: list[Criteria]
    refusals: int = 0
    """How often in a row its next call was refused unbilled."""
    refused_since: float = 0


class _UnbilledError(Exception):
    """The call is to be made later."""


class CallPool:
    def __init__(
        self, settings: Settings, model: ChatModel, prober: Prober, clock: Callable[[], float]
    ) -> None:
        self._model, self._prober, self._clock = model, prober, clock
        self._most_threads, self._concurrency = settings.judge_concurrency, Concurrency(settings)
        self._lost_seconds = _REQUESTS_A_CALL * settings.judge_timeout_seconds + _STORING_SECONDS
        self._cuts = CutDetector(prober.count_tokens)
        self._gate = RetryGate(clock, random.Random(), _LONGEST_PAUSE_SECONDS)
        self._changed, self._closing = threading.Condition(), threading.Event()
        self._testing = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._queue: deque[_Task] = deque()
        self._pending: set[tuple[str, str]] = set()
        """The run's key and the subject's ID of each task that is queued or under way."""
        self._running = self._without_verdict = self._largest_accepted = 0
        self._to_test: Prompt | None = None
        """The test call that must work before any other call starts."""
        self._fault: JudgeError | None = None
        """Why the latest test call failed."""
        self._throttling: JudgeError | None = None
        """The refusal whose Retry-After has closed the gate."""
        self._faulty_since = self._progress_at = 0.0

    @property
    def busy(self) -> bool:
        """Whether a call is under way or about to start."""
        with self._changed:
            waiting = bool(self._queue or self._to_test) and not self._closing.is_set()
            return bool(self._running) or (waiting and not self._gate.closed)

    def check(self) -> None:
        """Raises while the judge is at fault, or asks for a pause and has let no call through lately."""
        left, stalled = self._gate.seconds_left, self._clock() - self._progress_at > _RATE_LIMIT_SECONDS
        if error := self._fault or (self._throttling if left and stalled else None):
            # The next test call should have ended by the time that the driver asks again.
            wait = min(left, max(error.retry_after, _LONGEST_PAUSE_SECONDS)) + 1
            raise JudgeError(error.cause, str(error), detail=error.detail, retry_after=wait)

    def pending(self, submission: Submission) -> set[str]:
        """The IDs of the run's subjects that are queued or under way."""
        with self._changed:
            return {subject_id for key, subject_id in self._pending if key == submission.key}

    def start(self, submission: Submission, calls: Iterable[tuple[Subject, list[Criteria]]]) -> None:
        """Never blocks."""
        with self._changed:
            for subject, criteria in calls:
                self._pending.add((submission.key, subject.id))
                rubrics_together = sorted(criteria, key=lambda each: bool(each.rubric))
                self._queue.append(_Task(submission, subject, rubrics_together))
                if len(self._threads) < self._most_threads:
                    # A daemon, so that a model that hangs cannot keep the process from ending.
                    self._threads.append(threading.Thread(target=self._work, name="judge", daemon=True))
                    self._threads[-1].start()
            self._changed.notify_all()

    def drop(self, submission: Submission) -> None:
        """Forget the run's queued subjects. The next poll can ask for them again."""
        with self._changed:
            for task in [task for task in self._queue if task.submission.key == submission.key]:
                self._pending.remove((submission.key, task.subject.id))
            self._queue = deque(task for task in self._queue if task.submission.key != submission.key)

    def close(self) -> None:
        """Calls on their way get a few seconds to be stored."""
        with self._changed:
            self._closing.set()
            self._changed.notify_all()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while step := self._next_step():
            try:
                step()
            except Exception as error:  # noqa: BLE001 (The step is tried again, and the thread lives on.)
                log.warning("The local judge is held up: %s", describe(error))
                self._gate.failed()
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _next_step(self) -> Callable[[], object] | None:
        """A test call waits until nothing else runs, so that a busy server is not taken for a broken one."""
        with self._changed:
            while not self._closing.is_set():
                if self._gate.closed:
                    self._changed.wait(_LOOK_SECONDS)
                elif self._to_test and not self._running:
                    self._running += 1
                    return partial(self._test_unless_paused, self._to_test)
                elif self._queue and not self._to_test and self._running < self._concurrency.limit:
                    self._running += 1
                    return partial(self._advance, self._queue.popleft(), self._running)
                else:
                    self._changed.wait()
        return None

    def _advance(self, task: _Task, running: int) -> None:
        """Make the task's next call, and queue what is left of it."""
        requeue = None
        try:
            if not self._call(task, running):
                self.drop(task.submission)
            elif len(task.criteria) > 1:
                task.criteria, task.refusals, requeue = task.criteria[1:], 0, deque.appendleft
        except _UnbilledError:
            requeue = deque.append  # The others go first, in case only this one is refused.
        finally:
            with self._changed:
                if requeue:
                    requeue(self._queue, task)
                else:
                    self._pending.remove((task.submission.key, task.subject.id))

    def _call(self, task: _Task, running: int) -> bool:
        """False if the journal allows no call, as during a pause. Raises _UnbilledError."""
        journal, subject_id, evaluator = task.submission.journal, task.subject.id, task.criteria[0].evaluator
        if evaluator in BUILT_IN:
            prompts.load_evaluator(evaluator)
        prompt = _prompt(task)
        if self._closing.is_set() or not journal.begin(subject_id, evaluator, self._lost_seconds):
            return False
        try:
            judgement = prompt if isinstance(prompt, Judgement) else self._judge(task, prompt, running)
        except _UnbilledError:
            self._store(lambda: journal.cancel(subject_id, evaluator))
            raise
        except Exception as error:  # noqa: BLE001 (One odd reply must not hold up the others.)
            judgement = scoring.errored(task.criteria[0], describe(error), usage=None)
        self._store(lambda: journal.finish(subject_id, judgement))
        return True

    def _judge(self, task: _Task, prompt: Prompt, running: int) -> Judgement:
        criteria, sent, began = task.criteria[0], self._model.parameters(prompt), time.monotonic()
        try:
            reply = self._model.complete(prompt)
        except CallError as error:
            cause, usage = self._blame(task, prompt, error, sent)
            said = error.detail and f"The server said: {error.detail}"
            return scoring.errored(criteria, cause, said, usage)
        usable = scoring.tries_a_verdict(reply)
        with self._changed:
            self._concurrency.answered(time.monotonic() - began, running)
            self._gate.succeeded()
            self._progress_at = self._clock()
            self._largest_accepted = max(self._largest_accepted, prompt.size)
            self._without_verdict = 0 if usable else self._without_verdict + 1
            if self._without_verdict >= _STRIKES:
                self._to_test, self._without_verdict = prompts.probe_prompt(prompt), 0
        if reply.usage and (cut := self._cuts.cut(prompt.text, reply.usage.input_tokens)):
            return scoring.errored(criteria, str(cut), usage=reply.usage)
        return scoring.read(criteria, prompt, reply)

    def _blame(self, task: _Task, prompt: Prompt, error: CallError, sent: object) -> tuple[str, Usage | None]:
        """Why this call gets no score, and what it used. Raises _UnbilledError if it can be made later."""
        with self._changed:
            self._to_test = test = prompts.probe_prompt(prompt)
            if error.failure is not Failure.REFUSED:
                self._concurrency.reset()
        if error.failure is Failure.LOST:
            return f"{error} {_NOT_AGAIN}", None
        if error.failure is Failure.PASSING:
            return self._give_up_or_wait(task, prompt, error), Usage()
        with self._testing:
            if self._fault or not self._test(test):
                raise _UnbilledError
        if error.failure is Failure.BROKEN:
            return f"HTTP {error.status}: {_ONLY_THIS} failed on this turn. {_NOT_AGAIN}", None
        if self._model.parameters(prompt) != sent:  # The test has found better ones.
            raise _UnbilledError
        why = "It may be too long for the model's context, or have met a content filter."
        return f"HTTP {error.status}: {_ONLY_THIS} refuses this turn. {why}", Usage()

    def _give_up_or_wait(self, task: _Task, prompt: Prompt, error: CallError) -> str:
        """A refusal that may pass is the subject's own only if it lasts a minute in which tests alone work.

        This process then left the rate limit unused. A call no larger than one that it took can always fit.
        """
        now, rate_limited = self._clock(), error.status == 429
        task.refusals, task.refused_since = task.refusals + 1, task.refused_since if task.refusals else now
        lasted = now - max(task.refused_since, self._progress_at) >= _RATE_LIMIT_SECONDS
        could_fit = rate_limited and prompt.size <= self._largest_accepted
        if task.refusals >= _STRIKES and lasted and not could_fit and not self._fault:
            why = "It is too large for the rate limit, so raise that." if rate_limited else ""
            return f"HTTP {error.status}: {_ONLY_THIS} keeps refusing this turn. {why}".strip()
        if rate_limited:
            self._model.lower_cap()
        with self._changed:
            # The server's words are not kept, since they may quote the turn.
            asked = min(error.retry_after, _RATE_LIMIT_SECONDS)
            self._throttling = JudgeError(Cause.THROTTLED, str(error)) if asked else None
            self._gate.failed(asked)
        raise _UnbilledError

    def _test_unless_paused(self, test: Prompt) -> None:
        if self._prober.paused:
            self._gate.hold(1)
        else:
            self._test(test)

    def _test(self, test: Prompt) -> bool:
        """Whether the judge works."""
        try:
            self._prober.ask_for_verdict(test)
        except CallError as error:
            with self._changed:
                self._faulty_since = self._faulty_since if self._fault else self._clock()
                paid = min(self._clock() - self._faulty_since, _LONGEST_PAID_PAUSE_SECONDS)
                self._gate.failed(paid if error.failure is Failure.LOST else error.retry_after)
                self._fault, self._to_test = error, test
            return False
        with self._changed:
            if self._fault:
                self._progress_at = self._clock()
                self._gate.succeeded()
            self._fault = self._to_test = None
        return True

    def _store(self, write: Callable[[], None]) -> None:
        for _ in range(_STORING_SECONDS):
            try:
                return write()
            except StoreUnavailableError:
                if self._closing.wait(1):
                    break
        log.warning("The ledger is away, so the end of a model call was not stored.")
        return None


def _prompt(task: _Task) -> Prompt | Judgement:
    """A judgement if no call is needed."""
    criteria = task.criteria[0]
    try:
        row = task.subject.row()
        return scoring.prompt_for(criteria, row) if row else scoring.errored(criteria, REMOVED)
    except StoreUnavailableError:
        raise
    except Exception as error:  # noqa: BLE001 (One odd turn must not hold up the others.)
        return scoring.errored(criteria, describe(error))
