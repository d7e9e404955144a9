"""The products of A @ B, listed for each block of the result, in the order to compute them.

Block rows go by class of size, and within that by locality. They are cut into *batches*, whose
products fit in memory, and into *groups*, whose blocks of A fit in the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import SmmValueError
from smm._core.integers import ceil_div, starts_of
from smm._core.limits import MAX_INDEX
from smm._devices.parallel import Teams
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Factors
from smm._spgemm.blockwise.kernels import Sizes, size_classes

TASK_WORDS = 3
"""The 64-bit words of `struct Task` in the templates."""

GPU_CACHE_BYTES, CPU_CACHE_BYTES = 16 * 2**20, 2**19
"""For one group's blocks of A."""
MOST_GROUP_ROWS = 32
GPU_BATCH_PRODUCTS, CPU_BATCH_PRODUCTS, KEPT_PRODUCTS = 2**26, 2**23, 2**28


class Share(NamedTuple):
    """The tasks of one class of rows in a batch."""

    rows: Sizes
    tallest: int
    first: int
    tasks: int


@dataclass(frozen=True)
class Batch:
    """On the device: `struct Task`, `struct Product`, and each product's k if that varies."""

    tasks: Any
    products: Any
    depths: Any
    shares: list[Share]
    product_count: int


class Schedule:
    """With `keep`, the lists are made once if they are not too long; else anew for each use."""

    def __init__(self, factors: Factors, result: Pattern, itemsize: int, *, keep: bool) -> None:
        self.factors, self.result, backend = factors, result, result.backend
        self._counts = backend.ordered((len(result),), np.int32)
        row_products = backend.ordered((len(result.rows),), np.int64)
        self._run(len(result.rows), factors.rough_products, row_products, lists=False)

        # The host finds the order while the device counts.
        self.row_classes = size_classes(result.rows.distinct)
        classes = np.searchsorted([each.most for each in self.row_classes], result.rows.sizes)
        order = factors.a.rows_by_locality()
        self._rows = order[np.argsort(classes[order], kind="stable")]
        self._classes = classes[self._rows]
        cache_bytes = CPU_CACHE_BYTES if backend.is_host else GPU_CACHE_BYTES
        row_bytes = factors.a.elements * itemsize // factors.a.filled_rows
        self._group = min(max(cache_bytes // max(row_bytes, 1), 1), MOST_GROUP_ROWS)

        self._product_starts = starts_of(backend.download(row_products)[self._rows])
        self.product_count = int(self._product_starts[-1])
        self._kept = None
        if keep and self.product_count <= KEPT_PRODUCTS:
            self._kept = list(self._make_batches(KEPT_PRODUCTS))

    def batches(self) -> Iterator[Batch]:
        most = CPU_BATCH_PRODUCTS if self.result.backend.is_host else GPU_BATCH_PRODUCTS
        return self._make_batches(most) if self._kept is None else iter(self._kept)

    def _make_batches(self, most: int) -> Iterator[Batch]:
        starts, first = self._product_starts, 0
        if np.diff(starts).max(initial=0) > MAX_INDEX:
            raise SmmValueError(f"a block row has more than {MAX_INDEX:,} products; filter A and B")
        cursors = self.result.backend.ordered((len(self.result),), np.int32)
        while first < len(self._rows):
            end = max(first + 1, int(np.searchsorted(starts, starts[first] + most, "right")) - 1)
            yield self._make_batch(first, end, cursors)
            first = end

    def _make_batch(self, first: int, end: int, cursors: Any) -> Batch:
        """`cursors` is scratch, with a word for each block of the result. All batches share it."""
        result, inner, backend = self.result, self.factors.a.columns, self.result.backend
        rows, classes = self._rows[first:end], self._classes[first:end]
        task_starts = starts_of(np.diff(result.host_indptr)[rows])
        product_starts = self._product_starts[first : end + 1] - self._product_starts[first]
        bounds = np.searchsorted(classes, np.arange(len(self.row_classes) + 1))
        group_firsts, group_ends = _groups(bounds[classes], bounds[classes + 1], self._group)
        per_row = rows, group_firsts, group_ends, task_starts[group_firsts], product_starts[:-1]
        table = backend.upload(np.array(per_row, np.int32))

        count = int(product_starts[-1])
        shares = [
            Share(sizes, int(result.rows.sizes[rows[low:high]].max()), int(task_starts[low]), tasks)
            for sizes, (low, high) in zip(self.row_classes, pairwise(bounds), strict=True)
            if (tasks := int(task_starts[high] - task_starts[low]))
        ]
        batch = Batch(
            tasks=backend.ordered((int(task_starts[-1]), TASK_WORDS), np.int64),
            products=backend.ordered((count, 2), np.uint32),
            depths=backend.ordered((count,), np.uint16) if len(inner.distinct) > 1 else None,
            shares=shares,
            product_count=count,
        )
        self._run(
            len(rows), count, result.rows.device_sizes, result.columns.device_sizes,
            inner.device_sizes,
            *(backend.view(table, line * len(rows), rows.shape) for line in range(len(per_row))),
            cursors, batch.tasks, batch.products, batch.depths,
            lists=True,
        )  # fmt: skip
        return batch

    def _run(self, rows: int, work: int, *arguments: Any, lists: bool) -> None:
        factors, words = self.factors, ceil_div(len(self.result.columns), 32)
        teams = Teams(self.result.backend, rows, work, scratch_bytes=8 * words)
        on_host = {"most_group_rows": MOST_GROUP_ROWS} if self.result.backend.is_host else {}
        teams.run(
            "products", np.float64, *factors.arguments, *self.result.arguments, factors.cut,
            teams.scratch(), words, self._counts, *arguments, lists=lists, filtered=factors.cut > 0,
            **on_host,
        )  # fmt: skip


def _groups(
    firsts: NDArray[Any], ends: NDArray[Any], size: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the bounds of each row's group, given those of its class."""
    group_firsts = firsts + (np.arange(len(firsts)) - firsts) // size * size
    return group_firsts, np.minimum(group_firsts + size, ends)
