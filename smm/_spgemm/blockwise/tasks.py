"""A task for each block of A @ B, with the pairs of blocks that it sums, in the order to run them.

Block rows go by class of size, and within that by locality. They are split into *batches*, whose
pairs fit in memory, and into *groups*, whose blocks of A fit in the cache.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._grouped.sizes import Sizes
from smm._sparse.counting import Stops, Tally, add_up
from smm._sparse.ordering import ROWS, locality_order
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Search
from smm._spgemm import cost
from smm._spgemm.batches import BatchedLists, group_rows
from smm._spgemm.blockwise.rows import turns_of
from smm._spgemm.factors import Factors

TASK_WORDS = 3
"""The 64-bit words of a `Run` in the templates."""

MOST_GROUP_ROWS = 32
KEPT_PAIRS = 2**28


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
    """For a GPU."""


class TaskList(BatchedLists[TaskBatch]):
    """With `keep`, the batches are made once if they are not too long; else anew for each use.

    Without, that is so only below `most_kept` pairs. Kept batches do not refer to the factors.
    It finishes the search for its `result`, unless that pattern is given.
    """

    def __init__(
        self, tally: Tally, factors: Factors, outline: Search | Pattern, itemsize: int, keep: bool,
        most_kept: int = 0,
    ) -> None:  # fmt: skip
        queue, a, rows = tally.queue, factors.a, len(factors.a.rows)
        device, self._factors = queue.device, factors
        given = None if isinstance(outline, Search) else outline
        counts = outline.counts if isinstance(outline, Search) else self._bound(queue, outline)

        locality, self._group = None, 1
        if keep or cost.outgrows_cache(factors, itemsize):
            if keep or cost.order_pays(factors, given, ROWS):
                locality = locality_order(a, ROWS)
            fitting = group_rows(device, a.elements * itemsize // a.filled_rows)
            # A task's place takes a step for each row of its group, which short rows cannot repay.
            self._group = min(fitting, MOST_GROUP_ROWS, len(a) // a.filled_rows)
        self._turns = turns = turns_of(device, a.rows, locality)

        if isinstance(outline, Search) and not turns.order:
            self._starts, length = outline.starts, outline.weight
            self.result = outline.finish()
            self._task_edges = [0, len(self.result)]
        else:
            self._starts = queue.empty((2, rows + 1), np.int64)
            summary, stops = tally.take(4), Stops(turns.edges, tally.take(turns.edges.shape[0]))
            both = counts.view(0, 2, rows)
            add_up(queue, both, self._starts, summary, order=turns.order, stops=stops)
            self.result = outline.finish() if isinstance(outline, Search) else outline
            length, self._task_edges = tally.read(summary)[3], tally.read(stops.starts)
        pair_starts = self._starts.view(rows + 1, rows + 1)
        most = device.target.fitted.batch_products
        most_kept = (KEPT_PAIRS if keep else most_kept) * bool(length)
        self.is_kept = length < most_kept
        super().__init__(queue, rows, pair_starts, length, most, most_kept)
        if self.is_kept:
            del self._factors
        if len(self._batches) > 1:
            self._task_starts = queue.download(self._starts.view(0, rows + 1))

    def write(self, queue: Queue, first: int, end: int, length: int) -> TaskBatch:
        result, factors, turns = self.result, self._factors, self._turns
        is_whole = end - first == len(result.rows)
        low, high = (0, len(result)) if is_whole else self._task_starts[[first, end]].tolist()
        allocate = queue.scratch if is_whole and not self.is_kept else queue.empty
        tasks = allocate((high - low, TASK_WORDS), np.int64)
        pairs = allocate((length, 2), np.uint32)
        depths = allocate(length, np.uint16) if len(factors.a.columns.distinct) > 1 else None
        kernel = team_kernel(
            "spgemm/blockwise/list_pairs", filtered=factors.is_filtered, most_group=MOST_GROUP_ROWS
        )
        words = ceil_div(len(result.columns), 32)
        parallel_for(
            queue, kernel, end - first, 2 * length, scratch_bytes=8 * words, factors=factors,
            c=result, mask_words=words, order=turns.order, edges=turns.edges, group=self._group,
            starts=self._starts, row_count=len(result.rows), first_turn=first, end_turn=end,
            cursors=allocate(high - low, np.int32), task_list=tasks, pairs=pairs, depths=depths,
        )  # fmt: skip

        shares = [] if queue.device.is_host else self._shares(tasks, low, high)
        return TaskBatch(tasks, pairs, depths, shares)

    def _shares(self, tasks: Array, low: int, high: int) -> list[Share]:
        """Divide the tasks from number `low` up to `high` among the classes of rows."""
        classes, tallests = self._turns.classes, self._turns.tallest
        if len(classes) == 1:
            return [Share(classes[0], tallests[0], tasks)] * (low < high)
        edges = pairwise(min(max(each, low), high) - low for each in self._task_edges)
        return [
            Share(sizes, tallest, tasks.view(start * TASK_WORDS, stop - start, TASK_WORDS))
            for sizes, tallest, (start, stop) in zip(classes, tallests, edges, strict=True)
            if start < stop
        ]

    def _bound(self, queue: Queue, given: Pattern) -> Array:
        """Start to count each row's blocks, and the most pairs that those can have."""
        a, b, rows = self._factors.a, self._factors.b, len(given.rows)
        counts, kernel = queue.scratch((2, rows), np.int64), "spgemm/blockwise/bound_pairs"
        parallel_for(
            queue, team_kernel(kernel), rows, len(a), a=a, b=b, c=given, rows=rows, counts=counts
        )
        return counts
