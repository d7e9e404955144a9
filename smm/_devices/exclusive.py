"""Launches whose warps hand each other partial sums, in memory that streams must not share."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from smm._core.arrays import Array
from smm._devices.device import Queue

Bound = TypeVar("Bound")

_MOST_STREAMS = 64


class PerQueue(Generic[Bound]):
    """What `bind` makes of room for partial sums and of tickets, which start and end at zero.

    With `keep` it is made once for each order of work. Else it lives in a queue's scratch memory.
    """

    def __init__(
        self, bind: Callable[[Array | None, Array | None], Bound], values: int, dtype: DTypeLike,
        tickets: int, *, keep: bool,
    ) -> None:  # fmt: skip
        self._bind, self._partials, self._tickets, self._keep = bind, (values, dtype), tickets, keep
        self._kept: dict[Hashable, Bound] = {}

    def on(self, queue: Queue) -> Bound:
        order = queue.order if self._tickets else None
        if (bound := self._kept.get(order)) is None:
            if len(self._kept) >= _MOST_STREAMS:
                self._kept.clear()  # The queues hold those that are still running.
            bound = self._new(queue)
            if not queue.is_capturing:
                bound = self._kept.setdefault(order, bound)
        return bound

    def _new(self, queue: Queue) -> Bound:
        if not self._tickets:
            return self._bind(None, None)
        allocate = queue.device.empty if self._keep else queue.scratch
        queue.clear(tickets := allocate(self._tickets, np.uint32))
        queue.hold(tickets)
        return self._bind(allocate(*self._partials), tickets)
