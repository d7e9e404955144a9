"""The kernel of the CPU."""

import functools
import itertools
from typing import Any

import numpy as np

from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._grouped.sizes import Sizes

_EVERY_PATCH = range(1, 65)
"""Larger sizes split into the same patches as these."""


@functools.lru_cache(maxsize=256)
def cpu_block_source(
    target: Target, dtype: np.dtype[Any], heights: tuple[Sizes, ...], widths: tuple[Sizes, ...]
) -> Source:
    """It has the patches that these sizes need. Ranges of sizes get them all."""
    reals = 2 if dtype.kind == "c" else 1
    lanes = target.vector_bytes * reals // dtype.itemsize
    # For each width of vector, the rows of the tallest patch that is 1, 2, ... vectors wide.
    most = (8, 8, 8, 6) if target.vector_registers > 16 else (8, 6, 4)
    tallest = {lanes: [rows // reals for rows in most]}
    while (lanes := lanes // 2) >= reals:
        tallest[lanes] = [rows // reals for rows in most[: 2 if lanes > reals else 1]]
    sizes = [
        [x.least for x in axis] if all(x.exact for x in axis) else _EVERY_PATCH
        for axis in (heights, widths)
    ]
    patches: dict[int, set[tuple[int, int]]] = {lanes: set() for lanes in tallest}
    for m, n in itertools.product(*sizes):
        lanes = next(lanes for lanes in tallest if lanes <= n * reals)
        for vectors in _parts(ceil_div(n * reals, lanes), len(tallest[lanes])):
            patches[lanes] |= {(vectors, rows) for rows in _parts(m, tallest[lanes][vectors - 1])}
    listed = {lanes: sorted(shapes) for lanes, shapes in patches.items() if shapes}
    name = f"smm_spgemm_blockwise_{dtype}_{digest(listed)}"
    return render("grouped/cpu", name, target, dtype=dtype, tallest=tallest, patches=listed)


def _parts(total: int, most: int) -> set[int]:
    """Return the sizes of the fewest even parts, which is how the CPU's kernel splits a block."""
    count = ceil_div(total, most)
    return {total // count, ceil_div(total, count)}
