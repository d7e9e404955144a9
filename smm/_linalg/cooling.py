"""Fermi's function of H, from a high temperature down.

One series would need a degree of the order of width / temperature. But the occupations at one
temperature are a smooth function of those at a few times that, so the products need only grow with
the logarithm. Each stage shifts the chemical potential to where the trace is right.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit

from smm._core.errors import SmmValueError
from smm._linalg.chebyshev import BabySteps, Function, expansion, interpolant
from smm._linalg.lanczos import Interval
from smm._linalg.solver import Solver
from smm._matrix.operators import M

_RATIO = 4
"""Of two stages' temperatures. It is even, so that noise beyond 0 and 1 is folded back in."""
_FIRST_RADIUS = 12
"""The most that the spectrum's radius may be at the first stage, in units of its temperature."""
_STRIDE = 2.0
"""The longest move of a shift. A series that was good before it is not far off after it."""
_MOST_STRIDES = 64
_OUTGROWN = 3
"""Baby steps serve up to so many times the degree that they were made for."""


def occupations(
    solver: Solver, H: M, occupied: float, temperature: float, bounds: Interval
) -> tuple[M, float]:
    """Return them with the chemical potential."""
    bounds = bounds.widened(max(temperature - bounds.radius, 0))
    stages = max(0, math.ceil(math.log(bounds.radius / temperature / _FIRST_RADIUS, _RATIO)))
    weight, level = _RATIO**stages, bounds.centre
    hottest = temperature * weight
    F, shift = _stage(solver, H, bounds, lambda x: (bounds.centre - x) / hottest, occupied, weight)
    unit = Interval(0, 1).widened(solver.limit)
    while weight > 1:
        level, weight = level + temperature * weight * shift, weight // _RATIO
        F, shift = _stage(solver, F, unit, _cooler_logits, occupied, weight)
    return F, level + temperature * shift


def _cooler_logits(occupations: NDArray[Any]) -> Any:
    with np.errstate(divide="ignore"):
        return _RATIO * np.log(abs(occupations / (1 - occupations)))


def _stage(
    solver: Solver, X: M, interval: Interval, logits: Function, occupied: float, weight: float
) -> tuple[M, float]:
    """Return expit(logits(X) + shift) and the shift, for which its trace is `occupied`."""

    def fermi(shift: float, x: NDArray[Any]) -> Any:
        return expit(logits(x) + shift)

    def excess(shift: float) -> float:
        series = interpolant(partial(fermi, shift), interval, len(traces) - 1)
        return float(np.dot(series.coef, traces)) - occupied

    shift, is_root, most_degree = 0.0, False, -1
    for _ in range(_MOST_STRIDES):
        series = expansion(partial(fermi, shift), interval, solver.tolerance / weight)
        if series is None:
            break
        if series.degree() > most_degree:
            steps, most_degree = BabySteps(solver, series, X, weight), _OUTGROWN * series.degree()
            traces, more_traces = np.empty(0), steps.traces()
        while len(traces) <= series.degree():
            traces = next(more_traces)
        here = excess(shift)
        end = shift - math.copysign(_STRIDE, here)
        has_root = here * excess(end) < 0
        # In a wide gap the trace says nothing, and noise must not drive the level to an edge.
        if abs(here) <= solver.noise * X.shape[0] and (is_root or not has_root):
            return steps.sum(series.coef), shift
        shift, is_root = brentq(excess, shift, end, xtol=1e-16) if has_root else end, has_root
    raise SmmValueError(
        "n_occupied is too near 0, or too near the number of orbitals, for the chemical potential "
        "to be found; raise the temperature"
    )
