"""An axis in an order of its blocks, divided among CTA tiles with no regard for those blocks."""

import numpy as np

from smm._core.integers import ceil_div, starts_of
from smm._devices.device import Device
from smm._sparse.axis import Axis
from smm._sparse.counting import Tally
from smm._sparse.ordering import Order
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Marker, Search, marking_kernel

_PLACE = np.dtype([("rank", np.int32), ("index", np.uint16), ("size", np.uint16)])
"""A `Place` in the templates: a block's rank in the order, an index in it, and its size."""


class TiledAxis:
    """Kernels take it as the `TiledAxis` of templates/spgemm/tiled/types.j2.

    The places of the last CTA tile that lie beyond the axis have the last rank, and size 0.
    """

    def __init__(self, device: Device, axis: Axis, order: Order, length: int) -> None:
        self.host_order, self.length = order, length
        self.cta_tiles = Axis(device, np.ones(ceil_div(axis.extent, length), np.int32))
        sizes = axis.host_sizes[order]
        starts = starts_of(sizes)[:-1]
        positions = np.empty(len(axis), np.int32)
        positions[order] = starts

        places = np.zeros(len(self.cta_tiles) * length, _PLACE)
        ranks, inside = places["rank"], places[: axis.extent]
        ranks[:] = len(axis) - 1
        inside["rank"] = np.repeat(np.arange(len(axis)), sizes)
        inside["index"] = np.arange(axis.extent) - np.repeat(starts, sizes)
        inside["size"] = np.repeat(sizes, sizes)
        self.spans = Axis(device, ranks[length - 1 :: length] - ranks[::length] + 1)
        """Its sizes are the blocks that reach into each CTA tile."""
        self.order, self.positions, self.places = map(device.upload, (order, positions, places))


def search_tiles(
    tally: Tally, pattern: Pattern, rows: TiledAxis | None, columns: TiledAxis | None
) -> Search:
    """Start to find the CTA tiles that some blocks reach into. An axis of None keeps its blocks.

    If both are tiled, it is scratch, and its elements count the blocks of a full pattern that reach
    into the tiles.
    """
    arguments = {"pattern": pattern, "rows": rows, "columns": columns}
    marker = Marker(marking_kernel("spgemm/tiled/mark_tiles"), arguments, len(pattern))
    if rows and columns:
        return Search(tally, rows.spans, columns.spans, marker, is_scratch=True)
    down = rows.cta_tiles if rows else pattern.rows
    across = columns.cta_tiles if columns else pattern.columns
    return Search(tally, down, across, marker)
