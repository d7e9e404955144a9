"""The GPU's kernels. A few columns get multiply-adds along k, and more the fastest engine."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smm._codegen.engines import Engine, WarpTile, usable_engines
from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.checks import BLAS_LETTERS
from smm._core.integers import ceil_div, split_evenly
from smm._grouped.warp_tiles import warp_primitives
from smm._sparse.axis import Axis

_LIGHT_THREADS = 128


@dataclass(frozen=True)
class SegmentConfig:
    """The numbers of templates/spmm/segments.j2. The tile is of y^T."""

    tile: WarpTile
    variants: tuple[int, ...]
    """The numbers of fragments of A that get their own code."""
    steps: int
    loads_pairs: bool
    """Whether a lane loads two neighbours in a row of x at once."""
    warps: int
    resident: int
    """The thread blocks on one multiprocessor."""

    @property
    def stored_tile(self) -> WarpTile:
        """The sums in the end. Where lanes lay along k, each then has one row of A."""
        tile, engine = self.tile, self.tile.engine
        if engine.name != "fma" or engine.step == 1:
            return tile
        lanes = replace(engine, columns=engine.columns * engine.step, step=1)
        return WarpTile(lanes, tile.row_fragments, 1)


def segment_config(
    target: Target, dtype: np.dtype[Any], rows: Axis, n: int, *, has_pairs: bool
) -> SegmentConfig:
    """`has_pairs` says that x is real, and that each row starts at a multiple of two elements."""
    shape, engine = target.fitted.dense_shape, usable_engines(dtype, target)[0]
    tallest, words = rows.distinct[-1], engine.value_bytes // 4
    if n <= shape.few_columns:
        across = min(_power_of_two(tallest), shape.row_lanes)
        engine = Engine("fma", 1, across, target.warp // across, 1, dtype, engine.summed)
    height = min(tallest, shape.tallest if tallest <= shape.tallest else shape.tall_tile)
    _, tall = split_evenly(ceil_div(tallest, engine.columns), ceil_div(height, engine.columns))
    room = max(shape.accumulator_registers // (tall * engine.accumulators * words), 1)
    wide = min(
        _power_of_two(ceil_div(min(n, shape.widest), engine.rows)), _power_of_two(room + 1) // 2
    )
    tile = WarpTile(engine, wide, tall)
    steps = _power_of_two(max(shape.loading_registers // tile.step_registers, 1) + 1) // 2
    steps = min(steps, target.warp // engine.step)
    # A tensor core takes its time even for rows that do not exist.
    needed = {ceil_div((m - 1) % tile.columns + 1, engine.columns) for m in rows.distinct}
    variants = sorted({tall} | (needed if engine.name != "fma" else set()))
    registers = tile.accumulator_registers + steps * tile.step_registers + shape.other_registers
    resident = max(target.lane_registers(shape.warps) // registers, 1)
    loads_pairs = has_pairs and wide > 1
    return SegmentConfig(tile, tuple(variants), steps, loads_pairs, shape.warps, resident)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.lru_cache(maxsize=256)
def segment_kernel(target: Target, op: str, config: SegmentConfig) -> Source:
    engine = config.tile.engine
    name = f"smm_spmm_{BLAS_LETTERS[engine.stored.name]}{op.lower()}_{digest(config)}"
    return render(
        "spmm/segments", name, target, dtype=engine.stored, summed=engine.summed, op=op,
        threads=config.warps * target.warp, config=config,
        primitives=warp_primitives(engine, "teams", "tickets", "pairs"),
    )  # fmt: skip


@functools.cache
def light_kernel(target: Target, dtype: np.dtype[Any], op: str) -> Source:
    return render(
        "spmm/light_rows", f"smm_spmm_light_{BLAS_LETTERS[dtype.name]}{op.lower()}", target,
        dtype=dtype, summed=usable_engines(dtype, target)[0].summed, threads=_LIGHT_THREADS, op=op,
    )  # fmt: skip
