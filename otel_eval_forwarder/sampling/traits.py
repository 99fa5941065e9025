"""What a trace's path has that no pick has yet."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Path

# A new tool, failing tool or length of run outweighs any difference in words. A new order breaks a tie.
_FIRST_ERROR, _NEW, _NEW_ORDER = 3.0, 2.5, 0.1


def _traits(path: Path) -> dict[Hashable, float]:
    """Each with its worth as a distance."""
    traits: dict[Hashable, float] = {("tool", tool): _NEW for tool in path.tools}
    traits["length", path.length_class] = _NEW
    traits["order", *path.tools] = _NEW_ORDER
    if path.tool_error:
        traits["error"] = _FIRST_ERROR
        traits |= {("error", tool): _NEW for tool in path.tools}
    return traits


class Traits:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        by_path: defaultdict[bytes, list[int]] = defaultdict(list)
        for index, candidate in enumerate(candidates):
            by_path[candidate.path.SerializeToString()].append(index)
        self._members = list(by_path.values())
        self._open = [_traits(Path.FromString(path)) for path in by_path]
        self._paths_with: defaultdict[Hashable, list[int]] = defaultdict(list)
        self.bonus = np.zeros(len(candidates), np.float32)
        """For each candidate, the worth of its best trait that is still open."""
        for number, traits in enumerate(self._open):
            self.bonus[self._members[number]] = max(traits.values())
            for trait in traits:
                self._paths_with[trait].append(number)

    def cover(self, path: Path) -> None:
        for trait in _traits(path):
            for number in self._paths_with.pop(trait, ()):
                del self._open[number][trait]
                self.bonus[self._members[number]] = max(self._open[number].values(), default=0)
