"""One run that a user asked for, created and waited for. It is outside the budget and the daily limit."""

import random
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.evals import eval_id_for, forget_eval
from otel_eval_forwarder.judging.foundry import failures
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.evaluators import Eval, Scope
from otel_eval_forwarder.judging.foundry.failures import Cause, FoundryError
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY, Item, Judgement, Run
from otel_eval_forwarder.judging.foundry.sources import Source
from otel_eval_forwarder.judging.foundry.verdicts import verdicts
from otel_eval_forwarder.ledger.database import Ledger, insert
from otel_eval_forwarder.ledger.tables import evaluated
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks

_SUBJECTS = {Scope.TRACES: "trace_id", Scope.RESPONSES: "response_id", Scope.CONVERSATIONS: "conversation_id"}
_LONGEST_POLL_SECONDS = 10  # Someone is watching.
_SEARCH_SECONDS = 30  # How long they wait for a run whose reply was lost.
_THROTTLED_TRIES = 5
_SHORT_LISTINGS = 4  # A run may end before its items are listed.
_FAILED_POLLS = 30  # In a row: about four minutes.


@dataclass(frozen=True)
class Outcome:
    run: Run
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
        definition: Eval,
        tell: Callable[[str], None],
    ) -> None:
        self._settings, self._ledger, self._foundry = settings, ledger, foundry
        self._source, self._definition, self._tell = source, definition, tell
        self._interval = min(settings.poll_seconds, _LONGEST_POLL_SECONDS)
        self._backoff = Backoff(random.Random(), self._interval)
        self._marked: list[str] = []
        self.eval_id = ""

    def create(self, name: str) -> Run:
        """A request is repeated only after a refusal, which shows that it created nothing."""
        key, source = uuid.uuid4().hex, self._source
        agent = {"agent": source.agent} if source.agent else {}
        request = source.request(name, {BATCH_KEY: key, "kind": "manual", **agent})
        causes: list[Cause] = []
        while True:
            try:
                self.eval_id = eval_id_for(self._ledger, self._foundry, self._definition)
                return self._send(request, key)
            except FoundryError as error:
                causes.append(error.cause)
                if error.cause is Cause.THROTTLED and len(causes) < _THROTTLED_TRIES:
                    seconds = self._backoff.failed(error.retry_after)
                    self._tell(f"{error} Trying again in {seconds:.0f} s.")
                    time.sleep(seconds)
                elif error.cause in (Cause.NOT_FOUND, Cause.DENIED) and causes.count(error.cause) == 1:
                    if error.cause is Cause.NOT_FOUND:  # A deleted eval, or a stale token, is replaced once.
                        forget_eval(self._ledger, self.eval_id)
                else:
                    raise ForwarderError(error.in_full) from None

    def wait(self, run: Run, seconds: float, show: Callable[[Run], None] = lambda run: None) -> Outcome:
        deadline, failed, listings = time.monotonic() + seconds, 0, 0
        while True:
            asked = 0.0
            try:
                run = self._foundry.run(self.eval_id, run.id)
                show(run)
                if run.final:
                    items = [item for page in self._foundry.items(self.eval_id, run) for item in page]
                    listings += 1
                    last = listings == _SHORT_LISTINGS or time.monotonic() >= deadline
                    if last or not run.judged_more_than(len(items)):
                        return self._outcome(run, items)
                failed = 0
            except FoundryError as error:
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

    def _send(self, request: Mapping[str, Any], key: str) -> Run:
        self._foundry.authenticate()
        # Marked first, so that the sidecar does not judge them too if this process dies.
        self._marked = self._mark(self._source.ids if self._source.scope is Scope.TRACES else ())
        try:
            return self._foundry.create_run(self.eval_id, request)
        except FoundryError as error:
            if error.cause is Cause.UNCLEAR:
                return self._search(key, error)
            self._unmark(self._marked)
            raise

    def _search(self, key: str, cause: FoundryError) -> Run:
        self._tell(f"{cause} Looking for the run, in case it was created.")
        deadline = time.monotonic() + min(self._settings.reconcile_seconds, _SEARCH_SECONDS)
        while True:
            last = time.monotonic() >= deadline
            try:
                for run in next(self._foundry.runs(self.eval_id)):
                    if run.batch_key == key:
                        return run
            except FoundryError as error:
                self._tell(str(error))
            if last:
                raise ForwarderError(
                    f"{cause} The run is not listed, but may yet be. Before trying again, look in the portal "
                    f"under eval {self.eval_id} for a run with {BATCH_KEY} {key}."
                )
            time.sleep(self._backoff.failed())

    def _outcome(self, run: Run, items: Sequence[Item]) -> Outcome:
        source, subject = self._source, _SUBJECTS[self._source.scope]
        identity = attrgetter(subject)
        judged = verdicts(items, self._definition, lambda item: identity(item) or f"item {item.id}")
        short = run.judged_more_than(len(items))
        accounted = judged.keys() <= set(source.ids) and not short
        missing = [id_ for id_ in source.ids if id_ not in judged] if accounted else []
        self._mark(item.trace_id for item in items if item.trace_id)
        self._unmark(sorted(set(self._marked) & set(missing)))
        advice = [failures.why_errored(judgements) for judgements in judged.values()]
        if run.status != "completed":
            advice.append(failures.why_not_completed(run.status, run.error))
        elif short:
            advice.append(failures.UNLISTED)
        elif missing or not items:
            advice.append(
                failures.NO_RESPONSES if source.scope is Scope.RESPONSES else failures.NO_TRACE_DATA
            )
        if source.agent and failures.NO_TRACE_DATA in advice:
            advice.insert(0, failures.NO_AGENT_DATA)
        return Outcome(run, subject, judged, missing, list(dict.fromkeys(filter(None, advice))))

    def _mark(self, trace_ids: Iterable[str]) -> list[str]:
        """Keep the sidecar from picking them. Returns those that were not marked before."""
        marked: list[str] = []
        for some in chunks(sorted(set(trace_ids))):
            with self._ledger.write() as db:
                rows = insert(db, evaluated).values([{"turn_id": id_, "at": time.time()} for id_ in some])
                marked += db.scalars(rows.on_conflict_do_nothing().returning(evaluated.c.turn_id))
        return marked

    def _unmark(self, trace_ids: Sequence[str]) -> None:
        for some in chunks(trace_ids):
            with self._ledger.write() as db:
                db.execute(evaluated.delete().where(evaluated.c.turn_id.in_(some)))
