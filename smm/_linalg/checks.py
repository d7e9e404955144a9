"""Checks of the solvers' arguments."""

import math
from typing import Any

from smm._core.checks import check_scalar
from smm._core.errors import SmmTypeError, SmmValueError
from smm._linalg.solver import Solver, size_of
from smm._matrix.operators import M, Matrix, checked_pair

_ASYMMETRY = 32
"""How many times the noise an element may differ from its mirror image."""
_WORST_ASYMMETRY = 1e-3


def check_square(name: str, A: Any) -> None:
    if not isinstance(A, Matrix):
        raise SmmTypeError(
            f"{name} has type {type(A).__name__}; pass a BlockMatrix or a DistributedMatrix"
        )
    pattern = A._values.pattern
    pattern.rows.check_matches(pattern.columns, f"{name}.row_sizes", f"{name}.col_sizes")
    if not A.shape[0]:
        raise SmmValueError(f"{name} has no rows, and so no eigenvalues; pass a larger matrix")


def check_like(name: str, A: Any, H: Any) -> None:
    a, h = checked_pair(A, H, (name, "H"))
    check_square(name, A)
    a.pattern.rows.check_matches(h.pattern.rows, f"{name}.row_sizes", "H.row_sizes")


def normalised(solver: Solver, name: str, A: M) -> tuple[M, float]:
    """Return a Hermitian matrix over its size, and that size."""
    if not math.isfinite(size := size_of(A)):
        raise SmmValueError(f"{name} holds an inf or a NaN; pass finite values")
    A = A / size
    mirrored = A.H
    asymmetry = (A - mirrored).max_abs()
    if asymmetry > min(_ASYMMETRY * solver.noise, _WORST_ASYMMETRY):
        raise SmmValueError(
            f"{name} is not Hermitian: an element is {asymmetry * size:.2g} away from its mirror "
            f"image; if that is noise, pass ({name} + {name}.H) / 2"
        )
    return (A + mirrored) / 2 if asymmetry else A, size


def checked_filling(n_occupied: Any, temperature: Any, order: int) -> tuple[float, float]:
    """Return both as floats."""
    occupied = float(check_scalar("n_occupied", n_occupied, is_complex=False).real)
    warmth = float(check_scalar("temperature", temperature, is_complex=False).real)
    if not 0 <= warmth < math.inf:
        raise SmmValueError(f"temperature is {temperature}; pass 0 or a finite positive number")
    if not 0 <= occupied <= order:
        raise SmmValueError(
            f"n_occupied is {n_occupied}, but there are {order} orbitals; use 0 to {order}"
        )
    if not (warmth or occupied.is_integer()):
        raise SmmValueError(f"n_occupied is {n_occupied}; pass a whole number, or a temperature")
    return occupied, warmth
