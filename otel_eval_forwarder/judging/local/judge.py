"""The local judge, as the driver and `check` see it. A run is nothing but its journal of calls."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from urllib.parse import urlsplit

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.judge import (
    BYTES_A_TOKEN,
    REMOVED,
    REPLY_TOKENS,
    Capacity,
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
from otel_eval_forwarder.judging.local.calls import CallPool, Prober
from otel_eval_forwarder.judging.local.chat import ChatModel
from otel_eval_forwarder.judging.local.context import usable_context
from otel_eval_forwarder.judging.local.prompts import LIBRARY, Prompt, probe_prompt
from otel_eval_forwarder.judging.local.scoring import cause_of, errored, prompt_for
from otel_eval_forwarder.judging.rubrics import LOCAL_CONVERSATION_CRITERIA, Rubric
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Judgement, Usage
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)

_TURNS_A_RUN = 25  # Scores are published when a run ends, so runs are short.
_TOO_LATE = f"The model did not get to it within {PREFIX}RUN_TIMEOUT_SECONDS."
_OVERDRAWN = "Its run used more tokens than were reserved, so the daily limits are consulted again."
_LISTED_MODELS = 10


class LocalJudge:
    """Raises UsageError if a setting or the library is missing. Makes no request until it is polled."""

    name = "local"

    def __init__(self, judges: Judges) -> None:
        settings = self._settings = judges.settings
        self._clock = judges.clock
        self._catalog, self._model = EvaluatorCatalog(settings), _connect(settings)
        self._pool = CallPool(settings, self._model, Prober(self._model, judges), self._clock)
        self.poll_seconds = min(1.0, settings.poll_seconds)
        self.capacity = Capacity(_TURNS_A_RUN, open_runs=max(2, settings.judge_concurrency), by_call=True)

    @staticmethod
    def check_settings(settings: Settings) -> list[str]:
        """The model and the library are asked for only where calls will be made."""
        catalog = EvaluatorCatalog(settings)
        for agent in ("", *settings.agent_evaluators):
            if not catalog.rubrics and not any(_can_judge(catalog, name) for name in catalog.names(agent)):
                able = [name for name, entry in BUILT_IN.items() if entry.runs_locally]
                raise UsageError(
                    f"The local judge cannot run {', '.join(catalog.names(agent))}, for want of a Foundry "
                    f"project. It runs rubrics, and these: {', '.join(able)}."
                )
        lists = [catalog.names(agent) for agent in settings.agent_evaluators]
        lists += [catalog.names()] if "evaluators" in settings.model_fields_set else []
        if left_out := sorted({name for names in lists for name in names if not _can_judge(catalog, name)}):
            log.warning("The local judge leaves out %s, for want of a Foundry project.", ", ".join(left_out))
        whole = catalog.names(whole=True) if settings.conversation_budget else ()
        if unable := [name for name in whole if not _can_judge(catalog, name, Level.CONVERSATION)]:
            raise UsageError(
                f"{PREFIX}CONVERSATION_EVALUATORS: the local judge cannot run {', '.join(unable)} on a "
                f"conversation. It runs rubrics, and these: {', '.join(LOCAL_CONVERSATION_CRITERIA)}."
            )
        if settings.judge_url and not settings.dry_run:
            _connect(settings)
        return [
            name for name in dict.fromkeys([*catalog.names(), *catalog.rubrics]) if _can_judge(catalog, name)
        ]

    @staticmethod
    def checks(settings: Settings) -> list[Check]:
        return [
            ("endpoint", lambda: _check_url(settings), ()),
            ("judge", lambda: _check_model(settings), ("store", "evaluators", "endpoint")),
        ]

    def authenticate(self) -> None:
        """A token for Azure OpenAI is fetched with the first call."""

    def criteria(self, agent: str, level: Level, evaluators: str | None = None) -> list[Criteria]:
        self._catalog.refresh()
        listed = self._catalog.names(agent, evaluators, whole=level is Level.CONVERSATION)
        names = (name for name in listed if _can_judge(self._catalog, name, level))
        return [self._catalog.criteria(name, self.name, self._model.name, level) for name in names]

    def most_tokens(self, subject: Subject) -> list[Usage]:
        """No token is shorter than a byte."""
        prompts = _prompts(subject, self.criteria(subject.agent, subject.level, subject.evaluators))
        return [Usage(prompt.size, self._model.output_cap(prompt)) for prompt in prompts.values()]

    def prepare(self, agent: str, level: Level, evaluators: str | None = None) -> CriteriaSet:
        """Raises while the model is failing, so that no more picks count as sent."""
        self._pool.check()
        return CriteriaSet(
            self.name, self.name, {c.evaluator: c for c in self.criteria(agent, level, evaluators)}
        )

    def size(self, subject: Subject, criteria: CriteriaSet) -> Size:
        prompts = _prompts(subject, criteria.by_evaluator.values())
        return Size(usage={name: Usage(p.size // BYTES_A_TOKEN, REPLY_TOKENS) for name, p in prompts.items()})

    def without(self, criteria: CriteriaSet, skipped: Mapping[str, str]) -> CriteriaSet:
        """This judge decides call by call what applies, so its sizes skip nothing."""
        return criteria

    def submit(self, submission: Submission) -> Started:
        return Started(submission.key, submission.key)

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[Sequence[Started]]:
        yield [Started(key, key) for key in keys]

    def poll(self, submission: Submission, run_id: str) -> Report:
        if late := self._clock() >= submission.created_at + self._settings.run_timeout_seconds:
            self._pool.drop(submission)
        pending = self._pool.pending(
            submission
        )  # First: a call that ends meanwhile is then in one of the two.
        begun = submission.journal.read()
        usage = sum((each.usage for each in begun.values() if each and each.usage), Usage())
        criteria = list(map(self._as_judged_now, submission.criteria.by_evaluator.values()))
        idle = [
            (subject, left)
            for subject in submission.subjects
            if subject.id not in pending
            and (left := [one for one in criteria if (subject.id, one.evaluator) not in begun])
        ]
        why_left = (_TOO_LATE if late else _OVERDRAWN) if idle else ""
        if submission.journal.is_overdrawn():
            started = {subject_id for subject_id, _ in begun}
            idle = [(subject, left) for subject, left in idle if subject.id in started]
        if not pending and None not in begun.values() and (late or not idle):
            return Report(usage, self._ending(submission, begun, why_left))
        if not late:
            self._pool.start(submission, idle)
        self._pool.check()
        return Report(usage)

    def close(self) -> None:
        self._pool.close()
        self._model.close()

    def _as_judged_now(self, criteria: Criteria) -> Criteria:
        """A run keeps its rubrics' words and its thresholds. A restart may bring another model or prompt."""
        name = criteria.evaluator
        if not criteria.complete and (name in BUILT_IN or name in self._catalog.rubrics):
            return self._catalog.criteria(name, self.name, self._model.name, criteria.level)
        version = (
            Rubric(name, criteria.rubric, level=criteria.level).version
            if criteria.rubric
            else criteria.rubric_version
        )
        return replace(criteria, model=self._model.name, rubric_version=version)

    def _ending(
        self, submission: Submission, begun: Mapping[tuple[str, str], Judgement | None], why_left: str
    ) -> Ending:
        """`why_left` says why some calls were not made, if so."""
        judged, advice, criteria = {}, {}, submission.criteria.by_evaluator
        for subject in submission.subjects:
            made = {name: begun.get((subject.id, name)) for name in criteria}
            scores = [found or errored(criteria[name], _TOO_LATE) for name, found in made.items()]
            paid = any(each.usage != Usage() for each in scores)
            if paid or (any(made.values()) and subject.content()):
                judged[subject.id] = scores
                advice[subject.id] = next((cause_of(s) for s in scores if s.verdict == "errored"), "")
        if why_left:
            return Ending(judged, "waiting", why_left, advice)
        return Ending(judged, "failed", REMOVED, advice)


def _connect(settings: Settings) -> ChatModel:
    if not find_spec(LIBRARY):
        raise UsageError(
            "The local judge needs the extra `local`, which holds azure-ai-evaluation. "
            "In the project's folder, run: pip install '.[local]'"
        )
    return ChatModel(settings)


def _can_judge(catalog: EvaluatorCatalog, name: str, level: Level = Level.TURN) -> bool:
    """The others need a Foundry project."""
    if level is Level.CONVERSATION and name not in catalog.customs:
        return name in catalog.rubrics or name in LOCAL_CONVERSATION_CRITERIA
    return name in catalog.rubrics or (name not in catalog.customs and BUILT_IN[name].runs_locally)


def _prompts(subject: Subject, criteria: Iterable[Criteria]) -> dict[str, Prompt]:
    """By evaluator, for those that need a call."""
    prompts = {}
    with suppress(Exception):  # The call reports an odd turn as errored.
        row = subject.row()
        prompts = {one.evaluator: prompt_for(one, row) for one in criteria if row}
    return {name: prompt for name, prompt in prompts.items() if isinstance(prompt, Prompt)}


def _check_url(settings: Settings) -> tuple[Status, str]:
    if url := settings.judge_url:
        return "ok", f"The local judge calls {urlsplit(url).hostname}."
    if settings.dry_run:
        return "skipped", f"A dry run needs no {PREFIX}JUDGE_URL."
    raise UsageError(
        f"Set {PREFIX}JUDGE_URL to an OpenAI-compatible base URL, such as http://localhost:11434/v1."
    )


def _check_model(settings: Settings) -> tuple[Status, str]:
    """Makes test calls, since only those show the key, the parameters and the context to be right."""
    with closing(_connect(settings)) as model, closing(Ledger(settings)) as ledger:
        prober = Prober(model, Judges(settings, ledger, ledger.now))
        if settings.dry_run or prober.paused:
            return "warning", "No test call is made in a dry run, or while spending is paused."
        try:
            prober.ask_for_verdict(probe_prompt())
            enough, context = usable_context(prober.count_tokens)
        except JudgeError as error:
            listed = model.models()
            absent = listed and not {model.name, f"{model.name}:latest"} & set(listed)
            others = f" It lists {', '.join(listed[:_LISTED_MODELS])}, not {model.name}." if absent else ""
            raise ForwarderError(f"{error.in_full}{others}") from None
    return "ok" if enough else "warning", f"{model.name} at {model.host} gives verdicts. {context}"
