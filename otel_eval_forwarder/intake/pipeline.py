"""A trace's way through the intake. `Intake` calls all this under its lock, inside a transaction."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import msgspec

from otel_eval_forwarder.intake.conversations import DrawnTurns
from otel_eval_forwarder.intake.decisions import Decisions, History, SettledTurn
from otel_eval_forwarder.intake.feedback import FeedbackReader, TurnRequest
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.held import HeldTurns, PendingRequests, RequestedTurn
from otel_eval_forwarder.intake.open_traces import OpenTrace, OpenTraces
from otel_eval_forwarder.intake.plain import PlainTraces
from otel_eval_forwarder.intake.pools import Candidates, ErasureFilter, Owner
from otel_eval_forwarder.intake.settling import (
    ReadTurn,
    TraceReading,
    Urgency,
    as_one_of_many,
    read_open_trace,
    set_aside,
)
from otel_eval_forwarder.intake.tallies import (
    Disposition,
    Measures,
    OpenTallies,
    by_label,
    count,
    figures_of,
    has_labels,
)
from otel_eval_forwarder.intake.view import PUBLISHED
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.outcomes import VALID, Hint, Outcome
from otel_eval_forwarder.model.windows import Clock
from otel_eval_forwarder.otlp.bundles import (
    Rejections,
    SpanBatch,
    batches_in,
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
from otel_eval_forwarder.turns.summary import rules_from

# The most that one transaction settles. Exports wait meanwhile, for about a fifth of a second.
_BATCH_TRACES, _BATCH_BYTES = 2048, 8 * 2**20
_PLAIN_ROWS, _REQUESTED_TRACES = 64, 64


class Arrival(NamedTuple):
    """An export's spans, sorted into those that may be an agent's and the plain ones."""

    trace_ids: set[bytes]
    """The traces that may be an agent's."""
    has_new_traces: bool
    of_agents: list[SpanBatch]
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
        self._file, self._settings, self._metrics = file, settings, metrics
        self._clock, self._queue = clock, queue
        self._rules, self._feedback = rules_from(settings), FeedbackReader(settings.always_judge)
        self.open = OpenTraces(file, settings, clock.elapsed())
        self.plain = PlainTraces(file, settings)
        self.decisions = Decisions(file)
        self.tallies = OpenTallies(file, settings.window_seconds)
        self.candidates = Candidates(file, settings, self.tallies.pooled_agents())
        self.requests, self.held = PendingRequests(file, settings), HeldTurns(file, settings)
        self.drawn = DrawnTurns(file, settings)
        self._purged = self.decisions.traces_with(Reason.PURGED)
        """No more of these traces is stored or delivered."""

    def sort(self, batches: Sequence[SpanBatch], marked: set[bytes]) -> Arrival:
        """Sort an export's spans. This changes nothing, so the export can still be refused."""
        if self._purged:
            batches, marked = partition(batches, self._purged)[1], marked - self._purged
        is_open = self.open.among(set[bytes]().union(*(batch.trace_ids for batch in batches)))
        trace_ids, new = marked | is_open, marked - is_open
        of_agents, others = partition(batches, trace_ids)
        waiting = self.open.waiting
        with self._file.transaction():
            histories = self.decisions.histories(
                t for t in trace_ids if t not in waiting or waiting[t].has_history
            )
            of_agents = self.plain.spans_of(new) + of_agents
        plain = [batch for batch in others if not batch.origin.is_log]
        return Arrival(trace_ids, bool(new - histories.keys()), of_agents, plain, histories)

    def add(self, arrival: Arrival, rejections: Rejections) -> None:
        of_agents, histories = arrival.of_agents, arrival.histories
        if histories:
            of_agents = without(
                of_agents, {trace_id: history.gone for trace_id, history in histories.items()}
            )
        self.open.add(fragments(of_agents), rejections, self._clock.elapsed())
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
        if window := self.tallies.next_window(self._clock.now()):
            self.close_window(flushed=False)
            self.tallies.open(window)

    def close_window(self, *, flushed: bool) -> int:
        """Turn each agent's pool and counts into a shortlist. Returns how many valid turns they had."""
        self.tallies.report(self._metrics)
        self._metrics.trim_agents(self._settings.max_agents + 1)
        valid, pools = 0, self.candidates.pools
        for shortlist in self.tallies.take():
            shortlist.flushed = flushed
            listed, left = self.candidates.shortlist(shortlist)
            self.decisions.set_reason(listed, PUBLISHED)
            self.decisions.set_reason(left, Reason.NOT_SHORTLISTED)
            valid += count(shortlist.tallies, VALID)
            kill_point("closing a window")
        self.candidates.save_learned(self._clock.now(), pools.agents)
        pools.end_selection()
        return valid

    def settle_due(self) -> bool:
        """Settle one batch of the traces that are due. Returns whether more are."""
        self.follow_clock()
        elapsed, schedule = self._clock.elapsed(), self.open.schedule
        self._settle(schedule.take_due(elapsed, _BATCH_TRACES, _BATCH_BYTES), Urgency.FINISHED_TURNS)
        now, room = self._clock.now(), self._file.room()
        self.decisions.make_final(self.open.expire(now, room))
        self.held.expire(now, room)
        return self.count_plain() or schedule.lag(elapsed) >= 0

    def settle_some(self, trace_ids: list[bytes], urgency: Urgency) -> None:
        """Take one batch off the end of the list, and settle it."""
        self.follow_clock()
        batch, size = list[OpenTrace](), 0
        while trace_ids and len(batch) < _BATCH_TRACES and size < _BATCH_BYTES:
            if trace := self.open.waiting.get(trace_ids.pop()):
                batch.append(trace)
                size += trace.load.size
        self._settle(batch, urgency)

    def count_plain(self, *, everything: bool = False) -> bool:
        """Count the plain traces whose time has come. Returns whether more are due."""
        now, room, plain, rows = self._clock.now(), self._file.room(), self.plain, 0
        while plain and (everything or plain.is_due(now, room)):
            if (rows := rows + 1) > _PLAIN_ROWS and not everything:
                return True
            self.follow_clock()
            batches, trace_ids = plain.take_oldest()
            trace_ids -= self.open.among(trace_ids) | self.decisions.decided(trace_ids)
            for group in plain.group(batches, trace_ids):
                example = read_turns(group.trace_ids[0], group.example, self._rules)[0].summary
                (disposition,) = self.candidates.offer({example.turn_id: (example, b"")}).dispositions
                self.tallies.add(disposition, len(group.trace_ids), example.trace_id, {})
                plain.record(self.decisions.disposition_id(disposition), group.trace_ids, now)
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
        for history in self.decisions.histories({one.trace_id for one in requests if one.judge}).values():
            self.held.add(self.candidates.among([turn.turn_id for turn in history.turns]), now)

    def requested(self) -> dict[TurnRequest, list[RequestedTurn]]:
        """An overdue request has no turns."""
        found: dict[TurnRequest, list[RequestedTurn]] = {one: [] for one in self.requests.overdue}
        self.requests.overdue = []
        for trace_id in list(self.requests.changed):
            history = self.decisions.histories([trace_id]).get(trace_id)
            answerable = dict(self.requests.answerable(history, self.open)) if history else {}
            if not history or not answerable:
                self.requests.changed.remove(trace_id)
                continue
            contents = {
                turn.turn_id: self._held(turn, history) for turns in answerable.values() for turn in turns
            }
            found |= {
                one: [RequestedTurn(t, contents[t.turn_id]) for t in turns]
                for one, turns in answerable.items()
            }
            if len(found) >= _REQUESTED_TRACES:
                break
        return found

    def forget(self, before: float) -> None:
        self.plain.forget(before)
        self.candidates.forget_learned(before)
        self._count_unmet("not_seen", self.requests.expire(self._clock.now(), self.open))

    def erase(self, erasure: ErasureFilter, known: set[bytes]) -> set[bytes]:
        """Erase the covered turns and what is open of their traces or `known` ones. Returns trace IDs."""
        open_parts = (part for row in self.open.rows() for part in self.open.fragments_in(row))
        parts = chain(open_parts, self.plain.fragments())
        named = {one.trace_id for one in parts if erasure.turn(Owner.unread(one.trace_id), one.bundle)}
        erased = self._erase(erasure, named | self.open.among(known))
        if late := self.open.among(erased):
            erased |= self._erase(erasure, late)
        self._purged |= erased | known
        self.decisions.set_reason(known, Reason.PURGED)
        return erased

    def _erase(self, erasure: ErasureFilter, named: set[bytes]) -> set[bytes]:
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
            one for one, bundle in self.held.turns() if one.trace_id in named or erasure.turn(one, bundle)
        ]
        self.held.delete([owner.turn_id for owner in held])
        found = (
            held + self.drawn.erase(erasure, named) + self.candidates.erase(erasure, named, self._clock.now())
        )
        self.decisions.set_reason(were_open.union(owner.turn_id for owner in found), Reason.PURGED)
        return named.union(owner.trace_id for owner in found)

    def _settle(self, traces: Sequence[OpenTrace], urgency: Urgency) -> None:
        if not traces:
            return
        elapsed, now, rules = self._clock.elapsed(), self._clock.now(), self._rules
        bundles = self.open.take_out(traces)
        histories = self.decisions.histories(trace.trace_id for trace in traces if trace.has_history)
        readings: dict[bytes, TraceReading] = {}
        done = []
        for trace in traces:
            trace_id, timed_out = trace.trace_id, elapsed >= self.open.schedule.deadline(trace)
            now_due = max(urgency, Urgency.TIMED_OUT) if timed_out else urgency
            history, crashes = histories.get(trace_id), self._file.crashes
            if trace_id in crashes.deadly:
                readings[trace_id] = set_aside(trace, history)
                self.open.close(trace, b"", now)
                continue
            crashes.note(trace_id)
            found = readings[trace_id] = read_open_trace(
                trace, bundles[trace_id], history, rules, now_due, crowded=self.open.is_crowded(trace)
            )
            crashes.note()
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
            trace_id for trace_id, found in readings.items() if found.new and trace_id not in histories
        }
        for disposition, at in self.plain.counted_as(first_seen):
            self.tallies.take_back(disposition, at, {})
        self._decide(readings, histories, now)
        self._metrics.late_traces.inc(sum(bool(readings[trace_id].late) for trace_id in histories))
        self._hold(readings, now)
        if self._settings.conversation_budget:
            self.drawn.add(
                (read for found in readings.values() for read in (*found.new, *found.confirmed)), now
            )

    def _decide(
        self, readings: Mapping[bytes, TraceReading], histories: Mapping[bytes, History], now: float
    ) -> None:
        """Pool, count and record the turns that were read, in place of the decisions that they correct."""
        reads = [read for reading in readings.values() for read in reading.new if not self._is_feedback(read)]
        for trace_id, history in histories.items():
            for read in readings[trace_id].confirmed:
                self.decisions.renew(read.decision)
                self.candidates.renew(read.decision.turn_id, read.bundle)
            reads += self._first_of_many(history, readings[trace_id])
        for old in (old for read in reads for old in read.replaces):
            self._take_back(old)
        if not reads:
            return
        by_id = {read.decision.turn_id: read for read in reads}
        pooled = self.candidates.offer({turn_id: (r.summary, r.bundle) for turn_id, r in by_id.items()})
        for disposition, turn_ids in pooled.dispositions.items():
            self._count(disposition, [by_id[turn_id] for turn_id in turn_ids], now)
        self.decisions.add((read.decision for read in by_id.values()), pooled.originals)
        kill_point("settling")

    def _is_feedback(self, read: ReadTurn) -> bool:
        """Whether the trace has no turn, and only a user's feedback made it seem to have one."""
        turnless = read.summary.outcome is Outcome.NO_AGENT_SPAN
        return turnless and self._feedback.is_all_feedback(batches_in(read.bundle))

    def _count(self, disposition: Disposition, reads: Sequence[ReadTurn], now: float) -> None:
        """Count turns that share a disposition, and note in each one's decision how it was counted."""
        bounded = cache(partial(self.tallies.bounded, disposition.agent))
        labelled, counted_by_label = [], has_labels(disposition)
        for read in reads:
            decision = read.decision
            decision.disposition, decision.at = disposition, int(now)
            if counted_by_label:
                decision.labels, decision.measures = bounded(read.summary.labels), Measures.of(read.summary)
                labelled.append((decision.labels, figures_of(disposition, decision.measures)))
        self.tallies.add(disposition, len(reads), reads[-1].decision.trace_id, by_label(labelled))

    def _take_back(self, old: SettledTurn) -> None:
        self.tallies.take_back(old.disposition, old.at, old.figures)
        self.decisions.delete([old.turn_id])
        if old.disposition.outcome in VALID:
            self.candidates.withdraw(old.disposition.agent, old.turn_id)

    def _first_of_many(self, history: History, reading: TraceReading) -> Sequence[ReadTurn]:
        """When a second turn shows up, a first that is still a candidate is marked, or refused after all."""
        first = history.turns[0]
        turn_ids = {read.decision.turn_id for read in reading.new}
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

    def _hold(self, readings: dict[bytes, TraceReading], now: float) -> None:
        requested = self.requests.traces & readings.keys()
        self.requests.changed |= requested
        new = [read for found in readings.values() for read in found.new]
        self.held.delete([old.turn_id for read in new for old in read.replaces])
        unanswered = (read for read in new if read.summary.outcome is Outcome.NO_RESPONSE)
        crashed = [
            (Owner.of(read.summary), read.bundle)
            for read in unanswered
            if read.summary.hint_code != Hint.PAUSED
        ]
        self.held.add(crashed, now, crashed=True)
        wanted = readings.keys() if self._settings.hold_seconds else requested
        reads = (
            read for trace_id in wanted for read in (*readings[trace_id].new, *readings[trace_id].confirmed)
        )
        self.held.add(((Owner.of(r.summary), r.bundle) for r in reads if r.summary.outcome in VALID), now)

    def _held(self, turn: SettledTurn, history: History) -> bytes | None:
        content = self.held.content(turn.turn_id)
        if content and turn.turn_id == turn.trace_id and len(history.turns) > 1:
            return pack(as_one_of_many(turn.trace_id, unpack(content), self._rules).bundle())
        return content

    def _count_unmet(self, result: str, requests: int) -> None:
        if requests:
            self._metrics.requests.labels(UNKNOWN, result).inc(requests)
