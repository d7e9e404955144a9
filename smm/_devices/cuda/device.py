"""The CUDA back end: PyCUDA loads and launches, in the GPU's primary context."""

import ctypes
import os
import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pycuda import driver

from smm._codegen.source import Source
from smm._codegen.targets import gpu_target
from smm._core.arrays import Array, is_from
from smm._core.errors import DeviceError, SmmValueError
from smm._core.memo import remembered
from smm._devices.cuda import libcuda
from smm._devices.cuda.context import Context
from smm._devices.cuda.memory import Memory
from smm._devices.cuda.queue import CudaQueue
from smm._devices.cuda.streams import Streams
from smm._devices.device import Program
from smm._devices.gpu import GpuDevice, fork_message, new_array
from smm._devices.stopwatch import Stopwatch

FORK_MESSAGE = fork_message("CUDA")

_PATIENCE_CYCLES = 100_000_000


def device_count() -> int:
    """Start the driver, and return the number of GPUs that it shows."""
    try:
        driver.init()
    except driver.Error as error:
        remedy = "check the driver with nvidia-smi, and $CUDA_VISIBLE_DEVICES"
        if "initialization error" in str(error):
            remedy += f". {FORK_MESSAGE}"
        raise DeviceError(f"CUDA cannot start ({error}); {remedy}") from error
    return int(driver.Device.count())


def ordinal_of(array: Array) -> int:
    """Return the GPU that holds an array."""
    if array.ordinal is not None:
        return array.ordinal
    ordinal, _ = libcuda.place_of(array.pointer)
    if ordinal is None:
        raise SmmValueError(
            f"{array.name} points to memory that CUDA does not know; pass a live device array"
        )
    return ordinal


class CudaDevice(GpuDevice):
    """One NVIDIA GPU."""

    allocation_errors = (*GpuDevice.allocation_errors, driver.MemoryError)

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        try:
            self._context = Context(ordinal)
        except driver.Error as error:
            raise DeviceError(
                f"cuda:{ordinal} cannot be opened ({error}); check it with nvidia-smi"
            ) from error
        device = self._context.device
        self.name, self.model = f"cuda:{ordinal}", device.name()
        self.target = gpu_target("cuda", "sm_{}{}".format(*device.compute_capability()))
        ask, names = device.get_attribute, driver.device_attribute
        self.multiprocessors = ask(names.MULTIPROCESSOR_COUNT)
        self.resident_warps = self.multiprocessors * ask(names.MAX_THREADS_PER_MULTIPROCESSOR) // 32
        self.cache_bytes = ask(names.L2_CACHE_SIZE)
        self._process = os.getpid()
        self._occupancies: dict[str, int] = {}
        with self.current():
            self._streams = Streams(self._context)
            self._memory = Memory(self._streams)
        # PyCUDA's destructors need a working context, which an exiting or forked process lacks.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def current(self) -> AbstractContextManager[None]:
        self._check_process()
        return self._context.current()

    def queue(self, stream: Any = None, *arrays: Array) -> CudaQueue:
        self._check_process()
        return CudaQueue(self, self._streams, self._memory, stream, arrays)

    def load_module(self, binary: bytes) -> Any:
        return driver.module_from_buffer(binary)

    def find_function(self, module: Any, source: Source) -> Any:
        function = module.get_function(source.name)
        limit = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        function.set_attribute(limit, source.shared_bytes)
        return function

    def resident_blocks(self, program: Program) -> int:
        source = program.source
        if source.text not in self._occupancies:
            binary = self.compiler.build(source.text)
            with self.current():
                self._occupancies[source.text] = libcuda.occupancy(binary, source)
        return self.multiprocessors * self._occupancies[source.text]

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        self._check_process()
        return new_array(self._memory.allocate, shape, dtype)

    def empty_from_library(self, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
        if not is_from(type(like), "pycuda.gpuarray", "GPUArray"):
            return super().empty_from_library(shape, dtype, like)
        if driver.Context.get_current() is None:
            raise SmmValueError("PyCUDA has no context on this thread to allocate in; push one")
        return sys.modules["pycuda.gpuarray"].empty(shape, dtype, allocator=like.allocator)

    def send(self, pointer: int, memory: NDArray[Any]) -> None:
        stream = self._streams.uploads
        libcuda.copy_bytes(pointer, memory.ctypes.data, memory.nbytes, stream.handle)
        stream.synchronize()

    @remembered
    def _stopwatch(self) -> Stopwatch:
        with self.current():
            opened, events = driver.pagelocked_zeros(1, np.int32), (driver.Event(), driver.Event())
        return Stopwatch(self, opened, events, _PATIENCE_CYCLES)

    def synchronize(self) -> None:
        with self.current():
            driver.Context.synchronize()
            self._memory.free_dropped()

    def free_dropped(self) -> None:
        with self.current():
            self._memory.free_dropped()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(FORK_MESSAGE)
