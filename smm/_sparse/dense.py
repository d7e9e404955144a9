"""Between blocks and a dense row-major matrix on the same device."""

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values


def gather_blocks(queue: Queue, pattern: Pattern, dense: Array) -> Values:
    values = Values.empty(queue, pattern, dense.dtype)
    values.for_each_block(queue, "sparse/dense", dense=dense, pitch=pattern.columns.extent)
    return values


def scatter_blocks(queue: Queue, values: Values, dense: Array) -> Array:
    """Write the blocks into a matrix of zeros, or any array of as many, and return it."""
    pitch = values.pattern.columns.extent
    values.for_each_block(queue, "sparse/dense", {"scatters": True}, dense=dense, pitch=pitch)
    return dense


def dense_norms(queue: Queue, rows: Axis, columns: Axis, dense: Array) -> NDArray[np.float64]:
    """Return the Frobenius norm of every block of a dense matrix, before it is gathered."""
    kernels = (team_kernel(f"sparse/{x}", dense.dtype) for x in ("dense_norms", "dense"))
    queue.device.compile_ahead(kernel(queue.device.target) for kernel in kernels)
    norms = queue.empty((len(rows), len(columns)), np.float64)
    parallel_for(
        queue, team_kernel("sparse/dense_norms", dense.dtype), len(rows) * len(columns),
        rows.extent * columns.extent, rows=rows, columns=columns, across=len(columns), dense=dense,
        norms=norms,
    )  # fmt: skip
    return queue.download(norms)
