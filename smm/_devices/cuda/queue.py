"""Launching in order with users' streams.

PyCUDA launches only on its own streams and the default one. For any other, smm launches on a side
stream that events tie to it at both ends. A CUDA graph captures that like any fork and join.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self

from numpy.typing import DTypeLike, NDArray
from pycuda import driver

from smm._core.arrays import DEFAULT_STREAM, Array, stream_handle
from smm._core.errors import SmmValueError
from smm._devices.cuda import libcuda
from smm._devices.cuda.context import translated
from smm._devices.cuda.memory import Memory
from smm._devices.cuda.streams import Streams
from smm._devices.device import Device, Launch
from smm._devices.gpu import GpuQueue, new_array


class CudaQueue(GpuQueue):
    """One call's launches: after the arrays' producers, and in order with the user's stream."""

    def __init__(
        self, device: Device, streams: Streams, memory: Memory, stream: Any, arrays: Sequence[Array]
    ) -> None:
        self.device, self._streams, self._memory = device, streams, memory
        self._arrays, self._given = arrays, stream
        announced = [each.stream for each in arrays if each.stream is not None]
        joined = announced[0] if announced else DEFAULT_STREAM
        self._joined = joined = joined if stream is None else stream_handle(stream)
        """The user's stream, else the first that an array announces, else the default one."""
        self.order = self._handle = joined
        """The stream that the launches go to."""
        self._producers = set(announced) - {joined} if announced else None
        self._forks = self._producers or joined != DEFAULT_STREAM
        self._stream = stream if type(stream) is driver.Stream else None
        self._owners: list[object] = []

    def __enter__(self) -> Self:
        streams, context = self._streams, self._streams.context
        self._pushed = libcuda.current_context() != context.handle
        if self._pushed:
            context.push()
        try:
            context.check_placement(self._arrays)
            if streams.held and time.monotonic() > streams.next_release:
                with streams.lock:
                    streams.release_finished()
            if self._forks:
                with streams.lock:
                    self._fork(streams)
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if self._forks:
                with self._streams.lock:
                    self._join(self._streams)
        finally:
            self._leave()
        if error and isinstance(error, driver.Error):
            raise translated(error, self._streams.context.ordinal) from error

    def start(self, launch: Launch, packed: bytearray) -> None:
        source = launch.source
        if self._forks:
            self._owners.append(launch)
        # PyCUDA's public calls end in this one, but would first pack the arguments again.
        launch.function._launch_kernel(
            (launch.grid,), (source.threads,), packed, source.shared_bytes, self._stream
        )

    def hold(self, owner: object) -> None:
        if self._handle != DEFAULT_STREAM:
            self._owners.append(owner)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        if self._handle == DEFAULT_STREAM:
            return new_array(self._memory.allocate_ordered, shape, dtype, DEFAULT_STREAM)
        self.hold(array := self.device.empty(shape, dtype))
        return array

    def clear(self, array: Array) -> None:
        libcuda.set_bytes(array.pointer, 0, array.nbytes, self._handle)

    def copy(self, destination: Array, source: Array) -> None:
        libcuda.copy_bytes(destination.pointer, source.pointer, source.nbytes, self._handle)

    def fetch(self, memory: NDArray[Any], pointer: int) -> None:
        if self._streams.thread.is_capturing:
            raise SmmValueError(
                "this call must wait for an array, which the capture of a CUDA graph forbids; "
                "make a plan beforehand, or pass check=False"
            )
        with self.device.current():
            libcuda.copy_bytes(memory.ctypes.data, pointer, memory.nbytes, self._handle)
            libcuda.synchronize_stream(self._handle)

    def download_later(self, array: Array) -> Callable[[], NDArray[Any]]:
        streams = self._streams
        with streams.lock:
            streams.order_after(self._handle, streams.downloads.handle)
        return partial(self.device.download, replace(array, stream=None), streams.downloads)

    def _fork(self, streams: Streams) -> None:
        joined = self._joined
        if joined != DEFAULT_STREAM and libcuda.is_capturing(joined):
            # A graph may be replayed on any stream. It cannot wait for work outside the capture.
            streams.thread.is_capturing, self.order = True, object()
        if joined != DEFAULT_STREAM and self._stream is None:
            self._stream, self._handle = streams.side_of(joined)
            streams.order_after(joined, self._handle)
            self.order = self.order, self._handle
        if self._producers and not streams.thread.is_capturing:
            for producer in self._producers:
                streams.order_after(producer, self._handle)

    def _join(self, streams: Streams) -> None:
        if streams.thread.is_capturing:
            streams.in_graphs += self._owners  # The arrays are the user's to keep.
            if self._handle != self._joined:
                streams.order_after(self._handle, self._joined)
            return
        done = streams.hold(self._handle, (self._owners, self._arrays, self._given))
        if self._handle != self._joined:
            libcuda.wait_event(self._joined, done, 0)
        if self._producers and self._given is None:
            # The user chose none of these streams, so each of them may go on to use the arrays.
            for producer in self._producers:
                libcuda.wait_event(producer, done, 0)

    def _leave(self) -> None:
        if self._forks:
            self._streams.thread.is_capturing = False
        if self._pushed:
            self._streams.context.pop()
