"""op(A) times n columns on the CPU."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.checks import BLAS_LETTERS
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._grouped.cpu_kernel import LARGE, cpu_arithmetic, packing_pays
from smm._sparse.axis import Axis
from smm._spmm.rows import Rows

_MOST_SHARES, _LEAST_SHARE_WORK = 256, 2**16
_CUT_ROWS, _SLAB_COLUMNS = 128, 512
_LARGEST_UNROLLED = 32
_SMALL_ELEMENTS = 32 * 32
"""In the mean block. Up to here, a vector is better off with plain loops than with patches."""
_COLUMNS_PER_LOAD = 8
"""So many multiply-adds take as long as an element of A takes to arrive."""


class CpuProduct:
    """Threads claim shares that depend on the pattern alone, and so do the bits."""

    def __init__(self, queue: Queue, rows: Rows, dtype: np.dtype[Any], op: str, n: int) -> None:
        pattern, target = rows.pattern, queue.device.target
        self._work = (pattern.elements + pattern.rows.extent) * ceil_div(n, _COLUMNS_PER_LOAD)
        cuts = _cuts(rows, min(ceil_div(self._work, _LEAST_SHARE_WORK), _MOST_SHARES))
        shares, slabs = len(cuts) - 1, ceil_div(n, _SLAB_COLUMNS)
        if n == 1 and pattern.elements <= _SMALL_ELEMENTS * len(pattern):
            self._scratch_bytes, self._kernel = 0, team_kernel(
                "spmm/cpu_vector", dtype, op=op, only_height=_only_size(pattern.rows),
                only_width=_only_size(pattern.columns),
            )  # fmt: skip
        else:
            heights = pattern.rows.distinct
            if heights[-1] > _CUT_ROWS:
                heights = [*range(1, LARGE + 1)]
            widths = n // slabs, ceil_div(n, slabs)
            self._scratch_bytes, source = _columns_kernel(target, dtype, op, (*heights,), widths)
            self._kernel = lambda _: source
        queue.device.load(self._kernel(target))
        self._items = shares * slabs
        self._bound: dict[str, Any] = {
            "pattern": pattern,
            "n": n,
            "cuts": queue.device.upload(cuts),
        }
        self._bound |= {"shares": shares, "slabs": slabs, "blocks": len(pattern)}

    def __call__(
        self, queue: Queue, a: Array, x: Array, y: Array, alpha: complex, beta: complex
    ) -> None:
        parallel_for(
            queue, self._kernel, self._items, self._work, self._scratch_bytes, a=a, x=x, y=y,
            alpha=alpha, beta=beta, **self._bound,
        )  # fmt: skip


def _cuts(rows: Rows, shares: int) -> NDArray[np.int64]:
    """Return the block row, and the row within it, at which each share starts and the last ends."""
    axis = rows.pattern.rows
    before = rows.starts + axis.host_starts
    targets = before[-1] // shares * np.arange(shares)
    row = np.searchsorted(before, targets, "right") - 1
    top = (targets - before[row]) // ((before[row + 1] - before[row]) // axis.host_sizes[row])
    top -= top % _CUT_ROWS
    _, distinct = np.unique(axis.host_starts[row] + top, return_index=True)
    return np.stack([np.append(row[distinct], len(axis)), np.append(top[distinct], 0)], axis=1)


def _only_size(axis: Axis) -> int:
    """Return the one size of an axis if loops are to be unrolled for it, and else 0."""
    return axis.distinct[0] * (len(axis.distinct) == 1 and axis.distinct[0] <= _LARGEST_UNROLLED)


@functools.lru_cache(maxsize=256)
def _columns_kernel(
    target: Target, dtype: np.dtype[Any], op: str, heights: tuple[int, ...], widths: tuple[int, int]
) -> tuple[int, Source]:
    """Return a thread's workspace in bytes, and a kernel with the patches that these sizes need."""
    arithmetic = replace(
        cpu_arithmetic(target, dtype, op, heights=heights, widths=widths),
        packs=packing_pays(heights[-1], widths[-1]),
        has_thin_paths=widths[-1] == 1,
    )
    name = f"smm_spmm_{BLAS_LETTERS[dtype.name]}{op.lower()}_{digest(arithmetic)}"
    return arithmetic.workspace_bytes, render(
        "spmm/cpu_columns", name, target, dtype=dtype, op=op, arithmetic=arithmetic, only_height=0
    )
