"""Carries one agent's findings from one assessment to the next: which are new, still fail, or have closed.

Each assessment looks for failing groups afresh. A group that is a stored finding renews its definition, and
any other becomes a new one. A stored finding needs no such group to stay open: it closes only on evidence.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from otel_eval_forwarder.ledger.findings import FindingRecord, Member
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.findings import Cause, Closing, is_answer
from otel_eval_forwarder.model.labels import OTHER_VALUES, TOOL, VERSION, Labels
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, ReferenceSample
from otel_eval_forwarder.results import grouping
from otel_eval_forwarder.results.grouping import LEAST_FAILURES, Group, Outbreak, Turns, Verdicts, share
from otel_eval_forwarder.results.titles import common_reason, title
from otel_eval_forwarder.sampling.aggregation import cause_hash, causes_of
from otel_eval_forwarder.sampling.hashes import Flags
from otel_eval_forwarder.turns.messages import Turn

NO_ERROR = "no error recorded"  # The label of unanswered turns that have none.

_CLOSES = math.log(1000)  # The evidence that closes a finding.
_HIGHEST_RATE = 0.85  # No finding is taken to fail more often, so closing takes at least four passes.
_RAREST = 0.005  # A rarer cause is taken to be this common, or no sample could show that it has gone.
_MOST_MEMBERS = 1000
_MOST_REASONS = 30


class Judged(NamedTuple):
    turn_id: str
    trace_id: str
    version: str
    at: float
    candidate: Candidate
    suspected: bool
    """Whether it was picked because it was likely to fail."""
    labels: Labels


class TrafficSample(NamedTuple):
    """A uniform draw from the `valid` turns that an agent had in a window."""

    end: float
    valid: int
    turns: Sequence[Candidate]


class Unanswered(NamedTuple):
    """Turns that ended with one type of error, or with none."""

    version: str
    error: str
    at: float
    turns: int
    example: str
    """A trace ID."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of one agent's turns, or of its conversations, over all its versions."""

    agent: str
    level: Level
    judged: Sequence[Judged]
    """The latest picks that have a verdict, oldest first."""
    failed: Mapping[str, Mapping[str, bool]]
    """By evaluator and turn ID. It also covers the stored findings' older turns."""
    overturned: set[tuple[str, str]]
    """Each evaluator and turn ID whose failure a person has overturned."""
    traffic: Sequence[TrafficSample]
    unanswered: Sequence[Unanswered]
    turns: int
    """All those of its latest 24 hours, which is also the time that `unanswered` covers."""
    read: Callable[[str], Turn | None]
    """Gives a pick's content, if that is still stored."""
    reasons: Callable[[str, Sequence[str]], dict[str, str]]
    """Gives an evaluator's reasons on some picks."""


def follow(evidence: Evidence, stored: Sequence[FindingRecord]) -> list[FindingRecord]:
    """The stored findings as they now stand, and the new ones."""
    judged = [one for one in stored if one.evaluator]
    if judged or any(any(some.values()) for some in evidence.failed.values()):
        judged = _Agent(evidence).follow(judged)
    return [*judged, *_unanswered(evidence, [one for one in stored if not one.evaluator])]


@dataclass(eq=False)
class _Tracked:
    finding: FindingRecord
    group: Group
    found_again: bool = False
    renewed: bool = False
    """Whether this assessment has given it a new definition."""


class _Episode(NamedTuple):
    """A group's turns from when it began to fail one evaluator."""

    evaluator: str
    counted: list[Member]
    """Those of the versions that fail it, up to the fix."""
    closing: Closing | None

    @property
    def failures(self) -> list[Member]:
        return [member for member in self.counted if member.failed]


class _Agent:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, judged = evidence, evidence.judged
        self._rows = {turn.turn_id: row for row, turn in enumerate(judged)}
        self._times = [turn.at for turn in judged]
        traffic = [turn for sample in evidence.traffic for turn in sample.turns]
        sizes = [len(sample.turns) for sample in evidence.traffic]
        self._weights = np.repeat([sample.valid / len(sample.turns) for sample in evidence.traffic], sizes)
        self._ends = np.repeat([float(sample.end) for sample in evidence.traffic], sizes)
        self._turns = Turns([*(t.candidate for t in judged), *traffic], _causes(judged, traffic), len(judged))
        self._verdicts = {name: self._views(failed) for name, failed in sorted(evidence.failed.items())}
        self._outbreaks = [
            (name, view, one)
            for name, views in self._verdicts.items()
            for view in views
            for one in grouping.outbreaks(self._turns, view)
        ]
        self._outbreaks.sort(key=lambda found: -(found[2].turns & found[1].failed).sum())

    def _views(self, failed: Mapping[str, bool]) -> list[Verdicts]:
        """All of an evaluator's verdicts, and the newest version's alone, which others' passes can hide."""
        judged = self._evidence.judged
        every = Verdicts(
            np.array([turn.turn_id in failed for turn in judged], bool),
            np.array([failed.get(turn.turn_id, False) for turn in judged], bool),
            np.array([turn.suspected for turn in judged], bool),
        )
        versions = list(dict.fromkeys(turn.version for turn in judged))
        if len(versions) < 2:
            return [every]
        newest = np.array([turn.version == versions[-1] for turn in judged])
        return [every, every._replace(judged=every.judged & newest, failed=every.failed & newest)]

    def follow(self, stored: Sequence[FindingRecord]) -> list[FindingRecord]:
        # Where two could claim a group, a dismissed finding comes first, and then the oldest that stands.
        ranked = sorted(stored, key=lambda one: (not one.dismissed_at, one.closing is Closing.WITHDRAWN))
        tracked = [_Tracked(one, self._group_of(one)) for one in ranked]
        unclaimed = [found for found in self._outbreaks if not self._claim(tracked, *found[1:])]
        for one in tracked:
            self._update(one)
        for evaluator, view, outbreak in unclaimed:
            failures = outbreak.turns & view.failed
            if not self._is_told(outbreak.group, failures, tracked):
                tracked.append(_Tracked(self._opened(evaluator, failures), outbreak.group, found_again=True))
                self._update(tracked[-1])
        for one in reversed(tracked):
            if self._is_superseded(one, tracked):
                one.finding = replace(one.finding, closing=Closing.WITHDRAWN)
        return [one.finding for one in tracked]

    def _group_of(self, finding: FindingRecord) -> Group:
        if finding.cause:
            return self._turns.of_cause(finding.cause)
        failures = np.flatnonzero(self._failures_of(finding))
        if not finding.record and len(failures) > 1:
            return self._turns.kind_of(failures)
        return self._turns.of_kind(ReferenceSample.FromString(finding.record).turns)

    def _failures_of(self, finding: FindingRecord) -> Flags:
        """Which of the judged turns are among the failures that it counts."""
        own = {member.turn_id for member in finding.members if member.counted and member.failed}
        return np.array([turn_id in own for turn_id in self._rows], bool)

    def _members(self, group: Group) -> Flags:
        return group.members[: len(self._rows)]

    def _claim(self, tracked: Sequence[_Tracked], view: Verdicts, outbreak: Outbreak) -> bool:
        """Let the stored finding that this group continues, if there is one, take over its definition.

        A kind that turns out to be several goes on as the largest, unless a person has dismissed it.
        """
        group, failures = outbreak.group, outbreak.turns & view.failed
        for one in tracked:
            finding, own = one.finding, self._failures_of(one.finding)
            held, inside = share(own, self._members(group)), share(failures, own | self._members(one.group))
            splits = inside >= 0.75 and not (one.found_again or finding.dismissed_at)
            alike = one.group.cause == group.cause and bool(group.cause or held > 0.5 or splits)
            if alike or (held > 0.5 and inside >= 0.75):
                fits = (alike and (held >= 0.9 or not finding.dismissed_at)) or not (
                    finding.cause or finding.record
                )
                if fits and not one.found_again:
                    one.group, one.renewed = group, True
                one.found_again = True
                return True
        return False

    def _is_told(self, group: Group, failures: Flags, tracked: Sequence[_Tracked]) -> bool:
        """Whether other findings speak for most of a new group's failures. A cause may still say more."""
        told = np.zeros_like(failures)
        for one in tracked:
            if group.cause and one.group.cause == group.cause:
                return True
            lapsed = one.group.cause and not (one.found_again or one.finding.dismissed_at)
            if not (lapsed or is_answer(one.group.cause) or one.finding.closing is Closing.WITHDRAWN):
                over = one.finding.closing and not one.finding.dismissed_at
                until = bisect_right(self._times, one.finding.last_seen if over else math.inf)
                told[:until] |= self._members(one.group)[:until]
        return grouping.restates(group, failures, told)

    def _is_superseded(self, one: _Tracked, tracked: Sequence[_Tracked]) -> bool:
        """Whether a finding was not found again, and other open ones have most of its failures."""
        if one.found_again or one.finding.closing or one.finding.dismissed_at:
            return False
        others = np.zeros(len(self._rows), bool)
        for other in tracked:
            if other is not one and not other.finding.closing and not is_answer(other.group.cause):
                others |= self._members(other.group)
        return grouping.restates(one.group, self._failures_of(one.finding), others)

    def _opened(self, evaluator: str, failures: Flags) -> FindingRecord:
        evidence, first = self._evidence, self._evidence.judged[int(failures.argmax())]
        own = [turn_id for turn_id, failed in zip(self._rows, failures, strict=True) if failed]
        return FindingRecord(
            id=_new_id(evidence.agent, evaluator, *own),
            agent=evidence.agent,
            level=evidence.level,
            evaluator=evaluator,
            first_seen=first.at,
            last_seen=first.at,
        )

    def _update(self, one: _Tracked) -> None:
        finding, group = one.finding, one.group
        history = self._history(one)
        own = self._episode(history, finding.evaluator or "", finding.first_seen)
        if finding.closing in (Closing.FIXED, Closing.GONE):
            counted = [member for member in own.counted if member.at <= finding.last_seen]
            own, start = own._replace(counted=counted), bisect_right(self._times, finding.last_seen)
        else:
            start = bisect_left(self._times, finding.first_seen)
        own = own._replace(closing=finding.closing or own.closing)
        others = (
            self._episode(history, evaluator, since)
            for evaluator in self._verdicts
            if (finding.closing or evaluator != finding.evaluator)
            and (since := self._began(group, evaluator, start)) is not None
        )
        main, *also = [episode for episode in (own, *others) if not episode.closing] or [own]
        if main.failures:
            finding = self._described(finding, group, history, main)
        gone = Closing.GONE if group.cause and self._has_gone(group, finding) else None
        one.finding = replace(
            finding, closing=main.closing or gone, also_fails=[episode.evaluator for episode in also]
        )

    def _history(self, tracked: _Tracked) -> list[Member]:
        """The group's judged turns, oldest first. One that can no longer be compared stays a member."""
        finding, group = tracked.finding, tracked.group
        current = (self._evidence.judged[row] for row in np.flatnonzero(self._members(group)).tolist())
        members = {member.turn_id: member for member in finding.members if member.turn_id not in self._rows}
        members |= {
            turn.turn_id: Member(turn.turn_id, turn.trace_id, turn.version, turn.at) for turn in current
        }
        if not tracked.renewed:
            members |= {one.turn_id: one for one in finding.members if one.counted and one.failed}
        return sorted(members.values(), key=lambda one: (one.at, one.turn_id))[-_MOST_MEMBERS:]

    def _began(self, group: Group, evaluator: str, start: int) -> float | None:
        """When the group began to fail an evaluator, if it clearly did from the judged turn at `start` on."""
        for view in self._verdicts[evaluator]:
            beside = [
                other
                for _, others_view, other in self._outbreaks
                if others_view is view
                and not is_answer(other.group.cause)
                and share(other.turns, self._members(group)) <= 0.5
            ]
            if (found := grouping.outbreak(group, view, start)) and grouping.is_clear(found, beside, view):
                return self._times[int((found.turns & view.failed).argmax())]
        return None

    def _episode(self, history: Sequence[Member], evaluator: str, since: float) -> _Episode:
        failed, overturned = self._evidence.failed.get(evaluator, {}), self._evidence.overturned
        judged = [one._replace(failed=failed[one.turn_id]) for one in history if one.turn_id in failed]
        turns = [one for one in judged if one.at >= since]
        failures = sum(one.failed for one in turns)
        doubted = sum((evaluator, one.turn_id) in overturned for one in turns)
        if failures < LEAST_FAILURES and failures <= doubted:
            return _Episode(evaluator, turns, Closing.WITHDRAWN if doubted else Closing.NEW_CRITERIA)

        # Another version's passes show a fix only once the versions that fail have stopped running.
        failing = _failing_versions(turns)
        ran_until = max((turn.at for turn in self._evidence.judged if turn.version in failing), default=0)
        tested = [one for one in turns if one.version in failing or one.at > ran_until]
        tested = [one for one in tested if (evaluator, one.turn_id) not in overturned]
        members = {one.turn_id for one in history}
        others = [t for t in self._evidence.judged if t.turn_id not in members and not t.suspected]
        verdicts = [failed[turn.turn_id] for turn in others if turn.turn_id in failed]
        fix = _fix([one.failed for one in tested], (sum(verdicts) + 1) / (len(verdicts) + 2))

        until = math.inf if fix is None else tested[fix - 1].at
        # A few passes just before the first failure are no sign that its version was sound until then.
        before = [one for one in judged if one.at < since and one.version in failing]
        turns = [*(before if len(before) < LEAST_FAILURES else ()), *turns]
        counted = [one for one in turns if one.version in failing and one.at <= until]
        return _Episode(evaluator, counted, None if fix is None else Closing.FIXED)

    def _described(
        self, finding: FindingRecord, group: Group, history: Sequence[Member], episode: _Episode
    ) -> FindingRecord:
        evidence, failures = self._evidence, episode.failures
        failed, counted = evidence.failed[episode.evaluator], {one.turn_id for one in episode.counted}
        rows = np.array([self._rows[one.turn_id] for one in failures if one.turn_id in self._rows], np.intp)
        typicality = self._turns.typicality(rows)
        typical = {
            evidence.judged[row].turn_id: float(one) for row, one in zip(rows, typicality, strict=True)
        }
        members = [
            one._replace(
                failed=failed[one.turn_id],
                counted=one.turn_id in counted,
                typicality=round(typical.get(one.turn_id, one.typicality), 3),
            )
            for one in history
            if one.turn_id in failed
        ]
        members = _still_quoting(members, finding.members)
        view = self._verdicts[episode.evaluator][0]
        others = view.judged & ~self._members(group)
        of_traffic = self._traffic_share(group, failures[0].at) or finding.traffic_share
        finding = replace(
            finding,
            evaluator=episode.evaluator,
            cause=group.cause,
            record=ReferenceSample(turns=group.exemplars).SerializeToString(),
            version=failures[0].version,
            first_seen=failures[0].at,
            last_seen=failures[-1].at,
            failed=len(failures),
            judged=len(counted),
            others_failure_rate=float(view.failed[others].sum() / max(1, others.sum())),
            traffic_share=of_traffic,
            hurt_per_day=evidence.turns * of_traffic * len(failures) / len(counted),
            members=members,
        )
        quoted = {one.turn_id for one in members if one.quoted is not None}
        misleads = bool(quoted) and quoted <= self._rows.keys() - {one.turn_id for one in history}
        return self._worded(self._explained(finding, view), misleads=misleads)

    def _explained(self, finding: FindingRecord, view: Verdicts) -> FindingRecord:
        failures, passes = self._failures_of(finding), view.judged & ~view.failed
        if failures.sum() < LEAST_FAILURES:
            return finding
        tools = []
        for group in self._turns.causes_in(failures):
            if group.cause and group.cause[0] == TOOL:
                here, elsewhere = (share(some, self._members(group)) for some in (failures, passes))
                tools += [group.cause[1]] * (here >= 0.75 or here >= max(0.2, 3 * elsewhere))
        # A kind's own tools are part of what it asks for, and no cause.
        causes = [one for one in grouping.explaining(self._turns, failures, passes) if one[0] != TOOL]
        causes.sort(key=lambda cause: (cause != finding.cause, is_answer(cause), not cause[1]))
        named = {name for name, value in causes if value}
        causes = [(name, value) for name, value in causes if value or name not in named]
        return replace(finding, tools=tools, causes=[*dict.fromkeys(filter(None, [finding.cause, *causes]))])

    def _worded(self, finding: FindingRecord, *, misleads: bool) -> FindingRecord:
        """A title is kept for as long as the turn that it quotes is stored, and is of the group."""
        evidence, own = self._evidence, {one.turn_id for one in finding.members}
        failures = [one for one in finding.members if one.counted and one.failed]
        typical = [one.turn_id for one in sorted(failures, key=lambda one: -one.typicality)]
        others = [turn_id for turn_id in self._rows if turn_id not in own][-2 * _MOST_REASONS :]
        reasons, usual = (
            evidence.reasons(finding.evaluator or "", some) for some in (typical[:_MOST_REASONS], others)
        )
        common = common_reason(reasons, list(usual.values()))
        finding = replace(
            finding, reason=common.sentence, reason_turn_id=common.turn_id, reason_share=common.share
        )
        if finding.label and not misleads:
            return finding
        for turn_id in typical:
            if turn := evidence.read(turn_id):
                telling = self._turns.telling_words(np.flatnonzero(self._failures_of(finding)))
                label = title(turn, telling, finding.causes, of_kind=not finding.cause)
                members = [
                    one._replace(quoted=0 if one.turn_id == turn_id else None) for one in finding.members
                ]
                return replace(finding, label=label, members=members)
        return finding

    def _traffic_share(self, group: Group, since: float) -> float:
        """The group's share of the traffic since it began to fail. For a cause that stopped, up to then."""
        recent = self._ends >= min(since, self._ends.max(initial=0))
        if group.cause:
            recent &= self._ends <= self._last_sighting(group)
        if not recent.any():
            return 0
        # Its failures show that it is there, even if the sample has none.
        weights = self._weights[recent]
        return float(
            max(weights @ group.members[len(self._rows) :][recent], weights.min() / 2) / weights.sum()
        )

    def _last_sighting(self, group: Group) -> float:
        """The end of the last window that had one of the group's turns."""
        last = np.r_[self._times, self._ends][group.members].max(initial=0)
        return float(self._ends[self._ends >= last].min(initial=math.inf)) if last else 0

    def _has_gone(self, group: Group, finding: FindingRecord) -> bool:
        without = (self._ends > max(self._last_sighting(group), finding.last_seen)).sum()
        return bool(without * max(finding.traffic_share, _RAREST) >= _CLOSES)


def _causes(judged: Sequence[Judged], traffic: Sequence[Candidate]) -> list[list[Cause]]:
    """Each turn's possible causes. Whether a version is worse as a whole is for `compare` to say."""
    tried = {
        label for turn in judged for label in turn.labels if label[0] != VERSION and label[1] != OTHER_VALUES
    }
    by_hash = {cause_hash(label): label for label in tried}
    return [
        *(causes_of(turn.candidate, tuple(one for one in turn.labels if one in tried)) for turn in judged),
        *(causes_of(turn, tuple(by_hash[one] for one in turn.causes if one in by_hash)) for turn in traffic),
    ]


def _still_quoting(members: Sequence[Member], before: Sequence[Member]) -> list[Member]:
    """A turn that the title quotes always stays a member, so that erasing it erases the title."""
    quoted = {one.turn_id: one._replace(counted=False) for one in before if one.quoted is not None}
    kept = [
        one._replace(quoted=quoted.pop(one.turn_id).quoted) if one.turn_id in quoted else one
        for one in members
    ]
    return sorted([*kept, *quoted.values()], key=lambda one: (one.at, one.turn_id))


def _failing_versions(turns: Sequence[Member]) -> set[str]:
    """Those that fail at least half as often as all of them together."""
    judged, failed = (
        Counter(one.version for one in some) for some in (turns, [t for t in turns if t.failed])
    )
    return {
        version for version in failed if 2 * failed[version] * len(turns) >= judged[version] * failed.total()
    }


def _fix(failed: Sequence[bool], usual: float) -> int | None:
    """The place from which these verdicts clearly fail as seldom as other turns' do, if there is one."""
    best, place, total, before = _CLOSES, None, sum(failed), 0
    for count, fails in enumerate(failed, 1):
        before += fails
        if fails and 2 * before >= total:
            rate = min((before + 0.5) / (count + 1), _HIGHEST_RATE)
            mended = min(usual, rate / 2)
            later = total - before
            passes = len(failed) - count - later
            evidence = later * math.log(mended / rate) + passes * math.log((1 - mended) / (1 - rate))
            if evidence >= best:
                best, place = evidence, count
    return place


def _unanswered(evidence: Evidence, stored: Sequence[FindingRecord]) -> Iterator[FindingRecord]:
    """Unanswered turns are counted, not sampled, so a second one with the same error makes a finding."""
    known, by_error = {one.id: one for one in stored}, defaultdict(list)
    for some in sorted(evidence.unanswered, key=lambda some: some.at):
        by_error[some.error].append(some)
    for error, all_of in by_error.items():
        if (turns := sum(some.turns for some in all_of)) > 1:
            before = known.pop(finding_id := _new_id(evidence.agent, "", error), None)
            goes_on = before if before and not before.closing else None
            yield FindingRecord(
                id=finding_id,
                agent=evidence.agent,
                level=evidence.level,
                evaluator=None,
                label=error or NO_ERROR,
                version=goes_on.version if goes_on else all_of[0].version,
                first_seen=goes_on.first_seen if goes_on else all_of[0].at,
                last_seen=all_of[-1].at,
                failed=turns,
                traffic_share=turns / max(turns, evidence.turns),
                hurt_per_day=turns,
                members=[Member(some.example, some.example, some.version, some.at) for some in all_of],
            )
    yield from (replace(one, closing=Closing.GONE) for one in known.values())


def _new_id(*parts: str) -> str:
    return xxh3_64_hexdigest("\n".join(parts).encode())[:10]
