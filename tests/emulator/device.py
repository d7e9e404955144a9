"""The emulator as a device. Its device memory is host memory that the runtime knows of."""

import ctypes
import weakref
from contextlib import nullcontext
from functools import cached_property

import numpy as np

from smm._codegen.targets import gpu_target
from smm._core.arrays import DEFAULT_STREAM, Array
from smm._core.streams import stream_handle
from smm._devices.device import Device
from smm._devices.gpu import GpuDevice, GpuQueue

from .compiler import HostCompiler, load_library, runtime

_ALIGNMENT = 256
_GUARD_BYTES = 4096  # Keeps a stray access from landing in the next array.
_MOST_THREADS = 1024


class KernelFault(AssertionError):
    """A kernel or its launch did something that is an error, or undefined, on a GPU."""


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


class EmulatedDevice(GpuDevice):
    """A GPU of any architecture. Everything it starts has finished when the call returns."""

    model, ordinal = "emulator", 0
    cache_bytes = 50 * 2**20

    def __init__(self, arch="sm_90", *, multiprocessors=1, seed=0):
        super().__init__()
        self.target = gpu_target("hip" if arch.startswith("gfx") else "cuda", arch)
        self.name = f"{self.target.platform}:0"
        self.multiprocessors = multiprocessors
        self.resident_warps = 64 * multiprocessors
        self.seed = seed
        """Shuffles the order in which thread blocks and warps run. With 0 they run in order."""
        self.launched = []
        """The name of the kernel of each launch so far."""
        self._runtime = runtime()

    @cached_property
    def compiler(self):
        return HostCompiler()

    def load_module(self, binary):
        return load_library(binary)

    def find_function(self, module, source):
        if source.shared_bytes > self.target.shared_bytes:
            raise KernelFault(f"{source.name} asks for more shared memory than there is")
        return ctypes.cast(module[f"{source.name}_emulated"], ctypes.c_void_p).value

    def queue(self, stream=None, *operands):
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
        return Array(owner, pointer, array.shape, array.dtype, array.nbytes)

    def empty(self, shape, dtype):
        """Return an array with every bit set: NaN, or -1."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.full(nbytes + 2 * _GUARD_BYTES, 0xFF, np.uint8)
        start = _GUARD_BYTES - memory.ctypes.data % _ALIGNMENT
        return self.adopt(memory[start : start + nbytes].view(dtype).reshape(shape))

    def send(self, pointer, memory):
        memory_at(pointer, memory.nbytes)[:] = memory.reshape(-1).view(np.uint8)

    time = Device.time

    def describe(self):
        return f"{self.name}, an emulated {self.target.arch}, {self.compiler.version}"


class _Queue(GpuQueue):
    def __init__(self, device, order):
        self.device, self.order = device, order

    def start(self, launch, packed):
        device, source = self.device, launch.source
        geometry = launch.grid, source.threads, source.shared_bytes
        if not (0 < launch.grid < 2**31 and 0 < source.threads <= _MOST_THREADS):
            raise KernelFault(f"{source.name} cannot run as {geometry}")
        fields = source.arguments.fields.values()
        values = [bytes(packed[offset : offset + kind.size]) for offset, kind in fields]
        device.launched.append(source.name)
        run_kernel(source.name, launch.function, values, *geometry, device.target.warp, device.seed)

    def clear(self, array):
        memory_at(array.pointer, array.nbytes).fill(0)

    def copy(self, destination, source):
        to, origin = (memory_at(each.pointer, each.nbytes) for each in (destination, source))
        to[:] = origin

    def fetch(self, memory, pointer):
        memory[:] = memory_at(pointer, memory.nbytes)


def memory_at(pointer, nbytes):
    if nbytes and not runtime().emulator_holds(pointer, nbytes):
        raise KernelFault(f"the {nbytes} bytes at {pointer:#x} are outside every array")
    return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), np.uint8)
