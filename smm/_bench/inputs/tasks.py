"""Lists of tasks: from an .npy file, or from a contraction whose modes are fused."""

from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.inputs.contractions import Contraction, read_contraction
from smm._core.checks import check_range
from smm._core.errors import SmmError, SmmValueError
from smm._core.integers import ranges, starts_of
from smm._core.limits import MAX_INDEX
from smm._core.memo import remembered
from smm._grouped.tasks import TaskRuns, check_tasks_form
from smm._tensor.subscripts import among, besides

_MOST_TASKS = 10_000_000


@dataclass(frozen=True, eq=False)
class TaskList:
    """Tasks, over buffers that end with their last blocks."""

    tasks: NDArray[np.int64]

    @remembered
    def lengths(self) -> list[int]:
        """The elements of a, b and c."""
        m, n, k, *offsets = self.tasks.T
        sizes = m * k, k * n, m * n
        return [int((x + size).max(initial=1)) for x, size in zip(offsets, sizes, strict=True)]

    @property
    def shapes(self) -> int:
        return len(np.unique(self.tasks[:, :3], axis=0))

    @property
    def terms(self) -> int:
        """The multiply-adds of all tasks."""
        return int(self.tasks[:, :3].prod(axis=1, dtype=float).sum())

    @property
    def with_terms(self) -> NDArray[np.int64]:
        """The tasks that have no dimension of 0."""
        return self.tasks[self.tasks[:, :3].all(axis=1)]


def read_tasks(path: Path) -> TaskList:
    """Read a contraction's .npz file, or else an .npy file of tasks."""
    found = read_contraction(path) if path.suffix.lower() == ".npz" else _read_array(path)
    try:
        return fused(found) if isinstance(found, Contraction) else checked_tasks(found)
    except SmmError as error:
        raise SmmValueError(f"{path}: {error}") from None


def _read_array(path: Path) -> NDArray[Any]:
    try:  # Mapping it refuses a header that declares more than the file holds.
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise SmmValueError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise SmmValueError(
            f"{path} is cut short, damaged or not an .npy file of integers ({error}); write tasks "
            "with numpy.save, and a contraction with numpy.savez"
        ) from None


def checked_tasks(tasks: NDArray[Any]) -> TaskList:
    """Return a list that has something to time, and whose buffers can be made."""
    check_tasks_form(tasks.shape, tasks.dtype)
    check_count(len(tasks))
    for column, meaning in enumerate(["it is a dimension"] * 3 + ["it is an offset"] * 3):
        check_range(f"tasks[{{}}, {column}]", tasks[:, column], 0, MAX_INDEX, meaning)
    found = TaskList(np.array(tasks, np.int64, order="C"))
    if not found.terms:
        raise SmmValueError("no task has any elements, so there is nothing to time")
    for name, length in zip("abc", found.lengths, strict=True):
        check_length(name, length)
    TaskRuns(found.tasks, found.lengths)  # Refuses blocks of c that overlap.
    return found


def check_count(count: int, most: int = _MOST_TASKS) -> None:
    if count > most:
        raise SmmValueError(f"there are {count:,} tasks; the timer takes up to {most:,}")


def check_length(name: str, length: float) -> None:
    if length > MAX_INDEX:
        raise SmmValueError(
            f"{name} would have {length:,.0f} elements; the timer takes up to {MAX_INDEX:,}"
        )


def fused_orders(contraction: Contraction) -> tuple[str, str, str]:
    """Return the modes of a, b and c in the order that makes each block a batch of matrices."""
    batch, rows, summed, columns = _groups(contraction)
    return batch + rows + summed, batch + summed + columns, batch + rows + columns


def _groups(contraction: Contraction) -> tuple[str, str, str, str]:
    a, b, c = contraction.modes_a, contraction.modes_b, contraction.modes_c
    if lone := (set(a) ^ set(b)) - set(c):
        raise SmmValueError(
            f"the mode {min(lone)} cannot be fused; each must be in at least two of a, b and the "
            "result"
        )
    return among(among(a, b), c), besides(a, b), besides(a, c), besides(b, a)


def fused(contraction: Contraction) -> TaskList:
    """Return a task for each pair of blocks that meet and each index of their batch, in a's order.

    Each block is taken to have the order of `fused_orders` already. Blocks lie end to end, those of
    a and b in the order of their coordinates' rows, and those of c in ascending order.
    """
    batch, rows, summed, columns = _groups(contraction)

    def split(name: str, modes: str, coords: NDArray[np.int64], free: str) -> list[NDArray[Any]]:
        """Return for each block: its kept and shared coordinates, three extents, and its offset."""
        sizes = {x: contraction.sizes[x][coords[:, place]] for place, x in enumerate(modes)}
        groups = ([np.ones(len(coords)), *map(sizes.__getitem__, x)] for x in (batch, free, summed))
        extents = np.array([np.prod(group, axis=0) for group in groups])
        check_length(name, extents.clip(1).prod(axis=0).sum())
        places = (coords[:, [*map(modes.index, batch + some)]] for some in (free, summed))
        extents = extents.astype(np.int64)
        return [*places, *extents, starts_of(extents.prod(axis=0))]

    kept_a, inner_a, h, m, k, in_a = split("a", contraction.modes_a, contraction.coords_a, rows)
    kept_b, inner_b, _, n, _, in_b = split("b", contraction.modes_b, contraction.coords_b, columns)
    left, right = _pairs(*np.split(_ranks(np.concatenate([inner_a, inner_b])), [len(m)]))
    h, m, n, k = h[left], m[left], n[right], k[left]

    results = _ranks(kept_a)[left] * len(kept_b) + _ranks(kept_b)[right]
    _, firsts, blocks = np.unique(results, return_index=True, return_inverse=True)
    check_length("c", (h * m * n)[firsts].sum(dtype=float))
    check_count(h.sum())
    in_c = starts_of((h * m * n)[firsts])[blocks]
    tasks = np.stack([m, n, k, in_a[left], in_b[right], in_c], axis=1).repeat(h, axis=0)
    if batch:
        tasks[:, 3:] += ranges(0, h)[:, None] * tasks[:, [0, 2, 0]] * tasks[:, [2, 1, 1]]
    return checked_tasks(tasks)


def _ranks(coords: NDArray[np.int64]) -> NDArray[Any]:
    """Number the distinct rows in ascending order. Rows without columns are all alike."""
    return np.unique(np.pad(coords, [(0, 0), (0, 1)]), axis=0, return_inverse=True)[1].ravel()


def _pairs(left: NDArray[Any], right: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the places in both lists of every pair of equal keys."""
    order = np.argsort(right, kind="stable")
    firsts = np.searchsorted(right[order], left)
    counts = np.searchsorted(right[order], left, side="right") - firsts
    starts = starts_of(counts)
    check_count(starts[-1])
    places = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], counts)
    return np.repeat(np.arange(len(left)), counts), order[places]
