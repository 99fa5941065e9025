"""The local judge: it makes the model calls, a few at a time, on threads of its own.

A call is written to the run's journal before it is made, so none is bought twice. One that is dropped here,
or certainly was not billed, is left out of the journal, and so the next poll asks for it again.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice
from queue import SimpleQueue
from urllib.parse import urlsplit

from otel_eval_forwarder.errors import StoreUnavailableError, UsageError, describe
from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.judge import (
    BYTES_A_TOKEN,
    REMOVED,
    REPLY_TOKENS,
    Capacity,
    Cause,
    Check,
    Ending,
    JudgeError,
    Report,
    Size,
    Started,
    Status,
    Subject,
    Submission,
)
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.judging.local.chat import ChatModel
from otel_eval_forwarder.judging.local.prompts import LIBRARY, Prompt
from otel_eval_forwarder.judging.local.scoring import Scorer, can_judge, cause_of, row_of
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Judgement, Usage
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.retry import RetryGate
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)

_NOT_AGAIN = "The call may have been billed, so it is not made again."
_LONGEST_HOLD_SECONDS = 60
_STORING_SECONDS = 60  # How long a paid answer waits for a ledger that is away.
_CLOSING_SECONDS = 10  # Leaves a stop its 30 s.


@dataclass(frozen=True)
class _Call:
    submission: Submission
    subject: Subject
    evaluator: str
    halted: threading.Event
    """Set once the journal refuses a call. Those queued with it are dropped, since it has changed."""


class CircuitBreaker:
    """After a failure it holds all calls for a while, and then lets one through at a time until one works."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._gate = RetryGate(clock, random.Random(), _LONGEST_HOLD_SECONDS)
        self.failure: JudgeError | None = None

    @property
    def holding(self) -> bool:
        return self._gate.closed

    def check(self) -> None:
        if (failure := self.failure) and (left := self._gate.seconds_left):
            raise JudgeError(failure.cause, str(failure), detail=failure.detail, retry_after=left)

    def failed(self, error: JudgeError) -> None:
        self.failure = error
        self._gate.failed(error.retry_after)

    def succeeded(self) -> None:
        if not self.holding:
            self.failure = None
            self._gate.succeeded()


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

    def start(self, submission: Submission, calls: Iterable[tuple[Subject, str]]) -> None:
        """Never blocks."""
        if self._breaker.failure:
            calls = islice(calls, 0 if self._pending or self._breaker.holding else 1)
        halted = threading.Event()
        for subject, evaluator in calls:
            self._pending.add((subject.id, evaluator))
            self._queue.put(_Call(submission, subject, evaluator, halted))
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
                self._pending.discard((call.subject.id, call.evaluator))

    def _wanted(self, call: _Call) -> bool:
        return not (self._closing.is_set() or call.halted.is_set() or self._breaker.holding)

    def _make(self, call: _Call) -> None:
        journal, turn_id, failure = call.submission.journal, call.subject.id, self._breaker.failure
        self._scorer.load(call.evaluator)
        if failure and failure.cause is Cause.UNCLEAR:
            self._model.models()  # A server that is still down then costs no further turn its score.
        packed = call.subject.content()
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
            row = row_of(call.subject.id, packed)
            prompt = scorer.prompt(evaluator, row) if row else scorer.errored(evaluator, REMOVED)
            if isinstance(prompt, Judgement):
                return prompt
            reply = self._model.complete(prompt)
            self._breaker.succeeded()
            return replace(scorer.read(evaluator, reply), usage=reply.usage if reply.usage.tokens else None)
        except JudgeError as error:
            quote = error.detail and f"The server said: {error.detail}"
            if error.cause is Cause.REJECTED:
                self._breaker.succeeded()
                return scorer.errored(evaluator, str(error), quote)
            if error.cause is not Cause.UNCLEAR:
                raise
            self._breaker.failed(error)
            return replace(scorer.errored(evaluator, f"{error} {_NOT_AGAIN}", quote), usage=None)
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


# The local judge, as the driver sees it. A run is nothing but its journal of calls.

_TURNS_A_RUN = 25  # Scores are published when a run ends, so runs are short.
_TOO_LATE = f"The model did not get to it within {PREFIX}RUN_TIMEOUT_SECONDS."
_LISTED_MODELS = 10


class LocalJudge:
    """Raises UsageError if a setting or the library is missing. Makes no request until it is polled."""

    name = "local"

    def __init__(self, judges: Judges) -> None:
        settings = self._settings = judges.settings
        self._clock = judges.clock
        self._catalog, self._model = EvaluatorCatalog(settings), _connect(settings)
        self._scorer, self._breaker = Scorer(self._catalog, self._model), CircuitBreaker(self._clock)
        self._pool = CallPool(settings, self._model, self._scorer, self._breaker)
        self.poll_seconds = min(1.0, settings.poll_seconds)
        self.capacity = Capacity(_TURNS_A_RUN, open_runs=max(2, settings.judge_concurrency), by_call=True)

    @staticmethod
    def check_settings(settings: Settings) -> list[str]:
        """The model and the library are asked for only where calls will be made."""
        catalog = EvaluatorCatalog(settings)
        for agent in ("", *settings.agent_evaluators):
            if not catalog.rubrics and not any(can_judge(catalog, name) for name in catalog.names(agent)):
                able = [name for name, entry in BUILT_IN.items() if entry.runs_locally]
                raise UsageError(
                    f"The local judge cannot run {', '.join(catalog.names(agent))}, for want of a Foundry "
                    f"project. It runs rubrics, and these: {', '.join(able)}."
                )
        if left_out := sorted(name for name in catalog.used if not can_judge(catalog, name)):
            log.warning("The local judge leaves out %s, for want of a Foundry project.", ", ".join(left_out))
        if settings.judge_url and not settings.dry_run:
            _connect(settings)
        return [
            name for name in dict.fromkeys([*catalog.names(), *catalog.rubrics]) if can_judge(catalog, name)
        ]

    @staticmethod
    def checks(settings: Settings) -> list[Check]:
        return [
            ("endpoint", lambda: _check_url(settings), ()),
            ("judge", lambda: _check_model(settings), ("evaluators", "endpoint")),
        ]

    def authenticate(self) -> None:
        """A token for Azure OpenAI is fetched with the first call."""

    def criteria(self, agent: str, level: Level, evaluators: str | None = None) -> list[Criteria]:
        names = (name for name in self._catalog.names(agent, evaluators) if can_judge(self._catalog, name))
        return [self._catalog.criteria(name, self.name, self._model.name, level) for name in names]

    def most_tokens(self, subject: Subject) -> list[Usage]:
        """No token is shorter than a byte."""
        names = [one.evaluator for one in self.criteria(subject.agent, subject.level, subject.evaluators)]
        return [
            Usage(_bytes(p), self._model.output_tokens(p)) for p in self._prompts(subject, names).values()
        ]

    def prepare(self, agent: str, level: Level, evaluators: str | None = None) -> CriteriaSet:
        """Raises while the model is failing, so that no more picks count as sent."""
        self._breaker.check()
        return CriteriaSet(
            self.name, self.name, {c.evaluator: c for c in self.criteria(agent, level, evaluators)}
        )

    def size(self, subject: Subject, criteria: CriteriaSet) -> Size:
        prompts = self._prompts(subject, criteria.by_evaluator)
        return Size(
            usage={name: Usage(_bytes(p) // BYTES_A_TOKEN, REPLY_TOKENS) for name, p in prompts.items()}
        )

    def _prompts(self, subject: Subject, evaluators: Iterable[str]) -> dict[str, Prompt]:
        """By evaluator, for those that need a call."""
        prompts = {}
        with suppress(Exception):  # The call reports an odd turn as errored.
            row = row_of(subject.id, subject.content())
            prompts = {name: self._scorer.prompt(name, row) for name in evaluators if row}
        return {name: prompt for name, prompt in prompts.items() if isinstance(prompt, Prompt)}

    def without(self, criteria: CriteriaSet, skipped: Mapping[str, str]) -> CriteriaSet:
        """This judge decides call by call what applies, so its sizes skip nothing."""
        return criteria

    def submit(self, submission: Submission) -> Started:
        return Started(submission.key, submission.key)

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[Sequence[Started]]:
        yield [Started(key, key) for key in keys]

    def poll(self, submission: Submission, run_id: str) -> Report:
        pending = self._pool.pending()  # First: a call that ends meanwhile is then in one or the other.
        begun = submission.journal.read()
        usage = sum((each.usage for each in begun.values() if each and each.usage), Usage())
        calls = [
            (subject, name) for subject in submission.subjects for name in submission.criteria.by_evaluator
        ]
        left = [(subject, name) for subject, name in calls if (subject.id, name) not in begun]
        idle = [(subject, name) for subject, name in left if (subject.id, name) not in pending]
        on_its_way = None in begun.values() or len(idle) < len(left)
        late = self._clock() >= submission.created_at + self._settings.run_timeout_seconds
        if not on_its_way and (late or not left):
            return Report(usage, self._ending(submission, begun, late=bool(left)))
        if not on_its_way:
            self._breaker.check()
        if not late:
            self._pool.start(submission, idle)
        return Report(usage)

    def close(self) -> None:
        self._pool.close()
        self._model.close()

    def _ending(
        self, submission: Submission, begun: Mapping[tuple[str, str], Judgement | None], *, late: bool
    ) -> Ending:
        judged, advice = {}, {}
        for subject in submission.subjects:
            made = {name: begun.get((subject.id, name)) for name in submission.criteria.by_evaluator}
            scores = [found or self._scorer.errored(name, _TOO_LATE) for name, found in made.items()]
            paid = any(each.usage != Usage() for each in scores)
            if paid or (any(made.values()) and subject.content()):
                judged[subject.id] = scores
                advice[subject.id] = next((cause_of(s) for s in scores if s.verdict == "errored"), "")
        if late:
            return Ending(judged, "waiting", f"{_TOO_LATE} {self._breaker.failure or ''}".strip(), advice)
        return Ending(judged, "failed", REMOVED, advice)


def _connect(settings: Settings) -> ChatModel:
    if not find_spec(LIBRARY):
        raise UsageError(
            "The local judge needs the extra `local`, which holds azure-ai-evaluation. "
            "In the project's folder, run: pip install '.[local]'"
        )
    return ChatModel(settings)


def _bytes(prompt: Prompt) -> int:
    return sum(len(message["content"].encode(errors="replace")) for message in prompt.messages)


def _check_url(settings: Settings) -> tuple[Status, str]:
    if url := settings.judge_url:
        return "ok", f"The local judge calls {urlsplit(url).hostname}."
    if settings.dry_run:
        return "skipped", f"A dry run needs no {PREFIX}JUDGE_URL."
    raise UsageError(
        f"Set {PREFIX}JUDGE_URL to an OpenAI-compatible base URL, such as http://localhost:11434/v1."
    )


def _check_model(settings: Settings) -> tuple[Status, str]:
    with closing(_connect(settings)) as model:
        listed = model.models()
    if not listed:
        return "warning", f"{model.host} answers. Only a call can show whether it serves {model.name}."
    if model.name in listed or f"{model.name}:latest" in listed:
        return "ok", f"{model.host} serves {model.name}."
    return (
        "warning",
        f"{model.host} answers, but lists {', '.join(listed[:_LISTED_MODELS])}, not {model.name}.",
    )
