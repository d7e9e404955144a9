"""The panels of two factors, found together, and kept for as long as their patterns live."""

from collections import deque
from weakref import WeakKeyDictionary

from smm._devices.device import Device
from smm._sparse.axis import Axis
from smm._sparse.counting import Tally
from smm._sparse.ordering import COLUMNS, Order, has_order, locality_order, product_orders
from smm._sparse.pattern import Pattern
from smm._spgemm.factors import Factors
from smm._spgemm.tiled.axis import TiledAxis, search_tiles
from smm._spgemm.tiled.kernel import Side, TileConfig
from smm._spgemm.tiled.panels import Panels
from smm._spgemm.tiled.product import Tiling

_KEPT_TILED_AXES = 4

_tiled_axes: WeakKeyDictionary[Axis, deque[TiledAxis]] = WeakKeyDictionary()
_panels: WeakKeyDictionary[Pattern, dict[tuple[Side, bool], Panels]] = WeakKeyDictionary()
"""By side, and whether they are in the pattern's own order, or in the last that it borrowed."""


def survey(tally: Tally, factors: Factors, config: TileConfig) -> Tiling:
    """New factors share two waits: one for their panels, and one for the lines of those.

    A triangle leaves out half of the CTA tiles only if the columns too are in its order.
    """
    a, b, triangle = factors.a, factors.b, factors.triangle
    shared = triangle.order if triangle else None
    row_order, column_order = product_orders(a, b) if shared is None else (shared, shared)
    is_own = has_order(b, COLUMNS) and locality_order(b, COLUMNS) is column_order
    keys = (config.a, True), (config.b, is_own)
    left, right = (_panels.setdefault(x, {}).get(key) for x, key in zip((a, b), keys, strict=True))
    if right and right.axis.host_order is not column_order:
        right = None
    if left and right:
        return Tiling(config, left, right)

    if not left:
        rows = tiled_axis(a.device, a.rows, row_order, config.a.length)
        of_a = search_tiles(tally, a, rows, None)
    if not right:
        columns = tiled_axis(b.device, b.columns, column_order, config.b.length)
        of_b = search_tiles(tally, b, None, columns)
    both = (
        left or Panels(tally, a, config.a, rows, of_a.finish()),
        right or Panels(tally, b, config.b, columns, of_b.finish()),
    )
    for factor, key, known, panels in zip((a, b), keys, (left, right), both, strict=True):
        if not known:
            panels.measure(tally, factor)
            _panels[factor][key] = panels
    return Tiling(config, *both)


def can_mirror(factors: Factors, config: TileConfig) -> bool:
    """Tell whether the tile kernel can store both triangles. Blocks of size 1 may be too many."""
    if not factors.triangle or (order := factors.triangle.order) is None:
        return False
    sides = (factors.a.rows, config.a), (factors.b.columns, config.b)
    down, across = (tiled_axis(factors.a.device, x, order, side.length).spans for x, side in sides)
    return config.can_mirror(down.distinct[-1] * across.distinct[-1])


def tiled_axis(device: Device, axis: Axis, order: Order, length: int) -> TiledAxis:
    """Return one of the latest, or else make it."""
    latest = _tiled_axes.setdefault(axis, deque(maxlen=_KEPT_TILED_AXES))
    fitting = (x for x in list(latest) if x.host_order is order and x.length == length)
    if not (tiled := next(fitting, None)):
        latest.append(tiled := TiledAxis(device, axis, order, length))
    return tiled
