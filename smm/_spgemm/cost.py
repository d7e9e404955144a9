"""Which method a product should take, by a model of what each costs. It only computes.

The costs of tiles are the elements that are fetched for one multiply-add.
"""

import math
from typing import NamedTuple

from smm._devices.parallel import resident_teams
from smm._grouped.warp_tiles import largest_warp_tile
from smm._sparse.ordering import COLUMNS, ROWS, has_order
from smm._sparse.pattern import Pattern
from smm._spgemm.factors import Factors
from smm._spgemm.tiled.kernel import TileConfig

_LEAST_ROW_ELEMENTS = 4
"""On average. It also keeps a factor's rows below 2^30, so that kernels count them in an int."""
_LEAST_ORDERED_BYTES = 2 * 2**20
_MOST_ROWWISE_SHAPES = 27


class Packing(NamedTuple):
    """What a factor comes to as packed panels."""

    reach: float
    """How many of a CTA tile's rows, or columns, a panel really has, on average."""
    elements: int
    per_row: float = 0
    """The panels in one row of them, on average."""
    panels: int = 0


class Outcome(NamedTuple):
    """What is known once the result has its pattern."""

    elements: int
    """That are summed."""
    cta_tiles: int


class Unskipped(NamedTuple):
    """What a filter leaves to either method."""

    pairs: int
    k_tiles: int


def outgrows_cache(factors: Factors, itemsize: int) -> bool:
    """Smaller factors stay in the cache in any order."""
    most = max(_LEAST_ORDERED_BYTES, factors.a.device.cache_bytes // 4)
    return (factors.a.elements + factors.b.elements) * itemsize > most


def order_pays(factors: Factors, given: Pattern | None, axis: int) -> bool:
    """Tell whether a product without a plan should order A's rows, or B's columns.

    The walk takes time for each block and row, which a few products must be able to repay.
    """
    factor = factors.a if axis == ROWS else factors.b
    fitted, lines = factor.device.target.fitted, factor.rows if axis == ROWS else factor.columns
    work = _share(factors, given) * (factors.rough_products + _terms(factors) / fitted.pair_terms)
    walk = len(factor) + fitted.walked_row_blocks * len(lines)
    return work > fitted.walked_block_pairs * walk or has_order(factor, axis)


def are_tiny(factors: Factors) -> bool:
    """Tell whether the CPU should go row by row.

    Only the sizes count, so that a rank's rows get the bits that the whole product would.
    """
    a, b = factors.a, factors.b
    m, k, n = a.rows.distinct, a.columns.distinct, b.columns.distinct
    return (
        a.device.is_host
        and max(m[-1], k[-1], n[-1]) <= a.device.target.fitted.largest_rowwise
        and len(m) * len(k) * len(n) <= _MOST_ROWWISE_SHAPES
    )


def sorting_pays(factors: Factors, given: Pattern | None) -> bool:
    """Tell whether a GPU's teams, which take a row each, would need too many steps in turn.

    That is so for a long row, and for very many short ones, whose masks leave room for few teams.
    """
    a, b, device = factors.a, factors.b, factors.a.device
    if device.is_host:
        return False
    fitted, warp = device.target.fitted, device.target.warp
    steps = math.ceil(len(b) / b.filled_rows / warp)
    widest = max(b.longest_row, 0 if given is None else given.longest_row)
    longest = a.longest_row * (steps + a.columns.mean_size / warp) + widest / warp
    teams = resident_teams(device, len(b.columns) // 4 + 1)
    in_turn = max(longest, (len(a) * steps + fitted.row_steps * len(a.rows)) / teams)
    if in_turn <= fitted.sorting_steps:
        return False
    work = factors.rough_products + _terms(factors) / fitted.sorted_pair_terms
    return in_turn > fitted.sorting_steps + _share(factors, given) * work / fitted.sorted_step_pairs


def is_large(factors: Factors, given: Pattern | None) -> bool:
    """Tell whether tiles could save more than their launches take."""
    fitted, share = factors.a.device.target.fitted, _share(factors, given)
    return (
        share * _terms(factors) >= fitted.least_tiled_terms
        or share * factors.rough_products >= fitted.least_tiled_products
    )


def tiles_may_pay(factors: Factors, config: TileConfig, given: Pattern | None, keep: bool) -> bool:
    """Tell whether tiles would pay if they were all full. Only then are panels worth a survey."""
    a, b = factors.a, factors.b
    # A tiled axis takes time and memory for every row, or column, even an empty one.
    for axis, factor in (a.rows, a), (b.columns, b):
        if not 0 < axis.extent <= factor.elements // _LEAST_ROW_ELEMENTS:
            return False
    if not (keep or all(order_pays(factors, given, axis) for axis in (ROWS, COLUMNS))):
        return False
    full = Packing(config.a.length, a.elements), Packing(config.b.length, b.elements)
    return tiles_pay(factors, given, config, *full)


def tiles_pay(
    factors: Factors, given: Pattern | None, config: TileConfig, left: Packing, right: Packing,
    outcome: Outcome | None = None,
) -> bool:  # fmt: skip
    fitted = config.target.fitted
    terms, waste = _share(factors, given) * _terms(factors), 1.0
    if outcome:
        # Each CTA tile looks up all the panels in its row of A, however few B has too.
        full_tiles = outcome.elements / (left.reach * right.reach)
        if full_tiles * left.per_row * fitted.lookup_cost > terms:
            return False
        if given is not None:  # A CTA tile is summed whole, however little of it is wanted.
            waste = max(outcome.cta_tiles / full_tiles, 1)
    tiled = waste * _tiled_cost(factors, config, left, right)
    # A triangle halves neither the packing nor the blockwise method's walk over the pairs.
    repaid_by = _terms(factors) if given is None else terms
    packing = fitted.packing_cost * (left.elements + right.elements) / repaid_by
    return tiled + packing < _blockwise_cost(factors, config)


def filtered_tiles_pay(
    factors: Factors, config: TileConfig, left: Packing, right: Packing, work: Unskipped
) -> bool:
    """Tell whether tiles skip enough. Blocks do much better if large and small ones are mixed."""
    fitted, depth = config.target.fitted, factors.a.columns.mean_size
    all_k_tiles = left.panels * right.per_row * math.ceil(depth / config.k_tile)
    tiled = work.k_tiles / all_k_tiles * _tiled_cost(factors, config, left, right)
    blockwise = work.pairs / factors.rough_products * _blockwise_cost(factors, config)
    listing = fitted.listing_cost * factors.rough_products / _terms(factors)
    return tiled < blockwise + listing


def _tiled_cost(factors: Factors, config: TileConfig, left: Packing, right: Packing) -> float:
    a, b = factors.a, factors.b
    fetched = left.elements / a.elements / right.reach + right.elements / b.elements / left.reach
    handling = config.target.fitted.k_tile_cost / config.mma.engine.value_bytes
    return fetched * (1 + handling / a.columns.mean_size)


def _blockwise_cost(factors: Factors, config: TileConfig) -> float:
    axes = factors.a.rows, factors.b.columns
    limits = zip(axes, largest_warp_tile(config.mma.engine), strict=True)
    return sum(math.ceil(axis.mean_size / most) / axis.mean_size for axis, most in limits)


def _terms(factors: Factors) -> float:
    """Estimate the multiply-adds."""
    a, b = factors.a, factors.b
    return a.elements * b.elements / (b.filled_rows * a.columns.mean_size)


def _share(factors: Factors, given: Pattern | None) -> float:
    """Estimate the part of all multiply-adds that a triangle, or a given pattern, takes."""
    if given is None:
        return 0.5 if factors.is_halved else 1
    a = factors.a
    return min(
        given.elements * a.elements / (a.filled_rows * a.rows.mean_size) / _terms(factors), 1
    )
