"""Offers the valid ones among settled traces to their agents' pools, and rules on all."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.sampling.sampler import Entry, Sampler
from otel_eval_forwarder.settings import Settings, agent_names
from otel_eval_forwarder.traces.outcomes import Outcome

OTHER_AGENTS = "(other)"
_ELIGIBLE = Outcome.ELIGIBLE


class Ruling(msgspec.Struct, frozen=True, gc=False):
    """All that is kept of a trace that is no candidate. Many traces share one."""

    agent: str
    outcome: Outcome
    reason: str
    hint: str


@dataclass
class Pooled:
    """What one batch of traces changed."""

    ruled: defaultdict[Ruling, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    """The IDs of the traces with each ruling."""
    admitted: dict[bytes, tuple[str, Candidate]] = field(default_factory=dict)
    """Each with its agent."""
    evicted: list[bytes] = field(default_factory=list)


class Pools:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.sampler = Sampler(
            budget_for=settings.budget_for, baseline_share=settings.baseline_share, seed=settings.seed
        )
        self.agents: set[str] = set()
        """Those seen in this round."""
        self._changed: set[str] = set()

    def take(self, entries: Iterable[Entry]) -> Pooled:
        pooled = Pooled()
        valid: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            summary = entry.summary
            agent = summary.agent if summary.agent in self.agents else self._admit(summary.agent)
            if summary.outcome is _ELIGIBLE:
                valid[agent].append(entry)
            else:
                pooled.ruled[Ruling(agent, summary.outcome, "", summary.hint)].append(summary.turn_id)
        for agent, some in valid.items():
            self._offer(agent, some, pooled)
        self._changed.update(valid)
        return pooled

    def take_changed(self) -> set[str]:
        """The agents from which the sampler has learned since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def _admit(self, agent: str) -> str:
        if len(self.agents) >= self._settings.max_agents:
            agent = next(
                (name for name in agent_names(agent) if name in self._settings.agent_budgets), OTHER_AGENTS
            )
        self.agents.add(agent)
        return agent

    def _offer(self, agent: str, entries: list[Entry], pooled: Pooled) -> None:
        admission = self.sampler.offer(agent, entries)
        turn_ids, duplicates = [entry.summary.turn_id for entry in entries], admission.duplicates
        if duplicates:
            pooled.ruled[Ruling(agent, Outcome.DUPLICATE, Reason.DUPLICATE, "")] = sorted(duplicates)
            turn_ids = [turn_id for turn_id in turn_ids if turn_id not in duplicates]
        if turn_ids:
            reason = Reason.REDUNDANT if self._settings.budget_for(agent) else Reason.NO_BUDGET
            pooled.ruled[Ruling(agent, Outcome.ELIGIBLE, reason, "")] = turn_ids
        pooled.admitted.update((candidate.turn_id, (agent, candidate)) for candidate in admission.admitted)
        pooled.evicted += [t for t in admission.evicted if pooled.admitted.pop(t, None) is None]
