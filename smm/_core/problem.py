"""What a stack kernel is specialised for."""

import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.limits import MAX_DIMENSION

DTYPES = ("float64", "float32", "complex128", "complex64")
BLAS_LETTERS = dict(zip(DTYPES, "dszc", strict=True))
OPS = ("N", "T", "C")
SCHEDULES = ("deterministic", "atomic")
LAYOUTS = ("native", "dbcsr")

_LARGEST_SINGLE = float(np.finfo(np.float32).max)


class Triplet(NamedTuple):
    """A block shape: an m x k block of a times a k x n block of b."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class Problem:
    """One kind of stack product, on row-major blocks. Build it with `make_problem`."""

    triplet: Triplet
    dtype: str = "float64"
    op_a: str = "N"
    op_b: str = "N"
    deterministic: bool = True
    dbcsr: bool = False
    """Whether entries are DBCSR's: one-based element offsets, in the order b, a, c."""

    @property
    def schedule(self) -> str:
        return "deterministic" if self.deterministic else "atomic"

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def itemsize(self) -> int:
        return self.numpy_dtype.itemsize

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def is_double(self) -> bool:
        return self.dtype in ("float64", "complex128")

    @property
    def block_shapes(self) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
        """The shapes of a block of a, b and c as they are stored."""
        m, n, k = self.triplet
        return (
            (m, k) if self.op_a == "N" else (k, m),
            (k, n) if self.op_b == "N" else (n, k),
            (m, n),
        )

    @property
    def block_sizes(self) -> tuple[int, int, int]:
        """The elements in a block of a, b and c."""
        m, n, k = self.triplet
        return m * k, k * n, m * n

    def array_shapes(self, block_counts: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
        """Return the shapes of a, b and c when they hold so many blocks."""
        pairs = zip(block_counts, self.block_shapes, strict=True)
        return tuple((count, *shape) for count, shape in pairs)

    @property
    def users_triplet(self) -> Triplet:
        """The triplet as it was asked for; see `dbcsr_problem`."""
        m, n, k = self.triplet
        return Triplet(n, m, k) if self.dbcsr else self.triplet

    @property
    def description(self) -> dict[str, Any]:
        """The problem in a user's terms, for reports and manifests."""
        return {
            **self.users_triplet._asdict(),
            "dtype": self.dtype,
            "op_a": "N" if self.dbcsr else self.op_a,
            "op_b": "T" if self.dbcsr else self.op_b,
            "schedule": self.schedule,
            "layout": "dbcsr" if self.dbcsr else "native",
        }

    @property
    def flops(self) -> int:
        """Floating-point operations in one entry."""
        m, n, k = self.triplet
        return (8 if self.is_complex else 2) * m * n * k


def check_dimension(name: str, value: Any) -> int:
    """Return one dimension of a block as an int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SmmTypeError(f"{name} is {value!r}; pass an integer")
    size = operator.index(value)
    if not 1 <= size <= MAX_DIMENSION:
        raise SmmValueError(f"{name} is {size}; block dimensions go from 1 to {MAX_DIMENSION}")
    return size


def make_triplet(m: Any, n: Any, k: Any) -> Triplet:
    """Check three dimensions."""
    return Triplet(check_dimension("m", m), check_dimension("n", n), check_dimension("k", k))


def check_dtype(name: str, dtype: Any, allowed: tuple[str, ...] = DTYPES) -> str:
    """Return the name of a supported dtype in native byte order."""
    remedy = f"use one of {', '.join(allowed)}"
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError):
        raise SmmTypeError(f"{name} is {dtype!r}; {remedy}") from None
    if not found.isnative:
        raise SmmTypeError(
            f"{name} is {found.str}, byte-swapped; convert with astype({found.name!r})"
        )
    if found.name not in allowed:
        raise SmmTypeError(f"{name} is {found.name}; {remedy}")
    return str(found.name)


def check_op(name: str, op: Any) -> str:
    """Return "N", "T" or "C"."""
    if not isinstance(op, str) or op not in OPS:
        raise SmmValueError(f'{name} is {op!r}; use "N", "T" or "C"')
    return op


def check_switch(name: str, value: Any) -> bool:
    """Return a real boolean: text such as "False" must never count as true."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise SmmTypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def check_scalar(name: str, value: Any, is_complex: bool) -> complex:
    """Return a user's scalar as a Python number, which is real unless the blocks are complex."""
    if type(value) is float or (type(value) is int and -1 <= value <= 1):
        return value  # The usual ones, by the shortest way.
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, numbers.Complex):
        raise SmmTypeError(f"{name} has type {type(value).__name__}; pass a number on the host")
    try:
        number = complex(value)
    except OverflowError:
        raise SmmValueError(f"{name} is too large for a float; pass a smaller number") from None
    if number.imag and not is_complex:
        raise SmmTypeError(f"{name} is {value}, but the blocks are real; pass complex blocks")
    return number if is_complex else number.real


def check_factor(name: str, value: Any, dtype: np.dtype[Any]) -> complex:
    """Return a number to scale blocks by. One that only their dtype makes infinite is refused."""
    number = check_scalar(name, value, dtype.kind == "c")
    if dtype.char in "fF" and (
        _LARGEST_SINGLE < abs(number.real) < math.inf
        or _LARGEST_SINGLE < abs(number.imag) < math.inf
    ):
        raise SmmValueError(
            f"{name} is {value}, beyond the range of {dtype}; scale in steps, or use double "
            "precision"
        )
    return number


def make_problem(
    triplet: tuple[Any, Any, Any],
    dtype: Any = "float64",
    op_a: Any = "N",
    op_b: Any = "N",
    deterministic: Any = True,
) -> Problem:
    """Check a user's arguments. On real blocks "C" is the same as "T", and becomes it."""
    name = check_dtype("dtype", dtype)
    ops = check_op("op_a", op_a), check_op("op_b", op_b)
    op_a, op_b = ("T" if op == "C" and name.startswith("float") else op for op in ops)
    return Problem(
        make_triplet(*triplet), name, op_a, op_b, check_switch("deterministic", deterministic)
    )


def dbcsr_problem(triplet: Triplet, dtype: str) -> Problem:
    """Return the row-major problem that computes a product in DBCSR's column-major layout.

    Read as row-major, DBCSR's buffers hold A^T, B and C^T. Since C^T += B^T A^T, its B is the
    left operand here, transposed, and its A the right one.
    """
    m, n, k = triplet
    return Problem(Triplet(n, m, k), dtype, "T", "N", deterministic=False, dbcsr=True)
