"""Counts that stay on the device. Kernels add them up there, and the host sees only the totals."""

import math
from typing import NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div, round_up
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel

_TALLY_WORDS = 64
_LEAST_CHUNK = 128
_MOST_IN_ONE_LAUNCH = 4096
"""Up to so many counts, each team adds up all those before its own."""


class Tally:
    """A few words of zeros, in which kernels leave numbers for the host. One wait fetches all.

    It lives as long as its queue is open.
    """

    def __init__(self, queue: Queue) -> None:
        self.queue, self._words = queue, queue.scratch_zeros(_TALLY_WORDS, np.int64)
        self._taken, self._fetched = 0, list[int]()

    def take(self, count: int) -> Array:
        """Return some words. Start the kernels that write them before anything is read."""
        self._taken += count
        assert self._taken <= _TALLY_WORDS
        return self._words.view(self._taken - count, count)

    def wait(self) -> None:
        """Fetch the words that have been taken, unless that has been done."""
        if self._taken > len(self._fetched):
            self._fetched = self.queue.download(self._words)[: self._taken].tolist()

    def read(self, words: Array) -> list[int]:
        first = (words.pointer - self._words.pointer) // words.dtype.itemsize
        if first >= len(self._fetched):
            self.wait()
        return self._fetched[first : first + words.shape[0]]


class Stops(NamedTuple):
    """Some places in the first row of counts, and the words that get their starts."""

    places: Array
    starts: Array


def add_up(
    queue: Queue, counts: Array, starts: Array, summary: Array | None = None, *,
    order: Array | None = None, stops: Stops | None = None,
) -> None:  # fmt: skip
    """Start to do as `starts_of` does for each row of `counts`, which may be taken in an `order`.

    `summary` holds zeros. It gets how many counts of the first row are not zero, the largest of
    those, and then each row's total.
    """
    rows, count = counts.shape
    chunk = count + 1 if queue.device.is_host else round_up(math.isqrt(count) + 1, _LEAST_CHUNK)
    chunks, sums = ceil_div(count + 1, chunk), None

    def run(starts: Array | None) -> None:
        parallel_for(
            queue, team_kernel("sparse/add_up"), rows * chunks, count, counts=counts, order=order,
            count=count, chunk=chunk, chunks=chunks, chunk_sums=sums, starts=starts,
            summary=summary, stops=stops and stops.places, stop_starts=stops and stops.starts,
            stop_count=stops.places.shape[0] if stops else 0,
        )  # fmt: skip

    if count > _MOST_IN_ONE_LAUNCH and chunks > 1:
        sums = queue.scratch(rows * chunks, np.int64)
        run(None)
    run(starts)
