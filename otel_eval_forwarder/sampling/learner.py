"""Learns from an agent's verdicts which of its turns are likely to fail: one ridge regression.

The features are three *channels* of hashes (the answer's words, the request's words, the tools) and some
numbers. Before any verdict, only the warnings and an odd answer count. Once a turn has failed, a rare or long
request and an answer with many figures start as mildly suspicious too. The regression is fitted anew from the
judged turns each time, so it is the same on every replica, and an erased turn leaves no trace in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.hashes import Floats, Hashes, HashRows, pack_hashes
from otel_eval_forwarder.sampling.reasons import Feature
from otel_eval_forwarder.sampling.tuning import TUNING
from otel_eval_forwarder.turns.summary import Summary

MOST_LABELLED = 1000
"""The newest judged turns of an agent that are learned from. A fit's work grows with their cube."""
CHANNELS = (Feature.ANSWER_WORDS, Feature.REQUEST_WORDS, Feature.TOOLS)
# A `Screen` keeps this many of each channel's words, those with the largest weights: 16 KiB.
_GATE_WORDS = 2048
# A warning is rare, so its own standard deviation would make it weigh more than any word.
_WARNING_SPREAD = 1 / 3
_DIFFICULTY = (Feature.RARE_REQUEST, Feature.REQUEST_LENGTH, Feature.FIGURES)


WARNINGS = (Feature.TOOL_ERROR, Feature.LOOPS, Feature.CUT_OFF, Feature.REPEATED)
"""Signals from 0 to 1 that are suspicious before any verdict."""
SIZES = (Feature.LATENCY, Feature.STEPS, Feature.REQUEST_LENGTH, Feature.ANSWER_LENGTH, Feature.FIGURES)
"""Signals kept as logarithms. Only verdicts can say whether more or less is worse."""
SIGNALS = WARNINGS + SIZES
"""What a turn shows apart from its words, in the order in which a candidate stores it."""

_WARNINGS_OF = attrgetter("tool_error", "loops", "cut_off", "repeated")


def warnings_of(summaries: Sequence[Summary]) -> Floats:
    """A matrix with a row for each turn, and a column for each of WARNINGS."""
    values = np.fromiter(chain.from_iterable(map(_WARNINGS_OF, summaries)), np.float32)
    return values.reshape(-1, len(WARNINGS)).clip(max=1)


def signals_of(summaries: Sequence[Summary]) -> Floats:
    sizes = [(s.latency, s.steps, len(s.user_text), len(s.answer), _figures(s.answer)) for s in summaries]
    return np.hstack([warnings_of(summaries), np.log1p(sizes, dtype=np.float32)])


def _figures(text: str) -> float:
    """Digits in each hundred bytes."""
    encoded = text.encode("utf-8", "surrogatepass")
    return 100 * (len(encoded) - len(encoded.translate(None, b"0123456789"))) / (len(encoded) or 1)


class Labelled(NamedTuple):
    turn: Candidate
    failed: float
    """The share of evaluators that failed the turn, so that one that fails everything hides no other."""


@dataclass(frozen=True)
class FeatureTable:
    hashes: list[Hashes]
    """For each channel, the hash of each column of its matrix."""
    idf: list[Floats]
    words: list[csr_array]
    """For each channel, a row for each turn."""
    numbers: dict[Feature, Floats]

    def first(self, count: int) -> "FeatureTable":
        numbers = {cause: values[:count] for cause, values in self.numbers.items()}
        return FeatureTable(self.hashes, self.idf, [matrix[:count] for matrix in self.words], numbers)


@dataclass(frozen=True)
class Fit:
    mean: float
    words: list[Floats]
    """For each channel, the weight of each column."""
    numbers: dict[Feature, tuple[float, float]]
    """Each number's weight, and the value at which it adds nothing."""

    def contributions(self, features: FeatureTable) -> dict[Feature, Floats]:
        """What each cause adds to each turn's score, over the mean."""
        by_words = zip(CHANNELS, features.words, self.words, strict=True)
        return {cause: matrix @ weights for cause, matrix, weights in by_words} | {
            cause: weight * (features.numbers[cause] - usual)
            for cause, (weight, usual) in self.numbers.items()
        }


def features_of(turns: Sequence[Candidate]) -> FeatureTable:
    tools = [pack_hashes(turn.path.tools) for turn in turns]
    signals = np.array([turn.signals or np.zeros(len(SIGNALS)) for turn in turns], np.float32)
    features = FeatureTable([], [], [], dict(zip(SIGNALS, signals.T, strict=True)))
    for packed in ([turn.answer for turn in turns], [turn.words for turn in turns], tools):
        rows = HashRows.unpack(packed)
        hashes, columns, counts = np.unique(rows.hashes, return_inverse=True, return_counts=True)
        # The square root, since a rare word tells more but gets few verdicts.
        idf = np.sqrt(1 - np.log(counts) / np.log(len(turns) + 1), dtype=np.float32)
        values = idf[columns] * _scale(rows)[rows.owners]
        features.hashes.append(hashes)
        features.idf.append(idf)
        features.words.append(csr_array((values, columns, rows.bounds()), (len(turns), len(hashes))))
    return features


def recency(count: int) -> Floats:
    """The weights of `count` verdicts, newest first."""
    return 0.5 ** (np.arange(count) / TUNING.half_life)


def fit(features: FeatureTable, failed: Floats) -> Fit:
    """`failed` labels the table's first rows, newest first. With no label, the fit is the prior."""
    count, causes = len(failed), list(features.numbers)
    values = np.array(list(features.numbers.values())).T
    centres = np.where([cause in WARNINGS for cause in causes], 0, values.mean(axis=0))
    # A number that hardly varies is not blown up to one that does.
    spreads = np.where([cause in WARNINGS for cause in causes], _WARNING_SPREAD, values.std(axis=0) + 0.02)
    numbers = ((values - centres) / spreads)[:count]
    wanted, recent = failed / (failed.max(initial=0) or 1), recency(count)
    mean = float(wanted @ recent / (recent.sum() or 1))
    # Where little fails, the numbers have little to explain, and a lone failure's words must stand out.
    priors = dict.fromkeys(WARNINGS, TUNING.warning_prior)
    priors |= dict.fromkeys(_DIFFICULTY, mean * TUNING.difficulty_prior)
    priors[Feature.ODD_ANSWER] = (mean if count else TUNING.assumed_failures) * TUNING.odd_answer_prior
    prior = np.array([priors.get(cause, 0) for cause in causes])
    numbers_weight = mean * TUNING.numbers_weight

    words = [matrix[:count] for matrix in features.words]
    gram = numbers_weight * numbers @ numbers.T + np.diag(TUNING.ridge / recent) + 1
    for weight, matrix in zip(TUNING.channel_weights, words, strict=True):
        gram += weight * (matrix @ matrix.T).toarray()
    dual = np.linalg.solve(gram, wanted - mean - numbers @ prior)
    weights = (prior + numbers_weight * dual @ numbers) / spreads
    return Fit(
        mean + dual.sum(),
        [weight * (matrix.T @ dual) for weight, matrix in zip(TUNING.channel_weights, words, strict=True)],
        {cause: (float(w), float(c)) for cause, w, c in zip(causes, weights, centres, strict=True)},
    )


class Screen:
    """The part of a fit that is cheap enough to try on every turn, so that pools keep likely failures."""

    def __init__(self, labelled: Sequence[Labelled] = ()) -> None:
        self._judged = np.array([one.turn.fingerprint for one in labelled], np.uint64)
        self._words: list[tuple[Hashes, Floats]] = []
        self._weights = np.full(len(WARNINGS), TUNING.warning_prior / _WARNING_SPREAD)
        self._centres = np.zeros(len(WARNINGS))
        if not any(one.failed for one in labelled):
            return
        features = features_of([one.turn for one in labelled])
        fitted = fit(features, np.array([one.failed for one in labelled]))
        self._weights, self._centres = np.array([fitted.numbers[cause] for cause in SIGNALS]).T
        for hashes, idf, weights in zip(features.hashes, features.idf, fitted.words, strict=True):
            kept = np.sort(np.argsort(-abs(idf * weights))[:_GATE_WORDS])
            self._words.append((hashes[kept], (idf * weights)[kept].astype(np.float32)))

    @property
    def reads_words(self) -> bool:
        return bool(self._words)

    def scores(self, fingerprints: Sequence[int], signals: Floats, channels: Sequence[HashRows]) -> Floats:
        """Above 0 for a turn that is likelier than usual to fail.

        Unless it `reads_words`, it takes the warnings alone for signals, and no channel.
        """
        scores: Floats = (signals - self._centres) @ self._weights
        for (hashes, weights), rows in zip(self._words, channels, strict=True):
            if len(hashes):
                places = hashes.searchsorted(rows.hashes).clip(max=len(hashes) - 1)
                scores += rows.sum(weights[places] * (hashes[places] == rows.hashes)) * _scale(rows)
        scores[np.isin(np.array(fingerprints, np.uint64), self._judged)] *= TUNING.repeat_discount
        return scores


def _scale(rows: HashRows) -> Floats:
    """For each row, the factor that makes a long text weigh as much as a short one."""
    scale: Floats = 1 / np.sqrt(np.diff(rows.bounds()).clip(min=1), dtype=np.float32)
    return scale
