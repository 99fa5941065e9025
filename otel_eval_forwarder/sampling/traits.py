"""What a turn's path has that no pick has yet."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Path


def _traits(path: Path) -> set[Hashable]:
    traits: set[Hashable] = {("length", path.length_class), *(("tool", tool) for tool in path.tools)}
    if path.tool_error:
        traits |= {"error", *(("error", tool) for tool in path.tools)}
    return traits


class Traits:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        by_path: defaultdict[bytes, list[int]] = defaultdict(list)
        for index, candidate in enumerate(candidates):
            by_path[candidate.path.SerializeToString()].append(index)
        self._members = list(by_path.values())
        self._open = [_traits(Path.FromString(path)) for path in by_path]
        self._paths_with: defaultdict[Hashable, list[int]] = defaultdict(list)
        self.new = np.ones(len(candidates), bool)
        """For each candidate, whether it has a trait that no pick has."""
        for number, traits in enumerate(self._open):
            for trait in traits:
                self._paths_with[trait].append(number)

    def cover(self, path: Path) -> None:
        for trait in _traits(path):
            for number in self._paths_with.pop(trait, ()):
                self._open[number].remove(trait)
                self.new[self._members[number]] = bool(self._open[number])
