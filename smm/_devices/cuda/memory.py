"""Device memory that is never freed under a running kernel.

Work on other streams keeps its buffers alive through `Streams.hold`. The default stream skips
that, to keep launches cheap; instead, a dropped buffer waits for that stream before it is reused.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pycuda import driver, tools

from smm._devices.cuda import libcuda
from smm._devices.cuda.streams import Streams
from smm._devices.gpu import IDLE_SHARE, MOST_IDLE_BYTES

# The driver's own allocations wait for the whole device, so small ones come from a pool.
_LARGEST_POOLED = 16 * 2**20


class Buffer:
    """An allocation. Any thread may drop it, with no context current."""

    def __init__(self, allocation: Any, dropped: deque[Any]) -> None:
        self.pointer = int(allocation)
        self._allocation, self._dropped = allocation, dropped

    def __del__(self) -> None:
        self._dropped.append(self._allocation)


class Memory:
    """One GPU's allocator."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._pool = tools.DeviceMemoryPool()
        self._ordered_pool = tools.DeviceMemoryPool()
        self._most_ordered = streams.context.device.total_memory() // IDLE_SHARE
        self._dropped_ordered: deque[Any] = deque()
        self._dropped: deque[Any] = deque()
        self._waiting: deque[tuple[Any, list[Any]]] = deque()

    def allocate(self, nbytes: int) -> Buffer:
        allocate = self._pool.allocate if nbytes <= _LARGEST_POOLED else driver.mem_alloc
        return Buffer(self._insist(allocate, nbytes), self._dropped)

    def allocate_ordered(self, nbytes: int) -> Buffer:
        """Return memory for the default stream alone, whose own order makes reuse safe at once."""
        return Buffer(self._insist(self._ordered_pool.allocate, nbytes), self._dropped_ordered)

    def _insist(self, allocate: Callable[[int], Any], nbytes: int) -> Any:
        """If the device is full, free all that can be freed, and try again."""
        with self._streams.context.current(), self._streams.lock:
            if self._may_wait():
                self._reclaim()
                with suppress(driver.MemoryError):
                    return allocate(max(nbytes, 1))
                driver.Context.synchronize()
                self.free_dropped()
                self._pool.free_held()
                self._ordered_pool.free_held()
            return allocate(max(nbytes, 1))

    def free_dropped(self) -> None:
        """Wait for the default stream, if any buffer does, and free what nothing refers to."""
        with self._streams.lock:
            self._streams.release_finished()
            if not self._may_wait():
                return
            self._reclaim()
            last = self._waiting[-1][0] if self._waiting else None
        if last:
            last.synchronize()  # Without the lock, so that other threads go on launching.
            with self._streams.lock:
                self._reclaim()

    def _may_wait(self) -> bool:
        """The capture of a graph allows no waiting, and often no use of the default stream."""
        return not self._streams.thread.is_capturing and libcuda.may_use_default_stream()

    def _reclaim(self) -> None:
        """Free the dropped buffers that the default stream has passed."""
        if self._dropped:
            allocations = [self._dropped.popleft() for _ in range(len(self._dropped))]
            event = driver.Event(driver.event_flags.DISABLE_TIMING)
            self._waiting.append((event.record(), allocations))
        while self._waiting and self._waiting[0][0].query():
            self._waiting.popleft()
        while self._dropped_ordered:
            self._dropped_ordered.popleft()
        for pool, most in (self._pool, MOST_IDLE_BYTES), (self._ordered_pool, self._most_ordered):
            if pool.managed_bytes - pool.active_bytes > most:
                pool.free_held()
