"""The findings that are stored: what is broken, for whom, since when, and whether it still is."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, Row, func, select

from otel_eval_forwarder.ledger.findings import dismiss
from otel_eval_forwarder.ledger.tables import contents, finding_turns, picks, refusals, scores, selections
from otel_eval_forwarder.ledger.tables import findings as stored
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.results.formatting import counted, percent
from otel_eval_forwarder.results.grouping import NO_ERROR
from otel_eval_forwarder.results.scope import (
    NotFoundError,
    Scope,
    keys_called,
    moment,
    period_length,
    stored_agents,
)
from otel_eval_forwarder.results.traffic import CRASH_ERROR, REFUSED
from otel_eval_forwarder.turns.agents import split_version

State = Literal["open", "closed", "dismissed"]

ERASED = "(its examples' words are no longer stored)"
MOST_IDS, MOST_EXAMPLES = 100, 3  # In one row. `export --finding` has them all.
_PAST = stored.c.closed_at.is_not(None) | stored.c.dismissed_at.is_not(None)


class Example(msgspec.Struct, frozen=True):
    trace_id: str
    turn_id: str
    user_text: str
    reason: str


class Finding(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    agent: str
    """Its key without the version."""
    evaluator: str | None
    """None for unanswered turns, whose label is their error's type."""
    label: str
    state: State
    failed: int
    judged: int
    """The turns of its kind since it began."""
    others_failure_rate: float | None
    traffic_share: float
    hurt_per_day: float
    """About how many turns it would fail of the agent's latest 24 hours of traffic."""
    tools: list[str]
    version: str
    """In which it began. Empty if the agent names none."""
    first_seen: datetime
    last_seen: datetime
    closed_at: datetime | None
    trace_ids: list[str]
    """Of its failing examples, the latest first."""
    examples: list[Example]
    """The most typical."""
    also_fails: tuple[str, ...] = ()
    """Only from `by_kind`: the evaluators whose findings on the same requests it stands for."""

    def same_kind(self, other: "Finding") -> bool:
        """Several evaluators often fail one kind of request, and each has a finding for it."""
        fewer, more = sorted((self.trace_ids, other.trace_ids), key=len)
        judged = self.agent == other.agent and None not in (self.evaluator, other.evaluator)
        return judged and self.evaluator != other.evaluator and 2 * len({*fewer} & {*more}) > len(fewer)

    @property
    def facts(self) -> str:
        """A sentence with none of the users' words."""
        if self.evaluator is None:
            return (
                f"{counted(self.failed, 'turn')} unanswered, {percent(self.traffic_share)} of recent traffic."
            )
        return (
            f"{self.failed:,} of {self.judged:,} like it failed {self.evaluator}, against "
            f"{percent(self.others_failure_rate)} of other picks. "
            f"It is about {percent(self.traffic_share)} of recent traffic."
        )


class CoursePeriod(msgspec.Struct, frozen=True):
    """The verdicts on a finding's kind of request in one period."""

    start: datetime
    end: datetime
    passed: int
    failed: int


class VersionVerdicts(msgspec.Struct, frozen=True):
    version: str
    passed: int
    failed: int


def findings(db: Connection, agents: Sequence[str] | None = None, *, every: bool = False) -> list[Finding]:
    """The open ones, or with `every` also the others. Those that hurt the most traffic come first.

    `agents` are keys, or names without a version.
    """
    query = select(stored).order_by(_PAST, stored.c.hurt_per_day.desc(), stored.c.id)
    if agents is not None:
        query = query.where(stored.c.agent.in_({*agents, *(split_version(key)[0] for key in agents)}))
    if not every:
        query = query.where(~_PAST)
    return [_finding(db, row) for row in db.execute(query).all()]


def why_none(db: Connection, agents: Sequence[str] | None = None) -> str:
    """What it means that these agent keys have no open finding."""
    if not stored_agents(db):
        return "No window has closed yet. `results` says why."
    judged = select(func.count(picks.c.turn_id.distinct())).where(
        picks.c.turn_id == verdicts.c.turn_id, verdicts.c.verdict.in_(("pass", "fail"))
    )
    if not (count := db.scalar(judged if agents is None else judged.where(picks.c.agent.in_(agents)))):
        return "Findings are made from verdicts, and no pick has one yet."
    return (
        f"No kind of request fails clearly more often than the others, among {counted(count, 'judged pick')}."
    )


def by_kind(found: Iterable[Finding]) -> list[Finding]:
    """One for each kind of request and state: the first, which names the others' evaluators."""
    kinds: list[list[Finding]] = []
    for one in found:
        if alike := next((k for k in kinds if k[0].state == one.state and k[0].same_kind(one)), None):
            alike.append(one)
        else:
            kinds.append([one])
    return [
        msgspec.structs.replace(first, also_fails=tuple(filter(None, (one.evaluator for one in others))))
        for first, *others in kinds
    ]


def dismiss_kind(db: Connection, finding_id: str, now: float | None) -> None:
    """With the other evaluators' findings on the same requests. None takes a dismissal back."""
    finding = finding_by_id(db, finding_id)
    for one in (finding, *filter(finding.same_kind, findings(db, [finding.agent], every=True))):
        dismiss(db, one.id, now)


def open_totals(db: Connection) -> tuple[Counter[str], defaultdict[str, float]]:
    """Each agent's kinds of request that fail, and their share. Evaluators overlap, so the largest stands."""
    query = select(stored.c.agent, func.count(), func.sum(stored.c.traffic_share))
    query = query.where(~_PAST, stored.c.evaluator.is_not(None)).group_by(stored.c.agent, stored.c.evaluator)
    counts, shares = Counter[str](), defaultdict[str, float](float)
    for agent, count, share in db.execute(query):
        counts[agent] += count
        shares[agent] = max(shares[agent], min(1, share))
    return counts, shares


def finding_by_id(db: Connection, finding_id: str) -> Finding:
    row = db.execute(select(stored).where(stored.c.id == finding_id.strip().lower())).first()
    if not row:
        raise NotFoundError(f"No finding has the ID {finding_id[:40]!r}. `findings --all` lists them.")
    return _finding(db, row)


def course(db: Connection, finding_id: str, window_seconds: int) -> list[CoursePeriod]:
    """Equal periods from the first verdict on its kind to the last, also from before it began."""
    query = select(finding_turns.c.at, finding_turns.c.failed).where(finding_turns.c.finding_id == finding_id)
    return _periods([(int(at), failed, 1) for at, failed in db.execute(query)], window_seconds)


def unanswered_course(db: Connection, finding: Finding, window_seconds: int) -> list[CoursePeriod]:
    """The same for a finding of unanswered turns, which count as failed."""
    scope = Scope(agents=tuple(keys_called(finding.agent, stored_agents(db))))
    crashed = (
        refusals.c.outcome == Outcome.NO_RESPONSE,
        refusals.c.hint_code != Hint.PAUSED,
        refusals.c.traces > 0,
    )
    query = select(selections.c.window_start, CRASH_ERROR, refusals.c.traces).select_from(REFUSED)
    rows = db.execute(query.where(*crashed, *scope.conditions()))
    own = [(at, True, turns) for at, error, turns in rows if (error or NO_ERROR) == finding.label]
    return _periods(own, window_seconds)


def _periods(rows: Sequence[tuple[int, bool, int]], window_seconds: int) -> list[CoursePeriod]:
    """Each row has a time, whether its turns failed, and how many they are."""
    if not rows:
        return []
    first, last = min(rows)[0], max(rows)[0]
    step, counts = period_length(last - first, window_seconds), Counter[tuple[int, bool]]()
    for at, failed, turns in rows:
        counts[at // step, failed] += turns
    return [
        CoursePeriod(moment(i * step), moment((i + 1) * step), counts[i, False], counts[i, True])
        for i in range(first // step, last // step + 1)
    ]


def by_version(db: Connection, finding_id: str) -> list[VersionVerdicts]:
    """The verdicts on its kind of request, oldest version first."""
    query = select(finding_turns.c.version, finding_turns.c.failed).where(
        finding_turns.c.finding_id == finding_id
    )
    counts = Counter(map(tuple, db.execute(query.order_by(finding_turns.c.at))))
    versions = dict.fromkeys(version for version, _ in counts)
    return [VersionVerdicts(version, counts[version, False], counts[version, True]) for version in versions]


def _finding(db: Connection, row: Row[Any]) -> Finding:
    own = (finding_turns.c.finding_id == row.id, finding_turns.c.counted, finding_turns.c.failed)
    latest = select(finding_turns.c.trace_id).where(*own).order_by(finding_turns.c.at.desc()).limit(MOST_IDS)
    typical = (
        select(finding_turns.c.trace_id, finding_turns.c.turn_id, contents.c.user_text, scores.c.reason)
        .join_from(finding_turns, contents, contents.c.turn_id == finding_turns.c.turn_id)
        .join(scores, (scores.c.turn_id == finding_turns.c.turn_id) & (scores.c.evaluator == row.evaluator))
        .where(*own, finding_turns.c.quoted.is_not(None))
        .order_by(finding_turns.c.quoted)
        .limit(MOST_EXAMPLES)
    )
    return Finding(
        id=row.id,
        agent=row.agent,
        evaluator=row.evaluator,
        label=row.label or ERASED,
        state="dismissed" if row.dismissed_at else "closed" if row.closed_at else "open",
        failed=row.failed,
        judged=row.judged,
        others_failure_rate=row.others_failure_rate,
        traffic_share=row.traffic_share,
        hurt_per_day=row.hurt_per_day,
        tools=row.tools,
        version=row.version,
        first_seen=moment(row.first_seen),
        last_seen=moment(row.last_seen),
        closed_at=moment(row.closed_at) if row.closed_at else None,
        trace_ids=list(dict.fromkeys(db.scalars(latest))),
        examples=[Example(*example) for example in db.execute(typical)],
    )
