"""What both kinds of matrix share: their properties, their operators, and the checks of those."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smm._core.arrays import Array
from smm._core.checks import check_eps, check_factor, check_scalar
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._devices.device import Queue
from smm._sparse.elementwise import combine, filtered
from smm._sparse.values import Values

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
M = TypeVar("M", bound="Matrix")


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a public call on matrices.

    As with NumPy's `__array_function__`, an argument of another kind may take the call over.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for each in (*arguments, *options.values()):
            if hasattr(type(each), "_take_over"):
                return cast("Result", cast("Any", each)._take_over(function, arguments, options))
        with host_memory():
            return function(*arguments, **options)

    return call


class Matrix(ABC):
    """`_values` has the whole matrix's axes, and the blocks that this process holds."""

    __array_ufunc__ = None  # So that NumPy leaves `numpy.float64(2) * A` to this class.
    _kind: ClassVar[str]
    _values: Values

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
        return self._values.pattern.device.name

    @property
    def row_sizes(self) -> NDArray[np.int32]:
        """The height of each block row; read-only."""
        return self._values.pattern.rows.host_sizes.view()

    @property
    def col_sizes(self) -> NDArray[np.int32]:
        """The width of each block column; read-only."""
        return self._values.pattern.columns.host_sizes.view()

    @property
    @abstractmethod
    def nblocks(self) -> int:
        """The number of stored blocks."""

    def copy(self) -> Self:
        """Return an equal matrix that a later `out=` does not affect. It costs nothing."""
        return object.__new__(type(self))._become(self)

    @property
    def T(self) -> Self:
        """The transpose."""
        return self._transpose(conjugates=False)

    @property
    def H(self) -> Self:
        """The conjugate transpose."""
        return self._transpose(conjugates=True)

    @operation
    def filter(self, eps: float) -> Self:
        """Return the matrix without the blocks whose Frobenius norm is below eps."""
        with self._queue() as queue:
            values = filtered(queue, self._values, check_eps(eps))
            if values is self._values and values.data.is_replayed:  # It must not follow a replay.
                values = combine(queue, values.pattern, values)
            return self._with(values)

    @operation
    def __rmatmul__(self, other: Any) -> Any:
        raise SmmTypeError(
            f"a dense array cannot stand left of a {self._kind}; use (A.T @ dense.T).T"
        )

    @operation
    def __add__(self, other: Self) -> Self:
        return self._add(1, other)

    @operation
    def __sub__(self, other: Self) -> Self:
        return self._add(-1, other)

    @operation
    def __radd__(self, other: Any) -> Any:
        raise SmmTypeError(
            f"A has type {type(other).__name__}; pass a {self._kind}, also to start a sum"
        )

    __rsub__ = __radd__

    def __neg__(self) -> Self:
        return self * -1

    @operation
    def __mul__(self, factor: complex) -> Self:
        if isinstance(factor, Matrix):
            raise SmmTypeError("* takes a number; use @ for the product of two matrices")
        return self._scaled(check_factor("the factor", factor, self.dtype))

    __rmul__ = __mul__

    @operation
    def __truediv__(self, divisor: complex) -> Self:
        divisor = check_scalar("the divisor", divisor, self.dtype.kind == "c")
        if divisor == 0 or math.isinf(abs(1 / divisor)):
            raise SmmValueError(f"the divisor is {divisor}, which has no reciprocal; use another")
        return self._scaled(check_factor("1 / divisor", 1 / divisor, self.dtype))

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise SmmTypeError(
            f"a {self._kind} does not become an array by itself; call a BlockMatrix's to_dense()"
        )

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def _queue(self, stream: Any = None, *arrays: Array) -> AbstractContextManager[Queue]:
        return self._values.pattern.device.matrix_queue(stream, *arrays)

    def _scaled(self, factor: complex) -> Self:
        with self._queue() as queue:
            return self._with(combine(queue, self._values.pattern, self._values, factor))

    def _shown(self, place: str) -> str:
        blocks = f"{self.nblocks} of {len(self.row_sizes)} x {len(self.col_sizes)} blocks"
        return f"<{self._kind} {self.shape}, {blocks}, {self.dtype} on {place}>"

    def _become(self, other: Self) -> Self:
        vars(self).update(vars(other))
        return self

    @abstractmethod
    def _with(self, values: Values) -> Self:
        """Return a matrix like this one, of other values in the same rows."""

    @abstractmethod
    def _transpose(self, *, conjugates: bool) -> Self: ...

    @abstractmethod
    def _add(self, sign: int, other: Self) -> Self: ...


def checked_pair(first: Any, second: Any, names: Sequence[str] = "AB") -> tuple[Values, Values]:
    """Return the values of two matrices of one kind and dtype on one device."""
    kind = getattr(first, "_kind", None) or getattr(second, "_kind", "BlockMatrix")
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


def check_same(what: str, name: str, value: Any, other_name: str, other: Any) -> None:
    if value != other:
        kind, remedy = (
            (SmmTypeError, "use one dtype") if what == "dtype" else (SmmValueError, "move one")
        )
        raise kind(f"{name} has {what} {value}, but {other_name} has {other}; {remedy}")


def length_of(norms: ArrayLike) -> float:
    """Return the root of the sum of squares, which may themselves overflow or vanish."""
    largest = float(np.max(norms, initial=0))
    if not 0 < largest < math.inf:
        return largest
    return largest * float(np.linalg.norm(np.divide(norms, largest)))
