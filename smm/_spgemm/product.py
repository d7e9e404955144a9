"""The one way to a sparse product. It chooses the method, and keeps what others can reuse."""

from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.limits import MAX_FACTOR_ELEMENTS, MAX_INDEX
from smm._devices.device import Queue
from smm._sparse.axis import Axis
from smm._sparse.ordering import Order, inherit_orders, product_orders
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm import cost
from smm._spgemm.blockwise.product import BlockwiseProduct
from smm._spgemm.factors import Factors, product_pattern
from smm._spgemm.tiled.axis import TiledAxis
from smm._spgemm.tiled.kernel import Side, tile_config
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
        for name, factor in ("A", a.pattern), ("B", b.pattern):
            if factor.elements > MAX_FACTOR_ELEMENTS:
                raise SmmValueError(
                    f"{name} stores {factor.elements:,} elements, above the limit of "
                    f"{MAX_FACTOR_ELEMENTS:,} for a product; filter it, or split it"
                )
        norms = (a.norms(queue), b.norms(queue), threshold) if threshold > 0 else ()
        self.factors = factors = Factors(a.pattern, b.pattern, *norms)
        self._result = result = product_pattern(queue, factors) if pattern is None else pattern
        self.method = _in_tiles(queue, factors, result, a.dtype, keep) or BlockwiseProduct(
            queue, factors, result, a.dtype, keep
        )
        inherit_orders(result, a.pattern, b.pattern)

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex, *_: Any) -> Values:
        """Start the numeric phase. It may stand in for `multiply`, whose options it has already."""
        # The zeros in a panel would spread an inf or a NaN to blocks that it does not belong to.
        return self.method(queue, a, b, alpha) or BlockwiseProduct(
            queue, self.factors, self._result, a.dtype, keep=False
        )(queue, a, b, alpha)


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


def _in_tiles(
    queue: Queue, factors: Factors, result: Pattern, dtype: np.dtype[Any], keep: bool
) -> TiledProduct | None:
    """Return the tiled method, if the device has it and the cost model favours it."""
    a, b = factors.a, factors.b
    config = tile_config(a.device.target, dtype, a.columns) if result and a and b else None
    if not config or not cost.tiles_may_pay(factors, config):
        return None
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
