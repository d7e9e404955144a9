"""The one way to a sparse product. It chooses the method."""

from typing import Any

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.limits import MAX_FACTOR_ELEMENTS, MAX_INDEX
from smm._core.log import logger
from smm._devices.device import Queue
from smm._sparse.counting import Tally
from smm._sparse.ordering import inherit_orders
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Search
from smm._sparse.values import Values
from smm._spgemm import cost
from smm._spgemm.blockwise.product import BlockwiseProduct
from smm._spgemm.factors import Factors, search_product
from smm._spgemm.foresight import product_sources
from smm._spgemm.tiled.axis import search_tiles
from smm._spgemm.tiled.kernel import TileConfig, tile_config
from smm._spgemm.tiled.product import TiledProduct, search_grid
from smm._spgemm.tiled.survey import survey


class Product:
    """The symbolic phase of A @ B, within a pattern if one is given. See `Factors.threshold`.

    With `keep` it is meant for many calls, on any values with the same patterns.
    """

    def __init__(
        self,
        queue: Queue,
        a: Values,
        b: Values,
        threshold: float = 0.0,
        pattern: Pattern | None = None,
        *,
        keep: bool = False,
    ) -> None:
        if queue.is_capturing:  # Before any cache is filled with work that has not run.
            raise SmmValueError(
                "a product must wait for its pattern, which the capture of a CUDA graph forbids; "
                "make a plan beforehand"
            )
        for name, factor in ("A", a.pattern), ("B", b.pattern):
            if factor.elements > MAX_FACTOR_ELEMENTS:
                raise SmmValueError(
                    f"{name} stores {factor.elements:,} elements, above the limit of "
                    f"{MAX_FACTOR_ELEMENTS:,} for a product; filter it, or split it"
                )
        tiles = _likely_tiles(Factors(a.pattern, b.pattern), a.dtype, pattern, keep)
        queue.device.compile_ahead(
            product_sources(
                queue.device.target, a.dtype, a.pattern, b.pattern, tiles,
                is_filtered=threshold > 0, finds_pattern=pattern is None,
            )
        )  # fmt: skip
        norms = (a.norms(queue), b.norms(queue), threshold) if threshold > 0 else ()
        self.factors = factors = Factors(a.pattern, b.pattern, *norms)
        tally = Tally(queue)
        outline = search_product(tally, factors) if pattern is None else pattern
        tiled = _in_tiles(tally, factors, outline, tiles, keep) if tiles else None
        self.method = tiled or BlockwiseProduct(tally, factors, outline, a.dtype, keep)
        result = self.method.result
        inherit_orders(result, a.pattern, b.pattern)
        logger.debug(
            "%s product on %s: %d blocks times %d give %d", self.method.name, queue.device.name,
            len(a.pattern), len(b.pattern), len(result),
        )  # fmt: skip

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex, *_: Any) -> Values:
        """Start the numeric phase. It may stand in for `multiply`, whose options it has already."""
        return self.method(queue, a, b, alpha)


def multiply(
    queue: Queue,
    a: Values,
    b: Values,
    alpha: complex = 1,
    threshold: float = 0.0,
    pattern: Pattern | None = None,
) -> Values:
    """Return alpha A @ B, by both phases."""
    return Product(queue, a, b, threshold, pattern)(queue, a, b, alpha)


def _likely_tiles(
    factors: Factors, dtype: np.dtype[Any], given: Pattern | None, keep: bool
) -> TileConfig | None:
    """Return the tiled method's settings, if the device has it and it may pay."""
    a, b = factors.a, factors.b
    has_blocks = a and b and (given is None or given)
    config = tile_config(a.device.target, dtype, a.columns) if has_blocks else None
    return config if config and cost.tiles_may_pay(factors, config, given, keep) else None


def _in_tiles(
    tally: Tally, factors: Factors, outline: Search | Pattern, config: TileConfig, keep: bool
) -> TiledProduct | None:
    """Return the tiled method, if the cost model still favours it after a survey."""
    tiling = _, left, right = survey(tally, factors.a, factors.b, config)
    if max(left.lines, right.lines) > MAX_INDEX or not cost.tiles_pay(
        factors, config, left.packing, right.packing
    ):
        return None
    if is_whole := isinstance(outline, Search) and not factors.is_filtered:
        tiles = search_grid(tally, tiling)
    result = outline.finish() if isinstance(outline, Search) else outline
    if not is_whole:
        tiles = search_tiles(tally, result, left.axis, right.axis)
    grid = tiles.finish()
    outcome = cost.Outcome(result.elements, len(grid), is_given=result is outline)
    if not (result and cost.tiles_pay(factors, config, left.packing, right.packing, outcome)):
        return None
    k_tiles = tiles.weight if is_whole else None
    return TiledProduct(tally, factors, result, tiling, grid, k_tiles, keep)
