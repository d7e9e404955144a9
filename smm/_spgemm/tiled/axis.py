"""An axis laid out in an order of its blocks, and cut into equal tiles wherever the cuts fall."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import ceil_div, starts_of
from smm._devices.device import Backend
from smm._sparse.axis import Axis

_PLACE = np.dtype([("rank", np.int32), ("index", np.uint16), ("size", np.uint16)])
"""`struct Place`: a block's rank in the order, an index in that block, and the block's size."""


class Lineup:
    """The places of the last tile that lie beyond the axis have the last rank, and size 0."""

    def __init__(self, backend: Backend, axis: Axis, order: NDArray[np.int32], tile: int) -> None:
        self.order, self.tile = order, tile
        self.tiles = Axis(backend, np.ones(ceil_div(axis.extent, tile), np.int32))
        sizes = axis.sizes[order]
        starts = starts_of(sizes)[:-1]
        self.host_starts = starts
        """Where each rank starts."""
        positions = np.empty(len(axis), np.int32)
        positions[order] = starts

        places = np.zeros(len(self.tiles) * tile, _PLACE)
        places["rank"], inside = len(axis) - 1, places[: axis.extent]
        inside["rank"] = np.repeat(np.arange(len(axis)), sizes)
        inside["index"] = np.arange(axis.extent) - np.repeat(starts, sizes)
        inside["size"] = np.repeat(sizes, sizes)
        self.most_blocks = (
            int((places["rank"][tile - 1 :: tile] - places["rank"][::tile]).max()) + 1
        )
        """That reach into one tile."""
        self.places = backend.upload(places.view(np.int64))
        self.arguments: tuple[Any, ...] = *map(backend.upload, (order, positions)), self.places

    @classmethod
    def of(cls, backend: Backend, axis: Axis, order: NDArray[np.int32], tile: int) -> Self:
        """Return the lineup that the axis has kept, or a new one."""
        kept = (each for each in list(axis.lineups) if each.order is order and each.tile == tile)
        lineup: Self | None = next(kept, None)
        if lineup is None:
            axis.lineups.append(lineup := cls(backend, axis, order, tile))
        return lineup
