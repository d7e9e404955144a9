"""A stand-in for libamdhip64 and libhipblas, which the real hip-python calls in their place."""

import ctypes
import functools
import itertools
import string
import struct
from ctypes import c_float, c_int, c_size_t

import numpy as np

from .device import EmulatedDevice, memory_at, run_kernel
from .runtime_base import Event, Refusal, Runtime, Stream, exported, function_in, module_at

# Values from hip_runtime_api.h and hipblas.h.
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_DEVICE, _INVALID_HANDLE = 1, 2, 101, 400
_DESTROYED = 709
_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3
HOST, DEVICE, MANAGED = 1, 2, 3
_OPS = {111: lambda x: x, 112: np.transpose, 113: lambda x: x.conj().T}
_DTYPES = {"S": np.float32, "D": np.float64, "C": np.complex64, "Z": np.complex128}


class StandIn(Runtime):
    """Three GPUs, of which the last is of an architecture that hiprtc would crash on."""

    archs = "gfx942:sramecc+:xnack-", "gfx90a:sramecc+:xnack-", "gfx950:sramecc+:xnack-"
    capacity = 2**28

    def __init__(self):
        super().__init__()
        self.device = 0
        self.allocations = {}
        """The array, GPU and memory type at each pointer."""
        self._emulator = EmulatedDevice("gfx90a")
        self._defaults = [Stream(device) for device in range(len(self.archs))]
        for letter, batched in itertools.product(_DTYPES, ("", "Batched")):
            name = f"hipblas{letter}gemm{batched}"
            mark = exported("piiiiippipippi" + "i" * bool(batched))
            setattr(self, name, mark(functools.partial(self._gemm, _DTYPES[letter])))

    def install(self, folder):
        self._export(folder / "libamdhip64.so", tuple(f"hip{x}" for x in string.ascii_uppercase))
        self._export(folder / "libhipblas.so", "hipblas")

    def stream(self, handle):
        if not handle:
            return self._defaults[self.device]
        if not isinstance(self._objects.get(handle), Stream):
            raise Refusal(_DESTROYED)
        return self._objects[handle]

    def new_memory(self, nbytes, kind):
        array = self._emulator.empty((nbytes,), np.uint8)
        self.allocations[array.pointer] = array, self.device, kind
        return array.pointer

    # ---- Devices ----

    @exported("")
    def hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    @exported("p")
    def hipGetDeviceCount(self, count):
        c_int.from_address(count).value = len(self.archs)

    @exported("p")
    def hipGetDevice(self, device):
        c_int.from_address(device).value = self.device

    @exported("i")
    def hipSetDevice(self, device):
        if not 0 <= device < len(self.archs):
            raise Refusal(_INVALID_DEVICE)
        self.device = device

    @exported("pi")
    def hipGetDevicePropertiesR0600(self, properties, device):
        # The offsets of name, totalGlobalMem, multiProcessorCount, l2CacheSize with
        # maxThreadsPerMultiProcessor, and gcnArchName.
        fields = (ctypes.c_char * 1472).from_address(properties)
        struct.pack_into("256s", fields, 0, f"Stand-in {device}".encode())
        struct.pack_into("Q", fields, 288, self.capacity)
        struct.pack_into("i", fields, 388, 2)
        struct.pack_into("i4xi", fields, 616, 8 * 2**20, 4096)
        struct.pack_into("256s", fields, 1160, self.archs[device].encode())

    @exported("")
    def hipDeviceSynchronize(self):
        for each in (*self._defaults, *self._objects.values()):
            if isinstance(each, Stream) and each.device == self.device:
                each.finish()

    # ---- Memory ----

    @exported("pp")
    def hipMalloc(self, pointer, nbytes):
        if nbytes + sum(array.shape[0] for array, *_ in self.allocations.values()) > self.capacity:
            raise Refusal(_OUT_OF_MEMORY)
        c_size_t.from_address(pointer).value = self.new_memory(nbytes, DEVICE)

    @exported("ppu")
    def hipHostMalloc(self, pointer, nbytes, flags):
        c_size_t.from_address(pointer).value = self.new_memory(nbytes, HOST)

    @exported("p")
    def hipFree(self, pointer):
        self.hipDeviceSynchronize()
        del self.allocations[pointer]

    @exported("ppp")
    def hipMallocAsync(self, pointer, nbytes, stream):
        self.hipMalloc(pointer, nbytes)

    @exported("pp")
    def hipFreeAsync(self, pointer, stream):
        self.stream(stream).add(lambda: self.allocations.pop(pointer))

    @exported("pi")
    def hipDeviceGetDefaultMemPool(self, pool, device):
        self._give(pool, None)

    @exported("pip")
    def hipMemPoolSetAttribute(self, pool, attribute, value):
        assert (attribute, c_size_t.from_address(value).value) == (4, self.capacity // 6)

    @exported("pp")
    def hipMemPoolTrimTo(self, pool, kept):
        pass  # These pools keep nothing.

    @exported("pp")
    def hipPointerGetAttributes(self, attributes, pointer):
        if not pointer:
            raise Refusal(_INVALID_VALUE)
        found = 0, -2
        for start, (array, device, kind) in self.allocations.items():
            if start <= pointer < start + array.shape[0]:
                found = kind, device
        ctypes.memmove(attributes, struct.pack("iiPPiI", *found, 0, 0, found[0] == MANAGED, 0), 32)

    @exported("pppip")
    def hipMemcpyAsync(self, to, source, nbytes, kind, stream):
        def copy():
            for pointer in {_TO_DEVICE: [to], _TO_HOST: [source], _ON_DEVICE: [to, source]}[kind]:
                memory_at(pointer, nbytes)
            ctypes.memmove(to, source, nbytes)

        self.stream(stream).add(copy)

    @exported("pipp")
    def hipMemsetAsync(self, to, value, nbytes, stream):
        self.stream(stream).add(lambda: memory_at(to, nbytes).fill(value))

    # ---- Streams and events ----

    @exported("pu")
    def hipStreamCreateWithFlags(self, stream, flags):
        self._give(stream, Stream(self.device))

    @exported("p")
    def hipStreamSynchronize(self, stream):
        self.stream(stream).finish()

    @exported("pp")
    def hipStreamIsCapturing(self, stream, status):
        c_int.from_address(status).value = self.stream(stream).is_capturing

    @exported("ppu")
    def hipStreamWaitEvent(self, stream, event, flags):
        self.stream(stream).add(self._objects[event].finish)

    @exported("p")
    def hipEventCreate(self, event):
        self._give(event, Event(self.device))

    @exported("pu")
    def hipEventCreateWithFlags(self, event, flags):
        self.hipEventCreate(event)

    @exported("pp")
    def hipEventRecord(self, handle, stream):
        event, stream = self._objects[handle], self.stream(stream)
        if event.device != stream.device:
            raise Refusal(_INVALID_HANDLE)
        event.record(stream)

    @exported("p")
    def hipEventSynchronize(self, event):
        self._objects[event].finish()

    @exported("ppp")
    def hipEventElapsedTime(self, milliseconds, start, end):
        seconds = self._objects[end].seconds - self._objects[start].seconds
        c_float.from_address(milliseconds).value = 1000 * seconds

    # ---- Kernels, from `HostCompiler` ----

    @exported("pp")
    def hipModuleLoadData(self, module, image):
        self._give(module, (module_at(image), self.device))

    @exported("ppp")
    def hipModuleGetFunction(self, function, module, name):
        library, device = self._objects[module]
        self._give(function, (*function_in(library, name), device))

    @exported("ppip")
    def hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, threads, shared):
        c_int.from_address(blocks).value = min(2048 // threads, 2**16 // max(shared, 1))

    @exported("puuuuuuuppp")
    def hipModuleLaunchKernel(self, function, blocks, y, z, threads, *rest):
        (*flat, shared_bytes, stream, arguments, extra) = rest
        name, kernel, sizes, device = self._objects[function]
        assert (y, z, *flat, extra, device) == (1, 1, 1, 1, 0, self.device)
        if not 0 < blocks * threads < 2**32 or shared_bytes > 2**16:
            raise Refusal(_INVALID_VALUE)
        addresses = (c_size_t * len(sizes)).from_address(arguments)
        values = list(map(ctypes.string_at, addresses, sizes))
        launch = name, kernel, values, blocks, threads, shared_bytes, 64, 1
        self.stream(stream).add(lambda: run_kernel(*launch))

    # ---- hipBLAS, which is column-major ----

    @exported("p")
    def hipblasCreate(self, handle):
        self._give(handle, self.stream(0))

    def _gemm(
        self, dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, *batch
    ):
        size = np.dtype(dtype).itemsize
        alpha, beta = (np.frombuffer(ctypes.string_at(x, size), dtype)[0] for x in (alpha, beta))

        def matrix(pointer, pitch, rows, columns, op=111):
            rows, columns = (rows, columns) if op == 111 else (columns, rows)
            stored = memory_at(int(pointer), pitch * columns * size).view(dtype)
            return _OPS[op](stored.reshape(columns, pitch).T[:rows])

        def run():
            lists = (memory_at(x, 8 * batch[0]).view(np.uintp) if batch else [x] for x in (a, b, c))
            for left, right, out in zip(*lists, strict=True):
                product = matrix(left, lda, m, k, op_a) @ matrix(right, ldb, k, n, op_b)
                old = matrix(out, ldc, m, n)
                old[...] = alpha * product + (beta * old if beta else 0)

        self._objects[handle].add(run)
