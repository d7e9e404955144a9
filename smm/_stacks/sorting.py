"""Checking, sorting and cutting a stack on the GPU, as `runs.py` does on the host.

The sort is by radix, and stable. The runs come out whole, but in no particular order.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.integers import ceil_div, round_up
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


def has_wrong_entry(queue: Queue, stack: Array, limits: Limits) -> bool:
    """Wait for a stack that is not empty, and check it."""
    queue.clear(verdict := queue.scratch(1, _WORD))
    chunks = ceil_div(stack.shape[0], _LEAST_CHUNK)
    given = _as_arguments(stack)
    given |= {"chunk": _LEAST_CHUNK, "shift": 0, "digits": 1, "table": None}
    count = _reading("count", stack.dtype)
    parallel_for(queue, count, chunks, 0, **given, is_wrong=verdict, **limits._asdict())
    return bool(queue.download(verdict)[0])


class SortedStack:
    """A stack that is not empty, on its way into runs. It lives as long as the queue is open."""

    def __init__(self, queue: Queue, stack: Array, limits: Limits, *, check: bool) -> None:
        self._queue, self._is_cut, count = queue, False, stack.shape[0]
        bits = limits.most_c.bit_length()
        passes = max(ceil_div(bits, _MOST_DIGIT_BITS), 1)
        digit_bits = ceil_div(bits, passes)
        # A team walks through a chunk, and another through all chunks, so the two should be alike.
        chunk = round_up(math.isqrt(count), _LEAST_CHUNK)
        chunks, digits, head = ceil_div(count, chunk), 1 << digit_bits, len(Tally._fields)
        words = 1 + digits * chunks
        queue.clear(zeros := queue.scratch(head + passes * words, _WORD))
        self._tally = zeros.view(0, head)
        buffers = [queue.scratch((count, 3), _INT32) for _ in range(min(passes, 2))]

        for turn in range(passes):
            taken = zeros.view(head + turn * words, 1)
            table, to = zeros.view(head + turn * words + 1, words - 1), buffers[turn % 2]
            given = _as_arguments(stack)
            given |= {"chunk": chunk, "shift": turn * digit_bits, "digits": digits, "table": table}
            verdict = self._tally if check and not turn else None
            counting, scatter = _reading("count", stack.dtype), _reading("scatter", stack.dtype)
            parallel_for(queue, counting, chunks, 0, **given, is_wrong=verdict, **limits._asdict())
            parallel_for(queue, _RESERVE, digits, 0, table=table, chunks=chunks, taken=taken)
            parallel_for(queue, scatter, chunks, 0, **given, sorted=to)
            stack = to
        self.entries = stack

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
    size = stack.dtype.itemsize
    pitch, step = stack.strides or (3 * size, size)
    return {"stack": stack, "pitch": pitch // size, "step": step // size, "count": stack.shape[0]}
