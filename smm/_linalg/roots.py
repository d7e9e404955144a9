"""The sign, and the inverse square root: two uses of one iteration.

Given the Gram matrix G of X, the step X <- X q(G) makes G the identity if q(x) is x^(-1/2). Each
step measures the spectrum of G, and takes a polynomial for q that suits it. A short one narrows
the spectrum, and as soon as one of moderate degree is accurate on all of it, that is the last.
"""

import math
from typing import NamedTuple

from numpy.polynomial import Chebyshev

from smm._core.errors import SmmValueError
from smm._linalg.chebyshev import evaluate, expansion, interpolant
from smm._linalg.lanczos import Interval, Spectrum, spectrum_of
from smm._linalg.solver import WORST_ERROR, Solver
from smm._linalg.vectors import distance_from_identity, largest_row, probes
from smm._matrix.operators import M

_LANCZOS_STEPS = 16
_DEGREE = 4
"""Even, which makes q positive beyond its interval too. So no eigenvalue ever changes its sign."""
_LAST_DEGREE = 12
_WIDEST = 100
"""The ratio of an interval's ends. On a wider one, q would bring large eigenvalues near 0."""
_MARGIN = 0.05
"""Of the radius, for the eigenvalues that so few steps of Lanczos have not found."""
_STALE, _FURTHEST = 32, 0.1
"""A given factor is refined if it is off by so many times the noise, and refused from so far."""
_REMEDY = "remove the vectors that depend on others, or add a multiple of the identity"


class Step(NamedTuple):
    series: Chebyshev
    is_last: bool

    @property
    def gain(self) -> float:
        """By how much it multiplies small singular values of X. None gains more."""
        return float(self.series(0.0))


def sign(solver: Solver, U: M, least: float = 0, weight: float = 1) -> tuple[M, float] | None:
    """Return the sign, and how far from 0 all eigenvalues are.

    There is none if one is nearer than `least`, or so near that noise may have decided its sign.
    """
    gain = 1.0
    while (least := max(least, solver.noise / WORST_ERROR)) < 1:
        square = solver.hermitian_product(U, U, weight=weight)
        spectrum = spectrum_of(square, _LANCZOS_STEPS)
        if not spectrum.values[-1] > 0:
            break
        step = _step(solver, spectrum)
        factor = evaluate(solver, step.series, square, weight)
        U = solver.hermitian_product(U, factor, weight=weight)
        if step.is_last:
            if (nearest := math.sqrt(step.series.domain[0])) < least:
                break
            if not solver.is_safe(solver.noise):
                solver.accept(weight * distance_from_identity(U, U), "the result")
            return U, nearest / gain
        gain, least = gain * step.gain, least * step.gain
    return None


def inverse_factor(solver: Solver, S: M, Z: M | None = None, *, hermitian: bool = False) -> M:
    """Return a Z for which Z^H S Z is the identity. It is S^(-1/2), but for a rotation by noise.

    Each step forms the Gram matrix from S itself, and so mends the errors of those before it, or
    of a given Z.
    """
    solver.stage = "inverse square root"
    gram, gain = (S, 1.0) if Z is None else (solver.congruence(Z, S), largest_row(Z @ probes(Z)))
    while gain**2 * solver.last_digit < WORST_ERROR:
        spectrum = spectrum_of(gram, _LANCZOS_STEPS)
        if spectrum.values[0] <= (0 if Z is None else -spectrum.values[-1] / _WIDEST):
            raise SmmValueError(f"S is not positive definite; {_REMEDY}")
        step = _step(solver, spectrum)
        factor = evaluate(solver, step.series, gram)
        if Z is not None:
            multiply = solver.hermitian_product if hermitian and step.is_last else solver.product
            factor = multiply(Z, factor)
        Z, gain = factor, gain * step.gain
        if step.is_last:
            if not solver.is_safe(gain * (solver.noise + gain * solver.last_digit)):
                solver.accept(distance_from_identity(Z.H, S, Z), "the inverse square root of S")
            return Z
        gram = solver.congruence(Z, S)
    raise SmmValueError(f"S is not positive definite, but singular in {S.dtype}; {_REMEDY}")


def given_factor(solver: Solver, S: M, Z: M) -> M:
    """Return the user's Z, refined if it belongs to a coarser filter or to a slightly other S."""
    if not (distance := distance_from_identity(Z.H, S, Z)) <= _FURTHEST:
        raise SmmValueError(
            f"inverse_sqrt.H @ S @ inverse_sqrt is {distance:.1g} away from the identity; pass "
            "that of this S"
        )
    is_fresh = distance <= min(_STALE * solver.noise, solver.limit)
    return Z if is_fresh else inverse_factor(solver, S, Z)


def _step(solver: Solver, spectrum: Spectrum) -> Step:
    bounds = spectrum.bounds
    low, high = bounds.widened(max(_MARGIN * bounds.radius, solver.noise * bounds.high))
    interval = Interval(max(low, high / _WIDEST), high)
    if low == interval.low:
        series = expansion(lambda x: x**-0.5, interval, solver.tolerance)
        if series and series.degree() <= _LAST_DEGREE:
            return Step(series, is_last=True)
    return Step(interpolant(lambda x: x**-0.5, interval, _DEGREE), is_last=False)
