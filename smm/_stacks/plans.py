"""Stack products: planning them, and running a plan."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from smm._core.arrays import Array, check_apart, common_dtype
from smm._core.checks import as_integers, check_factor, check_stack_form, check_switch
from smm._core.errors import (
    CompileError,
    SmmError,
    SmmMemoryError,
    SmmTypeError,
    SmmValueError,
    host_memory,
)
from smm._core.handles import with_handle
from smm._core.libraries import note_written, operand
from smm._core.limits import MAX_INDEX
from smm._core.log import warn_once
from smm._devices.device import Device, Queue
from smm._devices.registry import default_device, device_for, on_host
from smm._stacks import resident
from smm._stacks.kernels.catalogue import to_settings
from smm._stacks.kernels.family import Kernel
from smm._stacks.launch import StackLaunch, bind, variant_for
from smm._stacks.problem import Problem, check_op, make_problem
from smm._stacks.resident import Bound
from smm._stacks.runs import Runs, checked_entries
from smm._stacks.scaling import scale
from smm._stacks.selection.choice import Choice, recent_selector, selector

Output = TypeVar("Output")

_MOST_PROBLEMS = 4096
_problems: dict[Hashable, Problem] = {}
"""For each form of a call that has passed the checks."""


@dataclass(frozen=True)
class PlanInfo:
    """Where and how a plan runs."""

    device: str
    """Such as "cpu" or "cuda:0"."""
    source: str
    """Says "autotuned" if a tuning table supplied the parameters, else "predicted"."""
    parameters: Mapping[str, Any] = field(hash=False)
    """The kernel's parameters, for reports. Their names and values may change in any release."""


class StackPlan:
    """A stack, prepared for many products. Get one from `plan_stack`, never by calling this class.

    A plan owns a copy of its stack. Any thread may call it, on any stream.
    """

    def __init__(
        self,
        device: Device,
        choice: Choice,
        runs: Runs | Bound,
        block_counts: Sequence[int],
        *,
        once: bool = False,
    ) -> None:
        kernel, problem = choice.kernel, choice.kernel.problem
        self._device, self._problem, self._dtype = device, problem, problem.numpy_dtype
        self._shapes = problem.array_shapes(block_counts)
        self._form = (*self._shapes, *[self._dtype] * 3)
        self._launch: StackLaunch | None = None
        if isinstance(runs, Bound):
            kernel, self._launch = runs
        elif len(runs):
            kernel = variant_for(device, kernel, runs, once=once)
            self._launch = bind(device, kernel, runs)
        self._source, self._parameters = choice.source, kernel.parameters

    @property
    def info(self) -> PlanInfo:
        """The device, the kernel's parameters, and whether they were tuned or predicted."""
        return PlanInfo(self._device.name, self._source, to_settings(self._parameters))

    def __repr__(self) -> str:
        a, b, c = self._shapes
        return f"<StackPlan for {self._dtype} a{a} b{b} c{c} on {self._device.name}>"

    def __reduce__(self) -> Any:
        raise SmmTypeError("a plan cannot be pickled or copied; call plan_stack where it is needed")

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
        """Run the product on any arrays of the planned shapes and dtype. Update and return c."""
        left, right, out = operand("a", a), operand("b", b), operand("c", c, output=True)
        if (left.shape, right.shape, out.shape, left.dtype, right.dtype, out.dtype) != self._form:
            raise self._mismatch(left, right, out)
        check_apart(out, left, right)
        alpha = check_factor("alpha", alpha, self._dtype)
        beta = check_factor("beta", beta, self._dtype)
        note_written(c)
        if out.on_device:
            if self._device.is_host:
                raise SmmValueError("c is on a GPU, but the plan is for the CPU; plan again")
            self._run(left, right, out, alpha, beta, stream)
        else:
            with host_memory():
                self._run_from_host(left, right, out, alpha, beta, stream)
        return c

    def _run(
        self, a: Array, b: Array, c: Array, alpha: complex, beta: complex, stream: Any
    ) -> None:
        with self._device.queue(stream, c, a, b) as queue:
            run(queue, self._launch, a, b, c, alpha, beta)

    def _run_from_host(
        self, a: Array, b: Array, c: Array, alpha: complex, beta: complex, stream: Any
    ) -> None:
        device = self._device
        if device.is_host:
            self._run(a, b, c, alpha, beta, stream)
            return
        left, right, out = (device.upload(each.owner) for each in (a, b, c))
        self._run(left, right, out, alpha, beta, stream)
        c.owner[...] = device.download(out, stream)
        del left, right, out
        device.free_dropped()

    def _mismatch(self, *operands: Array) -> SmmError:
        for found, shape in zip(operands, self._shapes, strict=True):
            if found.shape != shape:
                return SmmValueError(
                    f"{found.name} has shape {found.shape}, but the plan is for {shape}; plan again"
                )
        found = next(found for found in operands if found.dtype != self._dtype)
        return SmmTypeError(
            f"{found.name} has dtype {found.dtype}, but the plan is for {self._dtype}; plan again"
        )


def plan_stack(
    a: Any,
    b: Any,
    c: Any,
    stack: ArrayLike,
    *,
    op_a: str = "N",
    op_b: str = "N",
    deterministic: bool = True,
    device: str | None = None,
    stream: Any = None,
) -> StackPlan:
    """Check and sort a stack, and compile its kernel, once for many products.

    The arguments are those of `multiply_stack`. The values of a, b and c are not read, and
    `stream` only says where a stack on the GPU may still be being written.
    """
    with host_memory():
        arrays, problem = checked_arrays(a, b, c, op_a, op_b, deterministic)
        plan = new_plan(arrays, problem, stack, device, stream, once=False)
        return with_handle(plan, arrays[2].shape)


def run(
    queue: Queue, launch: StackLaunch | None, a: Array, b: Array, c: Array, alpha: complex,
    beta: complex,
) -> None:  # fmt: skip
    """Start a product. An empty stack has no launch."""
    if launch and alpha != 0:  # As in BLAS, a and b are not read when alpha is 0.
        launch(queue, a, b, c, alpha, beta)
    elif beta != 1:
        scale(queue, c, beta)


def checked_arrays(
    a: Any, b: Any, c: Any, op_a: Any, op_b: Any, deterministic: Any
) -> tuple[tuple[Array, Array, Array], Problem]:
    left, right, out = arrays = operand("a", a), operand("b", b), operand("c", c, output=True)
    check_apart(out, left, right)
    form = (
        left.shape[1:], right.shape[1:], out.shape[1:], left.dtype, right.dtype, out.dtype,
        op_a, op_b, deterministic,
    )  # fmt: skip
    is_plain = type(op_a) is type(op_b) is str and type(deterministic) is bool
    problem = _problems.get(form) if is_plain else None
    if not problem or max(left.shape[0], right.shape[0], out.shape[0]) > MAX_INDEX:
        problem = _problem_of(left, right, out, op_a, op_b, deterministic)
        if len(_problems) >= _MOST_PROBLEMS:
            _problems.clear()
        if is_plain:
            _problems[form] = problem
    return arrays, problem


def new_plan(
    arrays: Sequence[Array], problem: Problem, stack: Any, device: Any, stream: Any, *, once: bool
) -> StackPlan:
    left, right, out = arrays
    home = device_for(device, out, left, right)
    counts = left.shape[0], right.shape[0], out.shape[0]
    try:
        return plan_on(home, problem, stack, counts, stream, once=once)
    except CompileError as error:
        if device is not None or not home.is_host or (gpu := default_device()).is_host:
            raise
        warn_once(f"host arrays are copied to {gpu.name}, since {error}")
        return plan_on(gpu, problem, stack, counts, stream, once=once)


def plan_on(
    device: Device, problem: Problem, stack: Any, counts: Sequence[int], stream: Any = None, *,
    once: bool = False,
) -> StackPlan:  # fmt: skip
    choice = (recent_selector if once else selector)(device.target, device.model).choose(problem)
    runs = _prepared(device, choice.kernel, stack, counts, stream)
    return StackPlan(device, choice, runs, counts, once=once)


def _prepared(
    device: Device, kernel: Kernel, stack: Any, counts: Sequence[int], stream: Any
) -> Runs | Bound:
    """Check and sort a stack: on the GPU if it is there or is long, and there is room."""
    if (found := resident.readable_on(device, stack)) and found.nbytes:
        with suppress(SmmMemoryError), device.queue(stream, found) as queue:
            return resident.prepare(queue, kernel, found, counts)
    entries = as_integers("stack", on_host("stack", stack, stream), (0, 3))
    check_stack_form("stack", entries.shape, entries.dtype)
    if not (found or device.is_host) and len(entries) > resident.LONG and entries.dtype.isnative:
        with suppress(SmmMemoryError):
            return resident.prepare_upload(device, kernel, entries, counts)
    return Runs(checked_entries(entries, counts))


def _problem_of(a: Array, b: Array, c: Array, op_a: Any, op_b: Any, deterministic: Any) -> Problem:
    for each in (a, b, c):
        if len(each.shape) != 3:
            raise SmmValueError(
                f"{each.name} has shape {each.shape}; it must be (blocks, rows, columns), so pass "
                f"a single matrix as {each.name}[None]"
            )
        if each.shape[0] > MAX_INDEX:
            raise SmmValueError(
                f"{each.name} has {each.shape[0]:,} blocks, above the limit of {MAX_INDEX:,}; "
                "split it"
            )
    m, k = a.shape[1:] if check_op("op_a", op_a) == "N" else a.shape[:0:-1]
    depth, n = b.shape[1:] if check_op("op_b", op_b) == "N" else b.shape[:0:-1]
    if depth != k:
        raise SmmValueError(
            f"a has shape {a.shape}, so k is {k} with op_a={op_a!r}, but b has shape {b.shape}, so "
            f"k is {depth} with op_b={op_b!r}; check the shapes and the ops"
        )
    if c.shape[1:] != (m, n):
        raise SmmValueError(
            f"c has shape {c.shape}, but a and b give blocks of {m} x {n}; it must be "
            f"({c.shape[0]}, {m}, {n})"
        )
    is_fixed = check_switch("deterministic", deterministic)
    return make_problem((m, n, k), common_dtype(a, b, c), op_a, op_b, is_fixed)
