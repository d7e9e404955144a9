"""The product of a stack that is used once. On a GPU, the stack never visits the host."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from smm._core.arrays import DEFAULT_STREAM, Array
from smm._core.checks import check_factor, check_switch
from smm._core.errors import CompileError, host_memory
from smm._core.libraries import note_written
from smm._devices.device import Device, Queue
from smm._devices.registry import device_for, on_host
from smm._stacks.kernels.family import Kernel
from smm._stacks.launch import AtomicLaunch, CpuLaunch, PassingLaunch, StackLaunch, for_runs
from smm._stacks.plans import Output, checked_arrays, new_plan, run
from smm._stacks.problem import Problem
from smm._stacks.resident import readable_on, refuse
from smm._stacks.runs import checked_entries, count_distinct, few_runs
from smm._stacks.selection.choice import recent_selector
from smm._stacks.sorting import SortedStack, sorting_sources

_ON_DEFAULT_STREAM = Array(None, 0, (0,), np.dtype(np.uint8), 0, stream=DEFAULT_STREAM)


def multiply_stack(
    a: Any,
    b: Any,
    c: Output,
    stack: ArrayLike,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    op_a: str = "N",
    op_b: str = "N",
    deterministic: bool = True,
    check: bool = True,
    device: str | None = None,
    stream: Any = None,
) -> Output:
    """Scale c by beta, then do `c[ic] += alpha * a[ia] @ b[ib]` for each entry; return c.

    Args:
        a, b, c: Blocks, of shapes (na, m, k), (nb, k, n) and (nc, m, n): C-contiguous arrays of
            one dtype, from NumPy or any library with DLPack, used in place.
        stack: Zero-based entries (ia, ib, ic), in any order, on the host or on a GPU.
        alpha, beta: Factors. With alpha 0, a and b are not read; with beta 0, c is not.
        op_a, op_b: "N", "T" to transpose that operand's blocks, or "C" to conjugate them too.
        deterministic: False allows atomic adds, whose rounding varies from run to run.
        check: Whether to wait for a stack that is on the arrays' GPU, and check its indices. Any
            other is always checked.
        device: "cpu", "cuda", "hip" or a numbered GPU such as "cuda:1". By default the work runs
            where the arrays are.
        stream: A GPU stream or its handle. By default, the one that the arrays are on.
    """
    arrays, problem = checked_arrays(a, b, c, op_a, op_b, deterministic)
    dtype, check = problem.numpy_dtype, check_switch("check", check)
    alpha, beta = check_factor("alpha", alpha, dtype), check_factor("beta", beta, dtype)
    try:
        multiply_once(arrays, problem, stack, alpha, beta, check, device, stream)
    except MemoryError:
        with host_memory():  # Only here, since entering it takes microseconds.
            raise
    note_written(c)
    return c


def multiply_once(
    arrays: Sequence[Array], problem: Problem, stack: Any, alpha: complex, beta: complex,
    check: bool, device: Any, stream: Any,
) -> None:  # fmt: skip
    """Do as `multiply_stack`, given checked arrays and factors."""
    a, b, c = arrays
    if not c.on_device:
        _multiply_from_host(arrays, problem, stack, alpha, beta, device, stream)
        return
    home, launch = device_for(device, c, a, b), None
    entries, runs = _on_gpu(home, stack, arrays, stream)
    with queue_of_blocks(home, stream, arrays, entries) as queue:
        if entries.nbytes:
            kernel = recent_selector(home.target, home.model).choose(problem).kernel
            launch = _prepared(queue, kernel, arrays, entries, runs, check and runs is None)
        run(queue, launch, a, b, c, alpha, beta)


def queue_of_blocks(
    device: Device, stream: Any, arrays: Sequence[Array], *tables: Array
) -> AbstractContextManager[Queue]:
    """The tables' streams are waited for, but only a, b and c choose the one to launch on."""
    a, b, c = arrays
    chooser = [_ON_DEFAULT_STREAM] * (stream is c.stream is a.stream is b.stream is None)
    return device.queue(stream, c, a, b, *chooser, *tables)


def _multiply_from_host(
    arrays: Sequence[Array], problem: Problem, stack: Any, alpha: complex, beta: complex,
    device: Any, stream: Any,
) -> None:  # fmt: skip
    """A plan does this, unless making it would take longer than the product."""
    a, b, c = arrays
    home, launch = device_for(device, c), None
    if home.is_host and (few := few_runs(stack, (a.shape[0], b.shape[0], c.shape[0]))):
        try:
            kernel = recent_selector(home.target, home.model).choose(problem).kernel
            launch = CpuLaunch(home, kernel, few)
        except CompileError:  # The plan will turn to a GPU, or report it.
            pass
    if launch:
        with home.queue(stream) as queue:
            run(queue, launch, a, b, c, alpha, beta)
    else:
        plan = new_plan(arrays, problem, stack, device, stream, once=True)
        plan._run_from_host(a, b, c, alpha, beta, stream)


def _on_gpu(
    device: Device, stack: Any, arrays: Sequence[Array], stream: Any
) -> tuple[Array, int | None]:
    """Return a stack on the device. One that the host has checked comes with its number of runs."""
    if found := readable_on(device, stack):
        return found, None
    entries = checked_entries(on_host("stack", stack, stream), [each.shape[0] for each in arrays])
    return device.upload(entries), count_distinct(entries[:, 2])


def _prepared(
    queue: Queue,
    kernel: Kernel,
    arrays: Sequence[Array],
    stack: Array,
    runs: int | None,
    check: bool,
) -> StackLaunch:
    """Return a launch for this queue alone. Only a check waits, and then learns the exact sizes."""
    (a, b, c), device, count = arrays, queue.device, stack.shape[0]
    counts = a.shape[0], b.shape[0], c.shape[0]
    most = counts[0] - 1, counts[1] - 1, counts[2] - 1
    if -1 in most:
        refuse(queue, stack, counts)
    most_runs, is_deterministic = runs or min(count, c.shape[0]), kernel.problem.deterministic
    likely = for_runs(kernel, count / most_runs, padded=is_deterministic and not check)
    needed = sorting_sources(device.target, stack, most[2], cuts=is_deterministic)
    device.compile_ahead((likely.source, *needed))
    if not is_deterministic:
        ordered = SortedStack(queue, stack, most, check=check)
        atomic = AtomicLaunch(device, likely, ordered.entries)
        if check and ordered.tally().is_wrong:
            refuse(queue, stack, counts)
        return atomic

    launch = PassingLaunch(device, likely, count)
    ordered = SortedStack(queue, stack, most, launch.room(queue, count, most_runs), check=check)
    launch.bind(queue, ordered.entries, runs)  # The sort runs meanwhile.
    if check:
        tally = ordered.tally()
        if tally.is_wrong:
            refuse(queue, stack, counts)
        runs = tally.runs
        if runs == most_runs or for_runs(kernel, count / runs) is likely:
            launch.narrow(tally)
            return launch
        # The runs are fewer and longer than was likely.
        launch = PassingLaunch(device, for_runs(kernel, count / runs, padded=True), count)
        ordered.cut_again(launch.room(queue, count, runs), counts=False)
        launch.bind(queue, ordered.entries, runs)
    return launch
