"""Marking the operands of a stack that a GPU's cache need not keep.

Left alone, the cache fills with blocks that are not read again soon, and loses those that are. A
plan knows the future, roughly. It keeps a block only if the next read follows within a *horizon*,
the longest for which the kept blocks fit. A wrong guess costs time, and never changes a result.

The blocks of a and of b count as different, since a plan may be called on any arrays.
"""

import numpy as np

from smm._stacks.kernels.family import Kernel
from smm._stacks.kernels.gpu import TiledLayout
from smm._stacks.problem import Problem
from smm._stacks.runs import Indices, Runs

_MOST_ENTRIES = 2**17
"""Longer stacks gain less, and each of their entries takes longer to mark."""

_LEAST_ENTRY_BYTES = 2048
"""In an entry's two blocks together. With less, a call is too short to repay the marking."""

_MOST_FLOPS_A_BYTE = 12
"""Beyond this, arithmetic sets the pace, and the hints' own instructions only cost time."""

_FITTING_SHARE, _KEPT_SHARE = 0.7, 0.25
"""Of the cache: what it holds with no help, and what the kept blocks may take on average."""

_SIGN_BIT = np.int32(-(2**31))


def may_pay(kernel: Kernel, runs: Runs, cache_bytes: int) -> bool:
    """Tell whether a kernel can give hints, and a stack that overflows the cache can gain."""
    problem = kernel.problem
    a_size, b_size, c_size = problem.block_sizes
    entry_bytes = (a_size + b_size) * problem.itemsize
    if not (
        kernel.target.gains_from_hints
        and isinstance(kernel.layout, TiledLayout)
        and not problem.dbcsr
        and entry_bytes >= max(_LEAST_ENTRY_BYTES, problem.flops / _MOST_FLOPS_A_BYTE)
        and len(runs.entries) <= _MOST_ENTRIES
    ):
        return False
    a_blocks, b_blocks = (_count_distinct(runs.entries[:, column]) for column in (0, 1))
    elements = a_blocks * a_size + b_blocks * b_size + len(runs) * c_size
    return elements * problem.itemsize > _FITTING_SHARE * cache_bytes > 0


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


def with_marks(entries: Indices, order: Indices, problem: Problem, cache_bytes: int) -> Indices:
    """Return the entries, with the sign bit set in each a and b that the cache need not keep."""
    count = len(order)
    a_size, b_size, _ = problem.block_sizes
    a_waits, b_waits = (_waits(entries[:, column], order) for column in (0, 1))
    # Over the stack, a block that is kept for w reads takes w / count of its size on average.
    held = (a_size * np.bincount(a_waits) + b_size * np.bincount(b_waits))[:count]
    held *= np.arange(count)
    room = int(_KEPT_SHARE * cache_bytes) // problem.itemsize
    horizon = int(np.searchsorted(held.cumsum(), room * count))
    marked = entries.copy()
    for column, waits in enumerate((a_waits, b_waits)):
        marked[:, column] |= (waits >= horizon) * _SIGN_BIT
    return marked


def _count_distinct(blocks: Indices) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(blocks))))


def _sums_before(values: Indices) -> Indices:
    return np.cumsum(values, dtype=np.int32) - values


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
