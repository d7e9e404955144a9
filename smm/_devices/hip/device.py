"""The HIP back end: hiprtc compiles, and hip-python loads and launches."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._codegen.source import Source
from smm._codegen.targets import gpu_target
from smm._core.arrays import DEFAULT_STREAM, Array
from smm._core.errors import DeviceError, SmmMemoryError, SmmValueError
from smm._core.memo import remembered
from smm._core.streams import current_stream
from smm._devices.device import Program, Queue
from smm._devices.gpu import IDLE_SHARE, Buffer, GpuDevice, new_array
from smm._devices.hip.placement import knows, ordinal_of
from smm._devices.hip.queue import HipQueue
from smm._devices.hip.runtime import Event, ask, call, check_process, hip
from smm._devices.hip.transfers import HipTransfers
from smm._devices.stopwatch import Stopwatch

__all__ = ["HipDevice", "device_count", "knows", "ordinal_of"]

_PATIENCE_TICKS = 5_000_000  # Of the GPU's constant clock, which runs at 25 or 100 MHz.


def device_count() -> int:
    """Start the runtime, and return the number of GPUs that it shows."""
    check_process()
    return int(call("hipGetDeviceCount"))


class HipDevice(GpuDevice):
    """One AMD GPU."""

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        properties = ask("hipGetDeviceProperties", hip.hipDeviceProp_t(), ordinal)
        arch = os.fsdecode(properties.gcnArchName).partition(":")[0]  # Features follow the colon.
        self.name, self.model = f"hip:{ordinal}", os.fsdecode(properties.name) or arch
        try:
            self.target = gpu_target("hip", arch)
        except SmmValueError as error:
            raise DeviceError(f"smm has no kernels for {self.name}: {error}, or 'cpu'") from None
        self.multiprocessors = properties.multiProcessorCount
        self.most_warps = (2**32 - 1) // self.target.warp  # HIP counts a grid's threads in 32 bits.
        threads = self.multiprocessors * properties.maxThreadsPerMultiProcessor
        self.resident_warps, self.cache_bytes = threads // self.target.warp, properties.l2CacheSize
        self.ordinal = ordinal
        self._dropped: deque[Callable[[], object]] = deque()
        self._transfers = HipTransfers(self.current)
        self._queue = HipQueue(self, ordinal, self._transfers)
        kept = ctypes.c_uint64(properties.totalGlobalMem // IDLE_SHARE)
        threshold = hip.hipMemPoolAttr.hipMemPoolAttrReleaseThreshold
        self._pool = call("hipDeviceGetDefaultMemPool", ordinal)
        call("hipMemPoolSetAttribute", self._pool, threshold, ctypes.addressof(kept))

    @contextmanager
    def current(self) -> Iterator[None]:
        check_process()
        before = call("hipGetDevice")
        call("hipSetDevice", self.ordinal)
        try:
            yield
        finally:
            call("hipSetDevice", before)

    def queue(self, stream: Any = None, *arrays: Array) -> AbstractContextManager[Queue]:
        return self._queue.open(stream, arrays)

    def matrix_queue(self, stream: Any = None, *arrays: Array) -> AbstractContextManager[Queue]:
        if stream is None and not arrays:
            stream = current_stream("hip", self.ordinal)
        return self.queue(stream, *arrays)

    def load_module(self, binary: bytes) -> Any:
        return call("hipModuleLoadData", binary)

    def find_function(self, module: Any, source: Source) -> Any:
        return call("hipModuleGetFunction", module, source.name.encode())

    def resident_blocks(self, program: Program) -> int:
        name, (source, function) = "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", program
        with self.current():
            each: int = call(name, function, source.threads, source.shared_bytes)
        return self.multiprocessors * each

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return new_array(self._allocate, shape, dtype, DEFAULT_STREAM)

    def empty_for_mpi(self, length: int, dtype: DTypeLike) -> Array:
        return new_array(partial(self._allocate, is_plain=True), length, dtype, DEFAULT_STREAM)

    def empty_for_export(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The free of plain memory waits for the whole GPU."""
        return new_array(partial(self._allocate, is_plain=True), shape, dtype, DEFAULT_STREAM)

    def send(self, pointer: int, memory: NDArray[Any]) -> None:
        self._transfers.move(memory, pointer, None, upwards=True)

    def synchronize(self) -> None:
        self.free_dropped()
        with self.current():
            call("hipDeviceSynchronize")

    def free_dropped(self) -> None:
        with self.current(), suppress(IndexError):
            while True:
                self._dropped.popleft()()

    @remembered
    def _stopwatch(self) -> Stopwatch:
        with self.current():
            # Only in coherent memory does a running kernel see what the host writes.
            address = int(call("hipHostMalloc", 4, hip.hipHostMallocCoherent))
            events = Event(), Event()
        opened = np.ctypeslib.as_array((ctypes.c_int32 * 1).from_address(address))
        opened[0] = 0
        return Stopwatch(self, opened, events, _PATIENCE_TICKS)

    def _allocate(self, nbytes: int, *, is_plain: bool = False) -> Buffer:
        """All launches are on the default stream, whose own order makes reuse safe at once."""
        suffix, stream = ("", ()) if is_plain else ("Async", (None,))
        allocate = partial(call, f"hipMalloc{suffix}", max(nbytes, 1), *stream)
        self.free_dropped()
        with self.current():
            try:
                pointer = int(allocate())
            except SmmMemoryError:
                call("hipDeviceSynchronize")
                call("hipMemPoolTrimTo", self._pool, 0)
                pointer = int(allocate())
        free = partial(call, f"hipFree{suffix}", pointer, *stream)
        return Buffer(pointer, partial(self._dropped.append, free))
