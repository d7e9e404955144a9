"""What both kinds of matrix share: their properties, their operators, and the checks of those."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array, read_only
from smm._core.checks import check_eps, check_switch
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._devices.device import Device
from smm._matrix import assembly, conversions
from smm._matrix.block_array import BlockArray, check_same, operation
from smm._matrix.placement import host_copy
from smm._matrix.scaling import scaled
from smm._sparse import elementwise, reductions
from smm._sparse.likeness import are_equal
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

M = TypeVar("M", bound="Matrix")


class Matrix(BlockArray):
    """`_values` has the whole matrix's axes, and the blocks that this process holds."""

    _number_remedy = ", or add c * A.identity_like() to shift the diagonal"
    _values: Values

    @property
    def shape(self) -> tuple[int, int]:
        """In elements."""
        return self._values.pattern.rows.extent, self._values.pattern.columns.extent

    @property
    def row_sizes(self) -> NDArray[np.int32]:
        """The height of each block row; read-only."""
        return self._values.pattern.rows.host_sizes.view()

    @property
    def col_sizes(self) -> NDArray[np.int32]:
        """The width of each block column; read-only."""
        return self._values.pattern.columns.host_sizes.view()

    @property
    def T(self) -> Self:
        """The transpose."""
        return self._transpose(conjugates=False)

    @property
    def H(self) -> Self:
        """The conjugate transpose."""
        return self._transpose(conjugates=True)

    @abstractmethod
    def identity_like(self) -> Self: ...

    @abstractmethod
    def trace(self) -> Any: ...

    @abstractmethod
    def norm(self) -> float: ...

    @abstractmethod
    def max_abs(self) -> float: ...

    @abstractmethod
    def __matmul__(self, other: Any) -> Any: ...

    @property
    def indptr(self) -> NDArray[np.int64]:
        """Where each block row starts in `indices`, and where the last one ends; read-only."""
        return read_only(self._values.pattern.host_indptr)

    @property
    def indices(self) -> NDArray[np.int32]:
        """Each stored block's column, sorted within its row; read-only."""
        return read_only(self._values.pattern.host_indices)

    @property
    def data(self) -> Any:
        """The row-major blocks in the order of `indices`: flat, on the device, and not a copy."""
        return self._values.pattern.device.share(self._values.data)

    @operation
    def with_data(self, data: Any, *, copy: bool = True) -> Self:
        """Return a matrix with these blocks and other flat data, from either side, of any dtype.

        With `copy=False` it may use the array itself, which must then never be written again.
        """
        copy = check_switch("copy", copy)
        return self._with(conversions.with_data(self._values.pattern, data, copy=copy))

    @host_memory()
    def blocks(self) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Yield (i, j, block) for each stored block, row by row. They are read-only, in NumPy."""
        return assembly.each_block(self._values)

    @host_memory()
    def block_norms(self) -> NDArray[np.float64]:
        """Return each stored block's Frobenius norm, in the order of `to_blocks`."""
        with self._queue() as queue:
            return host_copy(queue.device, self._values.norms(queue))

    @host_memory()
    def to_blocks(self, out: Any = None) -> conversions.BlockCsr:
        """Return the five arguments of `from_blocks` in NumPy, with each row's columns sorted.

        The data goes to the front of `out`, if that is given: a flat array on either side.
        """
        return conversions.to_blocks(self._values, out)

    @operation
    def filter(self, eps: float) -> Self:
        """Return the matrix without the blocks whose Frobenius norm is below eps."""
        with self._queue() as queue:
            values = elementwise.filtered(queue, self._values, check_eps(eps))
            return self._with(elementwise.unchanged(queue, values))

    @operation
    def multiply(self, B: Self) -> Self:
        """Return the element-wise product, which has the blocks that both matrices have."""
        x, y = aligned(self, B)
        with x._queue() as queue:
            return x._with(elementwise.multiply(queue, x._values, y._values))

    @operation
    def restrict(self, B: Self) -> Self:
        """Return this matrix's values in exactly the blocks of B, with zeros where it has none."""
        x, y = aligned(self, B)
        with x._queue() as queue:
            return y._with(elementwise.restricted(queue, x._values, y._values.pattern))

    @operation
    def scale(self, rows: Any = None, cols: Any = None) -> Self:
        """Return diag(rows) @ A @ diag(cols), given a factor for each row, each column, or both."""
        return self._with(scaled(self._values, rows, cols))

    @operation
    def block_diagonal(self) -> Self:
        """Return the matrix with only those of its blocks whose row and column have one number."""
        own = self._values.pattern
        both = np.arange(min(len(own.rows), len(own.columns)))
        diagonal = Pattern.from_host(own.device, own.rows, own.columns, both, both)
        with self._queue() as queue:
            kept = elementwise.common_pattern(queue, own, diagonal)
            return self._with(elementwise.restricted(queue, self._values, kept))

    @property
    def _data(self) -> Array:
        return self._values.data

    @property
    def _device(self) -> Device:
        return self._values.pattern.device

    def _with_data(self, data: Array) -> Self:
        return self._with(Values(self._values.pattern, data))

    def _unchanged(self) -> Self:
        with self._queue() as queue:
            return self._with(elementwise.unchanged(queue, self._values))

    def _emptied(self, dtype: np.dtype[Any]) -> Self:
        own = self._values.pattern
        with self._queue() as queue:
            pattern = Pattern.empty(queue.device, own.rows, own.columns)
            return self._with(Values.empty(queue, pattern, dtype))

    def _check_alike(self, other: Any) -> None:
        checked_alike(self, other)

    def _add(self, other: Self, alpha: complex, beta: complex, **options: Any) -> Self:
        if not isinstance(other, Matrix):
            raise self._no_term(other)
        x, y = aligned(self, other)
        with x._queue() as queue:
            return x._with(
                elementwise.add(queue, x._values, beta, y._values, alpha=alpha, **options)
            )

    def _vdot(self, other: Self) -> complex:
        with self._queue() as queue:
            return reductions.vdot(queue, self._values, other._values)

    def _is_close(self, other: Self, rtol: float, atol: float, *, equal_nan: bool) -> bool:
        x, y = self._values, other._values
        with self._queue() as queue:
            return reductions.are_close(queue, x, y, rtol, atol, equal_nan=equal_nan)

    def _beside(self, other: Self) -> tuple[Self, Self]:
        """Return this matrix and another of equal sizes, with each block in the same process."""
        return self, other

    def _shown(self, place: str) -> str:
        blocks = f"{self.nblocks} of {len(self.row_sizes)} x {len(self.col_sizes)} blocks"
        return f"<{self._kind} {self.shape}, {blocks}, {self.dtype} on {place}>"

    @abstractmethod
    def _with(self, values: Values) -> Self:
        """Return a matrix like this one, of other values in the same rows."""

    @abstractmethod
    def _transpose(self, *, conjugates: bool) -> Self: ...


def checked_pair(first: Any, second: Any, names: Sequence[str] = "AB") -> tuple[Values, Values]:
    """Return the values of two matrices of one kind and dtype on one device."""
    if type(first) is not type(second) or not isinstance(first, Matrix):
        leader = first if isinstance(first, Matrix) else second
        kind = leader._kind if isinstance(leader, Matrix) else "BlockMatrix"
        for name, matrix in (names[0], first), (names[1], second):
            if not isinstance(matrix, Matrix) or matrix._kind != kind:
                raise SmmTypeError(f"{name} has type {type(matrix).__name__}; pass a {kind}")
    x, y = first._values, second._values
    check_same("device", names[0], x.pattern.device.name, names[1], y.pattern.device.name)
    check_same("dtype", names[0], x.data.dtype, names[1], y.data.dtype)
    return x, y


def checked_factors(A: Any, B: Any) -> tuple[Values, Values]:
    a, b = checked_pair(A, B)
    a.pattern.columns.check_matches(b.pattern.rows, "A.col_sizes", "B.row_sizes")
    return a, b


def checked_alike(A: Any, B: Any) -> tuple[Values, Values]:
    """Return the values of two matrices whose blocks can meet one by one."""
    a, b = checked_pair(A, B)
    a.pattern.rows.check_matches(b.pattern.rows, "A.row_sizes", "B.row_sizes")
    a.pattern.columns.check_matches(b.pattern.columns, "A.col_sizes", "B.col_sizes")
    return a, b


def check_planned(name: str, given: Pattern, planned: Pattern) -> None:
    if not are_equal(None, given, planned):
        raise SmmValueError(f"{name} has other blocks or sizes than planned; plan again")


def aligned(A: M, B: M) -> tuple[M, M]:
    """Check two matrices likewise, and return them with their blocks side by side."""
    checked_alike(A, B)
    return A._beside(B)
