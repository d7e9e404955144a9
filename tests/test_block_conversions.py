"""Conversions to other block sizes and to SciPy keep every element, in little more memory."""

import tracemalloc

import numpy as np
import pytest
from cases import seeded
from hypothesis import given
from hypothesis import strategies as st
from matrices import MANY, axes, blocky, densities, dtypes, eye, mask_of, matrix, norms_of, seeds
from scipy import sparse

import smm
from smm import BlockMatrix
from smm._sparse import reblocking


def cut_anew(rng, extent):
    """Return block sizes that add up to an extent: one large, a few, or nearly all 1."""
    is_cut = rng.random(max(extent - 1, 0)) < rng.choice([0, 0.1, 0.8])
    return np.diff([0, *np.flatnonzero(is_cut) + 1, extent]).astype(int)[: extent and None]


def assert_covers(A, dense, stored):
    """A has the elements of a dense matrix, in exactly the blocks that reach into a mask."""
    np.testing.assert_array_equal(A.to_dense(), dense, strict=True)
    if dense.size:
        rows, columns = A.row_sizes, A.col_sizes
        reached = (norms_of(stored, rows, columns) > 0).repeat(rows, 0).repeat(columns, 1)
        np.testing.assert_array_equal(mask_of(A), reached)


@seeded(12)
@given(axes, axes, dtypes, densities, seeds)
def test_any_new_block_sizes(backend, pieces, rows, columns, dtype, density, seed):
    A, a = matrix(backend, rows, columns, dtype, density, seed)
    rng = np.random.default_rng(seed)
    sizes = [cut_anew(rng, extent) for extent in a.shape]
    for new in sizes, (sizes[0], columns), (rows, columns):
        found = A.reblock(*new)
        assert (list(found.row_sizes), list(found.col_sizes)) == tuple(map(list, new))
        assert_covers(found, a, mask_of(A))


@seeded(16)
@given(axes, axes, dtypes, st.sampled_from([0, 0.02, 1]), seeds)
def test_any_scipy_matrix(backend, pieces, rows, columns, dtype, density, seed):
    a = blocky(rows, columns, dtype, seed=seed)
    a[np.random.default_rng(seed).random(a.shape) >= density] = 0
    given = sparse.csr_array(a).asformat(("csr", "csc", "coo", "lil", "dok")[seed % 5])
    A = BlockMatrix.from_scipy(given, rows, columns, device=backend.name)
    assert_covers(A, a, a != 0)
    back = A.to_scipy()
    assert (back.nnz, back.has_canonical_format) == (mask_of(A).sum(), True)
    np.testing.assert_array_equal(back.toarray(), a, strict=True)


@pytest.mark.parametrize("sizes", [[2, 2], [1, 3]])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr"])
def test_repeats_add_up_whatever_scipys_flags_say_and_the_matrix_stays(backend, form, sizes):
    dense = np.kron([[1.0, 2], [3, 4]], np.ones((2, 2)))
    given = sparse.bsr_array(dense, blocksize=(2, 2)).asformat(form)
    given.sum_duplicates()
    indices = given.col if form == "coo" else given.indices
    indices[0] = indices[1]
    before, expected = indices.copy(), given.copy().tocoo().toarray()
    found = BlockMatrix.from_scipy(given, sizes, device=backend.name)
    np.testing.assert_array_equal(found.to_dense(), expected)
    np.testing.assert_array_equal(indices, before)


def test_a_stored_zero_makes_a_block():
    given = sparse.coo_array(([0.0], ([2], [0])), (3, 3))
    assert [(i, j) for i, j, _ in BlockMatrix.from_scipy(given, [1, 2]).blocks()] == [(1, 0)]


def test_columns_beyond_32_bits(backend):
    columns, places = [1, *[8192] * 2**19], np.array([0, 2**31 + 5, 2**32])
    given = sparse.csr_array(([1.0, 2, 3], places, [0, 3]), (1, 2**32 + 1))
    back = BlockMatrix.from_scipy(given, [1], columns, device=backend.name).to_scipy()
    assert (back.indices[back.data != 0].tolist(), back.data.sum()) == (places.tolist(), 6)


@pytest.mark.parametrize("change", [-1, 4])
@pytest.mark.parametrize(
    ("form", "name"),
    [("coo", "row"), ("coo", "col")]
    + [(form, name) for form in ("csr", "csc", "bsr") for name in ("indices", "indptr")],
)
def test_a_scipy_matrix_with_indices_out_of_range_is_refused(form, name, change):
    given = sparse.coo_array(([7.0], ([0], [0])), (4, 4)).asformat(form)
    getattr(given, name)[-1] += change * (1 + (name == "indptr"))
    for sizes in [2, 2], [1] * 4:
        with pytest.raises(smm.SmmError, match=rf"sparse\.{name}"):
            BlockMatrix.from_scipy(given, sizes, device="cpu")


def test_new_block_sizes_must_cover_the_matrix_and_stay_within_the_limit(monkeypatch):
    with pytest.raises(ValueError, match=r"shape \(3, 3\), but the block sizes add up to \(4, 4\)"):
        eye(3).reblock([2, 2])
    monkeypatch.setattr("smm._sparse.axis.MAX_INDEX", 8)
    monkeypatch.setattr(reblocking, "Search", None)
    with pytest.raises(ValueError, match="9 blocks, above the limit"):
        eye(3).reblock([1, 1, 1])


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
