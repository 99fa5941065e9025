"""One run that a user asked for, created and waited for.

It is outside the budget and the daily limit, but counts in the day's figures, and a pause stops it.
"""

import random
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.foundry import failures
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Material
from otel_eval_forwarder.judging.foundry.evals import Evals
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY, EvalRun, OutputItem
from otel_eval_forwarder.judging.foundry.sources import Source
from otel_eval_forwarder.judging.foundry.verdicts import verdicts
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.ledger import evals
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement, Usage
from otel_eval_forwarder.ledger.redaction_key import redaction_for
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.selection.budget.day import refuse_if_paused
from otel_eval_forwarder.settings import Settings

_SUBJECTS = {
    Material.TRACES: "trace_id",
    Material.RESPONSES: "response_id",
    Material.CONVERSATIONS: "conversation_id",
}
_LONGEST_POLL_SECONDS = 10  # Someone is watching.
_SEARCH_SECONDS = 30  # How long they wait for a run whose reply was lost.
_THROTTLED_TRIES = 5
_MENDABLE = (Cause.NOT_FOUND, Cause.DENIED)  # A deleted eval, or a stale token, is replaced once.
_SHORT_LISTINGS = 4  # A run may end before its items are listed.
_FAILED_POLLS = 30  # In a row: about four minutes.


@dataclass(frozen=True)
class OneOffResult:
    run: EvalRun
    subject: str
    """What the IDs below are: `trace_id`, `response_id` or `conversation_id`."""
    judged: Mapping[str, Sequence[Judgement]]
    missing: Sequence[str]
    advice: Sequence[str]


class OneOff:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        foundry: Foundry,
        source: Source,
        tell: Callable[[str], None],
    ) -> None:
        self._settings, self._ledger, self._foundry = settings, ledger, foundry
        self._source, self._tell, self._redaction = source, tell, redaction_for(settings, ledger)
        self._evals = Evals(ledger, foundry, Definitions(settings, source.material), time.time)
        self._interval = min(settings.poll_seconds, _LONGEST_POLL_SECONDS)
        self._backoff = Backoff(random.Random(), self._interval)
        self._marked: list[str] = []
        self._criteria = Criteria("")
        self._sent_at, self._booked = 0.0, Usage()

    @property
    def eval_id(self) -> str:
        return self._criteria.eval_id

    def create(self, name: str, evaluators: str | None = None) -> EvalRun:
        """A request is repeated only after a refusal, which shows that it created nothing."""
        key, source = uuid.uuid4().hex, self._source
        agent = {"agent": source.agent} if source.agent else {}
        request = source.request(name, {BATCH_KEY: key, "kind": "manual", **agent})
        causes: list[Cause] = []
        while True:
            try:
                self._criteria = self._evals.criteria(source.agent, evaluators)
                return self._send(request, key)
            except JudgeError as error:
                causes.append(error.cause)
                if error.cause is Cause.THROTTLED and len(causes) < _THROTTLED_TRIES:
                    seconds = self._backoff.failed(error.retry_after)
                    self._tell(f"{error} Trying again in {seconds:.0f} s.")
                    time.sleep(seconds)
                elif error.cause not in _MENDABLE or causes.count(error.cause) > 1:
                    raise ForwarderError(self._redaction.text(error.in_full)) from None

    def wait(
        self, run: EvalRun, seconds: float, show: Callable[[EvalRun], None] = lambda run: None
    ) -> OneOffResult:
        deadline, failed, listings = time.monotonic() + seconds, 0, 0
        while True:
            asked = 0.0
            try:
                run = self._foundry.run(self.eval_id, run.id)
                self._book(run.usage)
                show(run)
                if run.final:
                    items = self._foundry.items(self.eval_id, run)
                    listings += 1
                    last = listings == _SHORT_LISTINGS or time.monotonic() >= deadline
                    if last or not run.judged_more_than(len(items)):
                        return self._outcome(run, items)
                failed = 0
            except JudgeError as error:
                asked, failed = error.retry_after, failed + 1
                if failed == 1:
                    self._tell(f"{error} Trying again.")
                if failed == _FAILED_POLLS or time.monotonic() >= deadline:
                    raise ForwarderError(
                        f"Cannot read run {run.id}, which goes on in Foundry. {error}"
                    ) from None
            if (left := deadline - time.monotonic()) <= 0:
                raise ForwarderError(f"Run {run.id} has not ended after {seconds:g} s. {failures.STUCK}")
            time.sleep(min(left, self._backoff.failed(asked)))

    def _send(self, request: Mapping[str, Any], key: str) -> EvalRun:
        self._foundry.authenticate()
        source, self._sent_at = self._source, time.time()
        # Stored first, so that the sidecar does not judge them too, and they count, if this process dies.
        with self._ledger.write() as db:
            refuse_if_paused(db)
            named = source.ids if source.material is Material.TRACES else ()
            self._marked = evals.mark_evaluated(db, named, self._sent_at)
            spend(db, self._sent_at, manual=source.size)
        try:
            return self._evals.create_run(self._criteria, request)
        except JudgeError as error:
            if error.cause is Cause.UNCLEAR:
                return self._search(key, error)
            self._correct(unjudged=self._marked, refund=source.size)
            raise

    def _search(self, key: str, cause: JudgeError) -> EvalRun:
        self._tell(f"{cause} Looking for the run, in case it was created.")
        deadline = time.monotonic() + min(self._settings.reconcile_seconds, _SEARCH_SECONDS)
        while True:
            last = time.monotonic() >= deadline
            try:
                for run in next(self._foundry.runs(self.eval_id)):
                    if run.batch_key == key:
                        return run
            except JudgeError as error:
                self._tell(str(error))
            if last:
                raise ForwarderError(
                    f"{cause} The run is not listed, but may yet be. Before trying again, look in the portal "
                    f"under eval {self.eval_id} for a run with {BATCH_KEY} {key}."
                )
            time.sleep(self._backoff.failed())

    def _outcome(self, run: EvalRun, items: Sequence[OutputItem]) -> OneOffResult:
        source, subject = self._source, _SUBJECTS[self._source.material]
        identity = attrgetter(subject)
        judged = verdicts(
            items,
            self._criteria,
            self._evals.catalog.lower_is_better,
            lambda item: identity(item) or f"item {item.id}",
        )
        short = run.judged_more_than(len(items))
        accounted = judged.keys() <= set(source.ids) and not short
        missing = [id_ for id_ in source.ids if id_ not in judged] if accounted else []
        self._correct(
            judged=(item.trace_id for item in items if item.trace_id),
            unjudged=sorted(set(self._marked) & set(missing)),
            refund=0 if short else max(0, source.size - len(judged)),
        )
        advice = [failures.why_errored(judgements) for judgements in judged.values()]
        if run.status != "completed":
            advice.append(failures.why_not_completed(run.status, run.error))
        elif short:
            advice.append(failures.UNLISTED)
        elif missing or not items:
            advice.append(
                failures.NO_RESPONSES if source.material is Material.RESPONSES else failures.NO_TRACE_DATA
            )
        if source.agent and failures.NO_TRACE_DATA in advice:
            advice.insert(0, failures.NO_AGENT_DATA)
        judged = {id_: [each.masked(self._redaction) for each in some] for id_, some in judged.items()}
        return OneOffResult(run, subject, judged, missing, list(dict.fromkeys(filter(None, advice))))

    def _book(self, usage: Usage) -> None:
        if (new := usage.beyond(self._booked)).tokens:
            with self._ledger.write() as db:
                spend(db, time.time(), tokens=new.tokens, output_tokens=new.output_tokens)
            self._booked += new

    def _correct(self, *, unjudged: Sequence[str], refund: int, judged: Iterable[str] = ()) -> None:
        """Puts what is now known in place of what was stored before the request."""
        with self._ledger.write() as db:
            evals.mark_evaluated(db, judged, time.time())
            evals.unmark_evaluated(db, unjudged)
            spend(db, self._sent_at, manual=-refund)
