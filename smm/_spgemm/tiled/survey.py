"""The panels of two factors, found together, and kept for as long as their patterns live."""

from collections import deque
from weakref import WeakKeyDictionary

from smm._devices.device import Device
from smm._sparse.axis import Axis
from smm._sparse.counting import Tally
from smm._sparse.ordering import Order, product_orders
from smm._sparse.pattern import Pattern
from smm._spgemm.tiled.axis import TiledAxis, search_tiles
from smm._spgemm.tiled.kernel import Side, TileConfig
from smm._spgemm.tiled.panels import Panels
from smm._spgemm.tiled.product import Tiling

_KEPT_TILED_AXES = 4

_tiled_axes: WeakKeyDictionary[Axis, deque[TiledAxis]] = WeakKeyDictionary()
_panels: WeakKeyDictionary[Pattern, dict[Side, Panels]] = WeakKeyDictionary()


def survey(tally: Tally, a: Pattern, b: Pattern, config: TileConfig) -> Tiling:
    """New factors share two waits: one for their panels, and one for the lines of those."""
    known_a, known_b = _panels.setdefault(a, {}), _panels.setdefault(b, {})
    if config.a not in known_a or config.b not in known_b:
        row_order, column_order = product_orders(a, b)
        begun = []
        if config.a not in known_a:
            axis = _tiled(a.device, a.rows, row_order, config.a.length)
            begun.append((a, config.a, axis, search_tiles(tally, a, axis, None)))
        if config.b not in known_b:
            axis = _tiled(b.device, b.columns, column_order, config.b.length)
            begun.append((b, config.b, axis, search_tiles(tally, b, None, axis)))
        new = [Panels(tally, x, side, axis, search.finish()) for x, side, axis, search in begun]
        for (factor, side, *_), panels in zip(begun, new, strict=True):
            panels.measure(tally, factor)
            _panels[factor][side] = panels
    return Tiling(config, known_a[config.a], known_b[config.b])


def _tiled(device: Device, axis: Axis, order: Order, length: int) -> TiledAxis:
    latest = _tiled_axes.setdefault(axis, deque(maxlen=_KEPT_TILED_AXES))
    fitting = (x for x in list(latest) if x.host_order is order and x.length == length)
    if not (tiled := next(fitting, None)):
        latest.append(tiled := TiledAxis(device, axis, order, length))
    return tiled
