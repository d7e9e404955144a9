"""The blockwise method: each block of the result has one owner, which sums and stores once."""

import math
from typing import Any

import numpy as np

from smm._core.integers import ceil_div
from smm._core.threads import thread_count
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for
from smm._grouped.cpu_kernel import packing_pays
from smm._sparse.values import Values
from smm._spgemm.blockwise.kernels import block_sources, cpu_kernel, gpu_block_kernels
from smm._spgemm.blockwise.tasks import TaskBatch, TaskList
from smm._spgemm.factors import Factors

_WAVES, _SHARES_PER_THREAD = 4, 4


class BlockwiseProduct:
    """The tasks of one product, and on a GPU a kernel for each class of rows."""

    name = "blockwise"

    def __init__(
        self, queue: Queue, factors: Factors, tasks: TaskList, dtype: np.dtype[Any], keep: bool
    ) -> None:
        self._factors, self._tasks, self.result = factors, tasks, tasks.result
        if keep and tasks.length:  # A plan's first call compiles nothing.
            for source in block_sources(queue.device.target, dtype, factors):
                queue.device.load(source)

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex) -> Values:
        if not self._tasks.length:
            return Values.zeros(queue, self.result, a.dtype)
        c = Values.empty(queue, self.result, a.dtype)
        start = self._start_on_cpu if queue.device.is_host else self._start
        for batch in self._tasks.batches(queue):
            start(
                queue, batch, pairs=batch.pairs, depths=batch.depths, a=a.data, b=b.data, c=c.data,
                alpha=alpha,
            )  # fmt: skip
            del batch
        return c

    def _start_on_cpu(self, queue: Queue, batch: TaskBatch, **given: Any) -> None:
        result, inner, count = self.result, self._factors.a.columns, batch.tasks.shape[0]
        work = int(batch.pairs.shape[0] * inner.mean_size * result.elements) // len(result) // 8
        largest, parts = (result.rows.distinct[-1], result.columns.distinct[-1]), 1
        if packing_pays(*largest):  # The largest block may have much of the work.
            work = max(work, math.prod(largest) * inner.distinct[-1] // 8)
            if (threads := thread_count()) > 1:
                share = min(math.prod(largest) / result.elements, 1)
                parts = math.ceil(share * _SHARES_PER_THREAD * threads)
        source = cpu_kernel(queue.device.target, given["c"].dtype, self._factors)
        parallel_for(
            queue, lambda _: source, count * parts, work, task_list=batch.tasks, task_count=count,
            parts=parts, depth=inner.distinct[-1], **given,
        )  # fmt: skip

    def _start(self, queue: Queue, batch: TaskBatch, **given: Any) -> None:
        warps = _WAVES * queue.device.resident_warps
        kernels = gpu_block_kernels(queue.device.target, given["c"].dtype, self._factors)
        for rows, tallest, tasks in batch.shares:
            (kernel, source), count = kernels[rows], tasks.shape[0]
            # Few large blocks are shared by several warps; among many, one warp takes a whole one.
            warp_tiles = kernel.warp_tiles(tallest, self.result.columns.distinct[-1])
            parts = min(warp_tiles, ceil_div(warps, count))
            span = min(kernel.hiding.span, ceil_div(count, warps))
            grid = ceil_div(count, kernel.hiding.warps * span) * parts
            queue.launch(source, grid, runs=tasks, run_count=count, span=span, parts=parts, **given)
