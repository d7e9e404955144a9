"""Scattered stretches of a flat array, read or written as one sequence."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import starts_of
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel

_LONGEST_COPIED = 2048
"""Elements for one team at a time."""


class Spans(NamedTuple):
    starts: NDArray[np.int64]
    """In the array."""
    places: NDArray[np.int64]
    """In the sequence, and where that ends."""

    @classmethod
    def whole(cls, length: int) -> Self:
        return cls(np.zeros(1, np.int64), np.array([0, length], np.int64))

    @classmethod
    def of_blocks(cls, offsets: NDArray[np.int64], blocks: NDArray[Any]) -> Self:
        """Return some blocks' elements, given where all start and the last ends."""
        starts, ends = offsets[blocks], offsets[blocks + 1]
        is_first = np.ones(len(blocks) + 1, bool)
        is_first[1:-1] = starts[1:] != ends[:-1]
        return cls(starts[is_first[:-1]], starts_of(ends - starts)[is_first])

    @property
    def length(self) -> int:
        return int(self.places[-1])

    def at(self, places: NDArray[Any]) -> NDArray[np.int64]:
        """Return where some places of the sequence are in the array."""
        spans = np.searchsorted(self.places, places, "right") - 1
        found: NDArray[np.int64] = self.starts[spans] + places - self.places[spans]
        return found


def copy_spans(queue: Queue, destination: Array, to: Spans, source: Array, taken: Spans) -> None:
    """Start to copy one sequence to another of the same length."""
    steps = np.arange(0, to.length, _LONGEST_COPIED)
    edges = np.unique(np.concatenate((to.places, taken.places, steps)))
    pieces = np.column_stack((taken.at(edges[:-1]), to.at(edges[:-1]), np.diff(edges)))
    parallel_for(
        queue, team_kernel("distributed/copy_spans", source.dtype), len(pieces), to.length,
        pieces=queue.device.upload(pieces), source=source, destination=destination,
    )  # fmt: skip
