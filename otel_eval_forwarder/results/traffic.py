"""How much traffic each agent had, and what became of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, func, select

from otel_eval_forwarder.intake.view import Tally
from otel_eval_forwarder.ledger.tables import refusals, selections
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.traces.outcomes import VALID, Outcome

REFUSED = selections.join(refusals, refusals.c.selection_id == selections.c.id)
# Of these it cannot be told whether an agent answered.
_NOT_TURNS = (Outcome.NO_AGENT_SPAN, Outcome.FILTERED, Outcome.NO_CONTENT, Outcome.BROKEN_SESSION)


class Traffic(msgspec.Struct, frozen=True):
    outcomes: Counter[str] = msgspec.field(default_factory=Counter)
    chosen: int = 0
    limited: int = 0
    """Picks that the daily limit cut."""

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(
            self.outcomes + other.outcomes, self.chosen + other.chosen, self.limited + other.limited
        )

    @property
    def received(self) -> int:
        return self.outcomes.total()

    @property
    def valid(self) -> int:
        return sum(self.outcomes[outcome] for outcome in VALID)

    @property
    def turns(self) -> int:
        return self.received - sum(self.outcomes[outcome] for outcome in _NOT_TURNS)

    @property
    def unanswered(self) -> int:
        return self.outcomes[Outcome.NO_RESPONSE]

    @property
    def unanswered_share(self) -> float | None:
        return self.unanswered / self.turns if self.turns else None


def traffic(db: Connection, scope: Scope, by: ColumnElement[Any] = selections.c.agent) -> dict[Any, Traffic]:
    """Of the selections that have been chosen, by agent unless told."""
    part = by.label("part")
    sums = (func.sum(selections.c[name]) for name in ("valid", "eligible", "chosen", "limited"))
    found = {}
    for key, *row in db.execute(select(part, *sums).where(*scope.conditions()).group_by("part")):
        valid, eligible, chosen, limited = map(int, row)
        outcomes = Counter({Outcome.ELIGIBLE.value: eligible, Outcome.DUPLICATE.value: valid - eligible})
        found[key] = Traffic(outcomes, chosen, limited)
    refused = select(part, refusals.c.outcome, func.sum(refusals.c.traces)).select_from(REFUSED)
    for key, outcome, traces in db.execute(refused.where(*scope.conditions()).group_by("part", "outcome")):
        if key in found:  # In PostgreSQL, a first round can land between the two statements.
            found[key].outcomes[outcome] = int(traces)
    return found


def open_traffic(tallies: Iterable[Tally]) -> dict[str, Traffic]:
    """Of the round that is still open, by agent."""
    found: defaultdict[str, Traffic] = defaultdict(Traffic)
    for tally in tallies:
        found[tally.agent].outcomes[tally.outcome] += tally.traces
    return dict(found)
