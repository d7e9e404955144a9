"""The GPU's kernel for a batch. It takes any sizes and strides, and is quick for small matrices."""

import functools
from typing import Any, NamedTuple

import numpy as np

from smm._codegen.engines import WarpTile, usable_engines
from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.checks import BLAS_LETTERS
from smm._core.integers import ceil_div, round_up, split_evenly
from smm._stacks.problem import Triplet

LARGEST_TILE = 64

_PATCH = 4


class BatchConfig(NamedTuple):
    """The numbers of templates/batches/gpu.j2."""

    triplet: Triplet
    layouts: str
    """For a and for b: "N" or "T" if dense, and "n" or "t" with other strides."""
    axes: int
    rows: int
    columns: int
    depth: int
    down: int
    across: int
    group: int
    tile: WarpTile | None
    """With one, `down` and `across` count warps; else threads, which use multiply-adds."""

    def thread_blocks(self, count: int) -> int:
        tiles = ceil_div(self.triplet.m, self.rows) * ceil_div(self.triplet.n, self.columns)
        return ceil_div(count, self.group) * tiles


@functools.lru_cache(maxsize=1024)
def batch_kernel(
    target: Target, dtype: np.dtype[Any], triplet: Triplet, layouts: str, axes: int
) -> tuple[BatchConfig, Source]:
    (m, n, k), fitted = triplet, target.fitted
    warp_rows, warp_columns = fitted.batch_warp_tile
    room = min(fitted.batch_shared_bytes, target.shared_bytes) // dtype.itemsize
    side = LARGEST_TILE // 2 if dtype.itemsize == 16 else LARGEST_TILE
    rows, columns = (split_evenly(size, side)[1] for size in (m, n))
    engine, reals = usable_engines(dtype, target)[0], 2 if dtype.kind == "c" else 1
    if engine.name == "fma" or rows * columns * reals**2 <= fitted.largest_for_threads:
        down, across, tile = ceil_div(rows, _PATCH), ceil_div(columns, _PATCH), None
        group = max(fitted.batch_threads // (down * across), 1)
        threads = round_up(group * down * across, target.warp)
    else:
        down, tall = split_evenly(ceil_div(rows, engine.rows), warp_rows // engine.rows)
        across, wide = split_evenly(
            ceil_div(columns, engine.columns), warp_columns // engine.columns
        )
        tile, group, threads = WarpTile(engine, tall, wide), 1, down * across * target.warp

    def padded(height: int, width: int) -> int:  # `Tiles::SIZE` in the template
        return height * ((width + 3) // 8 * 8 + 4 if tile else width | 1) | 1

    def elements(depth: int) -> int:
        return group * max(padded(rows, depth) + padded(depth, columns), padded(rows, columns))

    deepest = next(depth for depth in range(LARGEST_TILE, 0, -1) if elements(depth) <= room)
    depth = split_evenly(k, deepest)[1]
    config = BatchConfig(triplet, layouts, axes, rows, columns, depth, down, across, group, tile)
    return config, render(
        "batches/gpu", f"smm_bmm_{BLAS_LETTERS[dtype.name]}_{triplet}_{digest(config)}", target,
        dtype=dtype, summed=engine.summed if tile else dtype, threads=threads, config=config,
        shared_bytes=elements(depth) * dtype.itemsize,
    )  # fmt: skip
