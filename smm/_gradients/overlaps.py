"""Blocks of a or b may overlap, but a product's results may not.

So the gradients of such blocks are written end to end, and then added up in a fixed order.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ceil_div, ranges, stable_order, starts_of
from smm._devices.device import Device, Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._gradients.forms import Start
from smm._sparse.flat import PIECE

Integers = NDArray[np.int64]


class Apart(NamedTuple):
    """Distinct blocks, laid end to end."""

    offsets: Integers
    """Of each task's block there."""
    elements: int
    terms: Integers
    """A `Term` of templates/gradients/overlay.j2 for each distinct block."""


def set_apart(offsets: Integers, heights: Integers, widths: Integers) -> Apart | None:
    """Return None if these blocks, which are not empty, are the same or apart already."""
    order = np.lexsort((widths, heights, offsets))
    blocks = np.stack((offsets, heights, widths)).take(order, axis=1)
    is_new = np.diff(blocks, prepend=-1).any(axis=0)
    starts, heights, widths = blocks[:, is_new]
    ends = starts + heights * widths
    if np.all(ends[:-1] <= starts[1:]):
        return None
    places, moved = starts_of(ends - starts), np.empty_like(offsets)
    moved[order] = places[is_new.cumsum() - 1]
    return Apart(moved, int(places[-1]), np.column_stack((starts, ends, places[:-1] - starts)))


class Overlay:
    """Has a product write blocks apart, and adds each to its stretch of the result."""

    def __init__(self, device: Device, start: Start, apart: Apart, length: int) -> None:
        self._start, self._elements, self._length = start, apart.elements, length
        starts, ends, _ = apart.terms.T
        counts = (ends - 1) // PIECE - starts // PIECE + 1
        pieces = ranges(starts // PIECE, counts)
        self._terms = device.upload(apart.terms.repeat(counts, axis=0)[stable_order(pieces)])
        self._firsts = device.upload(starts_of(np.bincount(pieces, None, ceil_div(length, PIECE))))

    def __call__(self, queue: Queue, x: Array, y: Array, out: Array) -> None:
        self._start(queue, x, y, blocks := queue.scratch(self._elements, out.dtype))
        parallel_for(
            queue, team_kernel("gradients/overlay", out.dtype), ceil_div(self._length, PIECE),
            self._elements + self._length, terms=self._terms, firsts=self._firsts, piece=PIECE,
            length=self._length, blocks=blocks, out=out,
        )  # fmt: skip
