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
_RING_PADDING_BYTES, _OFFSET_BYTES = 32, 8
_MOST_REGISTERS, _ADDRESS_REGISTERS, _MOST_STEPS = 255, 2, 4


@dataclass(frozen=True)
class SegmentConfig:
    """The numbers of templates/spmm/segments.j2. The tile is of y^T."""

    tile: WarpTile
    variants: tuple[int, ...]
    """The numbers of fragments of A that get their own code."""
    steps: int
    warps: int
    resident: int
    """The thread blocks on one multiprocessor."""
    loads_pairs: bool
    """Whether a lane loads two neighbours in a row of x at once."""
    prefetches: bool
    members: int
    """The most block rows in a band, or 0 without bands."""

    @property
    def fetches_lines(self) -> bool:
        """Whether neighbouring lanes fetch neighbours in x, which NVIDIA's fragments keep apart."""
        return self.members > 0 or (self.tile.engine.name == "mma" and self.tile.row_fragments > 1)

    @property
    def pitch(self) -> int:
        """Of the rows of x in a band's ring."""
        return self.tile.rows + _RING_PADDING_BYTES // self.tile.engine.stored.itemsize

    def shared_bytes(self, warp: int) -> int:
        """For bands, each warp has a ring, and the members' offsets for a block in each lane."""
        ring = self.steps * self.tile.engine.step * self.pitch * self.tile.engine.stored.itemsize
        return self.warps * (ring + warp * self.members * _OFFSET_BYTES) if self.members else 0

    @property
    def stored_tile(self) -> WarpTile:
        """The sums in the end. Where lanes lay along k, each then has one row of A."""
        tile, engine = self.tile, self.tile.engine
        if engine.name != "fma" or engine.step == 1:
            return tile
        lanes = replace(engine, columns=engine.columns * engine.step, step=1)
        return WarpTile(lanes, tile.row_fragments, 1)


def segment_config(
    target: Target, dtype: np.dtype[Any], op: str, rows: Axis, n: int, *, has_pairs: bool,
    members: int = 0,
) -> SegmentConfig:  # fmt: skip
    """`has_pairs` says that x is real, and that each row starts at a multiple of two elements."""
    shape, tile = target.fitted.dense_shape, _warp_tile(target, dtype, op, rows.distinct[-1], n)
    engine, each = tile.engine, tile.step_registers + _ADDRESS_REGISTERS
    fixed = tile.accumulator_registers + shape.other_registers

    def steps_in(registers: int) -> int:
        return min(_power_below(registers // each), target.warp // engine.step, _MOST_STEPS)

    registers = target.lane_registers(shape.warps)
    resident = max(registers // (fixed + steps_in(shape.loading_registers) * each), 1)
    steps = steps_in(min(registers // resident, _MOST_REGISTERS) - fixed)
    # A tensor core takes its time even for rows that do not exist.
    needed = {ceil_div((m - 1) % tile.columns + 1, engine.columns) for m in rows.distinct}
    variants = sorted({tile.column_fragments} | (needed if engine.name != "fma" else set()))
    return SegmentConfig(
        tile, tuple(variants), steps, shape.warps, resident,
        loads_pairs=has_pairs and tile.row_fragments > 1,
        prefetches=op == "N" and rows.distinct[0] >= shape.least_prefetched, members=members,
    )  # fmt: skip


def _warp_tile(target: Target, dtype: np.dtype[Any], op: str, tallest: int, n: int) -> WarpTile:
    shape, engine = target.fitted.dense_shape, usable_engines(dtype, target)[0]
    height = tallest if tallest <= shape.tallest else shape.tall_tile
    if n <= shape.few_columns:
        # Lanes also lie along A's rows, to spare registers or where those are side by side.
        across = ceil_div(n * height * engine.value_bytes // 4, shape.loading_registers)
        across = max(across, _power_above(height) // 4 if op != "N" else 1)
        across = _power_above(min(across, height))
        engine = Engine("fma", 1, across, target.warp // across, 1, dtype, engine.summed)
    _, tall = split_evenly(ceil_div(tallest, engine.columns), ceil_div(height, engine.columns))
    room = shape.accumulator_registers // WarpTile(engine, 1, tall).accumulator_registers
    wide = _power_above(ceil_div(min(n, shape.widest), engine.rows))
    return WarpTile(engine, min(wide, _power_below(room)), tall)


def _power_above(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _power_below(most: int) -> int:
    """Return the largest power of two within a bound, or 1."""
    return 1 << max(most, 1).bit_length() - 1


@functools.lru_cache(maxsize=256)
def segment_kernel(target: Target, op: str, config: SegmentConfig) -> Source:
    engine = config.tile.engine
    name = f"smm_spmm_{BLAS_LETTERS[engine.stored.name]}{op.lower()}_{digest(config)}"
    uses = ["prefetches"] * config.prefetches + ["shared", "copies"] * bool(config.members)
    return render(
        "spmm/segments", name, target, dtype=engine.stored, summed=engine.summed, op=op,
        threads=config.warps * target.warp, shared_bytes=config.shared_bytes(target.warp),
        config=config,
        primitives=warp_primitives(engine, "teams", "tickets", "pairs", *uses),
    )  # fmt: skip


@functools.cache
def light_kernel(target: Target, dtype: np.dtype[Any], op: str) -> Source:
    return render(
        "spmm/light_rows", f"smm_spmm_light_{BLAS_LETTERS[dtype.name]}{op.lower()}", target,
        dtype=dtype, summed=usable_engines(dtype, target)[0].summed, threads=_LIGHT_THREADS, op=op,
    )  # fmt: skip
