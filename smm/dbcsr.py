"""Work on DBCSR's own buffers: flat, with column-major blocks at element offsets."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smm._core.arrays import Array, check_apart, common_dtype
from smm._core.checks import (
    as_integers,
    check_dimension,
    check_range,
    check_stack_form,
    check_switch,
)
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._core.libraries import is_device_array, note_written, operand
from smm._core.limits import MAX_INDEX
from smm._devices.device import Device
from smm._devices.registry import device_for, on_host
from smm._layout.transposition import transpose_blocks
from smm._stacks.launch import bind_in_place
from smm._stacks.problem import dbcsr_problem, make_triplet
from smm._stacks.runs import checked_offsets
from smm._stacks.selection.choice import recent_selector
from smm._stacks.sorting import Limits, has_wrong_entry

__all__ = ["process", "transpose"]

_Buffer = TypeVar("_Buffer")


@host_memory()
def process(
    stack: ArrayLike,
    a: Any,
    b: Any,
    c: _Buffer,
    m: int,
    n: int,
    k: int,
    *,
    check: bool = True,
    stream: Any = None,
) -> _Buffer:
    """Do C += A B for each entry of a stack, where the buffers are; return c.

    Args:
        stack: Triples of one-based element offsets into a, b and c. On a GPU it must be int32.
        a, b, c: Flat buffers of column-major blocks: A as m x k, B transposed as n x k, and C as
            m x n. A GPU adds to c atomically.
        check: Whether to wait for a stack that is on the GPU, and check its offsets. One on the
            host is always checked.
        stream: A CUDA stream or its handle. By default, the one that the buffers are on.
    """
    m, n, k = triplet = make_triplet(m, n, k)
    left, right, out = _flat("a", a), _flat("b", b), _flat("c", c, output=True)
    check_apart(out, left, right)
    problem = dbcsr_problem(triplet, common_dtype(left, right, out))
    device = device_for(None, out, left, right)
    extents = ("a", left.shape[0], m * k), ("b", right.shape[0], n * k), ("c", out.shape[0], m * n)
    checked = partial(checked_offsets, extents=extents)
    limits = Limits(1, *(length - size + 1 for _, length, size in extents))
    entries = _on_device(device, "stack", stack, checked, check, stream, limits)
    check_apart(out, entries)

    with device.queue(stream, out, left, right, entries) as queue:
        if entries.nbytes:
            kernel = recent_selector(device.target, device.model).choose(problem).kernel
            bind_in_place(device, kernel, entries)(queue, right, left, out, 1, 1)
    note_written(c)
    return c


@host_memory()
def transpose(
    offsets: ArrayLike, data: _Buffer, m: int, n: int, *, check: bool = True, stream: Any = None
) -> _Buffer:
    """Replace column-major m x n blocks by their n x m transposes, in place; return data.

    Args:
        offsets: The zero-based element offset of each block. On a GPU they must be int32.
        data: A flat buffer, in which the blocks must not overlap.
        check: Whether to wait for offsets that are on the GPU, and check them. Those on the host
            are always checked.
        stream: A CUDA stream or its handle. By default, the one that the buffer is on.
    """
    m, n = check_dimension("m", m), check_dimension("n", n)
    buffer = _flat("data", data, output=True)
    common_dtype(buffer)
    device = device_for(None, buffer)
    checked = partial(_checked_starts, data=buffer, size=m * n)
    starts = _on_device(device, "offsets", offsets, checked, check, stream)
    check_apart(buffer, starts)

    with device.queue(stream, buffer, starts) as queue:
        if starts.nbytes and min(m, n) > 1:  # A single row or column is stored as its transpose is.
            transpose_blocks(queue, starts, buffer, m, n)
    note_written(data)
    return data


def _flat(name: str, buffer: Any, *, output: bool = False) -> Array:
    found = operand(name, buffer, output=output)
    if len(found.shape) != 1:
        raise SmmValueError(f"{name} has shape {found.shape}; pass a flat buffer")
    return found


def _on_device(
    device: Device,
    name: str,
    offsets: Any,
    checked: Callable[[Any], NDArray[np.int32]],
    check: Any,
    stream: Any,
    limits: Limits | None = None,
) -> Array:
    """Return offsets as int32 on the device. `checked` checks and copies host data.

    A stack on the device comes to the host only if it breaks its `limits`, to have the fault named.
    """
    check = check_switch("check", check)
    if device.is_host or not is_device_array(offsets):
        return device.upload(checked(on_host(name, offsets, stream)))
    found = operand(name, offsets)
    check_stack_form(name, found.shape, found.dtype, flat=name == "offsets")
    if found.dtype != np.int32:
        raise SmmTypeError(f"{name} has dtype {found.dtype}; on a GPU it must be int32")
    if check and found.nbytes:
        with device.queue(stream, found) as queue:
            if not limits or has_wrong_entry(queue, found, limits):
                checked(queue.download(found))
    return found


def _checked_starts(offsets: Any, data: Array, size: int) -> NDArray[np.int32]:
    """Return host offsets as a sorted int32 copy, if their blocks are inside data and apart."""
    given, (length,) = as_integers("offsets", offsets, (0,)), data.shape
    check_stack_form("offsets", given.shape, given.dtype, flat=True)
    meaning = f"offsets are zero-based, data has {length} elements and its blocks {size}"
    check_range("offsets[{}]", given, 0, min(length - size, MAX_INDEX), meaning)
    starts = given.astype(np.int32)
    starts.sort()
    overlaps = np.diff(starts) < size
    if overlaps.any():
        place = int(overlaps.argmax())
        first = np.flatnonzero(given == starts[place])[0]
        second = np.flatnonzero(given == starts[place + 1])[-1]
        raise SmmValueError(
            f"offsets[{first}] is {given[first]} and offsets[{second}] is {given[second]}, so "
            f"their blocks of {size} elements overlap; name each block once, and keep them apart"
        )
    return starts
