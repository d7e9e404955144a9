"""What goes to, or comes from, the other ranks, and how it is split into messages.

MPI moves a contiguous message about three times as fast as one that it must gather or scatter.
So a long stretch, which both ends are likely to hold in one piece, travels alone.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import starts_of
from smm._distributed.spans import Spans

MESSAGE_BYTES = 2**30
"""More goes in several messages, since MPI before version 4 counts in 32 bits."""
LEAST_LONE_BYTES = 2**16
"""A shorter stretch does not pay for a message of its own."""
_MOST_LONE = 2**14
"""For one rank, since MPI may search all pending messages for each that arrives."""


class Message(NamedTuple):
    """The pieces of memory that it fills, or is made of, in bytes."""

    rank: int
    addresses: list[int]
    lengths: list[int]


class Payload(NamedTuple):
    """Elements of an array that go to, or come from, one rank after another."""

    array: Array
    spans: Spans
    counts: NDArray[np.int64]
    """For each rank."""
    breaks: NDArray[np.int64] = np.empty(0, np.int64)
    """Places in the sequence where stretches end. Both ends of a payload must name the same."""

    def bytes_apart_from(self, rank: int) -> int:
        return int((self.counts.sum() - self.counts[rank]) * self.array.dtype.itemsize)

    def messages(self) -> Iterator[Message]:
        itemsize, bounds = self.array.dtype.itemsize, starts_of(self.counts)
        firsts = self._edges(bounds)
        places = np.union1d(firsts, self.spans.places)
        addresses = (self.array.pointer + self.spans.at(places[:-1]) * itemsize).tolist()
        lengths = (np.diff(places) * itemsize).tolist()
        ranks = (np.searchsorted(bounds, firsts[:-1], "right") - 1).tolist()
        pieces = pairwise(np.searchsorted(places, firsts).tolist())
        for rank, (first, end) in zip(ranks, pieces, strict=True):
            yield Message(rank, addresses[first:end], lengths[first:end])

    def _edges(self, bounds: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the places in the sequence where messages start, and where the last ends."""
        itemsize, edges = self.array.dtype.itemsize, np.union1d(bounds, self.breaks)
        totals = self.counts[np.searchsorted(bounds, edges[:-1], "right") - 1]
        least = np.maximum(LEAST_LONE_BYTES // itemsize, totals * len(self.counts) // _MOST_LONE)
        is_lone = np.diff(edges) >= least
        steps = (np.arange(*each, MESSAGE_BYTES // itemsize) for each in pairwise(bounds))
        return np.unique(np.concatenate((bounds, edges[:-1][is_lone], edges[1:][is_lone], *steps)))
