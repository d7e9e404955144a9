"""Timing launches on the device, without the time that Python takes between them."""

import time
from collections.abc import Callable

import numpy as np
from pycuda import driver

from smm._backends.base import Timing
from smm._backends.cuda.context import Context
from smm._backends.gpu import GpuBackend
from smm._kernels.rendering import render

_PATIENCE_CYCLES = 100_000_000


class Stopwatch:
    """Queues calls on the default stream behind a spinning kernel, then opens that gate."""

    def __init__(self, backend: GpuBackend, context: Context) -> None:
        self._backend, self._context, self._round = backend, context, 0
        self._gate = backend.load(render("gate", "smm_gate", backend.target), "Pqi")
        with context.current():
            # With unified addressing, a kernel reads page-locked memory at the host's address.
            self._opened = driver.pagelocked_zeros(1, np.int32)
            self._start, self._end = driver.Event(), driver.Event()

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        self._round += 1
        with self._backend.queue(None) as queue:
            arguments = self._opened.ctypes.data, _PATIENCE_CYCLES, self._round
            queue.launch(self._gate, 1, 1, 0, *arguments)
        try:
            with self._context.current():
                self._start.record()
                began = time.perf_counter()
                for _ in range(repeat):
                    call()
                host_seconds = time.perf_counter() - began
                self._end.record()
        finally:
            self._opened[0] = self._round
        with self._context.current():
            milliseconds = self._end.synchronize().time_since(self._start)
        return Timing(milliseconds / 1000 / repeat, host_seconds / repeat)
