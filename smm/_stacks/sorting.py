"""Checking, sorting and cutting a stack on the GPU, as `runs.py` does on the host.

The sort is by radix, ascending and stable. A launch costs the host as much as a short stack costs
the GPU, so one launch does a whole pass of such a stack, and an only pass cuts the runs too.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.integers import ceil_div, round_up, split_evenly
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._stacks.runs import SEGMENT_FIELDS

_MOST_DIGIT_BITS = 10
_THREADS, _STEPS = 256, 4
_LEAST_CHUNK = _THREADS * _STEPS
_SHORT = 32 * _LEAST_CHUNK
"""Up to here, each thread block counts the whole stack sooner than another launch would."""
_PROGRESS_WORDS = 4
_INT32, _WORD = np.dtype(np.int32), np.dtype(np.uint32)


class SortTotals(NamedTuple):
    """What the device has found: the words of the templates' `struct Tally`, in their order."""

    is_wrong: int
    slots: int
    segments: int
    runs: int


class Limits(NamedTuple):
    """The range of each field of an entry."""

    least: int
    most_a: int
    most_b: int
    most_c: int


class Cut(NamedTuple):
    """How runs are to be cut, and the room for that. See `room_to_cut`."""

    length: int
    segments: Array | None
    rows: int
    tickets: Array | None
    """These are cleared on the way, for the product."""
    ticket_count: int


class _Pass(NamedTuple):
    """Column 2 has the block of c, or the low half of a key, and column 1 has its high half."""

    column: int
    shift: int
    digits: int


_NO_CUT = Cut(0, None, 0, None, 0)


def can_read(stack: Array) -> bool:
    """Tell whether the kernels can read a stack on the device as it lies."""
    size = stack.dtype.itemsize
    is_aligned = not math.gcd(stack.pointer, *(stack.strides or ())) % size
    return is_aligned and stack.dtype.isnative


def table_steps(table: Array) -> tuple[int, int]:
    """Return the elements between rows, and between fields. A key is a row of equal fields."""
    if not table.strides:
        return (1, 0) if len(table.shape) == 1 else (table.shape[1], 1)
    pitch, step, *_ = (*table.strides, 0)
    return pitch // table.dtype.itemsize, step // table.dtype.itemsize


def sorting_sources(
    target: Target, stack: Array, most_c: int = MAX_INDEX, *, cuts: bool
) -> tuple[Source, ...]:
    """Return the kernels that a `SortedStack` will start."""
    return _needed(target, stack.dtype, len(_passes(most_c)) == 1, stack.shape[0] > _SHORT, cuts)


def ordering_sources(target: Target, dtype: np.dtype[Any], most: int) -> tuple[Source, ...]:
    """Return all kernels that `ascending_order` may need for keys of a dtype."""
    return _needed(target, dtype, len(_passes(most)) == 1, True, False)


def ascending_order(queue: Queue, keys: Array, most: int) -> Array:
    """Return the stable permutation that sorts keys, as int32 with a stride, in scratch memory.

    There must be a key, and `can_read` must hold. Those outside 0 to `most` may land anywhere.
    """
    entries = SortedStack(queue, keys, (0, 0, most), check=False).entries
    return replace(entries.view(0, keys.shape[0]), strides=(3 * _INT32.itemsize,))


def has_wrong_entry(queue: Queue, stack: Array, limits: Limits) -> bool:
    """Wait for a stack that is not empty, and check it."""
    tally, (pitch, step), count = queue.mailbox(), table_steps(stack), stack.shape[0]
    queue.launch(
        _kernel(queue.device.target, "check", stack.dtype), ceil_div(count, _LEAST_CHUNK),
        fields=stack, pitch=pitch, step=step, count=count, chunk=_LEAST_CHUNK, tally=tally,
        **limits._asdict(),
    )  # fmt: skip
    return bool(SortTotals(*queue.collect(tally)).is_wrong)


def room_to_cut(
    queue: Queue, count: int, length: int, most_runs: int, *, tickets: int = 0, pads: bool = False
) -> Cut:
    """Allocate a table for segments of at most `length`. With `pads`, its other rows are zeros."""
    rows = most_runs + (count - most_runs) // length
    segments = queue.scratch((rows, len(SEGMENT_FIELDS)), _INT32)
    if pads:
        queue.clear(segments)
    return Cut(length, segments, rows, queue.scratch(tickets, _WORD) if tickets else None, tickets)


class SortedStack:
    """A stack that is not empty, on its way into runs. It lives as long as the queue is open.

    `most` has the highest index of each column. With `check`, a call of `tally` must follow.
    """

    def __init__(
        self, queue: Queue, stack: Array, most: tuple[int, int, int], cut: Cut | None = None, *,
        check: bool,
    ) -> None:  # fmt: skip
        target, count, passes = queue.device.target, stack.shape[0], _passes(most[2])
        self._queue, self._tally = queue, queue.mailbox() if check else None
        cuts_later = cut is not None and len(passes) > 1
        progress = queue.scratch(_PROGRESS_WORDS, _WORD) if cuts_later else None
        length, segments, rows, tickets, ticket_count = _NO_CUT if cuts_later or not cut else cut
        chunk, table, spare = _LEAST_CHUNK, None, None
        if count > _SHORT:  # A thread block reads its chunk, and a row of the table for each chunk.
            chunk = round_up(8 * math.isqrt(count), _LEAST_CHUNK)
            table = queue.scratch(ceil_div(count, chunk) << _MOST_DIGIT_BITS, _WORD)
        chunks = ceil_div(count, chunk)

        for turn, (column, shift, digits) in enumerate(passes):
            (pitch, step), to = table_steps(stack), spare or queue.scratch((count, 3), _INT32)
            if table:
                queue.launch(
                    _kernel(target, "count", stack.dtype), chunks, fields=stack, pitch=pitch,
                    step=step, count=count, chunk=chunk, column=column, shift=shift, digits=digits,
                    table=table,
                )  # fmt: skip
            queue.launch(
                _kernel(target, "scatter", stack.dtype), chunks + bool(segments), fields=stack,
                pitch=pitch, step=step, count=count, chunk=chunk, column=column, shift=shift,
                digits=digits, table=table, numbers=len(stack.shape) == 1, sorted=to,
                most_a=most[0], most_b=most[1], most_c=most[2], length=length, segments=segments,
                rows=rows, tickets=tickets, ticket_count=ticket_count, progress=progress,
                tally=None if turn else self._tally,
            )  # fmt: skip
            stack, spare = to, stack if turn else None
        self.entries = stack
        if cut and progress:
            self._cut(cut, progress)

    def cut_again(self, cut: Cut, *, counts: bool) -> None:
        """Start another cut, after `tally`. If it `counts`, a call of `tally` must follow too."""
        self._tally = self._queue.mailbox() if counts else None
        self._queue.clear(progress := self._queue.scratch(_PROGRESS_WORDS, _WORD))
        self._cut(cut, progress)

    def tally(self) -> SortTotals:
        """Wait for the device."""
        assert self._tally
        words, self._tally = self._queue.collect(self._tally), None
        return SortTotals(*words)

    def _cut(self, cut: Cut, progress: Array) -> None:
        queue, count = self._queue, self.entries.shape[0]
        queue.launch(
            _kernel(queue.device.target, "cut"), ceil_div(count, _THREADS), entries=self.entries,
            count=count, progress=progress, tally=self._tally, **cut._asdict(),
        )  # fmt: skip


@functools.cache
def _kernel(target: Target, step: str, index: np.dtype[Any] | None = None) -> Source:
    warps = _THREADS // target.warp
    rows = {"count": 1, "scatter": warps + 2}.get(step, 0)
    name = f"smm_stacks_sorting_{step}" + ("" if index is None else f"_{index.name}")
    return render(
        f"stacks/sorting/{step}", name, target, threads=_THREADS, index=index, steps=_STEPS,
        shared_bytes=8 * warps + (rows * _WORD.itemsize << _MOST_DIGIT_BITS),
    )  # fmt: skip


@functools.cache
def _needed(
    target: Target, dtype: np.dtype[Any], is_one_pass: bool, is_long: bool, cuts: bool
) -> tuple[Source, ...]:
    steps = ("count", "scatter") if is_long else ("scatter",)
    dtypes = (dtype,) if is_one_pass or dtype == _INT32 else (dtype, _INT32)
    sources = tuple(_kernel(target, step, each) for each in dtypes for step in steps)
    return (*sources, _kernel(target, "cut")) if cuts and not is_one_pass else sources


def _passes(most: int) -> tuple[_Pass, ...]:
    return _passes_over(most.bit_length() or 1)


@functools.cache
def _passes_over(bits: int) -> tuple[_Pass, ...]:
    passes: list[_Pass] = []
    for column, width in (2, min(bits, 32)), (1, bits - 32):
        if width > 0:
            _, step = split_evenly(width, _MOST_DIGIT_BITS)
            passes += (_Pass(column, x, 1 << min(step, width - x)) for x in range(0, width, step))
    return tuple(passes)
