"""The GPU kernel that multiplies block matrices in equal tiles, whatever their blocks' sizes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from smm._core.problem import BLAS_LETTERS, make_problem
from smm._kernels.device import real_type
from smm._kernels.engines import WarpTile, usable_engines
from smm._kernels.rendering import Source, render
from smm._kernels.targets import Target

ROUND = 8
"""The values of k that a warp sums at once."""

_DEEPEST_SLICE = 32
_PARCELS = 8
_RESERVED_BYTES = 1024  # Each thread block takes this much shared memory for itself.


class Shape(NamedTuple):
    """A grid of warps, each of which sums a grid of units."""

    warps_down: int
    warps_across: int
    units_down: int
    units_across: int
    resident: int
    """The thread blocks on one multiprocessor."""


# Deep blocks are bound by memory, and want a tall tile. Shallow ones are bound by the latency of
# each slice, and want many thread blocks. With more units, the code outgrows the instruction cache.
_DEEP, _SHALLOW, _COMPLEX = Shape(4, 2, 2, 3, 2), Shape(2, 2, 2, 3, 4), Shape(4, 2, 1, 2, 2)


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
    parcels: int = _PARCELS


@functools.cache
def tile_kernel(target: Target, dtype: str, is_shallow: bool) -> tuple[TileKernel, Source] | None:
    """Return the kernel, unless the GPU has no tensor or matrix cores for the dtype."""
    problem = make_problem((1, 1, 1), dtype)
    engine = usable_engines(problem, target)[0]
    if engine.name == "fma":
        return None
    shape = _COMPLEX if problem.is_complex else _SHALLOW if is_shallow else _DEEP
    if not target.has_bulk_copies:
        shape = shape._replace(resident=1)
    down, across = shape.warps_down, shape.warps_across
    unit = WarpTile(engine, 2 if engine.pairs_rows else 1, 1)
    rows = Cut("a", down * shape.units_down * unit.rows, unit.rows, down)
    columns = Cut("b", across * shape.units_across * unit.columns, unit.columns, across)

    header_bytes = _PARCELS * (4 * (down + across) * target.warp + 20)
    room = (target.shared_bytes + _RESERVED_BYTES) // shape.resident - _RESERVED_BYTES
    ring_bytes = (room - header_bytes) // 128 * 128
    round_bytes = ROUND * (rows.tile + columns.tile) * engine.value_bytes
    kernel = TileKernel(
        dtype=dtype,
        is_complex=problem.is_complex,
        stored_type=real_type(problem.is_double),
        primitives=("shuffle", "teams", "shared", "signals", "rounds", engine.name),
        shape=shape,
        unit=unit,
        rows=rows,
        columns=columns,
        slice=min(_DEEPEST_SLICE, ring_bytes // 2 // round_bytes * ROUND),
        ring_bytes=ring_bytes,
        parcel_bytes=ring_bytes // 3,
        shared_bytes=ring_bytes + header_bytes,
        threads=(down * across + 1) * target.warp,
    )
    name = f"smm_tiles_{BLAS_LETTERS[dtype]}_{rows.tile}x{columns.tile}"
    return kernel, render("tiles", name, target, kernel=kernel)
