"""Whether a product should run in tiles, by a model of what each method fetches."""

import math
from typing import Any, NamedTuple

import numpy as np

from smm._codegen.rendering import Source
from smm._core.limits import MAX_INDEX
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Factors
from smm._spgemm.blockwise.kernels import largest_tile
from smm._spgemm.tiled.kernel import Depths, TileKernel, suits_tiles, tile_kernel
from smm._spgemm.tiled.panels import Strips

_LEAST_TERMS, _LEAST_PRODUCTS = 10**9, 4 * 10**6
"""Multiply-adds, and products of blocks. Below both, tiles save less than their launches cost."""
_LEAST_ROW_ELEMENTS = 4
"""On average. It also keeps a factor's rows below 2^30, so that kernels count them in an int."""
_SLICE_BYTES = 64
"""Handling a slice costs as much as fetching so many more bytes for each row and column."""
_PACKING_COST = 5
"""What packing an element costs, in fetches: it is read and written in memory, not in the cache."""
_LOOKUP_COST = 16
"""In multiply-adds."""


class Tiling(NamedTuple):
    kernel: TileKernel
    source: Source
    a: Strips
    b: Strips


def choose_tiling(factors: Factors, result: Pattern, dtype: np.dtype[Any]) -> Tiling | None:
    """Return the factors cut into strips, if that makes their product faster."""
    a, b, target = factors.a, factors.b, factors.a.backend.target
    if not suits_tiles(target):
        return None
    if not (_is_worth_lining_up(a.rows, a) and _is_worth_lining_up(b.columns, b)):
        return None
    depth = a.columns.mean_size
    terms = a.elements * b.elements / (b.filled_rows * depth)
    if terms < _LEAST_TERMS and factors.rough_products < _LEAST_PRODUCTS:
        return None
    found = tile_kernel(target, dtype.name, Depths.of(a.columns.distinct, depth))
    if not found:
        return None
    kernel = found[0]
    limits = zip((a.rows, b.columns), largest_tile(kernel.unit.engine), strict=True)
    by_blocks = sum(math.ceil(axis.mean_size / most) / axis.mean_size for axis, most in limits)
    slice_cost = _SLICE_BYTES / kernel.unit.engine.value_bytes

    def pays(a_reach: float, b_reach: float, a_packed: int, b_packed: int) -> bool:
        """Compare the elements that are fetched for one multiply-add."""
        fetched = a_packed / a.elements / b_reach + b_packed / b.elements / a_reach
        packing = _PACKING_COST * (a_packed + b_packed) / terms
        return fetched * (1 + slice_cost / depth) + packing < by_blocks

    if not pays(kernel.rows.tile, kernel.columns.tile, a.elements, b.elements):
        return None  # Not even if every tile were full.
    if b.column_order is None and a.matches(b):
        b.column_order = a.columns_by_locality()  # If they are symmetric, that serves A's rows too.
    left, right = Strips.of(a, kernel.rows), Strips.of(b, kernel.columns)
    # Each tile of the result looks up all the strips in its row of A, however few B has too.
    lookups = result.elements / (left.reach * right.reach) * left.per_row
    if max(left.lines, right.lines) > MAX_INDEX or lookups * _LOOKUP_COST > terms:
        return None
    if pays(left.reach, right.reach, left.packed_elements, right.packed_elements):
        return Tiling(*found, left, right)
    return None


def _is_worth_lining_up(axis: Axis, factor: Pattern) -> bool:
    """A lineup takes time and memory for every row, or column, even an empty one."""
    return 0 < axis.extent <= factor.elements // _LEAST_ROW_ELEMENTS
