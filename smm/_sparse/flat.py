"""Element-wise operations and reductions on flat data, which know nothing of blocks or modes.

The same two kernels also walk over blocks, for operands whose patterns differ.
"""

import functools
import math
import struct
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Device, Queue
from smm._devices.exclusive import PerQueue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel

PIECE = 1024
"""The elements that a team takes at a time; a multiple of every vector."""

_LEAST_WAVES, _LONGEST = 4, 4
_VECTOR_BYTES, _CPU_VECTOR = 16, 8
_FAN, _MOST_LEAVES = 64, 4096
"""Of a reduction's tree. So many teams keep a GPU's memory busy."""
_SAFE_SQUARES, _RESCUE = (1e-280, 1e300), 1e170

_Tree = tuple[Array | None, Array | None]
_trees: WeakKeyDictionary[Device, PerQueue[_Tree]] = WeakKeyDictionary()


def combine(
    queue: Queue, x: Array, alpha: complex = 1, y: Array | None = None, beta: complex = 1, *,
    operation: str = "", dtype: np.dtype[Any] | None = None,
) -> Array:  # fmt: skip
    """Return alpha x + beta y in a dtype, or another operation of sparse/combine.j2."""
    result = queue.empty(x.shape, x.dtype if dtype is None else dtype)
    vector = _vector(queue, x, y, result.dtype.itemsize)
    fill(queue, result, x, alpha, y, beta, operation, vector)
    return result


def fill(
    queue: Queue, result: Array, x: Array, alpha: complex, y: Array | None, beta: complex,
    operation: str, vector: int, **walk: Any,
) -> None:  # fmt: skip
    """Start sparse/combine.j2. Without a vector, `walk` has its arguments for blocks."""
    elements = result.shape[0]
    piece = PIECE if vector or operation == "weighted" else long_piece(queue.device, elements)
    parallel_for(
        queue, _kernel("sparse/combine", result.dtype, x.dtype, operation, vector),
        ceil_div(elements, piece), elements, elements=elements, piece=piece, data=result, x=x, y=y,
        alpha_re=alpha.real, alpha_im=alpha.imag, beta_re=beta.real, beta_im=beta.imag, **walk,
    )  # fmt: skip


def long_piece(device: Device, elements: int) -> int:
    """Return a piece for a copy of blocks. Longer ones spare searches, if a GPU still has waves."""
    if device.is_host:
        return PIECE
    return PIECE * min(elements // (PIECE * _LEAST_WAVES * device.resident_warps) or 1, _LONGEST)


def norm(queue: Queue, x: Array) -> float:
    return _root_of(queue, "squares", x)


def max_abs(queue: Queue, x: Array) -> float:
    """Return the largest magnitude: 0 if there is none, and NaN if there is one."""
    if x.dtype.kind == "c":
        return _root_of(queue, "largest", x)
    return reduce(queue, "largest", x)[0]


def reduce(
    queue: Queue, operation: str, x: Array, y: Array | None = None, scale: float = 1,
    margin: float = 0, *, elements: int | None = None, piece: int = 0, **walk: Any,
) -> tuple[float, float]:  # fmt: skip
    """Wait for the two totals of sparse/reduce.j2. `walk` takes it over so many other elements."""
    elements, piece = x.shape[0] if elements is None else elements, piece or PIECE
    if not elements:
        return 0.0, 0.0
    each = ceil_div(elements, piece * _MOST_LEAVES)
    leaves, vector = ceil_div(elements, piece * each), 0 if walk else _vector(queue, x, y)
    mailbox = queue.mailbox()
    partials, tickets = _tree(queue, leaves) if leaves > 1 else (None, None)
    parallel_for(
        queue, _kernel("sparse/reduce", x.dtype, x.dtype, operation, vector), leaves, elements,
        elements=elements, piece=piece, each=each, x=x, y=y, scale=scale, margin=margin,
        leaves=leaves, fan=_FAN, partials=partials, tickets=tickets, mailbox=mailbox, **walk,
    )  # fmt: skip
    return struct.unpack_from("2d", struct.pack("4I", *queue.collect(mailbox)[:4]))


def _root_of(queue: Queue, operation: str, x: Array) -> float:
    """Squares that have vanished or overflowed are found again, of scaled elements."""
    squares, (least, most) = reduce(queue, operation, x)[0], _SAFE_SQUARES
    if not (squares < least or squares > most):
        return math.sqrt(squares)
    scale = _RESCUE if squares < least else 1 / _RESCUE
    return math.sqrt(reduce(queue, operation, x, scale=scale)[0]) / scale


def _tree(queue: Queue, leaves: int) -> _Tree:
    """Return room for a tree's totals, and its tickets. A GPU keeps them, and so clears nothing."""
    if (tree := _trees.get(device := queue.device)) is None:
        nodes = 2 * (leaves if device.is_host else _MOST_LEAVES)
        tree = PerQueue(lambda *both: both, 2 * nodes, np.float64, nodes, keep=not device.is_host)
        if not device.is_host:
            _trees[device] = tree
    return tree.on(queue)


def _vector(queue: Queue, x: Array, y: Array | None, itemsize: int = 0) -> int:
    """Return the elements in one load. A user's array may not be aligned for several."""
    if queue.device.is_host:
        return _CPU_VECTOR
    if (x.pointer | (y.pointer if y else 0)) % _VECTOR_BYTES:
        return 1
    return _VECTOR_BYTES // max(x.dtype.itemsize, itemsize)


@functools.cache
def _kernel(
    template: str, dtype: np.dtype[Any], given: np.dtype[Any], operation: str, vector: int
) -> TeamKernel:
    other = given.name if given != dtype else None
    return team_kernel(template, dtype, operation=operation, given=other, vector=vector)
