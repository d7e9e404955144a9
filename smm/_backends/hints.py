"""Marking the operands of a stack that a GPU's cache need not keep.

Left alone, the cache fills with blocks that are not read again soon, and loses those that are. A
plan knows the future, roughly. It keeps a block only if the next read follows within a *horizon*,
the longest for which the kept blocks fit. A wrong guess costs time, and never changes a result.
"""

import numpy as np

from smm._core.problem import Problem
from smm._core.stacks import Indices, Runs

_MOST_ENTRIES = 2**18
"""Longer stacks have long tasks, which drift too far apart to foresee their order."""

_SIGN_BIT = np.int32(-(2**31))
_FITTING_SHARE, _KEPT_SHARE = 0.7, 0.25
"""Of the cache: what it holds with no help, and what the kept blocks may take on average."""


def may_pay(runs: Runs, problem: Problem, cache_bytes: int) -> bool:
    """Rule out quickly the stacks that are too long, or that fit even if no block repeats."""
    count = len(runs.entries)
    most_bytes = count * sum(problem.block_sizes) * problem.itemsize
    return count <= _MOST_ENTRIES and most_bytes > _FITTING_SHARE * cache_bytes > 0


def reading_order(first: Indices, end: Indices, slices: int, wave: int) -> Indices:
    """Return the entries' numbers, in the order in which they are likely to be read.

    A task has the entries `first` to `end`, and splits them between `slices` warps. The tasks of a
    `wave` start together, and all warps advance at one pace.
    """
    lengths = end - first
    steps = -(-lengths // slices)
    starts = (_sums_before(steps)[::wave] // wave).repeat(wave)[: len(steps)]
    place = np.arange(lengths.sum(), dtype=np.int32) - _sums_before(lengths).repeat(lengths)
    moments = starts.repeat(lengths) + place % steps.repeat(lengths)
    moments = moments.astype(np.min_scalar_type(moments.max()))  # Short keys get a radix sort.
    order: Indices = (first.repeat(lengths) + place).take(np.argsort(moments, kind="stable"))
    return order


def with_marks(runs: Runs, order: Indices, problem: Problem, cache_bytes: int) -> Indices:
    """Return the entries, with the sign bit set in each a and b that the cache need not keep."""
    entries, count = runs.entries, len(order)
    a_bytes, b_bytes, c_bytes = (size * problem.itemsize for size in problem.block_sizes)
    a_waits, b_waits = (_waits(entries[:, column], order) for column in (0, 1))
    bytes_by_wait = a_bytes * np.bincount(a_waits) + b_bytes * np.bincount(b_waits)
    # Every block has one last read.
    if bytes_by_wait[count] + len(runs) * c_bytes <= _FITTING_SHARE * cache_bytes:
        return entries
    held = np.cumsum(bytes_by_wait[:count] * np.arange(count))
    horizon = int(np.searchsorted(held, int(_KEPT_SHARE * cache_bytes) * count))
    marked = entries.copy()
    for column, waits in enumerate((a_waits, b_waits)):
        marked[:, column] |= (waits >= horizon) * _SIGN_BIT
    return marked


def _sums_before(values: Indices) -> Indices:
    return np.cumsum(values, dtype=np.int32) - values


def _waits(blocks: Indices, order: Indices) -> Indices:
    """Return how many reads later each entry's block is read again, or the count if never."""
    count = len(order)
    keys = blocks.take(order).astype(np.int64) << 32 | np.arange(count)
    keys.sort()
    waits = np.full(count, count, np.int32)
    waits.put(order.take(keys[:-1] & 0xFFFFFFFF), np.minimum(np.diff(keys), count))
    return waits
