"""A share of the picks for a class of candidates that would otherwise take them all."""

import numpy as np

from otel_eval_forwarder.sampling.rows import Flags


class Allowance:
    def __init__(self, members: Flags, picks: int, share: float) -> None:
        self._members = members
        self._left = max(1, round(picks * share))
        self.waiting = np.zeros_like(members)
        """Nobody at first, and every member once the share is spent."""

    def spend(self, pick: int) -> None:
        self._left -= int(self._members[pick])
        if self._left == 0:
            self.waiting = self._members
