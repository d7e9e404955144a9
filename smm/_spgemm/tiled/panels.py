"""A factor of a product, as the packed panels that the tile kernel reads.

A *panel* of A is one CTA tile's rows by one block column; a panel of B is one block row by one CTA
tile's columns. It is packed as those of its *fragments*, of 8 or 16 rows or columns, that a block
reaches into. A fragment has one *line* of numbers for each k.
"""

from typing import Any

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.counting import Tally, add_up
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm.cost import Packing
from smm._spgemm.tiled.axis import TiledAxis
from smm._spgemm.tiled.kernel import Side

MOST_STRETCHES_A_PANEL = 16


class Panels:
    """Where a pattern's panels lie. Kernels take it as the `Panels` of spgemm/tiled/types.j2.

    It must not refer to the pattern, which is its key in a cache.
    """

    lines: int
    packing: Packing

    def __init__(
        self, tally: Tally, factor: Pattern, side: Side, axis: TiledAxis, grid: Pattern
    ) -> None:
        """Start the survey. A call of `measure` must follow."""
        self._side, self.axis, queue, rows = side, axis, tally.queue, len(grid.rows)
        self.grid = grid
        """A block for each panel."""
        self.headers = queue.empty(len(grid), np.int64)
        self.line_starts = queue.empty(rows + 1, np.int64)
        self.row_count, stretches = rows, rows * ceil_div(len(grid.columns), 32)
        has_table = side.operand == "b" and stretches <= MOST_STRETCHES_A_PANEL * len(grid)
        self.stretches = queue.zeros(stretches, np.int64) if has_table else None
        self.packings: dict[str, bytearray] = {}
        """Its bytes as a kernel's argument."""
        self._sources: Array | None = None
        self._summary, row_lines = tally.take(3), queue.scratch((1, rows), np.int64)
        self._run(queue, "survey_panels", factor, rows, row_lines=row_lines)
        add_up(queue, row_lines, self.line_starts, self._summary)

    def measure(self, tally: Tally, factor: Pattern) -> None:
        """Wait for the survey."""
        self.lines = tally.read(self._summary)[2]
        del self._summary
        self.packing = Packing(
            reach=factor.elements / self.grid.elements,
            elements=self.lines * self._side.fragment,
            per_row=len(self.grid) / self.grid.filled_rows,
            panels=len(self.grid),
        )

    def weights(self, queue: Queue, factor: Pattern, norms: Array | None) -> Array | None:
        """Return a number for each panel. Those of two bound what they add to any block."""
        if norms is None:
            return None
        weights = queue.empty(count := len(self.grid), np.float64)
        items = ceil_div(count, queue.device.target.warp)
        self._run(queue, "weigh_panels", factor, items, count=count, norms=norms, weights=weights)
        return weights

    def find_sources(self, queue: Queue, factor: Pattern) -> None:
        """Prepare for `pack`. Only panels that are packed earn this memory."""
        if self._sources is None:
            count, pitch = len(self.grid), self.axis.spans.distinct[-1]
            sources = queue.empty((count, pitch), np.uint32)
            self._run(queue, "find_sources", factor, count, sources=sources, pitch=pitch)
            self._sources = sources

    def pack(
        self, queue: Queue, values: Values, op: str, k_tile: int, is_not_finite: Array
    ) -> Array:
        """Return the lines, in double precision. Set a flag on the device for an inf or a NaN."""
        count, pitch = len(self.grid), self.axis.spans.distinct[-1]
        packed = queue.empty(self.packing.elements, np.promote_types(values.dtype, np.float64))
        kernel = team_kernel(
            "spgemm/tiled/pack_panels", values.dtype, side=self._side, op=op, k_tile=k_tile
        )
        inner = self.grid.columns if self._side.operand == "a" else self.grid.rows
        parts = min(
            ceil_div(queue.device.resident_warps, count), ceil_div(inner.distinct[-1], k_tile)
        )
        parallel_for(
            queue, kernel, count * parts, count, panels=self, sources=self._sources, pitch=pitch,
            data=values.data, packed=packed, is_not_finite=is_not_finite, parts=parts,
        )  # fmt: skip
        return packed

    def _run(self, queue: Queue, template: str, factor: Pattern, items: int, **given: Any) -> None:
        kernel = team_kernel(f"spgemm/tiled/{template}", side=self._side)
        parallel_for(queue, kernel, items, len(factor), factor=factor, panels=self, **given)
