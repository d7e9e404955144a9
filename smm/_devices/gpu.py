"""What all GPUs share, whatever their maker."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._core import dlpack
from smm._core.arrays import DEFAULT_STREAM, Array, is_from
from smm._core.errors import DeviceError, SmmMemoryError
from smm._core.libraries import look_at
from smm._core.streams import stream_handle
from smm._devices.device import Device, Queue, Timing

IDLE_SHARE = 6
"""Of dropped arrays, a GPU keeps for reuse at most its whole memory divided by this."""


class Buffer:
    """An allocation. Any thread may drop it, with any GPU current."""

    def __init__(self, pointer: int, free: Callable[[], None]) -> None:
        self.pointer, self._free = pointer, free

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, modules may have lost their names.
            self._free()


class Exported(Array):
    """An array for a user whose own library smm cannot allocate from. Any library can take it."""

    __slots__ = ("_device",)
    _device: "GpuDevice"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.DEVICE_TYPES[self._device.target.platform], self._device.ordinal

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        place = self.__dlpack_device__()
        if options.get("copy") or tuple(options.get("dl_device") or place) != place:
            raise BufferError("smm only shares this array where it is; copy it in your library")
        if stream != -1:  # Opening a queue makes it wait for the array.
            with self._device.queue(stream or DEFAULT_STREAM, self):
                pass
        platform, version = self._device.target.platform, options.get("max_version")
        return dlpack.capsule_of(self, platform, self._device.ordinal, version)


def fork_message(runtime: str) -> str:
    return (
        f"{runtime} cannot be used in a forked child of a process that has used it; start "
        "processes with multiprocessing's 'spawn' method, or use device='cpu'"
    )


def new_array(
    allocate: Callable[[int], Buffer],
    shape: int | tuple[int, ...],
    dtype: DTypeLike,
    stream: int | None = None,
) -> Array:
    """Return an array in what `allocate` gives for so many bytes."""
    shape, dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    buffer = allocate(nbytes)
    return Array(buffer, buffer.pointer, shape, dtype, nbytes, stream=stream)


class GpuQueue(Queue):
    def download(self, array: Array) -> NDArray[Any]:
        if not array.nbytes:
            return np.empty(array.shape, array.dtype)
        before, nbytes = array.span()
        memory = np.empty(nbytes, np.uint8)
        self.fetch(memory, array.pointer - before)
        return np.ndarray(array.shape, array.dtype, memory, before, array.strides)

    @abstractmethod
    def fetch(self, memory: NDArray[Any], pointer: int) -> None:
        """Wait for the work so far, and fill host memory with the bytes from `pointer` on."""


class GpuDevice(Device):
    is_host = False
    ordinal: int
    allocation_errors: tuple[type[Exception], ...] = (MemoryError, RuntimeError)
    """What the arrays' libraries raise when they cannot allocate. Each has its own."""

    _stopwatch: Any

    def upload(self, array: NDArray[Any]) -> Array:
        copy = self.empty(array.shape, array.dtype)
        if array.nbytes:
            with self.current():
                self.send(copy.pointer, np.asarray(array, order="C"))
        return copy

    @abstractmethod
    def send(self, pointer: int, memory: NDArray[Any]) -> None:
        """Copy host memory to a new array, and wait until it is there."""

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        timing: Timing = self._stopwatch.time(call, repeat)
        return timing

    def empty_like(self, like: Any, shape: tuple[int, ...], dtype: Any, stream: Any = None) -> Any:
        try:
            array = self.empty_from_library(shape, dtype, like)
        except self.allocation_errors as error:
            if "memory" not in f"{type(error)} {error}".lower():
                raise DeviceError(f"{self.name} reported a failure: {error}") from error
            raise SmmMemoryError(
                f"no array of shape {shape} fits on {self.name} ({error}); free some arrays"
            ) from error
        if array is not None:
            return array
        own = self.empty_for_export(shape, dtype)
        handle = look_at(like, "like").stream if stream is None else stream_handle(stream)
        # The stream that an array announces must live as long as the array.
        owner = own.owner, like if stream is None else stream
        result = Exported(owner, own.pointer, shape, own.dtype, own.nbytes)
        result.stream, result._device = handle or DEFAULT_STREAM, self
        return result

    def share(self, array: Array) -> Any:
        """It announces the default stream, which outlives every array."""
        with self.matrix_queue(DEFAULT_STREAM) as queue:
            queue.join()
        pointer = array.pointer if array.nbytes else 0
        shared = Exported(array, pointer, array.shape, array.dtype, array.nbytes, writable=False)
        shared.stream, shared._device = DEFAULT_STREAM, self
        return shared

    def empty_for_export(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an array that a user may drop under work on streams that smm knows nothing of."""
        return self.empty(shape, dtype)

    def empty_from_library(self, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
        """Return an array that the library of `like` allocates and frees, if smm knows that."""
        if is_from(type(like), "torch", "Tensor"):
            return like.new_empty(shape, dtype=getattr(sys.modules["torch"], np.dtype(dtype).name))
        if is_from(type(like), "cupy", "ndarray"):
            cupy = sys.modules["cupy"]
            if cupy.cuda.runtime.getDevice() == like.data.device_id:  # A switch takes microseconds.
                return cupy.ndarray(shape, dtype)
            with like.device:
                return cupy.ndarray(shape, dtype)
        return None

    def describe(self) -> str:
        return f"{self.name}, {self.model}, {self.target.arch}, {self.compiler.version}"
