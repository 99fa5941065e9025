"""Text in any script to hashed tokens, a batch at a time.

A token is the start of a word; two or three neighbouring characters, in a script that is written
without spaces; or a symbol such as an emoji. Whatever is joined to a digit is an ID and gives none.
"""

import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from otel_eval_forwarder.sampling.hashes import Flags, Floats, Hashes, Indices, mix, spread

# Words that agree this far are one token, which joins most inflections in most languages.
STEM = 6
# Past this a run of letters is an encoded blob or a held-down key.
_LONGEST_WORD = 40

_UNSEEN, _OTHER, _SYMBOL, _PAIRED, _TRIPLED, _JOINER, _DIGIT, _LETTER = range(8)
_JOINERS = "-_+/="  # They hold UUIDs, dates, paths and base64 together.
# Hiragana is left out, since it mostly spells grammar. A stretch of it makes one word.
_PAIRED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "KATAKANA", "HANGUL", "YI ")
_TRIPLED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")

# Each character's class is filled in when it first turns up: all of Unicode would take most of a second.
_CLASSES = np.zeros(sys.maxunicode + 1, np.uint8)
_PLACES = np.arange(STEM)[:, None]
_PLACE_FACTORS = (mix(np.arange(1, STEM + 1, dtype=np.uint32)) | 1)[:, None]


@dataclass(frozen=True)
class Tokens:
    """Every token of some texts, in no particular order."""

    hashes: Hashes
    owners: Indices
    """The index of each token's text."""
    starts: Indices
    lengths: Indices
    characters: Hashes
    """The code points that `starts` and `lengths` refer to."""


def is_symbol(hashes: Hashes) -> Flags:
    return (hashes & 1).astype(bool)


def tokenize(texts: Sequence[str]) -> Tokens:
    folded = [text.lower() if text.isascii() else _fold(text) for text in texts]
    joined = " " + " ".join(folded) + " " * STEM
    characters = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
    classes = _classify(characters)
    starts, lengths = _words(classes)
    if not joined.isascii():
        symbols = np.flatnonzero(classes == _SYMBOL)
        spans = [
            (starts, lengths),
            (symbols, np.ones_like(symbols)),
            _grams(classes == _PAIRED, 2),
            _grams(classes == _TRIPLED, 3),
        ]
        starts, lengths = map(np.concatenate, zip(*spans, strict=True))
    stems = characters.take(starts + _PLACES) * (lengths > _PLACES)
    hashes = mix((stems * _PLACE_FACTORS).sum(axis=0, dtype=np.uint32)) << 1 | (classes[starts] == _SYMBOL)
    ends = np.cumsum([len(text) + 1 for text in folded])
    return Tokens(hashes, ends.searchsorted(starts), starts, lengths, characters)


def _fold(text: str) -> str:
    # One character can unfold into eighteen.
    return unicodedata.normalize("NFKC", text).casefold()[: 2 * len(text) + STEM]


def _classify(characters: Hashes) -> NDArray[np.uint8]:
    classes = _CLASSES.take(characters)
    if not classes.all():
        for code in set(characters[classes == _UNSEEN].tolist()):
            _CLASSES[code] = _class_of(chr(code))
        classes = _CLASSES.take(characters)
    return classes


def _class_of(character: str) -> int:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if category[0] in "LM" and not name.startswith("VARIATION"):
        if name.startswith(_PAIRED_SCRIPTS):
            return _PAIRED
        return _TRIPLED if name.startswith(_TRIPLED_SCRIPTS) else _LETTER
    if category == "Nd":
        return _DIGIT
    if category == "So":
        return _SYMBOL
    return _JOINER if character in _JOINERS else _OTHER


def _stretches(flags: Flags) -> tuple[Indices, Indices]:
    """The starts and lengths of the stretches that are set. The first and last flags must not be."""
    edges = np.flatnonzero(flags[1:] != flags[:-1]) + 1
    return edges[::2], edges[1::2] - edges[::2]


def _words(classes: NDArray[np.uint8]) -> tuple[Indices, Indices]:
    letters, digits = classes == _LETTER, classes == _DIGIT
    if digits.any():
        starts, lengths = _stretches(classes >= _JOINER)
        ids = np.unique(starts.searchsorted(_stretches(digits)[0], "right") - 1)
        letters[spread(starts[ids], lengths[ids])] = False
    starts, lengths = _stretches(letters)
    keep = lengths <= _LONGEST_WORD
    return starts[keep], lengths[keep]


def _grams(flags: Flags, size: int) -> tuple[Indices, Indices]:
    """Every `size` neighbours within a run; a shorter run whole."""
    starts, lengths = _stretches(flags)
    grams = np.maximum(lengths - size + 1, 1)
    return spread(starts, grams), np.minimum(lengths, size).repeat(grams)


# Keyboard mash is told from new words by the pairs of letters in the agent's own traffic. Only a to z count,
# so another script never looks misspelt. Nor does any text before there is traffic to compare it with.
_ALPHABET = 26
PAIRS = _ALPHABET * _ALPHABET

# The start of a word says enough about it.
_LETTER_PLACES = np.arange(12)[:, None]
# Added to each count, so that a few words prove nothing.
_DOUBT = 2.0


def count_pairs(tokens: Tokens, among: Flags) -> Indices:
    return np.bincount(_pairs(tokens, among)[0], minlength=PAIRS)


def plausibility(tokens: Tokens, among: Flags, usual: Floats, texts: int) -> Floats:
    """For each text, the mean log of how much likelier its pairs are in usual words than at random."""
    pairs, owners = _pairs(tokens, among)
    evidence = np.log((usual + _DOUBT) / (usual.mean() + _DOUBT))
    # The added pairs of no evidence keep one abbreviation from deciding.
    return np.bincount(owners, evidence[pairs], texts) / (np.bincount(owners, minlength=texts) + 2)


def _pairs(tokens: Tokens, among: Flags) -> tuple[Indices, Indices]:
    letters = tokens.characters.take(tokens.starts[among] + _LETTER_PLACES, mode="clip") - np.uint32(ord("a"))
    counts = (letters < _ALPHABET) & (tokens.lengths[among] > _LETTER_PLACES)
    both = counts[:-1] & counts[1:]
    pairs = (letters[:-1] * _ALPHABET + letters[1:])[both].astype(np.intp)
    return pairs, tokens.owners[among][both.nonzero()[1]]
