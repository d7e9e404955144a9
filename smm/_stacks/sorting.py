"""Checking, sorting and cutting a stack on the GPU, as `runs.py` does on the host.

The sort is by radix, ascending and stable.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.integers import ceil_div, round_up, split_evenly
from smm._devices.device import Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._stacks.runs import SEGMENT_FIELDS

_MOST_DIGIT_BITS = 10
_LEAST_CHUNK = 128
_INT32, _WORD = np.dtype(np.int32), np.dtype(np.uint32)
_RESERVE, _CUT = (team_kernel(f"stacks/sorting/{step}") for step in ("reserve", "cut"))


class Tally(NamedTuple):
    """What the device has found, in the order of its words there."""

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


def can_read(stack: Array) -> bool:
    """Tell whether the kernels can read a stack on the device as it lies."""
    size = stack.dtype.itemsize
    return stack.dtype.isnative and not any(
        x % size for x in (stack.pointer, *(stack.strides or ()))
    )


def sorting_sources(target: Target, stack: Array, *, cuts: bool) -> Iterator[Source]:
    """Yield the kernels that a stack's first pass needs, and `cut`."""
    kernels = _reading("count", stack.dtype), _RESERVE, _reading("scatter", stack.dtype)
    return (kernel(target) for kernel in (*kernels, *[_CUT] * cuts))


def ordering_sources(target: Target, dtype: np.dtype[Any], most: int) -> Iterator[Source]:
    """Yield the kernels that `ascending_order` needs for keys of a dtype."""
    for each in (dtype, _INT32)[: len(_passes(most))]:
        yield from (_reading(step, each)(target) for step in ("count", "scatter"))
    yield _RESERVE(target)


def ascending_order(queue: Queue, keys: Array, most: int) -> Array:
    """Return the stable permutation that sorts keys, as int32 with a stride, in scratch memory.

    There must be a key, and `can_read` must hold. Those outside 0 to `most` may land anywhere.
    """
    entries, count = _sorted(queue, keys, Limits(0, 0, 0, most), None), keys.shape[0]
    return replace(entries.view(0, count), strides=(3 * _INT32.itemsize,))


def has_wrong_entry(queue: Queue, stack: Array, limits: Limits) -> bool:
    """Wait for a stack that is not empty, and check it."""
    queue.clear(verdict := queue.scratch(1, _WORD))
    chunks = ceil_div(stack.shape[0], _LEAST_CHUNK)
    given = _as_arguments(stack)
    given |= {"chunk": _LEAST_CHUNK, "column": 2, "shift": 0, "digits": 1, "table": None}
    count = _reading("count", stack.dtype)
    parallel_for(queue, count, chunks, 0, **given, is_wrong=verdict, **limits._asdict())
    return bool(queue.download(verdict)[0])


class SortedStack:
    """A stack that is not empty, on its way into runs. It lives as long as the queue is open."""

    def __init__(self, queue: Queue, stack: Array, limits: Limits, *, check: bool) -> None:
        self._queue, self._is_cut = queue, False
        queue.clear(tally := queue.scratch(len(Tally._fields), _WORD))
        self._tally, self.entries = tally, _sorted(queue, stack, limits, tally if check else None)

    def cut(self, length: int, most_runs: int, *, pads: bool) -> Array:
        """Return a table with room for the segments. With `pads`, its other rows are zeros."""
        queue, count = self._queue, self.entries.shape[0]
        if self._is_cut:
            queue.clear(self._tally)
        self._is_cut, rows = True, most_runs + (count - most_runs) // length
        segments = queue.scratch((rows, len(SEGMENT_FIELDS)), _INT32)
        if pads:
            queue.clear(segments)
        parallel_for(
            queue, _CUT, ceil_div(count, queue.device.target.warp), 0, entries=self.entries,
            count=count, length=length, segments=segments, tally=self._tally,
        )  # fmt: skip
        return segments

    def tally(self) -> Tally:
        """Wait for the device."""
        return Tally(*self._queue.download(self._tally).tolist())


def _reading(step: str, dtype: np.dtype[Any]) -> TeamKernel:
    return team_kernel(f"stacks/sorting/{step}", index=dtype)


def _as_arguments(stack: Array) -> dict[str, Any]:
    """A list of keys reads as a stack with three equal columns."""
    size, count = stack.dtype.itemsize, stack.shape[0]
    if len(stack.shape) == 1:
        (pitch,), step = stack.strides or (size,), 0
    else:
        pitch, step = stack.strides or (3 * size, size)
    return {"stack": stack, "pitch": pitch // size, "step": step // size, "count": count}


def _passes(most: int) -> list[tuple[int, int, int]]:
    """Return each pass's column, shift and number of digits. Column 1 has a key's high half."""
    bits, passes = max(most.bit_length(), 1), []
    for column, width in (2, min(bits, 32)), (1, bits - 32):
        if width > 0:
            _, step = split_evenly(width, _MOST_DIGIT_BITS)
            passes += [(column, x, 1 << min(step, width - x)) for x in range(0, width, step)]
    return passes


def _sorted(queue: Queue, stack: Array, limits: Limits, verdict: Array | None) -> Array:
    """Return a stack, or numbered keys, as sorted int32 entries."""
    count, passes = stack.shape[0], _passes(limits.most_c)
    # A team walks through a chunk, and another through all chunks, so the two should be alike.
    chunk = round_up(math.isqrt(count), _LEAST_CHUNK)
    chunks, most_digits = ceil_div(count, chunk), max(digits for *_, digits in passes)
    table, totals = queue.scratch(most_digits * chunks, _WORD), queue.scratch(most_digits, _WORD)
    buffers = [queue.scratch((count, 3), _INT32) for _ in passes[:2]]
    for turn, (column, shift, digits) in enumerate(passes):
        given, to = _as_arguments(stack), buffers[turn % 2]
        given |= {"chunk": chunk, "column": column, "shift": shift, "digits": digits}
        given |= {"table": table}
        counting, scatter = _reading("count", stack.dtype), _reading("scatter", stack.dtype)
        queue.clear(table)
        parallel_for(queue, counting, chunks, 0, **given, is_wrong=verdict, **limits._asdict())
        parallel_for(queue, _RESERVE, digits, 0, table=table, chunks=chunks, totals=totals)
        numbers = len(stack.shape) == 1
        parallel_for(queue, scatter, chunks, 0, **given, totals=totals, numbers=numbers, sorted=to)
        stack, verdict = to, None
    return stack
