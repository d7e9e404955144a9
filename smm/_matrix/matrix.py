"""The public block-sparse matrix."""

import operator
import os
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smm._core.arrays import is_device_array
from smm._core.errors import SmmIndexError, SmmTypeError, SmmValueError, host_memory
from smm._devices.registry import named_backend
from smm._matrix import conversions, files
from smm._matrix.operators import Matrix, check_same
from smm._sparse import elementwise as algebra
from smm._sparse.values import Values


class BlockMatrix(Matrix):
    """A sparse matrix of dense blocks, whose block rows and columns each have their own size.

    It lives on one device. Build it with `from_dense`, `from_scipy`, `from_blocks`, `identity` or
    `load`. Operations return new matrices; only the `out` of a product changes.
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
        """Cut a dense matrix into blocks. Those that are zero, or below eps in norm, are left out.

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
        return cls(conversions.from_scipy(sparse, row_sizes, col_sizes, device))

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

    def block(self, i: int, j: int) -> NDArray[Any]:
        """Return a copy of the block in block row i and block column j; zeros if it is absent."""
        pattern, backend = self._values.pattern, self._values.pattern.backend
        i, j = _block_index("i", i, len(pattern.rows)), _block_index("j", j, len(pattern.columns))
        shape = int(self.row_sizes[i]), int(self.col_sizes[j])
        first, end = pattern.host_indptr[i : i + 2].tolist()
        place = first + int(np.searchsorted(pattern.host_indices[first:end], j))
        if place == end or pattern.host_indices[place] != j:
            return np.zeros(shape, self.dtype)
        (offset,) = backend.download(backend.view(pattern.offsets, place, (1,))).tolist()
        return conversions.host_copy(backend, backend.view(self._values.data, offset, shape))

    @host_memory()
    def block_norms(self) -> NDArray[np.float64]:
        """Return each stored block's Frobenius norm, in the order of `to_blocks`."""
        return conversions.host_copy(self._values.pattern.backend, self._values.norms)

    @host_memory()
    def to_dense(self) -> NDArray[Any]:
        """Return the whole matrix as a NumPy array."""
        return self._values.pattern.backend.download(self._values.to_dense(self.shape))

    @host_memory()
    def to_scipy(self) -> Any:
        """Return a BSR array if all blocks have one shape, else a CSR array."""
        return conversions.to_scipy(self._values)

    @host_memory()
    def to_blocks(self) -> conversions.BlockCsr:
        """Return the five arguments of `from_blocks` in NumPy, with each row's columns sorted."""
        return conversions.to_blocks(self._values)

    def to(self, device: str) -> Self:
        """Return this matrix on a device."""
        if named_backend(device) is self._values.pattern.backend:
            return self.copy()
        return self.from_blocks(*self.to_blocks(), device=device)

    def __reduce__(self) -> Any:
        """A pickle holds host data, and opens on the device that it came from."""
        return partial(type(self).from_blocks, device=self.device), self.to_blocks()

    def _with(self, values: Values) -> Self:
        return type(self)(values)

    def _times_dense(self, dense: Any) -> Any:
        backend, on_device = self._values.pattern.backend, is_device_array(dense)
        home, found = conversions.placed("dense", dense, None if on_device else self.device)
        check_same("device", "the matrix", self.device, "dense", home.name)
        check_same("dtype", "the matrix", self.dtype, "dense", found.dtype)
        if len(found.shape) not in (1, 2) or found.shape[0] != self.shape[1]:
            raise SmmValueError(
                f"dense has shape {found.shape}; pass a vector or a matrix of {self.shape[1]} rows"
            )
        product = algebra.times_dense(self._values, found, dense if on_device else None)
        return product if on_device else backend.download(product)


def _block_index(name: str, value: Any, count: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise SmmTypeError(f"{name} is {value!r}; pass an integer")
    if not 0 <= operator.index(value) < count:
        raise SmmIndexError(f"{name} is {value}, but there are {count}; use 0 to {count - 1}")
    return operator.index(value)
