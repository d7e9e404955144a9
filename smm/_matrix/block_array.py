"""What matrices and tensors share: the operations that need only their flat data."""

import cmath
import functools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from smm._core.arrays import Array
from smm._core.checks import check_dtype, check_factor, check_scalar
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._devices.device import Device, Queue
from smm._sparse import flat

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_HUGE, _STEP = 2.0**1000, 2.0**64


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a public call on matrices or tensors.

    As with NumPy's `__array_function__`, an argument of another kind may take the call over.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        each: Any
        for each in (*arguments, *options.values()):
            if _takes_over(each.__class__):
                return cast("Result", each._take_over(function, arguments, options))
        try:
            return function(*arguments, **options)
        except MemoryError:
            with host_memory():  # Only here, since entering it takes microseconds.
                raise

    return call


@functools.lru_cache(maxsize=64)
def _takes_over(kind: type) -> bool:
    return hasattr(kind, "_take_over")  # A class is slow to say no.


class BlockArray(ABC):
    """Dense blocks, whose elements lie end to end on one device."""

    __array_ufunc__ = None  # So that NumPy leaves `numpy.float64(2) * A` to this class.
    _kind: ClassVar[str]
    _number_remedy: ClassVar[str] = ""

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._device.name

    @property
    @abstractmethod
    def nblocks(self) -> int:
        """The number of stored blocks."""

    def copy(self) -> Self:
        """Return an equal one that a later `out=` does not affect. It costs nothing."""
        return object.__new__(type(self))._become(self)

    @property
    def real(self) -> Self:
        """The real parts, in the real dtype of this precision."""
        return self._part(imaginary=False)

    @property
    def imag(self) -> Self:
        """The imaginary parts; if there are none, zeros in the same blocks."""
        return self._part(imaginary=True)

    @operation
    def conj(self) -> Self:
        """Return the complex conjugate."""
        return self._mapped(operation="conjugate") if self.dtype.kind == "c" else self._unchanged()

    @operation
    def astype(self, dtype: DTypeLike) -> Self:
        """Return the values in another dtype. Complex ones become real only through `real`."""
        wanted = np.dtype(check_dtype("dtype", dtype))
        if self.dtype.kind == "c" and wanted.kind != "c":
            raise SmmTypeError(
                f"dtype is {wanted}, which would drop the imaginary parts; use A.real.astype"
            )
        return self._unchanged() if wanted == self.dtype else self._mapped(dtype=wanted)

    @operation
    def __add__(self, other: Self) -> Self:
        return self._add(other, 1, 1)

    @operation
    def __sub__(self, other: Self) -> Self:
        return self._add(other, 1, -1)

    @operation
    def __radd__(self, other: Any) -> Any:
        raise self._no_term(other)

    __rsub__ = __radd__

    def __neg__(self) -> Self:
        return self * -1

    @operation
    def __mul__(self, factor: complex) -> Self:
        if isinstance(factor, BlockArray):
            raise SmmTypeError(
                "* takes a number; use @ for the product of two matrices, multiply for that of "
                "their elements, or einsum for tensors"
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
            f"a {self._kind} does not become an array by itself; call a BlockMatrix's or "
            "BlockTensor's to_dense()"
        )

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def _queue(self, stream: Any = None, *arrays: Array) -> AbstractContextManager[Queue]:
        return self._device.matrix_queue(stream, *arrays)

    def _mapped(self, factor: complex = 1, **options: Any) -> Self:
        """Return a function of each element, given the options of `flat.combine`."""
        with self._queue() as queue:
            return self._with_data(flat.combine(queue, self._data, factor, **options))

    def _unchanged(self) -> Self:
        """Return an equal result, which must not follow a graph's replays."""
        return self._mapped() if self._data.is_replayed else self.copy()

    @operation
    def _part(self, *, imaginary: bool) -> Self:
        if self.dtype.kind != "c" and not imaginary:
            return self._unchanged()
        dtype = np.dtype(self.dtype.char.lower())
        return self._mapped(operation="imaginary" if imaginary else "", dtype=dtype)

    def _no_term(self, term: Any) -> SmmTypeError:
        remedy = f"pass a {self._kind}"
        if isinstance(term, numbers.Number):
            remedy += f", also to start a sum{self._number_remedy}"
        return SmmTypeError(
            f"a {self._kind} has no sum with an object of type {type(term).__name__}; {remedy}"
        )

    def _become(self, other: Self) -> Self:
        vars(self).update(vars(other))
        return self

    @property
    @abstractmethod
    def _data(self) -> Array: ...

    @property
    @abstractmethod
    def _device(self) -> Device: ...

    @abstractmethod
    def _with_data(self, data: Array) -> Self: ...

    @abstractmethod
    def _emptied(self, dtype: np.dtype[Any]) -> Self:
        """Return one with these sizes and no blocks."""

    @abstractmethod
    def _check_alike(self, other: Any) -> None:
        """Refuse an operand whose blocks cannot meet these one by one."""

    @abstractmethod
    def _add(self, other: Self, alpha: complex, beta: complex, **options: Any) -> Self:
        """Check another operand, and add it, given the options of `flat.combine`."""

    @abstractmethod
    def _vdot(self, other: Self) -> complex: ...

    @abstractmethod
    def _is_close(self, other: Self, rtol: float, atol: float, *, equal_nan: bool) -> bool: ...


def promoted(name: str, factor: Any, dtype: np.dtype[Any]) -> tuple[complex, np.dtype[Any]]:
    """Return a user's factor and the dtype of its products, which an imaginary part widens."""
    if dtype.kind != "c" and check_scalar(name, factor, is_complex=True).imag:
        dtype = np.promote_types(dtype, np.complex64)
    return check_factor(name, factor, dtype), dtype


def as_scalar(value: complex, dtype: np.dtype[Any]) -> complex:
    """Return a sum as the Python type that matches a dtype."""
    return complex(value) if dtype.kind == "c" else float(value.real)


def check_same(what: str, name: str, value: Any, other_name: str, other: Any) -> None:
    if value != other:
        kind, remedy = (
            (SmmTypeError, "use one dtype") if what == "dtype" else (SmmValueError, "move one")
        )
        raise kind(f"{name} has {what} {value}, but {other_name} has {other}; {remedy}")
