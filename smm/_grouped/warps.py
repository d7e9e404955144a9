"""The GPU kernel in which one warp owns a tile of a block of c."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from smm._codegen.engines import Engine, WarpTile, usable_engines
from smm._codegen.fitted import LatencyHiding
from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.integers import ceil_div, split_evenly
from smm._grouped.sizes import Sizes

_LARGEST_TILE = 32
_MOST_BATCH = 8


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
        "grouped/warps", f"smm_spgemm_blockwise_{dtype}_rows{rows.most}_{digest(kernel)}",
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
