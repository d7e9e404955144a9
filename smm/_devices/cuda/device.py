"""One NVIDIA GPU, in its primary context."""

import ctypes
import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike, NDArray

from smm._codegen.building import Compiler
from smm._codegen.compilers import cuda_compiler
from smm._codegen.source import Source
from smm._codegen.targets import gpu_target
from smm._core.arrays import Array, is_from
from smm._core.errors import DeviceError, SmmError, SmmValueError
from smm._core.memo import remembered
from smm._core.streams import current_stream
from smm._devices.cuda import pycuda_route
from smm._devices.cuda.context import Context, place_of
from smm._devices.cuda.driver import Event, call, new_stream
from smm._devices.cuda.memory import Memory
from smm._devices.cuda.queue import ChainedQueue, CudaQueue
from smm._devices.cuda.streams import Streams
from smm._devices.cuda.transfers import CudaTransfers
from smm._devices.device import Program
from smm._devices.gpu import GpuDevice, fork_message, new_array
from smm._devices.stopwatch import Stopwatch

_PATIENCE_CYCLES = 100_000_000
_OLDEST_DRIVER = 12


def device_count() -> int:
    """Start the driver, and return the number of GPUs that it shows."""
    remedy = "check the driver with nvidia-smi, and $CUDA_VISIBLE_DEVICES"
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:  # The bindings cannot read an older driver's functions.
        raise DeviceError(
            f"CUDA cannot start ({error}); smm needs a driver for CUDA {_OLDEST_DRIVER} or later"
        ) from error
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        remedy += f". {fork_message('CUDA')}"
    if status:
        raise DeviceError(f"CUDA cannot start ({status.name}); {remedy}")
    return int(call(cu.cuDeviceGetCount))


def driver_release() -> tuple[int, int]:
    """Return the newest release of CUDA that the driver supports."""
    major, rest = divmod(int(call(cu.cuDriverGetVersion)), 1000)
    return major, rest // 10


def describe_driver() -> str:
    launcher = "PyCUDA launches where it can" if pycuda_route.IS_INSTALLED else "without PyCUDA"
    return "a driver for CUDA {}.{}, {}".format(*driver_release(), launcher)


def ordinal_of(array: Array) -> int:
    """Return the GPU that holds an array."""
    ordinal = place_of(array.pointer)[0] if array.ordinal is None else array.ordinal
    if ordinal is None:
        raise SmmValueError(
            f"{array.name} points to memory that CUDA does not know; pass a live device array"
        )
    return ordinal


class Loaded(NamedTuple):
    """A module or a function, as the driver knows it, and as PyCUDA does if it is installed."""

    handle: Any
    of_pycuda: Any


class CudaDevice(GpuDevice):
    allocation_errors = (*GpuDevice.allocation_errors, *pycuda_route.ALLOCATION_ERRORS)

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.name, self.ordinal = f"cuda:{ordinal}", ordinal
        try:
            self.context = context = Context(ordinal)
        except SmmError as error:
            cause = str(error).partition(";")[0]
            raise DeviceError(
                f"{self.name} cannot be opened ({cause}); check it with nvidia-smi"
            ) from error
        self.model = call(cu.cuDeviceGetName, 256, context.device).partition(b"\0")[0].decode()
        ask = context.attribute
        arch = f"sm_{ask('COMPUTE_CAPABILITY_MAJOR')}{ask('COMPUTE_CAPABILITY_MINOR')}"
        self.target = gpu_target("cuda", arch)
        self.multiprocessors = ask("MULTIPROCESSOR_COUNT")
        self.resident_warps = self.multiprocessors * ask("MAX_THREADS_PER_MULTIPROCESSOR") // 32
        self.cache_bytes = ask("L2_CACHE_SIZE")
        self.transfers = CudaTransfers(context.current)
        with self.current():
            self.streams = Streams(context)
            self.memory = Memory(self.streams)
            self.side_stream = new_stream()
        # PyCUDA's destructors need a working context, which an exiting or forked process lacks,
        # and a graph may report its end after Python has ended.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @remembered
    def compiler(self) -> Compiler:
        return cuda_compiler(self.target, driver_release()[0])

    def current(self) -> AbstractContextManager[None]:
        return self.context.current()

    def queue(self, stream: Any = None, *arrays: Array) -> CudaQueue:
        return CudaQueue(self, stream, arrays)

    def matrix_queue(self, stream: Any = None, *arrays: Array) -> CudaQueue:
        if stream is None and not arrays:
            stream = current_stream("cuda", self.ordinal)
        return ChainedQueue(self, stream, arrays)

    def load_module(self, binary: bytes) -> Loaded:
        module = call(cu.cuModuleLoadData, binary)
        with self.context.current(apart=True):
            return Loaded(module, pycuda_route.load_module(self.ordinal, binary))

    def find_function(self, module: Loaded, source: Source) -> Loaded:
        function = call(cu.cuModuleGetFunction, module.handle, source.name.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cu.cuFuncSetAttribute, function, limit, source.shared_bytes)
        return Loaded(function, pycuda_route.find_function(module.of_pycuda, source))

    def resident_blocks(self, program: Program) -> int:
        (source, function), ask = program, cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        with self.current():
            each: int = call(ask, function.handle, source.threads, source.shared_bytes)
        return self.multiprocessors * each

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return new_array(self.memory.allocate, shape, dtype)

    def empty_for_mpi(self, length: int, dtype: DTypeLike) -> Array:
        return new_array(partial(self.memory.allocate, is_plain=True), length, dtype)

    def empty_for_export(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return new_array(self.memory.allocate_for_export, shape, dtype)

    def empty_from_library(self, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
        if is_from(type(like), "pycuda.gpuarray", "GPUArray"):
            return pycuda_route.empty_like(like, shape, dtype)
        return super().empty_from_library(shape, dtype, like)

    def send(self, pointer: int, memory: NDArray[Any]) -> None:
        self.transfers.move(memory, pointer, self.streams.uploads, upwards=True)

    @remembered
    def _stopwatch(self) -> Stopwatch:
        with self.current():
            address, events = int(call(cu.cuMemHostAlloc, 4, 0)), (Event(), Event())
        opened = np.ctypeslib.as_array((ctypes.c_int32 * 1).from_address(address))
        opened[0] = 0
        return Stopwatch(self, opened, events, _PATIENCE_CYCLES)

    def synchronize(self) -> None:
        self.memory.wait_for_all()
        self.free_dropped()

    def free_dropped(self) -> None:
        if self.streams.next_release < math.inf:
            self.streams.release_finished()
        self.memory.settle()
