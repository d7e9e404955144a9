"""Lists of work that are counted first, and then written in batches that fit in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import starts_of
from smm._devices.device import Device, Queue

Batch = TypeVar("Batch")


class BatchedLists(ABC, Generic[Batch]):
    """Each item, such as a row, has one list or several. `counts` has a row of their lengths.

    Up to `most_kept` entries in all are written once. More are written anew at each use, and
    `most_at_once` at a time.
    """

    def __init__(
        self, queue: Queue, counts: NDArray[Any], most_at_once: int, most_kept: int
    ) -> None:
        self._starts, self._lists = starts_of(counts.ravel()), counts.shape[1]
        self.length, self._most_at_once = int(self._starts[-1]), most_at_once
        self._kept = list(self._write_all(queue, most_kept)) if self.length < most_kept else None

    def batches(self, queue: Queue) -> Iterable[Batch]:
        """Drop each batch before asking for the next."""
        return self._write_all(queue, self._most_at_once) if self._kept is None else self._kept

    def _write_all(self, queue: Queue, most: int) -> Iterator[Batch]:
        starts, first = self._starts[:: self._lists], 0
        while first < len(starts) - 1:
            end = max(first + 1, int(np.searchsorted(starts, starts[first] + most, "right")) - 1)
            bounds = self._starts[first * self._lists : end * self._lists + 1] - starts[first]
            yield self.write(queue, first, end, bounds.astype(np.int32))
            first = end

    @abstractmethod
    def write(self, queue: Queue, first: int, end: int, bounds: NDArray[np.int32]) -> Batch:
        """Return the batch of some items, given where their lists start in it and the last ends."""


def group_rows(device: Device, row_bytes: int) -> int:
    """Return how many rows should run together, so that their part of A stays in the cache."""
    return max(int(device.target.fitted.group_share * device.cache_bytes) // max(row_bytes, 1), 1)
