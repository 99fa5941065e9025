"""Brings each agent's findings and its comparison of versions up to date with the ledger.

An agent's `basis` sums up what they were made from. Whoever sees that it has changed assesses the agent
again, and stores the result only if nobody else has done so meanwhile.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from sqlalchemy import Connection, func, select
from xxhash import xxh3_64_hexdigest

from otel_eval_forwarder.ledger.counts import pick_label
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.findings import FindingRecord, erase_labels, save_assessment, save_findings
from otel_eval_forwarder.ledger.learning import reference_samples_of
from otel_eval_forwarder.ledger.states import JobState, Verdict
from otel_eval_forwarder.ledger.tables import (
    assessments,
    contents,
    examples,
    finding_turns,
    findings,
    jobs,
    label_counts,
    picks,
    refusals,
    reviews,
    selections,
)
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.results.comparison import standing
from otel_eval_forwarder.results.grouping import Evidence, Judged, Known, TrafficSample, Unanswered, find
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.results.traffic import CRASH_ERROR, REFUSED, Traffic, traffic
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.stored import stored_turn

_SUSPECTED = (Reason.SUSPECT, Reason.REQUESTED)


def assess(
    ledger: Ledger,
    now: float,
    keys: Sequence[str] | None = None,
    stopping: Callable[[], bool] = lambda: False,
) -> None:
    """Every agent whose basis has changed, or only those that have one of these keys."""
    wanted = None if keys is None else {split_version(key)[0] for key in keys}
    with ledger.read() as db:
        current = _bases(db)
        stored = dict(db.execute(select(assessments.c.agent, assessments.c.basis)).all())
    for agent, (own, basis) in current.items():
        if basis != stored.get(agent) and (wanted is None or agent in wanted) and not stopping():
            _assess(ledger, agent, own, basis, stored.get(agent), now)


def change_mark(db: Connection) -> tuple[object, ...]:
    """Cheap to read, and different whenever some agent's basis may be."""
    marks = (
        select(func.max(selections.c.chosen_at)),
        select(func.count()).select_from(selections),
        select(func.count()).where(jobs.c.state == JobState.SCORED),
        select(func.max(reviews.c.reviewed_at)),
        select(func.count()).where(assessments.c.basis == ""),
    )
    return tuple(db.scalar(mark) for mark in marks)


def _bases(db: Connection) -> dict[str, tuple[list[str], str]]:
    """Each agent's keys and its basis."""
    judged = select(picks.c.agent, func.count(), func.max(verdicts.c.changed_at))
    judged = judged.join_from(picks, verdicts, verdicts.c.turn_id == picks.c.turn_id).group_by(picks.c.agent)
    by_key = {key: rest for key, *rest in db.execute(judged)}
    keys, sums = defaultdict(list), defaultdict[str, list[object]](list)
    chosen = select(selections.c.agent, func.count(), func.max(selections.c.chosen_at))
    for key, *rest in db.execute(chosen.group_by(selections.c.agent).order_by(selections.c.agent)):
        keys[split_version(key)[0]].append(key)
        sums[split_version(key)[0]] += [*rest, *by_key.get(key, ())]
    return {agent: (keys[agent], xxh3_64_hexdigest(repr(sums[agent]).encode())) for agent in keys}


def _assess(ledger: Ledger, agent: str, keys: list[str], basis: str, stored: str | None, now: float) -> None:
    with ledger.read() as db:
        evidence, known = _evidence(db, agent, keys), _known(db, agent)
    horizon = min((turn.at for turn in evidence.judged), default=math.inf)
    found: list[FindingRecord] = []
    if evidence.unanswered or any(any(turn.failed.values()) for turn in evidence.judged):
        found = find(evidence, partial(_conversation, ledger), known)
    with ledger.write() as db:
        if db.scalar(select(assessments.c.basis).where(assessments.c.agent == agent)) != stored:
            return
        save_findings(db, agent, found, horizon, now)
        save_assessment(db, agent, basis, now, *standing(db, agent, keys))
        if found:
            erase_labels(db)  # A purge may have come since they were made.


def _evidence(db: Connection, agent: str, keys: list[str]) -> Evidence:
    samples = reference_samples_of(db, keys)
    windows = select(selections.c.id, selections.c.window_end)
    ends = dict(db.execute(windows.where(selections.c.id.in_([s[0] for s in samples]))).all())
    latest = db.scalar(select(func.max(selections.c.window_end)).where(selections.c.agent.in_(keys)))
    day = Scope(since=(latest or 0) - DAY_SECONDS, agents=tuple(keys))
    return Evidence(
        agent=agent,
        judged=_judged(db, keys),
        traffic=[
            TrafficSample(agent=key, end=ends[id_], valid=sample.valid, turns=sample.turns)
            for id_, key, _, sample in samples
            if id_ in ends
        ],
        unanswered=_unanswered(db, day),
        turns=sum(traffic(db, day).values(), Traffic()).turns,
    )


def _unanswered(db: Connection, scope: Scope) -> list[Unanswered]:
    """An error is not counted by `service.version`, so it goes to the one that left the most unanswered."""
    service_version = (
        select(label_counts.c.value)
        .where(label_counts.c.name == VERSION)
        .where(label_counts.c.selection_id == selections.c.id, label_counts.c.unanswered > 0)
        .order_by(label_counts.c.unanswered.desc())
        .limit(1)
        .scalar_subquery()
    )
    crashes = select(
        selections.c.agent, selections.c.window_start, service_version.label("version"), refusals, CRASH_ERROR
    )
    crashed = (
        refusals.c.outcome == Outcome.NO_RESPONSE,
        refusals.c.hint_code != Hint.PAUSED,
        refusals.c.traces > 0,
    )
    return [
        Unanswered(
            version=split_version(row.agent)[1] or row.version or "",
            error=row.error,
            at=row.window_start,
            turns=row.traces,
            example=row.example,
        )
        for row in db.execute(crashes.select_from(REFUSED).where(*crashed, *scope.conditions()))
    ]


def _judged(db: Connection, keys: list[str]) -> list[Judged]:
    own = (examples.c.turn_id == picks.c.turn_id) & picks.c.agent.in_(keys)
    failed: defaultdict[str, dict[str, bool]] = defaultdict(dict)
    for turn_id, evaluator, verdict in db.execute(
        select(verdicts.c.turn_id, verdicts.c.evaluator, verdicts.c.verdict)
        .select_from(picks.join(examples, own).join(verdicts, verdicts.c.turn_id == picks.c.turn_id))
        .where(verdicts.c.verdict.in_((Verdict.PASS, Verdict.FAIL)))
    ):
        failed[turn_id][evaluator] = verdict == Verdict.FAIL
    about = (picks.c[name] for name in ("turn_id", "trace_id", "agent", "ended_at", "reason"))
    return [
        Judged(
            turn_id=row.turn_id,
            trace_id=row.trace_id,
            agent=row.agent,
            service_version=row.version,
            at=row.ended_at,
            candidate=Candidate.FromString(row.record),
            suspected=row.reason in _SUSPECTED,
            failed=failed[row.turn_id],
        )
        for row in db.execute(
            select(*about, pick_label(VERSION).label("version"), examples.c.record).join_from(
                picks, examples, own
            )
        )
        if row.turn_id in failed
    ]


def _known(db: Connection, agent: str) -> list[Known]:
    """The oldest first, so that it keeps its identity if two grow together."""
    failing = defaultdict(set)
    for finding_id, evaluator, turn_id in db.execute(
        select(findings.c.id, findings.c.evaluator, finding_turns.c.turn_id)
        .join_from(findings, finding_turns, finding_turns.c.finding_id == findings.c.id)
        .where(findings.c.agent == agent, findings.c.evaluator.is_not(None))
        .where(finding_turns.c.counted, finding_turns.c.failed)
        .order_by(findings.c.opened_at, findings.c.id)
    ):
        failing[finding_id, evaluator].add(turn_id)
    return [Known(*key, frozenset(turn_ids)) for key, turn_ids in failing.items()]


def _conversation(ledger: Ledger, turn_id: str) -> Turn | None:
    with ledger.read() as db:
        content = db.scalar(select(contents.c.content).where(contents.c.turn_id == turn_id))
    return stored_turn(bytes.fromhex(turn_id), content) if content else None
