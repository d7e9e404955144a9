"""Lists of tasks on the host: checking them and their coefficients, and sorting them into runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import SmmError, SmmIndexError, SmmTypeError, SmmValueError
from smm._core.integers import stable_order
from smm._core.limits import MAX_ENTRIES, MAX_INDEX

Integers = NDArray[np.int64]

FIELDS = 6
"""Of a task: m, n, k, and its offsets in a, b and c."""

_CHECKED_AT_ONCE = 8192
"""So many tasks stay in the cache between the passes over them."""


def check_tasks_form(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Check what can be known of tasks without reading them."""
    if shape[1:] != (FIELDS,):
        raise SmmValueError(
            f"tasks has shape {shape}; it must be (count, 6): m, n, k, and offsets in a, b and c"
        )
    if shape[0] > MAX_ENTRIES:
        raise SmmValueError(
            f"tasks has {shape[0]:,} rows, above the limit of {MAX_ENTRIES:,}; split it"
        )
    if dtype.kind not in "iu" and shape[0]:
        raise SmmTypeError(f"tasks has dtype {dtype}; it must hold integers of up to 64 bits")


def check_coefficients_shape(shape: tuple[int, ...], count: int) -> None:
    if shape != (count,):
        raise SmmValueError(
            f"coefficients has shape {shape}; it must be ({count},), with one for each task"
        )


def converted_coefficients(values: Any, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a copy of host coefficients in the blocks' dtype."""
    if np.ma.is_masked(values):
        raise SmmValueError("coefficients has masked values; remove or fill them")
    try:
        given = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise SmmValueError(f"coefficients is not a regular array of numbers: {error}") from error
    check_coefficients_shape(given.shape, count)
    if given.dtype.kind not in "biufc":
        raise SmmTypeError(f"coefficients has dtype {given.dtype}; pass numbers")
    if given.dtype.kind == "c" and dtype.kind != "c":
        raise SmmTypeError(
            f"coefficients has dtype {given.dtype}, but the blocks are real; pass complex blocks"
        )
    with np.errstate(all="ignore"):
        converted = given.astype(dtype)
    if given.dtype != dtype and (is_lost := np.isinf(converted) & np.isfinite(given)).any():
        place = is_lost.argmax()
        raise SmmValueError(
            f"coefficients[{place}] is {given[place]}, beyond the range of {dtype}; scale in "
            "steps, or use double precision"
        )
    return converted


class TaskRuns:
    """Checked tasks in order of their blocks of c, without those that add nothing.

    The tasks of one run keep the order they came in. `lengths` are the elements of a, b and c.
    """

    def __init__(self, tasks: NDArray[Any], lengths: Sequence[int]) -> None:
        self.columns = columns = _checked_columns(tasks, lengths)
        """A row for each field, and a column for each task."""
        self.order: Integers | None = None
        """Where each task was in the list, unless all have stayed in place."""
        has_empty = not columns[:3].all()
        if has_empty:
            self._take(np.flatnonzero(np.logical_and(columns[0], columns[1])))
        if np.count_nonzero((c := self.columns[5])[1:] < c[:-1]):
            self._take(stable_order(c))
        m, n, k, _, _, c = self.columns
        ends, is_new = c + m * n, c[1:] != c[:-1]
        is_other = is_new | (m[1:] != m[:-1]) | (n[1:] != n[:-1])
        if np.count_nonzero(is_other & (c[1:] < ends[:-1])):
            raise self._overlap()
        if has_empty and not k.all():
            self._take(np.flatnonzero(k))
            is_new = np.diff(self.columns[5]) != 0
        starts = np.ones(self.columns.shape[1] + 1, bool)
        starts[1:-1] = is_new
        (self.bounds,) = starts.nonzero()
        """Run i is the tasks from `bounds[i]` to `bounds[i + 1]`."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def _take(self, places: Integers) -> None:
        self.columns = self.columns.take(places, axis=1)
        self.order = places if self.order is None else self.order[places]

    def _overlap(self) -> SmmError:
        """Name the first task whose block of c overlaps another, and the first such other."""
        m, n, _, _, _, c = self.columns
        places = np.arange(len(c)) if self.order is None else self.order
        # Of the tasks that share a block, only the first matters.
        blocks, firsts = np.unique(np.stack([c, m, n], axis=1), axis=0, return_index=True)
        (c, m, n), places = blocks.T, places[firsts]
        ends, overlaps = c + m * n, np.zeros(len(c), bool)
        overlaps[1:] = c[1:] < np.maximum.accumulate(ends)[:-1]
        overlaps[:-1] |= ends[:-1] > c[1:]
        one = min(np.flatnonzero(overlaps), key=places.item)
        others = (c < ends[one]) & (ends > c[one]) & (places != places[one])
        other = min(np.flatnonzero(others), key=places.item)
        return SmmValueError(
            f"tasks[{places[one]}] has a block of {m[one]} x {n[one]} at {c[one]} in c, which "
            f"overlaps that of tasks[{places[other]}], of {m[other]} x {n[other]} at {c[other]}; "
            "blocks of c must be the same or apart"
        )


def _checked_columns(tasks: NDArray[Any], lengths: Sequence[int]) -> Integers:
    """Return a transposed copy. Read as unsigned, a negative number is a huge one."""
    columns = np.empty((FIELDS, len(tasks)), np.int64)
    limits = np.array(lengths)[:, None]
    for first in range(0, len(tasks), _CHECKED_AT_ONCE):
        part = columns[:, first : first + _CHECKED_AT_ONCE]
        part[...] = tasks[first : first + _CHECKED_AT_ONCE].T
        is_wrong = part[:3].view(np.uint64) > MAX_INDEX
        sizes = part.take((0, 2, 0), axis=0) * part.take((2, 1, 1), axis=0)
        is_wrong |= (part[3:] < 0) | (part[3:] > limits - sizes)
        if np.count_nonzero(is_wrong):
            place = first + int(is_wrong.any(axis=0).argmax())
            raise _fault(place, tasks[place].tolist(), lengths)
    return columns


def _fault(place: int, task: list[int], lengths: Sequence[int]) -> SmmError:
    for column, name in enumerate("mnk"):
        if not 0 <= task[column] <= MAX_INDEX:
            return SmmValueError(
                f"tasks[{place}, {column}] is {task[column]}, but {name} goes from 0 to {MAX_INDEX}"
            )
    m, n, k = task[:3]
    sizes = m * k, k * n, m * n
    which = next(x for x in range(3) if not 0 <= task[3 + x] <= lengths[x] - sizes[x])
    last = lengths[which] - sizes[which]
    return SmmIndexError(
        f"tasks[{place}, {3 + which}] is {task[3 + which]}, but {'abc'[which]} has "
        f"{lengths[which]} elements and this block {sizes[which]}; "
        + (f"use 0 to {last}" if last >= 0 else "check the task's m, n and k")
    )
