"""Launching in order with users' streams.

Every launch goes to the default stream, and events tie that to any other at both ends. So memory,
whether smm's or a user's, can be dropped at once: whatever reuses it comes after the launch.
Only a call on arrays from DLPack, whose libraries may reuse memory on any stream, has to wait.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import DEFAULT_STREAM, Array
from smm._core.errors import SmmValueError
from smm._core.streams import stream_handle
from smm._devices.device import Device, Launch
from smm._devices.gpu import GpuQueue
from smm._devices.hip.placement import ordinal_of
from smm._devices.hip.runtime import call, hip
from smm._devices.transfers import Transfers


class HipQueue(GpuQueue):
    """The default stream of one GPU, which all threads share."""

    def __init__(self, device: Device, ordinal: int, transfers: Transfers) -> None:
        self.device, self._ordinal, self._transfers = device, ordinal, transfers
        self._lock = threading.Lock()
        with device.current():
            self._link = call("hipEventCreateWithFlags", hip.hipEventDisableTiming)

    @contextmanager
    def open(self, stream: Any, arrays: Sequence[Array]) -> Iterator[Self]:
        """Put the launches in order with the user's stream, and with those of the arrays."""
        given = None if stream is None else stream_handle(stream)
        others = {given, *(each.stream for each in arrays)} - {None, DEFAULT_STREAM}
        with self.device.current():
            for each in arrays:
                self._check_placement(each)
            if any(call("hipStreamIsCapturing", other) for other in others):
                raise SmmValueError(
                    "the stream is being captured into a graph, which smm cannot do on AMD GPUs; "
                    "call it outside the capture"
                )
            for other in others:
                self._order_after(other, None)
            try:
                yield self
            finally:
                for other in others:
                    self._order_after(None, other)
                if any(each.is_lent for each in arrays):
                    call("hipStreamSynchronize", None)

    def start(self, launch: Launch, packed: bytearray) -> None:
        source, first = launch.source, np.frombuffer(packed, np.uint8).ctypes.data
        addresses = np.array([first + offset for offset, _ in source.arguments.fields.values()])
        call(
            "hipModuleLaunchKernel", launch.function, launch.grid, 1, 1, source.threads, 1, 1,
            source.shared_bytes, None, addresses, None,
        )  # fmt: skip

    def clear(self, array: Array) -> None:
        call("hipMemsetAsync", array.pointer, 0, array.nbytes, None)

    def copy(self, destination: Array, source: Array) -> None:
        kind = hip.hipMemcpyKind.hipMemcpyDeviceToDevice
        call("hipMemcpyAsync", destination.pointer, source.pointer, source.nbytes, kind, None)

    def fetch(self, memory: NDArray[Any], pointer: int) -> None:
        self._transfers.move(memory, pointer, None, upwards=False)

    def _order_after(self, earlier: int | None, later: int | None) -> None:
        # A wait takes the event as it is at that moment, so one event serves every link.
        with self._lock:
            call("hipEventRecord", self._link, earlier)
            call("hipStreamWaitEvent", later, self._link, 0)

    def _check_placement(self, array: Array) -> None:
        if array.nbytes and (ordinal := ordinal_of(array)) != self._ordinal:
            raise SmmValueError(
                f"{array.name} is on hip:{ordinal}, but the work runs on "
                f"hip:{self._ordinal}; move it"
            )
