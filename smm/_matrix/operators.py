"""What a matrix on one device and a distributed one share: the operations, and their checks."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, ParamSpec, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smm._core.checks import check_eps, check_factor, check_scalar
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._matrix import conversions
from smm._sparse import elementwise as algebra
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values, combine

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
M = TypeVar("M", bound="Matrix")


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a public call on matrices. If one of them is distributed, all its ranks take part."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for each in (*arguments, *options.values()):
            if isinstance(each, Matrix) and (scope := each._scope(function, arguments, options)):
                break
        else:
            scope = host_memory()
        with scope:
            return function(*arguments, **options)

    return call


class Matrix(ABC):
    """`_values` has the whole matrix's axes, and the blocks that this process holds.

    The private methods serve a process that holds them all. A distributed matrix overrides them.
    """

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
    def identity_like(self) -> Self:
        """Return the identity with this matrix's block sizes and dtype, in the same place."""
        rows, columns = self._values.pattern.rows, self._values.pattern.columns
        rows.check_matches(columns, "row_sizes", "col_sizes")
        backend, held = self._values.pattern.backend, np.flatnonzero(self._held_rows())
        return self._with(conversions.unit_rows(backend, rows, held, self.dtype))

    @operation
    def filter(self, eps: float) -> Self:
        """Return the matrix without the blocks whose Frobenius norm is below eps."""
        return self._with(algebra.filtered(self._values, check_eps(eps)))

    @operation
    def trace(self) -> Any:
        """Return the sum of the diagonal: a float, or a complex for a complex matrix."""
        self._check_square("a trace")
        return self._total(complex(self._values.discs(with_radii=False)[0].sum()))

    @operation
    def norm(self) -> float:
        """Return the Frobenius norm."""
        norms = self._values.pattern.backend.download(self._values.norms)
        return _length(self._collected(_length(norms)))

    @operation
    def gershgorin(self) -> tuple[float, float]:
        """Return bounds (low, high) on the real parts of the eigenvalues."""
        self._check_square("eigenvalues")
        held = np.repeat(self._held_rows(), self.row_sizes)
        centres, radii = self._values.discs(with_radii=True)
        low = (centres.real - radii).min(initial=math.inf, where=held)
        high = (centres.real + radii).max(initial=-math.inf, where=held)
        lows, highs = np.transpose(self._collected((low, high)))
        return (float(lows.min()), float(highs.max())) if self.shape[0] else (0.0, 0.0)

    @operation
    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, Matrix):
            return self._times_dense(other)
        checked_factors(self, other)
        left = self._left_of(other)
        return left._with(left._product(other, 1))

    @operation
    def __rmatmul__(self, other: Any) -> Any:
        raise SmmTypeError(
            f"a dense array cannot stand left of a {self._kind}; use (A.T @ dense.T).T"
        )

    @operation
    def __add__(self, other: Self) -> Self:
        x, y = checked_alike(self, other)
        return x._with(algebra.add(x._values, 1, y._values))

    @operation
    def __sub__(self, other: Self) -> Self:
        x, y = checked_alike(self, other)
        return x._with(algebra.add(x._values, -1, y._values))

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

    def __repr__(self) -> str:
        blocks = f"{self.nblocks} of {len(self.row_sizes)} x {len(self.col_sizes)} blocks"
        return f"<{self._kind} {self.shape}, {blocks}, {self.dtype} on {self._place()}>"

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise SmmTypeError(
            f"a {self._kind} does not become an array by itself; call a BlockMatrix's to_dense()"
        )

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    @operation
    def _transpose(self, *, conjugates: bool) -> Self:
        pattern, offsets = self._values.pattern.transposed()
        return self._with_transposed(
            self._values.moved(pattern, offsets, transposes=True, conjugates=conjugates)
        )

    def _scaled(self, factor: complex) -> Self:
        return self._with(combine(self._values.pattern, (factor, self._values)))

    def _check_square(self, what: str) -> None:
        if self.shape[0] != self.shape[1]:
            raise SmmValueError(f"the matrix has shape {self.shape}; only a square one has {what}")

    def _total(self, own: complex) -> Any:
        total = sum(self._collected(own))
        return total if self.dtype.kind == "c" else total.real

    def _become(self, other: Self) -> Self:
        vars(self).update(vars(other))
        return self

    @abstractmethod
    def _with(self, values: Values) -> Self:
        """Return a matrix of these values, whose rows lie where this one's do."""

    @abstractmethod
    def _times_dense(self, dense: Any) -> Any: ...

    def _with_transposed(self, values: Values) -> Self:
        """Return a matrix, given the transpose of what this process holds."""
        return self._with(values)

    def _scope(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> AbstractContextManager[None] | None:
        """Return what a call must run in, if other processes take part in it."""
        return None

    def _collected(self, own: Result) -> list[Result]:
        """Return each process's value."""
        return [own]

    def _held_rows(self) -> NDArray[np.bool_]:
        """Return, for each block row, whether this process holds it."""
        return np.ones(len(self.row_sizes), bool)

    def _place(self) -> str:
        return self.device

    def _beside(self, other: Self) -> tuple[Self, Self]:
        """Return this matrix and another of equal row sizes, with each row in the same place."""
        return self, other

    def _values_of(self, other: Self) -> Values:
        """Return another matrix's blocks in the rows that this process holds of this one."""
        return other._values

    def _left_of(self, right: "Matrix") -> Self:
        """Return this matrix with its rows where those of its product with another should lie."""
        return self

    def _product(
        self, right: Any, alpha: complex, cut: float = 0.0, pattern: Pattern | None = None
    ) -> Values:
        """Return this process's rows of a product. See `algebra.prepare_product`."""
        a, b = self._values, right._values
        return algebra.prepare_product(a, b, cut, pattern)(a, b, alpha)


@operation
def vdot(A: M, B: M) -> Any:
    """Return the sum of conj(A) * B over the blocks that both have."""
    x, y = checked_alike(A, B)
    return x._total(x._values.vdot(y._values))


def checked_pair(first: Any, second: Any, names: Sequence[str] = "AB") -> tuple[Values, Values]:
    """Return the values of two matrices of one kind and dtype on one device."""
    kind = next((each._kind for each in (first, second) if isinstance(each, Matrix)), "BlockMatrix")
    for name, matrix in zip(names, (first, second), strict=True):
        if not isinstance(matrix, Matrix) or matrix._kind != kind:
            raise SmmTypeError(f"{name} has type {type(matrix).__name__}; pass a {kind}")
    check_same("device", names[0], first.device, names[1], second.device)
    check_same("dtype", names[0], first.dtype, names[1], second.dtype)
    return first._values, second._values


def checked_factors(A: Any, B: Any) -> tuple[Values, Values]:
    a, b = checked_pair(A, B)
    a.pattern.columns.check_matches(b.pattern.rows, "A.col_sizes", "B.row_sizes")
    return a, b


def checked_alike(A: M, B: M) -> tuple[M, M]:
    """Return two matrices whose blocks can meet one by one."""
    a, b = checked_pair(A, B)
    a.pattern.rows.check_matches(b.pattern.rows, "A.row_sizes", "B.row_sizes")
    a.pattern.columns.check_matches(b.pattern.columns, "A.col_sizes", "B.col_sizes")
    return A._beside(B)


def check_same(what: str, name: str, value: Any, other_name: str, other: Any) -> None:
    if value != other:
        kind, remedy = (
            (SmmTypeError, "use one dtype") if what == "dtype" else (SmmValueError, "move one")
        )
        raise kind(f"{name} has {what} {value}, but {other_name} has {other}; {remedy}")


def _length(norms: ArrayLike) -> float:
    """Return the root of the sum of squares, which may themselves overflow or vanish."""
    largest = float(np.max(norms, initial=0))
    if not 0 < largest < math.inf:
        return largest
    return largest * float(np.linalg.norm(np.divide(norms, largest)))
