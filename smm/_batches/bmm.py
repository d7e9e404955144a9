"""The product of two plain batches."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from smm._batches.kernel import LARGEST_TILE, batch_kernel
from smm._batches.operands import Operand, batch_axes, batch_shape, extent_of, matrices
from smm._batches.stretches import ENTRIES_AT_ONCE, multiply_along
from smm._core.arrays import Array, check_apart, common_dtype, look_at_numpy
from smm._core.checks import check_factor
from smm._core.errors import CompileError, SmmValueError, host_memory
from smm._core.libraries import in_library_of, note_written, operand
from smm._core.limits import MAX_DIMENSION, MAX_INDEX
from smm._devices.device import Device, Launch
from smm._devices.registry import device_for
from smm._stacks.once import multiply_once
from smm._stacks.problem import Triplet, make_problem
from smm._stacks.scaling import scale

_MOST_BATCHES = 4096


class _Batch(NamedTuple):
    """What follows from the operands' shapes, strides and dtypes, wherever their memory is."""

    shape: tuple[int, ...]
    """Of the result."""
    triplet: Triplet
    launches: dict[Device, Launch]


_batches: dict[Hashable, _Batch] = {}
"""For each form of the operands that has passed the checks."""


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
    try:
        left, right = matrices("a", a), matrices("b", b)
        batch, dtype = _batch_of(left, right), left.dtype
        alpha, beta = check_factor("alpha", alpha, dtype), check_factor("beta", beta, dtype)
        device, result = device_for(None, left, right), out
        if out is None:
            if beta != 0:
                raise SmmValueError(f"beta is {beta}, but there is no out to scale; pass out")
            result = device.empty_like(a, batch.shape, dtype, stream)
        c = operand("out", result, output=True)
        if out is not None:
            _check_out(c, batch.shape, left, right)
            note_written(out)

        is_product = bool(c.nbytes and left.nbytes and alpha != 0)
        if not (is_product and _as_blocks(left, right, c, batch.triplet, alpha, beta, stream)):
            with device.queue(stream, left, right, c) as queue:
                if is_product:
                    if not (launch := batch.launches.get(device)):
                        launch = batch.launches[device] = _bind(device, batch, left, right)
                    launch(queue, a=left, b=right, c=c, alpha=alpha, beta=beta)
                elif beta != 1:
                    scale(queue, c, beta)
    except MemoryError:
        with host_memory():  # Only here, since entering it takes microseconds.
            raise
    return in_library_of(a, result, always=True) if out is None else out


def _batch_of(a: Array, b: Array) -> _Batch:
    form = a.shape, a.strides, a.dtype, a.on_device, b.shape, b.strides, b.dtype, b.on_device
    if batch := _batches.get(form):
        return batch
    common_dtype(a, b)
    (m, k), (depth, n) = a.shape[-2:], b.shape[-2:]
    if k != depth:
        raise SmmValueError(
            f"a has shape {a.shape} and b has {b.shape}; a's {k} columns must match b's {depth} "
            "rows"
        )
    if max(m, n, k) > MAX_DIMENSION:
        raise SmmValueError(
            f"a has shape {a.shape} and b has {b.shape}; bmm takes up to {MAX_DIMENSION} rows and "
            "columns, so use multiply_tasks"
        )
    triplet, leading = Triplet(m or 1, n or 1, k or 1), batch_shape(a.shape, b.shape)
    if (count := math.prod(leading)) > MAX_INDEX:
        raise SmmValueError(f"the batch has {count:,} matrices, above the limit of {MAX_INDEX:,}")
    check_apart(replace(a, nbytes=0), b)  # Only that they are on one side: they may overlap.
    if len(_batches) >= _MOST_BATCHES:
        _batches.clear()
    return _batches.setdefault(form, _Batch((*leading, m, n), triplet, {}))


def _check_out(c: Array, shape: tuple[int, ...], a: Array, b: Array) -> None:
    if c.shape != shape:
        raise SmmValueError(f"out has shape {c.shape}, but the product has {shape}; pass another")
    common_dtype(a, c)
    check_apart(c, extent_of(a), extent_of(b))


def _bind(device: Device, batch: _Batch, left: Array, right: Array) -> Launch:
    """Return a launch that lacks only the arrays and the factors."""
    a, b = Operand.of(left), Operand.of(right)
    axes, count = batch_axes(batch.shape[:-2], a, b), math.prod(batch.shape[:-2])
    layouts = a.layout + b.layout
    config, source = batch_kernel(device.target, left.dtype, batch.triplet, layouts, len(axes))
    given = dict(
        zip(("a_down", "a_across", "b_down", "b_across"), a.steps[-2:] + b.steps[-2:], strict=True)
    )
    for place, axis in enumerate(axes):
        given |= {f"{name}{place}": value for name, value in zip(axis._fields, axis, strict=True)}
    return Launch(device.load(source), config.thread_blocks(count), count=count, **given)


def _as_blocks(
    first_factor: Array, second_factor: Array, c: Array, triplet: Triplet, alpha: complex,
    beta: complex, stream: Any,
) -> bool:  # fmt: skip
    """Take the matrices as blocks where that is quicker: on the CPU, and if they are large.

    Tell whether that was done. A stack's entries are made a few at a time.
    """
    m, n, k = triplet
    if c.on_device and max(m, n) <= LARGEST_TILE:
        return False
    a, b = Operand.of(first_factor), Operand.of(second_factor)
    if not c.on_device:
        a, b = (x if x.as_blocks() else _dense_copy(x) for x in (a, b))
    if not (left := a.as_blocks()) or not (right := b.as_blocks()):
        return False
    axes, count = batch_axes(c.shape[:-2], a, b), math.prod(c.shape[:-2])
    problem = make_problem(triplet, c.dtype, a.layout, b.layout)
    if len(axes) == 1:
        # Without a compiler, the stack turns to a GPU, or reports that.
        with suppress(CompileError), device_for(None, c).queue(stream, left, right, c) as queue:
            multiply_along(queue, problem, axes[0], left, right, c, alpha, beta)
            return True
    for first in range(0, count, ENTRIES_AT_ONCE):
        stack = np.zeros((3, min(ENTRIES_AT_ONCE, count - first)), np.int64)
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
    return Operand.of(look_at_numpy(array.name, np.array(array.owner[once], order="C")))
