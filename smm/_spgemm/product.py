"""The one way to a sparse product. It chooses the method, and keeps what others can reuse."""

from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.limits import MAX_FACTOR_ELEMENTS, MAX_INDEX
from smm._core.log import logger
from smm._devices.device import Queue
from smm._sparse.axis import Axis
from smm._sparse.ordering import Order, inherit_orders, product_orders
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm import cost
from smm._spgemm.blockwise.product import BlockwiseProduct
from smm._spgemm.factors import Factors, product_pattern
from smm._spgemm.foresight import product_sources
from smm._spgemm.tiled.axis import TiledAxis
from smm._spgemm.tiled.kernel import Side, TileConfig, tile_config
from smm._spgemm.tiled.panels import Panels
from smm._spgemm.tiled.product import TiledProduct

_KEPT_TILED_AXES = 4

_tiled_axes: WeakKeyDictionary[Axis, deque[TiledAxis]] = WeakKeyDictionary()
_panels: WeakKeyDictionary[Pattern, dict[Side, Panels]] = WeakKeyDictionary()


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
        tiles = _likely_tiles(Factors(a.pattern, b.pattern), a.dtype)
        queue.device.compile_ahead(
            product_sources(
                queue.device.target, a.dtype, a.pattern, b.pattern, tiles,
                is_filtered=threshold > 0, finds_pattern=pattern is None,
            )
        )  # fmt: skip
        norms = (a.norms(queue), b.norms(queue), threshold) if threshold > 0 else ()
        self.factors = factors = Factors(a.pattern, b.pattern, *norms)
        result = product_pattern(queue, factors) if pattern is None else pattern
        tiled = _in_tiles(queue, factors, result, tiles, keep) if tiles and result else None
        self.method = tiled or BlockwiseProduct(queue, factors, result, a.dtype, keep)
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


def _likely_tiles(factors: Factors, dtype: np.dtype[Any]) -> TileConfig | None:
    """Return the tiled method's settings, if the device has it and it may pay."""
    a, b = factors.a, factors.b
    config = tile_config(a.device.target, dtype, a.columns) if a and b else None
    return config if config and cost.tiles_may_pay(factors, config) else None


def _in_tiles(
    queue: Queue, factors: Factors, result: Pattern, config: TileConfig, keep: bool
) -> TiledProduct | None:
    """Return the tiled method, if the cost model still favours it after a survey."""
    a, b = factors.a, factors.b
    row_order, column_order = product_orders(a, b)
    left = _panels_of(queue, a, config.a, a.rows, row_order)
    right = _panels_of(queue, b, config.b, b.columns, column_order)
    if max(left.lines, right.lines) > MAX_INDEX or not cost.tiles_pay(
        factors, config, left.packing, right.packing, result.elements
    ):
        return None
    return TiledProduct(queue, factors, result, config, left, right, keep)


def _panels_of(queue: Queue, factor: Pattern, side: Side, axis: Axis, order: Order) -> Panels:
    known = _panels.setdefault(factor, {})
    if side not in known:
        latest = _tiled_axes.setdefault(axis, deque(maxlen=_KEPT_TILED_AXES))
        fitting = (x for x in list(latest) if x.host_order is order and x.length == side.length)
        if not (tiled := next(fitting, None)):
            latest.append(tiled := TiledAxis(queue.device, axis, order, side.length))
        known[side] = Panels(queue, factor, side, tiled)
    return known[side]
