"""Tells groups of failures from chance.

A group grows from one failure. The turn most like the failures so far is added next, and only then is its
verdict looked at. If failures fall at random, the likelihood ratio of those verdicts is a martingale, so it
seldom grows large however the sampler chose the turns, and wherever the growth stops.
"""

from dataclasses import dataclass

import numpy as np

from otel_eval_forwarder.results.grouping.similarity import Similarity
from otel_eval_forwarder.sampling.rows import Flags, Floats, Indices

_FALSE_ALARMS = 0.02  # The most to expect of one agent's stored verdicts by one evaluator.
_SEVERITIES = np.array([0.5, 0.75, 0.95])[:, None]  # How much of what passes elsewhere may fail in a group.
LEAST_FAILURES = 4
_PATIENCE = 6  # Growth stops when the log of the ratio is this far below its peak.
_NEAR = 0.5  # Of the similarity at which the failures so far joined. A turn below that is of another kind.
_LEAST_SIMILARITY = 0.04  # Turns of one topic have 0.1 to 0.4. Far below that, they share no subject.
_PRIOR_PICKS = 5  # How many verdicts it takes to show that suspects fail more often than other picks.


@dataclass(frozen=True)
class Verdicts:
    """One evaluator's, over an agent's judged turns in the order of time."""

    judged: Flags
    failed: Flags
    suspected: Flags

    def rates(self, among: Flags) -> Floats:
        """Each turn's chance of failing by chance, going by these turns that were picked the same way."""
        plain, suspects = among & self.judged & ~self.suspected, among & self.judged & self.suspected
        usual = (self.failed[plain].sum() + 1) / (plain.sum() + 2)
        raised = (self.failed[suspects].sum() + _PRIOR_PICKS * usual) / (suspects.sum() + _PRIOR_PICKS)
        rates: Floats = np.where(self.suspected, max(usual, raised), usual)
        return rates


def new_groups(similarity: Similarity, verdicts: Verdicts, free: Flags) -> list[Indices]:
    """The failures of each group among the turns that are `free`.

    Groups are first grown against the rate of the picks that were not suspects. Each is then held to the
    rates of the turns in none of them, so that one broken topic does not hide another, and suspects that
    fail whatever they ask make no group.
    """
    needed = np.log(max(1, verdicts.failed.sum()) / _FALSE_ALARMS)
    free = free & verdicts.judged
    usual = verdicts.rates(free & ~verdicts.suspected)
    grown, settled = [], np.zeros_like(free)
    for seed in np.flatnonzero(free & verdicts.failed):
        if not settled[seed]:
            grown.append(_grow(similarity, verdicts.failed, usual, free, int(seed)))
            evidence, path = grown[-1]
            settled[path] |= evidence > 3 * needed  # Growing from each of these would find the same group.
    paths = []
    for evidence, path in sorted(grown, key=lambda one: -one[0]):
        if evidence >= needed and free[path].mean() > 0.5:
            paths.append(path[free[path]])
            free[paths[-1]] = False
    found = []
    for path in paths:
        # A rise in all of the agent's failures is no group, so the rate since the first must be passed too.
        rates = np.maximum(verdicts.rates(free), verdicts.rates(free & (np.arange(len(free)) >= path.min())))
        failures = path[verdicts.failed[path]]
        tested = path[1:]
        if len(failures) >= LEAST_FAILURES and _evidence(verdicts.failed[tested], rates[tested]) >= needed:
            found.append(failures)
    return found


def _grow(
    similarity: Similarity, failed: Flags, rates: Floats, free: Flags, seed: int
) -> tuple[float, Indices]:
    """The turns from the seed on, in the order that they joined, up to where the evidence is greatest."""
    left = free & (np.arange(len(free)) > seed)
    total = similarity.to(seed)[: len(free)].copy()
    path, joined_at = [seed], list[float]()
    best, length = 0.0, 1
    while left.any():
        turn = int(np.where(left, total, -np.inf).argmax())
        nearness = total[turn] / (len(joined_at) + 1)
        if nearness <= (max(_LEAST_SIMILARITY, _NEAR * np.mean(joined_at or 0))):
            break
        left[turn] = False
        path.append(turn)
        if failed[turn]:
            joined_at.append(nearness)
            total += similarity.to(turn)[: len(free)]
        evidence = _evidence(failed[path[1:]], rates[path[1:]])
        if evidence > best:
            best, length = evidence, len(path)
        elif evidence < best - _PATIENCE:
            break
    return best, np.array(path[:length])


def _evidence(failed: Flags, rates: Floats) -> float:
    """The log of how much likelier these verdicts are in a group than by chance."""
    ratios = np.where(failed, 1 + _SEVERITIES * (1 - rates) / rates, 1 - _SEVERITIES)
    return float(np.logaddexp.reduce(np.log(ratios).sum(axis=1)) - np.log(len(_SEVERITIES)))
