"""A task for each block of A @ B, with the pairs of blocks that it sums, in the order to run them.

Block rows go by class of size, and within that by locality. They are split into *batches*, whose
pairs fit in memory, and into *groups*, whose blocks of A fit in the cache.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.integers import ceil_div, starts_of
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._grouped.sizes import Sizes, size_classes
from smm._sparse.ordering import ROWS, locality_order
from smm._sparse.pattern import Pattern
from smm._spgemm.batches import BatchedLists, group_rows
from smm._spgemm.factors import Factors

TASK_WORDS = 3
"""The 64-bit words of a `Run` in the templates."""

MOST_GROUP_ROWS = 32
KEPT_PAIRS = 2**28

_LEAST_ORDERED_BYTES = 2 * 2**20
"""Smaller factors stay in the cache in any order."""


class Share(NamedTuple):
    """The tasks of one class of rows in a batch."""

    rows: Sizes
    tallest: int
    tasks: Array


class TaskBatch(NamedTuple):
    tasks: Array
    pairs: Array
    depths: Array | None
    """Each pair's k, if that varies."""
    shares: list[Share]


class TaskList(BatchedLists[TaskBatch]):
    """With `keep`, the batches are made once if they are not too long; else anew for each use."""

    def __init__(
        self, queue: Queue, factors: Factors, result: Pattern, itemsize: int, keep: bool
    ) -> None:
        self._factors, self._result, device = factors, result, queue.device
        self._counts = queue.empty(len(result), np.int32)
        row_pairs = queue.empty(len(result.rows), np.int64)
        self._run(
            queue, "count_pairs", len(result.rows), factors.rough_products, row_pairs=row_pairs
        )

        # The host finds the order while the device counts.
        self.row_classes = size_classes(result.rows.distinct)
        classes = np.searchsorted([each.most for each in self.row_classes], result.rows.host_sizes)
        if keep or (factors.a.elements + factors.b.elements) * itemsize > _LEAST_ORDERED_BYTES:
            order = locality_order(factors.a, ROWS)
        else:
            order = np.arange(len(result.rows), dtype=np.int32)
        self._rows = order[np.argsort(classes[order], kind="stable")]
        self._classes = classes[self._rows]
        row_bytes = factors.a.elements * itemsize // factors.a.filled_rows
        self._group = min(group_rows(device, row_bytes), MOST_GROUP_ROWS)

        counts = queue.download(row_pairs)[self._rows, None]
        if counts.max(initial=0) > MAX_INDEX:
            raise SmmValueError(f"a block row has more than {MAX_INDEX:,} products; filter A and B")
        super().__init__(queue, counts, device.target.fitted.batch_products, KEPT_PAIRS * keep)

    def write(self, queue: Queue, first: int, end: int, bounds: NDArray[np.int32]) -> TaskBatch:
        result, pairs = self._result, int(bounds[-1])
        rows, classes = self._rows[first:end], self._classes[first:end]
        row_tasks = starts_of(np.diff(result.host_indptr)[rows])
        edges = np.searchsorted(classes, np.arange(len(self.row_classes) + 1))
        group_firsts = np.arange(len(rows)) - (np.arange(len(rows)) - edges[classes]) % self._group
        group_ends = np.minimum(group_firsts + self._group, edges[classes + 1])
        table = rows, group_firsts, group_ends, row_tasks[:-1], bounds[:-1]

        tasks = queue.empty((int(row_tasks[-1]), TASK_WORDS), np.int64)
        shares = [
            Share(
                sizes,
                int(result.rows.host_sizes[rows[low:high]].max()),
                tasks.view(int(row_tasks[low]) * TASK_WORDS, count, TASK_WORDS),
            )
            for sizes, (low, high) in zip(self.row_classes, pairwise(edges), strict=True)
            if (count := int(row_tasks[high] - row_tasks[low]))
        ]
        has_depths = len(self._factors.a.columns.distinct) > 1
        depths = queue.empty(pairs, np.uint16) if has_depths else None
        batch = TaskBatch(tasks, queue.empty((pairs, 2), np.uint32), depths, shares)
        self._run(
            queue, "list_pairs", len(rows), pairs, task_list=tasks, pairs=batch.pairs,
            rows=queue.device.upload(np.stack(table, axis=1, dtype=np.int32, casting="unsafe")),
            depths=depths, cursors=queue.empty(tasks.shape[0], np.int32),
        )  # fmt: skip
        return batch

    def _run(self, queue: Queue, template: str, rows: int, work: int, /, **given: Any) -> None:
        factors, words = self._factors, ceil_div(len(self._result.columns), 32)
        kernel = team_kernel(
            f"spgemm/blockwise/{template}", filtered=factors.is_filtered, group=MOST_GROUP_ROWS
        )
        parallel_for(
            queue, kernel, rows, work, scratch_bytes=8 * words, factors=factors, c=self._result,
            mask_words=words, counts=self._counts, **given,
        )  # fmt: skip
