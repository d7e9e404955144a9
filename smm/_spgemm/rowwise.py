"""The CPU's method for tiny blocks, whose pairs are multiplied sooner than they are listed."""

from typing import Any

import numpy as np

from smm._devices.device import Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm.factors import Factors


def rowwise_kernel(factors: Factors, dtype: np.dtype[Any], is_filtered: bool) -> TeamKernel:
    a, b = factors.a, factors.b
    heights, depths, widths = (
        "".join(map(str, x.distinct)) for x in (a.rows, a.columns, b.columns)
    )
    return team_kernel(
        "spgemm/rowwise", dtype, heights=heights, depths=depths, widths=widths,
        filtered=is_filtered, **factors.ops._asdict(),
    )  # fmt: skip


class RowwiseProduct:
    """A thread adds the products of a row to its blocks as it meets them, in the order of k."""

    name = "rowwise"

    def __init__(
        self, queue: Queue, factors: Factors, result: Pattern, dtype: np.dtype[Any]
    ) -> None:
        self._factors, self.result = factors, result
        self._kernel = rowwise_kernel(factors, dtype, factors.is_filtered)
        queue.device.load(self._kernel(queue.device.target))

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex) -> Values:
        c, factors = Values.empty(queue, self.result, a.dtype), self._factors
        parallel_for(
            queue, self._kernel, len(c.pattern.rows), 8 * factors.rough_products,
            scratch_bytes=4 * len(c.pattern.columns), column_count=len(c.pattern.columns),
            factors=factors, c=c.pattern, a_data=a.data, b_data=b.data, c_data=c.data, alpha=alpha,
        )  # fmt: skip
        return c
