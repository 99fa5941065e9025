"""An agent's versions, which come from its key or else from `service.version`, and each one's figures."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from sqlalchemy import Connection, func, select

from otel_eval_forwarder.ledger.counts import pick_label
from otel_eval_forwarder.ledger.states import Kind, Verdict
from otel_eval_forwarder.ledger.tables import label_counts, picks, scores, selections
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.results.estimate import Observed
from otel_eval_forwarder.results.rates import JUDGE, JUDGED
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.results.traffic import traffic
from otel_eval_forwarder.turns.agents import split_version

counts = (
    select(label_counts, label_counts.c.value.label("version"))
    .where(label_counts.c.name == VERSION)
    .subquery()
)

Criterion = tuple[str, ...]
"""An evaluator, and the judge, model and rubric version that scored for it."""


@dataclass
class Baseline:
    """Weighted as the pass rate is."""

    n: int = 0
    passing: float = 0
    total: float = 0
    squares: float = 0
    scored_at: float = 0

    @property
    def observed(self) -> Observed:
        return Observed(min(1, self.passing / self.total), self.total**2 / self.squares)


@dataclass
class Version:
    turns: int = 0
    unanswered: int = 0
    baselines: defaultdict[Criterion, Baseline] = field(default_factory=lambda: defaultdict(Baseline))


def versions_in_order(db: Connection, scope: Scope) -> dict[str, float]:
    """In the order in which they appeared, each with when it last ran. The empty one has no name."""
    at = selections.c.chosen_at
    seen = select(selections.c.agent, counts.c.version, func.min(at), func.max(at))
    seen = seen.outerjoin_from(selections, counts, counts.c.selection_id == selections.c.id)
    seen = seen.where(selections.c.valid + selections.c.unanswered > 0, *scope.conditions())
    times = defaultdict[str, list[float]](list)
    for key, service, *ends in db.execute(seen.group_by(selections.c.agent, counts.c.version)):
        times[_version(key, service)] += ends
    ordered = sorted(times, key=lambda version: (min(times[version]), _natural(version)))
    return {version: max(times[version]) for version in ordered}


def figures(db: Connection, scope: Scope) -> defaultdict[str, Version]:
    found: defaultdict[str, Version] = defaultdict(Version)
    for key, seen in traffic(db, scope).items():
        found[split_version(key)[1]].turns += seen.turns
        found[split_version(key)[1]].unanswered += seen.unanswered
    named = select(
        selections.c.agent, counts.c.version, func.sum(counts.c.turns), func.sum(counts.c.unanswered)
    )
    named = named.join_from(selections, counts, counts.c.selection_id == selections.c.id)
    for key, service, turns, unanswered in db.execute(
        named.where(*scope.conditions()).group_by(selections.c.agent, counts.c.version)
    ):
        if not split_version(key)[1]:
            for version, sign in ((service, 1), ("", -1)):
                found[version].turns += sign * int(turns)
                found[version].unanswered += sign * int(unanswered)
    _add_baselines(db, scope, found)
    return found


def _add_baselines(db: Connection, scope: Scope, found: defaultdict[str, Version]) -> None:
    """A baseline is a uniform draw from its selection, and so from each version that ran in it."""
    keys = (
        selections.c.id,
        pick_label(VERSION).label("version"),
        scores.c.verdict,
        scores.c.evaluator,
        *JUDGE,
    )
    rows = db.execute(
        select(selections.c.agent, selections.c.valid, func.count(), func.max(scores.c.scored_at), *keys)
        .select_from(JUDGED)
        .where(picks.c.kind == Kind.BASELINE, scores.c.verdict != Verdict.ERRORED, *scope.conditions())
        .group_by(*keys)
    ).all()
    drawn = Counter[tuple[str, ...]]()
    for _, _, n, _, selection_id, _, _, *criterion in rows:
        drawn[selection_id, *criterion] += n
    for key, valid, n, scored_at, selection_id, service, verdict, *criterion in rows:
        if verdict != Verdict.SKIPPED and valid:
            baseline = found[_version(key, service)].baselines[tuple(criterion)]
            weight = valid / drawn[selection_id, *criterion]
            baseline.n += n
            baseline.passing += n * weight * (verdict == Verdict.PASS)
            baseline.total += n * weight
            baseline.squares += n * weight**2
            baseline.scored_at = max(baseline.scored_at, scored_at)


def _version(key: str, service_version: str | None) -> str:
    return split_version(key)[1] or service_version or ""


def _natural(version: str) -> str:
    """Puts 1.9 before 1.10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), version)
