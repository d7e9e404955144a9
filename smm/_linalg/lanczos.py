"""Where the eigenvalues of a Hermitian matrix lie, by Lanczos's iteration from a random vector.

This only estimates. Whatever is built on it must notice an eigenvalue that was missed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh_tridiagonal

from smm._linalg.vectors import Vectors, random_vectors
from smm._matrix.operators import M

MOST_STEPS = 256
"""After so many, the chance of an eigenvalue 1% of the width beyond the bounds is below 1e-16."""
_LIGHT, _CONVERGED = 0.03, 1e-3
"""A Ritz value is only passing through a gap if it has less than that of one eigenvalue's usual
weight, and a residual of more than this of the spectrum's radius."""


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def centre(self) -> float:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    def widened(self, margin: float) -> "Interval":
        return Interval(self.low - margin, self.high + margin)


class Spectrum(NamedTuple):
    """The Ritz values in rising order, which with their weights are a quadrature rule."""

    order: int
    values: NDArray[np.float64]
    weights: NDArray[np.float64]
    residuals: NDArray[np.float64]
    """An eigenvalue lies no further from each value."""

    @property
    def bounds(self) -> Interval:
        low, high = self.values[[0, -1]] + self.residuals[[0, -1]] * [-1, 1]
        return Interval(float(low), float(high))

    def gaps(self) -> list[Interval]:
        """Return the stretches that seem empty: their ends are known better than their width."""
        counts = self.weights * self.order > _LIGHT
        counts |= self.residuals < _CONVERGED * self.bounds.radius
        values, residuals = self.values[counts], self.residuals[counts]
        is_clear = np.diff(values) > 2 * (residuals[:-1] + residuals[1:])
        lows, highs = (values + residuals)[:-1][is_clear], (values - residuals)[1:][is_clear]
        return list(map(Interval, lows.tolist(), highs.tolist()))

    def count_below(self, level: float, trace: float) -> tuple[float, float]:
        """Estimate the number of eigenvalues below a level in a gap, and the standard deviation.

        The trace gives the part of a step that is linear, so only the rest is left to chance.
        """
        is_below, mean = self.values < level, self.weights @ self.values
        share, offsets = self.weights @ is_below, self.values - mean
        slope = self.weights @ (is_below * offsets) / (self.weights @ offsets**2)
        variance = 2 * self.order * self.weights @ (is_below - share - slope * offsets) ** 2
        return float(self.order * share + slope * (trace - self.order * mean)), math.sqrt(variance)


def spectra(A: M, steps: int, most_steps: int) -> Iterator[Spectrum]:
    """Yield the spectrum after so many steps, and again whenever they have doubled."""
    diagonal: list[float] = []
    couplings, last_digit = [0.0], np.finfo(A.dtype).eps
    vector = random_vectors(A)
    vector /= math.sqrt(_dot(vector, vector))
    previous = np.zeros_like(vector)
    while True:
        image = A @ vector
        previous *= couplings[-1]
        image -= previous
        diagonal.append(_dot(vector, image))
        image -= np.multiply(vector, diagonal[-1], out=previous)
        couplings.append(math.sqrt(_dot(image, image)))
        is_exact = not couplings[-1] > last_digit * (abs(diagonal[-1]) + couplings[-2])
        if is_exact or len(diagonal) == steps:
            yield _spectrum(len(vector), diagonal, couplings[1:])
            if is_exact or (steps := 2 * steps) > most_steps:
                return
        image *= 1 / couplings[-1]
        previous, vector = vector, image


def spectrum_of(A: M, steps: int) -> Spectrum:
    return next(spectra(A, steps, steps))


def _spectrum(order: int, diagonal: list[float], couplings: list[float]) -> Spectrum:
    values, vectors = eigh_tridiagonal(diagonal, couplings[:-1])
    # An eigenvalue lies between any two Ritz values, which tells more of those that have copies.
    spacings = np.diff(values, prepend=-math.inf, append=math.inf)
    residuals = np.min([couplings[-1] * abs(vectors[-1]), spacings[:-1], spacings[1:]], axis=0)
    return Spectrum(order, values, vectors[0] ** 2, residuals)


def _dot(x: Vectors, y: Vectors) -> float:
    """Return the real part, without BLAS, whose digits depend on a rank's number of threads."""
    real = x.real.dtype
    return float(np.einsum("i,i", x.view(real), y.view(real), dtype=float))
