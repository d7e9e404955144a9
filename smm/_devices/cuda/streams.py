"""What the queues of one GPU share: side streams, and the objects that launches still need."""

import threading
import time
from collections import deque
from typing import Any

from pycuda import driver

from smm._devices.cuda import libcuda
from smm._devices.cuda.context import Context

NON_BLOCKING = 1
"""The flag for a stream that does not wait for the default one."""

_RELEASE_SECONDS = 0.001  # Asking the driver at each of many quick calls would slow them.


class _Thread(threading.local):
    is_capturing = False
    """Whether this thread's open queue launches into a graph."""


class Streams:
    """Its methods need the lock."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.lock = threading.RLock()
        self.thread = _Thread()
        self.uploads, self.downloads = (driver.Stream(NON_BLOCKING) for _ in range(2))
        self.in_graphs: list[object] = []
        """Never released: nothing tells smm when a graph is destroyed."""
        self._sides: dict[int, tuple[Any, int]] = {}
        self.held: dict[int, deque[tuple[int, object]]] = {}
        self.next_release = 0.0
        self._spare_events: list[int] = []
        self._link = libcuda.create_event()

    def side_of(self, handle: int) -> tuple[Any, int]:
        """Return the side stream for a user's stream, and its handle."""
        if handle not in self._sides:
            with self.context.current():
                side = driver.Stream(NON_BLOCKING)
            self._sides[handle] = side, side.handle
        return self._sides[handle]

    def order_after(self, earlier: int, later: int) -> None:
        # A wait takes the event as it is at that moment, so one event serves every link.
        libcuda.order_after(earlier, later, self._link)

    def hold(self, handle: int, owners: object) -> int:
        """Keep objects alive until a stream has done what it has now; return the event for that."""
        event = self._spare_events.pop() if self._spare_events else libcuda.create_event()
        libcuda.record_event(event, handle)
        self.held.setdefault(handle, deque()).append((event, owners))
        return event

    def release_finished(self) -> None:
        """Let go of what finished launches needed."""
        self.next_release = time.monotonic() + _RELEASE_SECONDS
        with self.context.current():
            for handle, held in list(self.held.items()):
                all_done = bool(held) and libcuda.has_happened(held[-1][0])
                while held and (all_done or libcuda.has_happened(held[0][0])):
                    self._spare_events.append(held.popleft()[0])
                if not held:
                    self.held.pop(handle, None)
