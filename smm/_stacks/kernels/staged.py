"""The staged GPU kernel: warps share panels in shared memory. It serves blocks of any size."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple, Self

from smm._codegen.engines import (
    ENGINES,
    Engine,
    WarpTile,
    engines_for_shape,
    fma_rivals_mma,
    make_engine,
)
from smm._codegen.targets import Target
from smm._core.errors import UnfitError
from smm._core.integers import ceil_div, split_evenly
from smm._stacks.kernels.family import Kernel, KernelConfig, knob
from smm._stacks.kernels.gpu import CHUNKS, EXTENTS, GpuParameters, WarpTileConfig, warp_tile_fields
from smm._stacks.problem import Problem

_WARP_COUNTS = (1, 2, 3, 4, 5, 6, 8, 9)
_DEPTHS = (4, 8, 12, 16, 24, 32, 48, 64, 80)
_SPARE_REGISTERS = 36
_MOST_THREADS = 512
_SMALL_STAGE_BYTES = 4096
_MOST_COPIES = 96  # By one thread for one stage. They are unrolled.

# The 64 KiB of an AMD compute unit should hold two thread blocks, and two warps for each scheduler.
_HIP_WARPS, _HIP_RESIDENT_WARPS = 4, 8


@dataclass(frozen=True)
class Panel:
    """One operand's part of a stage: `lines` of `width` elements that are adjacent as stored."""

    k_along_lines: bool
    lines: int
    width: int
    whole_lines: int
    """What exists even in the last panel along each direction, and so needs no check."""
    whole_width: int
    kept_lines: int
    """With the lines beyond the block's edge, which are read but never copied."""
    pitch: int
    stored_pitch: int
    widest_copy: int

    @property
    def elements(self) -> int:
        return self.kept_lines * self.pitch

    def share(self, threads: int) -> int:
        """Return the most elements that one thread relays."""
        across = min(self.width, threads)
        return ceil_div(self.lines, threads // across) * ceil_div(self.width, across)


@dataclass(frozen=True)
class StagedConfig(WarpTileConfig):
    warps_down: int
    warps_across: int
    row_parts: int
    column_parts: int
    depth: int
    last_depth: int
    stages: int
    a_panel: Panel
    b_panel: Panel
    k_tiles: int = field(repr=False)
    """Along k. It follows from the depth."""
    relays: bool = field(repr=False)
    """Whether panels wait in registers, for want of asynchronous copies. Two stages then do."""

    @property
    def traits(self) -> tuple[float, ...]:
        parts = self.row_parts * self.column_parts
        return (
            self.tile.engine.step,
            self.tile.accumulators,
            self.warps,
            parts**2,
            self.stages,
            self.k_tiles,
        )


class _Cover(NamedTuple):
    """How m or n is covered: by thread blocks, their warps, and each warp's fragments."""

    parts: int
    warps: int
    fragments: int


@dataclass(frozen=True)
class Staged(GpuParameters):
    """Sizes are upper limits: the kernel splits a block evenly within them."""

    family = "staged"

    chunk: int = knob(*CHUNKS)
    engine: str = knob(*ENGINES)
    rows: int = knob(*EXTENTS)
    """Of a warp's tile."""
    columns: int = knob(*EXTENTS)
    warps_down: int = knob(*_WARP_COUNTS)
    warps_across: int = knob(*_WARP_COUNTS)
    depth: int = knob(*_DEPTHS)
    """How much of k a stage holds."""
    stages: int = knob(2, 3, 4, 6)

    def config(self, problem: Problem, target: Target) -> StagedConfig:
        m, n, k = problem.triplet
        engine = make_engine(self.engine, problem.numpy_dtype, target)
        down = _cover(m, engine.rows, self.rows, self.warps_down)
        across = _cover(n, engine.columns, self.columns, self.warps_across)
        tile = WarpTile(engine, down.fragments, across.fragments)
        warps = down.warps * across.warps
        k_tiles, quads = split_evenly(ceil_div(k, 4), self.depth // 4)
        depth = 4 * quads

        rows, columns = down.warps * tile.rows, across.warps * tile.columns
        a_panel = _panel(problem, engine, problem.op_a == "N", m, rows, depth)
        b_panel = _panel(problem, engine, problem.op_b != "N", n, columns, depth)
        relays = target.platform == "hip"
        stages, threads = 2 if relays else self.stages, warps * target.warp
        relayed = relays * (a_panel.share(threads) + b_panel.share(threads)) * problem.itemsize // 4
        shared_bytes = stages * (a_panel.elements + b_panel.elements) * problem.itemsize
        if (
            threads > _MOST_THREADS
            or relayed > _registers_left(target, tile, ceil_div(warps, 4))
            or shared_bytes > target.shared_bytes
            or (rows + columns) * depth > _MOST_COPIES * threads
        ):
            raise UnfitError
        grid = down.parts * down.warps, across.parts * across.warps
        return StagedConfig(
            **warp_tile_fields(problem, target, tile, *grid, "shared", *["copies"] * (not relays)),
            warps=warps,
            shared_bytes=shared_bytes,
            split_k=1,
            warps_down=down.warps,
            warps_across=across.warps,
            row_parts=down.parts,
            column_parts=across.parts,
            depth=depth,
            last_depth=ceil_div(k - (k_tiles - 1) * depth, engine.step) * engine.step,
            stages=stages,
            a_panel=a_panel,
            b_panel=b_panel,
            k_tiles=k_tiles,
            relays=relays,
        )

    @classmethod
    def guesses(cls, problem: Problem, target: Target) -> Sequence[Self]:
        engine, *rivals = engines_for_shape(*problem.triplet, problem.numpy_dtype, target)
        first, *others = cls._tilings(problem, target, engine)
        if fma_rivals_mma(problem.numpy_dtype, target):  # Else the tuner may step to the rivals.
            others += cls._tilings(problem, target, rivals[0])[:1]
        found = list(islice(first._pipelines(problem, target), 3))
        for other in others:
            found += islice(other._pipelines(problem, target), 1)
        return found

    @classmethod
    def _tilings(cls, problem: Problem, target: Target, engine: Engine) -> list[Self]:
        """Return the cheapest ways to cover a block, each with another number of warps."""
        m, n, _ = problem.triplet
        covers_across = list(_covers(n, engine.columns))
        best: dict[int, tuple[float, int, int, int, int]] = {}
        warp_cost = functools.cache(functools.partial(_warp_cost, problem, target, engine))
        for rows, down in _covers(m, engine.rows):
            for columns, across in covers_across:
                warps = down.warps * across.warps
                if warps * target.warp > _MOST_THREADS:
                    continue
                if costs := warp_cost(down.fragments, across.fragments, ceil_div(warps, 4)):
                    own, crowding = costs
                    # A multiprocessor's cycles for four steps along k of one entry.
                    extent = down.warps * down.fragments * engine.rows
                    extent += across.warps * across.fragments * engine.columns
                    cycles = warps * own + extent * problem.itemsize / 8
                    cost = down.parts * across.parts * cycles * crowding
                    if target.platform == "hip":
                        cost *= max(1, _HIP_WARPS / warps)
                    choice = cost, rows, columns, down.warps, across.warps
                    best[warps] = min(best.get(warps, choice), choice)
        return [cls(16, engine.name, *choice[1:], 16, 3) for choice in sorted(best.values())[:4]]

    def _pipelines(self, problem: Problem, target: Target) -> Iterator[Self]:
        """Yield the depths and stages that fit this tiling, the usual winners first."""
        m, n, k = problem.triplet
        # A stage that holds all of k reads each block in one piece, which memory serves best.
        whole = [(_DEPTHS[-1], 2), (_DEPTHS[-1], 3)] if k <= _DEPTHS[-1] else []
        if (m + n) * k * problem.itemsize <= _SMALL_STAGE_BYTES:
            whole.reverse()
        choices = (*whole, (32, 2), (16, 3), (48, 2), (16, 2), (8, 3), (8, 2), (4, 2))
        room = target.shared_bytes
        if target.platform == "hip":
            choices = tuple((depth, 2) for depth in _DEPTHS[::-1])
            warps = min(self.warps_down * self.warps_across, _HIP_WARPS)
            room = room * warps // _HIP_RESIDENT_WARPS
        seen: set[KernelConfig] = set()
        for depth, stages in choices:
            setting = replace(self, depth=depth, stages=stages)
            kernel = Kernel.if_fit(problem, target, setting)
            if not kernel or kernel.config in seen:
                continue
            if kernel.config.geometry["shared_bytes"] <= room or depth == _DEPTHS[0]:
                seen.add(kernel.config)
                yield setting


def _cover(size: int, fragment: int, most_extent: int, most_warps: int) -> _Cover:
    if most_extent < fragment:
        raise UnfitError
    total, most_fragments = ceil_div(size, fragment), most_extent // fragment
    _, in_part = split_evenly(total, most_fragments * most_warps)
    warps, fragments = split_evenly(in_part, most_fragments)
    return _Cover(ceil_div(total, warps * fragments), warps, fragments)


def _covers(size: int, fragment: int) -> Iterator[tuple[int, _Cover]]:
    """Yield each different cover with a part of sensible size, and the extent that gives it."""
    seen = set()
    for extent in (each for each in EXTENTS if each >= fragment):
        for warps in _WARP_COUNTS:
            cover = _cover(size, fragment, extent, warps)
            covered = cover.warps * cover.fragments * fragment
            if cover not in seen and cover.warps == warps and min(size, 32) <= covered <= 160:
                seen.add(cover)
                yield extent, cover


def _registers_left(target: Target, tile: WarpTile, warps_per_scheduler: int) -> int:
    # Each of a multiprocessor's four schedulers has a quarter of its registers.
    available = min(255, target.lane_registers(4 * warps_per_scheduler))
    return available - tile.accumulator_registers - 2 * tile.step_registers - _SPARE_REGISTERS


def _warp_cost(
    problem: Problem,
    target: Target,
    engine: Engine,
    down: int,
    across: int,
    warps_per_scheduler: int,
) -> tuple[float, float] | None:
    """Return the cycles of a warp with so many fragments and a penalty, or None if unfit."""
    tile = WarpTile(engine, down, across)
    if _registers_left(target, tile, warps_per_scheduler) < 0:
        return None
    rows = ceil_div(tile.rows, 16) * 16 if engine.pairs_rows else tile.rows
    arithmetic = rows * tile.columns / 32 * (4 if problem.is_complex else 1) * engine.slowness
    reads = (tile.rows + tile.columns) * problem.itemsize / 32
    # Big tiles leave few warps on a multiprocessor, to hide each other's waits.
    return arithmetic + reads / 2, 1 + max(0, tile.accumulator_registers - 64) / 256


def _panel(
    problem: Problem, engine: Engine, k_along_lines: bool, size: int, extent: int, depth: int
) -> Panel:
    """Lay out `extent` of an operand's `size` rows or columns, `depth` along k."""
    itemsize, k, copied = problem.itemsize, problem.triplet.k, min(size, extent)
    along_k = 1 if k_along_lines else -1
    lines, width = (copied, depth)[::along_k]
    whole_lines, whole_width = (size % extent or extent, k % depth or depth)[::along_k]
    kept_lines, kept_width = (extent, depth)[::along_k]
    stored_pitch = k if k_along_lines else size

    # An odd multiple of what a warp reads from one line puts the lines it reads in different banks.
    units = {"mma": 4 * itemsize if k_along_lines else 32, "fma": 16}
    unit = units.get(engine.name, itemsize) // itemsize
    pitch = (ceil_div(kept_width, unit) | 1) * unit
    copy_bytes = next(each for each in (16, 8, 4) if stored_pitch * itemsize % each == 0)
    return Panel(
        k_along_lines=k_along_lines,
        lines=lines,
        width=width,
        whole_lines=whole_lines,
        whole_width=whole_width,
        kept_lines=kept_lines,
        pitch=pitch,
        stored_pitch=stored_pitch,
        widest_copy=copy_bytes // itemsize,
    )
