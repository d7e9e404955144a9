"""Products on DBCSR's own buffers: flat, with column-major blocks at element offsets."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from smm._backends.base import Backend
from smm._backends.devices import backend_for, on_host
from smm._core.arrays import Operand, check_apart, common_dtype, is_device_array, operand
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._core.problem import check_switch, dbcsr_problem, make_triplet
from smm._core.stacks import check_stack_form, checked_offsets
from smm._tuning.choice import choose_kernel

__all__ = ["process"]

_Array = TypeVar("_Array")


@host_memory()
def process(
    stack: ArrayLike,
    a: Any,
    b: Any,
    c: _Array,
    m: int,
    n: int,
    k: int,
    *,
    check: bool = True,
    stream: Any = None,
) -> _Array:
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
    backend = backend_for(None, out, left, right)
    blocks = (left, m * k), (right, n * k), (out, m * n)
    entries = _entries(backend, stack, blocks, check_switch("check", check), stream)
    check_apart(out, entries)

    product = None
    if entries.nbytes:
        kernel = choose_kernel(problem, backend.target, backend.model).kernel
        product = backend.bind_in_place(kernel, entries)
    with backend.queue(stream, out, left, right, entries) as queue:
        if product:
            product(right, left, out, 1, 1, queue)
    return c


def _flat(name: str, buffer: Any, *, output: bool = False) -> Operand:
    found = operand(name, buffer, output=output)
    if len(found.shape) != 1:
        raise SmmValueError(f"{name} has shape {found.shape}; pass a flat buffer")
    return found


def _entries(
    backend: Backend, stack: Any, blocks: tuple[tuple[Operand, int], ...], check: bool, stream: Any
) -> Operand:
    """Return the stack as int32 on the back end's device."""
    extents = [(buffer.name, buffer.shape[0], size) for buffer, size in blocks]
    if backend.is_host or not is_device_array(stack):
        entries = checked_offsets(on_host("stack", stack, stream), extents)
        return operand("stack", backend.upload(entries))
    found = operand("stack", stack)
    check_stack_form("stack", found.shape, found.dtype)
    if found.dtype != np.int32:
        raise SmmTypeError(f"stack has dtype {found.dtype}; on a GPU it must be int32")
    if check:
        checked_offsets(backend.download(stack, stream), extents)
    return found
