"""Launching in order with users' streams.

Every launch goes to the default stream, and events tie that to any other at both ends. So memory,
whether smm's or a user's, can be dropped at once: whatever reuses it comes after the launch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from smm._core.arrays import DEFAULT_STREAM, Operand, stream_handle
from smm._core.errors import SmmValueError
from smm._devices.hip.placement import ordinal_of
from smm._devices.hip.runtime import Device, call, hip


class Function:
    """A loaded kernel, and room for its arguments, which HIP copies during a launch."""

    def __init__(self, handle: Any, signature: str) -> None:
        self.handle = handle
        self.arguments = np.zeros((), [(str(place), code) for place, code in enumerate(signature)])
        addresses = [self.arguments[str(place)].ctypes.data for place in range(len(signature))]
        self.addresses = np.array(addresses, np.uintp)


class HipQueue:
    """The default stream of one GPU."""

    order = DEFAULT_STREAM

    def __init__(self, device: Device) -> None:
        self._device = device
        with device.current():
            self._link = call("hipEventCreateWithFlags", hip.hipEventDisableTiming)

    @contextmanager
    def open(self, stream: Any, operands: Sequence[Operand]) -> Iterator["HipQueue"]:
        """Put the launches in order with the user's stream, and with those of the arrays."""
        given = None if stream is None else stream_handle(stream)
        others = {given, *(each.stream for each in operands)} - {None, DEFAULT_STREAM}
        with self._device.current():
            for each in operands:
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

    def launch(
        self, function: Function, blocks: int, threads: int, shared_bytes: int, *arguments: Any
    ) -> None:
        function.arguments[()] = arguments
        call(
            "hipModuleLaunchKernel", function.handle, blocks, 1, 1, threads, 1, 1, shared_bytes,
            None, function.addresses, None,
        )  # fmt: skip

    def clear(self, pointer: int, nbytes: int) -> None:
        call("hipMemsetAsync", pointer, 0, nbytes, None)

    def hold(self, owner: object) -> None:
        """The order of the one stream protects its memory."""

    def _order_after(self, earlier: int | None, later: int | None) -> None:
        # A wait takes the event as it is at that moment, so one event serves every link.
        call("hipEventRecord", self._link, earlier)
        call("hipStreamWaitEvent", later, self._link, 0)

    def _check_placement(self, operand: Operand) -> None:
        if operand.nbytes and (ordinal := ordinal_of(operand)) != self._device.ordinal:
            raise SmmValueError(
                f"{operand.name} is on hip:{ordinal}, but the work runs on "
                f"hip:{self._device.ordinal}; move it"
            )
