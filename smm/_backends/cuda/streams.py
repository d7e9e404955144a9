"""Launching in order with users' streams.

PyCUDA launches only on its own streams and the default one. For any other, smm launches on a side
stream that events tie to it at both ends. A CUDA graph captures that like any fork and join.
"""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from types import TracebackType
from typing import Any, Self

from pycuda import driver

from smm._backends.cuda import libcuda
from smm._backends.cuda.context import Context, translated
from smm._core.arrays import DEFAULT_STREAM, Operand, stream_handle
from smm._core.errors import SmmValueError

NON_BLOCKING = 1
"""The flag for a stream that does not wait for the default one."""


class Streams:
    """One GPU's side streams, and the objects that unfinished launches still need."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.lock = threading.RLock()
        self.is_capturing = False
        """Whether the thread that has the lock is launching into a graph."""
        self.in_graphs: list[object] = []
        """Never released: nothing tells smm when a graph is destroyed."""
        self._sides: dict[int, Any] = {}
        self._held: dict[int, deque[tuple[int, object]]] = {}
        self._spare_events: list[int] = []
        self._query = libcuda.PointerQuery()
        self._link = libcuda.create_event()

    def side_of(self, handle: int) -> Any:
        if handle not in self._sides:
            with self.context.current():
                self._sides[handle] = driver.Stream(NON_BLOCKING)
        return self._sides[handle]

    def order_after(self, earlier: int, later: int) -> None:
        # A wait takes the event as it is at that moment, so one event serves every link.
        libcuda.order_after(earlier, later, self._link)

    def hold(self, handle: int, owners: object) -> int:
        """Keep objects alive until a stream has done what it has now; return the event for that."""
        event = self._spare_events.pop() if self._spare_events else libcuda.create_event()
        libcuda.record_event(event, handle)
        self._held.setdefault(handle, deque()).append((event, owners))
        return event

    def release_finished(self) -> None:
        """Let go of what finished launches needed."""
        if not self._held:
            return
        mode = libcuda.exchange_capture_mode(libcuda.RELAXED_CAPTURE)
        try:
            for handle, held in list(self._held.items()):
                while held and libcuda.has_happened(held[0][0]):
                    self._spare_events.append(held.popleft()[0])
                if not held:
                    self._held.pop(handle, None)
        finally:
            libcuda.exchange_capture_mode(mode)

    def check_placement(self, operand: Operand) -> None:
        """Refuse memory that this context's kernels cannot use, or cannot be ordered with."""
        ordinal, context = operand.ordinal, None
        if ordinal is None:
            if not operand.nbytes:
                return
            ordinal, context = self._query(operand.pointer)
        if ordinal != self.context.ordinal:
            place = "in memory that CUDA does not know" if ordinal is None else f"on cuda:{ordinal}"
            raise SmmValueError(
                f"{operand.name} is {place}, but the work runs on cuda:{self.context.ordinal}; "
                "move it there"
            )
        if context and context != self.context.handle:
            raise SmmValueError(
                f"{operand.name} belongs to a CUDA context of its own, but smm uses the primary "
                "one; import pycuda.autoprimaryctx in place of pycuda.autoinit"
            )


def choose_stream(stream: Any, operands: Sequence[Operand]) -> int:
    """Return the handle of the user's stream, else of the first that an array announces."""
    if stream is not None:
        return stream_handle(stream)
    for operand in operands:
        if operand.stream is not None:
            return operand.stream
    return DEFAULT_STREAM


class CudaQueue:
    """One call's launches: after the arrays' producers, and in order with the user's stream."""

    def __init__(self, streams: Streams, stream: Any, operands: Sequence[Operand]) -> None:
        self._streams, self._operands, self._given = streams, operands, stream
        self.joined = choose_stream(stream, operands)
        """The user's stream."""
        self.handle = self.joined
        """The stream that the launches go to."""
        self._stream = stream if isinstance(stream, driver.Stream) else None
        self._owners: list[object] = []
        self._must_hold = self.joined != DEFAULT_STREAM
        self.order: Hashable = self.joined

    def __enter__(self) -> Self:
        streams = self._streams
        streams.context.push()
        streams.lock.acquire()
        try:
            self._open(streams)
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        streams = self._streams
        try:
            if streams.is_capturing:
                streams.in_graphs += self._owners  # The arrays are the user's to keep.
                if self.handle != self.joined:
                    streams.order_after(self.handle, self.joined)
            elif self._must_hold:
                done = streams.hold(self.handle, (self._owners, self._operands, self._given))
                if self.handle != self.joined:
                    libcuda.wait_event(self.joined, done, 0)
        finally:
            self._leave()
        if isinstance(error, driver.Error):
            raise translated(error, streams.context.ordinal) from error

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

    def _open(self, streams: Streams) -> None:
        joined = self.joined
        for operand in self._operands:
            streams.check_placement(operand)
        streams.release_finished()
        if joined != DEFAULT_STREAM and libcuda.is_capturing(joined):
            # A graph may be replayed on any stream. It cannot wait for work outside the capture.
            streams.is_capturing, self.order = True, object()
        else:
            for operand in self._operands:
                if operand.stream is not None and operand.stream != joined:
                    streams.order_after(operand.stream, joined)
                    self._must_hold = True
        if joined != DEFAULT_STREAM and self._stream is None:
            self._stream = streams.side_of(joined)
            self.handle = self._stream.handle
            streams.order_after(joined, self.handle)

    def _leave(self) -> None:
        self._streams.is_capturing = False
        self._streams.lock.release()
        self._streams.context.pop()
