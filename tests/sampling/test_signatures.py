import numpy as np
import pytest

from otel_eval_forwarder.sampling.hashes import HashRows
from otel_eval_forwarder.sampling.similarity import sign, similarity


def rows_of(sets):
    return HashRows.unpack([np.array(list(one), "<u4").tobytes() for one in sets])


@pytest.mark.parametrize("permutations", [1, 255, 256, 1000])
def test_equal_sets_are_wholly_alike_at_any_number_of_permutations(permutations):
    signatures = sign(rows_of([range(9), range(9)]), np.ones(18), permutations)
    assert similarity(signatures, signatures[:, 0]) == pytest.approx([1, 1])


@pytest.mark.parametrize(("shared_weight", "expected"), [(1, 1 / 3), (0.25, 1 / 9), (0, 0)])
def test_similarity_estimates_the_weighted_jaccard_index(shared_weight, expected):
    rows = rows_of([range(40), range(20, 60)])
    weights = np.where((rows.hashes >= 20) & (rows.hashes < 40), shared_weight, 1.0)
    signatures = sign(rows, weights, 240)
    itself, other = similarity(signatures, signatures[:, 0])
    assert itself == pytest.approx(1)
    assert other == pytest.approx(expected, abs=0.07)
