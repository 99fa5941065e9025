"""Gives settled turns their fate, and keeps the pools, the counts and the decisions in step."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from otel_eval_forwarder.intake.candidates import Candidates
from otel_eval_forwarder.intake.counts import Counts
from otel_eval_forwarder.intake.decisions import Decisions, History, SettledTurn
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.pooling import Disposition
from otel_eval_forwarder.intake.settling import Look, TurnRead, as_one_of_many
from otel_eval_forwarder.intake.view import PUBLISHED
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import Summary, rules_from


class Decider:
    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._rules = rules_from(settings)
        self.decisions = Decisions(file)
        self.counts = Counts(file, settings.window_seconds)
        self.candidates = Candidates(file, settings, self.counts.pooled_agents())

    def decide(self, looks: Mapping[bytes, Look], histories: Mapping[bytes, History], now: float) -> None:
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

    def _confirm(self, reads: Iterable[TurnRead]) -> None:
        """Their fate stands, and only their spans are new."""
        for read in reads:
            self.decisions.renew(read.line)
            self.candidates.renew(read.line.turn_id, read.bundle)

    def _first_of_many(self, history: History, look: Look) -> Sequence[TurnRead]:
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
        return [TurnRead(summary, bundle, msgspec.structs.replace(first), [first])]
