"""The HIP back end: hiprtc compiles, and hip-python loads and launches."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._codegen.compilers import Hiprtc
from smm._codegen.rendering import Source
from smm._codegen.targets import gpu_target
from smm._core.arrays import DEFAULT_STREAM, Operand, look_at
from smm._core.errors import DeviceError, SmmMemoryError, SmmValueError
from smm._devices.device import Timing
from smm._devices.gpu import IDLE_ORDERED_SHARE, MOST_IDLE_BYTES, DeviceArray, GpuBackend
from smm._devices.hip.memory import Pool
from smm._devices.hip.placement import knows, ordinal_of
from smm._devices.hip.runtime import Device, Event, ask, call, check_process, hip
from smm._devices.hip.streams import Function, HipQueue
from smm._devices.stopwatch import Stopwatch
from smm._stacks.kernels.gpu import DeviceLayout

__all__ = ["HipBackend", "device_count", "knows", "ordinal_of"]

_PATIENCE_TICKS = 5_000_000  # Of the GPU's constant clock, which runs at 25 or 100 MHz.
_COPIES = hip.hipMemcpyKind


def device_count() -> int:
    """Start the runtime, and return the number of GPUs that it shows."""
    check_process()
    return int(call("hipGetDeviceCount"))


class HipBackend(GpuBackend):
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
        self._device = Device(ordinal)
        self._queue = HipQueue(self._device)
        self._pool = Pool(MOST_IDLE_BYTES)
        self._ordered_pool = Pool(properties.totalGlobalMem // IDLE_ORDERED_SHARE)
        self._functions: dict[str, Function] = {}
        self._modules: dict[bytes, Any] = {}
        """HIP may go on reading a binary, so the keys must live as long as the modules."""

    @functools.cached_property
    def compiler(self) -> Hiprtc:
        return Hiprtc(self.target.arch)

    def current(self) -> AbstractContextManager[None]:
        """Make this GPU current inside a `with` block."""
        return self._device.current()

    def queue(self, stream: Any, *operands: Operand) -> AbstractContextManager[HipQueue]:
        return self._queue.open(stream, operands)

    def load(self, source: Source, signature: str, shared_bytes: int = 0) -> Function:
        if source.text not in self._functions:
            binary = self.compiler.build(source.text)
            with self.current():
                if binary not in self._modules:
                    self._modules[binary] = call("hipModuleLoadData", binary)
                handle = call("hipModuleGetFunction", self._modules[binary], source.name.encode())
                self._functions.setdefault(source.text, Function(handle, signature))
        return self._functions[source.text]

    def resident_blocks(self, function: Function, layout: DeviceLayout) -> int:
        name = "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor"
        with self.current():
            each = call(name, function.handle, layout.threads, layout.shared_bytes)
        return self.multiprocessors * int(each)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        return self._allocate(self._pool, shape, np.dtype(dtype))

    def ordered(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        return self._allocate(self._ordered_pool, shape, np.dtype(dtype))

    def upload(self, array: NDArray[Any]) -> DeviceArray:
        array = np.asarray(array, order="C")
        copy = self.allocate(array.shape, array.dtype)
        if array.nbytes:
            kind = _COPIES.hipMemcpyHostToDevice
            with self.current():
                call("hipMemcpy", copy.pointer, array.ctypes.data, array.nbytes, kind)
        return copy

    def fetch(self, memory: NDArray[Any], pointer: int, array: Operand, stream: Any) -> None:
        kind = _COPIES.hipMemcpyDeviceToHost
        with self.queue(stream, array):
            call("hipMemcpy", memory.ctypes.data, pointer, memory.nbytes, kind)

    def copy(self, destination: Any, source: Any) -> None:
        to, origin = look_at("the copy", destination), look_at("the source", source)
        kind = _COPIES.hipMemcpyDeviceToDevice
        with self.queue(None, to, origin):
            call("hipMemcpyAsync", to.pointer, origin.pointer, to.nbytes, kind, None)

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        return self._stopwatch.time(call, repeat)

    def synchronize(self) -> None:
        with self.current():
            call("hipDeviceSynchronize")
        self.free_dropped()

    def free_dropped(self) -> None:
        with self.current():
            self._pool.trim()
            self._ordered_pool.trim()

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        with self.current():
            # Only in coherent memory does a running kernel see what the host writes.
            address = int(call("hipHostMalloc", 4, hip.hipHostMallocCoherent))
            events = Event(), Event()
        opened = np.ctypeslib.as_array((ctypes.c_int32 * 1).from_address(address))
        opened[0] = 0
        return Stopwatch(self, self.current, opened, events, _PATIENCE_TICKS)

    def _allocate(self, pool: Pool, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        nbytes = math.prod(shape) * dtype.itemsize
        with self.current():
            try:
                buffer = pool.allocate(nbytes)
            except SmmMemoryError:
                self._pool.trim(everything=True)
                self._ordered_pool.trim(everything=True)
                buffer = pool.allocate(nbytes)
        return DeviceArray(buffer, buffer.pointer, shape, dtype, DEFAULT_STREAM)
