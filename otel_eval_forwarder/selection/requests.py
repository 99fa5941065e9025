"""Turns that must be judged whatever the sampler thinks become picks at once."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import Connection

from otel_eval_forwarder.intake.decisions import UNKNOWN_SPAN
from otel_eval_forwarder.intake.feedback import TurnRequest
from otel_eval_forwarder.intake.held import RequestedTurn
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.intake.settling import Urgency
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.feedback import record_feedback, record_unmet
from otel_eval_forwarder.ledger.learning import record_examples
from otel_eval_forwarder.ledger.picks import REQUESTED, picked_as_another, taken
from otel_eval_forwarder.ledger.selections import REQUEST, Pick, Selection, record_selection
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.rate_limited_log import RateLimitedLog
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.sampling.aggregation import describe
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.selection.budget import requests_left, room_for_requests
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.agents import UNKNOWN
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import Summary, rules_from


class Answer(StrEnum):
    REQUESTED = "requested"
    ALREADY_PICKED = "already_picked"
    OVER_BUDGET = "over_budget"
    DAILY_LIMIT = "daily_limit"

    @property
    def text(self) -> str:
        return _TEXTS[self]


_TEXTS = {
    Answer.REQUESTED: "It is picked, and goes to the judge now.",
    Answer.ALREADY_PICKED: "It was already picked, and is not bought again.",
    Answer.OVER_BUDGET: f"Its agent has used {PREFIX}REQUEST_BUDGET in this window.",
    Answer.DAILY_LIMIT: "Requests have used this window's part of the daily limits.",
}


class Requests:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        *,
        replica: str,
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._ledger, self._metrics = settings, ledger, metrics
        self._replica, self._clock, self._dry_run = replica, clock, not settings.sending

    def record(self, turns: Sequence[tuple[Summary, bytes]]) -> list[Answer]:
        """Takes valid turns with their packed bundles. Asking again for one buys nothing."""
        by_agent: defaultdict[str, dict[bytes, Pick]] = defaultdict(dict)
        for summary, content in turns:
            decision = Decision(turn_id=summary.turn_id, kind=Kind.DIVERSE, reason=REQUESTED, stands_for=1)
            by_agent[summary.agent][summary.turn_id] = Pick(decision, summary, content)
        with self._ledger.write() as db:
            answers = {agent: self._record(db, agent, wanted) for agent, wanted in by_agent.items()}
        for agent, some in answers.items():
            for answer in some.values():
                self._metrics.requests.labels(agent, answer).inc()
                if answer is Answer.REQUESTED:
                    self._metrics.chosen.labels(agent, Kind.DIVERSE).inc()
        return [answers[summary.agent][summary.turn_id] for summary, _ in turns]

    def _record(self, db: Connection, agent: str, wanted: dict[bytes, Pick]) -> dict[bytes, Answer]:
        settings, now, dry_run = self._settings, self._clock(), self._dry_run
        window = Window.at(now, settings.window_seconds)
        known = taken(db, list(wanted), dry_run=dry_run)
        known |= picked_as_another(db, [pick.summary for pick in wanted.values()], dry_run=dry_run)
        new = [turn_id for turn_id in wanted if turn_id not in known]
        within_budget = new[: requests_left(db, settings, window, agent)]
        granted = within_budget[: room_for_requests(db, settings, window, now)]
        if granted:
            selection = Selection(agent, REQUEST, window, [], [], [wanted[turn_id] for turn_id in granted])
            record_selection(db, selection, now=now, dry_run=dry_run, replica=self._replica)
            record_examples(db, agent, [describe(pick.summary) for pick in selection.picks], now)
        return (
            dict.fromkeys(wanted, Answer.ALREADY_PICKED)
            | dict.fromkeys(new, Answer.OVER_BUDGET)
            | dict.fromkeys(within_budget, Answer.DAILY_LIMIT)
            | dict.fromkeys(granted, Answer.REQUESTED)
        )


log = logging.getLogger(__name__)


class Unmet(StrEnum):
    """Why a request did not reach the budget."""

    WAITING = "waiting"
    NOT_SEEN = "not_seen"
    REFUSED = "refused"
    CONTENT_GONE = "content_gone"


@dataclass(frozen=True)
class Reply:
    trace_id: str
    span_id: str | None
    agent: str | None
    result: Answer | Unmet
    message: str
    accepted: bool
    """Whether it has been judged or will be, as far as can be told."""


class RequestForwarder:
    """Takes the intake's requests to the ledger, and says what became of each."""

    def __init__(
        self, settings: Settings, intake: Intake, ledger: Ledger, metrics: Metrics, clock: Callable[[], float]
    ) -> None:
        self._settings, self._intake, self._ledger, self._metrics = settings, intake, ledger, metrics
        self._requests = Requests(settings, ledger, metrics, replica=intake.replica, clock=clock)
        self._clock, self._log = clock, RateLimitedLog(log, clock)

    def ask(self, turn_or_trace_id: bytes) -> list[Reply]:
        """One reply for each turn. A turn that is finished need not wait to settle."""
        trace_id = self._intake.request(turn_or_trace_id)
        list(self._intake.settle_early(Urgency.FINISHED_TURNS, only=trace_id))
        if replies := [reply for reply in self.forward() if reply.trace_id == trace_id.hex()]:
            return replies
        if self._intake.is_open(trace_id):
            text = "Spans of it are still missing. It is judged once they have come."
            return [Reply(trace_id.hex(), None, None, Unmet.WAITING, text, accepted=True)]
        if self._picked([turn_or_trace_id]):
            picked = Answer.ALREADY_PICKED
            return [Reply(trace_id.hex(), None, None, picked, picked.text, accepted=True)]
        text = (
            "This sidecar has no agent's trace with that ID. It is judged if it arrives within "
            f"{self._settings.trace_timeout_seconds:g} s. In a fleet, ask the replica that received it."
        )
        return [Reply(trace_id.hex(), None, None, Unmet.NOT_SEEN, text, accepted=False)]

    def forward(self) -> list[Reply]:
        """A request leaves the intake only after the ledger has it, and asking twice buys nothing."""
        replies: list[Reply] = []
        while requested := self._intake.requested():
            wanted = {
                one.turn.turn_id: one for asked, turns in requested.items() if asked.judge for one in turns
            }
            answered = dict(zip(wanted, self._record(wanted), strict=True))
            self._record_feedback(requested, answered)
            replies += answered.values()
            kill_point("requested, not yet deleted")
            self._intake.finish_requests(requested)
        for reply in replies:
            if not reply.accepted:
                self._log.warn(
                    reply.result, f"Trace {reply.trace_id} was requested, but is not judged. {reply.message}"
                )
        return replies

    def _record(self, turns: dict[bytes, RequestedTurn]) -> Iterable[Reply]:
        rules = rules_from(self._settings)
        read = {
            t: (read_stored(t, one.content, rules), one.content) for t, one in turns.items() if one.content
        }
        valid = {turn_id: pair for turn_id, pair in read.items() if pair[0].outcome in VALID}
        answers = dict.fromkeys(self._picked(turns.keys() - valid.keys()), Answer.ALREADY_PICKED)
        answers |= zip(valid, self._requests.record(list(valid.values())), strict=True)
        for turn_id, (turn, _) in turns.items():
            agent, fate = turn.disposition.agent, read[turn_id][0] if turn_id in read else turn.disposition
            result: Answer | Unmet
            if turn_id in answers:
                result, text = answers[turn_id], answers[turn_id].text
            elif fate.outcome not in VALID:
                result, text = Unmet.REFUSED, f"It was refused as {fate.outcome}. {fate.hint}"
            else:
                result, text = Unmet.CONTENT_GONE, self._why_gone(turn.disposition.reason)
            if turn_id not in valid:
                self._metrics.requests.labels(agent, result).inc()
            accepted = result in (Answer.REQUESTED, Answer.ALREADY_PICKED)
            span_id = None if turn.agent_span_id in (b"", UNKNOWN_SPAN) else turn.agent_span_id.hex()
            yield Reply(turn.trace_id.hex(), span_id, agent, result, text, accepted)

    def _record_feedback(
        self, requested: dict[TurnRequest, list[RequestedTurn]], replies: dict[bytes, Reply]
    ) -> None:
        """Store what users said of the turns, and which requests were not met."""
        given = [
            (one.turn, bool(asked.thumbs_down))
            for asked, turns in requested.items()
            if asked.thumbs_down is not None
            for one in turns
        ]
        unmet = {t: (one.agent or UNKNOWN, str(one.result)) for t, one in replies.items() if not one.accepted}
        for asked in (asked for asked, turns in requested.items() if not turns):
            unmet[asked.trace_id] = UNKNOWN, Unmet.NOT_SEEN
            self._metrics.requests.labels(UNKNOWN, Unmet.NOT_SEEN).inc()
        if given or unmet:
            with self._ledger.write() as db:
                record_feedback(db, given)
                record_unmet(db, unmet, self._clock())

    def _why_gone(self, reason: str) -> str:
        if reason == Reason.PURGED:
            return "Its content was erased by a purge."
        return (
            f"Its content is no longer stored. Raise {PREFIX}HOLD_SECONDS ({self._settings.hold_seconds:g}) "
            f"to keep unchosen turns for longer, within {PREFIX}MAX_HOLD_BYTES."
        )

    def _picked(self, turn_ids: Iterable[bytes]) -> set[bytes]:
        with self._ledger.read() as db:
            return taken(db, list(turn_ids), dry_run=not self._settings.sending)
