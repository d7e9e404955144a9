"""The product of two plain batches."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from smm._batches.kernel import LARGEST_TILE, batch_kernel
from smm._batches.operands import Operand, batch_axes, batch_shape
from smm._core.arrays import Array, check_apart, common_dtype, look_at_numpy
from smm._core.checks import check_factor
from smm._core.errors import SmmValueError, host_memory
from smm._core.libraries import in_library_of, note_written, operand
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._devices.registry import device_for
from smm._stacks.once import multiply_once
from smm._stacks.problem import Triplet, make_problem, make_triplet
from smm._stacks.scaling import scale

_ENTRIES_AT_ONCE = 2**15


def bmm(
    a: Any, b: Any, *, out: Any = None, alpha: complex = 1, beta: complex = 0, stream: Any = None
) -> Any:
    """Return `alpha * a @ b + beta * out`, in `out` if that is given, else in a's library.

    Args:
        a, b: Of shapes (..., m, k) and (..., k, n), with any strides. Their leading axes
            broadcast, as in `numpy.matmul`.
        out: C-contiguous, and apart from both.
        alpha, beta: Factors. With alpha 0, a and b are not read; with beta 0, out is not.
        stream: A GPU stream or its handle. By default, the one that the arrays are on.
    """
    with host_memory():
        left, right = Operand.of("a", a), Operand.of("b", b)
        (m, k), (depth, n), dtype = left.array.shape[-2:], right.array.shape[-2:], left.array.dtype
        common_dtype(left.array, right.array)
        alpha, beta = check_factor("alpha", alpha, dtype), check_factor("beta", beta, dtype)
        if k != depth:
            raise SmmValueError(
                f"a has shape {left.array.shape} and b has {right.array.shape}; a's {k} columns "
                f"must match b's {depth} rows"
            )
        triplet, batch = make_triplet(m or 1, n or 1, k or 1), batch_shape(left, right)
        if (count := math.prod(batch)) > MAX_INDEX:
            raise SmmValueError(
                f"the batch has {count:,} matrices, above the limit of {MAX_INDEX:,}"
            )
        check_apart(replace(left.array, nbytes=0), right.array)  # They may overlap.
        device, result = device_for(None, left.array, right.array), out
        if out is None:
            if beta != 0:
                raise SmmValueError(f"beta is {beta}, but there is no out to scale; pass out")
            result = device.empty_like(a, (*batch, m, n), dtype, stream)
        c = operand("out", result, output=True)
        if out is not None:
            _check_out(c, (*batch, m, n), left, right)
            note_written(out)

        is_product = bool(c.nbytes and k and alpha != 0)
        if not (is_product and _by_stack(left, right, c, triplet, alpha, beta, stream)):
            with device.queue(stream, left.array, right.array, c) as queue:
                if is_product:
                    _start(queue, left, right, c, triplet, alpha, beta)
                elif beta != 1:
                    scale(queue, c, beta)
    return in_library_of(a, result, always=True) if out is None else out


def _check_out(c: Array, shape: tuple[int, ...], a: Operand, b: Operand) -> None:
    if c.shape != shape:
        raise SmmValueError(f"out has shape {c.shape}, but the product has {shape}; pass another")
    common_dtype(a.array, c)
    check_apart(c, a.extent, b.extent)


def _start(
    queue: Queue, a: Operand, b: Operand, c: Array, triplet: Triplet, alpha: complex, beta: complex
) -> None:
    axes, count = batch_axes(c.shape[:-2], a, b), math.prod(c.shape[:-2])
    target, layouts = queue.device.target, a.layout + b.layout
    config, source = batch_kernel(target, c.dtype, triplet, layouts, len(axes))
    given = dict(
        zip(("a_down", "a_across", "b_down", "b_across"), a.steps[-2:] + b.steps[-2:], strict=True)
    )
    for place, axis in enumerate(axes):
        given |= {f"{name}{place}": value for name, value in zip(axis._fields, axis, strict=True)}
    queue.launch(
        source, config.thread_blocks(count), a=a.array, b=b.array, c=c, alpha=alpha, beta=beta,
        count=count, **given,
    )  # fmt: skip


def _by_stack(
    a: Operand, b: Operand, c: Array, triplet: Triplet, alpha: complex, beta: complex, stream: Any
) -> bool:
    """Use the stack kernels where they are quicker: on the CPU, and for large matrices.

    Tell whether that was done. The entries are made a few at a time.
    """
    m, n, k = triplet
    if not c.on_device:
        a, b = (x if x.as_blocks() else _dense_copy(x) for x in (a, b))
    elif max(m, n) <= LARGEST_TILE:
        return False
    if not (left := a.as_blocks()) or not (right := b.as_blocks()):
        return False
    problem = make_problem(triplet, c.dtype, a.layout, b.layout)
    axes, count = batch_axes(c.shape[:-2], a, b), math.prod(c.shape[:-2])
    for first in range(0, count, _ENTRIES_AT_ONCE):
        stack = np.zeros((3, min(_ENTRIES_AT_ONCE, count - first)), np.int64)
        stack[2] = np.arange(stack.shape[1])
        rest = first + stack[2]
        for axis in reversed(axes):
            rest, index = (rest, rest) if axis is axes[0] else np.divmod(rest, axis.size)
            stack[0] += index * (axis.a_step // (m * k))
            stack[1] += index * (axis.b_step // (k * n))
        part = c.view(first * m * n, stack.shape[1], m, n)
        part.stream, part.is_lent, part.name = c.stream, c.is_lent, c.name
        multiply_once((left, right, part), problem, stack.T, alpha, beta, True, None, stream)
    return True


def _dense_copy(operand: Operand) -> Operand:
    """Copy an operand on the host, but not along the axes on which it repeats itself."""
    array = operand.array
    once = tuple(slice(None if step else 1) for step in operand.steps[:-2])
    return Operand.of_array(look_at_numpy(array.name, np.array(array.owner[once], order="C")))
