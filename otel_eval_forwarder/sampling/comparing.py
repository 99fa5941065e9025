"""The learner's numbers that come from comparing a turn with the rest of the traffic."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.learner import FeatureTable
from otel_eval_forwarder.sampling.rows import Floats, Hashes
from otel_eval_forwarder.sampling.signals import Feature
from otel_eval_forwarder.sampling.tuning import TUNING

# Turns are compared with all others so many at a time, which keeps the working arrays small.
_BLOCK = 256


def unit_rows(matrix: csr_array, weights: Floats) -> csr_array:
    """With its columns weighed, so that the product of two rows is their cosine."""
    unit = matrix.copy()
    unit.data *= weights[unit.indices]
    unit.data /= np.sqrt(unit.power(2).sum(axis=1)).repeat(np.diff(matrix.indptr))
    return unit


def nearest(
    rows: csr_array,
    others: csr_array,
    keys: tuple[Hashes, Hashes] | None = None,
    count: int = TUNING.neighbours,
) -> csr_array:
    """Each row's similarity to its nearest neighbours among the others, bar those with its own key."""
    columns, count, blocks = others.T.tocsr(), min(count, others.shape[0]), []
    for start in range(0, rows.shape[0], _BLOCK):
        alike = (rows[start : start + _BLOCK] @ columns).toarray()
        if keys:
            alike *= keys[0][start : start + len(alike), None] != keys[1]
        places = np.argpartition(-alike, count - 1)[:, :count]
        values, bounds = np.take_along_axis(alike, places, axis=1), np.arange(0, places.size + 1, count)
        blocks.append(csr_array((values.ravel(), places.ravel(), bounds), alike.shape))
    return vstack(blocks, format="csr")


def comparisons(
    turns: Sequence[Candidate],
    features: FeatureTable,
    requests: csr_array,
    answers: csr_array,
    count: int,
) -> dict[Feature, Floats]:
    """For the first `count` turns. The rest are only there to be compared with."""
    own_requests, own_answers = requests[:count], answers[:count]
    _, in_answers, in_requests = np.intersect1d(features.hashes[0], features.hashes[1], return_indices=True)
    wordings = np.array([turn.wording for turn in turns], np.uint32)
    others = np.unique(wordings, return_index=True)[1]
    neighbours = nearest(own_requests, requests[others], (wordings, wordings[others])).power(2)
    agreement, evidence = (neighbours @ answers[others] * own_answers).sum(axis=1), neighbours.sum(axis=1)
    # A request that is like no other is taken to be answered as usual.
    usual, doubt = agreement.sum() / (evidence.sum() or 1), TUNING.chance_similarity
    return {
        Feature.ODD_ANSWER: -np.sqrt((agreement + doubt * usual) / (evidence + doubt)),
        Feature.ECHO: np.sqrt((own_answers[:, in_answers] * own_requests[:, in_requests]).sum(axis=1)),
        Feature.RARE_REQUEST: -np.sqrt(own_requests @ requests.mean(axis=0)),
        Feature.RARE_ANSWER: -np.sqrt(own_answers @ answers.mean(axis=0)),
    }
