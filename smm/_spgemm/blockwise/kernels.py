"""The kernels that multiply block matrices block by block, for many sizes at once.

An axis with few distinct sizes gets code for each of them. Any other is served by a
few ranges of sizes, so that the number of kernels stays small.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smm._codegen.engines import Engine, WarpTile, usable_engines
from smm._codegen.fitted import LatencyHiding
from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.integers import ceil_div, split_evenly
from smm._core.limits import MAX_DIMENSION
from smm._sparse.axis import Axis

_MOST_EXACT_SIZES = 6
_LARGEST_TILE = 32
_MOST_BATCH = 8
_EVERY_PATCH = range(1, 65)
"""Larger sizes split into the same patches as these."""


class Sizes(NamedTuple):
    """The sizes along one dimension that one piece of code serves."""

    least: int
    most: int

    @property
    def exact(self) -> int | None:
        return self.least if self.least == self.most else None

    def __str__(self) -> str:
        return str(self.exact or f"{self.least} to {self.most}")


_RANGES = (Sizes(1, 8), Sizes(9, 16), Sizes(17, 24), Sizes(25, 32), Sizes(33, MAX_DIMENSION))


def size_classes(distinct: Sequence[int]) -> tuple[Sizes, ...]:
    """Return the classes, in ascending order, that cover an axis's ascending distinct sizes."""
    if len(distinct) <= _MOST_EXACT_SIZES:
        return tuple(Sizes(size, size) for size in distinct)
    return tuple(r for r in _RANGES if any(r.least <= size <= r.most for size in distinct))


@dataclass(frozen=True)
class Variant:
    """The code for one class of rows and one of columns."""

    columns: Sizes
    tile: WarpTile
    is_one_tile: bool
    whole_row_fragments: int
    """The fragments that lie inside every block, and so need no check."""
    whole_column_fragments: int
    batch: int
    steps: int


@dataclass(frozen=True)
class BlockKernel:
    """The GPU kernel for one class of block rows."""

    hiding: LatencyHiding
    rows: Sizes
    depths: Sizes
    variants: tuple[Variant, ...]

    def warp_tiles(self, m: int, n: int) -> int:
        """Return how many warp tiles cover a block."""
        tile = next(variant.tile for variant in self.variants if n <= variant.columns.most)
        return ceil_div(m, tile.rows) * ceil_div(n, tile.columns)


@functools.lru_cache(maxsize=256)
def gpu_block_kernel(
    target: Target, dtype: np.dtype[Any], rows: Sizes, columns: tuple[Sizes, ...], depths: Sizes
) -> tuple[BlockKernel, Source]:
    engine = usable_engines(dtype, target)[0]
    elements = (rows.most + columns[-1].most) * depths.most
    hiding = next(each for each in target.fitted.latency_hiding if elements <= each.most_elements)
    variants = tuple(_variant(engine, hiding, rows, each, depths) for each in columns)
    kernel = BlockKernel(hiding, rows, depths, variants)
    return kernel, render(
        "spgemm/blockwise/gpu", f"smm_spgemm_blockwise_{dtype}_rows{rows.most}_{digest(kernel)}",
        target, dtype=dtype, summed=engine.summed, threads=hiding.warps * target.warp,
        kernel=kernel, engine=engine,
    )  # fmt: skip


def largest_warp_tile(engine: Engine) -> tuple[int, int]:
    """Return the most rows and columns of a block that one warp sums at once."""
    return _LARGEST_TILE, _LARGEST_TILE // 2 if engine.value_bytes == 16 else _LARGEST_TILE


def _variant(
    engine: Engine, hiding: LatencyHiding, rows: Sizes, columns: Sizes, depths: Sizes
) -> Variant:
    tallest, widest = largest_warp_tile(engine)
    down, row_fragments = split_evenly(ceil_div(rows.most, engine.rows), tallest // engine.rows)
    across, column_fragments = split_evenly(
        ceil_div(columns.most, engine.columns), widest // engine.columns
    )
    tile = WarpTile(engine, row_fragments, column_fragments)
    at_once = max(1, hiding.loading_registers // tile.step_registers)
    k_tiles, steps = split_evenly(ceil_div(depths.most, engine.step), at_once)
    # Of several tiles, the last may be nearly empty.
    whole_rows, whole_columns = rows.least * (down == 1), columns.least * (across == 1)
    adjacent = tile.adjacent_columns
    return Variant(
        columns=columns,
        tile=tile,
        is_one_tile=down == across == 1,
        whole_row_fragments=whole_rows // engine.rows,
        whole_column_fragments=whole_columns // (adjacent * engine.columns) * adjacent,
        batch=1 if k_tiles > 1 else min(_MOST_BATCH, at_once // steps),
        steps=steps,
    )


def block_sources(
    target: Target, dtype: np.dtype[Any], rows: Axis, inner: Axis, columns: Axis
) -> list[Source]:
    """Return a product's kernels: on a GPU one for each class of rows, and on the CPU only one."""
    if target.platform == "c":
        return [
            _cpu_block_source(target, dtype, *map(size_classes, (rows.distinct, columns.distinct)))
        ]
    return [source for _, source in gpu_block_kernels(target, dtype, rows, inner, columns).values()]


def gpu_block_kernels(
    target: Target, dtype: np.dtype[Any], rows: Axis, inner: Axis, columns: Axis
) -> dict[Sizes, tuple[BlockKernel, Source]]:
    heights, depths, widths = (size_classes(axis.distinct) for axis in (rows, inner, columns))
    depth = Sizes(depths[0].least, depths[-1].most)
    return {each: gpu_block_kernel(target, dtype, each, widths, depth) for each in heights}


@functools.lru_cache(maxsize=256)
def _cpu_block_source(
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
    return render(
        "spgemm/blockwise/cpu", name, target, dtype=dtype, tallest=tallest, patches=listed
    )


def _parts(total: int, most: int) -> set[int]:
    """Return the sizes of the fewest even parts, which is how the CPU's kernel splits a block."""
    count = ceil_div(total, most)
    return {total // count, ceil_div(total, count)}
