"""New patterns, found on the device: of a product, of a sum, of a filtered matrix, and of tiles."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import ceil_div, starts_of
from smm._devices.device import Backend
from smm._devices.parallel import Teams, zeros
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm.tiled.axis import Lineup

_LEAST_MASK_WORDS = 2**20
_MOST_MASK_WORDS = {False: 2**26, True: 2**22}
"""On a GPU, and on the host."""
_LEAST_BATCH_ROWS = 256
"""Else the number of launches would grow with the rows times the columns."""
_GPU_TEAMS, _MOST_PARTS = 2**14, 16


class Factors(NamedTuple):
    """The patterns of A and B and, with a filter, their blocks' norms."""

    a: Pattern
    b: Pattern
    a_norms: Any = None
    b_norms: Any = None
    cut: float = 0.0
    """The products that are skipped for one block of the result add up to less than this."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.a.arguments, self.a_norms, *self.b.arguments, self.b_norms

    @property
    def rough_products(self) -> int:
        return len(self.a) * ceil_div(len(self.b), self.b.filled_rows)


def product_pattern(factors: Factors) -> Pattern:
    return _derive("product", factors, factors.rough_products)


def union_pattern(a: Pattern, b: Pattern) -> Pattern:
    if a is b:
        return a
    union = _derive("union", Factors(a, b), len(a) + len(b))
    union.inherit_orders(b, a)
    return union


def filtered_pattern(values: Values, eps: float) -> Pattern:
    """Return the blocks whose norm is not below eps. That includes those with a NaN."""
    pattern = values.pattern
    return _derive("filter", Factors(pattern, pattern, values.norms, None, eps), len(pattern))


def tile_pattern(pattern: Pattern, rows: Lineup | None, columns: Lineup | None) -> Pattern:
    """Return the tiles that a pattern's blocks reach into. An axis with no lineup is not cut."""
    no_lineup = None, None, None
    arguments = (
        *pattern.arguments, pattern.rows.device_sizes, rows.tile if rows else 0,
        *(rows.arguments if rows else no_lineup), *(columns.arguments if columns else no_lineup),
        pattern.columns.device_sizes, columns.tile if columns else 0,
    )  # fmt: skip

    def ranks_in(tiles: range) -> range:
        if rows is None:
            return tiles
        bounds = tiles.start * rows.tile + 1, tiles.stop * rows.tile
        after_first, end = np.searchsorted(rows.host_starts, bounds).tolist()
        return range(after_first - 1, end)

    axes = rows.tiles if rows else pattern.rows, columns.tiles if columns else pattern.columns
    marker = _Marker("tiles", arguments, len(pattern), False, ranks_in)
    return _find(pattern.backend, *axes, marker, np.arange(len(axes[0])))


class _Marker(NamedTuple):
    """How the kernel of marks.j2 is called."""

    source: str
    arguments: tuple[Any, ...]
    work: int
    filtered: bool
    items_for: Callable[[range], range] = lambda rows: rows


def _derive(source: str, factors: Factors, work: int) -> Pattern:
    a, b = factors.a, factors.b
    marker = _Marker(source, (*factors.arguments, factors.cut), work, factors.cut > 0)
    indptr = a.host_indptr + b.host_indptr if source == "union" else a.host_indptr
    pattern = _find(a.backend, a.rows, b.columns, marker, np.flatnonzero(np.diff(indptr)))
    pattern.inherit_orders(a, b)
    return pattern


def _batches(wanted: NDArray[Any], size: int, end: int) -> Iterator[range]:
    """Cover some rows with ranges. A rank's share of a matrix leaves long gaps between them."""
    place = 0
    while place < len(wanted):
        first = int(wanted[place])
        yield range(first, min(first + size, end))
        place = int(np.searchsorted(wanted, first + size))


def _find(
    backend: Backend, rows: Axis, columns: Axis, marker: _Marker, wanted: NDArray[Any]
) -> Pattern:
    """Mark each row's columns in a bit mask, count them, and then write them down.

    Only the `wanted` rows can have any.
    """
    groups = ceil_div(len(columns), 32 * 32)
    summaries = ceil_div(groups, 32)
    pitch = summaries + 32 * groups
    # Where the masks of all rows would outgrow the job, the rows go in batches, and twice.
    most_words = min(max(marker.work, _LEAST_MASK_WORDS), _MOST_MASK_WORDS[backend.is_host])
    at_once = min(max(len(rows), 1), max(most_words // max(pitch, 1), _LEAST_BATCH_ROWS))
    masks, is_batched = zeros(backend, (at_once * pitch,), np.uint32), at_once < len(rows)
    batches = list(_batches(wanted, at_once, len(rows)))
    covered = sum(map(len, batches))

    def run(per_row: Any, *outputs: Any, marks: bool) -> None:
        halves = [
            backend.view(per_row, half * (len(rows) + 1), (len(rows) + 1,)) for half in (0, 1)
        ]
        for batch in batches:
            first, work = batch.start, marker.work * len(batch) // covered
            if marks:
                items = marker.items_for(batch)
                parts = 1 if backend.is_host else min(_MOST_PARTS, ceil_div(_GPU_TEAMS, len(items)))
                Teams(backend, len(items) * parts, work).run(
                    "marks", np.float64, masks, summaries, pitch, first, batch.stop, items.start,
                    parts, *marker.arguments, source=marker.source, filtered=marker.filtered,
                )  # fmt: skip
            Teams(backend, len(batch), work).run(
                "pattern", np.float64, masks, summaries, pitch, first, int(is_batched),
                rows.device_sizes, columns.device_sizes, *halves, *outputs,
            )  # fmt: skip

    # Each row's blocks, and then its elements, travel in one array.
    shape = 2, len(rows) + 1
    has_gaps = covered < len(rows)
    counts = zeros(backend, shape, np.int64) if has_gaps else backend.ordered(shape, np.int64)
    run(counts, None, None, None, marks=True)
    starts = np.stack([starts_of(half[:-1]) for half in backend.download(counts)])
    blocks, elements = starts[:, -1].tolist()
    check_block_count(blocks)
    on_device = backend.upload(starts)
    arrays = [backend.ordered((blocks,), dtype) for dtype in (np.int32, np.int32, np.int64)]
    if blocks:
        run(on_device, *arrays, marks=is_batched)
    indptr = backend.view(on_device, 0, (len(rows) + 1,))
    return Pattern(backend, rows, columns, starts[0], elements, indptr, *arrays)
