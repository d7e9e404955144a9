"""Whether a product should run in tiles, by a model of what each method fetches.

It only computes. Costs are the elements that are fetched for one multiply-add.
"""

import math
from typing import NamedTuple

from smm._grouped.warp_tiles import largest_warp_tile
from smm._spgemm.factors import Factors
from smm._spgemm.tiled.kernel import TileConfig

_LEAST_ROW_ELEMENTS = 4
"""On average. It also keeps a factor's rows below 2^30, so that kernels count them in an int."""


class Packing(NamedTuple):
    """What a factor comes to as packed panels."""

    reach: float
    """How many of a CTA tile's rows, or columns, a panel really has, on average."""
    elements: int
    per_row: float = 0
    """The panels in one row of them, on average."""


def tiles_may_pay(factors: Factors, config: TileConfig) -> bool:
    """Tell whether tiles would pay if they were all full. Only then are panels worth a survey."""
    a, b, fitted = factors.a, factors.b, config.target.fitted
    # A tiled axis takes time and memory for every row, or column, even an empty one.
    for axis, factor in (a.rows, a), (b.columns, b):
        if not 0 < axis.extent <= factor.elements // _LEAST_ROW_ELEMENTS:
            return False
    if (
        _terms(factors) < fitted.least_tiled_terms
        and factors.rough_products < fitted.least_tiled_products
    ):
        return False
    full = Packing(config.a.length, a.elements), Packing(config.b.length, b.elements)
    return tiles_pay(factors, config, *full, result_elements=0)


def tiles_pay(
    factors: Factors, config: TileConfig, left: Packing, right: Packing, result_elements: int
) -> bool:
    a, b, fitted, terms = factors.a, factors.b, config.target.fitted, _terms(factors)
    # Each CTA tile looks up all the panels in its row of A, however few B has too.
    lookups = result_elements / (left.reach * right.reach) * left.per_row
    if lookups * fitted.lookup_cost > terms:
        return False
    engine = config.mma.engine
    limits = zip((a.rows, b.columns), largest_warp_tile(engine), strict=True)
    blockwise = sum(math.ceil(axis.mean_size / most) / axis.mean_size for axis, most in limits)
    fetched = left.elements / a.elements / right.reach + right.elements / b.elements / left.reach
    fetched *= 1 + fitted.k_tile_cost / engine.value_bytes / a.columns.mean_size
    return fetched + fitted.packing_cost * (left.elements + right.elements) / terms < blockwise


def _terms(factors: Factors) -> float:
    """Estimate the multiply-adds."""
    a, b = factors.a, factors.b
    return a.elements * b.elements / (b.filled_rows * a.columns.mean_size)
