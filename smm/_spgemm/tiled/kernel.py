"""The GPU kernel that multiplies block matrices in equal tiles, whatever their blocks' sizes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from smm._codegen.engines import WarpTile, usable_engines
from smm._codegen.rendering import Source, render
from smm._codegen.targets import Target
from smm._core.checks import BLAS_LETTERS
from smm._stacks.kernels.gpu import real_type
from smm._stacks.problem import make_problem

ROUND = 8
"""The values of k that a warp sums at once."""

_DEEPEST_SLICE, _MOST_SHALLOW_DEPTH = 32, 12
_PARCEL_BYTES = 48 * 1024
_RESERVED_BYTES = 1024  # Each thread block takes this much shared memory for itself.


class Shape(NamedTuple):
    """A grid of warps, each of which sums a grid of units."""

    warps_down: int
    warps_across: int
    units_down: int
    units_across: int
    resident: int
    """The thread blocks on one multiprocessor."""
    parcels: int
    """The most in the ring. A power of two, and at most a warp's lanes."""


# Deep blocks are bound by memory, and want a large tile. Shallow ones are bound by the latency of
# each slice, and want many thread blocks. With more units, the code outgrows the instruction cache.
_DEEP, _SHALLOW = Shape(4, 4, 2, 3, 1, 16), Shape(2, 2, 2, 3, 4, 8)
_DEEP_COMPLEX, _SHALLOW_COMPLEX = Shape(4, 2, 1, 2, 2, 8), Shape(2, 2, 1, 2, 4, 8)


class Depths(NamedTuple):
    """What a kernel knows of the inner blocks' sizes."""

    is_shallow: bool
    skips_steps: bool
    """Whether some size leaves half of a round empty. Skipping that takes more code."""

    @classmethod
    def of(cls, distinct: Sequence[int], mean: float) -> Self:
        return cls(
            mean <= _MOST_SHALLOW_DEPTH, any(-size % ROUND >= ROUND / 2 for size in distinct)
        )


class Cut(NamedTuple):
    """How the rows of A (`side` "a"), or the columns of B ("b"), are cut."""

    side: str
    tile: int
    fragment: int
    hands: int
    """A tile's fragments are dealt to so many warps in turn, which evens out their work."""


@dataclass(frozen=True)
class TileKernel:
    dtype: str
    is_complex: bool
    stored_type: str
    primitives: tuple[str, ...]
    shape: Shape
    depths: Depths
    unit: WarpTile
    rows: Cut
    columns: Cut
    slice: int
    """The most values of k in a slice. The ring holds two of the largest."""
    ring_bytes: int
    parcel_bytes: int
    """The most for a parcel of several slices."""
    shared_bytes: int
    threads: int
    round: int = ROUND


def suits_tiles(target: Target) -> bool:
    """One warp does all the copying, which needs an engine. Padding adds arithmetic, in double."""
    return target.has_bulk_copies and target.has_fast_float64


@functools.cache
def tile_kernel(target: Target, dtype: str, depths: Depths) -> tuple[TileKernel, Source] | None:
    """Return the kernel, unless the GPU has no tensor or matrix cores for the dtype."""
    problem = make_problem((1, 1, 1), dtype)
    engine = usable_engines(problem, target)[0]
    if engine.name == "fma":
        return None
    deep, shallow = (_DEEP_COMPLEX, _SHALLOW_COMPLEX) if problem.is_complex else (_DEEP, _SHALLOW)
    shape = shallow if depths.is_shallow else deep
    if not suits_tiles(target):
        shape = shallow._replace(resident=1)
    down, across = shape.warps_down, shape.warps_across
    unit = WarpTile(engine, 2 if engine.pairs_rows else 1, 1)
    rows = Cut("a", down * shape.units_down * unit.rows, unit.rows, down)
    columns = Cut("b", across * shape.units_across * unit.columns, unit.columns, across)

    header_bytes = shape.parcels * 16 * (target.warp + down * across + 1)  # jobs and signals
    room = (target.shared_bytes + _RESERVED_BYTES) // shape.resident - _RESERVED_BYTES
    ring_bytes = (room - header_bytes) // 128 * 128
    round_bytes = ROUND * (rows.tile + columns.tile) * engine.value_bytes
    kernel = TileKernel(
        dtype=dtype,
        is_complex=problem.is_complex,
        stored_type=real_type(problem.is_double),
        primitives=("shuffle", "teams", "shared", "signals", "rounds", engine.name),
        shape=shape,
        depths=depths,
        unit=unit,
        rows=rows,
        columns=columns,
        slice=min(_DEEPEST_SLICE, ring_bytes // 2 // round_bytes * ROUND),
        ring_bytes=ring_bytes,
        parcel_bytes=min(ring_bytes // 3, _PARCEL_BYTES),
        shared_bytes=ring_bytes + header_bytes,
        threads=(down * across + 1) * target.warp,
    )
    name = f"smm_tiles_{BLAS_LETTERS[dtype]}_{rows.tile}x{columns.tile}"
    return kernel, render("tiles", name, target, kernel=kernel)
