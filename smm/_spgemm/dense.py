"""A block matrix times a dense array, as a sparse product with full blocks."""

import math

import numpy as np

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._sparse.axis import Axis
from smm._sparse.dense import gather_blocks, scatter_blocks
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm.product import multiply

_DENSE_COLUMNS = 32


def times_dense(queue: Queue, a: Values, dense: Array, zeros: Array) -> Array:
    """Start to fill an array of zeros with A @ dense, for a vector or a matrix; return it."""
    device, inner = queue.device, a.pattern.columns
    whole, rest = divmod(math.prod(dense.shape[1:]), _DENSE_COLUMNS)
    columns = Axis(device, np.array([_DENSE_COLUMNS] * whole + [rest] * bool(rest), np.int32))
    blocks = np.indices((len(inner), len(columns)), np.int32).reshape(2, -1)
    b = gather_blocks(queue, Pattern.from_host(device, inner, columns, *blocks), dense)
    return scatter_blocks(queue, multiply(queue, a, b), zeros)
