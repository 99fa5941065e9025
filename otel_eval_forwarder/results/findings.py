"""The findings that are stored: what is broken, for whom, since when, and whether it still is."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, Row, func, select

from otel_eval_forwarder.ledger.tables import contents, finding_turns, picks, refusals, selections
from otel_eval_forwarder.ledger.tables import findings as stored
from otel_eval_forwarder.ledger.verdicts import latest_verdicts, verdicts
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.findings import Closing, cause_text, is_label
from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.results.formatting import counted, percent
from otel_eval_forwarder.results.lifecycle import NO_ERROR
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
from otel_eval_forwarder.turns.stored import stored_turn

State = Literal["open", "closed", "dismissed"]

ERASED = "(its examples' words are no longer stored)"
MOST_IDS, MOST_EXAMPLES = 100, 3  # In one row. `export --finding` has them all.
_TEXT, _TOOL_TEXT, _MOST_CALLS = 4000, 1000, 20  # The most of an example that is shown in full.
_PAST = stored.c.closed_at.is_not(None) | stored.c.dismissed_at.is_not(None)


class ToolUse(msgspec.Struct, frozen=True):
    name: str
    arguments: str
    result: str
    failed: bool


class Example(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields after `reason` are filled in by `in_full`. Long texts are shortened."""

    trace_id: str
    turn_id: str
    user_text: str
    reason: str
    earlier_requests: list[str] | None = None
    tool_calls: list[ToolUse] | None = None
    answer: str | None = None


class VersionVerdicts(msgspec.Struct, frozen=True):
    version: str
    passed: int
    failed: int


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    agent: str
    """Its key without the version."""
    level: Level
    evaluator: str | None
    """None for unanswered turns, whose label is their error's type."""
    also_fails: tuple[str, ...]
    """Further evaluators. The counts are those of the first."""
    label: str
    state: State
    why_closed: Closing | None
    cause: str | None
    """What sets its failures apart from the turns that pass, in words."""
    labels: dict[str, str]
    """The labels among those causes."""
    reason: str | None
    """The sentence of the judge's that its reasons echo most."""
    reason_share: float | None
    failed: int
    judged: int
    """Its turns in the time and the versions in which it failed."""
    others_failure_rate: float | None
    traffic_share: float
    hurt_per_day: float
    """About how many turns it would fail of the agent's latest 24 hours of traffic."""
    tools: list[str]
    version: str
    """In which it began. Empty if the agent names none."""
    versions: list[VersionVerdicts]
    """Oldest first. A version that fails it has only the turns that `judged` counts."""
    first_seen: datetime
    last_seen: datetime
    closed_at: datetime | None
    trace_ids: list[str]
    """Of its failing examples, the latest first."""
    examples: list[Example]
    """The most typical."""

    @property
    def facts(self) -> str:
        """A sentence with none of the users' words."""
        if self.evaluator is None:
            return (
                f"{counted(self.failed, 'turn')} unanswered, {percent(self.traffic_share)} of recent traffic."
            )
        whole = "" if self.level is Level.TURN else " whole conversations"
        return (
            f"{self.failed:,} of {self.judged:,}{whole} like it failed {self.evaluator}, against "
            f"{percent(self.others_failure_rate)} of other picks. "
            f"It is about {percent(self.traffic_share)} of recent traffic."
        )


class CoursePeriod(msgspec.Struct, frozen=True):
    """The verdicts on a finding's kind of request in one period."""

    start: datetime
    end: datetime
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


def open_totals(db: Connection) -> tuple[Counter[str], defaultdict[str, float]]:
    """For each agent, how many of its findings on judged turns are open, and their share of its traffic."""
    share = func.sum(stored.c.traffic_share).filter(stored.c.level == Level.TURN)
    query = select(stored.c.agent, func.count(), share).where(~_PAST, stored.c.evaluator.is_not(None))
    counts, shares = Counter[str](), defaultdict[str, float](float)
    for agent, count, total in db.execute(query.group_by(stored.c.agent)):
        counts[agent], shares[agent] = count, min(1, total or 0)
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


def in_full(db: Connection, finding: Finding) -> Finding:
    """The finding with all that its examples asked, called and answered. That is too slow for a list page."""
    return msgspec.structs.replace(finding, examples=[_in_full(db, one) for one in finding.examples])


def _in_full(db: Connection, example: Example) -> Example:
    content = db.scalar(select(contents.c.content).where(contents.c.turn_id == example.turn_id))
    if not (turn := content and stored_turn(bytes.fromhex(example.turn_id), content)):
        return example

    def text(value: object) -> str:
        return shortened(value if isinstance(value, str) else msgspec.json.encode(value).decode(), _TOOL_TEXT)

    results, calls = {result.id: result for result in turn.results}, []
    for call in turn.calls[:_MOST_CALLS]:
        result = results.get(call.id)
        outcome = text(result.error or result.response) if result else ""
        calls.append(ToolUse(call.name, text(call.arguments), outcome, bool(result and result.failed)))
    earlier = [text(message.text) for message in turn.history if message.role == "user" and message.text]
    return msgspec.structs.replace(
        example,
        user_text=shortened(turn.user_text, _TEXT),
        earlier_requests=earlier[-_MOST_CALLS:],
        tool_calls=calls,
        answer=shortened(turn.answer, _TEXT),
    )


def _versions(db: Connection, finding_id: str) -> list[VersionVerdicts]:
    keys = finding_turns.c["version", "counted", "failed"]
    query = select(*keys, func.count()).where(finding_turns.c.finding_id == finding_id).group_by(*keys)
    counts = Counter({row[:3]: row[3] for row in db.execute(query.order_by(func.min(finding_turns.c.at)))})
    failing = {version for version, counted, _ in counts if counted}
    return [
        VersionVerdicts(version, *(counts[version, version in failing, failed] for failed in (False, True)))
        for version in dict.fromkeys(version for version, *_ in counts)
    ]


def _finding(db: Connection, row: Row[Any]) -> Finding:
    own = (finding_turns.c.finding_id == row.id, finding_turns.c.counted, finding_turns.c.failed)
    latest = select(finding_turns.c.trace_id).where(*own).order_by(finding_turns.c.at.desc()).limit(MOST_IDS)
    judged = (latest_verdicts.c.turn_id == contents.c.turn_id) & (
        latest_verdicts.c.evaluator == row.evaluator
    )
    typical = (
        select(*finding_turns.c["trace_id", "turn_id"], contents.c.user_text, latest_verdicts.c.reason)
        .join_from(finding_turns, contents, contents.c.turn_id == finding_turns.c.turn_id)
        .join(latest_verdicts, judged)
        .where(*own)
        .order_by(finding_turns.c.typicality.desc(), finding_turns.c.at.desc(), finding_turns.c.turn_id)
        .limit(10 * MOST_EXAMPLES)
    )
    examples = [Example(**example._asdict()) for example in db.execute(typical)]
    first = {example.user_text: example for example in reversed(examples)}
    causes = [(name, value) for name, value in row.causes]
    return Finding(
        id=row.id,
        agent=row.agent,
        level=Level(row.level),
        evaluator=row.evaluator,
        also_fails=tuple(row.also_fails),
        label=row.label or ERASED,
        state="dismissed" if row.dismissed_at else "closed" if row.closed_at else "open",
        why_closed=Closing(row.closing) if row.closing else None,
        cause="; ".join(map(cause_text, causes)) or None,
        labels=dict(filter(is_label, causes)),
        reason=row.reason or None,
        reason_share=row.reason_share if row.reason else None,
        failed=row.failed,
        judged=row.judged,
        others_failure_rate=row.others_failure_rate,
        traffic_share=row.traffic_share,
        hurt_per_day=row.hurt_per_day,
        tools=row.tools,
        version=row.version,
        versions=_versions(db, row.id) if row.evaluator else [],
        first_seen=moment(row.first_seen),
        last_seen=moment(row.last_seen),
        closed_at=moment(row.closed_at) if row.closed_at else None,
        trace_ids=list(dict.fromkeys(db.scalars(latest))),
        examples=sorted(examples, key=lambda one: first[one.user_text] is not one)[:MOST_EXAMPLES],
    )
