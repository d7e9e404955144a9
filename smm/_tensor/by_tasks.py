"""A contraction as a list of tasks for the grouped GEMM."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.integers import ranges
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._grouped.plans import launch_of_own
from smm._grouped.tasks import FIELDS
from smm._stacks.plans import run
from smm._tensor.keys import Integers
from smm._tensor.layouts import Layout
from smm._tensor.pairs import Pairs, check_count
from smm._tensor.problem import Method, Problem
from smm._tensor.subscripts import among


def by_tasks(queue: Queue, problem: Problem, pairs: Pairs, layout: Layout, *, keep: bool) -> Method:
    a, b, c, device, dtype = problem.a, problem.b, pairs.c, queue.device, problem.dtype
    tasks, ops = _tasks(problem, pairs, layout), (layout.op_a, layout.op_b)
    lengths = a.structure.elements, b.structure.elements, c.structure.elements
    if layout.is_swapped:
        tasks, ops = tasks[[1, 0, 2, 4, 3, 5]], (ops[1], ops[0])
        lengths = lengths[1], lengths[0], lengths[2]
    launch = launch_of_own(queue, tasks, lengths, dtype, *ops, keep=keep)
    is_swapped = layout.is_swapped

    def multiply(queue: Queue, x: Array, y: Array, alpha: complex) -> Array:
        left, right = (y, x) if is_swapped else (x, y)
        run(queue, launch, left, right, result := queue.empty(lengths[2], dtype), alpha, 0)
        return result

    a, b = (
        each._replace(conjugates=False) if op == "C" else each
        for each, op in ((a, layout.op_a), (b, layout.op_b))
    )
    return Method(
        "tasks", c.structure, problem.arranging(device, a, layout.orders.a),
        problem.arranging(device, b, layout.orders.b), multiply,
        problem.arranging(device, c, layout.orders.c, is_result=True),
    )  # fmt: skip


def _tasks(problem: Problem, pairs: Pairs, layout: Layout) -> NDArray[Any]:
    """Return a row for each field, and a column for each task."""
    a, b, c, in_a, in_b = problem.a, problem.b, pairs.c, pairs.in_a, pairs.in_b
    sides = a.fused(layout.rows), b.fused(layout.columns), a.fused(layout.summed)
    is_short = max(each.structure.elements for each in (a, b, c)) <= MAX_INDEX
    if not is_short and (longest := max(side.max(initial=0) for side in sides)) > MAX_INDEX:
        raise SmmValueError(
            f"a block is a matrix with a side of {longest:,}, above the limit of {MAX_INDEX:,}; "
            "use smaller blocks"
        )
    tasks = np.empty((FIELDS, len(in_a)), np.int32 if is_short else np.int64)
    fields = *sides, *(each.structure.offsets for each in (a, b, c))
    blocks = in_a, in_b, in_a, in_a, in_b, pairs.in_c
    for row, values, places in zip(tasks, fields, blocks, strict=True):
        values.astype(row.dtype).take(places, out=row, mode="clip")  # "raise" would take a copy.
    if not layout.loops:
        return tasks
    extents = {x: a.fused(x)[in_a] if x in a.letters else b.fused(x)[in_b] for x in layout.loops}
    return _looped(tasks, extents, layout)


def _looped(tasks: NDArray[Any], extents: dict[str, Integers], layout: Layout) -> NDArray[Any]:
    """Repeat each task for all indices of the loops, and move its offsets to their matrices."""
    counts = np.prod([extents[mode] for mode in layout.loops], axis=0, dtype=float)
    check_count(counts.sum())
    counts = counts.astype(np.int64)
    tasks, rest = tasks.repeat(counts, axis=1), ranges(0, counts)
    lengths = {mode: extents[mode].repeat(counts) for mode in layout.loops}
    indices = {}
    for mode in layout.loops[:0:-1]:
        rest, indices[mode] = np.divmod(rest, lengths[mode])
    indices[layout.loops[0]] = rest
    m, n, k = tasks[:3]
    for offsets, order, step in zip(tasks[3:], layout.orders, (m * k, k * n, m * n), strict=True):
        for mode in among(order, layout.loops)[::-1]:
            offsets += indices[mode] * step
            step *= lengths[mode]
    return tasks
