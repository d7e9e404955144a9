"""Copies between the host and a GPU, at the speed of the link.

A GPU reaches only page-locked memory. Its driver passes any other through a buffer on one thread,
which is several times slower than the link. Here several threads do so, each with its own channel.
"""

import ctypes
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from numpy.typing import NDArray

from smm._core.errors import SmmMemoryError
from smm._core.integers import ceil_div, round_up
from smm._core.threads import run_on_threads, worker_count

CHANNEL_BYTES = 4 * 2**20
WAKING_BYTES = 3 * 2**19
"""Waking a thread takes as long as it takes to copy so many."""
MOST_CHANNELS = 16


class Channel(NamedTuple):
    """CHANNEL_BYTES of page-locked memory, and a stream that waits for no other."""

    address: int
    stream: Any


class Transfers(ABC):
    """One GPU's copies. They need that GPU to be current, and have finished when they return."""

    def __init__(self, current: Callable[[], AbstractContextManager[None]]) -> None:
        self._current = current
        self._idle: deque[Channel] = deque()

    def move(self, memory: NDArray[Any], pointer: int, stream: Any, *, upwards: bool) -> None:
        """Copy contiguous host memory to or from `pointer`, after the work of a stream."""
        address, nbytes = memory.ctypes.data, memory.nbytes
        threads = math.isqrt(nbytes // WAKING_BYTES)  # They wake one after another.
        if threads < 2 or (threads := min(threads, MOST_CHANNELS, worker_count())) < 2:
            self._copy(address, pointer, nbytes, stream, upwards)
            return
        self.wait(stream)
        piece = ceil_div(nbytes, round_up(ceil_div(nbytes, CHANNEL_BYTES), threads))
        starts = iter(range(0, nbytes, piece))

        def work() -> None:
            with self._current():
                channel = self._take_channel()
                for start in starts:
                    length, host, device = (
                        min(piece, nbytes - start),
                        address + start,
                        pointer + start,
                    )
                    if not channel:
                        self._copy(host, device, length, stream, upwards)
                    elif upwards:
                        ctypes.memmove(channel.address, host, length)
                        self._copy(channel.address, device, length, channel.stream, upwards)
                    else:
                        self._copy(channel.address, device, length, channel.stream, upwards)
                        ctypes.memmove(host, channel.address, length)
                if channel:  # Not after a failure, which may leave a copy under way.
                    self._idle.append(channel)

        run_on_threads(work, threads)

    def _copy(self, host: int, device: int, nbytes: int, stream: Any, upwards: bool) -> None:
        to, origin = (device, host) if upwards else (host, device)
        self.start_copy(to, origin, nbytes, stream, upwards=upwards)
        self.wait(stream)

    def _take_channel(self) -> Channel | None:
        """Return None if the system locks no more pages."""
        try:
            return self._idle.pop()
        except IndexError:
            try:
                return self.open_channel()
            except SmmMemoryError:
                return None

    @abstractmethod
    def open_channel(self) -> Channel: ...

    @abstractmethod
    def start_copy(
        self, to: int, origin: int, nbytes: int, stream: Any, *, upwards: bool
    ) -> None: ...

    @abstractmethod
    def wait(self, stream: Any) -> None: ...
