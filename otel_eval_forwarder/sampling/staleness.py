"""Where a regression could hide: in common requests of a kind that has not been judged lately.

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
        """`judged` is newest first. Neither it nor the traffic may be empty."""
        self._density = nearest(turns, traffic, count=TUNING.crowd).sum(axis=1) / TUNING.crowd
        fresh = judged * 0.5 ** (np.arange(judged.shape[0]) / TUNING.stale_half_life)[:, None]
        self._covers = nearest(turns, fresh, count=TUNING.covers).data.reshape(turns.shape[0], -1)

    def cover(self, similarity: Floats) -> None:
        """A turn was picked, which is so similar to each."""
        self._covers = np.sort(np.c_[self._covers, similarity])[:, -TUNING.covers :]

    @property
    def values(self) -> Floats:
        """For each turn, how alike the traffic around it is, less how alike the nearest recent picks are."""
        stale: Floats = self._density - self._covers.sum(axis=1)
        return stale
