"""Device memory for the default stream, whose own order makes reuse safe at once."""

from collections import defaultdict, deque

from smm._core.integers import round_up
from smm._devices.hip.runtime import call

_SMALLEST = 256
_SIZES_PER_DOUBLING = 16


class Buffer:
    """An allocation. Any thread may drop it, with any GPU current."""

    def __init__(self, pointer: int, size: int, dropped: deque[tuple[int, int]]) -> None:
        self.pointer, self._size, self._dropped = pointer, size, dropped

    def __del__(self) -> None:
        self._dropped.append((self.pointer, self._size))


class Pool:
    """Keeps dropped buffers, since `hipFree` waits for the whole GPU. That must be current."""

    def __init__(self, most_idle_bytes: int) -> None:
        self._most_idle_bytes, self._idle_bytes = most_idle_bytes, 0
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._dropped: deque[tuple[int, int]] = deque()

    def allocate(self, nbytes: int) -> Buffer:
        self.trim()
        size = max(nbytes, _SMALLEST)
        if size <= self._most_idle_bytes:
            size = round_up(size, 2 ** (size.bit_length() - 1) // _SIZES_PER_DOUBLING)
        if not self._idle.get(size):
            return Buffer(int(call("hipMalloc", size)), size, self._dropped)
        self._idle_bytes -= size
        return Buffer(self._idle[size].pop(), size, self._dropped)

    def trim(self, *, everything: bool = False) -> None:
        """Take back the dropped buffers, and free the idle ones if they are too many."""
        while self._dropped:
            pointer, size = self._dropped.popleft()
            self._idle[size].append(pointer)
            self._idle_bytes += size
        if everything or self._idle_bytes > self._most_idle_bytes:
            idle, self._idle, self._idle_bytes = self._idle, defaultdict(list), 0
            for pointers in idle.values():
                for pointer in pointers:
                    call("hipFree", pointer)
