"""The public functions of two matrices, or two tensors, whose elements meet one by one."""

import math
from typing import Any, TypeVar

from smm._core.checks import check_scalar, check_switch
from smm._core.errors import SmmTypeError, SmmValueError
from smm._matrix.block_array import BlockArray, as_scalar, operation, promoted

Blocks = TypeVar("Blocks", bound=BlockArray)


@operation
def add(A: Blocks, B: Blocks, *, alpha: complex = 1, beta: complex = 1) -> Blocks:
    """Return `alpha * A + beta * B` in one pass. A term whose factor is 0 is not read."""
    _check_alike(A, B)
    alpha, dtype = promoted("alpha", alpha, A.dtype)
    beta, dtype = promoted("beta", beta, dtype)
    if alpha and beta:
        return A._add(B, alpha, beta, dtype=dtype)
    if alpha or beta:
        return (A if alpha else B)._mapped(alpha or beta, dtype=dtype)
    return A._emptied(dtype)


@operation
def vdot(A: Blocks, B: Blocks) -> Any:
    """Return the sum of conj(A) * B over the blocks that both have."""
    _check_alike(A, B)
    return as_scalar(A._vdot(B), A.dtype)


@operation
def allclose(
    A: Blocks, B: Blocks, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Tell whether |A - B| <= atol + rtol |B| in every element, as `numpy.allclose` does."""
    _check_alike(A, B)
    tolerances = _tolerance("rtol", rtol), _tolerance("atol", atol)
    return A._is_close(B, *tolerances, equal_nan=check_switch("equal_nan", equal_nan))


def _check_alike(A: Any, B: Any) -> None:
    if not isinstance(A, BlockArray):
        kind = B._kind if isinstance(B, BlockArray) else "BlockMatrix"
        raise SmmTypeError(f"A has type {type(A).__name__}; pass a {kind}")
    A._check_alike(B)


def _tolerance(name: str, value: Any) -> float:
    number = check_scalar(name, value, is_complex=True)
    if number.imag or not 0 <= number.real < math.inf:
        raise SmmValueError(f"{name} is {value}; pass 0 or a finite positive number")
    return number.real
