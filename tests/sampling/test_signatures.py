import numpy as np
import pytest
from datasketch import MinHash
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_eval_forwarder.sampling.rows import Rows
from otel_eval_forwarder.sampling.signatures import minhash, sign, similarity


def rows_of(sets):
    return Rows.unpack([np.array(list(one), "<u4").tobytes() for one in sets])


@settings(max_examples=50)
@given(
    st.lists(st.sets(st.integers(0, 2**32 - 1), min_size=1, max_size=40), min_size=1, max_size=6),
    st.sampled_from([1, 17, 64, 240]),
)
def test_a_batch_of_signatures_equals_datasketchs(sets, permutations):
    theirs = MinHash.bulk(map(list, sets), num_perm=permutations, hashfunc=int)
    assert minhash(rows_of(sets), permutations).T.tolist() == [one.hashvalues.tolist() for one in theirs]


@pytest.mark.parametrize(("shared_weight", "expected"), [(1, 1 / 3), (0.25, 1 / 9), (0, 0)])
def test_similarity_estimates_the_weighted_jaccard_index(shared_weight, expected):
    rows = rows_of([range(40), range(20, 60)])
    weights = np.where((rows.hashes >= 20) & (rows.hashes < 40), shared_weight, 1.0)
    signatures = sign(rows, weights, 240)
    itself, other = similarity(signatures, signatures[:, 0])
    assert itself == pytest.approx(1)
    assert other == pytest.approx(expected, abs=0.07)
