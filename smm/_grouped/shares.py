"""How the CPU's threads share a list of tasks.

A *share* is what a thread takes at a time: several short runs, or one cache tile of one part of a
heavy run. The parts depend on the tasks alone, so the bits do not depend on the number of threads.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import starts_of
from smm._grouped.cpu_kernel import LARGE
from smm._grouped.tasks import Integers, TaskRuns

SHARE_FIELDS = (
    "first", "end", "head", "tail", "tile", "row_tiles", "column_tiles", "part", "parts", "slot",
    "partials",
)  # fmt: skip
"""The columns of `Shares.table`, as `struct Share` in templates/grouped/cpu_tasks.j2 has them."""

# Work counts floating-point operations. A load, and a task's start, take as long as so many.
_LOAD_WORK, _TASK_WORK = 16, 600
_LEAST_SHARE_WORK = 2_000_000
_WANTED_SHARES, _SHARES_PER_THREAD = 256, 3
_WORK_PER_WAKING = 3_000_000

_TILE_ROWS, _TILE_COLUMNS = 512, 256
_LEAST_PART_DEPTH = 256
# Memory bounds a run with a dimension below _THIN, so that needs longer stretches to stream.
_THIN, _THIN_TILE_COLUMNS, _THIN_PART_DEPTH = 16, 1024, 2048
_MOST_PARTIAL_BYTES = 16 * 2**20


class Shares(NamedTuple):
    table: Integers
    work: float
    threads: int = 1
    """The most that are worth waking."""
    slots: int = 0
    """The cache tiles that are summed in several parts."""
    partials: int = 0
    """The elements of all those parts."""


def share_out(runs: TaskRuns, dtype: np.dtype[Any], most_threads: int) -> Shares:
    """Split runs, of which there is at least one."""
    m, n, k = runs.columns[:3]
    firsts = runs.bounds[:-1]
    m, n, depths = m[firsts], n[firsts], np.add.reduceat(k, firsts)
    area = m * n * 1.0
    work = depths * (area * (8 if dtype.kind == "c" else 2) + (m + n) * _LOAD_WORK)
    work += area * _LOAD_WORK + (runs.bounds[1:] - firsts) * _TASK_WORK
    total = float(work.sum())
    if total <= _LEAST_SHARE_WORK:
        return Shares(np.array([(0, len(k), 0, 0, 0, 1, 1, 0, 1, 0, 0)], np.int64), total)

    grain = max(total / _WANTED_SHARES, _LEAST_SHARE_WORK)
    leaders = _leaders(work, grain)
    first, end = firsts[leaders], np.append(firsts[leaders[1:]], len(k))
    m, n, depths, work = m[leaders], n[leaders], depths[leaders], work[leaders]
    is_heavy, is_thin = work > grain, np.minimum(np.minimum(m, n), depths) < _THIN
    row_tiles = np.where(is_heavy, -(-m // _TILE_ROWS), 1)
    tile_columns = np.where(is_thin, _THIN_TILE_COLUMNS, _TILE_COLUMNS)
    column_tiles = np.where(is_heavy, -(-n // tile_columns), 1)
    tiles = row_tiles * column_tiles
    # A tile gives the same bits as any other that is large, so those are cut before k is.
    down, across = m // LARGE, n // LARGE
    finest = down * across * (is_heavy & ~is_thin)
    room = _MOST_PARTIAL_BYTES / dtype.itemsize * work / total
    parts = np.minimum(work / (grain * np.maximum(tiles, 2 * finest)), room / (m * n))
    least_depth = np.where(is_thin, _THIN_PART_DEPTH, _LEAST_PART_DEPTH)
    parts = np.maximum(np.minimum(parts.astype(np.int64), depths // least_depth), 1)

    # Threads wake one after another, so the time is least at a square root.
    useful = max(math.isqrt(int(total) // _WORK_PER_WAKING), 1)
    if (threads := min(useful, most_threads)) > 1:
        wanted = np.ceil(work / total * _SHARES_PER_THREAD * threads / parts).astype(np.int64)
        wanted = np.minimum(wanted, finest)
        square = np.sqrt(wanted * (n / m)).astype(np.int64)
        column_tiles = np.maximum(column_tiles, np.minimum(square, np.minimum(across, wanted)))
        row_tiles = np.maximum(row_tiles, np.minimum(-(-wanted // column_tiles), down))
        tiles = row_tiles * column_tiles
    slots, partials = (starts_of(each * (parts > 1)) for each in (tiles, parts * m * n))

    group = np.repeat(np.arange(len(leaders)), tiles * parts)
    part, tile = np.divmod(np.arange(len(group)) - starts_of(tiles * parts)[group], tiles[group])
    fields = (
        *_stretches(k, first[group], end[group], part, parts[group]), tile, row_tiles[group],
        column_tiles[group], part, parts[group], slots[group] + tile, partials[group],
    )  # fmt: skip
    table = np.stack(fields, axis=1)
    return Shares(table, total, min(useful, len(table)), int(slots[-1]), int(partials[-1]))


def _leaders(work: NDArray[np.float64], grain: float) -> Integers:
    """Return the first run of each group: a heavy run alone, or about a grain of light ones."""
    done, heavy = np.cumsum(work), np.flatnonzero(work > grain)
    even = np.searchsorted(done, np.arange(0, done[-1], grain))
    leaders = np.unique(np.concatenate([even, heavy, heavy + 1]))
    return leaders[leaders < len(work)]


def _stretches(
    k: Integers, first: Integers, end: Integers, part: Integers, parts: Integers
) -> tuple[Integers, Integers, Integers, Integers]:
    """Return the tasks of equal parts of k, and how much of the first and last is left out."""
    starts = starts_of(k)
    size, extra = np.divmod(starts[end] - starts[first], parts)
    low, high = (starts[first] + size * x + np.minimum(x, extra) for x in (part, part + 1))
    first, end = np.searchsorted(starts, low, "right") - 1, np.searchsorted(starts, high)
    return first, end, low - starts[first], starts[end] - high
