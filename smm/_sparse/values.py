"""A pattern with its data, and what is read from it block by block."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._sparse import flat
from smm._sparse.pattern import Pattern


@dataclass(eq=False)
class Values:
    """Its data is written once, unless a graph replays that, so matrices may share it."""

    pattern: Pattern
    data: Array
    _norms: Array | None = None

    @classmethod
    def empty(cls, queue: Queue, pattern: Pattern, dtype: DTypeLike) -> Self:
        return cls(pattern, queue.empty(pattern.elements, dtype))

    @classmethod
    def zeros(cls, queue: Queue, pattern: Pattern, dtype: DTypeLike) -> Self:
        return cls(pattern, queue.zeros(pattern.elements, dtype))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    def for_each_block(
        self, queue: Queue, template: str, settings: dict[str, Any] | None = None, **given: Any
    ) -> None:
        """Start a kernel on templates/sparse/each_block.j2, given its further arguments."""
        pattern, kernel = self.pattern, team_kernel(template, self.dtype, **settings or {})
        parallel_for(
            queue, kernel, len(pattern), pattern.elements, pattern=pattern, data=self.data, **given
        )

    def for_each_part(
        self, queue: Queue, template: str, settings: dict[str, bool] | None = None, **given: Any
    ) -> None:
        """The same on templates/sparse/each_part.j2, which spreads the elements evenly."""
        pattern, kernel = self.pattern, team_kernel(template, self.dtype, **settings or {})
        _over_parts(queue, kernel, pattern, len(pattern), pattern.elements, self.data, **given)

    def norms(self, queue: Queue, enough: float = 0) -> Array:
        """Return each block's Frobenius norm, in double precision.

        A positive `enough` may stand in for any norm above it, which spares reading that block.
        """
        if self._norms is not None:
            return self._norms
        pattern, kernel = self.pattern, team_kernel("sparse/norms", self.dtype)
        sizes = len(pattern), pattern.elements
        norms = block_norms(queue, kernel, pattern, *sizes, self.data, enough)
        if not (enough or self.data.is_replayed or norms.is_replayed):
            self._norms = norms
        return norms

    def moved(
        self, queue: Queue, pattern: Pattern, offsets: Array, into: Array | None = None, /,
        **settings: bool,
    ) -> "Values":  # fmt: skip
        """Return the blocks, each at its offset in another pattern. See sparse/move.j2."""
        result = Values.empty(queue, pattern, self.dtype) if into is None else Values(pattern, into)
        self.for_each_part(queue, "sparse/move", settings, offsets=offsets, moved=result.data)
        return result


def block_norms(
    queue: Queue, kernel: TeamKernel, layout: Any, blocks: int, elements: int, data: Array,
    enough: float = 0,
) -> Array:  # fmt: skip
    """Start a form of sparse/norms.j2, given the `Layout` of sparse/parts.j2 that it takes."""
    norms, pieces = queue.empty(blocks, np.float64), ceil_div(elements, flat.PIECE)
    is_split = blocks and layout.rows.distinct[-1] * layout.columns.distinct[-1] > flat.PIECE
    later: dict[str, Any] = {
        "later_norms": queue.empty(pieces, np.float64) if is_split else None,
        "later_blocks": queue.zeros(pieces, np.int64) if is_split else None,
    }
    enough, piece = (0, 0) if is_split else (enough, flat.long_piece(queue.device, elements))
    _over_parts(
        queue, kernel, layout, blocks, elements, data, piece, norms=norms, enough=enough, **later
    )
    if is_split:
        joining = team_kernel("sparse/join_norms")
        parallel_for(queue, joining, pieces, pieces, norms=norms, pieces=pieces, **later)
    return norms


def _over_parts(
    queue: Queue, kernel: TeamKernel, layout: Any, blocks: int, elements: int, data: Array, /,
    piece: int = 0, **given: Any,
) -> None:  # fmt: skip
    piece = piece or flat.PIECE
    parallel_for(
        queue, kernel, ceil_div(elements, piece), elements, pattern=layout, blocks=blocks,
        elements=elements, piece=piece, data=data, **given,
    )  # fmt: skip
