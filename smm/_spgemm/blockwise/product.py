"""The product by blocks: each block of the result has one owner, which sums and stores once."""

from typing import Any

import numpy as np

from smm._core.integers import ceil_div
from smm._devices.gpu import GpuBackend
from smm._devices.parallel import Teams, pointer_of
from smm._sparse.values import Values
from smm._spgemm.blockwise.kernels import Sizes, cpu_block_source, gpu_block_kernel, size_classes
from smm._spgemm.blockwise.tasks import TASK_WORDS, Batch, Schedule, Share

_WARPS_PER_MULTIPROCESSOR = 64


class BlockwiseProduct:
    """The compiled kernels for one schedule and dtype."""

    def __init__(self, schedule: Schedule, dtype: np.dtype[Any]) -> None:
        self.schedule, self._dtype, backend = schedule, dtype, schedule.result.backend
        self._inner = schedule.factors.a.columns
        self._kernels: dict[Sizes, Any] = {}
        if not schedule.product_count:
            return
        if not isinstance(backend, GpuBackend):
            self._source = cpu_block_source(backend.target, dtype.name)
            return
        columns, inner = (
            size_classes(schedule.result.columns.distinct),
            size_classes(self._inner.distinct),
        )
        depths = Sizes(inner[0].least, inner[-1].most)
        kernels = {
            rows: gpu_block_kernel(backend.target, dtype.name, rows, columns, depths)
            for rows in schedule.row_classes
        }
        backend.compile_ahead([source for _, source in kernels.values()])
        for rows, (kernel, source) in kernels.items():
            self._kernels[rows] = kernel, backend.load(source, f"PPPPPP{dtype.char}iii")

    def __call__(self, a: Values, b: Values, alpha: complex) -> Values:
        pattern = self.schedule.result
        if not self.schedule.product_count:
            return Values.zeros(pattern, self._dtype)
        c = Values.empty(pattern, self._dtype)
        if self._kernels:
            a = a.moved(a.pattern, a.pattern.offsets, transposes=True)
        for batch in self.schedule.batches():
            if self._kernels:
                for share in batch.shares:
                    self._launch(batch, share, a, b, c, alpha)
            else:
                self._run_on_threads(batch, a, b, c, alpha)
            del batch  # Before the next one is built.
        return c

    def _run_on_threads(
        self, batch: Batch, a: Values, b: Values, c: Values, alpha: complex
    ) -> None:
        depth = self._inner.distinct[-1]
        work = batch.product_count * depth * c.pattern.elements // len(c.pattern) // 8
        Teams(c.pattern.backend, len(batch.tasks), work).run_source(
            self._source, batch.tasks, batch.products, batch.depths, depth, a.data, b.data, c.data,
            float(alpha.real), float(alpha.imag),
        )  # fmt: skip

    def _launch(
        self, batch: Batch, share: Share, a: Values, b: Values, c: Values, alpha: complex
    ) -> None:
        backend, columns = c.pattern.backend, c.pattern.columns
        assert isinstance(backend, GpuBackend)
        kernel, function = self._kernels[share.rows]
        warps = backend.multiprocessors * _WARPS_PER_MULTIPROCESSOR
        # Few large blocks are shared by several warps; among many, one warp takes all its tiles.
        tiles = kernel.tiles(share.tallest, columns.distinct[-1])
        parts = min(tiles, ceil_div(4 * warps, share.tasks))
        span = min(kernel.pace.span, ceil_div(share.tasks, 4 * warps))
        blocks = ceil_div(share.tasks, kernel.pace.warps * span) * parts
        arrays = map(pointer_of, (batch.products, batch.depths, a.data, b.data, c.data))
        factor = complex(alpha) if self._dtype.kind == "c" else float(alpha.real)
        with backend.queue(None) as queue:
            queue.launch(
                function, blocks, kernel.pace.warps * backend.target.warp, 0,
                batch.tasks.pointer + share.first * 8 * TASK_WORDS, *arrays, factor,
                share.tasks, span, parts,
            )  # fmt: skip
