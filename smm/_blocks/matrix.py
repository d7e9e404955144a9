"""The public block-sparse matrix."""

import math
import operator
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smm._backends.devices import named_backend
from smm._blocks import algebra, building, storage
from smm._blocks.values import Values, combine
from smm._core.arrays import is_device_array
from smm._core.errors import SmmIndexError, SmmTypeError, SmmValueError, host_memory
from smm._core.problem import check_scalar


class BlockMatrix:
    """A sparse matrix of dense blocks, whose block rows and columns each have their own size.

    It lives on one device. Build it with `from_dense`, `from_scipy`, `from_blocks`, `identity` or
    `load`. Operations return new matrices; only the `out` of a product changes.
    """

    __module__ = "smm"  # Pickles hold this name.
    __array_ufunc__ = None  # So that NumPy leaves `numpy.float64(2) * A` to this class.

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
        return cls(building.from_dense(dense, row_sizes, col_sizes, eps, device))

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
        return cls(building.from_scipy(sparse, row_sizes, col_sizes, device))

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
        return cls(building.from_blocks(row_sizes, col_sizes, indptr, indices, data, device))

    @classmethod
    @host_memory()
    def identity(
        cls, sizes: ArrayLike, *, dtype: DTypeLike = "float64", device: str | None = None
    ) -> Self:
        """Return the identity with these block sizes."""
        return cls(building.identity(sizes, dtype, device))

    @classmethod
    @host_memory()
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> Self:
        """Read a file that `save` wrote."""
        return cls(storage.load(path, device))

    @host_memory()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file under exactly this name, whole or not at all."""
        storage.save(self._values, path)

    @property
    def shape(self) -> tuple[int, int]:
        """In elements."""
        return self._values.pattern.rows.extent, self._values.pattern.columns.extent

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._values.pattern.backend.name

    @property
    def row_sizes(self) -> NDArray[np.int32]:
        """The height of each block row; read-only."""
        return self._values.pattern.rows.sizes.view()

    @property
    def col_sizes(self) -> NDArray[np.int32]:
        """The width of each block column; read-only."""
        return self._values.pattern.columns.sizes.view()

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
        return building.host_copy(backend, backend.view(self._values.data, offset, shape))

    @host_memory()
    def block_norms(self) -> NDArray[np.float64]:
        """Return each stored block's Frobenius norm, in the order of `to_blocks`."""
        return building.host_copy(self._values.pattern.backend, self._values.norms)

    @host_memory()
    def to_dense(self) -> NDArray[Any]:
        """Return the whole matrix as a NumPy array."""
        return self._values.pattern.backend.download(self._values.to_dense(self.shape))

    @host_memory()
    def to_scipy(self) -> Any:
        """Return a BSR array if all blocks have one shape, else a CSR array."""
        return building.to_scipy(self._values)

    @host_memory()
    def to_blocks(self) -> building.BlockCsr:
        """Return the five arguments of `from_blocks` in NumPy, with each row's columns sorted."""
        return building.to_blocks(self._values)

    def to(self, device: str) -> Self:
        """Return this matrix on a device."""
        if named_backend(device) is self._values.pattern.backend:
            return self.copy()
        return self.from_blocks(*self.to_blocks(), device=device)

    def copy(self) -> Self:
        """Return an equal matrix that a later `out=` does not affect. It costs nothing."""
        return type(self)(self._values)

    @property
    def T(self) -> Self:
        """The transpose."""
        return self._transposed(conjugates=False)

    @property
    def H(self) -> Self:
        """The conjugate transpose."""
        return self._transposed(conjugates=True)

    @host_memory()
    def filter(self, eps: float) -> Self:
        """Return the matrix without the blocks whose Frobenius norm is below eps."""
        return type(self)(algebra.filtered(self._values, building.check_eps(eps)))

    def trace(self) -> Any:
        """Return the sum of the diagonal: a float, or a complex for a complex matrix."""
        self._check_square("a trace")
        return self._scalar(complex(self._values.discs(with_radii=False)[0].sum()))

    def norm(self) -> float:
        """Return the Frobenius norm."""
        norms = self.block_norms()
        largest = float(norms.max(initial=0))
        return (
            largest * float(np.linalg.norm(norms / largest)) if 0 < largest < math.inf else largest
        )

    def gershgorin(self) -> tuple[float, float]:
        """Return bounds (low, high) on the real parts of the eigenvalues."""
        self._check_square("eigenvalues")
        centres, radii = self._values.discs(with_radii=True)
        if not len(radii):
            return 0.0, 0.0
        return float((centres.real - radii).min()), float((centres.real + radii).max())

    @host_memory()
    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, BlockMatrix):
            return self._times_dense(other)
        a, b = checked_factors(self, other)
        return type(self)(algebra.prepare_product(a, b)(a, b, 1))

    def __rmatmul__(self, other: Any) -> Any:
        raise SmmTypeError(
            "a dense array cannot stand left of a BlockMatrix; use (A.T @ dense.T).T"
        )

    @host_memory()
    def __add__(self, other: "BlockMatrix") -> Self:
        x, y = checked_alike(self, other)
        return type(self)(algebra.add(x, 1, y))

    @host_memory()
    def __sub__(self, other: "BlockMatrix") -> Self:
        x, y = checked_alike(self, other)
        return type(self)(algebra.add(x, -1, y))

    def __radd__(self, other: Any) -> Any:
        raise SmmTypeError(
            f"A is a {type(other).__name__}; pass a BlockMatrix, also to start a sum"
        )

    __rsub__ = __radd__

    def __neg__(self) -> Self:
        return self * -1

    @host_memory()
    def __mul__(self, factor: complex) -> Self:
        if isinstance(factor, BlockMatrix):
            raise SmmTypeError("* takes a number; use @ for the product of two matrices")
        factor = check_scalar("the factor", factor, self.dtype.kind == "c")
        return type(self)(combine(self._values.pattern, (factor, self._values)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: complex) -> Self:
        divisor = check_scalar("the divisor", divisor, self.dtype.kind == "c")
        if divisor == 0 or math.isinf(abs(1 / divisor)):
            raise SmmValueError(f"the divisor is {divisor}, which has no reciprocal; use another")
        return self * (1 / divisor)

    def __repr__(self) -> str:
        blocks = f"{self.nblocks} of {len(self.row_sizes)} x {len(self.col_sizes)} blocks"
        return f"<BlockMatrix {self.shape}, {blocks}, {self.dtype} on {self.device}>"

    def __reduce__(self) -> Any:
        """A pickle holds host data, and opens on the device that it came from."""
        return partial(type(self).from_blocks, device=self.device), self.to_blocks()

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise SmmTypeError("a BlockMatrix does not become an array by itself; call to_dense()")

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    @host_memory()
    def _transposed(self, *, conjugates: bool) -> Self:
        pattern, offsets = self._values.pattern.transposed()
        return type(self)(
            self._values.moved(pattern, offsets, transposes=True, conjugates=conjugates)
        )

    def _times_dense(self, dense: Any) -> Any:
        backend, on_device = self._values.pattern.backend, is_device_array(dense)
        home, found = building.placed("dense", dense, None if on_device else self.device)
        _check_same("device", "the matrix", self.device, "dense", home.name)
        _check_same("dtype", "the matrix", self.dtype, "dense", found.dtype)
        if len(found.shape) not in (1, 2) or found.shape[0] != self.shape[1]:
            raise SmmValueError(
                f"dense has shape {found.shape}; pass a vector or a matrix of {self.shape[1]} rows"
            )
        product = algebra.times_dense(self._values, found, dense if on_device else None)
        return product if on_device else backend.download(product)

    def _check_square(self, what: str) -> None:
        if self.shape[0] != self.shape[1]:
            raise SmmValueError(f"the matrix has shape {self.shape}; only a square one has {what}")

    def _scalar(self, value: complex) -> Any:
        return value if self.dtype.kind == "c" else value.real


def vdot(A: BlockMatrix, B: BlockMatrix) -> Any:
    """Return the sum of conj(A) * B over the blocks that both have."""
    x, y = checked_alike(A, B)
    return A._scalar(x.vdot(y))


def checked_pair(first: Any, second: Any, names: Sequence[str] = "AB") -> tuple[Values, Values]:
    """Return the values of two matrices of one dtype on one device."""
    for name, matrix in zip(names, (first, second), strict=True):
        if not isinstance(matrix, BlockMatrix):
            raise SmmTypeError(f"{name} is a {type(matrix).__name__}; pass a BlockMatrix")
    _check_same("device", names[0], first.device, names[1], second.device)
    _check_same("dtype", names[0], first.dtype, names[1], second.dtype)
    return first._values, second._values


def checked_factors(A: Any, B: Any) -> tuple[Values, Values]:
    a, b = checked_pair(A, B)
    a.pattern.columns.check_matches(b.pattern.rows, "A.col_sizes", "B.row_sizes")
    return a, b


def checked_alike(A: Any, B: Any) -> tuple[Values, Values]:
    a, b = checked_pair(A, B)
    a.pattern.rows.check_matches(b.pattern.rows, "A.row_sizes", "B.row_sizes")
    a.pattern.columns.check_matches(b.pattern.columns, "A.col_sizes", "B.col_sizes")
    return a, b


def _check_same(what: str, name: str, value: Any, other_name: str, other: Any) -> None:
    if value != other:
        kind, remedy = (
            (SmmTypeError, "use one dtype") if what == "dtype" else (SmmValueError, "move one")
        )
        raise kind(f"{name} has {what} {value}, but {other_name} has {other}; {remedy}")


def _block_index(name: str, value: Any, count: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise SmmTypeError(f"{name} is {value!r}; pass an integer")
    if not 0 <= operator.index(value) < count:
        raise SmmIndexError(f"{name} is {value}, but there are {count}; use 0 to {count - 1}")
    return operator.index(value)
