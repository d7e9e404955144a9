"""The public functions of two matrices whose elements meet one by one."""

import math
from typing import Any

from smm._core.checks import check_scalar, check_switch
from smm._core.errors import SmmValueError
from smm._matrix.operators import M, as_scalar, checked_alike, operation, promoted
from smm._sparse import reductions
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values


@operation
def add(A: M, B: M, *, alpha: complex = 1, beta: complex = 1) -> M:
    """Return `alpha * A + beta * B` in one pass. A term whose factor is 0 is not read."""
    a, _ = checked_alike(A, B)
    alpha, dtype = promoted("alpha", alpha, a.dtype)
    beta, dtype = promoted("beta", beta, dtype)
    if alpha and beta:
        return A._add(B, alpha, beta, dtype=dtype)
    if alpha or beta:
        return (A if alpha else B)._mapped(alpha or beta, dtype=dtype)
    with A._queue() as queue:
        pattern = Pattern.empty(queue.device, a.pattern.rows, a.pattern.columns)
        return A._with(Values.empty(queue, pattern, dtype))


@operation
def vdot(A: M, B: M) -> Any:
    """Return the sum of conj(A) * B over the blocks that both have."""
    x, y = checked_alike(A, B)
    with A._queue() as queue:
        return as_scalar(reductions.vdot(queue, x, y), x.dtype)


@operation
def allclose(
    A: M, B: M, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Tell whether |A - B| <= atol + rtol |B| in every element, as `numpy.allclose` does."""
    x, y = checked_alike(A, B)
    tolerances = _tolerance("rtol", rtol), _tolerance("atol", atol)
    equal_nan = check_switch("equal_nan", equal_nan)
    with A._queue() as queue:
        return reductions.are_close(queue, x, y, *tolerances, equal_nan=equal_nan)


def _tolerance(name: str, value: Any) -> float:
    number = check_scalar(name, value, is_complex=True)
    if number.imag or not 0 <= number.real < math.inf:
        raise SmmValueError(f"{name} is {value}; pass 0 or a finite positive number")
    return number.real
