"""The conditions that a person should hear of. Their words hold no user's text."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from urllib.parse import urlencode

from sqlalchemy import Connection, func, select

from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.alerts import Alert, alerted_findings
from otel_eval_forwarder.ledger.selections import SERVE
from otel_eval_forwarder.ledger.tables import selections
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.comparison import compare, worse_versions
from otel_eval_forwarder.results.estimate import Observed, difference
from otel_eval_forwarder.results.failures import safety_failures
from otel_eval_forwarder.results.findings import by_kind, findings
from otel_eval_forwarder.results.formatting import counted, percent
from otel_eval_forwarder.results.scope import NotFoundError, Scope
from otel_eval_forwarder.results.traffic import Traffic, traffic
from otel_eval_forwarder.selection.budget import today
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import split_version

_RECENT_SECONDS = 3600  # An older verdict or window is no news when a webhook is first set.
_JUMP, _JUMP_RISK = 0.02, 0.01  # A share must have risen by more than the first, with this much doubt.
_SHARES = {"unanswered": attrgetter("unanswered", "turns"), "refused": attrgetter("refused", "wanted")}


def conditions(db: Connection, settings: Settings, now: float) -> list[Alert]:
    return [*_findings(db), *_versions(db), *_unsafe(db, now), *_jumps(db, now), *stopped(db, settings, now)]


def stopped(db: Connection, settings: Settings, now: float) -> list[Alert]:
    day = today(db, settings, now)
    if not settings.sending or not day.stopped_by:
        return []
    paused = spending.current_pause(db)
    key = f"stopped:{day.stopped_by}:{paused.at if paused else int(now // DAY_SECONDS)}"
    return [Alert(key, "Spending has stopped", day.stopped, "budget", quiet_seconds=DAY_SECONDS)]


def _findings(db: Connection) -> Iterator[Alert]:
    """One for each kind of request. The finding that was told of first goes on speaking for it."""
    alerted = alerted_findings(db)
    for one in by_kind(sorted(findings(db), key=lambda one: one.id not in alerted)):
        if one.evaluator:  # Unanswered turns are told of when they jump.
            began = f" It began in version {one.version}." if one.version else ""
            title = f"{one.agent} fails a kind of request"
            yield Alert(f"finding:{one.id}", title, one.facts + began, _page("finding", id=one.id), one.id)


def _versions(db: Connection) -> Iterator[Alert]:
    for agent in worse_versions(db):
        try:
            found = compare(db, agent)
        except NotFoundError:  # Retention has taken the old version since.
            continue
        if found.conclusion == "worse":
            key, title = (
                f"worse:{agent}:{found.new_version}",
                f"Version {found.new_version} of {agent} is worse",
            )
            yield Alert(
                key, title, found.sentence, _page("compare", agent=agent), quiet_seconds=30 * DAY_SECONDS
            )


def _unsafe(db: Connection, now: float) -> Iterator[Alert]:
    """One for each window, however many turns failed."""
    query = (
        safety_failures(Scope(since=now - 7 * DAY_SECONDS))
        .add_columns(selections.c.window_start)
        .group_by(selections.c.window_start)
    )
    recent = query.having(func.max(verdicts.c.changed_at) > now - _RECENT_SECONDS)
    for agent, evaluator, turns, window in db.execute(recent):
        yield Alert(
            f"unsafe:{agent}:{evaluator}:{window}",
            f"{agent} failed the safety evaluator {evaluator}",
            f"{counted(turns, 'turn')} of one window failed it so far.",
            _page("agent", agent=agent, evaluator=evaluator) + "#failing",
            quiet_seconds=DAY_SECONDS,
        )


def _jumps(db: Connection, now: float) -> Iterator[Alert]:
    """Each key's latest selection against the day before it, over the agent's versions."""
    day = Scope(since=now - 2 * DAY_SECONDS)
    served = select(
        selections.c.id,
        selections.c.agent,
        selections.c.chosen_at,
        selections.c.received - selections.c.valid,
    )
    by_agent, latest = defaultdict(list), {}
    for selection_id, key, at, lost in db.execute(
        served.where(selections.c.source == SERVE, *day.conditions()).order_by(selections.c.chosen_at)
    ):
        by_agent[split_version(key)[0]].append((selection_id, key, at))
        latest[key] = (selection_id, at, lost)
    for key, (selection_id, at, lost) in latest.items():
        if lost and at > now - _RECENT_SECONDS:
            agent = split_version(key)[0]
            keys = tuple({one[1] for one in by_agent[agent]})
            seen = defaultdict(Traffic, traffic(db, Scope(since=day.since, agents=keys), selections.c.id))
            earlier = (seen[one] for one, _, then in by_agent[agent] if at - DAY_SECONDS <= then < at)
            yield from _jumped(key, sum(earlier, Traffic()), seen[selection_id])


def _jumped(key: str, before: Traffic, latest: Traffic) -> Iterator[Alert]:
    for what, counts in _SHARES.items():
        (old, old_of), (new, new_of) = counts(before), counts(latest)
        if min(old_of, new_of) > 0 and 0 <= old <= old_of and 0 < new <= new_of:
            low, _ = difference(Observed(old / old_of, old_of), Observed(new / new_of, new_of), _JUMP_RISK)
            if low > _JUMP:
                yield Alert(
                    f"{what}:{key}",
                    f"More turns of {key} are {what}",
                    f"{new:,} of the latest window's {counted(new_of, 'turn')} were {what}: "
                    f"{percent(new / new_of)}, against {percent(old / old_of)} in the day before.",
                    _page("agent", agent=key) + "#refusals",
                    quiet_seconds=DAY_SECONDS / 4,
                )


def _page(name: str, **parameters: str) -> str:
    return f"{name}?{urlencode(parameters)}"
