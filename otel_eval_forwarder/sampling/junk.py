"""Tells junk from requests, without hiding a new topic or language.

A word is *shared* when a differently worded request has it too. Boilerplate, which nearly all of them
have, is no evidence either way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.rows import Flags, Rows
from otel_eval_forwarder.sampling.tokens import is_symbol
from otel_eval_forwarder.sampling.tuning import TUNING
from otel_eval_forwarder.sampling.vocabulary import Vocabulary


@dataclass(frozen=True)
class JunkFlags:
    junk: Flags
    outlier: Flags
    """Several words, hardly any of them shared: a new language, or junk that is spelt like one."""


def flag_junk(candidates: Sequence[Candidate], words: Rows, vocabulary: Vocabulary) -> JunkFlags:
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
