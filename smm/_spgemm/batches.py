"""Lists of work that are counted first, and then written in batches that fit in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.limits import MAX_INDEX
from smm._devices.device import Device, Queue

Batch = TypeVar("Batch")


class BatchedLists(ABC, Generic[Batch]):
    """Each item, such as a row, has as many lists. They take up at most `length` entries in all.

    `starts` has where each list starts, and the last ends. It stays on the device unless there are
    several batches. Up to `most_kept` entries are written once. More are written anew at each use,
    and `most_at_once` at a time.
    """

    def __init__(
        self, queue: Queue, items: int, starts: Array, length: int, most_at_once: int,
        most_kept: int,
    ) -> None:  # fmt: skip
        self.length, self._batches = length, [(0, items, length)]
        self._kept = [self.write(queue, 0, items, length)] if length < most_kept else None
        if not self._kept and length > most_at_once:
            self._batches = list(_cut(queue, items, starts, most_at_once))

    def batches(self, queue: Queue) -> Iterable[Batch]:
        """Drop each batch before asking for the next."""
        return self._kept or (self.write(queue, *each) for each in self._batches)

    @abstractmethod
    def write(self, queue: Queue, first: int, end: int, length: int) -> Batch:
        """Return the batch of some items, given room enough for their lists."""


def _cut(queue: Queue, items: int, starts: Array, most: int) -> Iterator[tuple[int, int, int]]:
    bounds, first = queue.download(starts)[:: (starts.shape[0] - 1) // items], 0
    while first < items:
        end = max(first + 1, int(np.searchsorted(bounds, bounds[first] + most, "right")) - 1)
        if (length := int(bounds[end] - bounds[first])) > MAX_INDEX:
            raise SmmValueError(f"a block row has more than {MAX_INDEX:,} products; filter A and B")
        yield first, end, length
        first = end


def group_rows(device: Device, row_bytes: int) -> int:
    """Return how many rows should run together, so that their part of A stays in the cache."""
    return max(int(device.target.fitted.group_share * device.cache_bytes) // max(row_bytes, 1), 1)
