"""What both kinds of matrix share: their properties, their operators, and the checks of those."""

import cmath
import functools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smm._core.arrays import Array
from smm._core.checks import check_dtype, check_eps, check_factor, check_scalar
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._devices.device import Queue
from smm._matrix.scaling import scaled
from smm._sparse import elementwise, flat
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
M = TypeVar("M", bound="Matrix")

_HUGE, _STEP = 2.0**1000, 2.0**64


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a public call on matrices.

    As with NumPy's `__array_function__`, an argument of another kind may take the call over.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for each in (*arguments, *options.values()):
            if hasattr(type(each), "_take_over"):
                return cast("Result", cast("Any", each)._take_over(function, arguments, options))
        try:
            return function(*arguments, **options)
        except MemoryError:
            with host_memory():  # Only here, since entering it takes microseconds.
                raise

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

    @property
    def real(self) -> Self:
        """The real parts, in the real dtype of this precision."""
        return self._part(imaginary=False)

    @property
    def imag(self) -> Self:
        """The imaginary parts; of a real matrix, zeros in the same blocks."""
        return self._part(imaginary=True)

    @operation
    def conj(self) -> Self:
        """Return the complex conjugate."""
        return self._mapped(operation="conjugate") if self.dtype.kind == "c" else self._unchanged()

    @operation
    def astype(self, dtype: DTypeLike) -> Self:
        """Return the matrix in another dtype. A complex one becomes real only through `real`."""
        wanted = np.dtype(check_dtype("dtype", dtype))
        if self.dtype.kind == "c" and wanted.kind != "c":
            raise SmmTypeError(
                f"dtype is {wanted}, which would drop the imaginary parts; use A.real.astype"
            )
        return self._unchanged() if wanted == self.dtype else self._mapped(dtype=wanted)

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

    @operation
    def __rmatmul__(self, other: Any) -> Any:
        raise SmmTypeError(
            f"a dense array cannot stand left of a {self._kind}; use (A.T @ dense.T).T"
        )

    @operation
    def __add__(self, other: Self) -> Self:
        return self._add(other, 1, 1)

    @operation
    def __sub__(self, other: Self) -> Self:
        return self._add(other, 1, -1)

    @operation
    def __radd__(self, other: Any) -> Any:
        raise _no_term(other, self._kind)

    __rsub__ = __radd__

    def __neg__(self) -> Self:
        return self * -1

    @operation
    def __mul__(self, factor: complex) -> Self:
        if isinstance(factor, Matrix):
            raise SmmTypeError(
                "* takes a number; use @ for the product of two matrices, or multiply for that of "
                "their elements"
            )
        factor, dtype = promoted("the factor", factor, self.dtype)
        return self._mapped(factor, dtype=dtype)

    __rmul__ = __mul__

    @operation
    def __truediv__(self, divisor: complex) -> Self:
        number = check_scalar("the divisor", divisor, is_complex=True)
        if number == 0 or cmath.isinf(1 / number):
            raise SmmValueError(f"the divisor is {divisor}, which has no reciprocal; use another")
        if max(abs(number.real), abs(number.imag)) > _HUGE and cmath.isfinite(number):
            return self / _STEP / (number / _STEP)  # Its reciprocal would lose digits, or vanish.
        factor, dtype = promoted("1 / divisor", 1 / number, self.dtype)
        return self._mapped(factor, dtype=dtype)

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

    def _mapped(self, factor: complex = 1, **options: Any) -> Self:
        """Return a function of each element, given the options of `flat.combine`."""
        values = self._values
        with self._queue() as queue:
            data = flat.combine(queue, values.data, factor, **options)
            return self._with(Values(values.pattern, data))

    def _unchanged(self) -> Self:
        with self._queue() as queue:
            return self._with(elementwise.unchanged(queue, self._values))

    @operation
    def _part(self, *, imaginary: bool) -> Self:
        if self.dtype.kind != "c" and not imaginary:
            return self._unchanged()
        dtype = np.dtype(self.dtype.char.lower())
        return self._mapped(operation="imaginary" if imaginary else "", dtype=dtype)

    def _add(self, other: Self, alpha: complex, beta: complex, **options: Any) -> Self:
        if not isinstance(other, Matrix):
            raise _no_term(other, self._kind)
        x, y = aligned(self, other)
        with x._queue() as queue:
            return x._with(
                elementwise.add(queue, x._values, beta, y._values, alpha=alpha, **options)
            )

    def _beside(self, other: Self) -> tuple[Self, Self]:
        """Return this matrix and another of equal sizes, with each block in the same process."""
        return self, other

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


def aligned(A: M, B: M) -> tuple[M, M]:
    """Check two matrices likewise, and return them with their blocks side by side."""
    checked_alike(A, B)
    return A._beside(B)


def promoted(name: str, factor: Any, dtype: np.dtype[Any]) -> tuple[complex, np.dtype[Any]]:
    """Return a user's factor and the dtype of its products, which an imaginary part widens."""
    if dtype.kind != "c" and check_scalar(name, factor, is_complex=True).imag:
        dtype = np.promote_types(dtype, np.complex64)
    return check_factor(name, factor, dtype), dtype


def _no_term(term: Any, kind: str) -> SmmTypeError:
    remedy = f"pass a {kind}"
    if isinstance(term, numbers.Number):
        remedy += ", also to start a sum, or add c * A.identity_like() to shift the diagonal"
    return SmmTypeError(
        f"a {kind} has no sum with an object of type {type(term).__name__}; {remedy}"
    )


def as_scalar(value: complex, dtype: np.dtype[Any]) -> complex:
    """Return a sum as the Python type that matches a dtype."""
    return complex(value) if dtype.kind == "c" else float(value.real)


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
