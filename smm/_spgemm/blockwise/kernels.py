"""The kernels that multiply block matrices block by block, for many sizes at once.

On a GPU, an axis with few distinct sizes gets code for each of them. Any other is served by a
few ranges of sizes, so that the number of kernels stays small.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from smm._codegen.engines import Engine, WarpTile, usable_engines
from smm._codegen.rendering import Source, render
from smm._codegen.targets import Target
from smm._core.integers import ceil_div, split_evenly
from smm._core.limits import MAX_DIMENSION
from smm._stacks.kernels.gpu import real_type
from smm._stacks.problem import make_problem


class Pace(NamedTuple):
    """How a GPU kernel hides its waits for memory."""

    warps: int
    """In a thread block."""
    span: int
    """The most tasks that one warp takes. It fetches the next one's products ahead."""
    loading_registers: int
    """For the fragments of the products that a warp loads at once."""


# Small tasks are too short to be worth a warp each. Large ones would only drift apart in a long
# span, and so lose the operands that they share in the cache.
_PACES = {128: Pace(4, 8, 28), 400: Pace(4, 1, 40), 2 * MAX_DIMENSION**2: Pace(2, 1, 72)}
"""By the most elements in the two blocks of a product."""

_MOST_EXACT_SIZES = 6
_LARGEST_TILE = 32
_MOST_BATCH = 8


class Sizes(NamedTuple):
    """The sizes along one dimension that one piece of code serves."""

    least: int
    most: int

    @property
    def exact(self) -> int | None:
        return self.least if self.least == self.most else None

    def __str__(self) -> str:
        return str(self.exact or f"{self.least} to {self.most}")


_RANGES = (Sizes(1, 8), Sizes(9, 16), Sizes(17, 24), Sizes(25, 32), Sizes(33, MAX_DIMENSION))


def size_classes(distinct: Sequence[int]) -> tuple[Sizes, ...]:
    """Return the classes, in ascending order, that cover an axis's ascending distinct sizes."""
    if len(distinct) <= _MOST_EXACT_SIZES:
        return tuple(Sizes(size, size) for size in distinct)
    return tuple(r for r in _RANGES if any(r.least <= size <= r.most for size in distinct))


@dataclass(frozen=True)
class Variant:
    """The code for one class of rows and one of columns."""

    columns: Sizes
    tile: WarpTile
    is_one_tile: bool
    whole_row_fragments: int
    """The fragments that lie inside every block, and so need no check."""
    whole_column_fragments: int
    batch: int
    steps: int


@dataclass(frozen=True)
class BlockKernel:
    """The GPU kernel for one class of block rows."""

    dtype: str
    is_complex: bool
    stored_type: str
    summed_type: str
    primitives: tuple[str, ...]
    pace: Pace
    rows: Sizes
    depths: Sizes
    variants: tuple[Variant, ...]

    def tiles(self, m: int, n: int) -> int:
        """Return how many tiles cover a block."""
        tile = next(variant.tile for variant in self.variants if n <= variant.columns.most)
        return ceil_div(m, tile.rows) * ceil_div(n, tile.columns)


@functools.lru_cache(maxsize=256)
def gpu_block_kernel(
    target: Target, dtype: str, rows: Sizes, columns: tuple[Sizes, ...], depths: Sizes
) -> tuple[BlockKernel, Source]:
    problem = make_problem((1, 1, 1), dtype)
    engine = usable_engines(problem, target)[0]
    elements = (rows.most + columns[-1].most) * depths.most
    pace = next(pace for most, pace in _PACES.items() if elements <= most)
    kernel = BlockKernel(
        dtype=dtype,
        is_complex=problem.is_complex,
        stored_type=real_type(problem.is_double),
        summed_type=real_type(engine.is_double),
        primitives=("shuffle", "loads", engine.name, *["pairs"] * problem.is_complex),
        pace=pace,
        rows=rows,
        depths=depths,
        variants=tuple(_variant(engine, pace, rows, each, depths) for each in columns),
    )
    digest = hashlib.sha256(repr(kernel).encode()).hexdigest()[:6]
    return kernel, render("blocks", f"smm_blocks_{digest}", target, kernel=kernel)


def largest_tile(engine: Engine) -> tuple[int, int]:
    """Return the most rows and columns of a block that one warp sums at once."""
    return _LARGEST_TILE, _LARGEST_TILE // 2 if engine.value_bytes == 16 else _LARGEST_TILE


def _variant(engine: Engine, pace: Pace, rows: Sizes, columns: Sizes, depths: Sizes) -> Variant:
    tallest, widest = largest_tile(engine)
    down, row_fragments = split_evenly(ceil_div(rows.most, engine.rows), tallest // engine.rows)
    across, column_fragments = split_evenly(
        ceil_div(columns.most, engine.columns), widest // engine.columns
    )
    tile = WarpTile(engine, row_fragments, column_fragments)
    at_once = max(1, pace.loading_registers // tile.step_registers)
    panels, steps = split_evenly(ceil_div(depths.most, engine.step), at_once)
    # Of several tiles, the last may be nearly empty.
    whole_rows, whole_columns = rows.least * (down == 1), columns.least * (across == 1)
    adjacent = tile.adjacent_columns
    return Variant(
        columns=columns,
        tile=tile,
        is_one_tile=down == across == 1,
        whole_row_fragments=whole_rows // engine.rows,
        whole_column_fragments=whole_columns // (adjacent * engine.columns) * adjacent,
        batch=1 if panels > 1 else min(_MOST_BATCH, at_once // steps),
        steps=steps,
    )


@functools.cache
def cpu_block_source(target: Target, dtype: str) -> Source:
    """Return the one CPU kernel that serves every size."""
    problem = make_problem((1, 1, 1), dtype)
    reals = 2 if problem.is_complex else 1
    lanes = target.vector_bytes * reals // problem.itemsize
    # For each width of vector, the rows of the tallest patch that is 1, 2, ... vectors wide.
    tallest = (8, 8, 8, 6) if target.vector_registers > 16 else (8, 6, 4)
    patches = {lanes: [rows // reals for rows in tallest]}
    while (lanes := lanes // 2) >= reals:
        patches[lanes] = [rows // reals for rows in tallest[: 2 if lanes > reals else 1]]
    real = real_type(problem.is_double)
    return render(
        "blocks", "smm_blocks", target, is_complex=problem.is_complex, real=real, patches=patches
    )
