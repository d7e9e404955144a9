"""The kernels of the CPU, and the numbers for the arithmetic that they share."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smm._codegen.rendering import digest, real_type, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._devices.cpu import CACHE_LINE
from smm._grouped.sizes import Sizes

_EVERY_PATCH = range(1, 65)
"""Larger sizes split into the same patches as these."""
_PANEL_BYTES = 24 * 1024
_MOST_DEPTH = 256
_PACKED_ROWS = 512
LARGE = 64
"""Blocks of c with so many rows and columns gain from packing."""


@dataclass(frozen=True)
class CpuArithmetic:
    """What templates/grouped/cpu_arithmetic.j2 needs. Get it from `cpu_arithmetic`."""

    dtype: np.dtype[Any]
    op_a: str
    op_b: str
    tallest: dict[int, list[int]]
    """For each width of vector, the rows of the tallest patch that is 1, 2, ... vectors wide."""
    patches: dict[int, list[tuple[int, int]]]
    """For each width of vector, the vectors and rows of the patches that get code."""
    packs: bool = True
    """Without it there is no workspace, and neither an op_b nor coefficients."""
    has_thin_paths: bool = True
    packed_rows: int = _PACKED_ROWS
    large: int = LARGE

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real(self) -> str:
        return real_type(self.dtype)

    @property
    def lanes(self) -> int:
        """The reals in the widest vector."""
        return max(self.tallest)

    @property
    def real_bytes(self) -> int:
        return self.dtype.itemsize // (2 if self.is_complex else 1)

    @property
    def packed_patch(self) -> tuple[int, int]:
        """The vectors and rows of the one patch of a large block: the widest but one."""
        heights = self.tallest[self.lanes]
        return len(heights) - 1, heights[-2]

    @property
    def depth(self) -> int:
        """The steps of k that are packed at once, so that a panel of b stays in the L1 cache."""
        row_bytes = self.packed_patch[0] * self.lanes * self.real_bytes
        return min(_PANEL_BYTES // row_bytes, _MOST_DEPTH)

    @property
    def workspace_bytes(self) -> int:
        """The widest panel of b, the packed rows of a with a gap after each, and room to align."""
        panel = self.depth * len(self.tallest[self.lanes]) * self.lanes * self.real_bytes
        pitch = self.depth * self.dtype.itemsize + CACHE_LINE
        return (panel + (self.packed_rows + self.packed_patch[1]) * pitch + CACHE_LINE) * self.packs


def cpu_arithmetic(
    target: Target, dtype: np.dtype[Any], op_a: str = "N", op_b: str = "N", *,
    heights: Sequence[int] = _EVERY_PATCH, widths: Sequence[int] = _EVERY_PATCH,
) -> CpuArithmetic:  # fmt: skip
    """Return the arithmetic for all blocks, or with only the patches for some m and n."""
    reals = 2 if dtype.kind == "c" else 1
    lanes = target.vector_bytes * reals // dtype.itemsize
    most = (8, 8, 8, 6) if target.vector_registers > 16 else (8, 6, 4)
    tallest = {lanes: [rows // reals for rows in most]}
    while (lanes := lanes // 2) >= reals:
        tallest[lanes] = [rows // reals for rows in most[: 2 if lanes > reals else 1]]
    patches: dict[int, set[tuple[int, int]]] = {lanes: set() for lanes in tallest}
    tiles = {rows for m in heights for rows in _parts(m, _PACKED_ROWS)}
    for m, n in itertools.product(tiles, widths):
        if not packing_pays(m, n):
            lanes = next(lanes for lanes in tallest if lanes <= n * reals)
            for vectors in _parts(ceil_div(n * reals, lanes), len(tallest[lanes])):
                patches[lanes] |= {(vectors, x) for x in _parts(m, tallest[lanes][vectors - 1])}
    listed = {x: sorted(shapes) for x, shapes in patches.items() if shapes or x == max(tallest)}
    return CpuArithmetic(dtype, op_a, op_b, tallest, listed)


@functools.lru_cache(maxsize=256)
def cpu_tasks_source(target: Target, dtype: np.dtype[Any], op_a: str, op_b: str) -> Source:
    """Return the kernel for tasks of all shapes."""
    arithmetic = cpu_arithmetic(target, dtype, op_a, op_b)
    return render(
        "grouped/cpu_tasks", f"smm_tasks_{dtype}_{op_a}{op_b}", target, dtype=dtype,
        shared_bytes=arithmetic.workspace_bytes, arithmetic=arithmetic,
    )  # fmt: skip


@functools.lru_cache(maxsize=256)
def cpu_block_kernel(
    target: Target, dtype: np.dtype[Any], heights: tuple[Sizes, ...], widths: tuple[Sizes, ...],
    packs: bool, op_a: str, op_b: str,
) -> Source:  # fmt: skip
    """Return the blockwise product's, with the patches that these sizes need. Ranges get all."""
    m, n = (
        [x.least for x in axis] if all(x.exact for x in axis) else _EVERY_PATCH
        for axis in (heights, widths)
    )
    arithmetic = cpu_arithmetic(target, dtype, op_a, op_b, heights=m, widths=n)
    arithmetic = replace(arithmetic, packs=packs or op_b != "N", has_thin_paths=False)
    only = [sizes[0] if len(sizes) == 1 else None for sizes in (m, n)]
    name = f"smm_spgemm_blockwise_{dtype}_{digest((arithmetic, only))}"
    return render(
        "grouped/cpu", name, target, dtype=dtype, shared_bytes=arithmetic.workspace_bytes,
        arithmetic=arithmetic, only=only,
    )  # fmt: skip


def packing_pays(m: int, n: int) -> bool:
    return min(m, n) >= LARGE


def _parts(total: int, most: int) -> set[int]:
    """Return the sizes of the fewest even parts, which is how the CPU's kernel splits a block."""
    count = ceil_div(total, most)
    return {total // count, ceil_div(total, count)}
