"""A list of tasks on a GPU, bound to its kernels. The tasks never visit the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Launch, Queue
from smm._devices.exclusive import PerQueue
from smm._grouped.atomic import AtomicTasks
from smm._grouped.kernels import CLASSES, grouped_config, segment_kernel
from smm._grouped.listing import Class, Lists, listing_sources, make_lists, upper_bounds
from smm._grouped.problem import TaskProblem
from smm._stacks.launch import StackLaunch
from smm._stacks.scaling import scale

_BLIND_WAVES = 8
"""Without the counts, the thread blocks of so many waves take the segments in turn."""


def prepare(
    queue: Queue, problem: TaskProblem, tasks: Array, coefficients: Array | None,
    lengths: tuple[int, int, int], *, deterministic: bool, check: bool, keep: bool,
) -> StackLaunch | None:  # fmt: skip
    """Return a launch for tasks that are not empty, or None if a check finds a wrong one.

    With `keep` it is checked, owns all it needs and serves any queue. Else it lives while this
    queue is open. Only a check waits.
    """
    device = queue.device
    if not (deterministic or check or keep):  # Once the tasks are sorted, atomic adds gain nothing.
        return AtomicTasks(device, problem, tasks, coefficients, lengths)
    device.compile_ahead(listing_sources(device.target, problem, tasks.dtype, lengths[2]))
    lists = make_lists(queue, problem, tasks, lengths, device.empty if keep else queue.scratch)
    if keep:
        queue.hold(lists)
        if coefficients:
            queue.hold(own := device.empty(coefficients.shape, problem.dtype))
            queue.copy(own, coefficients)
            coefficients = own
    classes, is_covered = upper_bounds(device, tasks.shape[0]), False
    if check or keep:
        tally = lists.wait(queue)
        if tally.is_wrong:
            return None
        classes, is_covered = tally.classes, tally.covered == lengths[2]
    return SortedTasks(
        queue, problem, lists, coefficients, classes, is_covered=is_covered,
        is_counted=check or keep, keep=keep,
    )  # fmt: skip


class SortedTasks(StackLaunch):
    """A kernel for each class of blocks that has segments, or may have."""

    def __init__(
        self, queue: Queue, problem: TaskProblem, lists: Lists, coefficients: Array | None,
        classes: list[Class], *, is_covered: bool, is_counted: bool, keep: bool,
    ) -> None:  # fmt: skip
        device, target = queue.device, queue.device.target
        config = grouped_config(target, problem.dtype, problem.is_tall)
        present = {kind: x for kind, x in zip(CLASSES, classes, strict=True) if x.segments}
        sources = [segment_kernel(target, problem, kind) for kind in present]
        device.compile_ahead(sources)
        grids, tickets, values = [], 0, 0
        for (kind, each), source in zip(present.items(), sources, strict=True):
            program, warps = device.load(source), config.slot_warps(kind)
            grid = ceil_div(each.segments * warps * target.warp, source.threads)
            most = device.most_warps * target.warp // source.threads
            if not is_counted:
                most = _BLIND_WAVES * device.resident_blocks(program)
            grids.append((program, min(grid, most)))
            tickets = max(tickets, each.slots * warps)
            values = max(values, each.slots * warps * target.warp * config.lane_values(kind))

        def bind(partials: Array | None, tickets: Array | None) -> list[Launch]:
            given = {"coefficients": coefficients, "partials": partials, "tickets": tickets}
            return [Launch(*each, **lists._asdict(), **given) for each in grids]

        summed = config.staged.tile.engine.summed
        self._launches = PerQueue(bind, values, summed, tickets, keep=keep)
        self._is_covered, self._lists, self._coefficients = is_covered, lists, coefficients

    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        launches = self._launches.on(queue)
        if beta != 1 and not self._is_covered:
            scale(queue, c, beta)
            beta = 1
        for launch in launches:
            launch(queue, a=a, b=b, c=c, alpha=alpha, beta=beta)

    def tasks(self, queue: Queue) -> tuple[NDArray[np.int64], NDArray[Any] | None]:
        """Wait for the tasks that add something, with a row for each field; and their factors."""
        columns, places = self._lists.tasks(queue)
        return columns, queue.download(self._coefficients)[places] if self._coefficients else None
