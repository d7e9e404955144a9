"""Conversions of block matrices need little more memory than their data, and scalars must fit."""

import tracemalloc

import numpy as np
import pytest
from matrices import MANY, blocky
from scipy import sparse

import smm
from smm import BlockMatrix


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ragged_scipy_conversions_stay_near_the_size_of_the_data():
    sizes = MANY * 16
    dense = blocky(sizes, sizes)
    given = sparse.csr_array(dense)
    A, peak = peak_of(lambda: BlockMatrix.from_scipy(given, sizes, device="cpu"))
    assert peak < 2.2 * given.data.nbytes
    np.testing.assert_array_equal(A.to_dense(), dense)
    found, peak = peak_of(A.to_scipy)
    assert peak < 2.2 * given.data.nbytes
    assert found.has_canonical_format
    np.testing.assert_array_equal(found.toarray(), dense)


@pytest.mark.parametrize(("dtype", "large"), [("float32", -1e39), ("complex64", 1 + 1e39j)])
def test_a_scalar_that_single_precision_makes_infinite_is_refused(dtype, large):
    A = BlockMatrix.identity([2], dtype=dtype, device="cpu")
    for call in (
        lambda: large * A,
        lambda: A / (1 / large),
        lambda: smm.matmul(A, A, alpha=large),
        lambda: smm.matmul(A, A, beta=large, out=A),
        lambda: smm.plan_matmul(A, A)(A, A, alpha=large),
    ):
        with pytest.raises(ValueError, match=f"beyond the range of {dtype}"):
            call()
    assert (large / 10 * A).trace() == pytest.approx(large / 5)
