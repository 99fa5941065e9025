"""An agent's recent picks, which later ones keep away from. Old ones fade, so a topic gets judged again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Memory

# Two days of hourly windows.
SELECTIONS = 48
# Each costs about a tenth of a millisecond in every selection.
PICKS = 500


@dataclass(frozen=True)
class Remembered:
    pick: Candidate
    strength: float
    """From 1 down to 0: what its similarity to a candidate counts for."""


def recall(record: bytes) -> list[Remembered]:
    remembered: list[Remembered] = []
    for age, one in enumerate(Memory.FromString(record).selections):
        worn = max(age / SELECTIONS, len(remembered) / PICKS)
        remembered += [Remembered(pick, 1 - worn**2) for pick in one.picks]
    return remembered


def remember(record: bytes, picks: Sequence[Candidate]) -> bytes:
    if not picks:
        return record
    picks = [_requests_only(pick) for pick in picks]
    memory, room = Memory(), PICKS
    for some in [picks, *(one.picks for one in Memory.FromString(record).selections)][:SELECTIONS]:
        if room > 0:
            memory.selections.add(picks=some[:room])
            room -= len(some)
    return memory.SerializeToString()


def forget(record: bytes, erased: Callable[[Candidate], bool]) -> bytes:
    memory = Memory()
    for one in Memory.FromString(record).selections:
        memory.selections.add(picks=[pick for pick in one.picks if not erased(pick)])
    return memory.SerializeToString()


def _requests_only(pick: Candidate) -> Candidate:
    copy = Candidate.FromString(pick.SerializeToString())
    copy.ClearField("answer")
    copy.ClearField("signals")
    return copy
