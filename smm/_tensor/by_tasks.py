"""A contraction as a list of tasks for the grouped GEMM."""

import numpy as np

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.integers import ranges
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._grouped.plans import launch_of_own
from smm._stacks.plans import run
from smm._tensor.keys import Integers
from smm._tensor.layouts import Layout
from smm._tensor.pairs import Pairs, check_count
from smm._tensor.problem import Method, Problem
from smm._tensor.subscripts import among


def by_tasks(
    queue: Queue, problem: Problem, pairs: Pairs, extents: dict[str, Integers], layout: Layout, *,
    keep: bool,
) -> Method:  # fmt: skip
    """`extents` has each long mode's extent in each pair."""
    a, b, c, device, dtype = problem.a, problem.b, pairs.c, queue.device, problem.dtype
    tasks, ops = _tasks(problem, pairs, extents, layout), (layout.op_a, layout.op_b)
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
        "tasks", c.structure, a.arranging(device, layout.orders.a),
        b.arranging(device, layout.orders.b), multiply,
        c.arranging(device, layout.orders.c, is_result=True),
    )  # fmt: skip


def _tasks(
    problem: Problem, pairs: Pairs, extents: dict[str, Integers], layout: Layout
) -> Integers:
    """Return a row for each field, and a column for each task."""
    tasks = np.ones((6, len(pairs.in_a)), np.int64)
    for row, group in enumerate((layout.rows, layout.columns, layout.summed)):
        for mode in group:
            tasks[row] *= extents[mode]
    if (longest := tasks[:3].max(initial=0)) > MAX_INDEX:
        raise SmmValueError(
            f"a block is a matrix with a side of {longest:,}, above the limit of {MAX_INDEX:,}; "
            "use smaller blocks"
        )
    tasks[3] = problem.a.structure.offsets[pairs.in_a]
    tasks[4] = problem.b.structure.offsets[pairs.in_b]
    tasks[5] = pairs.c.structure.offsets[pairs.in_c]
    return _looped(tasks, extents, layout) if layout.loops else tasks


def _looped(tasks: Integers, extents: dict[str, Integers], layout: Layout) -> Integers:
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
