"""One rank's rows of A @ B.

The rank fetches the rows of B that its rows of A touch. While they travel, it multiplies its
*interior* rows, which touch its own rows of B alone, and runs the symbolic phase of the *boundary*
rows. A row is never split. So each block sums the same products in the same order as on one device,
a filter keeps its bound, and there are no partial sums to add.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import starts_of
from smm._devices.device import Queue
from smm._distributed.communicator import Communicator
from smm._distributed.exchange import by_rank, exchange
from smm._sparse.elementwise import add, combine
from smm._sparse.ordering import ROWS, locality_order, pass_order
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm.product import Product, multiply

REQUEST = np.dtype([("row", np.int32)])
"""What a rank sends for each row that it needs."""
_REQUEST_WITH_FLOOR = np.dtype([*REQUEST.descr, ("floor", np.float64)])

_LEAST_INTERIOR_SHARE = 0.1
"""Of A's blocks. Fewer hide too little of the wait to pay for joining two sets of rows."""


def multiply_rows(
    ranks: Communicator,
    b_owners: NDArray[np.int32],
    queue: Queue,
    a: Values,
    b: Values,
    alpha: complex,
    threshold: float,
    pattern: Pattern | None,
) -> Values:
    """Do as `multiply` does, for the rows of A that this rank holds."""
    is_boundary = _boundary_rows(a.pattern, b_owners != ranks.rank)
    boundary = _rows_of(queue, a, is_boundary, pattern) if is_boundary.any() else None
    interior = None if boundary and is_boundary.all() else _rows_of(queue, a, ~is_boundary, pattern)

    requests = _requests(queue, boundary[0] if boundary else None, threshold)
    order, counts = by_rank(b_owners[requests["row"]], ranks.size)
    blocks, counts = _requested_blocks(queue, b, *ranks.swap(requests[order], counts))
    pending, parts = exchange(ranks, queue, b, blocks, counts, with_norms=threshold > 0), []
    try:
        if interior:
            parts.append(multiply(queue, interior[0], b, alpha, threshold, interior[1]))
        product = boundary and Product(queue, boundary[0], pending.values, threshold, boundary[1])
    finally:
        pending.wait()
    if boundary and product:
        parts.append(product(queue, boundary[0], pending.values, alpha))
    del pending, product
    return parts[0] if len(parts) == 1 else add(queue, parts[0], 1, parts[1])


def _boundary_rows(a: Pattern, is_remote: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return which rows of A wait for the remote rows of B."""
    is_boundary = np.zeros(len(a.rows), bool)
    is_boundary[a.host_block_rows[is_remote[a.host_indices]]] = True
    if np.diff(a.host_indptr)[~is_boundary].sum() < _LEAST_INTERIOR_SHARE * len(a):
        is_boundary[:] = True
    return is_boundary


def _rows_of(
    queue: Queue, a: Values, chosen: NDArray[np.bool_], result: Pattern | None
) -> tuple[Values, Pattern | None]:
    """Return some rows of A, and of the result's pattern if that is given."""
    if chosen.all():
        return a, result
    part = combine(queue, _restricted(a.pattern, chosen), a)
    locality_order(a.pattern, ROWS)  # Once for all products with A, and not for each part.
    pass_order(a.pattern, ROWS, part.pattern, ROWS)
    return part, None if result is None else _restricted(result, chosen)


def _restricted(pattern: Pattern, chosen: NDArray[np.bool_]) -> Pattern:
    rows = pattern.host_block_rows
    blocks = rows[chosen[rows]], pattern.host_indices[chosen[rows]]
    return Pattern.from_host(pattern.device, pattern.rows, pattern.columns, *blocks)


def _requests(queue: Queue, a: Values | None, threshold: float) -> NDArray[Any]:
    """Return the rows of B that A touches and, with a filter, each one's least useful norm."""
    dtype = _REQUEST_WITH_FLOOR if threshold > 0 else REQUEST
    if a is None:
        return np.empty(0, dtype)
    pattern = a.pattern
    rows = np.flatnonzero(np.bincount(pattern.host_indices))
    requests = np.empty(len(rows), dtype)
    requests["row"] = rows
    if threshold > 0:
        # The rule of `each_pair` in templates/spgemm/factors.j2, with room for rounding.
        least = threshold / np.diff(pattern.host_indptr)[pattern.host_block_rows] * (1 - 1e-9)
        floors = np.full(len(pattern.columns), np.inf)
        with np.errstate(all="ignore"):
            np.minimum.at(floors, pattern.host_indices, least / queue.download(a.norms(queue)))
        requests["floor"] = floors[rows]
    return requests


def _requested_blocks(
    queue: Queue, b: Values, requests: NDArray[Any], counts: NDArray[np.int64]
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return the blocks that the ranks have asked for, and how many go to each."""
    indptr = b.pattern.host_indptr
    lengths = np.diff(indptr)[requests["row"]]
    starts = starts_of(lengths)
    blocks = np.repeat(indptr[requests["row"]] - starts[:-1], lengths) + np.arange(starts[-1])
    bounds = starts[starts_of(counts)]
    if requests.dtype == _REQUEST_WITH_FLOOR:
        norms = queue.download(b.norms(queue))[blocks]
        needed = ~(norms < np.repeat(requests["floor"], lengths))  # A NaN on either side counts.
        blocks, bounds = blocks[needed], starts_of(needed)[bounds]
    return blocks, np.diff(bounds)
