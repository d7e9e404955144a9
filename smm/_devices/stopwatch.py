"""Timing launches on the device, without the time that Python takes between them."""

import time
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from smm._codegen.rendering import render
from smm._core.libraries import look_at
from smm._devices.device import Device, Launch, Timing


class Stopwatch:
    """Queues calls on the default stream behind a spinning kernel, then opens that gate.

    `opened` is one int32 of zero in page-locked memory, which a kernel reads at the host's address.
    The events are the back end's own. `patience` is in the units of the gate's clock.
    """

    def __init__(
        self,
        device: Device,
        opened: NDArray[Any],
        events: tuple[Any, Any],
        patience: int,
    ) -> None:
        self._device, self._serial = device, 0
        self._opened = opened
        self._start, self._end = events
        gate = device.load(render("common/gate", "smm_gate", device.target))
        self._gate = Launch(gate, 1, opened=look_at(opened), patience=patience)

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        self._serial += 1
        with self._device.queue() as queue:
            self._gate(queue, serial=self._serial)
        try:
            with self._device.current():
                self._start.record()
                began = time.perf_counter()
                for _ in range(repeat):
                    call()
                host_seconds = time.perf_counter() - began
                self._end.record()
        finally:
            self._opened[0] = self._serial
        with self._device.current():
            milliseconds = self._end.synchronize().time_since(self._start)
        return Timing(milliseconds / 1000 / repeat, host_seconds / repeat)
