"""Block patterns to time products on: from a file, or made from atoms in space."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import KDTree

from smm._core.checks import check_range
from smm._core.errors import SmmError, SmmValueError
from smm._core.integers import starts_of
from smm._distributed.partition import square_terms
from smm._matrix.conversions import block_rows_of
from smm._matrix.files import read_arrays
from smm._sparse.axis import checked_sizes, flat_integers
from smm._stacks.problem import make_problem

GENERATED = {"solid": (13, 26), "molecule": (5, 9, 14, 18, 23), "scattered": (23,)}
"""Each kind of generated pattern, with its usual block sizes."""

_BLOCKS_PER_ROW = 100
_DECADES = 6
"""How far the norms fall, from an atom's own block to the farthest that is kept."""
_FILLED_AT_ONCE = 4096


@dataclass(frozen=True)
class BlockPattern:
    """A square matrix in block CSR, with each block's Frobenius norm in place of its elements."""

    name: str
    sizes: NDArray[Any]
    indptr: NDArray[Any]
    indices: NDArray[Any]
    norms: NDArray[Any]

    @property
    def block_rows(self) -> NDArray[np.int64]:
        return block_rows_of(self.indptr, len(self.sizes), len(self.indices))

    @property
    def products(self) -> int:
        """The block products in this pattern times itself."""
        return int(np.diff(self.indptr)[self.indices].sum())

    def row_flops(self, dtype: str) -> NDArray[np.int64]:
        """Return each row's operations in them."""
        terms = square_terms(self.sizes, self.block_rows, self.indices).astype(np.int64)
        return terms * make_problem((1, 1, 1), dtype).flops

    def filled(self, dtype: str, seed: int) -> tuple[NDArray[Any], ...]:
        """Return the arguments of `from_blocks`, with random blocks that have these norms."""
        lengths = self.sizes[self.block_rows].astype(np.int64) * self.sizes[self.indices]
        offsets, rng = starts_of(lengths), np.random.default_rng(seed)
        data = np.empty(offsets[-1], dtype)
        for first in range(0, len(lengths), _FILLED_AT_ONCE):
            some = slice(first, first + _FILLED_AT_ONCE)
            starts = starts_of(lengths[some])
            part = data[offsets[first] :][: starts[-1]]
            reals = part.view(part.real.dtype)
            reals[:] = rng.uniform(-1, 1, len(reals))
            norms = np.sqrt(np.add.reduceat(np.abs(part) ** 2, starts[:-1]))
            part *= np.repeat(self.norms[some] / norms, lengths[some])
        return self.sizes, self.sizes, self.indptr, self.indices, data


def read_pattern(path: Path) -> BlockPattern:
    """Read an .npz file with block_sizes, indptr, indices and, optionally, norms."""
    arrays = read_arrays(path)
    try:
        sizes = checked_sizes("block_sizes", arrays["block_sizes"]).astype(np.int32)
        indptr, indices = (flat_integers(key, arrays[key]) for key in ("indptr", "indices"))
        check_range("indices[{}]", indices, 0, len(sizes) - 1, f"there are {len(sizes)} sizes")
        block_rows_of(indptr, len(sizes), len(indices))
    except KeyError as error:
        raise SmmValueError(
            f"{path} has no {error}; it needs block_sizes, indptr and indices"
        ) from None
    except SmmError as error:
        raise SmmValueError(f"{path}: {error}") from None
    norms = arrays.get("norms", np.ones(len(indices)))
    if (
        norms.shape != indices.shape
        or norms.dtype.kind not in "fiu"
        or not np.isfinite(norms).all()
    ):
        raise SmmValueError(f"{path}: norms must hold one finite number for each of the indices")
    if not len(indices):
        raise SmmValueError(f"{path} has no blocks, so there is nothing to time")
    return BlockPattern(path.name, sizes, indptr.astype(np.int64), indices.astype(np.int64), norms)


def generate_pattern(kind: str, rows: int, sizes: tuple[int, ...], seed: int) -> BlockPattern:
    """Return a pattern with about 100 blocks a row. Rows are in no helpful order."""
    rng, box = np.random.default_rng(seed), None
    if kind == "solid":  # A periodic cubic lattice, a little shaken.
        box = int(np.ceil(rows ** (1 / 3) - 1e-9))
        sites = np.indices((box,) * 3).reshape(3, -1).T[:rows]
        atoms, species = (sites + rng.normal(0, 0.1, sites.shape)) % box, sites.sum(axis=1)
    else:  # A chain that winds at random, and so has dense and thin parts.
        atoms, species = (
            np.cumsum(rng.normal(size=(rows, 3)), axis=0),
            rng.integers(2**30, size=rows),
        )
    order = rng.permutation(rows)
    tree, wanted = KDTree(atoms[order], boxsize=box), min(_BLOCKS_PER_ROW, rows)
    reach = float(np.median(tree.query(tree.data[:200], [wanted])[0])) * 1.0001 or 1.0
    pairs = tree.sparse_distance_matrix(tree, reach, output_type="ndarray")
    # Without locality, a row's neighbours have nothing in common.
    columns = rng.integers(rows, size=len(pairs)) if kind == "scattered" else pairs["j"]
    norms = 10 ** (-_DECADES * pairs["v"] / reach)
    matrix = sparse.csr_array((norms, (pairs["i"], columns)), (rows, rows))
    block_sizes = np.array(sizes, np.int32)[species[order] % len(sizes)]
    return BlockPattern(kind, block_sizes, matrix.indptr, matrix.indices, matrix.data)
