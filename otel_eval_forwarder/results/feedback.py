"""What users said of an agent's turns, whether the judge agrees, and which requests were not met."""

from collections import Counter, defaultdict

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, Table, exists, func, select

from otel_eval_forwarder.ledger.tables import feedback, label_counts, picks, selections, unmet_requests
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.results.formatting import counted, percent
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.settings import PREFIX

_CAUSES = {
    "over_budget": f"The window's allowance of requests was used up. Raise {PREFIX}REQUEST_BUDGET.",
    "daily_limit": "The daily limits, which are paced over the day, allowed no more by then.",
    "content_gone": f"The turn was no longer stored. Raise {PREFIX}HOLD_SECONDS or {PREFIX}MAX_HOLD_BYTES.",
    "refused": "The turn was refused or unanswered, so no judge can score it.",
    "not_seen": "The turn never arrived. Feedback must reach the same replica as its turn, with the turn's "
    "trace ID or a link to it.",
}


class Feedback(msgspec.Struct, frozen=True):
    """The first three counts cover closed windows. The others include the open one."""

    turns: int = 0
    rated: int = 0
    thumbs_down: int = 0
    down_judged: int = 0
    down_failed: int = 0
    """The thumbs-down that fail some current evaluator."""
    up_judged: int = 0
    up_passed: int = 0
    thumbs_down_share: float | None = None
    """A share of all turns, since many applications report nothing but a thumbs-down."""
    agreement: float | None = None
    """Of the turns that both a user and the judge rated, the share on which they agree."""

    @classmethod
    def from_counts(cls, counts: Counter[str]) -> "Feedback":
        judged, agreed = (
            counts["down_judged"] + counts["up_judged"],
            counts["down_failed"] + counts["up_passed"],
        )
        share = counts["thumbs_down"] / counts["turns"] if counts["rated"] and counts["turns"] else None
        return cls(**counts, thumbs_down_share=share, agreement=agreed / judged if judged else None)

    @property
    def sentences(self) -> list[str]:
        said = []
        if self.thumbs_down_share is not None:
            down = (
                f"{self.thumbs_down:,} of {counted(self.turns, 'turn')} ({percent(self.thumbs_down_share)})"
            )
            up = self.rated - self.thumbs_down
            said.append(f"Users gave a thumbs-down to {down}{f', and a thumbs-up to {up:,}' if up else ''}.")
        if self.agreement is not None:
            parts = [
                self.down_judged
                and f"failed {self.down_failed:,} of {self.down_judged:,} with a thumbs-down",
                self.up_judged and f"passed {self.up_passed:,} of {self.up_judged:,} with a thumbs-up",
            ]
            said.append(
                f"The judge agrees with users on {percent(self.agreement)} of the turns that both rated: "
                f"it {', and '.join(part for part in parts if part)}."
            )
        return said


class UnmetRequests(msgspec.Struct, frozen=True):
    """Turns that were requested and not picked. Those that never arrived have an unknown agent."""

    agent: str
    cause: str
    turns: int
    example: str
    hint: str


def feedback_by_agent(db: Connection, scope: Scope) -> dict[str, Feedback]:
    """Only agents that have feedback."""
    found = {agent: Feedback.from_counts(counts) for agent, counts in _counts(db, scope).items()}
    return {agent: one for agent, one in found.items() if one.sentences}


def total_feedback(db: Connection, scope: Scope) -> Feedback:
    return Feedback.from_counts(sum(_counts(db, scope).values(), Counter()))


def unmet(db: Connection, scope: Scope) -> list[UnmetRequests]:
    """The most frequent first."""
    c = unmet_requests.c
    query = (
        select(c.agent, c.cause, func.count(), func.max(c.turn_id))
        .where(*_within(scope, unmet_requests), ~exists().where(picks.c.turn_id == c.turn_id))
        .group_by(c.agent, c.cause)
        .order_by(func.count().desc(), c.agent, c.cause)
    )
    return [UnmetRequests(a, cause, n, one, _CAUSES[cause]) for a, cause, n, one in db.execute(query)]


def _counts(db: Connection, scope: Scope) -> dict[str, Counter[str]]:
    """By agent, the counts of `Feedback` under their names."""
    found, names = defaultdict[str, Counter[str]](Counter), ("turns", "rated", "thumbs_down")
    totals = (
        select(selections.c.agent, *(func.sum(label_counts.c[name]) for name in names))
        .join_from(selections, label_counts, label_counts.c.selection_id == selections.c.id)
        .where(*scope.conditions(), label_counts.c.name == "")
        .group_by(selections.c.agent)
    )
    for agent, *sums in db.execute(totals):
        found[agent].update(dict(zip(names, map(int, sums), strict=True)))
    for agent, down, failed, turns in db.execute(_judged(scope)):
        found[agent]["down_judged" if down else "up_judged"] += turns
        if down == failed:
            found[agent]["down_failed" if down else "up_passed"] += turns
    return found


def _judged(scope: Scope) -> Select[str, bool, bool, int]:
    """Counts of rated turns by agent, rating and verdict. A pass beside an error is no verdict."""

    def has(verdict: str) -> ColumnElement[bool]:
        return func.count().filter(verdicts.c.judge_verdict == verdict) > 0

    turns = (
        select(feedback.c.agent, feedback.c.thumbs_down, has("fail").label("failed"))
        .join_from(feedback, verdicts, verdicts.c.turn_id == feedback.c.turn_id)
        .where(*_within(scope, feedback))
        .group_by(feedback.c.turn_id, feedback.c.agent, feedback.c.thumbs_down)
        .having(has("fail") | has("pass") & ~has("errored"))
        .subquery()
    )
    kinds = turns.c.agent, turns.c.thumbs_down, turns.c.failed
    return select(*kinds, func.count()).group_by(*kinds)


def _within(scope: Scope, table: Table) -> list[ColumnElement[bool]]:
    conditions = [table.c.at >= (scope.since or 0)]
    if scope.until is not None:
        conditions.append(table.c.at < scope.until)
    if scope.agents is not None:
        conditions.append(table.c.agent.in_(scope.agents))
    return conditions
