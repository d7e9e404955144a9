"""Block matrices with their dense twins, for any back end."""

import numpy as np
from cases import assert_close, random_array
from hypothesis import strategies as st

from smm import BlockMatrix
from smm._core.checks import DTYPES

FEW, MANY = [5, 13, 5, 5, 13], [1, 2, 3, 7, 9, 16, 17, 25, 40]

axes = st.lists(st.sampled_from([1, 1, 1, 2, 5, 13, 47]), max_size=7)
densities, seeds = st.sampled_from([0, 0.2, 0.6, 1]), st.integers(0, 99)
dtypes = st.sampled_from(DTYPES)


def blocky(rows, columns, dtype="float64", density=0.5, seed=0, decades=0):
    """Return a dense matrix in which some blocks are zero, and the others differ in scale."""
    rng = np.random.default_rng(seed)
    grid = len(rows), len(columns)
    scales = (rng.random(grid) < density) * 10 ** -rng.uniform(0, decades, grid)
    dense = random_array(rng, (sum(rows), sum(columns)), dtype)
    return (dense * np.repeat(np.repeat(scales, rows, 0), columns, 1)).astype(dtype)


def matrix(backend, rows, columns, *arguments, **options):
    dense = blocky(rows, columns, *arguments, **options)
    return BlockMatrix.from_dense(dense, rows, columns, device=backend.name), dense


def eye(*sizes, dtype="float64"):
    return BlockMatrix.identity(sizes, dtype=dtype, device="cpu")


def norms_of(dense, rows, columns):
    strips = np.split(dense, np.cumsum(rows)[:-1])
    return np.array(
        [[np.linalg.norm(b) for b in np.split(s, np.cumsum(columns)[:-1], 1)] for s in strips]
    )


def assert_equals(found, expected, terms=1):
    assert found.shape == expected.shape
    assert_close(found.to_dense(), expected, terms)


def mask_of(A):
    """Return which elements of a matrix lie in its stored blocks."""
    grid = np.zeros((len(A.row_sizes), len(A.col_sizes)), bool)
    grid[np.repeat(np.arange(len(grid)), np.diff(A.indptr)), A.indices] = True
    return grid.repeat(A.row_sizes, 0).repeat(A.col_sizes, 1)
