"""The local judge: it makes the model calls, a few at a time, on threads of its own.

A call is written to the job's journal before it is made, so none is bought twice. One that is dropped here,
or certainly was not billed, is left out of the journal, and so the next poll asks for it again.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from queue import SimpleQueue

from otel_eval_forwarder.errors import StoreUnavailableError, UsageError, describe
from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.judge import (
    REMOVED,
    Capacity,
    Case,
    Cause,
    Ending,
    Job,
    JudgeError,
    Report,
    Started,
)
from otel_eval_forwarder.judging.local.chat import ChatModel
from otel_eval_forwarder.judging.local.prompts import LIBRARY
from otel_eval_forwarder.judging.local.scoring import Scorer, can_judge, cause_of, row_of
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement, Usage
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.settings import PREFIX, Settings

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


# The local judge, as the outbox sees it. A run is nothing but its job's journal of calls.

_TURNS_A_RUN = 25  # Scores are published when a run ends, so runs are short.
_TOO_LATE = f"The model did not get to it within {PREFIX}RUN_TIMEOUT_SECONDS."
_LISTED_MODELS = 10


def check_settings(settings: Settings) -> None:
    """Raises UsageError. The model and the library are asked for only where calls will be made."""
    catalog = EvaluatorCatalog(settings)
    for agent in ("", *settings.agent_evaluators):
        if not catalog.rubrics and not _evaluators(catalog, agent):
            able = [name for name, entry in BUILT_IN.items() if entry.inputs and entry.needs_model]
            raise UsageError(
                f"The local judge cannot run {', '.join(catalog.names(agent))}, for want of a Foundry "
                f"project. It runs rubrics, and these: {', '.join(able)}."
            )
    if left_out := sorted(name for name in catalog.used if not can_judge(catalog, name)):
        log.warning("The local judge leaves out %s, for want of a Foundry project.", ", ".join(left_out))
    if settings.judge_url and not settings.dry_run:
        _connect(settings)


class LocalJudge:
    """Raises UsageError if a setting or the library is missing. Makes no request until it is polled."""

    name = "local"
    reads_insights = False

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self._settings, self._clock = settings, clock
        self._catalog, self._model = EvaluatorCatalog(settings), _connect(settings)
        self._scorer, self._breaker = Scorer(self._catalog, self._model), CircuitBreaker(clock)
        self._pool = CallPool(settings, self._model, self._scorer, self._breaker)
        self.poll_seconds = min(1.0, settings.poll_seconds)
        self.capacity = Capacity(_TURNS_A_RUN, open_runs=max(2, settings.judge_concurrency))

    def probe(self) -> tuple[bool, str]:
        """Whether a free request confirms the model, and what it shows. Raises JudgeError."""
        model, listed = self._model, self._model.models()
        if not listed:
            return False, f"{model.host} answers. Only a call can show whether it serves {model.name}."
        if model.name in listed or f"{model.name}:latest" in listed:
            return True, f"{model.host} serves {model.name}."
        others = ", ".join(listed[:_LISTED_MODELS])
        return False, f"{model.host} answers, but lists {others}, not {model.name}."

    def most_tokens(self, agent: str, case: Case) -> list[Usage]:
        """A bound for each call that the turn needs. No token is shorter than a byte."""
        row = row_of(case.turn_id, case.content())
        prompts = [self._scorer.prompt(name, row) for name in _evaluators(self._catalog, agent) if row]
        sizes = [
            (sum(len(each["content"].encode()) for each in p.messages), self._model.output_tokens(p))
            for p in prompts
            if not isinstance(p, Judgement)
        ]
        return [Usage(taken, given, taken + given) for taken, given in sizes]

    def prepare(self, agent: str) -> Criteria:
        """Raises while the model is failing, so that no more picks count as sent."""
        self._breaker.check()
        versions = {name: self._catalog.version(name) for name in _evaluators(self._catalog, agent)}
        return Criteria(self.name, self._model.name, versions)

    def weigh(self, case: Case) -> int:
        return 0

    def submit(self, job: Job) -> Started:
        return Started(job.key, job.key)

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[Sequence[Started]]:
        yield [Started(key, key) for key in keys]

    def poll(self, job: Job, run_id: str) -> Report:
        pending = self._pool.pending()  # First: a call that ends meanwhile is then in one or the other.
        begun = job.journal.read()
        usage = sum((each.usage for each in begun.values() if each and each.usage), Usage())
        calls = [(case, name) for case in job.cases for name in job.criteria.evaluators]
        left = [(case, name) for case, name in calls if (case.turn_id, name) not in begun]
        idle = [(case, name) for case, name in left if (case.turn_id, name) not in pending]
        on_its_way = None in begun.values() or len(idle) < len(left)
        late = self._clock() >= job.created_at + self._settings.run_timeout_seconds
        if not on_its_way and (late or not left):
            return Report(usage, self._ending(job, begun, late=bool(left)))
        if not on_its_way:
            self._breaker.check()
        if not late:
            self._pool.start(job, idle)
        return Report(usage)

    def close(self) -> None:
        self._pool.close()
        self._model.close()

    def _ending(self, job: Job, begun: Mapping[tuple[str, str], Judgement | None], *, late: bool) -> Ending:
        judged, advice = {}, {}
        for case in job.cases:
            made = {name: begun.get((case.turn_id, name)) for name in job.criteria.evaluators}
            scores = [found or self._scorer.errored(name, _TOO_LATE) for name, found in made.items()]
            paid = any(each.score is not None or (each.usage and each.usage.tokens) for each in scores)
            if paid or (any(made.values()) and case.content()):
                judged[case.turn_id] = scores
                advice[case.turn_id] = next((cause_of(s) for s in scores if s.verdict == "errored"), "")
        if late:
            return Ending(judged, "missing", f"{_TOO_LATE} {self._breaker.failure or ''}".strip(), advice)
        return Ending(judged, "failed", REMOVED, advice)


def _connect(settings: Settings) -> ChatModel:
    if not find_spec(LIBRARY):
        raise UsageError(
            "The local judge needs the extra `local`, which holds azure-ai-evaluation. "
            "In the project's folder, run: pip install '.[local]'"
        )
    return ChatModel(settings)


def _evaluators(catalog: EvaluatorCatalog, agent: str) -> list[str]:
    return [name for name in catalog.names(agent) if can_judge(catalog, name)]
