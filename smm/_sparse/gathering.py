"""Values made of listed blocks, in any order and with repeats. The blocks stay on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ceil_div, ranges, stable_order
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import keys_kernels, pattern_of_keys
from smm._sparse.values import Values
from smm._stacks.sorting import ascending_order, ordering_sources, table_steps

_MOST_TERMS = 32
"""That one team adds up. The sums of so many are added up in turn."""
_LEAST_SORTED_ON_GPU = 2**15
"""The host sorts fewer blocks about as soon as the launches would take, and compiles nothing."""
_PIECE = 128


def gathered(
    queue: Queue, rows: Axis, columns: Axis, block_rows: NDArray[Any], indices: NDArray[Any],
    data: Array, offsets: Array,
) -> Values:  # fmt: skip
    """Sort blocks, and add up those that repeat. Block i starts at `offsets[i]` in the data."""
    keys = np.multiply(block_rows, len(columns), dtype=np.int64)
    keys += indices
    found, is_long = None, _LEAST_SORTED_ON_GPU <= len(keys) <= MAX_INDEX
    if is_long and not (queue.device.is_host or queue.is_capturing):  # A capture cannot wait.
        found = _on_gpu(queue, rows, columns, queue.device.upload(keys), data, offsets)
    return found or _on_host(queue, rows, columns, keys, data, offsets)


def _on_host(
    queue: Queue, rows: Axis, columns: Axis, keys: NDArray[np.int64], data: Array, offsets: Array
) -> Values:
    device, places = queue.device, stable_order(keys, sorts=True)
    while True:
        is_last = not np.any(keys[_MOST_TERMS:] == keys[:-_MOST_TERMS])
        firsts = None
        if (repeats := keys[1:] == keys[:-1]).any():
            starts = np.flatnonzero(np.concatenate([[True], ~repeats, [True]]))
            if not is_last:
                starts = np.flatnonzero(np.append(ranges(0, np.diff(starts)), 0) % _MOST_TERMS == 0)
            keys, firsts = keys[starts[:-1]], device.upload(starts)
        block_rows = keys // max(len(columns), 1)
        indices = keys - block_rows * len(columns)
        pattern = Pattern.from_host(device, rows, columns, block_rows, indices)
        sums = _summed(queue, pattern, data, offsets, device.upload(places), firsts)
        if is_last:
            return sums
        places, data, offsets = np.arange(len(keys)), sums.data, pattern.offsets


def _on_gpu(
    queue: Queue, rows: Axis, columns: Axis, keys: Array, data: Array, offsets: Array
) -> Values | None:
    """Return None if a block has too many terms for one team. Else the bits are the host's."""
    (count,), most, target = keys.shape, len(rows) * len(columns) - 1, queue.device.target
    kernel = team_kernel("sparse/find_terms")
    later = *keys_kernels(), kernel, team_kernel("sparse/gather", data.dtype)
    queue.device.compile_ahead(
        [*ordering_sources(target, keys.dtype, most), *(each(target) for each in later)]
    )
    order = ascending_order(queue, keys, most)
    pattern = pattern_of_keys(queue, rows, columns, keys, order)
    places, mailbox = queue.scratch(count, np.int64), queue.mailbox()
    firsts = queue.scratch(len(pattern) + 1, np.int64) if len(pattern) < count else None
    parallel_for(
        queue, kernel, ceil_div(count, _PIECE), count, pattern=pattern, blocks=len(pattern),
        across=len(columns), keys=keys, order=order, order_step=table_steps(order)[0], count=count,
        piece=_PIECE, most=_MOST_TERMS, places=places, firsts=firsts, mailbox=mailbox,
    )  # fmt: skip
    if queue.collect(mailbox)[0]:
        return None
    return _summed(queue, pattern, data, offsets, places, firsts)


def _summed(
    queue: Queue, pattern: Pattern, data: Array, offsets: Array, places: Array, firsts: Array | None
) -> Values:
    sums = Values.empty(queue, pattern, data.dtype)
    sums.for_each_part(
        queue, "sparse/gather", given=data, offsets=offsets, places=places, firsts=firsts
    )
    return sums
