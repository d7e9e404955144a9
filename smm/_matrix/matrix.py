"""The public block-sparse matrix."""

import math
import operator
import os
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smm._core.checks import check_switch
from smm._core.errors import SmmIndexError, SmmTypeError, SmmValueError, host_memory
from smm._devices.registry import named_device
from smm._matrix import assembly, conversions, files, scipy_formats
from smm._matrix.block_array import as_scalar, operation
from smm._matrix.dense import LEFT, times_dense, times_vector
from smm._matrix.operators import Matrix, checked_factors
from smm._matrix.placement import host_copy
from smm._sparse import flat, reductions
from smm._sparse.reblocking import reblocked
from smm._sparse.submatrices import submatrix
from smm._sparse.transposition import transposed
from smm._sparse.values import Values
from smm._spgemm.product import multiply


class BlockMatrix(Matrix):
    """A sparse matrix of dense blocks, whose block rows and columns each have their own size.

    It lives on one device. Build it with `from_dense`, `from_scipy`, `from_coo`, `from_blocks`,
    `identity` or `load`. Operations return new matrices; only the `out` of a product changes.
    """

    __module__ = "smm"  # Pickles hold this name.
    _kind = "BlockMatrix"

    def __init__(self, values: Values) -> None:
        if not isinstance(values, Values):
            raise SmmTypeError("build a BlockMatrix with from_dense, from_scipy or from_blocks")
        self._values = values

    @classmethod
    @host_memory()
    def from_dense(
        cls,
        dense: Any,
        row_sizes: ArrayLike,
        col_sizes: ArrayLike | None = None,
        *,
        eps: float = 0,
        device: str | None = None,
    ) -> Self:
        """Split a dense matrix into blocks. Those that are zero or below eps in norm are left out.

        `col_sizes` defaults to `row_sizes`. Without `device`, data on a GPU stays there, and host
        data goes to `$SMM_DEVICE`, else the GPU, else the CPU.
        """
        return cls(conversions.from_dense(dense, row_sizes, col_sizes, eps, device))

    @classmethod
    @host_memory()
    def from_scipy(
        cls,
        sparse: Any,
        row_sizes: ArrayLike | None = None,
        col_sizes: ArrayLike | None = None,
        *,
        device: str | None = None,
    ) -> Self:
        """Keep each block in which a SciPy matrix stores something. BSR brings its own sizes."""
        return cls(scipy_formats.from_scipy(sparse, row_sizes, col_sizes, device))

    @classmethod
    @host_memory()
    def from_blocks(
        cls,
        row_sizes: ArrayLike,
        col_sizes: ArrayLike,
        indptr: ArrayLike,
        indices: ArrayLike,
        data: Any,
        *,
        device: str | None = None,
    ) -> Self:
        """Copy block CSR. `data` is flat: the row-major blocks in the order of `indices`."""
        return cls(conversions.from_blocks(row_sizes, col_sizes, indptr, indices, data, device))

    @classmethod
    @host_memory()
    def from_coo(
        cls,
        row_sizes: ArrayLike,
        col_sizes: ArrayLike,
        rows: ArrayLike,
        cols: ArrayLike,
        blocks: Any,
        *,
        device: str | None = None,
    ) -> Self:
        """Put `blocks[i]` into block row `rows[i]` and block column `cols[i]`. Repeats add up.

        `blocks` is a list of arrays, or their flat data on either side.
        """
        return cls(assembly.from_coo(row_sizes, col_sizes, rows, cols, blocks, device))

    @classmethod
    @host_memory()
    def identity(
        cls, sizes: ArrayLike, *, dtype: DTypeLike = "float64", device: str | None = None
    ) -> Self:
        """Return the identity with these block sizes."""
        return cls(conversions.identity(sizes, dtype, device))

    @classmethod
    @host_memory()
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> Self:
        """Read a file that `save` wrote."""
        return cls(files.load(path, device))

    @host_memory()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file under exactly this name, whole or not at all."""
        files.save(self._values, path)

    @property
    def nblocks(self) -> int:
        """The number of stored blocks."""
        return len(self._values.pattern)

    @operation
    def with_blocks(
        self, rows: ArrayLike, cols: ArrayLike, blocks: Any, *, add: bool = False
    ) -> Self:
        """Return the matrix with some blocks replaced or added to. They are given as to `from_coo`.

        A call copies the whole matrix once, so give it all changes together.
        """
        adds = check_switch("add", add)
        changes = assembly.changes_to(self._values, rows, cols, blocks)
        return self._with(assembly.changed(self._values, changes, adds=adds))

    @operation
    def submatrix(self, block_rows: ArrayLike | slice, block_cols: ArrayLike | slice) -> Self:
        """Return some block rows and block columns, each chosen by a list, a slice or a mask."""
        pattern = self._values.pattern
        rows = assembly.chosen("block_rows", block_rows, pattern.rows, "block rows")
        columns = assembly.chosen("block_cols", block_cols, pattern.columns, "block columns")
        with self._queue() as queue:
            return self._with(submatrix(queue, self._values, rows, columns))

    @operation
    def reblock(self, row_sizes: ArrayLike, col_sizes: ArrayLike | None = None) -> Self:
        """Return the same elements in other blocks: those that overlap a stored one.

        `col_sizes` defaults to `row_sizes`.
        """
        own = self._values.pattern
        rows, columns = conversions.make_axes(own.device, row_sizes, col_sizes, self.shape)
        if rows.matches(own.rows) and columns.matches(own.columns):
            return self._unchanged()
        with self._queue() as queue:
            return self._with(reblocked(queue, self._values, rows, columns))

    def block(self, i: int, j: int) -> NDArray[Any]:
        """Return a copy of the block in block row i and block column j; zeros if it is absent."""
        pattern, device = self._values.pattern, self._values.pattern.device
        i, j = _block_index("i", i, len(pattern.rows)), _block_index("j", j, len(pattern.columns))
        shape = int(self.row_sizes[i]), int(self.col_sizes[j])
        first, end = pattern.host_indptr[i : i + 2].tolist()
        place = first + int(np.searchsorted(pattern.host_indices[first:end], j))
        if place == end or pattern.host_indices[place] != j:
            return np.zeros(shape, self.dtype)
        (offset,) = device.read(pattern.offsets.view(place, 1)).tolist()
        return host_copy(device, self._values.data.view(offset, *shape))

    def to_dense(self) -> NDArray[Any]:
        """Return the whole matrix as a NumPy array."""
        return conversions.to_dense(self._values)

    @host_memory()
    def to_scipy(self) -> Any:
        """Return a BSR array if all blocks have one shape, else a CSR array."""
        return scipy_formats.to_scipy(self._values)

    def to(self, device: str) -> Self:
        """Return this matrix on a device."""
        if named_device(device) is self._values.pattern.device:
            return self.copy()
        return self.from_blocks(*self.to_blocks(), device=device)

    @operation
    def identity_like(self) -> Self:
        """Return the identity with this matrix's block sizes and dtype, on its device."""
        return self._unit_rows(np.arange(len(self.row_sizes)))

    @operation
    def trace(self) -> Any:
        """Return the sum of the diagonal: a float, or a complex for a complex matrix."""
        self._check_square("a trace")
        with self._queue() as queue:
            return as_scalar(reductions.trace(queue, self._values), self.dtype)

    @operation
    def diagonal(self) -> NDArray[Any]:
        """Return the elements of the main diagonal in NumPy."""
        with self._queue() as queue:
            return reductions.diagonal(queue, self._values)

    @operation
    def norm(self) -> float:
        """Return the Frobenius norm."""
        with self._queue() as queue:
            return flat.norm(queue, self._values.data)

    @operation
    def max_abs(self) -> float:
        """Return the largest magnitude of an element: 0 without blocks, and NaN if there is one."""
        with self._queue() as queue:
            return flat.max_abs(queue, self._values.data)

    @operation
    def gershgorin(self) -> tuple[float, float]:
        """Return bounds (low, high) on the real parts of the eigenvalues."""
        return hull(*self._discs()) if any(self.shape) else (0.0, 0.0)

    @operation
    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, Matrix):
            return times_dense(self._values, other)
        with self._queue() as queue:
            return self._with(multiply(queue, *checked_factors(self, other)))

    @operation
    def __rmatmul__(self, other: Any) -> Any:
        return times_dense(self._values, other, LEFT)

    @operation
    def matvec(self, x: Any) -> Any:
        """Return A @ x for a dense x. With this and `rmatvec`, SciPy's solvers take the matrix."""
        return times_vector(self._values, x, "N")

    @operation
    def rmatvec(self, x: Any) -> Any:
        """Return A.H @ x for a dense x, without a copy of the matrix."""
        return times_vector(self._values, x, "C")

    def __repr__(self) -> str:
        return self._shown(self.device)

    def __reduce__(self) -> Any:
        """A pickle holds host data, and opens on the device that it came from."""
        return partial(type(self).from_blocks, device=self.device), self.to_blocks()

    def _with(self, values: Values) -> Self:
        return type(self)(values)

    @operation
    def _transpose(self, *, conjugates: bool) -> Self:
        with self._queue() as queue:
            return self._with(transposed(queue, self._values, conjugates=conjugates))

    def _unit_rows(self, rows: NDArray[Any]) -> Self:
        pattern = self._values.pattern
        pattern.rows.check_matches(pattern.columns, "row_sizes", "col_sizes")
        return self._with(conversions.unit_rows(pattern.device, pattern.rows, rows, self.dtype))

    def _check_square(self, what: str) -> None:
        if self.shape[0] != self.shape[1]:
            raise SmmValueError(f"the matrix has shape {self.shape}; only a square one has {what}")

    def _discs(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the centres and the radii of Gershgorin's discs."""
        self._check_square("eigenvalues")
        with self._queue() as queue:
            return reductions.diagonal(queue, self._values), reductions.radii(queue, self._values)


def hull(centres: NDArray[Any], radii: NDArray[Any]) -> tuple[float, float]:
    """Return the least and the largest real part in some discs."""
    low, high = centres.real - radii, centres.real + radii
    return float(low.min(initial=math.inf)), float(high.max(initial=-math.inf))


def _block_index(name: str, value: Any, count: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise SmmTypeError(f"{name} is {value!r}; pass an integer")
    if not 0 <= operator.index(value) < count:
        raise SmmIndexError(f"{name} is {value}, but there are {count}; use 0 to {count - 1}")
    return operator.index(value)
