"""Marking the operands of a stack that a GPU's cache need not keep.

Left alone, the cache fills with blocks that are not read again soon, and loses those that are. A
plan knows the future, roughly. It keeps a block only if the next read follows within a *horizon*,
the longest for which the kept blocks fit. A wrong guess costs time, and never changes a result.

The blocks of a and of b count as different, since a plan may be called on any arrays.
"""

import numpy as np

from smm._core.integers import starts_of
from smm._stacks.kernels.family import Kernel
from smm._stacks.kernels.gpu import WarpTileConfig
from smm._stacks.problem import Problem
from smm._stacks.runs import Indices, Runs, count_distinct

_SIGN_BIT = np.int32(-(2**31))


def may_pay(kernel: Kernel, runs: Runs, cache_bytes: int) -> bool:
    """Tell whether a kernel can give hints, and a stack that overflows the cache can gain."""
    problem, fitted = kernel.problem, kernel.target.fitted
    a_size, b_size, c_size = problem.block_sizes
    entry_bytes = (a_size + b_size) * problem.itemsize
    if not (
        len(runs.entries) <= fitted.most_hinted_entries
        and isinstance(kernel.config, WarpTileConfig)
        and not problem.dbcsr
        and entry_bytes
        >= max(fitted.least_hinted_bytes, problem.flops / fitted.most_hinted_intensity)
    ):
        return False
    a_blocks, b_blocks = (count_distinct(runs.entries[:, column]) for column in (0, 1))
    elements = a_blocks * a_size + b_blocks * b_size + len(runs) * c_size
    return elements * problem.itemsize > fitted.fitting_share * cache_bytes > 0


def reading_order(first: Indices, end: Indices, split_k: int, wave: int) -> Indices:
    """Return the entries' numbers, in the order in which they are likely to be read.

    A task has the entries `first` to `end`, and splits them between `split_k` warps. The tasks of a
    `wave` start together, and all warps advance at one pace.
    """
    lengths = end - first
    steps = -(-lengths // split_k)
    starts = (starts_of(steps, np.int32)[:-1:wave] // wave).repeat(wave)[: len(steps)]
    before = starts_of(lengths, np.int32)
    place = np.arange(before[-1], dtype=np.int32) - before[:-1].repeat(lengths)
    moments = starts.repeat(lengths) + place % steps.repeat(lengths)
    moments = moments.astype(np.min_scalar_type(moments.max()))  # Short keys get a radix sort.
    order: Indices = (first.repeat(lengths) + place).take(np.argsort(moments, kind="stable"))
    return order


def with_marks(entries: Indices, order: Indices, problem: Problem, kept_bytes: float) -> Indices:
    """Return the entries, with the sign bit set in each a and b that the cache need not keep."""
    count = len(order)
    a_size, b_size, _ = problem.block_sizes
    a_waits, b_waits = (_waits(entries[:, column], order) for column in (0, 1))
    # Over the stack, a block that is kept for w reads takes w / count of its size on average.
    held = (a_size * np.bincount(a_waits) + b_size * np.bincount(b_waits))[:count]
    held *= np.arange(count)
    room = int(kept_bytes) // problem.itemsize
    horizon = int(np.searchsorted(held.cumsum(), room * count))
    marked = entries.copy()
    for column, waits in enumerate((a_waits, b_waits)):
        marked[:, column] |= (waits >= horizon) * _SIGN_BIT
    return marked


def _waits(blocks: Indices, order: Indices) -> Indices:
    """Return how many reads later each entry's block is read again, or the count if never."""
    count = len(order)
    keys = np.left_shift(blocks.take(order), 32, dtype=np.int64)
    keys |= np.arange(count)
    keys.sort()
    gaps = np.diff(keys).clip(max=count)  # Between different blocks, a gap is about 2**32 or more.
    keys &= 0xFFFFFFFF
    waits = np.full(count, count, np.int32)
    waits[order.take(keys[:-1])] = gaps
    return waits
