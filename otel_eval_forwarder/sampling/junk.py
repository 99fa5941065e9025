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
from otel_eval_forwarder.sampling.vocabulary import Vocabulary

MISSPELT = -0.3
"""Real words score about 1, and random letters about -1."""

_BOILERPLATE = 0.8
# Fewer other requests than this can't show what is boilerplate, or what is unheard of.
_EVIDENCE = 20
# So many shared words are no accident, however long the text.
_SHARED_ENOUGH = 4
# What is sent so many times is meant, however odd it looks.
_MEANT = 3


@dataclass(frozen=True)
class Suspicion:
    junk: Flags
    stranger: Flags
    """Several words, hardly any of them shared: a new language, or junk that is spelt like one."""


def suspect(candidates: Sequence[Candidate], words: Rows, vocabulary: Vocabulary) -> Suspicion:
    copies = vocabulary.repeats.of(np.array([c.wording for c in candidates], np.uint32))
    spelling = np.array([c.spelling for c in candidates])
    answers = np.array([bool(c.context) for c in candidates], bool)

    others = vocabulary.traces - copies
    sharers = vocabulary.words.of(words.hashes) - copies[words.owners]
    own = ~is_symbol(words.hashes) & (sharers < _BOILERPLATE * np.maximum(others, _EVIDENCE)[words.owners])
    length = words.sum(own)
    shared = words.sum(own & (sharers > 0.1))
    familiar = words.sum(own & (sharers >= max(2, vocabulary.traces / 1000)))

    mash = (spelling < MISSPELT) & (2 * familiar < length) & (copies < _MEANT)
    unheard_of = (2 * shared < length) & (shared < _SHARED_ENOUGH) & (others >= _EVIDENCE)
    # In a conversation, a bare number or name is an answer.
    scrap = ((length == 0) | (unheard_of & (length < 3) & (copies < _MEANT))) & ~answers
    junk = mash | scrap
    return Suspicion(junk, unheard_of & ~junk & ~answers)
