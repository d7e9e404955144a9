"""Values made of listed blocks. The host sorts the list, and the blocks stay on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ranges, stable_order, starts_of
from smm._devices.device import Queue
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

_MOST_TERMS = 32
"""That one team adds up. The sums of so many are added up in turn."""


def gathered(
    queue: Queue, rows: Axis, columns: Axis, block_rows: NDArray[Any], indices: NDArray[Any],
    data: Array, offsets: Array, places: NDArray[np.int64] | None = None,
) -> Values:  # fmt: skip
    """Sort blocks, and add up those that repeat. Block i starts at `offsets[places[i]]` in data."""
    device, keys = queue.device, block_rows.astype(np.int64) * len(columns) + indices
    order = stable_order(keys)
    keys, places = keys[order], order if places is None else places[order]
    while True:
        runs = np.flatnonzero(np.diff(keys, prepend=-1))
        lengths = np.diff(runs, append=len(keys))
        is_last = lengths.max(initial=0) <= _MOST_TERMS
        firsts = runs if is_last else np.flatnonzero(ranges(0, lengths) % _MOST_TERMS == 0)
        pattern = Pattern.from_host(device, rows, columns, *np.divmod(keys[firsts], len(columns)))
        sums = Values.empty(queue, pattern, data.dtype)
        sums.for_each_part(
            queue, "sparse/gather", given=data, offsets=offsets, places=device.upload(places),
            firsts=device.upload(np.append(firsts, len(keys))) if len(runs) < len(keys) else None,
        )  # fmt: skip
        if is_last:
            return sums
        keys, places = keys[firsts], np.arange(len(firsts))
        data, offsets = sums.data, pattern.offsets


def submatrix(
    queue: Queue, values: Values, block_rows: NDArray[np.int64], block_columns: NDArray[np.int64]
) -> Values:
    """Return some block rows and block columns, in any order, and each any number of times."""
    old, device = values.pattern, queue.device
    firsts = old.host_indptr[block_rows]
    lengths = old.host_indptr[block_rows + 1] - firsts
    places = ranges(firsts, lengths)
    indices = old.host_indices[places]
    times_chosen = np.bincount(block_columns, minlength=len(old.columns))
    copies = times_chosen[indices]
    check_block_count(int(copies.sum()))
    new_rows = np.repeat(np.arange(len(block_rows)), lengths).repeat(copies)
    new_indices = stable_order(block_columns)[ranges(starts_of(times_chosen)[indices], copies)]
    rows = Axis(device, old.rows.host_sizes[block_rows])
    columns = Axis(device, old.columns.host_sizes[block_columns])
    places = places.repeat(copies)
    return gathered(queue, rows, columns, new_rows, new_indices, values.data, old.offsets, places)
