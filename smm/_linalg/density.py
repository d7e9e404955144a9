"""The density matrix in an orthonormal basis: by purification across a gap, or else by cooling."""

import math
from dataclasses import dataclass
from typing import Generic

from smm._core.errors import SmmValueError
from smm._linalg.cooling import occupations
from smm._linalg.purification import Folded, across_gap, look, projector, safe_bounds
from smm._linalg.solver import WORST_ERROR, Solver
from smm._matrix.operators import M


@dataclass(frozen=True)
class DensityResult(Generic[M]):
    density: M
    """The trace of `density @ S` is `n_occupied`."""
    band_energy: float
    """Twice the trace of `density @ H`."""
    chemical_potential: float
    """Where the occupied orbitals end at a gap, a level near its middle."""
    iterations: int
    """The sparse products that it took."""


def orthonormal_density(
    solver: Solver, H: M, occupied: float, temperature: float
) -> tuple[M, float]:
    """Return it with the chemical potential."""
    order = H.shape[0]
    if occupied in (0, order):
        return solver.identity * float(occupied > 0), math.inf if occupied else -math.inf
    solver.stage = "purification"
    # A trace must tell one count of eigenvalues from the next.
    solver.tolerance = min(solver.tolerance, WORST_ERROR / order)
    seen = look(H, occupied, solver.noise / WORST_ERROR)
    start = Folded(H, blur=solver.noise * max(1, -seen.bounds.low, seen.bounds.high))
    # Fermi's function has a slope of 1 / 4T, and is flat from `frozen` off its middle.
    can_cool = start.blur < WORST_ERROR * 4 * temperature
    frozen, found = -temperature * math.log(solver.tolerance), None
    if occupied.is_integer() and not can_cool:
        found = projector(solver, start, occupied, seen)
    elif occupied.is_integer() and seen.gap and seen.gap.radius > frozen:
        found = across_gap(solver, start, occupied, seen)
    if found and found.gap.radius >= frozen:
        return found.matrix, found.gap.centre
    if not can_cool:
        raise SmmValueError(f"the temperature is lost in the noise; raise it, or {solver.remedy}")
    solver.stage = "cooling"
    return occupations(solver, H, occupied, temperature, safe_bounds(H, seen))
