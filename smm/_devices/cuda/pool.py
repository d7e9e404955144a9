"""One of the driver's memory pools, and the buffers that have been dropped but not freed."""

import sys
from collections import deque

from cuda.bindings import driver as cu

from smm._devices.cuda.context import Context
from smm._devices.cuda.driver import call


class Pool:
    """Without `is_pooled`, it is the driver's plain allocator.

    A buffer is *live*, then *dropped* by any thread, and then *spare* until it is taken or freed.
    All that touches spare ones needs the lock of `Streams`.
    """

    def __init__(self, context: Context, *, is_pooled: bool) -> None:
        self.live: dict[int, int] = {}
        """The bytes at each pointer that has not been dropped."""
        self.dropped: deque[tuple[int, int]] = deque()
        """Each pointer with its bytes."""
        self._spare: dict[int, list[int]] = {}
        """The pointers of each size."""
        self._spare_bytes = 0
        self.handle = None
        if is_pooled:
            properties = cu.CUmemPoolProps()
            properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = context.ordinal
            self.handle = call(cu.cuMemPoolCreate, properties)
            # The driver's own threshold counts live memory too, so `trim` keeps the limit.
            self._set("RELEASE_THRESHOLD", cu.cuuint64_t(2**64 - 1))
            self._set("REUSE_ALLOW_INTERNAL_DEPENDENCIES", 0)  # An upload never waits for a kernel.

    def allocate(self, nbytes: int, stream: int) -> int:
        if self.handle is None:
            pointer = int(call(cu.cuMemAlloc, nbytes))
        else:
            pointer = int(call(cu.cuMemAllocFromPoolAsync, nbytes, self.handle, stream))
        self.live[pointer] = nbytes
        return pointer

    @property
    def has_unfreed(self) -> bool:
        return bool(self.dropped or self._spare)

    def collect(self) -> None:
        """Make the dropped buffers spare."""
        while self.dropped:
            pointer, nbytes = self.dropped.popleft()
            self._spare.setdefault(nbytes, []).append(pointer)
            self._spare_bytes += nbytes

    def reuse(self, nbytes: int) -> int | None:
        """Return a buffer of exactly this size, if one has been dropped."""
        if self.dropped:
            self.collect()
        if nbytes not in self._spare:
            return None
        self.live[pointer := self._take_spare(nbytes)] = nbytes
        return pointer

    def free_spare(self, stream: int, kept_bytes: int = 0) -> None:
        """Free the largest spare buffers behind a stream's work, until so few bytes are left."""
        for nbytes in sorted(self._spare, reverse=True):
            while nbytes in self._spare and self._spare_bytes > kept_bytes:
                if self.handle is None:
                    call(cu.cuStreamSynchronize, stream)
                    call(cu.cuMemFree, self._take_spare(nbytes))
                else:
                    call(cu.cuMemFreeAsync, self._take_spare(nbytes), stream)

    def idle_bytes(self) -> int:
        if self.handle is None:
            return sys.maxsize * self.has_unfreed
        reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(call(cu.cuMemPoolGetAttribute, self.handle, reserved)) - self._live_bytes()

    def trim(self, most_idle: int) -> None:
        if self.handle is not None:
            call(cu.cuMemPoolTrimTo, self.handle, self._live_bytes() + most_idle)

    def _take_spare(self, nbytes: int) -> int:
        pointers = self._spare[nbytes]
        if len(pointers) == 1:
            del self._spare[nbytes]
        self._spare_bytes -= nbytes
        return pointers.pop()

    def _live_bytes(self) -> int:
        return sum(list(self.live.values()))

    def _set(self, name: str, value: object) -> None:
        attribute = getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
        call(cu.cuMemPoolSetAttribute, self.handle, attribute, value)
