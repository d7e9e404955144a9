"""Between blocks and a dense row-major matrix on the same device."""

from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._devices.parallel import team_kernel
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values, block_norms


def gather_blocks(queue: Queue, pattern: Pattern, dense: Array) -> Values:
    values = Values.empty(queue, pattern, dense.dtype)
    values.for_each_part(queue, "sparse/dense", dense=dense, pitch=pattern.columns.extent)
    return values


def scatter_blocks(queue: Queue, values: Values, dense: Array) -> Array:
    """Write the blocks into a matrix of zeros, or any array of as many, and return it."""
    pitch = values.pattern.columns.extent
    values.for_each_part(queue, "sparse/dense", {"scatters": True}, dense=dense, pitch=pitch)
    return dense


def dense_norms(queue: Queue, rows: Axis, columns: Axis, dense: Array) -> NDArray[np.float64]:
    """Return the Frobenius norm of every block of a dense matrix, before it is gathered."""
    kernels = (
        team_kernel("sparse/norms", dense.dtype, full=True),
        team_kernel("sparse/dense", dense.dtype),
    )
    queue.device.compile_ahead(kernel(queue.device.target) for kernel in kernels)
    down, across, elements = len(rows), len(columns), rows.extent * columns.extent
    layout = SimpleNamespace(rows=rows, columns=columns, down=down, across=across)
    norms = block_norms(queue, kernels[0], layout, down * across, elements, dense)
    return queue.download(norms).reshape(down, across)
