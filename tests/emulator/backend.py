"""The emulator as a back end. Its device memory is host memory that the runtime knows of."""

import ctypes
import math
import time
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from smm._codegen.targets import gpu_target
from smm._core.arrays import DEFAULT_STREAM, operand, stream_handle
from smm._devices.device import Timing
from smm._devices.gpu import DeviceArray, GpuBackend

from .compiler import HostCompiler, load_library, runtime

_ALIGNMENT = 256
_GUARD_BYTES = 4096  # Keeps a stray access from landing in the next array.
_MOST_THREADS = 1024
_SHARED_BYTES_UNASKED = 48 * 1024


class KernelFault(AssertionError):
    """A kernel or its launch did something that is an error, or undefined, on a GPU."""


class _Function(NamedTuple):
    name: str
    address: int
    signature: str
    most_shared_bytes: int


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_char_p)),
        ("argument_bytes", ctypes.POINTER(ctypes.c_size_t)),
        *((name, ctypes.c_int) for name in ("count", "blocks", "threads", "shared_bytes", "warp")),
        ("seed", ctypes.c_uint),
    )


def run_kernel(name, kernel, values, blocks, threads, shared_bytes, warp, seed):
    """Run the kernel at an address, whose arguments have the bytes in `values`."""
    pointers = (ctypes.c_char_p * len(values))(*values)
    sizes = (ctypes.c_size_t * len(values))(*map(len, values))
    launch = _Launch(
        kernel, pointers, sizes, len(values), blocks, threads, shared_bytes, warp, seed
    )
    if fault := runtime().emulator_run(ctypes.byref(launch)):
        raise KernelFault(f"{name}, {fault.decode()}")


class EmulatedBackend(GpuBackend):
    """A GPU of any architecture. Everything it starts has finished when the call returns."""

    model = "emulator"

    def __init__(self, arch="sm_90", *, multiprocessors=1, seed=0):
        super().__init__()
        self.target = gpu_target("hip" if arch.startswith("gfx") else "cuda", arch)
        self.name = f"{self.target.platform}:0"
        self.multiprocessors = multiprocessors
        self.seed = seed
        """Shuffles the order in which thread blocks and warps run. With 0 they run in order."""
        self.launched = []
        """The name of the kernel of each launch so far."""
        self._runtime = runtime()

    @cached_property
    def compiler(self):
        return HostCompiler()

    def load(self, source, signature, shared_bytes=0):
        if shared_bytes > self.target.shared_bytes:
            raise KernelFault(f"{source.name} asks for more shared memory than there is")
        kernel = load_library(self.compiler.build(source.text))[f"{source.name}_emulated"]
        address = ctypes.cast(kernel, ctypes.c_void_p).value
        return _Function(source.name, address, signature, max(shared_bytes, _SHARED_BYTES_UNASKED))

    def queue(self, stream, *operands):
        assert all(each.on_device for each in operands), "a host array has reached a GPU's queue"
        return nullcontext(
            _Queue(self, DEFAULT_STREAM if stream is None else stream_handle(stream))
        )

    def adopt(self, array):
        """Make a host array's own memory device memory, while the result or a view of it lives."""
        assert array.flags.c_contiguous
        owner, pointer = array.view(), array.ctypes.data
        self._runtime.emulator_add_array(pointer, array.nbytes)
        weakref.finalize(owner, self._runtime.emulator_remove_array, pointer)
        return DeviceArray(owner, pointer, array.shape, array.dtype)

    def allocate(self, shape, dtype):
        """Return an array with every bit set: NaN, or -1."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.full(nbytes + 2 * _GUARD_BYTES, 0xFF, np.uint8)
        start = _GUARD_BYTES - memory.ctypes.data % _ALIGNMENT
        return self.adopt(memory[start : start + nbytes].view(dtype).reshape(shape))

    def empty(self, shape, dtype, like=None, stream=None):
        return self.allocate(shape, dtype)

    def upload(self, array):
        uploaded = self.allocate(array.shape, array.dtype)
        uploaded.owner[...] = array
        return uploaded

    def fetch(self, memory, pointer, array, stream):
        memory[:] = memory_at(pointer, memory.nbytes)

    def copy(self, destination, source):
        np.copyto(_on_host(destination), _on_host(source), casting="no")

    def time(self, call, repeat):
        start = time.perf_counter()
        for _ in range(repeat):
            call()
        seconds = (time.perf_counter() - start) / repeat
        return Timing(seconds, seconds)

    def synchronize(self):
        """Nothing is ever under way."""

    def describe(self):
        return f"{self.name}, an emulated {self.target.arch}, {self.compiler.version}"


@dataclass(frozen=True)
class _Queue:
    backend: EmulatedBackend
    order: int

    def launch(self, function, blocks, threads, shared_bytes, *arguments):
        fits = 0 < blocks < 2**31 and 0 < threads <= _MOST_THREADS
        if not fits or shared_bytes > function.most_shared_bytes:
            raise KernelFault(f"{function.name} cannot run as {blocks, threads, shared_bytes}")
        pairs = zip(arguments, function.signature, strict=True)
        values = [np.dtype(code).type(value).tobytes() for value, code in pairs]
        warp, seed = self.backend.target.warp, self.backend.seed
        self.backend.launched.append(function.name)
        run_kernel(*function[:2], values, blocks, threads, shared_bytes, warp, seed)

    def clear(self, pointer, nbytes):
        memory_at(pointer, nbytes).fill(0)

    def hold(self, owner):
        """The launches have finished already."""


def memory_at(pointer, nbytes):
    if nbytes and not runtime().emulator_holds(pointer, nbytes):
        raise KernelFault(f"the {nbytes} bytes at {pointer:#x} are outside every array")
    return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), np.uint8)


def _on_host(array):
    found = operand("array", array)
    return memory_at(found.pointer, found.nbytes).view(found.dtype).reshape(found.shape)
