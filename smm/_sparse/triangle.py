"""Half of a Hermitian matrix, and the way back to the whole."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._sparse.axis import check_block_count
from smm._sparse.counting import Tally
from smm._sparse.flat import long_piece
from smm._sparse.ordering import COLUMNS, ROWS, Order, inherit_orders, pass_order
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Marker, Search, has_masks, marking_kernel, pattern_of_keys
from smm._sparse.values import Values
from smm._stacks.sorting import ascending_order

_BLOCKS_AT_ONCE = 128
_SORTED_BLOCK_WORDS = 32
"""So many words of masks cost less than a block does in a sort."""


class Mirrored(Values):
    """Values that are exactly Hermitian already."""


class Triangle:
    """The blocks whose row does not come after their column, in some order or else by number."""

    def __init__(self, order: Order | None = None, ranks: Array | None = None) -> None:
        self.order, self.ranks = order, ranks
        """A number for each block row, which rises along the order."""
        self._wholes: WeakKeyDictionary[Pattern, Pattern] = WeakKeyDictionary()

    def part_of(self, queue: Queue, pattern: Pattern) -> Pattern:
        """Return a pattern's blocks in the triangle."""
        return self._chosen(queue, pattern, copies=1)

    def whole_of(self, queue: Queue, pattern: Pattern) -> Pattern:
        """Return those and their mirror images. Only the first call for a pattern waits."""
        if not pattern:
            return pattern
        if pattern not in self._wholes:
            self._wholes[pattern] = self._chosen(queue, pattern, copies=2)
        return self._wholes[pattern]

    def mirrored(self, queue: Queue, values: Values, eps: float) -> Values:
        """Return the Hermitian matrix with these values in the triangle, but for small blocks."""
        if isinstance(values, Mirrored) and eps == 0:
            return Values(values.pattern, values.data)
        if eps > 0:
            whole = self._chosen(queue, values.pattern, 2, values.norms(queue, eps), eps)
        else:
            whole = self.whole_of(queue, values.pattern)
        result = Values.empty(queue, whole, values.dtype)
        if whole:
            values.for_each_part(
                queue, "sparse/triangle/mirror", ranks=self.ranks, whole=whole,
                mirrored=result.data, piece=long_piece(queue.device, values.pattern.elements),
            )  # fmt: skip
        return result

    def _chosen(
        self, queue: Queue, pattern: Pattern, copies: int, norms: Array | None = None,
        eps: float = 0,
    ) -> Pattern:  # fmt: skip
        if not (blocks := len(pattern)):
            return pattern
        axes, work = (pattern.rows, pattern.columns), _SORTED_BLOCK_WORDS * blocks
        given = {"pattern": pattern, "ranks": self.ranks, "norms": norms, "eps": eps}
        if not queue.device.is_host and has_masks(queue.device, *axes, work):
            marker = Marker(marking_kernel("sparse/triangle/mark_whole"), given, work, copies == 2)
            chosen = Search(Tally(queue), *axes, marker).finish()
        else:
            chosen = _by_sorting(queue, pattern, copies, given)
        inherit_orders(chosen, pattern, pattern)
        pass_order(chosen, ROWS, chosen, COLUMNS)
        return chosen


def _by_sorting(queue: Queue, pattern: Pattern, copies: int, given: dict[str, Any]) -> Pattern:
    axes, side, blocks = (pattern.rows, pattern.columns), len(pattern.rows), len(pattern)
    check_block_count(copies * blocks)
    keys = queue.scratch(copies * blocks, np.int64)
    parallel_for(
        queue, team_kernel("sparse/triangle/key_blocks"), ceil_div(blocks, _BLOCKS_AT_ONCE), blocks,
        blocks=blocks, piece=_BLOCKS_AT_ONCE, side=side, keys=keys,
        mirrors=keys.view(blocks, blocks) if copies == 2 else None, **given,
    )  # fmt: skip
    if not queue.device.is_host:
        return pattern_of_keys(queue, *axes, keys, ascending_order(queue, keys, side**2))
    ordered = np.sort(queue.download(keys))
    kept = ordered[: np.searchsorted(ordered, side**2)]
    return Pattern.from_host(queue.device, *axes, *np.divmod(kept, side))


def mirror_kernel(dtype: np.dtype[Any]) -> TeamKernel:
    return team_kernel("sparse/triangle/mirror", dtype)
