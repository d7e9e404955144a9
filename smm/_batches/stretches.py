"""A batch with one axis, by the stack kernels. One launch serves every stretch, and later calls."""

import functools
from dataclasses import replace

import numpy as np

from smm._batches.operands import Axis
from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Device, Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._stacks.kernels.family import Kernel
from smm._stacks.launch import StackLaunch, bind, for_runs
from smm._stacks.problem import Problem
from smm._stacks.runs import Runs
from smm._stacks.selection.choice import recent_selector

ENTRIES_AT_ONCE = 2**15
_LARGEST_TINY, _TINY_CHUNK = 9, 1024
"""The CPU sums results of so few elements in plain loops, so many at a time."""


def multiply_along(
    queue: Queue, problem: Problem, axis: Axis, a: Array, b: Array, c: Array, alpha: complex,
    beta: complex,
) -> None:  # fmt: skip
    """Multiply operands that lie on a grid of blocks."""
    device, (m, n, k), count = queue.device, problem.triplet, axis.size
    if device.is_host and m * n <= _LARGEST_TINY:
        layouts = problem.op_a + problem.op_b
        parallel_for(
            queue, team_kernel("batches/cpu", c.dtype, triplet=problem.triplet, layouts=layouts),
            ceil_div(count, _TINY_CHUNK), count * m * n * k, a=a, b=b, c=c, alpha=alpha, beta=beta,
            a_step=axis.a_step, b_step=axis.b_step, count=count, chunk=_TINY_CHUNK,
        )  # fmt: skip
        return
    kernel = recent_selector(device.target, device.model).choose(problem).kernel
    for first in range(0, count, ENTRIES_AT_ONCE):
        length = min(ENTRIES_AT_ONCE, count - first)
        launch = _launch(device, kernel, length, axis.a_step // (m * k), axis.b_step // (k * n))
        left, right = (x.view(first * step, 1) for x, step in ((a, axis.a_step), (b, axis.b_step)))
        launch(queue, left, right, c.view(first * m * n, length, m, n), alpha, beta)


@functools.lru_cache(maxsize=16)
def _launch(device: Device, kernel: Kernel, length: int, a_step: int, b_step: int) -> StackLaunch:
    """The steps count blocks."""
    entries = np.outer(np.arange(length), (a_step, b_step, 1)).astype(np.int32)
    return bind(device, replace(for_runs(kernel, 1), hinted=device.is_host), Runs(entries))
