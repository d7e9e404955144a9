"""A GPU's method for uneven patterns, in which no step takes a row at a time.

All pairs of blocks are numbered, and a lane takes each. A sort of their blocks in the result gives
its pattern. They then become tasks for the grouped GEMM, which spreads even one long sum evenly.
"""

from functools import partial, reduce
from typing import Any

import numpy as np

from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._grouped import gpu
from smm._grouped.problem import TaskProblem
from smm._grouped.tasks import FIELDS
from smm._sparse.counting import Tally, add_up
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import pattern_of_keys, union_pattern
from smm._sparse.values import Values
from smm._spgemm.factors import Factors
from smm._stacks.launch import StackLaunch
from smm._stacks.sorting import ascending_order

BATCH_PAIRS = 2**24


def sorted_kernel(step: str, is_filtered: bool, is_halved: bool) -> TeamKernel:
    return team_kernel(f"spgemm/sorted/{step}", filtered=is_filtered, halved=is_halved)


class SortedProduct:
    """With `keep`, one batch of tasks is prepared once. Several are prepared anew for each use."""

    name = "sorted"

    def __init__(
        self, tally: Tally, factors: Factors, given: Pattern | None, dtype: np.dtype[Any],
        keep: bool,
    ) -> None:  # fmt: skip
        queue, a = tally.queue, factors.a
        self._factors, self._given, self._dtype = factors, given, dtype
        self._starts, summary = queue.empty(len(a) + 1, np.int64), tally.take(3)
        counts = queue.scratch((1, len(a)), np.int64)
        self._run(queue, "count_pairs", range(len(a)), counts=counts)
        add_up(queue, counts, self._starts, summary)
        pairs = range(tally.read(summary)[2])
        self._batches = [pairs[first:][:BATCH_PAIRS] for first in pairs[::BATCH_PAIRS]]

        self.result = self._find_pattern(queue) if given is None else given
        is_kept = keep and len(self._batches) == 1 and self.result
        self._kept = [self._prepare(queue, pairs, keep=True)] if is_kept else None

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex) -> Values:
        if not (self._batches and self.result):
            return Values.zeros(queue, self.result, a.dtype)
        c = Values.empty(queue, self.result, a.dtype)
        launches = self._kept or (self._prepare(queue, each, keep=False) for each in self._batches)
        beta = 0
        for launch in launches:
            launch(queue, a.data, b.data, c.data, alpha, beta)
            beta = 1
            del launch
        return c

    def _find_pattern(self, queue: Queue) -> Pattern:
        if not self._batches:
            return Pattern.empty(queue.device, self._factors.a.rows, self._factors.b.columns)
        found = (self._blocks_of(queue, batch) for batch in self._batches)
        return reduce(partial(union_pattern, queue), found)

    def _blocks_of(self, queue: Queue, batch: range) -> Pattern:
        rows, columns = self._factors.a.rows, self._factors.b.columns
        keys, beyond = queue.scratch(len(batch), np.int64), len(rows) * len(columns)
        self._run(queue, "key_pairs", batch, keys=keys, across=len(columns), beyond=beyond)
        return pattern_of_keys(queue, rows, columns, keys, ascending_order(queue, keys, beyond))

    def _prepare(self, queue: Queue, batch: range, *, keep: bool) -> StackLaunch:
        tasks, factors = queue.scratch((len(batch), FIELDS), np.int64), self._factors
        self._run(queue, "write_tasks", batch, c=self.result, table=tasks)
        lengths = factors.a.elements, factors.b.elements, self.result.elements
        launch = gpu.prepare(
            queue, TaskProblem(self._dtype, *factors.ops), tasks, None, lengths, deterministic=True,
            check=not queue.is_capturing, keep=keep,
        )  # fmt: skip
        assert launch
        return launch

    def _run(self, queue: Queue, step: str, numbers: range, **given: Any) -> None:
        factors, count = self._factors, len(numbers)
        kernel = sorted_kernel(step, factors.is_filtered, factors.is_halved)
        warp = queue.device.target.warp
        parallel_for(
            queue, kernel, ceil_div(count, warp), count, factors=factors, given=self._given,
            starts=self._starts, blocks=len(factors.a), first=numbers.start, count=count, **given,
        )  # fmt: skip
