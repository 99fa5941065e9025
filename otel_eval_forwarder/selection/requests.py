"""Turns that must be judged whatever the sampler thinks become picks at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import StrEnum

from sqlalchemy import Connection

from otel_eval_forwarder.intake.windows import Window
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.learning import record_examples
from otel_eval_forwarder.ledger.picks import REQUESTED, picked_as_another, taken
from otel_eval_forwarder.ledger.selections import REQUEST, Pick, Selection, record_selection
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.sampling.aggregation import describe
from otel_eval_forwarder.selection.budget.day import allowed
from otel_eval_forwarder.selection.budget.window import requests_left
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.summary import Summary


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
    Answer.DAILY_LIMIT: "Today's limit is reached.",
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
        granted = within_budget[: allowed(db, settings, now).left]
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
