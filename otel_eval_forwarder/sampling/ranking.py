"""Farthest-first: again and again, take the candidate that is farthest from all those taken.

Distance alone ties at 1 for most candidates, and favours the shortest and the oddest. So a candidate's
score is its distance plus the adjustments below, which are in the same unit.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.allowance import Allowance
from otel_eval_forwarder.sampling.coverage import Coverage
from otel_eval_forwarder.sampling.junk import suspect
from otel_eval_forwarder.sampling.kinship import Kinship
from otel_eval_forwarder.sampling.memory import Remembered
from otel_eval_forwarder.sampling.novelty import Novelty
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.sampling.rows import Floats, Rows
from otel_eval_forwarder.sampling.space import Space
from otel_eval_forwarder.sampling.traits import Traits
from otel_eval_forwarder.sampling.vocabulary import Vocabulary

# For each factor of e in a text's words, up to a sentence's worth: a longer text is far for better reasons.
_LENGTH, _SENTENCE = 0.08, 14
# For each factor of e in a request's copies, its kinship with a pick counts for this much more.
_COPIES = 0.25
# For having only words that picks already have.
_COVERED = 0.3
# A signature's values; fewer among very many candidates, since the work grows with their square.
_PERMUTATIONS, _FEW_PERMUTATIONS, _MANY_CANDIDATES = 240, 64, 4000
# Candidates are landmarks as far as this many similarities allow, at four bytes each.
_LANDMARK_PAIRS = 6_000_000
# For having only words that no other request has, in this share of the picks: it finds new topics.
_NOVEL, _NOVEL_SHARE = 3.0, 0.45
# The share of the picks that a new path may decide.
_PATH_SHARE = 0.4
# Strangers and tool errors always stand out. Past these shares of the picks, they are held back by so much.
_STRANGER_SHARE, _ERROR_SHARE, _WAITING = 0.04, 0.25, 0.8
# Repeats of earlier picks come after all other requests, and junk after them.
_REPEAT, _JUNK = 100, 200


class Ranking:
    def __init__(
        self,
        candidates: Sequence[Candidate],
        vocabulary: Vocabulary,
        witnesses: Sequence[Candidate] = (),
        remembered: Sequence[Remembered] = (),
    ) -> None:
        count = len(candidates)
        self.traces = [*candidates, *witnesses, *(old.pick for old in remembered)]
        self._candidates, self._witnesses = slice(count), slice(count, count + len(witnesses))
        permutations = _PERMUTATIONS if count <= _MANY_CANDIDATES else _FEW_PERMUTATIONS
        self._space = Space(self.traces, vocabulary, permutations)
        # Without witnesses this is a pool being thinned, for which plain similarity is enough.
        room = max(0, _LANDMARK_PAIRS // len(self.traces) - len(witnesses)) if witnesses else 0
        self._kinship = Kinship(self._space, self._candidates, np.r_[: min(count, room), self._witnesses])
        self._coverage = Coverage(self._space.tokens, self._space.weights)
        self._nearness = np.zeros(count, np.float32)
        self._traits = Traits(candidates)
        self._fingerprints = np.array([c.fingerprint for c in candidates], np.uint64)
        self._closeness = np.zeros(count, np.float32)
        self._nearest = np.full(count, -1)
        self._measured = False

        words = Rows.unpack([c.words for c in candidates])
        self.suspicion = suspect(candidates, words, vocabulary)
        self._repeats = np.isin(
            self._fingerprints, np.array([o.pick.fingerprint for o in remembered], np.uint64)
        )
        copies = vocabulary.repeats.of(np.array([c.request for c in candidates], np.uint32))
        self._popularity = 1 + _COPIES * np.log(copies)
        counts = vocabulary.words.of(words.hashes)
        length = words.sum(counts < 0.5 * vocabulary.traces) + [len(c.context) / 16 for c in candidates]
        self._merit = _LENGTH * np.log(length.clip(1, _SENTENCE))
        self._merit -= _REPEAT * self._repeats + _JUNK * self.suspicion.junk
        self._novelty = Novelty(candidates, witnesses, vocabulary)
        self._errors = np.array([c.path.tool_error for c in candidates])
        self._error_rate = sum(w.path.tool_error for w in witnesses) / max(1, len(witnesses))
        for index, old in enumerate(remembered, self._witnesses.stop):
            self._approach(index, old.strength)

    def distance(self, index: int) -> float | None:
        """To the nearest pick so far, if there is any."""
        return float(self._distances(index)) if self._measured else None

    def nearest(self, index: int) -> bytes:
        return self.traces[self._nearest[index]].turn_id if self._nearest[index] >= 0 else b""

    def rule_out(self, fingerprints: Collection[int]) -> None:
        self._merit[np.isin(self._fingerprints, np.array(list(fingerprints), np.uint64))] = -np.inf

    def take(self, index: int) -> None:
        """Its exact duplicates are out of the running too."""
        self._merit[self._fingerprints == self._fingerprints[index]] = -np.inf
        self._traits.cover(self.traces[index].path)
        self._approach(index, 1)

    def farthest(self, count: int, min_distance: float = 0) -> Iterator[tuple[int, Reason]]:
        """Each is taken when the next is asked for, so its distance can be read first."""
        strangers = Allowance(self.suspicion.stranger, count, _STRANGER_SHARE)
        errors = Allowance(self._errors, count, max(_ERROR_SHARE, self._error_rate))
        new_paths = max(1, int(count * _PATH_SHARE))
        if min_distance:
            self._merit[self.suspicion.junk] = -np.inf
        for place in range(count):
            waiting = strangers.waiting | errors.waiting
            score = (
                self._merit
                - self._nearness * self._popularity
                - _COVERED * self._coverage.share[self._candidates]
                - _WAITING * waiting
            )
            if place < count * _NOVEL_SHARE * self._novelty.trust:
                score += _NOVEL * self._novelty.left * ~waiting
            if min_distance:
                score[self._distances() < min_distance] = -np.inf
            plain = int(score.argmax())
            if score[plain] == -np.inf:
                return
            best = int((score + self._traits.bonus * ~waiting).argmax()) if new_paths else plain
            new_paths -= best != plain
            yield best, self._reason(best, for_path=best != plain)
            self.take(best)
            strangers.spend(best)
            errors.spend(best)

    def shares(self, picks: Sequence[int]) -> Floats:
        """For each pick, the share of the witnesses that are nearer to it than to any other."""
        best = np.zeros(self._witnesses.stop - self._witnesses.start)
        owners = np.arange(len(best)) % len(picks)  # Those that are like no pick are dealt out evenly.
        for place, index in enumerate(picks):
            alike = self._space.similarity(index, self._witnesses)
            owners[alike > best] = place
            best = np.maximum(best, alike)
        return np.bincount(owners, minlength=len(picks)) / max(1, len(best))

    def _distances(self, among: int | slice = slice(None)) -> Floats:
        """Rounded here, so that the distance in a decision is the one that it was made by."""
        distances: Floats = np.round(1 - self._closeness[among].astype(np.float64), 3)
        return distances

    def _reason(self, index: int, *, for_path: bool) -> Reason:
        if self.suspicion.junk[index]:
            return Reason.JUNK_FILL
        if self._repeats[index]:
            return Reason.REPEAT_FILL
        return Reason.NEW_PATH if for_path else Reason.FARTHEST

    def _approach(self, index: int, strength: float) -> None:
        alike = self._space.similarity(index, self._candidates)
        np.maximum(self._nearness, strength * self._kinship.of(index, alike), out=self._nearness)
        self._coverage.cover(self._space.tokens_of(index), strength)
        self._novelty.cover(self._space.tokens_of(index), strength)
        alike *= strength
        self._nearest[alike > self._closeness] = index
        np.maximum(self._closeness, alike, out=self._closeness)
        self._measured = True
