"""Numbers from two matrices' blocks, or from a diagonal. `flat` has those that need no pattern."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse import flat
from smm._sparse.elementwise import beside, blocks_of_either, over_blocks
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

_DIAGONAL_PIECE = 32
"""Short, since each element takes a search."""


def vdot(queue: Queue, x: Values, y: Values) -> complex:
    """Return the sum of conj(x) y over the blocks that both have."""
    y = beside(queue, x, y)
    pattern = x.pattern if x.pattern.elements <= y.pattern.elements else y.pattern
    return complex(*flat.reduce(queue, "vdot", x.data, y.data, **_walk(pattern, x, y)))


def are_close(
    queue: Queue, x: Values, y: Values, rtol: float, atol: float, *, equal_nan: bool
) -> bool:
    """Tell what `numpy.allclose` would of the dense matrices."""
    y = beside(queue, x, y)
    walk = _walk(blocks_of_either(queue, x, y), x, y)
    besides_nans, in_all = flat.reduce(queue, "distant", x.data, y.data, rtol, atol, **walk)
    return not (besides_nans if equal_nan else in_all)


def trace(queue: Queue, x: Values) -> complex:
    return complex(*flat.reduce(queue, "trace", x.data, **_along_diagonal(x.pattern)))


def diagonal(queue: Queue, x: Values) -> NDArray[Any]:
    walk = _along_diagonal(x.pattern)
    found = queue.empty(count := walk["elements"], x.dtype)
    parallel_for(
        queue, team_kernel("sparse/diagonal", x.dtype), ceil_div(count, walk["piece"]), count,
        data=x.data, diagonal=found, **walk,
    )  # fmt: skip
    return queue.download(found)


def radii(queue: Queue, x: Values) -> NDArray[np.float64]:
    """Return for each row the sum of the magnitudes beside the diagonal."""
    pattern, count = x.pattern, x.pattern.rows.extent
    found = queue.empty(count, np.float64)
    width = pattern.columns.extent // max(len(pattern.columns), 1)
    parallel_for(
        queue, team_kernel("sparse/discs", x.dtype), count, pattern.elements, pattern=pattern,
        down=len(pattern.rows), group=min(32, 1 << (width // 2).bit_length()), data=x.data,
        radii=found,
    )  # fmt: skip
    return queue.download(found)


def _walk(pattern: Pattern, x: Values, y: Values) -> dict[str, Any]:
    if x.pattern is y.pattern:
        return {}
    return over_blocks(pattern, x, y) | {"elements": pattern.elements}


def _along_diagonal(pattern: Pattern) -> dict[str, Any]:
    rows, columns = pattern.rows, pattern.columns
    return {
        "pattern": pattern,
        "down": len(rows),
        "across": len(columns),
        "elements": min(rows.extent, columns.extent),
        "piece": _DIAGONAL_PIECE,
    }
