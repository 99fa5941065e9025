"""How much traffic each agent had, and what became of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, case, func, select

from otel_eval_forwarder.intake.tallies import ANSWER_UNKNOWN, UNPOOLED
from otel_eval_forwarder.intake.view import OpenTally
from otel_eval_forwarder.ledger.tables import refusals, selections
from otel_eval_forwarder.model.outcomes import VALID, Hint, Outcome
from otel_eval_forwarder.results.scope import Scope

REFUSED = selections.join(refusals, refusals.c.selection_id == selections.c.id)
CRASH_ERROR = case((refusals.c.hint_code == Hint.CRASHED, refusals.c.hint_detail), else_="").label("error")
"""The type of the error that left a refusal's turns unanswered, or empty."""


class Traffic(msgspec.Struct, frozen=True):
    outcomes: Counter[str] = msgspec.field(default_factory=Counter)
    chosen: int = 0
    limited: int = 0
    """Picks that the daily limit cut."""
    paused: int = 0
    """The turns with no response that only wait for an approval or an outside tool."""

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(
            self.outcomes + other.outcomes,
            self.chosen + other.chosen,
            self.limited + other.limited,
            self.paused + other.paused,
        )

    @property
    def received(self) -> int:
        return self.outcomes.total()

    @property
    def valid(self) -> int:
        return sum(self.outcomes[outcome] for outcome in VALID)

    @property
    def turns(self) -> int:
        return self.received - self.paused - sum(self.outcomes[outcome] for outcome in ANSWER_UNKNOWN)

    @property
    def unanswered(self) -> int:
        return self.outcomes[Outcome.NO_RESPONSE] - self.paused

    @property
    def unanswered_share(self) -> float | None:
        return self.unanswered / self.turns if self.turns else None

    @property
    def refused(self) -> int:
        """The turns that no pass rate covers, other than the unanswered and the excluded ones."""
        return self.wanted - self.valid - self.unanswered

    @property
    def refused_share(self) -> float | None:
        return self.refused / self.wanted if self.wanted else None

    @property
    def wanted(self) -> int:
        """The turns that would be judged if nothing were wrong with them."""
        return self.received - self.paused - sum(self.outcomes[outcome] for outcome in UNPOOLED)


def traffic(db: Connection, scope: Scope, by: ColumnElement[Any] = selections.c.agent) -> dict[Any, Traffic]:
    """The traffic of the recorded selections, by agent unless `by` says otherwise."""
    part = by.label("part")
    sums = (func.sum(selections.c[name]) for name in ("valid", "eligible", "chosen", "limited"))
    found = {}
    for key, *row in db.execute(select(part, *sums).where(*scope.conditions()).group_by("part")):
        valid, eligible, chosen, limited = map(int, row)
        outcomes = Counter({Outcome.ELIGIBLE.value: eligible, Outcome.DUPLICATE.value: valid - eligible})
        found[key] = Traffic(outcomes, chosen, limited)
    paused = func.sum(refusals.c.traces).filter(refusals.c.hint_code == Hint.PAUSED)
    refused = select(part, refusals.c.outcome, func.sum(refusals.c.traces), paused).select_from(REFUSED)
    for key, outcome, turns, pauses in db.execute(
        refused.where(*scope.conditions()).group_by("part", "outcome")
    ):
        if key in found:  # In PostgreSQL, a first selection can land between the two statements.
            found[key] += Traffic(Counter({outcome: int(turns)}), paused=int(pauses or 0))
    return found


def open_traffic(tallies: Iterable[OpenTally]) -> dict[str, Traffic]:
    """The traffic of the window that is still open, by agent."""
    found: defaultdict[str, Traffic] = defaultdict(Traffic)
    for tally in tallies:
        paused = tally.traces if tally.hint_code == Hint.PAUSED else 0
        found[tally.agent] += Traffic(Counter({tally.outcome: tally.traces}), paused=paused)
    return dict(found)


def has_read_turns(db: Connection, tallies: Iterable[OpenTally]) -> bool:
    """Whether any turn, in the ledger or the open window, was valid or unanswered."""
    valid = select(selections.c.id).where(selections.c.valid > 0)
    unanswered = select(refusals.c.selection_id).where(refusals.c.outcome == Outcome.NO_RESPONSE)
    return any(tally.outcome in (*VALID, Outcome.NO_RESPONSE) for tally in tallies) or any(
        db.scalar(select(query.exists())) for query in (valid, unanswered)
    )
