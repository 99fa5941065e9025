"""Foundry's two judges. A batch is one run, which is found again by the key in its metadata."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

import msgspec

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.evaluators import BUILT_IN
from otel_eval_forwarder.judging.foundry import advice, definitions
from otel_eval_forwarder.judging.foundry.checks import ProjectChecks
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Material, Source
from otel_eval_forwarder.judging.foundry.evals import REFUSED, Evals
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY, EvalRun, OutputItem, verdicts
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
    Subject,
    Submission,
)
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Usage
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.row_formats import Row, why_ungroundable
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import rules_from

_PROMPT_TOKENS = 1_700  # The mean of Microsoft's open evaluators, without the turn.


class FoundryJudge(ABC):
    name: str
    material: Material
    not_judged_note: str
    """Why a run that completed may have no item for a turn."""

    def __init__(self, judges: Judges) -> None:
        self._settings, self._foundry, self._clock = judges.settings, judges.foundry, judges.clock
        self._definitions = Definitions(self._settings, self.material)
        self._evals = Evals(judges.ledger, self._foundry, self._definitions, self._clock)
        self.poll_seconds = self._settings.poll_seconds

    @staticmethod
    def check_settings(settings: Settings) -> list[str]:
        (found := Definitions(settings)).check()
        return list(dict.fromkeys([*found.names(), *found.catalog.rubrics]))

    @staticmethod
    def checks(settings: Settings) -> list[Check]:
        return ProjectChecks(settings).lines

    @property
    @abstractmethod
    def capacity(self) -> Capacity: ...

    @abstractmethod
    def _request_bytes(self, subject: Subject, row: Row | None) -> int: ...

    @abstractmethod
    def _source(self, subjects: Sequence[Subject]) -> Source: ...

    @abstractmethod
    def _subject(self, item: OutputItem) -> str:
        """The ID by which an item names its turn."""

    @abstractmethod
    def _id(self, subject: Subject) -> str:
        """The same ID, of a turn that was sent."""

    def authenticate(self) -> None:
        self._foundry.authenticate()

    def criteria(self, agent: str, level: Level, evaluators: str | None = None) -> list[Criteria]:
        made = self._definitions
        made.catalog.refresh()
        return [
            made.catalog.criteria(name, self.name, made.model, level)
            for name in made.names(agent, evaluators)
        ]

    def most_tokens(self, subject: Subject) -> None:
        return None

    def prepare(self, agent: str, level: Level, evaluators: str | None = None) -> CriteriaSet:
        criteria = {one.evaluator: one for one in self.criteria(agent, level, evaluators)}
        eval_id, refused = self._evals.eval_for(list(criteria))
        self._foundry.authenticate()
        return CriteriaSet(self.name, eval_id, criteria, refused)

    def size(self, subject: Subject, criteria: CriteriaSet) -> Size:
        row, is_turn = subject.row(), subject.level is Level.TURN
        skipped = self._lacking_evidence(subject, row, criteria.asked) if row and is_turn else {}
        offered = (name for name in criteria.asked if name not in skipped)
        return Size(
            self._request_bytes(subject, row),
            {name: _estimate(name, row or {}, subject.turns) for name in offered},
            skipped,
        )

    def _lacking_evidence(self, subject: Subject, row: Row, asked: Sequence[str]) -> dict[str, str]:
        """Why some of these evaluators would judge the turn without the evidence that they need."""
        why = why_ungroundable(row) if "groundedness" in asked else ""
        return {"groundedness": why} if why else {}

    def without(self, criteria: CriteriaSet, skipped: Mapping[str, str]) -> CriteriaSet:
        names = [name for name in criteria.asked if name not in skipped]
        eval_id, refused = self._evals.eval_for(names) if names else ("", {})
        return CriteriaSet(
            self.name, eval_id, criteria.by_evaluator, {**criteria.refused, **refused}, skipped
        )

    def submit(self, submission: Submission) -> Started:
        name = " ".join([submission.agent[:150], *submission.tags.values()])
        metadata = {BATCH_KEY: submission.key, "agent": submission.agent, **submission.tags}
        run = self._evals.create_run(
            submission.criteria, self._source(submission.subjects).request(name, metadata)
        )
        return Started(submission.key, run.id, run.report_url)

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[list[Started]]:
        with self._true_cause():
            for page in self._foundry.runs(eval_id):
                yield [Started(r.batch_key, r.id, r.report_url) for r in page if r.batch_key in keys and r.id]

    def poll(self, submission: Submission, run_id: str) -> Report:
        ending = None
        with self._true_cause():
            run = self._foundry.run(submission.criteria.eval_id, run_id)
            if run.final and not submission.subjects:  # It is followed only for its tokens.
                ending = Ending({})
            elif run.final:
                ending = self._ending(submission, run, self._foundry.items(submission.criteria.eval_id, run))
            elif self._clock() >= submission.created_at + self._settings.run_timeout_seconds:
                note = f"It did not end within {PREFIX}RUN_TIMEOUT_SECONDS. {advice.STUCK}"
                ending = Ending({}, "expired", note)
        return Report(run.usage, ending, run.report_url)

    def close(self) -> None:
        self._foundry.close()

    def _ending(self, submission: Submission, run: EvalRun, items: Sequence[OutputItem]) -> Ending:
        subject_ids = {self._id(subject): subject.id for subject in submission.subjects}
        untouched = not (items or run.items or run.usage.tokens)
        if untouched and self._evals.blame(submission.criteria, run.error):
            return Ending({}, "waiting", REFUSED)
        found = verdicts(items, submission.criteria, self._subject)
        judged = {subject_ids[id_]: some for id_, some in found.items() if id_ in subject_ids and some}
        short = run.judged_more_than(len(items))
        rest, note = self._fate_of_the_rest(run, items, accounted=len(judged) == len(found) and not short)
        refusal = None
        if untouched and run.status == "failed" and rest == "failed":
            refusal = JudgeError(Cause.REJECTED, note, detail=run.error)
        elif judged and not (short or run.usage.tokens or len(judged) < len(found)):
            refusal = advice.refusal_among([one for some in judged.values() for one in some])
        return Ending(
            judged,
            rest,
            note,
            advice={id_: advice.why_errored(judgements) for id_, judgements in judged.items()},
            provisional=short and len(found) < len(subject_ids) and not advice.found_no_data(run.error),
            refusal=refusal,
        )

    def _fate_of_the_rest(
        self, run: EvalRun, items: Sequence[OutputItem], *, accounted: bool
    ) -> tuple[Literal["missing", "failed"], str]:
        if not items and advice.found_no_data(run.error):
            return "missing", self.not_judged_note
        if run.status == "canceled" or (run.status == "failed" and not items):
            return "failed", advice.why_not_completed(run.status, run.error)
        if not accounted:
            return "failed", advice.UNMATCHED
        if run.status == "failed":
            return "missing", advice.why_not_completed(run.status, run.error)
        return "missing", self.not_judged_note

    @contextmanager
    def _true_cause(self) -> Iterator[None]:
        """A mistyped endpoint gives 404 as well. A run is gone only if its project still answers."""
        try:
            yield
        except JudgeError as error:
            if error.cause is Cause.NOT_FOUND:
                try:
                    self._foundry.probe()
                except ForwarderError as failure:
                    raise ForwarderError(str(failure)) from None
            raise


def _estimate(evaluator: str, row: Row, turns: int) -> Usage:
    """A tool evaluator skips a turn that called no tool."""
    if "messages" in row:
        return Usage(_PROMPT_TOKENS + len(msgspec.json.encode(row)) // BYTES_A_TOKEN, REPLY_TOKENS)
    if evaluator in BUILT_IN and evaluator.startswith("tool_") and row and not row["tool_calls"]:
        return Usage()
    inputs = BUILT_IN[evaluator].inputs if evaluator in BUILT_IN else ("query", "response")
    if evaluator == "groundedness":
        inputs = ("query", "response_text", "context")
    size = len(msgspec.json.encode([row.get(name) for name in inputs]))
    return Usage(turns * _PROMPT_TOKENS + size // BYTES_A_TOKEN, turns * REPLY_TOKENS)


# JUDGE=inline: a run carries the turns as rows, so Application Insights plays no part.

MAX_ROW_BYTES = 2_000_000  # Foundry's limit.
REQUEST_BYTES = 4_000_000  # Foundry states none. This much is sent well within a request's time-out.
_MOST_ROWS = 1000  # Far under Foundry's limit, so that a poll can read all the items.


class InlineJudge(FoundryJudge):
    name = "inline"
    material = Material.ROWS
    not_judged_note = "Foundry's run has no item for this turn. Its report may say why."

    @property
    def capacity(self) -> Capacity:
        return Capacity(_MOST_ROWS, REQUEST_BYTES, request_seconds=self._foundry.request_seconds)

    def _request_bytes(self, subject: Subject, row: Row | None) -> int:
        return len(_encoded(subject, row))

    def _source(self, subjects: Sequence[Subject]) -> definitions.Source:
        rows = []
        for subject in subjects:
            with suppress(JudgeError):  # It was erased after it was sized.
                rows.append(msgspec.json.decode(_encoded(subject, subject.row())))
        return definitions.rows(rows, self.material)

    def _subject(self, item: OutputItem) -> str:
        return item.turn_id

    def _id(self, subject: Subject) -> str:
        return subject.id


class ConversationJudge(InlineJudge):
    """For either of Foundry's judges, since Application Insights may hold only some of a conversation."""

    material = Material.CONVERSATION_ROWS


def _encoded(subject: Subject, row: Row | None) -> bytes:
    """A row as JSON, which also turns a tool's NaN into the null that a request can carry."""
    if row is None:
        raise JudgeError(Cause.REJECTED, REMOVED)
    answer = {"answer": row["response"][-1:]} if subject.level is Level.TURN else {}
    encoded = msgspec.json.encode({"turn_id": subject.id, "trace_id": subject.trace_id} | answer | row)
    if len(encoded) > MAX_ROW_BYTES:
        raise JudgeError(Cause.REJECTED, "Even shortened, it is over Foundry's limit of 2 MB for a row.")
    return encoded


# JUDGE=traces: a run names the turns by trace ID, and Foundry reads them from Application Insights.


_CONTEXT_ELSEWHERE = (
    "A trace run reads only the agent span's messages, and this turn's context is elsewhere. "
    f"Set {PREFIX}JUDGE=inline or local."
)


class TraceJudge(FoundryJudge):
    name = "traces"
    material = Material.TRACES
    not_judged_note = advice.NO_TRACE_DATA

    @property
    def capacity(self) -> Capacity:
        return Capacity(definitions.MAX_IDS, request_seconds=self._foundry.request_seconds)

    def _request_bytes(self, subject: Subject, row: Row | None) -> int:
        return 0

    def _lacking_evidence(self, subject: Subject, row: Row, asked: Sequence[str]) -> dict[str, str]:
        """Without a delivered copy, Foundry sees only the messages on the application's own agent span."""
        settings, skipped = self._settings, super()._lacking_evidence(subject, row, asked)
        rubrics = [name for name in asked if name in self._definitions.catalog.rubrics]
        if not (rubrics or "groundedness" in asked) or not (packed := subject.content()):
            return skipped
        stored = reopen(bytes.fromhex(subject.id), unpack(packed), model_calls=True)
        if settings.deliver != "off" and (
            not settings.deliver_only_repairs or stored.summary(rules_from(settings)).needs_copy
        ):
            return skipped
        blind = [] if stored.has_passages_in_place() else rubrics
        if "groundedness" in asked and not stored.has_context_in_place():
            blind = [*blind, "groundedness"]
        return dict.fromkeys(blind, _CONTEXT_ELSEWHERE) | skipped

    def _source(self, subjects: Sequence[Subject]) -> definitions.Source:
        ages = [self._clock() - subject.started_at for subject in subjects]
        hours = min(self._settings.max_lookback_hours, definitions.lookback_hours(max(ages)))
        return definitions.traces(self._settings, list(map(self._id, subjects)), hours, min(ages))

    def _subject(self, item: OutputItem) -> str:
        return item.trace_id

    def _id(self, subject: Subject) -> str:
        return subject.delivered_id
