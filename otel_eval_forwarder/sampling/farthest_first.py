"""Farthest-first: again and again, take the candidate that is farthest from all those taken.

It starts from the baseline, the suspects and recent windows' picks. Short requests share few words, so plain
distance ties at 1 for most candidates and favours the oddest. A candidate's score is therefore its k-NN
distance with these corrections, whose sizes are in `Tuning`:

- A request with many copies is held to be nearer to a pick, since its topic is likely to be covered.
- The first picks favour words that no other request or pick has, which finds a new topic.
- A tool, failing tool or length that no pick of the window has outweighs any wording, up to a share.
- Tool errors and outliers always stand out, so each is held back once it has had its share.
- Exact repeats of earlier windows' picks come after all other requests, and junk after them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Memory, Path
from otel_eval_forwarder.sampling.hashes import STORED_HASH, Flags, Floats, Hashes, HashRows, spread
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.sampling.similarity import KnnSimilarity, Space
from otel_eval_forwarder.sampling.tuning import TUNING
from otel_eval_forwarder.sampling.vocabulary import Vocabulary, flag_junk

# Picks are remembered for two days of hourly windows. They fade meanwhile, so a topic gets judged again.
REMEMBERED_SELECTIONS = 48
# A remembered pick costs about a tenth of a millisecond in every selection.
REMEMBERED_PICKS = 500


@dataclass(frozen=True)
class Remembered:
    pick: Candidate
    strength: float
    """From 1 down to 0: what the pick's similarity to a candidate counts for."""


def recall(record: bytes) -> list[Remembered]:
    remembered: list[Remembered] = []
    for age, one in enumerate(Memory.FromString(record).selections):
        faded = max(age / REMEMBERED_SELECTIONS, len(remembered) / REMEMBERED_PICKS)
        remembered += [Remembered(pick, 1 - faded**2) for pick in one.picks]
    return remembered


def remember(record: bytes, picks: Sequence[Candidate]) -> bytes:
    if not picks:
        return record
    picks = [_requests_only(pick) for pick in picks]
    memory, room = Memory(), REMEMBERED_PICKS
    for some in [picks, *(one.picks for one in Memory.FromString(record).selections)][:REMEMBERED_SELECTIONS]:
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
    for field in ("answer", "signals", "follows", "causes"):
        copy.ClearField(field)
    return copy


def _path_features(path: Path) -> set[Hashable]:
    features: set[Hashable] = {("length", path.length_class), *(("tool", tool) for tool in path.tools)}
    if path.tool_error:
        features |= {"error", *(("error", tool) for tool in path.tools)}
    return features


class PathCoverage:
    """Which candidates have a tool, failing tool or length that no pick has yet."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        by_path: defaultdict[bytes, list[int]] = defaultdict(list)
        for index, candidate in enumerate(candidates):
            by_path[candidate.path.SerializeToString()].append(index)
        self._members = list(by_path.values())
        self._uncovered = [_path_features(Path.FromString(path)) for path in by_path]
        self._paths_with: defaultdict[Hashable, list[int]] = defaultdict(list)
        self.new = np.ones(len(candidates), bool)
        """For each candidate, whether it has a feature that no pick has."""
        for number, features in enumerate(self._uncovered):
            for feature in features:
                self._paths_with[feature].append(number)

    def cover(self, path: Path) -> None:
        for feature in _path_features(path):
            for number in self._paths_with.pop(feature, ()):
                self._uncovered[number].remove(feature)
                self.new[self._members[number]] = bool(self._uncovered[number])


class Novelty:
    """How much of each candidate is in words that no other request or pick has, as in a new topic."""

    def __init__(self, candidates: Sequence[Candidate], words: HashRows, vocabulary: Vocabulary) -> None:
        # A request's own copies do not make its words familiar, and mash is not novel.
        copies = vocabulary.repeats.of(np.array([c.wording for c in candidates], np.uint32))
        counts = np.maximum(vocabulary.words.of(words.hashes) - copies[words.owners], 0) + 1
        spelt = np.array([c.spelling > TUNING.misspelt for c in candidates])
        parts = vocabulary.novelty(words, counts) * spelt[words.owners]
        order = words.hashes.argsort()
        self._hashes, self._owners, self._parts = words.hashes[order], words.owners[order], parts[order]
        self.left = words.sum(parts)
        """For each candidate, from 0 to 1."""

    def cover(self, hashes: Hashes, strength: float) -> None:
        """Take the novelty out of the words of a pick."""
        starts = self._hashes.searchsorted(hashes)
        places = spread(starts, self._hashes.searchsorted(hashes, "right") - starts)
        covered = self._parts[places] * strength
        self._parts[places] -= covered
        self.left -= np.bincount(self._owners[places], covered, len(self.left))


# A signature has fewer values among very many candidates, since the work grows with their square.
_PERMUTATIONS, _FEW_PERMUTATIONS, _MANY_CANDIDATES = 240, 64, 4000
# The most similarities to landmarks that are kept, at four bytes each.
_LANDMARK_PAIRS = 6_000_000
# Requests are called alike when they share half of their words' weight.
_ALIKE = 0.5
# Penalties that outweigh any distance.
_REPEAT, _JUNK = 100, 200


class _Capped:
    """A class of candidates that would take all the picks, if it were not held to a share of them."""

    def __init__(self, members: Flags, picks: int, share: float) -> None:
        self._members = members
        self._left = max(1, round(picks * share))
        self.over = np.zeros_like(members)
        """For each candidate, whether it is a member and the share is spent."""

    def spend(self, pick: int) -> None:
        self._left -= int(self._members[pick])
        if self._left == 0:
            self.over = self._members


class Ranking:
    """The candidates' distances to the picks so far, brought up to date as each pick is taken."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        vocabulary: Vocabulary,
        reference: Sequence[Candidate] = (),
        remembered: Sequence[Remembered] = (),
        min_distance: float = 0,
    ) -> None:
        """With a `min_distance`, junk and whatever is nearer than that to a pick are ruled out."""
        count = len(candidates)
        self.turns = [*candidates, *reference, *(old.pick for old in remembered)]
        self._candidates, self._reference = slice(count), slice(count, count + len(reference))
        permutations = _PERMUTATIONS if count <= _MANY_CANDIDATES else _FEW_PERMUTATIONS
        self._space = Space(self.turns, vocabulary, permutations)
        # Without a reference sample this is a pool being thinned, for which plain similarity is enough.
        room = max(0, _LANDMARK_PAIRS // len(self.turns) - len(reference)) if reference else 0
        self._knn = KnnSimilarity(self._space, self._candidates, np.r_[: min(count, room), self._reference])
        self._nearness = np.zeros(count, np.float32)
        self._paths = PathCoverage(candidates)
        self._fingerprints = np.array([c.fingerprint for c in candidates], np.uint64)
        self._closeness = np.zeros(count, np.float32)
        self._nearest = np.full(count, -1)
        self._measured, self._min_distance = False, min_distance

        words = HashRows.unpack([c.words for c in candidates])
        self.flags = flag_junk(candidates, words, vocabulary)
        self.repeats = np.isin(
            self._fingerprints, np.array([o.pick.fingerprint for o in remembered], np.uint64)
        )
        copies = vocabulary.repeats.of(np.array([c.request for c in candidates], np.uint32))
        self._popularity = 1 + TUNING.copies_weight * np.log(copies)
        self._base_score = -1.0 * (_REPEAT * self.repeats + _JUNK * self.flags.junk)
        self.available = ~self.flags.junk
        """For each candidate, whether it is neither junk, taken nor ruled out."""
        self._drop(self.flags.junk & bool(min_distance))
        self._novelty = Novelty(candidates, words, vocabulary)
        self._errors = np.array([c.path.tool_error for c in candidates])
        self._error_rate = sum(turn.path.tool_error for turn in reference) / max(1, len(reference))
        for index, old in enumerate(remembered, self._reference.stop):
            self._measure_from(index, old.strength)

    def distance(self, index: int) -> float | None:
        """A candidate's distance to the nearest pick so far, if there is any."""
        return float(self._distances(index)) if self._measured else None

    def nearest(self, index: int) -> bytes:
        return self.turns[self._nearest[index]].turn_id if self._nearest[index] >= 0 else b""

    def rule_out(self, fingerprints: Collection[int]) -> None:
        self._drop(np.isin(self._fingerprints, np.array(list(fingerprints), np.uint64)))

    def take(self, index: int) -> None:
        """Make a candidate a pick, and rule out its exact duplicates."""
        self._drop(self._fingerprints == self._fingerprints[index])
        self._paths.cover(self.turns[index].path)
        self._measure_from(index, 1)

    def farthest(self, count: int, *, only_new: bool = False) -> Iterator[tuple[int, Reason]]:
        """The next picks. Each is taken only when the next is asked for, so its distance can be read.

        `only_new` leaves out junk and near copies of picks, even if places then stay empty.
        """
        outliers = _Capped(self.flags.outlier, count, TUNING.outlier_share)
        errors = _Capped(self._errors, count, max(TUNING.error_share, self._error_rate))
        new_paths = max(1, int(count * TUNING.path_share))
        for place in range(count):
            over = outliers.over | errors.over
            score = self._base_score - self._nearness * self._popularity - TUNING.over_share_penalty * over
            if place < count * TUNING.novelty_share:
                score += TUNING.novelty_bonus * self._novelty.left * ~over
            if only_new:
                score[self.flags.junk | self.repeats | (self._distances() < TUNING.near_copy)] = -np.inf
            plain = int(score.argmax())
            if score[plain] == -np.inf:
                return
            best = (
                int((score + TUNING.path_bonus * (self._paths.new & ~over)).argmax()) if new_paths else plain
            )
            new_paths -= best != plain
            yield best, self._reason(best, for_path=best != plain)
            self.take(best)
            outliers.spend(best)
            errors.spend(best)

    def shares(self, picks: Sequence[int]) -> Floats:
        """For each pick, the share of the other turns that are much like it, and nearest to it."""
        picked = {self.turns[index].turn_id for index in picks}
        others = np.array([turn.turn_id not in picked for turn in self.turns[self._reference]], bool)
        alike = np.array([self._space.similarity(index, self._reference)[others] for index in picks])
        owners = alike.argmax(axis=0)[alike.max(axis=0) >= _ALIKE]
        return np.bincount(owners, minlength=len(picks)) / max(1, int(others.sum()))

    def _drop(self, out: Flags) -> None:
        self._base_score[out], self.available[out] = -np.inf, False

    def _distances(self, among: int | slice = slice(None)) -> Floats:
        """Rounded here, so that the distance in a decision is the one that it was made by."""
        distances: Floats = np.round(1 - self._closeness[among].astype(np.float64), 3)
        return distances

    def _reason(self, index: int, *, for_path: bool) -> Reason:
        if self.flags.junk[index]:
            return Reason.JUNK_FILL
        if self.repeats[index]:
            return Reason.REPEAT_FILL
        return Reason.NEW_PATH if for_path else Reason.FARTHEST

    def _measure_from(self, index: int, strength: float) -> None:
        alike = self._space.similarity(index, self._candidates)
        np.maximum(self._nearness, strength * self._knn.of(index, alike), out=self._nearness)
        self._novelty.cover(np.frombuffer(self.turns[index].words, STORED_HASH), strength)
        alike *= strength
        self._nearest[alike > self._closeness] = index
        np.maximum(self._closeness, alike, out=self._closeness)
        self._measured = True
        if self._min_distance:
            self._drop(self._distances() < self._min_distance)
