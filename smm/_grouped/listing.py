"""Checking, sorting and cutting a table of tasks on the GPU. See templates/grouped/listing/."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.integers import ceil_div, ranges, round_up
from smm._devices.device import Device, Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._grouped.kernels import CLASSES, grouped_config
from smm._grouped.problem import TaskProblem, table_arguments
from smm._stacks.sorting import ascending_order, ordering_sources, table_steps

_STEPS = ("survey", "sum_chunks", "gather", "cut")
_LEAST_CHUNK = 128
_TERM_WORDS, _SEGMENT_WORDS = 4, 6
"""The sizes of `Term` and `Segment` in templates/grouped/segments.j2."""
_TALLY_WORDS, _RANK_WORDS = 20, 2 * 48
"""Of its `struct Tally`: those that the host reads, and the two counts for each rank after them."""
_WORD = np.dtype(np.int64)

Allocate = Callable[[int | tuple[int, ...], DTypeLike], Array]


class Class(NamedTuple):
    """The counts of one class of blocks. `work_as_large` is its work if it joins the large one."""

    tasks: int
    work: int
    work_as_large: int
    first_segment: int
    segments: int
    slots: int


class ListTotals(NamedTuple):
    """What the device has found: the words of the templates' `struct Tally`, in their order."""

    is_wrong: int
    covered: int
    """The elements of c that the tasks add to."""
    classes: list[Class]


class Lists(NamedTuple):
    """The arguments of the kernels that sum segments."""

    terms: Array
    segments: Array
    tally: Array

    def wait(self, queue: Queue) -> ListTotals:
        words = queue.download(self.tally.view(0, _TALLY_WORDS))
        classes = words[2:].reshape(len(CLASSES), -1).tolist()
        return ListTotals(int(words[0]), int(words[1]), [Class(*each) for each in classes])

    def tasks(self, queue: Queue) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Read back the tasks that add something, with a row for each field; and their places."""
        table, classes = queue.download(self.segments), self.wait(queue).classes
        segments = np.concatenate([table[x.first_segment :][: x.segments] for x in classes])
        # Each segment of a run names all of its terms.
        runs = segments[np.unique(segments.view(np.int32)[:, 2], return_index=True)[1]]
        first, end, m, n = runs.view(np.int32)[:, 2:6].T
        terms = queue.download(self.terms)[ranges(first, end - first)]
        m, n, c = (each.repeat(end - first) for each in (m, n, runs[:, 0]))
        k, places = terms.view(np.int32)[:, 6:].T
        return np.stack([m, n, k, terms[:, 0], terms[:, 1], c])[:, k > 0], places[k > 0]


def upper_bounds(device: Device, count: int) -> list[Class]:
    """Return the most segments and slots that so many tasks can give each class."""
    cores = device.multiprocessors
    return [
        Class(count, 0, 0, 0, count + each.by_tiles * cores, each.by_depth * cores)
        for each in device.target.fitted.spreads
    ]


def listing_sources(
    target: Target, problem: TaskProblem, index: np.dtype[Any], c_length: int
) -> Iterator[Source]:
    yield from (kernel(target) for kernel in _kernels(target, problem, index))
    if not problem.is_sorted:
        yield from ordering_sources(target, _WORD, c_length)


def make_lists(
    queue: Queue, problem: TaskProblem, tasks: Array, lengths: tuple[int, int, int],
    allocate: Allocate,
) -> Lists:  # fmt: skip
    """Start to write the lists, into what `allocate` gives. Wrong tasks leave them empty."""
    device, count, c_length = queue.device, tasks.shape[0], lengths[2]
    survey, sum_chunks, gather, cut = _kernels(device.target, problem, tasks.dtype)
    rows = count + sum(each.segments - count for each in upper_bounds(device, count))
    terms, segments = allocate((count, _TERM_WORDS), _WORD), allocate((rows, _SEGMENT_WORDS), _WORD)
    queue.clear(tally := allocate(_TALLY_WORDS + _RANK_WORDS, _WORD))

    # A team walks through a chunk, and through the sums of all chunks, so the two should be alike.
    chunk = round_up(math.isqrt(count), _LEAST_CHUNK)
    chunks, table = ceil_div(count, chunk), table_arguments(tasks) | {"chunk": chunk}
    keys, blocks, chunk_work = (queue.scratch(size, _WORD) for size in (count, count, chunks))
    found: dict[str, Any] = {"c_length": c_length, "tally": tally}
    parallel_for(
        queue, survey, chunks, 0, **table, a_length=lengths[0], b_length=lengths[1], keys=keys,
        **found,
    )  # fmt: skip

    ordered: dict[str, Any] = {"order": None, "order_step": 0, "chunk_work": chunk_work}
    if not problem.is_sorted:
        order = ascending_order(queue, keys, c_length)
        ordered |= {"order": order, "order_step": table_steps(order)[0]}
    parallel_for(queue, sum_chunks, chunks, 0, **table, **ordered)
    found |= {"terms": terms, "blocks": blocks}
    parallel_for(queue, gather, chunks, 0, **table, **ordered, keys=keys, **found)

    table["chunk"] = device.target.warp
    for is_census in (True, False):
        parallel_for(
            queue, cut, ceil_div(count, device.target.warp), 0, **table, segments=segments,
            multiprocessors=device.multiprocessors, is_census=is_census, **found,
        )  # fmt: skip
    return Lists(terms, segments, tally)


@functools.cache
def _kernels(target: Target, problem: TaskProblem, index: np.dtype[Any]) -> list[TeamKernel]:
    config = grouped_config(target, problem.dtype, problem.is_tall)
    return [team_kernel(f"grouped/listing/{step}", index=index, config=config) for step in _STEPS]
