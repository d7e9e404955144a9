"""Blocks of a or b may overlap, but a product's results may not.

So the gradients of such blocks are written end to end, and then added up in a fixed order.
"""

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ceil_div, ranges, stable_order, starts_of
from smm._devices.device import Device, Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._gradients.forms import Start
from smm._sparse.flat import PIECE

Integers = NDArray[np.int64]


def set_apart(
    offsets: Integers, heights: Integers, widths: Integers
) -> tuple[Integers, Integers, Integers] | None:
    """Return None if these blocks, which are not empty, are the same or apart.

    Else return each one's offset when the distinct ones lie end to end, and where those start and
    end now.
    """
    order = np.lexsort((widths, heights, offsets))
    blocks = np.stack((offsets, heights, widths)).take(order, axis=1)
    is_new = np.diff(blocks, prepend=-1).any(axis=0)
    starts, heights, widths = blocks[:, is_new]
    ends = starts + heights * widths
    if np.all(ends[:-1] <= starts[1:]):
        return None
    places = np.empty_like(offsets)
    places[order] = starts_of(ends - starts)[is_new.cumsum() - 1]
    return places, starts, ends


class Overlay:
    """Has a product write blocks end to end, and adds each to its stretch of the result."""

    def __init__(
        self, device: Device, start: Start, starts: Integers, ends: Integers, length: int
    ) -> None:
        places = starts_of(ends - starts)
        self._start, self._elements, self._length = start, int(places[-1]), length
        counts = (ends - 1) // PIECE - starts // PIECE + 1
        pieces = ranges(starts // PIECE, counts)
        terms = np.column_stack((starts, ends, places[:-1] - starts)).repeat(counts, axis=0)
        self._terms = device.upload(terms[stable_order(pieces)])
        self._firsts = device.upload(starts_of(np.bincount(pieces, None, ceil_div(length, PIECE))))

    def __call__(self, queue: Queue, x: Array, y: Array, out: Array) -> None:
        self._start(queue, x, y, blocks := queue.scratch(self._elements, out.dtype))
        parallel_for(
            queue, team_kernel("gradients/overlay", out.dtype), ceil_div(self._length, PIECE),
            self._elements + self._length, terms=self._terms, firsts=self._firsts, piece=PIECE,
            length=self._length, blocks=blocks, out=out,
        )  # fmt: skip
