"""Launching in order with users' streams.

PyCUDA launches only on its own streams and the default one. For any other, smm launches on a side
stream that events tie to it at both ends. A CUDA graph captures that like any fork and join.
"""

import threading
import time
from collections import deque
from collections.abc import Hashable, Sequence
from types import TracebackType
from typing import Any, Self

from pycuda import driver

from smm._core.arrays import DEFAULT_STREAM, Operand, stream_handle
from smm._devices.cuda import libcuda
from smm._devices.cuda.context import Context, translated

NON_BLOCKING = 1
"""The flag for a stream that does not wait for the default one."""

_RELEASE_SECONDS = 0.001  # Asking the driver at each of many quick calls would slow them.


class Streams:
    """One GPU's side streams, and the objects that unfinished launches still need."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.lock = threading.RLock()
        self.is_capturing = False
        """Whether the thread that has the lock is launching into a graph."""
        self.in_graphs: list[object] = []
        """Never released: nothing tells smm when a graph is destroyed."""
        self._sides: dict[int, tuple[Any, int]] = {}
        self.held: dict[int, deque[tuple[int, object]]] = {}
        self.next_release = 0.0
        self._spare_events: list[int] = []
        self._link = libcuda.create_event()

    def side_of(self, handle: int) -> tuple[Any, int]:
        """Return the side stream for a user's stream, and its handle."""
        if handle not in self._sides:
            with self.context.current():
                side = driver.Stream(NON_BLOCKING)
            self._sides[handle] = side, side.handle
        return self._sides[handle]

    def order_after(self, earlier: int, later: int) -> None:
        # A wait takes the event as it is at that moment, so one event serves every link.
        libcuda.order_after(earlier, later, self._link)

    def hold(self, handle: int, owners: object) -> int:
        """Keep objects alive until a stream has done what it has now; return the event for that."""
        event = self._spare_events.pop() if self._spare_events else libcuda.create_event()
        libcuda.record_event(event, handle)
        self.held.setdefault(handle, deque()).append((event, owners))
        return event

    def release_finished(self) -> None:
        """Let go of what finished launches needed."""
        self.next_release = time.monotonic() + _RELEASE_SECONDS
        with self.context.current():
            for handle, held in list(self.held.items()):
                all_done = bool(held) and libcuda.has_happened(held[-1][0])
                while held and (all_done or libcuda.has_happened(held[0][0])):
                    self._spare_events.append(held.popleft()[0])
                if not held:
                    self.held.pop(handle, None)


class CudaQueue:
    """One call's launches: after the arrays' producers, and in order with the user's stream."""

    def __init__(self, streams: Streams, stream: Any, operands: Sequence[Operand]) -> None:
        self._streams, self._operands, self._given = streams, operands, stream
        announced = [each.stream for each in operands if each.stream is not None]
        joined = announced[0] if announced else DEFAULT_STREAM
        self.joined = joined = joined if stream is None else stream_handle(stream)
        """The user's stream, else the first that an array announces, else the default one."""
        self.handle = joined
        """The stream that the launches go to."""
        self.order: Hashable = joined
        self._producers = set(announced) - {joined} if announced else None
        self._stream = stream if type(stream) is driver.Stream else None
        self._owners: list[object] = []

    def __enter__(self) -> Self:
        streams = self._streams
        context = streams.context
        self._pushed = False
        streams.lock.acquire()
        try:
            if libcuda.current_context() != context.handle:
                context.push()
                self._pushed = True
            context.check_placement(self._operands)
            if streams.held and time.monotonic() > streams.next_release:
                streams.release_finished()
            if self._producers or self.joined != DEFAULT_STREAM:
                self._fork(streams)
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if self._producers or self.joined != DEFAULT_STREAM:
                self._join(self._streams)
        finally:
            self._leave()
        if error and isinstance(error, driver.Error):
            raise translated(error, self._streams.context.ordinal) from error

    def launch(
        self, function: Any, blocks: int, threads: int, shared_bytes: int, *arguments: Any
    ) -> None:
        function.prepared_async_call(
            (blocks, 1), (threads, 1, 1), self._stream, *arguments, shared_size=shared_bytes
        )

    def clear(self, pointer: int, nbytes: int) -> None:
        libcuda.set_bytes(pointer, 0, nbytes, self.handle)

    def hold(self, owner: object) -> None:
        self._owners.append(owner)

    def _fork(self, streams: Streams) -> None:
        joined = self.joined
        if joined != DEFAULT_STREAM and libcuda.is_capturing(joined):
            # A graph may be replayed on any stream. It cannot wait for work outside the capture.
            streams.is_capturing, self.order = True, object()
        if joined != DEFAULT_STREAM and self._stream is None:
            self._stream, self.handle = streams.side_of(joined)
            streams.order_after(joined, self.handle)
        if self._producers and not streams.is_capturing:
            for producer in self._producers:
                streams.order_after(producer, self.handle)

    def _join(self, streams: Streams) -> None:
        if streams.is_capturing:
            streams.in_graphs += self._owners  # The arrays are the user's to keep.
            if self.handle != self.joined:
                streams.order_after(self.handle, self.joined)
            return
        done = streams.hold(self.handle, (self._owners, self._operands, self._given))
        if self.handle != self.joined:
            libcuda.wait_event(self.joined, done, 0)
        if self._producers and self._given is None:
            # The user chose none of these streams, so each of them may go on to use the arrays.
            for producer in self._producers:
                libcuda.wait_event(producer, done, 0)

    def _leave(self) -> None:
        streams = self._streams
        streams.is_capturing = False
        streams.lock.release()
        if self._pushed:
            streams.context.pop()
