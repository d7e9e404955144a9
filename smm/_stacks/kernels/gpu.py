"""What the GPU kernel families share: launch geometry, and the size of a task."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smm._codegen.engines import WarpTile
from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._stacks.kernels.family import KernelConfig, Parameters
from smm._stacks.problem import Problem

CHUNKS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
EXTENTS = (8, 16, 24, 32, 40, 48, 56, 64, 72, 80)


@dataclass(frozen=True)
class GpuConfig(KernelConfig):
    """What a launch on a GPU must know of a kernel."""

    warp: int
    warps: int
    """In one thread block."""
    shared_bytes: int
    warp_tiles: int
    """The warps that cover one block of c."""
    split_k: int
    """The warps that share the entries of one warp tile."""
    summed: np.dtype[Any]
    primitives: tuple[str, ...]

    @property
    def threads(self) -> int:
        return self.warps * self.warp

    @property
    def warps_per_task(self) -> int:
        return self.warp_tiles * self.split_k

    @property
    def geometry(self) -> dict[str, int]:
        names = "threads", "warps", "warps_per_task", "shared_bytes"
        return {name: getattr(self, name) for name in names} | {"tiles": self.warp_tiles}

    @property
    def rendering(self) -> dict[str, Any]:
        return {"summed": self.summed, "threads": self.threads, "shared_bytes": self.shared_bytes}

    def thread_blocks(self, tasks: int) -> int:
        return ceil_div(tasks * self.warps_per_task, self.warps)

    def wave(self, resident_blocks: int) -> int:
        """Return how many tasks run at once."""
        return resident_blocks * self.warps // self.warps_per_task

    def fill_waves(self, entries: int, chunk: int, resident_blocks: int, target: Target) -> int:
        """Lengthen equal tasks if that spares a last wave which would leave the card half idle."""
        capacity = self.wave(resident_blocks)
        waves, rest = divmod(ceil_div(entries, chunk), max(capacity, 1))
        if (
            1 <= waves <= target.fitted.few_waves
            and 0 < rest < target.fitted.worth_a_wave * capacity
        ):
            return ceil_div(entries, waves * capacity)
        return chunk


@dataclass(frozen=True)
class WarpTileConfig(GpuConfig):
    """A kernel whose warps sum tiles of c in registers, under either schedule."""

    tile: WarpTile
    whole_row_fragments: int
    """The fragments that lie inside the block even in the last tile, and so need no check."""
    whole_column_fragments: int
    staging_bytes: int = field(default=0, kw_only=True)
    """The staging buffer through which TMA adds a warp's tile to c, if it does."""

    @property
    def partial_bytes(self) -> int:
        """Scratch memory for one tile of one part of a long run."""
        return self.tile.accumulators * self.warp * self.tile.engine.value_bytes

    @property
    def geometry(self) -> dict[str, int]:
        return {**super().geometry, "partial_bytes": self.partial_bytes}


def warp_tile_fields(
    problem: Problem, target: Target, tile: WarpTile, down: int, across: int, *primitives: str
) -> dict[str, Any]:
    """Return the fields of a `WarpTileConfig` that follow from a grid of tiles."""
    m, n, _ = problem.triplet
    last_columns, adjacent = max(0, n - (across - 1) * tile.columns), tile.adjacent_columns
    schedule = ("tickets",) if problem.deterministic else ()
    return {
        "warp": target.warp,
        "tile": tile,
        "warp_tiles": down * across,
        "whole_row_fragments": max(0, m - (down - 1) * tile.rows) // tile.engine.rows,
        "whole_column_fragments": last_columns // (adjacent * tile.engine.columns) * adjacent,
        "summed": tile.engine.summed,
        "primitives": ("shuffle", "atomic", tile.engine.name, *schedule, *primitives),
    }


@dataclass(frozen=True)
class GpuParameters(Parameters):
    """The parameters of a GPU family."""

    launch_knobs = ("chunk",)

    chunk: int
    """The entries that a warp takes, when the stack is of a usual length."""

    def task_entries(self, config: GpuConfig, entries: int, multiprocessors: int) -> int:
        """Return the most entries in a task.

        A short stack gets short tasks, to fill the card. A very long one gets long tasks, which
        bounds the atomic adds and the scratch memory.
        """
        per_multiprocessor = entries * config.warp_tiles // multiprocessors
        chunk = max(1, min(self.chunk, per_multiprocessor // 4))
        return chunk * max(1, per_multiprocessor // (256 * chunk)) * config.split_k
