"""Products of tasks of mixed shapes: for one call, or planned for many."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smm._core.arrays import Array, check_apart, common_dtype
from smm._core.checks import as_integers, check_factor, check_switch
from smm._core.errors import CompileError, SmmError, SmmTypeError, SmmValueError, host_memory
from smm._core.handles import with_handle
from smm._core.libraries import for_numpy, is_device_array, look_at, note_written, operand
from smm._core.log import warn_once
from smm._devices.device import Device, Queue
from smm._devices.registry import default_device, device_for
from smm._grouped import gpu
from smm._grouped.cpu import CpuTaskLaunch
from smm._grouped.kernels import tall_tiles_pay
from smm._grouped.problem import TaskProblem
from smm._grouped.tasks import (
    FIELDS,
    TaskRuns,
    check_coefficients_shape,
    check_tasks_form,
    converted_coefficients,
)
from smm._stacks.launch import StackLaunch
from smm._stacks.once import queue_of_blocks
from smm._stacks.plans import Output, run
from smm._stacks.problem import check_op
from smm._stacks.sorting import can_read


class _Request(NamedTuple):
    """What a launch is made from. Of the tasks, only the form has been checked."""

    tasks: Any
    coefficients: Any
    lengths: tuple[int, int, int]
    problem: TaskProblem
    deterministic: bool


class TaskPlan:
    """Tasks, prepared for many products. Get one from `plan_tasks`, never by calling this class.

    A plan owns a copy of its tasks and coefficients. Any thread may call it, on any stream.
    """

    def __init__(self, device: Device, request: _Request, launch: StackLaunch | None) -> None:
        problem = request.problem
        self._device, self._launch, self._ops = device, launch, (problem.op_a, problem.op_b)
        self._dtype, self._lengths = problem.dtype, request.lengths
        self._form = (*(each * self._dtype.itemsize for each in self._lengths), *[self._dtype] * 3)

    def __repr__(self) -> str:
        a, b, c = self._lengths
        return f"<TaskPlan for {self._dtype} a[{a}] b[{b}] c[{c}] on {self._device.name}>"

    def __reduce__(self) -> Any:
        raise SmmTypeError("a plan cannot be pickled or copied; call plan_tasks where it is needed")

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Output,
        *,
        alpha: complex = 1,
        beta: complex = 1,
        stream: Any = None,
    ) -> Output:
        """Run the product on any arrays of the planned lengths and dtype. Update and return c."""
        left, right, out = _buffers(a, b, c)
        form = left.nbytes, right.nbytes, out.nbytes, left.dtype, right.dtype, out.dtype
        if form != self._form:
            raise self._mismatch(left, right, out)
        alpha = check_factor("alpha", alpha, self._dtype)
        beta = check_factor("beta", beta, self._dtype)
        if out.on_device and self._device.is_host:
            raise SmmValueError("c is on a GPU, but the plan is for the CPU; plan again")
        note_written(c)
        try:
            self._run(left, right, out, alpha, beta, stream)
        except MemoryError:
            with host_memory():  # Only here, since entering it takes microseconds.
                raise
        return c

    def _run(
        self, a: Array, b: Array, c: Array, alpha: complex, beta: complex, stream: Any
    ) -> None:
        device = self._device
        if c.on_device or device.is_host:
            with device.queue(stream, c, a, b) as queue:
                run(queue, self._launch, a, b, c, alpha, beta)
            return
        left, right, out = (device.upload(each.owner) for each in (a, b, c))
        self._run(left, right, out, alpha, beta, stream)
        c.owner[...] = device.download(out, stream)
        del left, right, out
        device.free_dropped()

    def _mismatch(self, *operands: Array) -> SmmError:
        for found, length in zip(operands, self._lengths, strict=True):
            if (size := math.prod(found.shape)) != length:
                return SmmValueError(
                    f"{found.name} has {size} elements, but the plan is for {length}; plan again"
                )
        found = next(found for found in operands if found.dtype != self._dtype)
        return SmmTypeError(
            f"{found.name} has dtype {found.dtype}, but the plan is for {self._dtype}; plan again"
        )


def multiply_tasks(
    a: Any,
    b: Any,
    c: Output,
    tasks: ArrayLike,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    op_a: str = "N",
    op_b: str = "N",
    coefficients: ArrayLike | None = None,
    deterministic: bool = True,
    check: bool = True,
    device: str | None = None,
    stream: Any = None,
) -> Output:
    """Scale c by beta, then add `alpha * coefficient * A @ B` to each task's block; return c.

    Args:
        a, b, c: Buffers of row-major blocks: C-contiguous arrays of one dtype and any shape, from
            NumPy or any library with DLPack. They are taken flat, and used in place.
        tasks: Rows (m, n, k, offset in a, offset in b, offset in c), in any order, on the host or
            on a GPU. Offsets count elements from 0. Blocks of c must be the same or apart.
        alpha, beta: Factors. With alpha 0, a and b are not read; with beta 0, c is not.
        op_a, op_b: "N", "T" if that operand's blocks are stored transposed, or "C" to conjugate
            them too.
        coefficients: A factor for each task, on the host or on a GPU.
        deterministic: False allows atomic adds, whose rounding varies from run to run.
        check: False never waits for the arrays' GPU, and so trusts tasks that are there. Any others
            are always checked.
        device: "cpu", "cuda", "hip" or a numbered GPU such as "cuda:1". By default the work runs
            where the arrays are.
        stream: A GPU stream or its handle. By default, the one that the arrays are on.
    """
    with host_memory():
        arrays, check = _buffers(a, b, c), check_switch("check", check)
        request = _request(arrays, tasks, coefficients, op_a, op_b, deterministic)
        alpha = check_factor("alpha", alpha, request.problem.dtype)
        beta = check_factor("beta", beta, request.problem.dtype)
        if arrays[2].on_device:
            _multiply_on_gpu(arrays, request, alpha, beta, check, device, stream)
        else:
            _new_plan(arrays, request, device, stream)._run(*arrays, alpha, beta, stream)
    note_written(c)
    return c


def plan_tasks(
    a: Any,
    b: Any,
    c: Any,
    tasks: ArrayLike,
    *,
    op_a: str = "N",
    op_b: str = "N",
    coefficients: ArrayLike | None = None,
    deterministic: bool = True,
    device: str | None = None,
    stream: Any = None,
) -> TaskPlan:
    """Check and sort tasks, and divide their work, once for many products.

    The arguments are those of `multiply_tasks`. The values of a, b and c are not read, and
    `stream` only says where tasks and coefficients on the GPU may still be being written.
    """
    with host_memory():
        arrays = _buffers(a, b, c)
        request = _request(arrays, tasks, coefficients, op_a, op_b, deterministic)
        return with_handle(_new_plan(arrays, request, device, stream), arrays[2].shape)


def _buffers(a: Any, b: Any, c: Any) -> tuple[Array, Array, Array]:
    left, right, out = arrays = operand("a", a), operand("b", b), operand("c", c, output=True)
    check_apart(out, left, right)
    return arrays


def _request(
    arrays: Sequence[Array], tasks: Any, coefficients: Any, op_a: Any, op_b: Any, deterministic: Any
) -> _Request:
    """Its tasks and coefficients are each an `Array` on a GPU, or else a NumPy array."""
    dtype = np.dtype(common_dtype(*arrays))
    ops = check_op("op_a", op_a), check_op("op_b", op_b)
    op_a, op_b = ("T" if op == "C" and dtype.kind != "c" else op for op in ops)
    if type(tasks) is not np.ndarray and is_device_array(tasks):
        tasks = look_at(tasks, "tasks")
    else:
        tasks = as_integers("tasks", for_numpy("tasks", tasks), (0, FIELDS))
    check_tasks_form(tasks.shape, tasks.dtype)
    if coefficients is not None:
        coefficients = _checked_coefficients(coefficients, tasks.shape[0], arrays[2])
    a, b, c = (each.nbytes // dtype.itemsize for each in arrays)
    is_fixed = check_switch("deterministic", deterministic)
    problem = TaskProblem(dtype, op_a, op_b, coefficients is not None)
    return _Request(tasks, coefficients, (a, b, c), problem, is_fixed)


def _checked_coefficients(given: Any, count: int, c: Array) -> Array | NDArray[Any]:
    if not is_device_array(given):
        return converted_coefficients(for_numpy("coefficients", given), count, c.dtype)
    found = operand("coefficients", given)
    check_coefficients_shape(found.shape, count)
    common_dtype(c, found)
    if c.on_device:
        check_apart(c, found)
    return found


def _new_plan(arrays: Sequence[Array], request: _Request, device: Any, stream: Any) -> TaskPlan:
    a, b, c = arrays
    home = device_for(device, c, a, b)
    if home.is_host:
        try:
            return TaskPlan(home, request, _cpu_launch(home, request, stream))
        except CompileError as error:
            if device is not None or (home := default_device()).is_host:
                raise
            warn_once(f"host arrays are copied to {home.name}, since {error}")
    return TaskPlan(home, request, _kept_gpu_launch(home, request, stream))


def launch_of_own(
    queue: Queue, columns: NDArray[Any], lengths: tuple[int, int, int], dtype: np.dtype[Any],
    op_a: str, op_b: str, *, keep: bool, coefficients: NDArray[Any] | None = None,
) -> StackLaunch | None:  # fmt: skip
    """Return the launch for tasks that smm has listed itself, with a row for each field."""
    device, problem = queue.device, TaskProblem(dtype, op_a, op_b, coefficients is not None)
    if device.is_host:
        return _cpu_launch(device, _Request(columns.T, coefficients, lengths, problem, True), None)
    problem = problem._replace(
        is_tall=tall_tiles_pay(device.target, dtype, columns[:3]),
        is_sorted=bool(columns[:2].all() and (columns[5, 1:] >= columns[5, :-1]).all()),
    )
    request = _Request(columns.T, coefficients, lengths, problem, True)
    tasks = replace(device.upload(columns), shape=columns.T.shape, strides=columns.T.strides)
    factors = None if coefficients is None else device.upload(coefficients)
    return _gpu_launch(queue, request, tasks, factors, check=True, keep=keep, stream=None)


def _cpu_launch(cpu: Device, request: _Request, stream: Any) -> StackLaunch | None:
    if not len(runs := TaskRuns(_downloaded(request.tasks, stream), request.lengths)):
        return None
    coefficients, problem = _downloaded(request.coefficients, stream), request.problem
    return CpuTaskLaunch(cpu, runs, coefficients, problem.dtype, problem.op_a, problem.op_b)


def _downloaded(data: Any, stream: Any) -> Any:
    return device_for(None, data).download(data, stream) if isinstance(data, Array) else data


def _multiply_on_gpu(
    arrays: Sequence[Array], request: _Request, alpha: complex, beta: complex, check: bool,
    device: Any, stream: Any,
) -> None:  # fmt: skip
    a, b, c = arrays
    home = device_for(device, c, a, b)
    tables = _on_gpu(home, request, stream)
    with queue_of_blocks(home, stream, arrays, *tables) as queue:
        if tables[0] is not request.tasks and (queue.is_capturing or not check):
            TaskRuns(_downloaded(request.tasks, stream), request.lengths)  # A check with no wait.
            check = False
        launch = _gpu_launch(queue, request, *tables, check=check, keep=False, stream=stream)
        run(queue, launch, a, b, c, alpha, beta)


def _kept_gpu_launch(device: Device, request: _Request, stream: Any) -> StackLaunch | None:
    """Tables from elsewhere are prepared apart from the user's streams."""
    tables = _on_gpu(device, request, stream)
    is_users = tables[0] is request.tasks or tables[-1] is request.coefficients
    with (
        device.current(),
        device.queue(stream if is_users else device.side_stream, *tables) as queue,
    ):
        return _gpu_launch(queue, request, *tables, check=True, keep=True, stream=stream)


def _on_gpu(device: Device, request: _Request, stream: Any) -> list[Array]:
    """Return the tasks, and any coefficients, where the device's kernels can read them."""
    tables = []
    for table in (request.tasks, request.coefficients):
        if isinstance(table, Array) and device_for(None, table) is device and can_read(table):
            tables.append(table)
        elif table is not None:
            values = _downloaded(table, stream)
            if table is request.tasks and values.dtype != np.int32:  # Each type has its kernels.
                values = values.real.astype(np.int64, copy=False)  # An empty table may be complex.
            tables.append(device.upload(values))
    return tables


def _gpu_launch(
    queue: Queue, request: _Request, tasks: Array, coefficients: Array | None = None, *,
    check: bool, keep: bool, stream: Any,
) -> StackLaunch | None:  # fmt: skip
    if not tasks.nbytes:
        return None
    return gpu.prepare(
        queue, request.problem, tasks, coefficients, request.lengths,
        deterministic=request.deterministic, check=check, keep=keep,
    ) or _refuse(request, stream)  # fmt: skip


def _refuse(request: _Request, stream: Any) -> NoReturn:
    """Have the host name the first wrong task."""
    TaskRuns(_downloaded(request.tasks, stream), request.lengths)
    raise SmmValueError("tasks changed during the call; pass the stream that writes it")
