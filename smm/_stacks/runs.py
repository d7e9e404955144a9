"""Stacks of entries: checking them, sorting them into runs, and those into segments."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.checks import as_integers, check_range, check_stack_form
from smm._core.integers import starts_of
from smm._core.limits import MAX_INDEX

Indices = NDArray[np.int32]

SEGMENT_FIELDS = ("first", "end", "c", "slot", "part", "parts")
"""The columns of `Segments.table`, as `struct Segment` in the templates has them."""

FEW_ENTRIES = 16
BALANCED_WINDOW = 8192

_BLOCK_OF_C, _INT32 = itemgetter(2), np.dtype(np.int32)
_SHORT = 1000


def checked_entries(stack: Any, block_counts: Sequence[int]) -> Indices:
    """Return a checked int32 copy of a host stack of zero-based block indices."""
    entries = as_integers("stack", stack, (0, 3))
    check_stack_form("stack", entries.shape, entries.dtype)
    # For a short stack, one test is quicker than six. A negative index becomes a huge one.
    if len(entries) < _SHORT and not np.count_nonzero(entries.astype(np.uint64) >= block_counts):
        return entries.astype(np.int32, order="C")
    for column, (name, count) in enumerate(zip("abc", block_counts, strict=True)):
        place = f"stack[{{}}, {column}]"
        check_range(place, entries[:, column], 0, count - 1, f"{name} has {count} blocks")
    return np.array(entries, dtype=np.int32, order="C")


def checked_offsets(stack: Any, extents: Sequence[tuple[str, int, int]]) -> Indices:
    """Do the same for one-based offsets, given each buffer's name, length and block size."""
    entries = as_integers("stack", stack, (0, 3))
    check_stack_form("stack", entries.shape, entries.dtype)
    for column, (name, length, size) in enumerate(extents):
        meaning = f"offsets are one-based, {name} has {length} elements and its blocks {size}"
        last = min(length - size + 1, MAX_INDEX)
        check_range(f"stack[{{}}, {column}]", entries[:, column], 1, last, meaning)
    return np.array(entries, dtype=np.int32, order="C")


@dataclass(frozen=True)
class Segments:
    """Runs, split so that no worker gets too much.

    A segment is the entries `first` to `end` of the run for block `c`, and is `part` of that
    run's `parts`. A run in several parts owns the scratch slots from `slot` on, one a part.
    """

    table: Indices
    slots: int


class Runs:
    """A stack in order of its blocks of c. Entries of one run keep the order they came in."""

    def __init__(self, entries: Indices) -> None:
        blocks = entries[:, 2]
        if np.count_nonzero(blocks[1:] < blocks[:-1]):
            # One sort of distinct keys is stable too, and much faster than a stable argsort.
            keys = blocks.astype(np.int64) << 32 | np.arange(len(blocks))
            keys.sort()
            entries = entries.take(keys & 0xFFFFFFFF, axis=0)
        self.entries = entries
        starts = np.empty(len(entries) + 1, bool)
        starts[0] = starts[-1] = True
        np.not_equal(entries[1:, 2], entries[:-1, 2], out=starts[1:-1])
        (self.bounds,) = starts.nonzero()
        """Run i is the entries from `bounds[i]` to `bounds[i + 1]`."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def segments(self, length: int) -> Segments:
        """Split each run into equal parts of at most `length` entries."""
        first, end = self.bounds[:-1], self.bounds[1:]
        if len(self.entries) <= length or (end - first).max() <= length:
            table = np.zeros((len(first), len(SEGMENT_FIELDS)), np.int32)
            table[:, 0] = first
            table[:, 1] = end
            table[:, 2] = self.entries[first, 2]
            table[:, 5] = 1
            return Segments(table, 0)
        sizes = end - first
        parts = -(-sizes // length)
        slots = np.where(parts > 1, parts, 0)
        run = np.repeat(np.arange(len(sizes)), parts)
        part = np.arange(len(run)) - starts_of(parts)[run]
        start, size, count = self.bounds[run], sizes[run], parts[run]

        table = np.empty((len(run), len(SEGMENT_FIELDS)), np.int32)
        table[:, 0] = start + size * part // count
        table[:, 1] = start + size * (part + 1) // count
        table[:, 2] = self.entries[start, 2]
        table[:, 3] = starts_of(slots)[run]
        table[:, 4] = part
        table[:, 5] = count
        return Segments(table, int(slots.sum()))


class FewRuns(NamedTuple):
    """A stack of up to `FEW_ENTRIES`, sorted and with a segment for each run, for the CPU."""

    entries: Array
    segments: Array


def few_runs(stack: Any, block_counts: Sequence[int]) -> FewRuns | None:
    """Return those for a tiny stack of right entries, for which Python is quicker than NumPy."""
    if type(stack) in (list, tuple) and len(stack) <= FEW_ENTRIES:
        stack = as_integers("stack", stack, (0, 3))
    if type(stack) is not np.ndarray or stack.shape[1:] != (3,) or stack.dtype.kind not in "iu":
        return None
    if not 0 < (count := len(stack)) <= FEW_ENTRIES:
        return None
    (a_count, b_count, c_count), rows, last = block_counts, stack.tolist(), None
    rows.sort(key=_BLOCK_OF_C)
    entries, table = array("i"), array("i")
    for place, (a, b, c) in enumerate(rows):
        if not (0 <= a < a_count and 0 <= b < b_count and 0 <= c < c_count):
            return None
        entries.fromlist([a, b, c])
        if c == last:
            table[1 - len(SEGMENT_FIELDS)] = place + 1
        else:
            table.fromlist([place, place + 1, last := c, 0, 0, 1])
    width = len(SEGMENT_FIELDS)
    return FewRuns(_in_rows(entries, count, 3), _in_rows(table, len(table) // width, width))


def _in_rows(words: "array[int]", *shape: int) -> Array:
    pointer, length = words.buffer_info()
    return Array(words, pointer, shape, _INT32, length * words.itemsize, False)


def longest_first(segments: Segments) -> Segments:
    """Reorder segments so that the last ones to start are short.

    The parts of long runs lead, since their sums take longest. The others move only within a
    window, which keeps neighbouring blocks of c, and the operands they share, close in time.
    """
    table = segments.table
    window = np.where(table[:, 5] > 2, -1, np.arange(len(table)) // BALANCED_WINDOW)
    order = np.argsort((window << 32) - (table[:, 1] - table[:, 0]), kind="stable")
    return Segments(table.take(order, axis=0), segments.slots)


def count_distinct(blocks: Indices) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(blocks))))
