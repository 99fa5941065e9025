"""Whether an agent's new version is worse than the one before.

Three kinds of test share a risk of 5% that equal versions are ever called different: the pass rates, the
unanswered share, and the kinds of request that only the new version fails.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import Connection, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.criteria import stored_criteria
from otel_eval_forwarder.ledger.tables import assessments, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.results.estimate import Observed, difference, size_to_decide
from otel_eval_forwarder.results.findings import Finding, VersionVerdicts, by_version, findings
from otel_eval_forwarder.results.formatting import counted, percent, points
from otel_eval_forwarder.results.rates import current_ids
from otel_eval_forwarder.results.scope import EVERYTHING, NotFoundError, Scope, narrowed
from otel_eval_forwarder.results.slices import Slice, by_value, versions_in_order
from otel_eval_forwarder.results.weights import judged_picks, sums
from otel_eval_forwarder.turns.agents import split_version

RATES_RISK, UNANSWERED_RISK, FINDINGS_RISK = 0.013, 0.002, 0.035
# Fisher's test is for one look. At this level it keeps within its risk over many, as the tests simulate.
FISHER_LEVEL = 0.025
MARGIN = 0.05  # A drop in a pass rate that must be ruled out before a version is called no worse.
# Unanswered turns come in bursts and are counted by the thousand, so a smaller change than this is noise.
_UNANSWERED_MARGIN = 0.01

Conclusion = Literal["worse", "better", "no_worse", "undecided"]


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """Of a pass rate, or of the unanswered share, from the old version to the new."""

    evaluator: str | None
    old: float
    new: float
    old_n: int
    new_n: int
    difference: float
    low: float
    high: float


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    old_version: str
    new_version: str
    conclusion: Conclusion
    sentence: str
    """It holds none of the users' words."""
    pass_rates: list[Change]
    unanswered: Change | None
    only_new: list[Finding]
    only_old: list[Finding]
    more_verdicts: dict[str, int]
    """By version: about how many more its baseline needs, while it is undecided."""


def compare(
    db: Connection,
    name: str,
    scope: Scope = EVERYTHING,
    *,
    old: str | None = None,
    new: str | None = None,
    margin: float = MARGIN,
) -> Comparison:
    """`name` may carry the new version, as `support:2` does. Raises NotFoundError without two versions."""
    agent, scope, named = _agent(db, name, scope)
    old, new = _pair(agent, versions_in_order(db, scope), old, new or named)
    found = by_value(db, scope, VERSION)
    rates = sorted(_common_rates(db, scope, old, new), key=lambda rate: rate[0])
    risk = RATES_RISK / max(1, len(rates))
    changes = [_change(*rate, risk) for rate in rates]
    unanswered = _unanswered(found[old], found[new])
    kinds = [
        (finding, {one.version: one for one in by_version(db, finding.id)})
        for finding in findings(db, [agent], every=True)
        if finding.evaluator and finding.state != "dismissed"
    ]
    only_new, only_old = _only(kinds, new, old), _only(kinds, old, new)
    conclusion, cause = _conclude(changes, unanswered, only_new, margin)
    more = {}
    if conclusion == "undecided":
        size = max((size_to_decide(a, b, risk, margin) for _, a, b, _ in rates), default=0)
        more = _shortfalls(rates, size, old, new)
        cause += _needs(more)
    return Comparison(
        agent=agent,
        old_version=old,
        new_version=new,
        conclusion=conclusion,
        sentence=f"{_OPENINGS[conclusion].format(agent=agent, old=_called(old), new=_called(new))}: {cause}.",
        pass_rates=changes,
        unanswered=unanswered,
        only_new=[kind.finding for kind in only_new],
        only_old=[kind.finding for kind in only_old],
        more_verdicts=more,
    )


def worse_versions(db: Connection) -> dict[str, str]:
    """By agent: its newest version, where that still runs and the latest assessment called it worse."""
    query = select(assessments.c.agent, assessments.c.worse_version)
    return dict(db.execute(query.where(assessments.c.worse_version.is_not(None)).order_by("agent")).all())


_OPENINGS = {
    "worse": "{agent} is worse in {new} than in {old}",
    "better": "{agent} is better in {new} than in {old}",
    "no_worse": "{agent} is no worse in {new} than in {old}",
    "undecided": "It is too early to tell whether {agent} is worse in {new} than in {old}",
}

_Rate = tuple[str, Observed, Observed, tuple[int, int]]


class _Kind(NamedTuple):
    """A kind of request that one version fails, with its own verdicts on that and the other version's."""

    finding: Finding
    own: VersionVerdicts
    other: VersionVerdicts


def fails_alone(own: VersionVerdicts, other: VersionVerdicts) -> bool:
    """Whether one version fails a kind of request, and the other at most half as often."""
    rarer = 2 * other.failed * (own.passed + own.failed) <= own.failed * (other.passed + other.failed)
    return own.failed > max(1, own.passed / 2) and rarer


def fisher(spared: VersionVerdicts, failing: VersionVerdicts) -> float:
    """The chance that so few of a kind's failures fall to one of two equal versions."""
    failures, size = spared.failed + failing.failed, spared.passed + spared.failed
    passes = spared.passed + failing.passed
    ways = sum(math.comb(failures, k) * math.comb(passes, size - k) for k in range(spared.failed + 1))
    return ways / math.comb(failures + passes, size)


def _agent(db: Connection, name: str, scope: Scope) -> tuple[str, Scope, str | None]:
    keys = narrowed(db, scope, [name]).agents or ()
    agents = sorted({split_version(key)[0] for key in keys})
    if not agents:
        raise NotFoundError("No window has closed yet, so there is nothing to compare.")
    if len(agents) > 1 and name.strip() not in agents:
        raise UsageError(f"{name!r} covers several agents. Name one: {', '.join(map(repr, agents[:10]))}.")
    agent = name.strip() if name.strip() in agents else agents[0]
    own = tuple(key for key in narrowed(db, scope, [agent]).agents or () if split_version(key)[0] == agent)
    named = split_version(keys[0])[1] if split_version(name.strip())[1] and name.strip() != agent else None
    return agent, replace(scope, agents=own), named


def _pair(agent: str, last_ran: Mapping[str, float], old: str | None, new: str | None) -> tuple[str, str]:
    """The old one is the earlier version that ran last, and so not a canary that was rolled back."""
    versions = list(last_ran)
    known = ", ".join(filter(None, versions[-10:])) or "none"
    for version in (old, new):
        if version is not None and version not in versions:
            raise NotFoundError(
                f"No window of {agent} in version {version!r} is stored. Its versions: {known}."
            )
    if old is not None and old == new:
        raise UsageError("The old and the new version are the same.")
    new = next((v for v in reversed(versions) if v and v != old), "") if new is None else new
    if old is None:
        earlier = versions[: versions.index(new)] if new else []
        old = max(reversed(earlier), key=lambda v: (bool(v), last_ran[v]), default=None)
    if old is None or not new:
        raise NotFoundError(
            f"{agent} has no two versions to compare. Its versions: {known}. A version comes from "
            "gen_ai.agent.version, or else from the resource's service.version."
        )
    return old, new


def _common_rates(db: Connection, scope: Scope, old: str, new: str) -> Iterator[_Rate]:
    """The rates under each of the current criteria that has scored both versions."""
    found = sums(db, scope, judged_picks(scope), selections.c.level, VERSION)
    totals, known = {(g.value, g.criteria_id): one for g, one in found.items()}, stored_criteria(db)
    for id_ in current_ids(db, {"": scope.agents or ()}, Level.TURN)[""]:
        before, after = totals.get((old, id_)), totals.get((new, id_))
        if before and after and before.observed and after.observed:
            yield (
                known[id_].criteria.evaluator,
                before.observed,
                after.observed,
                (int(before.n), int(after.n)),
            )


def _unanswered(old: Slice, new: Slice) -> Change | None:
    sizes = old.counted.turns, new.counted.turns
    if min(sizes) <= 0:
        return None
    before, after = (Observed(one.figures.unanswered_share or 0, one.counted.turns) for one in (old, new))
    return _change(None, before, after, sizes, UNANSWERED_RISK)


def _change(
    evaluator: str | None, old: Observed, new: Observed, sizes: tuple[int, int], risk: float
) -> Change:
    low, high = difference(old, new, risk)
    return Change(
        evaluator=evaluator,
        old=old.rate,
        new=new.rate,
        old_n=sizes[0],
        new_n=sizes[1],
        difference=new.rate - old.rate,
        low=low,
        high=high,
    )


def _only(
    kinds: Sequence[tuple[Finding, dict[str, VersionVerdicts]]], failing: str, other: str
) -> list[_Kind]:
    pairs = (
        _Kind(finding, *(verdicts.get(one, VersionVerdicts(one, 0, 0)) for one in (failing, other)))
        for finding, verdicts in kinds
    )
    return [kind for kind in pairs if fails_alone(kind.own, kind.other)]


def _conclude(
    rates: Sequence[Change], unanswered: Change | None, only_new: Sequence[_Kind], margin: float
) -> tuple[Conclusion, str]:
    worse = [_told(rate) for rate in rates if rate.high < 0]
    better = [_told(rate) for rate in rates if rate.low > 0]
    if unanswered and unanswered.low > _UNANSWERED_MARGIN:
        worse.append(_told(unanswered))
    if unanswered and unanswered.high < -_UNANSWERED_MARGIN:
        better.append(_told(unanswered))
    broken = [kind for kind in only_new if fisher(kind.other, kind.own) <= FISHER_LEVEL / len(only_new)]
    worse += map(_told_kind, broken[:1])
    weakest = min(rates, key=lambda rate: rate.low, default=None)
    if worse:
        overall = [f"overall {_told(weakest)}"] if weakest and all(r.high >= 0 for r in rates) else []
        return "worse", "; ".join(worse + overall)
    doubt = "".join(f"; {_told_kind(kind)}, which is too few to tell" for kind in only_new[:1])
    if not weakest:
        return "undecided", f"no judge has scored the random baseline of both{doubt}"
    if weakest.low <= -margin:
        return "undecided", _told(weakest) + doubt
    return ("better", "; ".join(better) + doubt) if better else ("no_worse", _told(weakest) + doubt)


def _told_kind(kind: _Kind) -> str:
    finding, new, old = kind
    return (
        f"it fails {finding.evaluator} on {new.failed:,} of {new.failed + new.passed:,} requests of one kind "
        f"(finding {finding.id}, about {percent(finding.traffic_share)} of traffic), against "
        f"{old.failed:,} of {old.failed + old.passed:,} before"
    )


def _told(change: Change) -> str:
    subject = f"its pass rate for {change.evaluator}" if change.evaluator else "its unanswered share"
    return (
        f"{subject} is {percent(change.new)} against {percent(change.old)}, a difference of "
        f"{points(change.difference)} points ({points(change.low)} to {points(change.high)})"
    )


def _shortfalls(rates: Sequence[_Rate], size: float, old: str, new: str) -> dict[str, int]:
    sizes = {old: min((r[1].size for r in rates), default=0), new: min((r[2].size for r in rates), default=0)}
    return {version: math.ceil(float(f"{size - has:.2g}")) for version, has in sizes.items() if size > has}


def _needs(more: dict[str, int]) -> str:
    parts = [f"{counted(n, 'more baseline verdict')} on {_called(version)}" for version, n in more.items()]
    return f". At these rates it needs about {' and '.join(reversed(parts))}" if parts else ""


def _called(version: str) -> str:
    return f"version {version}" if version else "its unnamed version"
