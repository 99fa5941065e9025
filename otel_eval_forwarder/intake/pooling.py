"""Offers the valid ones among settled turns to their agents' pools, and says what became of each turn."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.sampling.sampler import STORED_BYTES, Entry, Sampler
from otel_eval_forwarder.settings import PREFIX, Settings, agent_names

log = logging.getLogger(__name__)

OTHER_AGENTS = "(other)"
UNPOOLED = frozenset({Outcome.NO_AGENT_SPAN, Outcome.FILTERED})
"""Keys with these outcomes have places of their own, so that they take no agent's."""
_ELIGIBLE = Outcome.ELIGIBLE


class Disposition(msgspec.Struct, frozen=True, gc=False):
    """All that is kept of a turn that is no candidate. Many turns share one."""

    agent: str
    outcome: Outcome
    reason: str
    hint: str


@dataclass
class Pooled:
    """What one batch of turns changed."""

    dispositions: defaultdict[Disposition, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    """The IDs of the turns with each."""
    originals: dict[bytes, bytes] = field(default_factory=dict)
    """For each duplicate, the turn that it repeats."""
    admitted: dict[bytes, tuple[str, Candidate]] = field(default_factory=dict)
    """Each with its agent."""
    evicted: list[bytes] = field(default_factory=list)


class Pools:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.sampler = Sampler(
            budget_for=settings.budget_for,
            baseline_share=settings.baseline_share,
            suspect_share=settings.suspect_share,
            seed=settings.seed,
        )
        self.agents: set[str] = set()
        """The keys that have a place in this selection: those seen in it, and the last one's steady ones."""
        self._unpooled: set[str] = set()
        self._turns: Counter[str] = Counter()
        self._changed: set[str] = set()

    def take(self, entries: Iterable[Entry]) -> Pooled:
        pooled = Pooled()
        valid: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            summary, agent = entry.summary, entry.summary.agent
            if agent not in self.agents:
                agent = self._place(agent, self._unpooled if summary.outcome in UNPOOLED else self.agents)
            if summary.outcome is _ELIGIBLE:
                valid[agent].append(entry)
            else:
                refusal = Disposition(agent, summary.outcome, "", summary.hint)
                pooled.dispositions[refusal].append(summary.turn_id)
        for agent, some in valid.items():
            self._offer(agent, some, pooled)
            self._turns[agent] += len(some)
        self._changed.update(valid)
        return pooled

    def withdraw(self, agent: str, turn_id: bytes) -> None:
        """Take back a valid turn that is to be read again."""
        self.sampler.withdraw(agent, turn_id)

    def limit_stored(self, nbytes: int) -> None:
        """What the disk can spare for candidates' spans."""
        self.sampler.stored_bytes = min(STORED_BYTES, nbytes)

    def take_changed(self) -> set[str]:
        """The agents from which the sampler has learned since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def end_selection(self) -> None:
        """Agents with more than one turn keep their places, so keys that never repeat cannot take them."""
        if 2 * self._turns[OTHER_AGENTS] > self._turns.total():
            log.warning(
                "%d of %d valid turns share the key %s and its one budget, since there are over %d agent "
                "keys. Raise %sMAX_AGENTS, or keep values that seldom repeat out of the agents' names and "
                "%sAGENT_KEY_ATTRIBUTES.",
                *(self._turns[OTHER_AGENTS], self._turns.total(), OTHER_AGENTS),
                *(self._settings.max_agents, PREFIX, PREFIX),
            )
        del self._turns[OTHER_AGENTS]
        # Half of the places stay open to newcomers, such as the agents' next versions.
        busiest = self._turns.most_common(self._settings.max_agents // 2)
        self.agents = {agent for agent, turns in busiest if turns > 1}
        self._unpooled.clear()
        self._turns.clear()

    def _place(self, agent: str, places: set[str]) -> str:
        if agent not in places and len(places) >= self._settings.max_agents:
            agent = next(
                (name for name in agent_names(agent) if name in self._settings.agent_budgets), OTHER_AGENTS
            )
        places.add(agent)
        return agent

    def _offer(self, agent: str, entries: list[Entry], pooled: Pooled) -> None:
        admission = self.sampler.offer(agent, entries)
        turn_ids, duplicates = [entry.summary.turn_id for entry in entries], admission.duplicates
        if duplicates:
            pooled.dispositions[Disposition(agent, Outcome.DUPLICATE, Reason.DUPLICATE, "")] = [*duplicates]
            pooled.originals.update(duplicates)
            turn_ids = [turn_id for turn_id in turn_ids if turn_id not in duplicates]
        if turn_ids:
            reason = Reason.REDUNDANT if self._settings.budget_for(agent) else Reason.NO_BUDGET
            pooled.dispositions[Disposition(agent, Outcome.ELIGIBLE, reason, "")] = turn_ids
        pooled.admitted.update((candidate.turn_id, (agent, candidate)) for candidate in admission.admitted)
        pooled.evicted += [t for t in admission.evicted if pooled.admitted.pop(t, None) is None]
