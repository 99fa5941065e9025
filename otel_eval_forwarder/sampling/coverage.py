"""How much of each candidate's wording some pick already has, though no single pick may have it all."""

import numpy as np

from otel_eval_forwarder.sampling.rows import Floats, Hashes, Rows, spread


class Coverage:
    def __init__(self, rows: Rows, weights: Floats) -> None:
        order = rows.hashes.argsort()
        self._hashes, self._owners = rows.hashes[order], rows.owners[order]
        self._open = (weights / (rows.sum(weights) + 1e-9)[rows.owners])[order]
        self.share = np.zeros(rows.count, np.float32)

    def cover(self, hashes: Hashes, strength: float) -> None:
        starts = self._hashes.searchsorted(hashes)
        places = spread(starts, self._hashes.searchsorted(hashes, "right") - starts)
        covered = self._open[places] * strength
        self._open[places] -= covered
        self.share += np.bincount(self._owners[places], covered, len(self.share))
