"""The tiled method, for factors whose neighbouring rows, and columns, are alike.

A thread block owns a CTA tile of the result, which holds many blocks, and fetches each operand once
for all of them. Every sum runs through k in order, whatever the order of the rows and columns.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.counting import Tally, add_up
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Search
from smm._sparse.triangle import Mirrored
from smm._sparse.values import Values
from smm._spgemm.batches import BatchedLists, group_rows
from smm._spgemm.factors import Factors, search_product
from smm._spgemm.tiled.kernel import TileConfig, tile_kernel
from smm._spgemm.tiled.panels import Panels

BATCH_ENTRIES, KEPT_ENTRIES = 2**25, 2**27
"""In the lists: those written at once, and those that a plan keeps."""

_ENTRY_WORDS = 2
"""The 64-bit words in an entry of a list: a `KTile`, or two starts of blocks."""


class Tiling(NamedTuple):
    """What the survey of two factors has found."""

    config: TileConfig
    a: Panels
    b: Panels


class Packer:
    """One call's packed panels."""

    def __init__(
        self, queue: Queue, factors: Factors, tiling: Tiling, a: Values, b: Values, zeros: Array
    ) -> None:
        self.words, self.next_tile, self.is_not_finite = zeros, zeros.view(0, 1), zeros.view(1, 1)
        tiling.a.find_sources(queue, factors.a)
        tiling.b.find_sources(queue, factors.b)
        shared = tiling.config.k_tile, self.is_not_finite
        self.a = tiling.a.pack(queue, a, factors.ops.op_a, *shared)
        self.b = tiling.b.pack(queue, b, factors.ops.op_b, *shared)


def panels_of(queue: Queue, factors: Factors, tiling: Tiling) -> Factors:
    """Return the factors with panels for their blocks, and with a filter, weights for norms."""
    _, a, b = tiling
    return Factors(
        a.grid,
        b.grid,
        a_norms=a.weights(queue, factors.a, factors.a_norms),
        b_norms=b.weights(queue, factors.b, factors.b_norms),
        threshold=factors.threshold - factors.spent,
        triangle=factors.triangle,
    )


def search_grid(tally: Tally, panels: Factors, tiling: Tiling) -> Search:
    """Start to find the CTA tiles of a product, as the product of its factors' panels.

    Its weight bounds the k-tiles, and its elements count the blocks that reach into the tiles.
    A filter skips two panels only if it skips all their blocks, so no tile of the result is missed.
    A triangle must have the order of both axes.
    """
    config, a, b = tiling
    axes = a.axis.spans, b.axis.spans
    arguments = {"down": a.axis, "across": b.axis} if panels.is_halved else None
    return search_product(
        tally, panels, axes, is_scratch=True, arguments=arguments, k_tile=config.k_tile
    )


class TiledProduct(BatchedLists[dict[str, Array]]):
    """Each CTA tile of a `grid` has two lists: its k-tiles, and where its blocks start in C.

    The `k_tiles` in all are those of `search_grid`. Without them, the host waits for a count.
    A `packer` that has begun already serves the one call that follows, on the same queue.
    With `mirrors`, the result is the whole of the factors' triangle, whose order both axes have.
    """

    name = "tiled"

    def __init__(
        self, tally: Tally, factors: Factors, panels: Factors, result: Pattern, tiling: Tiling,
        grid: Pattern, k_tiles: int | None, keep: bool, packer: Packer | None, mirrors: bool,
    ) -> None:  # fmt: skip
        (config, a, b), queue = tiling, tally.queue
        self.result, self._factors, self._tiling, self._packer = result, factors, tiling, packer
        self._is_used_once, self._mirrors = packer is not None, mirrors
        self._kernel = tile_kernel(config, mirrors=mirrors)
        queue.device.load(self._kernel)
        self._zeros: list[Array] = []
        """A call's counter and flag, which it clears for the next while the device is busy."""
        a.find_sources(queue, factors.a)
        b.find_sources(queue, factors.b)
        weights = {"a_weights": panels.a_norms, "b_weights": panels.b_norms}
        self._matching: dict[str, Any] = {"a": a, "b": b, **weights}
        self._cuts = self._room(queue, len(grid), np.float64) if panels.is_filtered else None
        """For each CTA tile: it skips the panels whose weights have a smaller product."""
        diagonal = len(result.rows) if self._cuts and result.rows.matches(result.columns) else 0

        row_bytes = a.packing.elements * config.mma.engine.value_bytes // grid.filled_rows
        self._tiles = self._room(queue, len(grid), np.int64)
        counts = queue.scratch((1, 2 * len(grid)), np.int64)
        self._run(
            queue, "count_k_tiles", len(grid), grid=grid, rows=len(grid.rows), tiles=self._tiles,
            group=min(group_rows(queue.device, row_bytes), config.target.warp), counts=counts,
            threshold=panels.threshold, diagonal=diagonal, cuts=self._cuts,
        )  # fmt: skip
        self._starts, summary = self._room(queue, 2 * len(grid) + 1, np.int64), tally.take(3)
        add_up(queue, counts, self._starts, summary)
        map_entries = grid.elements if mirrors else (grid.elements + len(grid)) // 2
        length = tally.read(summary)[2] if k_tiles is None else k_tiles + map_entries
        self.rough_k_tiles = max(length - map_entries, 0)
        super().__init__(queue, len(grid), self._starts, length, BATCH_ENTRIES, KEPT_ENTRIES * keep)

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex) -> Values:
        (config, left, right), factors = self._tiling, self._factors
        packer, self._packer = self._packer, None
        is_reused = not (packer or queue.is_capturing)
        if not packer:
            try:
                words = self._zeros.pop() if is_reused else queue.zeros(2, np.uint32)
            except IndexError:
                words = queue.zeros(2, np.uint32)
            packer = Packer(queue, factors, self._tiling, a, b, words)
        c = (Mirrored if self._mirrors else Values).empty(queue, self.result, a.dtype)
        for batch in self.batches(queue):
            (count,) = batch["tiles"].shape
            queue.launch(
                self._kernel,
                min(count, queue.device.multiprocessors * config.shape.resident),
                **batch,
                tile_count=count,
                next_tile=packer.next_tile,
                row_places=left.axis.places,
                column_places=right.axis.places,
                a=packer.a,
                b=packer.b,
                c=c.data,
                alpha=a.dtype.type(alpha),  # Rounded as the blockwise method's is.
            )
            del batch
        c.for_each_block(
            queue, "spgemm/tiled/mend", factors.ops._asdict() | {"mirrors": self._mirrors},
            a=factors.a, b=factors.b, a_data=a.data, b_data=b.data, alpha=alpha,
            is_not_finite=packer.is_not_finite, most_teams=queue.device.resident_warps // 4,
            **({"ranks": factors.ranks} if self._mirrors else {}),
        )  # fmt: skip
        if self._mirrors:
            kernel, rows = team_kernel("spgemm/tiled/average_diagonal", c.dtype), c.pattern.rows
            given: dict[str, Any] = {"pattern": c.pattern, "data": c.data, "axis": left.axis}
            parallel_for(queue, kernel, rows.extent, rows.extent, **given)
        if is_reused:
            queue.clear(packer.words)
            self._zeros.append(packer.words)
        return c

    def write(self, queue: Queue, first: int, end: int, length: int) -> dict[str, Array]:
        count = end - first
        batch = {
            "tiles": self._tiles.view(first, count),
            "bounds": self._room(queue, 2 * count + 1, np.int32),
            "lists": queue.empty((length, _ENTRY_WORDS), np.int64),
        }
        starts = self._starts.view(2 * first, 2 * count + 1)
        given = {"list_starts": starts, "cuts": self._cuts and self._cuts.view(first, count)}
        self._run(queue, "list_k_tiles", count, c=self.result, **given, **batch)
        return batch

    def _room(self, queue: Queue, length: int, dtype: DTypeLike) -> Array:
        """With few arrays outside the scratch memory, each reuses that of the last product."""
        return (queue.scratch if self._is_used_once else queue.empty)(length, dtype)

    def _run(self, queue: Queue, template: str, count: int, **given: Any) -> None:
        kernel = team_kernel(
            f"spgemm/tiled/{template}",
            filtered=self._cuts is not None,
            k_tile=self._tiling.config.k_tile,
            mirrors=self._mirrors,
        )
        parallel_for(queue, kernel, count, count, **self._matching, **given)
