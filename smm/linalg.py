"""Functions of Hermitian block matrices, by filtered products. docs/solvers.md is their manual.

Each takes a `BlockMatrix`, or a `DistributedMatrix` on all ranks together, and two options:

    eps: The filter of the products, relative to the size of the matrix's eigenvalues.
    callback: After each product, it gets an object with `stage`, `iterations` and `nblocks`.
"""

import math
from collections.abc import Callable
from typing import Any

from smm._core.errors import SmmTypeError, SmmValueError
from smm._linalg import roots
from smm._linalg.checks import check_like, check_square, checked_filling, normalised
from smm._linalg.density import DensityResult, orthonormal_density
from smm._linalg.functions import function_of
from smm._linalg.solver import Callback, Solver
from smm._matrix.block_array import operation
from smm._matrix.functions import vdot
from smm._matrix.operators import M

__all__ = ["density_matrix", "inverse", "inverse_sqrt", "matrix_function", "sign", "sqrt"]


@operation
def density_matrix(
    H: M,
    S: M | None = None,
    *,
    n_occupied: float,
    eps: float,
    temperature: float = 0,
    inverse_sqrt: M | None = None,
    callback: Callback | None = None,
) -> DensityResult[M]:
    """Return the density matrix of H c = e S c, with its band energy and chemical potential.

    Args:
        S: The overlap, which is positive definite; by default the identity.
        n_occupied: The doubly occupied orbitals. With a temperature it may be a fraction.
        temperature: In the units of H. At 0, there must be a gap above the occupied orbitals.
        inverse_sqrt: S^(-1/2), if it is at hand, or any other Z for which Z.H @ S @ Z is I.
            If it is slightly off, it is refined first.
    """
    solver, h, unit = _started("H", H, eps, callback)
    occupied, temperature = checked_filling(n_occupied, temperature, H.shape[0])
    if S is None:
        if inverse_sqrt is not None:
            raise SmmTypeError("inverse_sqrt is given without S; pass both")
        density, level = orthonormal_density(solver, h, occupied, temperature / unit)
    else:
        check_like("S", S, H)
        s, size = normalised(solver, "S", S)
        if inverse_sqrt is None:
            Z = roots.inverse_factor(solver, s)
        else:
            check_like("inverse_sqrt", inverse_sqrt, H)
            Z = roots.given_factor(solver, s, inverse_sqrt * math.sqrt(size))
        solver.stage, unit = "change of basis", unit / size
        h = solver.congruence(Z, h)
        density, level = orthonormal_density(solver, h, occupied, temperature / unit)
        solver.stage = "change of basis"
        density = solver.hermitian_product(solver.product(Z, density), Z.H, scale=1 / size)
    return DensityResult(density, 2 * vdot(density, H).real, level * unit, solver.iterations)


@operation
def inverse_sqrt(S: M, *, eps: float, callback: Callback | None = None) -> M:
    """Return S^(-1/2), for a positive definite S."""
    solver, s, size = _started("S", S, eps, callback)
    return roots.inverse_factor(solver, s, hermitian=True) / math.sqrt(size)


@operation
def sqrt(S: M, *, eps: float, callback: Callback | None = None) -> M:
    """Return S^(1/2), for a positive definite S."""
    solver, s, size = _started("S", S, eps, callback)
    Z = roots.inverse_factor(solver, s)
    return solver.hermitian_product(s, Z, scale=math.sqrt(size))


@operation
def inverse(S: M, *, eps: float, callback: Callback | None = None) -> M:
    """Return S^(-1), for a positive definite S."""
    solver, s, size = _started("S", S, eps, callback)
    Z = roots.inverse_factor(solver, s)
    return solver.hermitian_product(Z, Z.H, scale=1 / size)


@operation
def sign(A: M, *, eps: float, callback: Callback | None = None) -> M:
    """Return A with each eigenvalue replaced by its sign. None may be 0."""
    solver, a, _ = _started("A", A, eps, callback)
    solver.stage = "sign"
    found = roots.sign(solver, a)
    if found is None:
        raise SmmValueError(
            "A has no gap around 0 that stands out from the noise; shift it, or, if there is a "
            f"gap, {solver.remedy}"
        )
    return found[0]


@operation
def matrix_function(
    A: M, f: Callable[[Any], Any], *, eps: float, callback: Callback | None = None
) -> M:
    """Return f(A), by a Chebyshev expansion.

    Args:
        f: Takes a NumPy array of numbers, and gives its real or complex value at each. It must be
            smooth from the lowest eigenvalue to the highest.
    """
    solver, a, size = _started("A", A, eps, callback)
    return function_of(solver, a, size, f)


def _started(name: str, A: M, eps: Any, callback: Callback | None) -> tuple[Solver, M, float]:
    check_square(name, A)
    solver = Solver(A, eps, callback)
    return solver, *normalised(solver, name, A)
