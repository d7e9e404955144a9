"""A stand-in for libcuda.so.1, which the real cuda-bindings call in its place."""

import ctypes
import threading
from ctypes import c_float, c_int, c_size_t, c_void_p

import numpy as np

from .compiler import runtime
from .device import EmulatedDevice, memory_at, run_kernel
from .runtime_base import Event, Refusal, Runtime, Stream, exported, function_in, module_at

# Values from cuda.h.
_OUT_OF_MEMORY, _INVALID_CONTEXT, _INVALID_HANDLE, _NOT_READY = 2, 201, 400, 600
_CAPTURE_UNSUPPORTED, _RELAXED = 900, 2
_FIRST_CONTEXT = 2**12


def _put(place, value, kind=c_size_t):
    kind.from_address(place).value = value


class Graph:
    """What a capture has recorded. Its user objects end with it."""

    def __init__(self):
        self.work, self.user_objects = [], []

    def replay(self, stream):
        for each in self.work:
            stream.add(each)

    def destroy(self):
        for destructor, pointer in self.user_objects:
            ctypes.CFUNCTYPE(None, c_size_t)(destructor)(pointer)


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode, self.streams = [], 0, {}


class Driver(Runtime):
    """Two GPUs. A free takes effect in its stream's order, and any later access is a fault."""

    capacity, release, capability, has_pools = 2**30, 13000, (9, 0), True

    def __init__(self):
        super().__init__()
        self.allocations = {}
        """The array, GPU and pool at each pointer."""
        self.reserved = {}
        """The bytes that each pool has taken from its GPU."""
        self.launched = []
        """The name and the stream of each launch."""
        self.thread, self._emulator = _Thread(), EmulatedDevice()
        self._defaults = [Stream(0), Stream(1)]
        self._streams, self._graphs = [*self._defaults], {}

    def install(self, folder):
        self._library = self._export(folder / "libcuda.so.1", "cu")

    @property
    def device(self):
        if not self.thread.contexts:
            raise Refusal(_INVALID_CONTEXT)
        return self.thread.contexts[-1] - _FIRST_CONTEXT

    def new_stream(self, device=0):
        self._streams.append(stream := Stream(device))
        self._objects[handle := next(self._handles)] = stream
        return handle

    def stream(self, handle):
        if handle == 2:
            if self.device not in self.thread.streams:
                self.thread.streams[self.device] = self.new_stream(self.device)
            handle = self.thread.streams[self.device]
        if handle < 2:
            return self._defaults[self.device]
        if not isinstance(self._objects.get(handle), Stream):
            raise Refusal(_INVALID_HANDLE)
        return self._objects[handle]

    def begin_capture(self, handle):
        self._graphs[handle] = Graph()

    def end_capture(self, handle):
        return self._graphs.pop(handle)

    def _add(self, handle, work):
        add = (
            self._graphs[handle].work.append if handle in self._graphs else self.stream(handle).add
        )
        add(work)

    def _check_no_capture(self, handle=None):
        if handle in self._graphs or (self._graphs and self.thread.mode != _RELAXED):
            raise Refusal(_CAPTURE_UNSUPPORTED)

    # ---- Devices and contexts ----

    @exported("ppipp")
    def cuGetProcAddress_v2(self, name, function, version, flags, status):
        found = getattr(self._library, ctypes.string_at(name).decode(), None)
        _put(function, ctypes.cast(found, c_void_p).value or 0)

    @exported("u")
    def cuInit(self, flags):
        pass

    @exported("p")
    def cuDriverGetVersion(self, version):
        _put(version, self.release, c_int)

    @exported("ip")
    def cuGetErrorString(self, status, text):
        self._text = ctypes.create_string_buffer(b"error %d" % status)
        _put(text, ctypes.addressof(self._text))

    @exported("p")
    def cuDeviceGetCount(self, count):
        _put(count, len(self._defaults), c_int)

    @exported("pi")
    def cuDeviceGet(self, device, ordinal):
        _put(device, ordinal, c_int)

    @exported("pii")
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Stand-in\0", 9)

    @exported("pii")
    def cuDeviceGetAttribute(self, value, attribute, device):
        # Multiprocessors, L2 bytes, threads on a multiprocessor, the capability, and pools.
        values = 2, 2**23, 2048, *self.capability, self.has_pools
        _put(value, dict(zip((16, 38, 39, 75, 76, 115), values, strict=True))[attribute], c_int)

    @exported("pi")
    def cuDeviceTotalMem(self, nbytes, device):
        _put(nbytes, self.capacity)

    @exported("pi")
    def cuDevicePrimaryCtxRetain(self, context, device):
        _put(context, _FIRST_CONTEXT + device)

    @exported("p")
    def cuCtxGetCurrent(self, context):
        _put(context, self.thread.contexts[-1] if self.thread.contexts else 0)

    @exported("p")
    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    @exported("p")
    def cuCtxPopCurrent(self, context):
        _put(context, self.thread.contexts.pop())

    @exported("")
    def cuCtxSynchronize(self):
        for each in self._streams:
            if each.device == self.device:
                each.finish()

    @exported("p")
    def cuThreadExchangeStreamCaptureMode(self, place):
        mode = c_int.from_address(place)
        mode.value, self.thread.mode = self.thread.mode, mode.value

    # ---- Memory ----

    def used(self, pool):
        return sum(each.nbytes for each, _, home in self.allocations.values() if home == pool)

    @exported("pp")
    def cuMemPoolCreate(self, pool, properties):
        self._give(pool, None)
        self.reserved[c_size_t.from_address(pool).value] = 0

    @exported("pip")
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert attribute in (3, 4)

    @exported("pip")
    def cuMemPoolGetAttribute(self, pool, attribute, value):
        _put(value, {5: self.reserved[pool]}[attribute])

    @exported("pp")
    def cuMemPoolTrimTo(self, pool, kept):
        self.reserved[pool] = max(self.used(pool), min(self.reserved[pool], kept))

    @exported("pppp")
    def cuMemAllocFromPoolAsync(self, pointer, nbytes, pool, stream):
        self._check_no_capture(stream)
        reserved = self.reserved | {pool: max(self.reserved.get(pool, 0), self.used(pool) + nbytes)}
        if sum(reserved.values()) > self.capacity:
            raise Refusal(_OUT_OF_MEMORY)
        array, self.reserved = self._emulator.empty((nbytes,), np.uint8), reserved
        self.allocations[array.pointer] = array, self.device, pool
        _put(pointer, array.pointer)

    @exported("pp")
    def cuMemFreeAsync(self, pointer, stream):
        self._check_no_capture(stream)
        self.stream(stream).add(lambda: self.allocations.pop(pointer))

    @exported("pp")
    def cuMemAlloc(self, pointer, nbytes):
        self.cuMemAllocFromPoolAsync(pointer, nbytes, None, 0)

    @exported("p")
    def cuMemFree(self, pointer):
        self.reserved[None] -= self.allocations.pop(pointer)[0].nbytes

    @exported("ppu")
    def cuMemHostAlloc(self, pointer, nbytes, flags):
        self.cuMemAlloc(pointer, nbytes)

    @exported("uppp")
    def cuPointerGetAttributes(self, count, attributes, places, pointer):
        found = {1: 0, 2: 0, 9: -2}  # The context, the type of memory, and the GPU.
        for start, (array, device, _) in self.allocations.items():
            if start <= pointer < start + array.nbytes:
                found = {1: _FIRST_CONTEXT + device, 2: 2, 9: device}
        asked = (c_int * count).from_address(attributes), (c_size_t * count).from_address(places)
        for attribute, place in zip(*asked, strict=True):
            _put(place, found[attribute], c_size_t if attribute == 1 else c_int)

    @exported("pppp")
    def cuMemcpyAsync(self, to, source, nbytes, stream):
        on_device = [x for x in (to, source) if runtime().emulator_holds(x, nbytes)]
        assert on_device

        def copy():
            for pointer in on_device:
                memory_at(pointer, nbytes)
            ctypes.memmove(to, source, nbytes)

        self._add(stream, copy)

    @exported("pipp")
    def cuMemsetD8Async(self, to, value, nbytes, stream):
        self._add(stream, lambda: memory_at(to, nbytes).fill(value & 255))

    # ---- Streams, events and graphs ----

    @exported("pu")
    def cuStreamCreate(self, stream, flags):
        _put(stream, self.new_stream(self.device))

    @exported("p")
    def cuStreamSynchronize(self, stream):
        self._check_no_capture(stream)
        self.stream(stream).finish()

    @exported("pp")
    def cuStreamGetId(self, stream, identity):
        _put(identity, 2 + self._streams.index(self.stream(stream)))

    @exported("pp")
    def cuStreamIsCapturing(self, stream, status):
        self.stream(stream)
        _put(status, stream in self._graphs, c_int)

    @exported("pppp")
    def cuStreamGetCaptureInfo(self, stream, status, identity, graph):
        _put(status, 1, c_int)
        self._give(graph, self._graphs[stream])

    @exported("pppuu")
    def cuUserObjectCreate(self, handle, pointer, destructor, count, flags):
        self._give(handle, (destructor, pointer))

    @exported("ppuu")
    def cuGraphRetainUserObject(self, graph, handle, count, flags):
        self._objects[graph].user_objects.append(self._objects[handle])

    @exported("ppu")
    def cuStreamWaitEvent(self, stream, event, flags):
        assert stream not in self._graphs, "a graph cannot wait for work outside it"
        self.stream(stream).add(self._objects[event].finish)

    @exported("pu")
    def cuEventCreate(self, event, flags):
        self._give(event, Event(self.device))

    @exported("pp")
    def cuEventRecord(self, event, stream):
        assert stream not in self._graphs, "the event would be of use only inside the graph"
        self._objects[event].record(self.stream(stream))

    @exported("p")
    def cuEventQuery(self, event):
        self._check_no_capture()
        return _NOT_READY * (self._objects[event].seconds is None)

    @exported("p")
    def cuEventSynchronize(self, event):
        self._check_no_capture()
        self._objects[event].finish()

    @exported("ppp")
    def cuEventElapsedTime(self, milliseconds, start, end):
        seconds = self._objects[end].seconds - self._objects[start].seconds
        _put(milliseconds, 1000 * seconds, c_float)

    # ---- Kernels, from `HostCompiler` ----

    @exported("pp")
    def cuModuleLoadData(self, module, image):
        self._check_no_capture()
        self._give(module, (module_at(image), self.device))

    @exported("ppp")
    def cuModuleGetFunction(self, function, module, name):
        library, device = self._objects[module]
        name, kernel, sizes = function_in(library, name)
        places, end = [], 0
        alignments = ctypes.string_at(library[f"{name}_argument_alignments"])
        for size, alignment in zip(sizes, alignments, strict=True):
            start = end + -end % alignment
            places.append(slice(start, end := start + size))
        self._give(function, {"kernel": (name, kernel), "places": places, "device": device})

    @exported("pii")
    def cuFuncSetAttribute(self, function, attribute, value):
        self._objects[function][{8: "shared_bytes"}[attribute]] = value

    @exported("ppip")
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, threads, shared):
        _put(blocks, min(2048 // threads, 228 * 1024 // max(shared, 1)), c_int)

    @exported("puuuuuuuppp")
    def cuLaunchKernel(self, function, blocks, y, z, threads, *rest):
        (*flat, shared_bytes, stream, arguments, extra), known = rest, self._objects[function]
        assert (y, z, *flat, arguments, known["device"]) == (1, 1, 1, 1, 0, self.device)
        assert shared_bytes <= known["shared_bytes"]
        _, buffer, _, size, _ = (c_size_t * 5).from_address(extra)
        packed = ctypes.string_at(buffer, c_size_t.from_address(size).value)
        assert len(packed) == known["places"][-1].stop
        values = [packed[place] for place in known["places"]]
        launch = *known["kernel"], values, blocks, threads, shared_bytes, 32, 1
        self.launched.append((launch[0], stream))
        self._add(stream, lambda: run_kernel(*launch))
