"""Brings verdicts to the sampler: to each choice, and to the pools of every replica."""

import time
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from otel_eval_forwarder.ledger import learning
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.findings import is_undecided
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, PoolSnapshot
from otel_eval_forwarder.sampling.choice import Choice, Quota, choose
from otel_eval_forwarder.sampling.learner import Labelled, Screen
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import split_version

# After looking for new verdicts, a trainer rests so many times as long as that took.
_REST, _LONGEST_REST_SECONDS = 50, 60


@dataclass(frozen=True)
class Experience:
    """What earlier selections left for an agent's next one."""

    memory: bytes
    labelled: Sequence[Labelled]
    traffic: Sequence[Candidate]
    undecided: bool = False
    """Whether a comparison of the agent's versions waits for more baseline verdicts."""


def experience(db: Connection, agent: str) -> Experience:
    return Experience(
        learning.memory_of(db, agent),
        learning.labelled_of(db, split_version(agent)[0]),
        [turn for *_, sample in learning.reference_samples_of(db, [agent]) for turn in sample.turns],
        is_undecided(db, split_version(agent.removesuffix(learning.OF_CONVERSATIONS))[0]),
    )


def select(
    settings: Settings,
    pools: Sequence[PoolSnapshot],
    past: Experience,
    quota: Quota,
    *,
    exclude: Container[bytes] = (),
    requested: Collection[bytes] = (),
    earlier: int = 0,
    cut_by: Reason | None = None,
    signs: Mapping[bytes, Sequence[str]] | None = None,
) -> Choice:
    """`choose` under the settings, for `serve` and the offline commands alike."""
    return choose(
        pools,
        past.memory,
        quota,
        seed=settings.seed,
        suspect_share=settings.suspect_share,
        labelled=past.labelled,
        traffic=past.traffic,
        exclude=exclude,
        requested=requested,
        min_distance=settings.min_distance,
        undecided=past.undecided,
        earlier=earlier,
        cut_by=cut_by,
        signs=signs,
    )


class Trainer:
    """Keeps one replica's screens up to date with the fleet's verdicts, reviews and erasures."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._stamps: Mapping[str, object] = {}
        self._models: Mapping[str, Screen] = {}
        self._resting_until = 0.0

    def models(self) -> Mapping[str, Screen]:
        """The screens, trained again if the trainer has rested long enough."""
        return self.train() if time.monotonic() >= self._resting_until else self._models

    def train(self) -> Mapping[str, Screen]:
        """The screen of each agent family. Only those with new verdicts are fitted again."""
        if self._settings.suspect_share:
            began = time.monotonic()
            with self._ledger.read() as db:
                stamps = learning.verdict_stamps(db, self._settings.max_agents)
            self._resting_until = began + min(_REST * (time.monotonic() - began), _LONGEST_REST_SECONDS)
            self._models = {
                family: self._models[family] if self._stamps.get(family) == stamp else self._train(family)
                for family, stamp in stamps.items()
            }
            self._stamps = stamps
        return self._models

    def _train(self, family: str) -> Screen:
        with self._ledger.read() as db:
            labelled = learning.labelled_of(db, family)
        return Screen(labelled)
