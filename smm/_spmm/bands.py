"""Short block rows that one warp sums together, so that it loads their rows of x only once."""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.reblocking import overlapping
from smm._sparse.transposition import transposed_view
from smm._spmm.rows import Rows, rows_of
from smm._spmm.segments import LEAST_DEPTH

_MOST_MEMBERS = 8


class Bands(NamedTuple):
    rows: Rows
    """A band has a block wherever one of its members has."""
    members: int
    """The most block rows in one."""
    own: Pattern
    """That of op(A), with the offsets of A's stored blocks."""
    member_offsets: Array
    """For each block of a band, where that of each member is stored, or -1."""
    owners: Array
    """The block row of each row."""


_known: WeakKeyDictionary[Pattern, dict[bool, Bands | None]] = WeakKeyDictionary()


def bands_of(queue: Queue, stored: Pattern, dtype: np.dtype[Any], op: str, n: int) -> Bands | None:
    """Return the bands of op(A), if they pay for n columns. They are found once for a pattern."""
    shape, is_transposed = queue.device.target.fitted.dense_shape, op != "N"
    rows = stored.columns if is_transposed else stored.rows
    if (
        dtype != np.float64  # The others are bound by the tensor cores, which bands give zeros.
        or n < shape.least_banded_columns
        or stored.elements < max(shape.least_banded_terms // n, LEAST_DEPTH * rows.extent)
        or rows.distinct[-1] > shape.band_height
    ):
        return None
    known = _known.setdefault(stored, {})
    if is_transposed not in known and not queue.is_capturing:
        # A copy, since the cache must not keep its key alive.
        own = transposed_view(queue, stored) if is_transposed else replace(stored)
        known[is_transposed] = _find_bands(queue, own, shape.band_height, shape.band_share)
    return known.get(is_transposed)


def _find_bands(queue: Queue, own: Pattern, height: int, share: float) -> Bands | None:
    device, columns, tops = queue.device, own.columns, _tops(own.rows, height)
    if len(tops) - 1 > share * len(own.rows):
        return None
    rows, bounds = Axis(device, np.diff(own.rows.host_starts[tops])), own.host_indptr[tops]
    bands = overlapping(queue, rows, columns, bounds[:-1], bounds[1:], own.indices, columns.starts)
    if len(bands) > share * len(own):
        return None
    members = int(np.diff(tops).max())
    offsets = queue.empty(count := len(bands) * members, np.int64)
    parallel_for(
        queue, team_kernel("spmm/find_members"), ceil_div(count, device.target.warp), count,
        own=own, bands=bands, tops=device.upload(np.array(tops, np.int32)), members=members,
        count=count, offsets=offsets,
    )  # fmt: skip
    owners = np.arange(len(own.rows), dtype=np.int32).repeat(own.rows.host_sizes)
    return Bands(rows_of(queue, bands, "N"), members, own, offsets, device.upload(owners))


def _tops(rows: Axis, height: int) -> list[int]:
    """Return the block row at which each band starts, and the last ends."""
    starts, tops = rows.host_starts, [0]
    ends = (np.searchsorted(starts, starts + height, "right") - 1).tolist()
    while (top := tops[-1]) < len(rows):
        tops.append(min(ends[top], top + _MOST_MEMBERS))
    return tops
