"""A list of tasks, bound to the CPU's kernel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.threads import thread_count
from smm._devices.cpu import LongLaunch
from smm._devices.device import Device, Launch, Queue
from smm._grouped.cpu_kernel import cpu_tasks_source
from smm._grouped.shares import share_out
from smm._grouped.tasks import TaskRuns
from smm._stacks.launch import StackLaunch
from smm._stacks.scaling import scale

_LONG_WORK_PER_THREAD = 1_000_000_000


class CpuTaskLaunch(StackLaunch):
    """Threads claim shares from a counter. There must be at least one run."""

    def __init__(
        self, device: Device, runs: TaskRuns, coefficients: NDArray[Any] | None,
        dtype: np.dtype[Any], op_a: str, op_b: str,
    ) -> None:  # fmt: skip
        self._program = device.load(cpu_tasks_source(device.target, dtype, op_a, op_b))
        self._shares = shares = share_out(runs, dtype, thread_count())
        if coefficients is not None and runs.order is not None:
            coefficients = coefficients[runs.order]
        self._tasks = runs.columns, coefficients
        self._bound = {
            "columns": device.upload(runs.columns),
            "count": runs.columns.shape[1],
            "coefficients": None if coefficients is None else device.upload(coefficients),
            "shares": device.upload(shares.table),
            "tasks": len(shares.table),
            "claim": 1,
            "next_task": 0,
        }
        self._launches: dict[int, Launch] = {}
        m, n = runs.columns[:2].take(runs.bounds[:-1], axis=1)
        self._written_bytes = int(m @ n) * dtype.itemsize

    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        shares = self._shares
        launch = self._launch_on(min(shares.threads, thread_count()) if shares.threads > 1 else 1)
        partials = queue.empty(shares.partials, c.dtype) if shares.slots else None
        tickets = queue.zeros(shares.slots, np.int32) if shares.slots else None
        overwrites = beta == 0 and self._written_bytes == c.nbytes
        queue.reserve(launch)
        if beta != 1 and not overwrites:
            scale(queue, c, beta)
        launch(
            queue, a=a, b=b, c=c, alpha=alpha, overwrites=overwrites, partials=partials,
            tickets=tickets,
        )  # fmt: skip

    def tasks(self, queue: Queue) -> tuple[NDArray[np.int64], NDArray[Any] | None]:
        """Return the tasks that add something, with a row for each field; and their factors."""
        return self._tasks

    def _launch_on(self, threads: int) -> Launch:
        if threads not in self._launches:
            kind = LongLaunch if self._shares.work > threads * _LONG_WORK_PER_THREAD else Launch
            self._launches[threads] = kind(self._program, threads, **self._bound)
        return self._launches[threads]
