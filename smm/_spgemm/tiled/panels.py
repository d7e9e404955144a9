"""A factor of a product, cut into the strips that the tiled kernel reads.

A *strip* of A is one tile of rows by one block column; a strip of B is one block row by one tile
of columns. It is stored as those of its *fragments*, of 8 or 16 rows or columns, that a block
reaches into. A fragment has one *line* of numbers for each k.
"""

from typing import Any, Self

import numpy as np

from smm._core.integers import starts_of
from smm._devices.parallel import Teams
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import tile_pattern
from smm._sparse.values import Values
from smm._spgemm.tiled.axis import Lineup
from smm._spgemm.tiled.kernel import Cut


class Strips:
    """The strips of a pattern as the factor on one `side`, "a" or "b"."""

    def __init__(self, pattern: Pattern, cut: Cut) -> None:
        backend, self._cut, tile = pattern.backend, cut, cut.tile
        if cut.side == "a":
            self._outer, self._inner = pattern.rows, pattern.columns
            self.lineup = Lineup.of(backend, pattern.rows, pattern.rows_by_locality(), tile)
            self._grid = tile_pattern(pattern, self.lineup, None)
            self._tiles_and_inners = self._grid.block_rows, self._grid.indices
        else:
            self._outer, self._inner = pattern.columns, pattern.rows
            self.lineup = Lineup.of(backend, pattern.columns, pattern.columns_by_locality(), tile)
            self._grid = tile_pattern(pattern, None, self.lineup)
            self._tiles_and_inners = self._grid.indices, self._grid.block_rows
        self._sources = None
        strips = backend.ordered((len(self._grid),), np.int64)
        row_lines = backend.ordered((len(self._grid.rows),), np.int64)
        self._survey(pattern, strips, row_lines, weighs=False)
        line_starts = starts_of(backend.download(row_lines))
        self.lines = int(line_starts[-1])
        self.packed_elements = self.lines * cut.fragment
        self.per_row = len(self._grid) / self._grid.filled_rows
        self.reach = pattern.elements / max(self._grid.elements, 1)
        """How many of a tile's rows, or columns, a strip really has, on average."""
        self._layout = backend.upload(line_starts), strips
        self.arguments = self._grid.indptr, self._grid.indices, *self._layout

    @classmethod
    def of(cls, pattern: Pattern, cut: Cut) -> Self:
        """Return the strips that the pattern has kept, or new ones."""
        strips: Self = pattern.strips.get(cut) or pattern.strips.setdefault(cut, cls(pattern, cut))
        return strips

    def weights(self, pattern: Pattern, norms: Any) -> Any:
        """Return a number for each strip. Two whose product is below the cut may be skipped."""
        weights = pattern.backend.ordered((len(self._grid),), np.float64)
        self._survey(pattern, norms, weights, weighs=True)
        return weights

    def pack(self, values: Values, depth: int, is_not_finite: Any) -> Any:
        """Return the lines, in double precision. Set a flag on the device for an inf or a NaN."""
        backend, wide = values.pattern.backend, np.promote_types(values.dtype, np.float64)
        packed = backend.ordered((self.packed_elements,), wide)
        Teams(backend, len(self._grid), self.packed_elements).run(
            "fragments", values.dtype, values.data, self._inner.device_sizes, self.lineup.places,
            *self._tiles_and_inners, self.lineup.most_blocks, self._sources_in(values.pattern),
            *self._layout, packed, is_not_finite, slice=depth, cut=self._cut,
        )  # fmt: skip
        return packed

    def _sources_in(self, pattern: Pattern) -> Any:
        """Return where each strip's blocks start. Only strips that are packed earn that memory."""
        if self._sources is None:
            shape = len(self._grid), self.lineup.most_blocks
            sources = pattern.backend.ordered(shape, np.uint32)
            Teams(pattern.backend, len(self._grid), len(pattern)).run(
                "sources", np.float64, *pattern.arguments, *self.lineup.arguments,
                *self._tiles_and_inners, self.lineup.most_blocks, sources, cut=self._cut,
            )  # fmt: skip
            self._sources = sources
        return self._sources

    def _survey(self, pattern: Pattern, *arrays: Any, weighs: bool) -> None:
        Teams(pattern.backend, len(self._grid.rows), len(pattern)).run(
            "strips", np.float64, *pattern.arguments, self._outer.device_sizes,
            self._inner.device_sizes, *self.lineup.arguments, self._grid.indptr,
            self._grid.indices, *arrays, weighs=weighs, cut=self._cut,
        )  # fmt: skip
