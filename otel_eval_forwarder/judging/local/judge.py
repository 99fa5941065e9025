"""The local judge, as the outbox sees it. A run is nothing but its job's journal of calls."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.judge import REMOVED, Capacity, Case, Ending, Job, Report, Started
from otel_eval_forwarder.judging.local.calls import CallPool, CircuitBreaker
from otel_eval_forwarder.judging.local.model import ChatModel
from otel_eval_forwarder.judging.local.prompts import LIBRARY
from otel_eval_forwarder.judging.local.scoring import Scorer, can_judge, cause_of, row_of
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement, Usage
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)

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
