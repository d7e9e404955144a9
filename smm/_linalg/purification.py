"""The projector on the lowest eigenvectors of H.

Lanczos's iteration proposes the gap above them. Each *fold* then squares the matrix about the
middle of the band on one side, which doubles the gap's share of the spectrum. Once both bands are
narrow, `sign` finishes, and the trace proves that the gap was the right one.

A gap that is too narrow to be seen is first widened by folds about the spectrum's ends. That is
second-order spectral projection (SP2), which the trace alone steers.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from smm._core.errors import SmmValueError
from smm._linalg.lanczos import MOST_STEPS, Interval, spectra, spectrum_of
from smm._linalg.roots import sign
from smm._linalg.solver import WORST_ERROR, Solver
from smm._matrix.functions import add, vdot
from smm._matrix.operators import M

_FIRST_LOOK = 32
"""Steps of Lanczos's iteration. They show a gap of about a tenth of the spectrum."""
_FOLDS_BETWEEN_LOOKS = 4
_NARROW = 0.04
"""A band's radius over the distance of the bands. From here on a series is cheaper than folds."""
_MARGIN = 0.02
"""Of the spectrum's radius. An eigenvalue at its very end would never move."""
_DEVIATIONS = 4
_MISCOUNT = 0.25
"""The most by which noise may move a count of eigenvalues."""


class Projector(NamedTuple, Generic[M]):
    matrix: M
    gap: Interval
    """H has no eigenvalue in it."""


class Look(NamedTuple):
    bounds: Interval
    gap: Interval | None


class Fold(NamedTuple):
    """The parabola that rises from its vertex to 1 at `far`, or from -1 at `far` to its vertex."""

    vertex: float
    far: float

    @property
    def reach(self) -> float:
        return self.far - self.vertex

    def __call__(self, x: float) -> float:
        return math.copysign(((x - self.vertex) / self.reach) ** 2, self.reach)

    def image(self, band: Interval) -> Interval:
        nearest = min(max(self.vertex, band.low), band.high)
        values = [self(x) for x in (*band, nearest)]
        return Interval(min(values), max(values))

    def origin(self, y: float) -> float:
        return self.vertex + self.reach * math.sqrt(max(y if self.reach > 0 else -y, 0))

    def slope(self, x: float) -> float:
        return 2 * abs(x - self.vertex) / self.reach**2


class Folded(NamedTuple, Generic[M]):
    """What some folds have made of H."""

    matrix: M
    blur: float
    """How far noise may have moved the eigenvalues of H itself."""
    folds: Sequence[Fold] = ()

    def folded(self, solver: Solver, fold: Fold) -> "Folded[M]":
        X = solver.shifted(self.matrix, fold.vertex, 1 / fold.reach)
        square = solver.hermitian_product(X, X, alpha=math.copysign(1, fold.reach))
        return Folded(square, self.blur, (*self.folds, fold))

    def origin(self, value: float) -> float:
        """Return the eigenvalue of H that has become a value near the gap."""
        for fold in reversed(self.folds):
            value = fold.origin(value)
        return value

    def least_gap(self, solver: Solver, value: float) -> float:
        """Return the radius that a gap around a value needs, to stand out from the noise."""
        blur, value = self.blur, self.origin(value)
        for fold in self.folds:
            blur, value = blur * fold.slope(value) + solver.noise, fold(value)
        return blur / WORST_ERROR


def look(X: M, occupied: float, least: float, steps: int = MOST_STEPS, sure: bool = False) -> Look:
    """Look for a gap above the occupied eigenvalues, with at least some radius.

    Their count is an estimate. With `sure`, it must leave no room for another whole number.
    """
    trace = X.trace().real
    for spectrum in spectra(X, _FIRST_LOOK, steps):
        for gap in sorted(spectrum.gaps(), key=lambda gap: -gap.radius):
            if gap.radius > least:
                count, deviation = spectrum.count_below(gap.centre, trace)
                doubt = _DEVIATIONS * deviation + _MISCOUNT
                if abs(count - occupied) < doubt and not (sure and doubt > 1 - _MISCOUNT):
                    return Look(spectrum.bounds, gap)
    return Look(spectrum.bounds, None)


def safe_bounds(H: M, seen: Look) -> Interval:
    """A look that has found a gap may have ended too early to be sure of the spectrum's ends."""
    bounds = seen.bounds if seen.gap is None else spectrum_of(H, MOST_STEPS).bounds
    return bounds.widened(_MARGIN * bounds.radius)


def across_gap(solver: Solver, X: Folded[M], occupied: float, seen: Look) -> Projector[M] | None:
    """Return the projector, if a gap was seen, and it turns out to be the right one."""
    if seen.gap is None:
        return None
    lower, upper = (
        Interval(seen.bounds.low, seen.gap.low),
        Interval(seen.gap.high, seen.bounds.high),
    )
    while max(lower.radius, upper.radius) > _NARROW * (upper.centre - lower.centre):
        is_lower = lower.radius > upper.radius
        fold = Fold(lower.centre, upper.high) if is_lower else Fold(upper.centre, lower.low)
        X, lower, upper = X.folded(solver, fold), fold.image(lower), fold.image(upper)
    if X.folds and not X.matrix.max_abs() < 2:  # An eigenvalue beyond the bounds has run away.
        return None
    between = Interval(lower.centre, upper.centre)
    level, radius = between.centre, between.radius
    least = X.least_gap(solver, level) / radius
    found = sign(solver, solver.shifted(X.matrix, level, 1 / radius), least, weight=0.5)
    if found is None:
        return None
    U, clear = found
    if not abs(_count_negative(solver, U) - occupied) < _MISCOUNT:
        return None
    gap = Interval(X.origin(level - clear * radius), X.origin(level + clear * radius))
    return Projector(add(solver.identity, U, alpha=0.5, beta=-0.5), gap)


def _count_negative(solver: Solver, U: M) -> float:
    """Count the eigenvalues near -1, where all others are near 1.

    In a large matrix, their errors add up to a whole number. Those of (3U - U^3) / 2 are squared.
    """
    order, trace = U.shape[0], U.trace().real
    if (drift := solver.noise * order) > 2 * _MISCOUNT:
        square = solver.hermitian_product(U, U, out=U, keep_pattern=True, weight=drift / _MISCOUNT)
        trace = (3 * trace - vdot(square, U).real) / 2
    return float(order - trace) / 2


def projector(solver: Solver, X: Folded[M], occupied: float, seen: Look) -> Projector[M]:
    """Return it by any means, given a first look at H."""
    if found := across_gap(solver, X, occupied, seen):
        return found
    bounds, order, sure = safe_bounds(X.matrix, seen).widened(X.blur), X.matrix.shape[0], False
    while (least := X.least_gap(solver, bounds.centre)) < bounds.radius:
        if X.folds:
            seen = look(X.matrix, occupied, least, _FIRST_LOOK, sure)
            if found := across_gap(solver, X, occupied, seen):
                return found
        sure = sure or seen.gap is not None  # Or a wrong gap would be tried again and again.
        for _ in range(_FOLDS_BETWEEN_LOOKS):
            count = (order * bounds.high - X.matrix.trace().real) / (2 * bounds.radius)
            fold = Fold(bounds.high, bounds.low) if count > occupied else Fold(*bounds)
            X, bounds = X.folded(solver, fold), fold.image(bounds)
    raise SmmValueError(
        f"H has no gap above its {occupied:.0f} lowest eigenvalues that stands out from the noise; "
        f"raise the temperature, or, if there is a gap, {solver.remedy}"
    )
