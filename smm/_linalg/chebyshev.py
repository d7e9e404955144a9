"""Chebyshev series of a matrix, in about twice the root of their degree in products.

This is Paterson and Stockmeyer's scheme. The *baby steps* T_0 to T_s are formed, and the series
becomes a short one in T_s, whose coefficients are sums of baby steps. Clenshaw's recurrence sums
that from its small end. Each matrix is filtered as coarsely as its share in the result allows.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Generic

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.polynomial.chebyshev import chebpts1
from numpy.typing import NDArray
from scipy.fft import dct

from smm._linalg.lanczos import Interval
from smm._linalg.solver import Solver
from smm._linalg.vectors import Vectors
from smm._matrix.functions import add, vdot
from smm._matrix.operators import M

Function = Callable[[NDArray[np.float64]], NDArray[Any]]

MAX_DEGREE = 4096
_SAMPLES = 4 * MAX_DEGREE
_ROUNDING = 4 * np.finfo(float).eps
"""Of a coefficient, over the sum of them all."""


def interpolant(f: Function, interval: Interval, degree: int) -> Chebyshev:
    values = f(interval.centre + interval.radius * chebpts1(degree + 1)[::-1])
    coefficients = dct(values / (degree + 1))
    coefficients[0] /= 2
    return Chebyshev(coefficients, interval)


def expansion(f: Function, interval: Interval, tolerance: float) -> Chebyshev | None:
    """Return the shortest series within a relative tolerance of f, if `MAX_DEGREE` is enough."""
    series = interpolant(f, interval, _SAMPLES - 1)
    sizes = np.abs(series.coef)
    whole = sizes.sum()
    sizes[sizes < _ROUNDING * whole] = 0
    degree = int(np.count_nonzero(np.cumsum(sizes[:0:-1]) > tolerance * whole))
    return series.cutdeg(degree) if degree <= MAX_DEGREE and math.isfinite(whole) else None


def times_vectors(series: Chebyshev, A: M, x: Vectors) -> tuple[Vectors, Vectors]:
    """Return series(A) @ x, and the same for the polynomial of the next degree."""
    offset, scale = map(float, series.mapparms())
    before, term = x, scale * (A @ x) + offset * x
    total = series.coef[0] * x
    for coefficient in series.coef[1:]:
        total = total + coefficient * term
        before, term = term, 2 * (scale * (A @ term) + offset * term) - before
    return total, term


def evaluate(solver: Solver, series: Chebyshev, A: M, weight: float = 1) -> M:
    return BabySteps(solver, series, A, weight).sum(series.coef)


class BabySteps(Generic[M]):
    """They serve any series on the same interval that falls off as the given one does."""

    def __init__(self, solver: Solver, series: Chebyshev, A: M, weight: float) -> None:
        self._solver, self._weight = solver, weight
        # However small a term is, it keeps its large blocks: their loss would add up in an energy.
        self._least_share = math.sqrt(solver.noise)
        interval = Interval(*series.domain.tolist())
        steps: list[M] = [solver.identity, solver.shifted(A, interval.centre, 1 / interval.radius)]
        shares = weight * np.abs(series.coef) * np.arange(len(series))
        for i in range(2, round(math.sqrt(series.degree())) + 1):
            share = max(float(shares[i:].sum()) / i, self._least_share)
            halves = [steps[j].filter(solver.threshold(share)) for j in {i // 2, i - i // 2}]
            steps.append(self._next(halves[0], halves[-1], steps[i % 2], share))
        self._steps: list[M] = steps

    def sum(self, coefficients: NDArray[Any]) -> M:
        """Return the series of the matrix."""
        solver, giant = self._solver, self._steps[-1]
        *rows, top = _in_giant_steps(coefficients, len(self._steps) - 1)
        total, later, size = self._combined(top), None, float(abs(top[1:]).sum())
        if rows:
            total = total.filter(solver.threshold(self._weight_of(size)))
        for j, row in reversed(list(enumerate(rows))):
            term = self._combined(row) if later is None else self._combined(row) - later
            size += float(abs(row[1:]).sum() + abs(top[0]))
            top, later, weight = row, total, self._weight_of(size)
            total = solver.hermitian_product(
                giant, total, alpha=2 if j else 1, beta=1, out=term, weight=weight
            )
        return total

    def _weight_of(self, size: float) -> float:
        """Return that of a partial sum, given the size of all in it but the identity."""
        return max(self._weight, self._least_share / max(size, self._solver.tolerance))

    def traces(self) -> Iterator[NDArray[np.float64]]:
        """Yield the traces of T_0, T_1 and so on. Each longer list takes one more product."""
        identity, *babies = self._steps
        traces = [each.trace().real for each in self._steps]
        before, giant = identity, babies[-1]
        while True:
            middle = len(traces) - 1
            for i, baby in enumerate(babies, 1):
                traces.append(2 * vdot(baby, giant).real - traces[middle - i])
            yield np.array(traces)
            before, giant = giant, self._next(babies[-1], giant, before, self._weight)

    def _next(self, A: M, B: M, C: M, weight: float) -> M:
        """Return T_(a + b), given T_a, T_b and T_(a - b)."""
        return self._solver.hermitian_product(A, B, alpha=2, beta=-1, out=C, weight=weight)

    def _combined(self, coefficients: NDArray[Any]) -> M:
        """Return a sum of baby steps. The sparsest come first, which keeps the sums short."""
        terms = zip(coefficients.tolist(), self._steps, strict=False)
        (factor, total), *others = sorted(terms, key=lambda term: term[1].nblocks)
        for coefficient, step in others:
            factor, total = 1, add(total, step, alpha=factor, beta=coefficient)
        return total if others else factor * total


def _in_giant_steps(coefficients: NDArray[Any], s: int) -> list[NDArray[np.float64]]:
    """Return rows such that the series is the sum of rows[j][i] T_i T_js. Only the last has i = s.

    It follows from T_(js + i) = 2 T_i T_js - T_(js - i).
    """
    left, rows = np.array(coefficients), []
    for start in range((len(left) - 2) // s * s, 0, -s):
        above = left[start + 1 :]
        rows.append(np.r_[left[start], 2 * above])
        left[start - len(above) : start] -= above[::-1]
        left = left[:start]
    return [left, *reversed(rows)]
