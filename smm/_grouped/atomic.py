"""Tasks as they lie on a GPU, unsorted and unchecked, by atomic adds.

The host does not know their shapes. One launch takes the light ones, with few registers and so
many warps. A second spreads the heavy ones, and ends at once if the first met none.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from smm._codegen.engines import usable_engines
from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Device, Launch, Program, Queue
from smm._grouped.problem import TaskProblem, table_arguments
from smm._grouped.sizes import ANY, Sizes
from smm._grouped.warp_tiles import Variant, largest_warp_tile, make_variant, warp_primitives
from smm._stacks.launch import StackLaunch
from smm._stacks.scaling import scale

WARPS = 4
"""In a thread block."""
LIGHT_WORK = 1024
"""The most of a task that one warp takes in the first launch."""
MOST_LIGHT_PARTS = 16
HEAVY_READS = 64
"""How many chunks each warp of the second launch may read, to spread a task over more warps."""

_HEAVY_REGISTERS, _HEAVY_RESIDENT = 64, 2
_OTHER_REGISTERS = 56
"""A lane's, beside those for sums and loads."""
_STAMPS = itertools.count(1)


@dataclass(frozen=True)
class AtomicConfig:
    """The numbers of templates/grouped/atomic.j2."""

    WORK_SIDE: ClassVar[int] = 32
    TASK_WORK: ClassVar[int] = 16
    """A task's work is k plus this, for each square of `WORK_SIDE` that covers its block of c."""
    MOST_DEPTH: ClassVar[int] = 1024

    is_heavy: bool
    variants: tuple[Variant, ...]
    staged: tuple[Variant, ...]
    """Those whose sums TMA adds to c."""
    staging_bytes: int
    resident: int
    """The least thread blocks on a multiprocessor."""

    @property
    def primitives(self) -> tuple[str, ...]:
        staging = ("shared", "adds") if self.staged else ()
        return warp_primitives(self.variants[0].tile.engine, "atomic", "marks", "votes", *staging)


class Geometry(NamedTuple):
    """Each of the `groups` has `parts` warps, which read `chunk` tasks at a time."""

    chunk: int
    groups: int
    parts: int

    @property
    def grid(self) -> int:
        return ceil_div(self.groups * self.parts, WARPS)


def light_geometry(count: int, resident_warps: int, lanes: int) -> Geometry:
    """Return one wave of warps, if that can hold the tasks."""
    chunk = min(ceil_div(count, resident_warps), lanes)
    parts = min(max(resident_warps // count, 1), MOST_LIGHT_PARTS)
    return Geometry(chunk, ceil_div(count, chunk), parts)


def heavy_geometry(count: int, resident_warps: int, lanes: int) -> Geometry:
    chunks = ceil_div(count, lanes)
    groups = min(ceil_div(chunks, HEAVY_READS), max(resident_warps // MOST_LIGHT_PARTS, 1))
    return Geometry(lanes, groups, resident_warps // groups)


def atomic_config(target: Target, dtype: np.dtype[Any], *, is_heavy: bool) -> AtomicConfig:
    engine, fitted = usable_engines(dtype, target)[0], target.fitted
    if is_heavy:
        only = make_variant(engine, ANY, ANY, ANY, _HEAVY_REGISTERS)
        return AtomicConfig(True, (only,), (), 0, _HEAVY_RESIDENT)
    extent = largest_warp_tile(engine, fitted.atomic_shapes[-1][0])
    shapes = [
        (Sizes(1, m), Sizes(1, n), Sizes(1, k) if k else ANY)
        for m, n, k in fitted.atomic_shapes
        if engine.rows <= min(m, n) and n <= extent[1] and (engine.name != "fma" or not k)
    ]
    variants = tuple(
        make_variant(engine, *shape, fitted.atomic_registers, extent)
        for shape in (*shapes, (ANY, ANY, ANY))
    )
    staged = tuple(each for each in variants if target.has_tma and each.is_one_tile)
    room = max((x.tile.staging_bytes(x.rows.most, x.columns.most) for x in staged), default=0)
    needed = variants[-1].tile.accumulator_registers + fitted.atomic_registers + _OTHER_REGISTERS
    resident = min(fitted.atomic_warps // WARPS, target.lane_registers(WARPS) // needed)
    return AtomicConfig(False, variants, staged, room, resident)


def render_atomic(
    template: str, name: str, target: Target, dtype: np.dtype[Any], *, is_heavy: bool, **given: Any
) -> Source:
    """Render the kernel, or one that extends it, given `offset`, `op_a`, `op_b` and `weighted`.

    With None for `op_a`, each task says whether its block of a is transposed.
    """
    config = atomic_config(target, dtype, is_heavy=is_heavy)
    return render(
        template, name, target, dtype=dtype, summed=config.variants[0].tile.engine.summed,
        threads=WARPS * target.warp, shared_bytes=WARPS * config.staging_bytes, config=config,
        **given,
    )  # fmt: skip


@functools.cache
def atomic_kernels(
    target: Target, problem: TaskProblem, index: np.dtype[Any], *, is_narrow: bool
) -> list[Source]:
    """Return the light and the heavy kernel. Narrow ones serve buffers whose offsets fit an int."""
    return [
        render_atomic(
            "grouped/atomic", f"smm_grouped_{kind}_{problem}_{index}{'_wide' * (not is_narrow)}",
            target, problem.dtype, is_heavy=kind == "heavy", index=index, op_a=problem.op_a,
            op_b=problem.op_b, weighted=problem.is_weighted,
            offset="unsigned" if is_narrow else "long long",
        )
        for kind in ("light", "heavy")
    ]  # fmt: skip


@functools.cache
def _mark(device: Device) -> Array:
    """Return the latest stamp of a call with heavy tasks.

    It only rises, so no call clears it. Another call's can cost this one a search, and no more.
    """
    return device.upload(np.zeros(1, np.uint64))


@functools.lru_cache(maxsize=256)
def _spread(
    device: Device, problem: TaskProblem, index: np.dtype[Any], is_narrow: bool, count: int
) -> list[tuple[Program, int, dict[str, Any]]]:
    """Return both kernels with their grids, and the arguments that no call changes."""
    sources = atomic_kernels(device.target, problem, index, is_narrow=is_narrow)
    device.compile_ahead(sources)
    programs = [device.load(source) for source in sources]
    light, heavy = (
        geometry(count, device.resident_blocks(program) * WARPS, device.target.warp)
        for geometry, program in zip((light_geometry, heavy_geometry), programs, strict=True)
    )
    shared = {"limit": LIGHT_WORK * light.parts, "mark": _mark(device)}
    return [
        (program, each.grid, each._asdict() | shared)
        for program, each in zip(programs, (light, heavy), strict=True)
    ]


class AtomicTasks(StackLaunch):
    """It serves one call."""

    def __init__(
        self, device: Device, problem: TaskProblem, tasks: Array, coefficients: Array | None,
        lengths: tuple[int, int, int],
    ) -> None:  # fmt: skip
        is_narrow = max(lengths) <= ANY.most
        self._kernels = _spread(device, problem, tasks.dtype, is_narrow, tasks.shape[0])
        self._table = table_arguments(tasks) | {"coefficients": coefficients}

    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        if beta != 1:
            scale(queue, c, beta)
        given = self._table | {"a": a, "b": b, "c": c, "alpha": alpha, "stamp": next(_STAMPS)}
        for program, grid, fixed in self._kernels:
            Launch(program, grid, **fixed, **given)(queue)
