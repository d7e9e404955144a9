"""The CUDA back end: PyCUDA loads and launches, in the GPU's primary context."""

import ctypes
import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycuda import driver

from smm._codegen.compilers import Nvcc
from smm._codegen.rendering import Source
from smm._codegen.targets import gpu_target
from smm._core.arrays import DEFAULT_STREAM, Operand, is_from, look_at
from smm._core.errors import DeviceError, SmmValueError
from smm._core.integers import ceil_div
from smm._devices.cuda import libcuda
from smm._devices.cuda.arguments import padded
from smm._devices.cuda.context import Context
from smm._devices.cuda.memory import Memory
from smm._devices.cuda.streams import NON_BLOCKING, CudaQueue, Streams
from smm._devices.device import Timing
from smm._devices.gpu import DeviceArray, GpuBackend, fork_message
from smm._devices.stopwatch import Stopwatch
from smm._stacks.kernels.gpu import DeviceLayout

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


def ordinal_of(operand: Operand) -> int:
    """Return the GPU that holds an array."""
    if operand.ordinal is not None:
        return operand.ordinal
    ordinal, _ = libcuda.place_of(operand.pointer)
    if ordinal is None:
        raise SmmValueError(
            f"{operand.name} points to memory that CUDA does not know; pass a live device array"
        )
    return ordinal


class CudaBackend(GpuBackend):
    """One NVIDIA GPU."""

    allocation_errors = (*GpuBackend.allocation_errors, driver.MemoryError)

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
        self.multiprocessors = device.get_attribute(driver.device_attribute.MULTIPROCESSOR_COUNT)
        self.cache_bytes = device.get_attribute(driver.device_attribute.L2_CACHE_SIZE)
        self._process = os.getpid()
        self._functions: dict[str, Any] = {}
        self._modules: dict[bytes, Any] = {}
        self._resident: dict[tuple[Any, DeviceLayout], int] = {}
        self._stopwatch: Stopwatch | None = None
        self._compiler: Nvcc | None = None
        with self._context.current():
            self._streams = Streams(self._context)
            self._memory = Memory(self._streams)
            self._uploads, self._downloads = (driver.Stream(NON_BLOCKING) for _ in range(2))
        # PyCUDA's destructors need a working context, which an exiting or forked process lacks.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @property
    def compiler(self) -> Nvcc:
        self._compiler = self._compiler or Nvcc(self.target.arch)
        return self._compiler

    def current(self) -> Any:
        """Make this GPU current inside a `with` block."""
        self._check_process()
        return self._context.current()

    def queue(self, stream: Any, *operands: Operand) -> CudaQueue:
        self._check_process()
        return CudaQueue(self._streams, stream, operands)

    def load(self, source: Source, signature: str, shared_bytes: int = 0) -> Any:
        if source.text not in self._functions:
            binary = self.compiler.build(source.text)
            with self.current(), self._streams.lock:
                if binary not in self._modules:
                    self._modules[binary] = driver.module_from_buffer(binary)
                function = self._modules[binary].get_function(source.name)
                function.prepare(padded(signature))
                limit = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                function.set_attribute(limit, shared_bytes)
                self._functions.setdefault(source.text, function)
        return self._functions[source.text]

    def resident_blocks(self, function: Any, layout: DeviceLayout) -> int:
        if (function, layout) not in self._resident:
            with self.current():
                registers = ceil_div(function.num_regs, 8) * 8
            most, limit = self._context.device.get_attribute, driver.device_attribute
            # Each of four schedulers has its own registers, and a block takes 1 KiB for itself.
            warps = 4 * (most(limit.MAX_REGISTERS_PER_MULTIPROCESSOR) // 4 // (registers * 32))
            self._resident[function, layout] = self.multiprocessors * min(
                warps // layout.warps,
                most(limit.MAX_THREADS_PER_MULTIPROCESSOR) // layout.threads,
                most(limit.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) // (layout.shared_bytes + 1024),
                most(limit.MAX_BLOCKS_PER_MULTIPROCESSOR),
            )
        return self._resident[function, layout]

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        dtype = np.dtype(dtype)
        with self.current():
            buffer = self._memory.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(buffer, buffer.pointer, shape, dtype)

    def ordered(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        dtype = np.dtype(dtype)
        with self.current():
            buffer = self._memory.allocate_ordered(math.prod(shape) * dtype.itemsize)
        return DeviceArray(buffer, buffer.pointer, shape, dtype, DEFAULT_STREAM)

    def empty_from_library(self, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
        if not is_from(type(like), "pycuda.gpuarray", "GPUArray"):
            return super().empty_from_library(shape, dtype, like)
        if driver.Context.get_current() is None:
            raise SmmValueError("PyCUDA has no context on this thread to allocate in; push one")
        return sys.modules["pycuda.gpuarray"].empty(shape, dtype, allocator=like.allocator)

    def upload(self, array: NDArray[Any]) -> DeviceArray:
        array = np.asarray(array, order="C")
        copy = self.allocate(array.shape, array.dtype)
        if array.nbytes:
            with self.current():
                libcuda.copy_bytes(
                    copy.pointer, array.ctypes.data, array.nbytes, self._uploads.handle
                )
                self._uploads.synchronize()
        return copy

    def download_later(self, array: DeviceArray) -> Callable[[], NDArray[Any]]:
        with self.queue(None):
            self._streams.order_after(DEFAULT_STREAM, self._downloads.handle)
        return partial(self.download, replace(array, stream=None), self._downloads)

    def fetch(self, memory: NDArray[Any], pointer: int, array: Operand, stream: Any) -> None:
        with self.queue(stream, array) as queue:
            handle = queue.joined
            if self._streams.is_capturing:
                raise SmmValueError(
                    "this call must wait for an array, which the capture of a CUDA graph forbids; "
                    "make a plan beforehand, or pass check=False"
                )
        with self.current():
            libcuda.copy_bytes(memory.ctypes.data, pointer, memory.nbytes, handle)
            libcuda.synchronize_stream(handle)

    def copy(self, destination: Any, source: Any) -> None:
        to, origin = look_at("the copy", destination), look_at("the source", source)
        with self.queue(None, to, origin) as queue:
            libcuda.copy_bytes(to.pointer, origin.pointer, to.nbytes, queue.handle)

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        if not self._stopwatch:
            current = self._context.current
            with current():
                opened = driver.pagelocked_zeros(1, np.int32)
                events = driver.Event(), driver.Event()
            self._stopwatch = Stopwatch(self, current, opened, events, _PATIENCE_CYCLES)
        return self._stopwatch.time(call, repeat)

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
