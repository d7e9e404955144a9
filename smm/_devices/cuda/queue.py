"""Launching on users' streams, in order with those of their arrays."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike, NDArray

from smm._core.arrays import DEFAULT_STREAM, Array
from smm._core.errors import SmmValueError
from smm._core.streams import stream_handle
from smm._devices.cuda import driver, pycuda_route
from smm._devices.cuda.driver import call
from smm._devices.cuda.memory import SLAB_BYTES
from smm._devices.device import Launch
from smm._devices.gpu import Buffer, GpuQueue, new_array

if TYPE_CHECKING:
    from smm._devices.cuda.device import CudaDevice

_ALIGNMENT, _CLEARED_BYTES = 256, 2 * 2**20


class CudaQueue(GpuQueue):
    """One call's launches: after the arrays' producers, on the user's stream."""

    device: "CudaDevice"
    _must_hold = False
    _borrowed: tuple[int, ...] = ()
    _slab: Buffer | None = None
    _used = 0
    """The bytes of the slab that have been handed out."""
    _producers: tuple[int, ...] = ()
    """The other streams that the arrays announce."""

    def __init__(self, device: "CudaDevice", stream: Any, arrays: Sequence[Array]) -> None:
        self.device, self._given, self._arrays = device, stream, arrays
        self._owners: list[object] = [stream]

    def __enter__(self) -> Self:
        """Every planned call passes here, so the usual case calls few functions."""
        streams, context = self.device.streams, self.device.context
        handle = None if self._given is None else stream_handle(self._given)
        self._is_pushed, ordinal, placed = context.push(), context.ordinal, context.placed
        try:
            for each in self._arrays:
                if each.ordinal != ordinal and placed.get(each.pointer) != id(each.owner):
                    context.check_placement(each)
                if (stream := each.stream) != handle and stream:
                    if not handle:
                        handle = stream
                    elif stream not in self._producers:
                        self._producers += (stream,)
                if each.is_lent:
                    self._must_hold = True
            self._handle = handle = handle or DEFAULT_STREAM
            """The user's stream, else the first that an array announces, else the default one."""
            if time.monotonic() > streams.next_release:
                streams.release_finished()
            if handle != DEFAULT_STREAM:
                status, is_capturing = cu.cuStreamIsCapturing(handle)
                if status:
                    raise driver.failure(cu.cuStreamIsCapturing, status)
                if is_capturing:  # A graph may be replayed on any stream, and waits for no other.
                    self.is_capturing, self.order, self._producers = True, object(), ()
                else:  # Handles are reused, and one of them differs between threads.
                    self.order = int(cu.cuStreamGetId(handle)[1])
                self._must_hold = True
            for producer in self._producers:
                self._must_hold = True
                with streams.lock:
                    streams.order_after(producer, handle)
        except BaseException:
            if self._is_pushed:
                context.pop()
            raise
        return self

    def __exit__(self, *failure: object) -> None:
        try:
            for pointer in self._borrowed:
                call(cu.cuMemFreeAsync, pointer, self._handle)
            if self._must_hold:
                self._hold_all()
            if self._slab:
                self.device.memory.return_slab(self.order, self._slab)
        finally:
            if self._is_pushed:
                self.device.context.pop()

    def start(self, launch: Launch, packed: bytearray) -> None:
        if self._must_hold:
            self._owners.append(launch)
        if launch.function.of_pycuda and pycuda_route.launches_on(self._given, self._handle):
            pycuda_route.start(launch, packed, self._given)
        else:
            driver.start(launch, packed, self._handle)

    def hold(self, owner: object) -> None:
        if self._must_hold:
            self._owners.append(owner)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        self.hold(array := self.device.empty(shape, dtype))
        array.is_replayed = self.is_capturing
        return array

    def scratch(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """Small arrays are cut from the stream's slab, and so ask nothing of the driver."""
        shape, dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        if self.is_capturing:
            return self.empty(shape, dtype)
        if pointer := self._cut_from_slab(nbytes):
            return Array(None, pointer, shape, dtype, nbytes)
        if pointer := self.device.memory.borrow(nbytes, self._handle):
            self._borrowed += (pointer,)
            return Array(None, pointer, shape, dtype, nbytes)
        return self.empty(shape, dtype)

    def _cut_from_slab(self, nbytes: int) -> int | None:
        if not (self._slab or self._used) and nbytes <= SLAB_BYTES:
            self._slab = self.device.memory.take_slab(self.order)
            self._used = 0 if self._slab else SLAB_BYTES
            self.hold(self._slab)
        if not self._slab or (used := self._used) + nbytes > SLAB_BYTES:
            return None
        self._used += nbytes + -nbytes % _ALIGNMENT
        return self._slab.pointer + used

    def clear(self, array: Array) -> None:
        call(cu.cuMemsetD8Async, array.pointer, 0, array.nbytes, self._handle)

    def copy(self, destination: Array, source: Array) -> None:
        self.hold(source)
        call(cu.cuMemcpyAsync, destination.pointer, source.pointer, source.nbytes, self._handle)

    def fetch(self, memory: NDArray[Any], pointer: int) -> None:
        self._check_may_wait()
        with self.device.current():
            self.device.transfers.move(memory, pointer, self._handle, upwards=False)

    def mailbox(self) -> Array:
        self._check_may_wait()
        return self.device.memory.take_mailbox()

    def collect(self, mailbox: Array) -> list[int]:
        driver.wait_for(self._handle)
        return self.device.memory.return_mailbox(mailbox)

    def _check_may_wait(self) -> None:
        if self.is_capturing:
            raise SmmValueError(
                "this call must wait for an array, which the capture of a CUDA graph forbids; "
                "make a plan beforehand, pass check=False, or call it outside the capture"
            )

    def _hold_all(self) -> None:
        streams = self.device.streams
        with streams.lock:
            if self.is_capturing:  # The arrays are the user's to keep.
                streams.hold_in_graph(self._handle, self._owners)
                return
            done = streams.hold(self._handle, self.order, (self._owners, self._arrays))
            if self._given is None:
                # The user chose none of these streams, so each of them may go on to use the arrays.
                for producer in self._producers:
                    call(cu.cuStreamWaitEvent, producer, done, 0)


class ChainedQueue(CudaQueue):
    """The same for block matrices, whose work also keeps the order of the GPU's `Chain`.

    That protects smm's own memory, so nothing of it is held. A graph stands outside the chain.
    """

    _next_zeros = _end_of_zeros = 0

    def __enter__(self) -> Self:
        super().__enter__()
        if self.is_capturing:
            try:
                with self.device.current():
                    with self.device.streams.lock:
                        end = self.device.streams.chain.end()
                    call(cu.cuEventSynchronize, end)
            except BaseException:
                super().__exit__()
                raise
        return self

    def __exit__(self, *failure: object) -> None:
        try:
            with self.device.streams.lock:
                self.device.streams.chain.leave(self._handle)
        finally:
            super().__exit__()

    def start(self, launch: Launch, packed: bytearray) -> None:
        self._in_chain(CudaQueue.start, self, launch, packed)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        if self.is_capturing:
            return super().empty(shape, dtype)
        allocate = self.device.memory.allocate_in_chain
        return new_array(lambda nbytes: allocate(nbytes, self._handle), shape, dtype)

    def scratch_zeros(self, length: int, dtype: DTypeLike) -> Array:
        """Small arrays come from a part of the slab that is cleared ahead, in one launch."""
        nbytes = length * (dtype := np.dtype(dtype)).itemsize
        if nbytes > _CLEARED_BYTES or self.is_capturing:
            return super().scratch_zeros(length, dtype)
        if self._next_zeros + nbytes >= self._end_of_zeros:
            if not (first := self._cut_from_slab(_CLEARED_BYTES)):
                return super().scratch_zeros(length, dtype)
            self.clear(Array(None, first, (_CLEARED_BYTES,), np.dtype(np.uint8), _CLEARED_BYTES))
            self._next_zeros, self._end_of_zeros = first, first + _CLEARED_BYTES
        pointer = self._next_zeros
        self._next_zeros += nbytes + -nbytes % _ALIGNMENT
        return Array(None, pointer, (length,), dtype, nbytes)

    def clear(self, array: Array) -> None:
        self._in_chain(super().clear, array)

    def copy(self, destination: Array, source: Array) -> None:
        self._in_chain(super().copy, destination, source)

    def join(self) -> None:
        self._in_chain(lambda: None)

    def fetch(self, memory: NDArray[Any], pointer: int) -> None:
        self.join()  # The wait itself must hold up no other thread.
        super().fetch(memory, pointer)

    def _in_chain(self, add: Callable[..., None], *arguments: Any) -> None:
        if self.is_capturing:
            add(*arguments)
            return
        streams = self.device.streams
        with streams.lock:
            streams.chain.extend(self._handle)
            try:
                add(*arguments)
            finally:
                streams.chain.added(self._handle)
        del self._owners[1:]  # All but the user's stream.
