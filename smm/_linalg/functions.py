"""Any smooth function of a matrix, by one Chebyshev series."""

from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.typing import NDArray

from smm._core.errors import SmmTypeError, SmmValueError
from smm._linalg.chebyshev import MAX_DEGREE, BabySteps, Function, expansion, times_vectors
from smm._linalg.lanczos import Interval, spectra
from smm._linalg.solver import Solver
from smm._linalg.vectors import largest_row, probes
from smm._matrix.functions import add
from smm._matrix.operators import M

_LANCZOS_STEPS = 64, 1024
"""More steps give tighter bounds, which a function with a singularity nearby needs."""
_MOST_GROWTH = 8
"""Of the probes under a Chebyshev polynomial, which is at most 1 on its interval."""
_ROUNDINGS = 32


def function_of(solver: Solver, A: M, size: float, f: Function) -> M:
    """Return f(size A)."""
    if not callable(f):
        raise SmmTypeError(f"f has type {type(f).__name__}; pass a function, such as numpy.exp")
    solver.stage, vectors = "series", probes(A)
    for spectrum in spectra(A, *_LANCZOS_STEPS):
        low, high = spectrum.bounds
        bounds = spectrum.bounds.widened(_ROUNDINGS * solver.last_digit * max(1, -low, high))
        with np.errstate(all="ignore"):
            series = expansion(partial(_values, f, size), bounds, solver.tolerance)
            if series is None:
                continue
            scale = float(np.abs(series.coef).sum()) or 1.0
            expected, last = times_vectors(series / scale, A, vectors)
            if not largest_row(last) < _MOST_GROWTH:
                continue
        F = _summed(solver, series / scale, A)
        solver.accept(largest_row(F @ vectors.astype(F.dtype) - expected), "f(A)")
        return scale * F
    raise SmmValueError(_not_smooth(Interval(low * size, high * size)))


def _summed(solver: Solver, series: Chebyshev, A: M) -> M:
    """A complex series is summed in two parts, each of which is Hermitian."""
    steps = BabySteps(solver, series, A, 1)
    real = steps.sum(series.coef.real)
    return add(real, steps.sum(series.coef.imag), beta=1j) if series.coef.imag.any() else real


def _values(f: Function, size: float, x: NDArray[Any]) -> NDArray[Any]:
    try:
        values = np.broadcast_to(f(size * x), x.shape)
        return values.astype(complex if values.dtype.kind == "c" else float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise SmmTypeError(
            f"f gives no number for each element of an array ({error}); see numpy.vectorize"
        ) from error


def _not_smooth(bounds: Interval) -> str:
    return (
        f"f is not finite, or too rough for a series of degree {MAX_DEGREE}, from {bounds.low:.3g} "
        f"to {bounds.high:.3g}, where the eigenvalues of A lie; smooth it, or use a larger eps"
    )
