"""The numeric phase, in tiles where that pays, and otherwise block by block."""

from typing import Any

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.limits import MAX_FACTOR_ELEMENTS
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Factors
from smm._sparse.values import Values
from smm._spgemm.blockwise.product import BlockwiseProduct
from smm._spgemm.blockwise.tasks import Schedule
from smm._spgemm.cost import choose_tiling
from smm._spgemm.tiled.product import TiledProduct


class Multiplier:
    """All that a product needs but the values. With `keep` it is meant for many calls."""

    def __init__(self, factors: Factors, result: Pattern, dtype: np.dtype[Any], keep: bool) -> None:
        for name, pattern in (("A", factors.a), ("B", factors.b)):
            if pattern.elements > MAX_FACTOR_ELEMENTS:
                raise SmmValueError(
                    f"{name} stores {pattern.elements:,} elements, above the limit of "
                    f"{MAX_FACTOR_ELEMENTS:,} for a product; filter it, or split it"
                )
        self.factors, self._result = factors, result
        tiling = choose_tiling(factors, result, dtype) if len(result) else None
        self._product: TiledProduct | BlockwiseProduct = (
            TiledProduct(factors, result, tiling, keep) if tiling else self._by_blocks(dtype, keep)
        )
        result.inherit_orders(factors.a, factors.b)

    def __call__(self, a: Values, b: Values, alpha: complex) -> Values:
        # The zeros in a tile would spread an inf or a NaN to blocks that it does not belong to.
        return self._product(a, b, alpha) or self._by_blocks(a.dtype, False)(a, b, alpha)

    def _by_blocks(self, dtype: np.dtype[Any], keep: bool) -> BlockwiseProduct:
        schedule = Schedule(self.factors, self._result, dtype.itemsize, keep=keep)
        return BlockwiseProduct(schedule, dtype)
