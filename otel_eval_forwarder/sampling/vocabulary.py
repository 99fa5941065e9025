"""What is usual for one agent: its words, its spelling and its repeated requests; and so what is junk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Learned
from otel_eval_forwarder.sampling.hashes import STORED_FLOAT, Flags, Floats, HashCounter, Hashes, HashRows
from otel_eval_forwarder.sampling.tokens import PAIRS, is_symbol
from otel_eval_forwarder.sampling.tuning import TUNING


class Vocabulary:
    def __init__(self, learned: Sequence[Learned] = ()) -> None:
        """Starts as the sum of what one or many replicas learned."""
        self.turns = sum(one.turns for one in learned)
        self.words = HashCounter([one.words for one in learned])
        self.repeats = HashCounter([one.repeats for one in learned])
        tables = np.frombuffer(b"".join(one.letter_pairs for one in learned), STORED_FLOAT)
        self.letter_pairs = tables.reshape(-1, PAIRS).sum(axis=0)

    @property
    def nbytes(self) -> int:
        return 8 * (len(self.words) + len(self.repeats)) + 4 * PAIRS

    def rarity(self, counts: Floats) -> Floats:
        """From about 0 for what is in every turn to 1 for what is in a single one."""
        turns = max(self.turns, float(counts.max(initial=1))) + 1
        return 1 - np.log(counts) / math.log(turns)

    def novelty(self, words: HashRows, counts: Floats) -> Floats:
        """Each word's part in its text's novelty, which nears 1 when all its words are hardly ever seen."""
        rarity = self.rarity(counts) * ~is_symbol(words.hashes)
        parts: Floats = np.square(np.square(rarity)) / (words.sum(rarity) + 1)[words.owners]
        return parts

    def relearn(self, candidates: Sequence[Candidate]) -> None:
        """After a crash that left no counts, the candidates at least show the boilerplate."""
        self.turns += len(candidates)
        self.words.add(_words(candidates))
        self.repeats.add(_repeats(candidates))

    def fade(self) -> None:
        self.turns *= TUNING.counts_fade
        self.words.fade(TUNING.counts_fade)
        self.repeats.fade(TUNING.counts_fade)
        self.letter_pairs *= TUNING.counts_fade

    def limit(self, size: int) -> None:
        self.words.limit(size)
        self.repeats.limit(size // 2)

    def record(self) -> Learned:
        return Learned(
            turns=self.turns,
            words=self.words.record(),
            repeats=self.repeats.record(),
            letter_pairs=self.letter_pairs.astype(STORED_FLOAT).tobytes(),
        )

    def extract(self, candidates: Sequence[Candidate], commonest: int) -> Learned:
        """The counts that bear on these candidates, and the highest, which bear on other replicas'."""
        return Learned(
            turns=self.turns,
            words=self.words.extract(_words(candidates), commonest),
            repeats=self.repeats.extract(_repeats(candidates), commonest),
        )


def _words(candidates: Sequence[Candidate]) -> Hashes:
    return HashRows.unpack([candidate.words + candidate.context for candidate in candidates]).hashes


def _repeats(candidates: Sequence[Candidate]) -> Hashes:
    return np.array([(candidate.wording, candidate.request) for candidate in candidates], np.uint32).ravel()


@dataclass(frozen=True)
class JunkFlags:
    junk: Flags
    outlier: Flags
    """Several words, hardly any of them shared: a new language, or junk that is spelt like one."""


def flag_junk(candidates: Sequence[Candidate], words: HashRows, vocabulary: Vocabulary) -> JunkFlags:
    """Tell junk from requests, without hiding a new topic or language.

    Junk is spelt unlike the agent's usual words, has no word of its own (a bare ID, a number), or is one or
    two words that nobody else used. A word is *shared* when a differently worded request has it too.
    Boilerplate, which nearly all requests have, is no evidence either way.
    """
    copies = vocabulary.repeats.of(np.array([c.wording for c in candidates], np.uint32))
    spelling = np.array([c.spelling for c in candidates])
    answers = np.array([bool(c.context) for c in candidates], bool)

    others = vocabulary.turns - copies
    sharers = vocabulary.words.of(words.hashes) - copies[words.owners]
    own = ~is_symbol(words.hashes) & (
        sharers < TUNING.boilerplate * np.maximum(others, TUNING.least_evidence)[words.owners]
    )
    length = words.sum(own)
    shared = words.sum(own & (sharers > 0.1))
    familiar = words.sum(own & (sharers >= max(2, vocabulary.turns / 1000)))

    mash = (spelling < TUNING.misspelt) & (2 * familiar < length) & (copies < TUNING.meant_copies)
    unheard_of = (2 * shared < length) & (shared < TUNING.shared_enough) & (others >= TUNING.least_evidence)
    # In a conversation, a bare number or name is an answer.
    scrap = ((length == 0) | (unheard_of & (length < 3) & (copies < TUNING.meant_copies))) & ~answers
    junk = mash | scrap
    return JunkFlags(junk, unheard_of & ~junk & ~answers)
