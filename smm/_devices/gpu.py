"""What all GPUs share, whatever their maker."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._core.arrays import DEFAULT_STREAM, Array, is_from, look_at, stream_handle
from smm._core.errors import DeviceError, SmmMemoryError
from smm._devices.device import Device, Queue, Timing

MOST_IDLE_BYTES = 128 * 2**20
"""What a GPU keeps for reuse of the dropped arrays from `Device.empty`."""
IDLE_SHARE = 6
"""Of those from `Queue.empty`, it keeps its whole memory divided by this."""


def fork_message(runtime: str) -> str:
    return (
        f"{runtime} cannot be used in a forked child of a process that has used it; start "
        "processes with multiprocessing's 'spawn' method, or use device='cpu'"
    )


def new_array(
    allocate: Callable[[int], Any],
    shape: int | tuple[int, ...],
    dtype: DTypeLike,
    stream: int | None = None,
) -> Array:
    """Return an array in what `allocate` gives for so many bytes, which has a `pointer`."""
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
        own = self.empty(shape, dtype)
        handle = look_at(like, "like").stream if stream is None else stream_handle(stream)
        # The stream that an array announces must live as long as the array.
        owner = own.owner, like if stream is None else stream
        return replace(own, owner=owner, stream=handle or DEFAULT_STREAM)

    def empty_from_library(self, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
        """Return an array that the library of `like` allocates and frees, if smm knows that."""
        if is_from(type(like), "torch", "Tensor"):
            return like.new_empty(shape, dtype=getattr(sys.modules["torch"], np.dtype(dtype).name))
        if is_from(type(like), "cupy", "ndarray"):
            with like.device:
                return sys.modules["cupy"].empty(shape, dtype)
        return None

    def describe(self) -> str:
        return f"{self.name}, {self.model}, {self.target.arch}, {self.compiler.version}"
