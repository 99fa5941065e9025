"""Where a regression could hide: in common requests of a kind that no recent verdict covers.

Farthest-first keeps away from a topic for many windows once it has been picked, and the baseline mostly draws
the commonest few. So a topic in between could stay broken for a day.
"""

import numpy as np
from scipy.sparse import csr_array

from otel_eval_forwarder.sampling.comparing import nearest
from otel_eval_forwarder.sampling.rows import Floats
from otel_eval_forwarder.sampling.tuning import TUNING


class Staleness:
    def __init__(self, turns: csr_array, traffic: csr_array, judged: csr_array) -> None:
        """`judged` is newest first. Nothing is stale before the first verdict."""
        count = turns.shape[0]
        self._around, self._checked = np.zeros((count, 1)), np.zeros(count)
        if traffic.shape[0] and judged.shape[0]:
            freshness = 0.5 ** (np.arange(judged.shape[0]) / TUNING.stale_half_life)
            self._around = nearest(turns, traffic, count=TUNING.crowd).data.reshape(count, -1)
            self._checked = nearest(turns, judged * freshness[:, None], count=1).data

    def given(self, nearness: Floats) -> Floats:
        """For each turn, how much nearer the traffic around it is than a recent verdict or a pick."""
        excess = self._around - np.maximum(self._checked, nearness)[:, None]
        stale: Floats = excess.clip(min=0).sum(axis=1) / TUNING.crowd
        return stale
