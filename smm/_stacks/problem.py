"""What a stack kernel is specialised for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smm._core.checks import check_dimension, check_dtype, check_switch
from smm._core.errors import SmmValueError
from smm._core.memo import remembered

OPS = ("N", "T", "C")
SCHEDULES = ("deterministic", "atomic")
LAYOUTS = ("native", "dbcsr")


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

    @remembered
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

    @remembered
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
        (na, nb, nc), (a, b, c) = block_counts, self.block_shapes
        return (na, *a), (nb, *b), (nc, *c)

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

    @remembered
    def flops(self) -> int:
        """Floating-point operations in one entry."""
        m, n, k = self.triplet
        return (8 if self.is_complex else 2) * m * n * k


def make_triplet(m: Any, n: Any, k: Any) -> Triplet:
    """Check three dimensions."""
    return Triplet(check_dimension("m", m), check_dimension("n", n), check_dimension("k", k))


def check_op(name: str, op: Any) -> str:
    """Return "N", "T" or "C"."""
    if not isinstance(op, str) or op not in OPS:
        raise SmmValueError(f'{name} is {op!r}; use "N", "T" or "C"')
    return op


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
