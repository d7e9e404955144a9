"""The direct GPU kernel: fragments come straight from global memory. Best for small blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from smm._codegen.engines import ENGINES, Engine, WarpTile, engines_for_shape, make_engine
from smm._codegen.targets import Target
from smm._core.integers import ceil_div, split_evenly
from smm._stacks.kernels.family import UnfitError, knob
from smm._stacks.kernels.gpu import CHUNKS, EXTENTS, DeviceParameters, TiledLayout, tiled_fields
from smm._stacks.problem import Problem

_REGISTERS = 208  # For sums and fragments; addresses and indices need the rest of a lane's 255.
_DEPTHS = (4, 8, 12, 16, 24, 32, 48, 64)
_BATCHES = (1, 2, 3, 4, 6, 8, 16)
_WIDEST_BLOCK = 64
_MOST_SHARED_BYTES = 48 * 1024
_LEAST_OUTBOX_ELEMENTS = 64  # Fewer are added sooner from the registers.


@dataclass(frozen=True)
class DirectLayout(TiledLayout):
    row_tiles: int
    column_tiles: int
    batch: int
    panels: int
    panel_steps: int
    whole_steps: int
    """The steps that lie inside k even in the last panel."""

    @property
    def traits(self) -> tuple[float, ...]:
        loading = self.batch * self.panel_steps * self.tile.step_registers
        return self.tile.engine.step, self.tile.sums, self.tiles, self.slices, self.panels, loading


@dataclass(frozen=True)
class Direct(DeviceParameters):
    """Sizes are upper limits: the layout splits a block evenly within them."""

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
    """Deterministic only: the warps that share a segment. They then make up the thread block."""
    warps: int = knob(1, 2, 4, 8, 16)
    """In a thread block."""

    def layout(self, problem: Problem, target: Target, *, outbox: bool = True) -> DirectLayout:
        m, n, k = problem.triplet
        engine = make_engine(self.engine, problem, target)
        tile, row_tiles, column_tiles = _split(m, n, engine, self.rows, self.columns)
        panels, steps = split_evenly(ceil_div(k, engine.step), self.depth // engine.step)
        batch = self.batch if panels == 1 else 1
        slices = self.slices if problem.deterministic else 1
        warps = slices if slices > 1 else self.warps

        registers = tile.sum_registers + batch * steps * tile.step_registers
        shared_bytes = (slices - 1) * tile.sums * target.warp * engine.value_bytes
        most_registers = min(_REGISTERS, target.lane_registers(warps) - 40)
        if registers > most_registers or shared_bytes > _MOST_SHARED_BYTES:
            raise UnfitError
        outbox_bytes = _outbox_bytes(problem, target, tile, warps) if outbox else 0
        shared_bytes += warps * outbox_bytes
        uses = {"loads": True, "pairs": problem.is_complex}
        uses |= {"shared": shared_bytes > 0, "adds": outbox_bytes > 0}
        primitives = (name for name, used in uses.items() if used)
        return DirectLayout(
            **tiled_fields(problem, target, tile, row_tiles, column_tiles, *primitives),
            warps=warps,
            shared_bytes=shared_bytes,
            outbox_bytes=outbox_bytes,
            slices=slices,
            row_tiles=row_tiles,
            column_tiles=column_tiles,
            batch=batch,
            panels=panels,
            panel_steps=steps,
            whole_steps=k // engine.step - (panels - 1) * steps,
        )

    def for_runs(self, mean_length: float) -> Self:
        """Runs that are too short to share would leave most slices idle."""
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
            for engine in engines_for_shape(problem, target)
            for extent, registers in ((32, 72), (32, 144), (16, 64))
        ]

    @classmethod
    def _guess(cls, problem: Problem, engine: Engine, extent: int, registers: int) -> Self:
        """Load as much at once as fits in so many registers."""
        m, n, k = problem.triplet
        rows, columns = extent, min(extent, 16) if engine.value_bytes == 16 else extent
        tile, _, _ = _split(m, n, engine, rows, columns)
        reach = min(registers, _REGISTERS - tile.sum_registers) // tile.step_registers * engine.step
        depth = max((depth for depth in _DEPTHS if depth <= reach), default=_DEPTHS[0])
        padded_k = ceil_div(k, engine.step) * engine.step
        batch = max((size for size in (2, 4, 8) if size * padded_k <= reach), default=1)
        slices = 4 if tile.sums <= 8 else 2 if tile.sums <= 18 else 1
        return cls(8, engine.name, rows, columns, depth, batch, slices, warps=4)


def _outbox_bytes(problem: Problem, target: Target, tile: WarpTile, warps: int) -> int:
    """Return the room for a tile at any alignment, if the copy engine should add it to c."""
    m, n, _ = problem.triplet
    elements = min(m, tile.rows) * n
    size = 16 * ceil_div(elements * problem.itemsize, 16) + 16
    can = target.has_bulk_copies and n <= tile.columns and warps * size <= _MOST_SHARED_BYTES
    return size if can and elements >= _LEAST_OUTBOX_ELEMENTS and not problem.deterministic else 0


def _split(m: int, n: int, engine: Engine, rows: int, columns: int) -> tuple[WarpTile, int, int]:
    if rows < engine.rows or columns < engine.columns:
        raise UnfitError
    down, row_fragments = split_evenly(ceil_div(m, engine.rows), rows // engine.rows)
    across, column_fragments = split_evenly(ceil_div(n, engine.columns), columns // engine.columns)
    return WarpTile(engine, row_fragments, column_fragments), down, across
