"""One call of a solver: its filter, its products, and what it takes as an answer.

All matrices in this package are scaled so that their eigenvalues are about 1 in size.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from smm._core.checks import check_eps
from smm._core.errors import SmmTypeError, SmmValueError
from smm._matrix.functions import add
from smm._matrix.matrix import BlockMatrix
from smm._matrix.operators import M
from smm._matrix.products import matmul

WORST_ERROR = 0.03
"""Relative. Whatever `eps` is, a result that is further off is no answer."""
_ROUNDINGS = 32
"""The noise of a product without a filter, in units of the last digit."""
_ROW_ERRORS = 100
"""The most that the errors in a row come to, in units of one of them."""
_SERIES_SHARE = 1 / 128
"""Of the noise, for cutting a series short: that error adds up in a trace, while noise cancels."""


class Progress(NamedTuple):
    """What a callback gets after each product."""

    stage: str
    iterations: int
    nblocks: int


Callback = Callable[[Progress], object]


class Solver:
    def __init__(self, A: M, eps: Any, callback: Callback | None) -> None:
        if callback is not None and not callable(callback):
            raise SmmTypeError(f"callback has type {type(callback).__name__}; pass a function")
        self.eps, self._callback, self._dtype = check_eps(eps), callback, A.dtype
        if self.eps > WORST_ERROR:
            raise SmmValueError(f"eps is {eps}, too coarse to converge; use {WORST_ERROR} at most")
        self.last_digit = float(np.finfo(A.dtype).eps)
        self.noise = max(self.eps, _ROUNDINGS * self.last_digit)
        self.tolerance = self.noise * _SERIES_SHARE
        # A result must keep half of the filter's digits, or a third of the dtype's.
        self.limit = min(max(self.eps ** (1 / 2), self.last_digit ** (1 / 3)), WORST_ERROR)
        self.identity: Any = A.identity_like()
        self.stage, self.iterations = "", 0

    @property
    def remedy(self) -> str:
        """What would make the noise smaller."""
        if self.noise == self.eps:
            return f"use a smaller eps than {self.eps:g}"
        return f"{self._dtype} has too few digits for this"

    def product(self, A: M, B: M, *, weight: float = 1, **options: Any) -> M:
        """Return alpha A @ B + beta out, as a new matrix.

        Args:
            weight: By how much an error in it grows on its way to the solver's result.
        """
        if "out" in options:
            options["out"] = options["out"].copy()
        result: M = matmul(A, B, eps=self.threshold(weight), **options)
        self.iterations += 1
        if self._callback:
            self._callback(Progress(self.stage, self.iterations, result.nblocks))
        return result

    def hermitian_product(self, A: M, B: M, *, scale: float = 1, **options: Any) -> M:
        """Do as `product` does, for a result that is Hermitian but for noise.

        Args:
            scale: Takes a final result, and its filter, back to the user's units.
        """
        if scale != 1:
            options |= {"alpha": scale, "weight": 1 / scale}
        # Over MPI, the mirror images would cost a second exchange, which nothing overlaps.
        return self.product(A, B, hermitian=isinstance(A, BlockMatrix), **options)

    def shifted(self, A: M, shift: float, scale: float) -> M:
        """Return scale (A - shift I)."""
        result: M = add(A, self.identity, alpha=scale, beta=-scale * shift)
        return result

    def congruence(self, Z: M, A: M) -> M:
        """Return Z^H A Z, for a Hermitian A."""
        half = self.product(A, Z, weight=max(1, size_of(Z)))
        return self.hermitian_product(Z.H, half)

    def threshold(self, weight: float) -> float:
        return self.eps / weight

    def is_safe(self, error: float) -> bool:
        """Tell whether a result needs no check, given the error that each element may have."""
        return _ROW_ERRORS * error < self.limit

    def accept(self, residual: float, what: str) -> None:
        if not residual <= self.limit:
            raise SmmValueError(f"{what} would be off by {residual:.1g}; {self.remedy}")


def size_of(A: M) -> float:
    """Return the root mean square of the singular values, or 1 if all are 0."""
    return A.norm() / math.sqrt(A.shape[0] or 1) or 1.0
