"""One Foundry run that a user asked for, created and waited for."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.foundry import advice as failures
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Material, Source
from otel_eval_forwarder.judging.foundry.evals import Evals
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY, EvalRun, OutputItem, verdicts
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.judging.manual import Bill, Waiter
from otel_eval_forwarder.ledger import evals
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement
from otel_eval_forwarder.ledger.redaction_key import redaction_for
from otel_eval_forwarder.ledger.states import MANUAL
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.settings import Settings

_SUBJECTS = {
    Material.TRACES: "trace_id",
    Material.RESPONSES: "response_id",
    Material.CONVERSATIONS: "conversation_id",
}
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
        self._waiter = Waiter(settings.poll_seconds, self._redaction, tell)
        self._marked: list[str] = []
        self._bill = Bill(ledger, Criteria(""), 0)

    @property
    def eval_id(self) -> str:
        return self._bill.criteria.eval_id

    def create(self, name: str, evaluators: str | None = None) -> EvalRun:
        """A request is repeated only after a refusal, which shows that it created nothing."""
        return self._waiter.patiently(lambda: self._send(name, evaluators))

    def wait(
        self, run: EvalRun, seconds: float, show: Callable[[EvalRun], None] = lambda run: None
    ) -> OneOffResult:
        try:
            return self._outcome(*self._poll(run, seconds, show))
        except (ForwarderError, KeyboardInterrupt):
            self.leave(run)
            raise

    def leave(self, run: EvalRun) -> None:
        """In place of waiting for its end."""
        self._bill.hand_over("traces", run.id)

    def _poll(
        self, run: EvalRun, seconds: float, show: Callable[[EvalRun], None]
    ) -> tuple[EvalRun, list[OutputItem]]:
        backoff = Backoff(random.Random(), self._waiter.seconds)
        deadline, failed, listings = time.monotonic() + seconds, 0, 0
        while True:
            asked = 0.0
            try:
                run = self._foundry.run(self.eval_id, run.id)
                self._bill.book(run.usage)
                show(run)
                if run.final:
                    items = self._foundry.items(self.eval_id, run)
                    listings += 1
                    last = listings == _SHORT_LISTINGS or time.monotonic() >= deadline
                    if last or not run.judged_more_than(len(items)):
                        return run, items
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
            time.sleep(min(left, backoff.failed(asked)))

    def _send(self, name: str, evaluators: str | None) -> EvalRun:
        source = self._source
        bill = self._bill = Bill(self._ledger, self._evals.criteria(source.agent, evaluators), source.size)
        agent = {"agent": source.agent} if source.agent else {}
        request = source.request(name, {BATCH_KEY: bill.key, "kind": MANUAL, **agent})
        self._foundry.authenticate()
        with self._ledger.write() as db:  # First, so that the sidecar does not judge them too.
            bill.charge(db)
            named = source.ids if source.material is Material.TRACES else ()
            self._marked = evals.mark_evaluated(db, named, bill.at)
        try:
            return self._evals.create_run(bill.criteria, request)
        except JudgeError as error:
            if error.cause is Cause.UNCLEAR:
                return self._waiter.search(self._find, bill, error, self._settings.reconcile_seconds)
            self._correct(unjudged=self._marked, refund=source.size)
            raise

    def _find(self) -> EvalRun | None:
        newest = next(self._foundry.runs(self.eval_id))
        return next((run for run in newest if run.batch_key == self._bill.key), None)

    def _outcome(self, run: EvalRun, items: Sequence[OutputItem]) -> OneOffResult:
        source, subject = self._source, _SUBJECTS[self._source.material]
        identity = attrgetter(subject)
        judged = verdicts(
            items,
            self._bill.criteria,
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

    def _correct(self, *, unjudged: Sequence[str], refund: int, judged: Iterable[str] = ()) -> None:
        """Puts what is now known in place of what was stored before the request."""
        with self._ledger.write() as db:
            evals.mark_evaluated(db, judged, time.time())
            evals.unmark_evaluated(db, unjudged)
        self._bill.refund(refund)
