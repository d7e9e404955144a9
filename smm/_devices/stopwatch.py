"""Timing launches on the device, without the time that Python takes between them."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from smm._codegen.rendering import render
from smm._devices.device import Timing
from smm._devices.gpu import GpuBackend


class Stopwatch:
    """Queues calls on the default stream behind a spinning kernel, then opens that gate.

    `opened` is one int32 of zero in page-locked memory, which a kernel reads at the host's address.
    The two events work as PyCUDA's do. `patience` is in the units of the gate's clock.
    """

    def __init__(
        self,
        backend: GpuBackend,
        current: Callable[[], AbstractContextManager[None]],
        opened: NDArray[Any],
        events: tuple[Any, Any],
        patience: int,
    ) -> None:
        self._backend, self._current, self._round = backend, current, 0
        self._opened, self._patience = opened, patience
        self._start, self._end = events
        self._gate = backend.load(render("gate", "smm_gate", backend.target), "Pqi")

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        self._round += 1
        with self._backend.queue(None) as queue:
            arguments = self._opened.ctypes.data, self._patience, self._round
            queue.launch(self._gate, 1, 1, 0, *arguments)
        try:
            with self._current():
                self._start.record()
                began = time.perf_counter()
                for _ in range(repeat):
                    call()
                host_seconds = time.perf_counter() - began
                self._end.record()
        finally:
            self._opened[0] = self._round
        with self._current():
            milliseconds = self._end.synchronize().time_since(self._start)
        return Timing(milliseconds / 1000 / repeat, host_seconds / repeat)
