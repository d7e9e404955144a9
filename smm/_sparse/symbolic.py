"""New patterns, found on the device. A kernel marks each row's columns in a bit mask."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ceil_div, starts_of
from smm._devices.device import Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.ordering import inherit_orders
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

_LEAST_MASK_WORDS = 2**20
_LEAST_BATCH_ROWS = 256
"""Else the number of launches would grow with the rows times the columns."""
_MOST_PARTS = 16


class Marker(NamedTuple):
    """A kernel on templates/sparse/marking.j2, and its own arguments."""

    kernel: TeamKernel
    arguments: dict[str, Any]
    work: int
    items_for: Callable[[range], range] = lambda rows: rows
    """What it must visit to mark some rows."""


def union_pattern(queue: Queue, a: Pattern, b: Pattern) -> Pattern:
    if a is b:
        return a
    union = _blocks_of(queue, a, b, None, 0)
    inherit_orders(union, b, a)
    return union


def filtered_pattern(queue: Queue, values: Values, eps: float) -> Pattern:
    """Return the blocks whose norm is not below eps. That includes those with a NaN."""
    return _blocks_of(queue, values.pattern, None, values.norms(queue), eps)


def _blocks_of(
    queue: Queue, a: Pattern, b: Pattern | None, norms: Array | None, eps: float
) -> Pattern:
    indptr = a.host_indptr if b is None else a.host_indptr + b.host_indptr
    arguments = {"a": a, "b": b, "norms": norms, "eps": eps}
    marker = Marker(team_kernel("sparse/mark_blocks"), arguments, int(indptr[-1]))
    pattern = find_pattern(queue, a.rows, a.columns, marker, np.flatnonzero(np.diff(indptr)))
    inherit_orders(pattern, a, b or a)
    return pattern


def find_pattern(
    queue: Queue, rows: Axis, columns: Axis, marker: Marker, wanted: NDArray[Any]
) -> Pattern:
    """Mark each row's columns, count them, and then write them down.

    Only the `wanted` rows can have any.
    """
    fitted, count = queue.device.target.fitted, len(rows)
    groups = ceil_div(len(columns), 32 * 32)
    summaries = ceil_div(groups, 32)
    pitch = summaries + 32 * groups
    # Where the masks of all rows would outgrow the work, the rows go in batches, and twice.
    most_words = min(max(marker.work, _LEAST_MASK_WORDS), fitted.most_mask_words)
    at_once = min(max(count, 1), max(most_words // max(pitch, 1), _LEAST_BATCH_ROWS))
    masks: dict[str, Any] = {
        "masks": queue.zeros(at_once * pitch, np.uint32),
        "summaries": summaries,
        "pitch": pitch,
    }
    batches, is_batched = list(_batches(wanted, at_once, count)), at_once < count
    covered = sum(map(len, batches))

    def run(per_row: Array, result: Pattern | None) -> None:
        for batch in batches:
            first, work = batch.start, marker.work * len(batch) // covered
            if result is None or is_batched:
                items = marker.items_for(batch)
                parts = min(_MOST_PARTS, ceil_div(fitted.marking_teams, len(items)))
                parallel_for(
                    queue, marker.kernel, len(items) * parts, work, **masks, **marker.arguments,
                    first_row=first, end_row=batch.stop, first_item=items.start, parts=parts,
                )  # fmt: skip
            parallel_for(
                queue, team_kernel("sparse/read_masks"), len(batch), work, **masks,
                first_row=first, clears=is_batched, rows=rows, columns=columns,
                row_blocks=per_row, row_elements=per_row.view(count + 1, count + 1), result=result,
            )  # fmt: skip

    # Each row's blocks, and then its elements, travel in one array.
    counts = (queue.zeros if covered < count else queue.empty)((2, count + 1), np.int64)
    run(counts, None)
    starts = np.stack([starts_of(half[:-1]) for half in queue.download(counts)])
    blocks, elements = starts[:, -1].tolist()
    check_block_count(blocks)
    uploaded = queue.device.upload(starts)
    arrays = (queue.empty(blocks, dtype) for dtype in (np.int32, np.int32, np.int64))
    indptr = uploaded.view(0, count + 1)
    pattern = Pattern(queue.device, rows, columns, starts[0], elements, indptr, *arrays)
    if blocks:
        run(uploaded, pattern)
    return pattern


def _batches(wanted: NDArray[Any], size: int, end: int) -> Iterator[range]:
    """Cover some rows with ranges. A rank's share of a matrix leaves long gaps between them."""
    place = 0
    while place < len(wanted):
        first = int(wanted[place])
        yield range(first, min(first + size, end))
        place = int(np.searchsorted(wanted, first + size))
