"""A trace's way through the intake. `Intake` calls all this under its lock, inside a transaction."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec

from otel_eval_forwarder.intake.decisions import Decisions, History, SettledTurn
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.held import HeldTurns, PendingRequests, RequestedTurn, TurnRequest
from otel_eval_forwarder.intake.open_traces import OpenTrace, OpenTraces
from otel_eval_forwarder.intake.plain import PlainTraces
from otel_eval_forwarder.intake.pools import Candidates, Disposition, ErasureFilter, Owner
from otel_eval_forwarder.intake.settling import (
    ReadTurn,
    TraceReading,
    Urgency,
    as_one_of_many,
    read_open_trace,
)
from otel_eval_forwarder.intake.tallies import OpenTallies
from otel_eval_forwarder.intake.view import PUBLISHED
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.outcomes import PAUSED, VALID, Outcome
from otel_eval_forwarder.model.windows import Clock
from otel_eval_forwarder.otlp.bundles import (
    Rejections,
    SpanBatch,
    fragments,
    pack,
    partition,
    unpack,
    without,
)
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import UNKNOWN
from otel_eval_forwarder.turns.dialects import may_matter
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.summary import Summary, rules_from

# Gives settled turns their fate, and keeps the pools, the counts and the decisions in step.


class Decider:
    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._rules = rules_from(settings)
        self.decisions = Decisions(file)
        self.counts = OpenTallies(file, settings.window_seconds)
        self.candidates = Candidates(file, settings, self.counts.pooled_agents())

    def decide(
        self, looks: Mapping[bytes, TraceReading], histories: Mapping[bytes, History], now: float
    ) -> None:
        """Takes both by trace ID."""
        reads = [read for look in looks.values() for read in look.new]
        for trace_id, history in histories.items():
            self._confirm(looks[trace_id].confirmed)
            reads += self._first_of_many(history, looks[trace_id])
        for old in (old for read in reads for old in read.replaces):
            self._take_back(old)
        if not reads:
            return
        lines = {read.line.turn_id: read.line for read in reads}
        pooled = self.candidates.offer({read.line.turn_id: (read.summary, read.bundle) for read in reads})
        versions = {read.line.turn_id: read.summary.version for read in reads}
        for disposition, turn_ids in pooled.dispositions.items():
            counted = Counter(map(versions.__getitem__, turn_ids))
            under = {version: self.counts.version(disposition.agent, version) for version in counted}
            for version, turns in counted.items():
                self.counts.add(disposition, under[version], turns, lines[turn_ids[-1]].trace_id)
            for turn_id in turn_ids:
                line = lines[turn_id]
                line.disposition, line.version, line.at = disposition, under[versions[turn_id]], int(now)
        self.decisions.add(lines.values(), pooled.originals)
        kill_point("settling")

    def count_alike(self, example: Summary, traces: int) -> Disposition:
        """Count refused traces that get no decision of their own."""
        (disposition,) = self.candidates.offer({example.turn_id: (example, b"")}).dispositions
        self.counts.add(disposition, "", traces, example.trace_id)
        return disposition

    def close(self, now: float, *, flushed: bool) -> int:
        """Each agent's pool and counts become a shortlist. Returns how many valid turns they had."""
        valid, pools = 0, self.candidates.pools
        for shortlist in self.counts.take():
            shortlist.flushed = flushed
            listed, left = self.candidates.shortlist(shortlist)
            self.decisions.set_reason(listed, PUBLISHED)
            self.decisions.set_reason(left, Reason.NOT_SHORTLISTED)
            valid += sum(tally.traces for tally in shortlist.tallies if tally.outcome in VALID)
            kill_point("closing a window")
        self.candidates.save_learned(now, pools.agents)
        pools.end_selection()
        return valid

    def _take_back(self, old: SettledTurn) -> None:
        self.counts.take_back(old.disposition, old.version, old.at)
        self.decisions.delete([old.turn_id])
        if old.disposition.outcome in VALID:
            self.candidates.withdraw(old.disposition.agent, old.turn_id)

    def _confirm(self, reads: Iterable[ReadTurn]) -> None:
        """Their fate stands, and only their spans are new."""
        for read in reads:
            self.decisions.renew(read.line)
            self.candidates.renew(read.line.turn_id, read.bundle)

    def _first_of_many(self, history: History, look: TraceReading) -> Sequence[ReadTurn]:
        """When a second turn shows up, a first that is still a candidate is marked, or refused after all."""
        first = history.turns[0]
        turn_ids = {read.line.turn_id for read in look.new}
        if len(history.turns) > 1 or not turn_ids or first.turn_id in turn_ids:
            return ()
        if not (stored := self.candidates.among([first.turn_id])):
            return ()
        ((_, bundle),) = stored
        turn = as_one_of_many(first.trace_id, bundle, self._rules)
        if turn.summary.outcome in VALID:
            self.candidates.renew(first.turn_id, turn.bundle())
            return ()
        summary = msgspec.structs.replace(turn.summary, turn_id=first.turn_id)
        return [ReadTurn(summary, bundle, msgspec.structs.replace(first), [first])]


# One transaction's worth. Exports wait meanwhile, for about a fifth of a second.
_BATCH_TRACES, _BATCH_BYTES = 2048, 8 * 2**20
_PLAIN_ROWS, _REQUESTED_TRACES = 64, 64


class Arrival(NamedTuple):
    """An export, sorted."""

    trace_ids: set[bytes]
    """The traces that may be an agent's."""
    has_new_traces: bool
    theirs: list[SpanBatch]
    plain: list[SpanBatch]
    histories: dict[bytes, History]


def marked_traces(batches: Iterable[SpanBatch], known: Container[bytes]) -> set[bytes]:
    """The traces that are known, or have an item that may be an agent's, a model's or a tool's."""
    marked: set[bytes] = set()
    for batch in batches:
        for trace_id, item in zip(batch.trace_ids, batch.items, strict=True):
            if trace_id not in marked and (trace_id in known or may_matter(item)):
                marked.add(trace_id)
    return marked


class Pipeline:
    def __init__(
        self, file: IntakeFile, settings: Settings, metrics: Metrics, clock: Clock, queue: Queue
    ) -> None:
        self._file, self._settings, self._metrics, self._clock, self._queue = (
            file,
            settings,
            metrics,
            clock,
            queue,
        )
        self._rules = rules_from(settings)
        self.open = OpenTraces(file, settings, clock.elapsed())
        self.plain = PlainTraces(file, settings)
        self.decider = Decider(file, settings)
        self.requests, self.held = PendingRequests(file, settings), HeldTurns(file, settings)
        self._purged = self.decider.decisions.traces_with(Reason.PURGED)
        """No more of these traces is stored or delivered."""

    def sort(self, batches: Sequence[SpanBatch], marked: set[bytes]) -> Arrival:
        """Changes nothing."""
        if self._purged:
            batches, marked = partition(batches, self._purged)[1], marked - self._purged
        is_open = self.open.among(set[bytes]().union(*(batch.trace_ids for batch in batches)))
        trace_ids, new = marked | is_open, marked - is_open
        theirs, others = partition(batches, trace_ids)
        waiting = self.open.waiting
        with self._file.transaction():
            histories = self.decider.decisions.histories(
                t for t in trace_ids if t not in waiting or waiting[t].has_history
            )
            theirs = self.plain.spans_of(new) + theirs
        plain = [batch for batch in others if not batch.origin.is_log]
        return Arrival(trace_ids, bool(new - histories.keys()), theirs, plain, histories)

    def add(self, arrival: Arrival, rejections: Rejections) -> None:
        theirs, histories = arrival.theirs, arrival.histories
        if histories:
            theirs = without(theirs, {trace_id: history.gone for trace_id, history in histories.items()})
        self.open.add(fragments(theirs), rejections, self._clock.elapsed())
        for trace_id in histories:
            if trace := self.open.waiting.get(trace_id):
                trace.has_history = True
            else:
                self._metrics.late_traces.inc()
        if arrival.plain:
            self.plain.add(arrival.plain, self._clock.now())
            if self._settings.deliver == "all":
                self.deliver(((part.trace_id, part.bundle) for part in fragments(arrival.plain)), spare=True)
            self.count_plain()

    def follow_clock(self) -> None:
        if window := self.decider.counts.next_window(self._clock.now()):
            self.close_window(flushed=False)
            self.decider.counts.open(window)

    def close_window(self, *, flushed: bool) -> int:
        self.decider.counts.report(self._metrics)
        self._metrics.trim_agents(self._settings.max_agents + 1)
        return self.decider.close(self._clock.now(), flushed=flushed)

    def settle_due(self) -> bool:
        """Returns whether more is due."""
        self.follow_clock()
        elapsed, schedule = self._clock.elapsed(), self.open.schedule
        self._settle(schedule.take_due(elapsed, _BATCH_TRACES, _BATCH_BYTES), Urgency.FINISHED_TURNS)
        now, room = self._clock.now(), self._file.room()
        self.decider.decisions.make_final(self.open.expire(now, room))
        self.held.expire(now, room)
        return self.count_plain() or schedule.lag(elapsed) >= 0

    def settle_some(self, trace_ids: list[bytes], urgency: Urgency) -> None:
        """One batch, from the end of the list, which it is taken off."""
        self.follow_clock()
        batch, size = list[OpenTrace](), 0
        while trace_ids and len(batch) < _BATCH_TRACES and size < _BATCH_BYTES:
            if trace := self.open.waiting.get(trace_ids.pop()):
                batch.append(trace)
                size += trace.size
        self._settle(batch, urgency)

    def count_plain(self, *, everything: bool = False) -> bool:
        """Count the plain traces whose time has come. Returns whether more are due."""
        now, room, plain, rows = self._clock.now(), self._file.room(), self.plain, 0
        while plain and (everything or plain.is_due(now, room)):
            if (rows := rows + 1) > _PLAIN_ROWS and not everything:
                return True
            self.follow_clock()
            batches, trace_ids = plain.take_oldest()
            trace_ids -= self.open.among(trace_ids) | self.decider.decisions.among(trace_ids)
            for group in plain.group(batches, trace_ids):
                example = read_turns(group.trace_ids[0], group.example, self._rules)[0].summary
                disposition = self.decider.count_alike(example, len(group.trace_ids))
                plain.record(self.decider.decisions.number(disposition, ""), group.trace_ids, now)
        return False

    def deliver(self, parts: Iterable[tuple[bytes, bytes]], *, spare: bool = False) -> None:
        """Takes trace IDs with bundles. Repeating it is harmless: the queue sends each span once."""
        self._queue.deliver([(t, pack(bundle)) for t, bundle in parts if t not in self._purged], spare=spare)

    def request(self, requests: Sequence[TurnRequest]) -> None:
        """A candidate is held from now on, since its pool may drop it before the ledger has the request."""
        if not requests:
            return
        now = self._clock.now()
        self._count_unmet("dropped", self.requests.add(requests, now))
        for history in self.decider.decisions.histories({one.trace_id for one in requests}).values():
            self.held.add(self.decider.candidates.among([turn.turn_id for turn in history.turns]), now)

    def requested(self) -> dict[TurnRequest, list[RequestedTurn]]:
        found: dict[TurnRequest, list[RequestedTurn]] = {}
        for trace_id in list(self.requests.changed):
            history = self.decider.decisions.histories([trace_id]).get(trace_id)
            meant = dict(self.requests.meant(history, self.open)) if history else {}
            if not history or not meant:
                self.requests.changed.remove(trace_id)
                continue
            contents = {turn.turn_id: self._held(turn, history) for turns in meant.values() for turn in turns}
            found |= {
                one: [RequestedTurn(t, contents[t.turn_id]) for t in turns] for one, turns in meant.items()
            }
            if len(found) >= _REQUESTED_TRACES:
                break
        return found

    def forget(self, before: float) -> None:
        self.plain.forget(before)
        self.decider.candidates.forget_learned(before)
        self._count_unmet("not_seen", self.requests.expire(self._clock.now(), self.open))

    def erase(self, covering: ErasureFilter, known: set[bytes]) -> set[bytes]:
        """The covered turns, and what is open of their traces or of the `known` ones. Returns trace IDs."""
        open_parts = (part for row in self.open.rows() for part in self.open.fragments_in(row))
        parts = chain(open_parts, self.plain.fragments())
        named = {one.trace_id for one in parts if covering.turn(Owner.unread(one.trace_id), one.bundle)}
        erased = self._erase(covering, named | self.open.among(known))
        if late := self.open.among(erased):
            erased |= self._erase(covering, late)
        self._purged |= erased | known
        self.decider.decisions.set_reason(known, Reason.PURGED)
        return erased

    def _erase(self, covering: ErasureFilter, named: set[bytes]) -> set[bytes]:
        """An open trace is decided first, so that it is counted."""
        self._purged |= named
        were_open = self.open.among(named)
        for trace_id in were_open & self.open.dormant.keys():
            self.open.wake(trace_id, self._clock.elapsed())
        left = list(were_open)
        while left:
            self.settle_some(left, Urgency.FOR_GOOD)
        self.count_plain(everything=True)
        held = [
            one for one, bundle in self.held.turns() if one.trace_id in named or covering.turn(one, bundle)
        ]
        self.held.delete([owner.turn_id for owner in held])
        found = held + self.decider.candidates.erase(covering, named, self._clock.now())
        self.decider.decisions.set_reason(were_open.union(owner.turn_id for owner in found), Reason.PURGED)
        return named.union(owner.trace_id for owner in found)

    def _settle(self, traces: Sequence[OpenTrace], urgency: Urgency) -> None:
        if not traces:
            return
        elapsed, now, rules = self._clock.elapsed(), self._clock.now(), self._rules
        bundles = self.open.take_out(traces)
        histories = self.decider.decisions.histories(trace.trace_id for trace in traces if trace.has_history)
        looks: dict[bytes, TraceReading] = {}
        done = []
        for trace in traces:
            trace_id, timed_out = trace.trace_id, elapsed >= self.open.schedule.deadline(trace)
            now_due = max(urgency, Urgency.TIMED_OUT) if timed_out else urgency
            crowded = self.open.is_crowded(trace)
            found = looks[trace_id] = read_open_trace(
                trace, bundles[trace_id], histories.get(trace_id), rules, now_due, crowded=crowded
            )
            if found.rest and not timed_out:
                trace.has_history |= bool(found.new)
                self.open.put_back(trace, found.rest, elapsed)
                done += [(trace_id, bundle) for bundle in found.settled]
                continue
            self.open.close(trace, found.rest, now)
            done.append((trace_id, bundles[trace_id]))
        if self._settings.deliver == "all":
            self.deliver(done)
        first_seen = {
            trace_id for trace_id, found in looks.items() if found.new and trace_id not in histories
        }
        for disposition, at in self.plain.counted_as(first_seen):
            self.decider.counts.take_back(disposition, "", at)
        self.decider.decide(looks, histories, now)
        self._metrics.late_traces.inc(sum(bool(looks[trace_id].late) for trace_id in histories))
        self._hold(looks, now)

    def _hold(self, looks: dict[bytes, TraceReading], now: float) -> None:
        requested = self.requests.traces & looks.keys()
        self.requests.changed |= requested
        new = [read for found in looks.values() for read in found.new]
        self.held.delete([old.turn_id for read in new for old in read.replaces])
        unanswered = (read for read in new if read.summary.outcome is Outcome.NO_RESPONSE)
        crashed = [
            (Owner.of(read.summary), read.bundle) for read in unanswered if read.summary.hint != PAUSED
        ]
        self.held.add(crashed, now, crashed=True)
        wanted = looks.keys() if self._settings.hold_seconds else requested
        reads = (read for trace_id in wanted for read in (*looks[trace_id].new, *looks[trace_id].confirmed))
        self.held.add(((Owner.of(r.summary), r.bundle) for r in reads if r.summary.outcome in VALID), now)

    def _held(self, turn: SettledTurn, history: History) -> bytes | None:
        content = self.held.content(turn.turn_id)
        if content and turn.turn_id == turn.trace_id and len(history.turns) > 1:
            return pack(as_one_of_many(turn.trace_id, unpack(content), self._rules).bundle())
        return content

    def _count_unmet(self, result: str, requests: int) -> None:
        if requests:
            self._metrics.requests.labels(UNKNOWN, result).inc(requests)
