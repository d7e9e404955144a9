"""The direct GPU kernel: fragments come straight from global memory. Best for small blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from smm._codegen.engines import ENGINES, Engine, WarpTile, engines_for_shape, make_engine
from smm._codegen.targets import Target
from smm._core.errors import UnfitError
from smm._core.integers import ceil_div, split_evenly
from smm._stacks.kernels.family import knob
from smm._stacks.kernels.gpu import CHUNKS, EXTENTS, GpuParameters, WarpTileConfig, warp_tile_fields
from smm._stacks.problem import Problem

_REGISTERS = 208  # For sums and fragments; addresses and indices need the rest of a lane's 255.
_DEPTHS = (4, 8, 12, 16, 24, 32, 48, 64)
_BATCHES = (1, 2, 3, 4, 6, 8, 16)
_WIDEST_BLOCK = 64
_MOST_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class DirectConfig(WarpTileConfig):
    row_tiles: int
    column_tiles: int
    batch: int
    k_tiles: int
    k_tile_steps: int
    whole_steps: int
    """The steps that lie inside k even in the last k-tile."""

    @property
    def traits(self) -> tuple[float, ...]:
        loading = self.batch * self.k_tile_steps * self.tile.step_registers
        return (
            self.tile.engine.step,
            self.tile.accumulators,
            self.warp_tiles,
            self.split_k,
            self.k_tiles,
            loading,
        )


@dataclass(frozen=True)
class Direct(GpuParameters):
    """Sizes are upper limits: the kernel splits a block evenly within them."""

    family = "direct"

    chunk: int = knob(*CHUNKS)
    engine: str = knob(*ENGINES)
    rows: int = knob(*EXTENTS[:6])
    """Of a warp's tile."""
    columns: int = knob(*EXTENTS[:6])
    depth: int = knob(*_DEPTHS)
    """How much of k is loaded at once."""
    batch: int = knob(*_BATCHES)
    """How many entries are loaded at once, if `depth` covers k."""
    slices: int = knob(1, 2, 4, 8)
    """The split-K factor, if deterministic: the warps of a thread block that share a segment."""
    warps: int = knob(1, 2, 4, 8, 16)
    """In a thread block."""

    def config(self, problem: Problem, target: Target, *, stages_adds: bool = True) -> DirectConfig:
        m, n, k = problem.triplet
        engine = make_engine(self.engine, problem.numpy_dtype, target)
        tile, row_tiles, column_tiles = _split(m, n, engine, self.rows, self.columns)
        k_tiles, steps = split_evenly(ceil_div(k, engine.step), self.depth // engine.step)
        batch = self.batch if k_tiles == 1 else 1
        split_k = self.slices if problem.deterministic else 1
        warps = split_k if split_k > 1 else self.warps

        registers = tile.accumulator_registers + batch * steps * tile.step_registers
        shared_bytes = (split_k - 1) * tile.accumulators * target.warp * engine.value_bytes
        most_registers = min(_REGISTERS, target.lane_registers(warps) - 40)
        if registers > most_registers or shared_bytes > _MOST_SHARED_BYTES:
            raise UnfitError
        staging_bytes = _staging_bytes(problem, target, tile, warps) if stages_adds else 0
        shared_bytes += warps * staging_bytes
        uses = {"loads": True, "pairs": problem.is_complex}
        uses |= {"shared": shared_bytes > 0, "adds": staging_bytes > 0}
        primitives = (name for name, used in uses.items() if used)
        return DirectConfig(
            **warp_tile_fields(problem, target, tile, row_tiles, column_tiles, *primitives),
            warps=warps,
            shared_bytes=shared_bytes,
            staging_bytes=staging_bytes,
            split_k=split_k,
            row_tiles=row_tiles,
            column_tiles=column_tiles,
            batch=batch,
            k_tiles=k_tiles,
            k_tile_steps=steps,
            whole_steps=k // engine.step - (k_tiles - 1) * steps,
        )

    def for_runs(self, mean_length: float) -> Self:
        """Runs that are too short to share would leave most of the warps idle."""
        if self.slices > 1 and mean_length < self.slices:
            return replace(self, slices=self.slices // 2, warps=4).for_runs(mean_length)
        return self

    @classmethod
    def guesses(cls, problem: Problem, target: Target) -> Sequence[Self]:
        m, n, _ = problem.triplet
        if min(m, n) > _WIDEST_BLOCK // 2 and max(m, n) > _WIDEST_BLOCK:
            return []
        return [
            cls._guess(problem, engine, extent, registers)
            for engine in engines_for_shape(*problem.triplet, problem.numpy_dtype, target)
            for extent, registers in ((32, 72), (32, 144), (16, 64))
        ]

    @classmethod
    def _guess(cls, problem: Problem, engine: Engine, extent: int, registers: int) -> Self:
        """Load as much at once as fits in so many registers."""
        m, n, k = problem.triplet
        rows, columns = extent, min(extent, 16) if engine.value_bytes == 16 else extent
        tile, _, _ = _split(m, n, engine, rows, columns)
        reach = (
            min(registers, _REGISTERS - tile.accumulator_registers)
            // tile.step_registers
            * engine.step
        )
        depth = max((depth for depth in _DEPTHS if depth <= reach), default=_DEPTHS[0])
        padded_k = ceil_div(k, engine.step) * engine.step
        batch = max((size for size in (2, 4, 8) if size * padded_k <= reach), default=1)
        split_k = 4 if tile.accumulators <= 8 else 2 if tile.accumulators <= 18 else 1
        return cls(8, engine.name, rows, columns, depth, batch, split_k, warps=4)


def _staging_bytes(problem: Problem, target: Target, tile: WarpTile, warps: int) -> int:
    """Return the room for a tile at any alignment, if TMA should add it to c."""
    m, n, _ = problem.triplet
    elements, size = min(m, tile.rows) * n, tile.staging_bytes(m, n)
    can = target.has_tma and n <= tile.columns and warps * size <= _MOST_SHARED_BYTES
    pays = elements >= target.fitted.least_bulk_add and not problem.deterministic
    return size if can and pays else 0


def _split(m: int, n: int, engine: Engine, rows: int, columns: int) -> tuple[WarpTile, int, int]:
    if rows < engine.rows or columns < engine.columns:
        raise UnfitError
    down, row_fragments = split_evenly(ceil_div(m, engine.rows), rows // engine.rows)
    across, column_fragments = split_evenly(ceil_div(n, engine.columns), columns // engine.columns)
    return WarpTile(engine, row_fragments, column_fragments), down, across
