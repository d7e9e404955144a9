"""One rank's rows of A @ B.

The rank fetches the rows of B that its rows of A touch. While they travel, it multiplies its
*inner* rows, which touch its own rows of B alone, and runs the symbolic phase of the *outer* ones.
A row is never split. So each block sums the same products in the same order as on one device, a
filter keeps its bound, and there are no partial sums to add.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import starts_of
from smm._distributed.communicator import Peers
from smm._distributed.exchange import by_rank, exchange
from smm._sparse import elementwise as algebra
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values, combine

REQUEST = np.dtype([("row", np.int32)])
"""What a rank sends for each row that it needs."""
_REQUEST_WITH_FLOOR = np.dtype([*REQUEST.descr, ("floor", np.float64)])

_LEAST_INNER_SHARE = 0.1
"""Of A's blocks. Fewer hide too little of the wait to pay for joining two sets of rows."""


def multiply(
    peers: Peers,
    a: Values,
    b: Values,
    b_owners: NDArray[np.int32],
    alpha: complex,
    cut: float,
    pattern: Pattern | None,
) -> Values:
    """Return alpha A @ B in the rows of A that this rank holds. See `algebra.prepare_product`."""
    is_outer = _outer_rows(a.pattern, b_owners != peers.rank)
    outer = _rows_of(a, is_outer, pattern) if is_outer.any() else None
    inner = None if outer and is_outer.all() else _rows_of(a, ~is_outer, pattern)
    parts, multipliers = [], []

    def meanwhile(fetched: Values) -> None:
        if inner:
            parts.append(algebra.prepare_product(inner[0], b, cut, inner[1])(inner[0], b, alpha))
        if outer:
            multipliers.append(algebra.prepare_product(outer[0], fetched, cut, outer[1]))

    requests = _requests(outer[0] if outer else None, cut)
    order, counts = by_rank(b_owners[requests["row"]], peers.size)
    blocks, counts = _requested_blocks(b, *peers.swap(requests[order], counts))
    fetched = exchange(peers, b, blocks, counts, with_norms=cut > 0, meanwhile=meanwhile)
    if outer:
        parts.append(multipliers.pop()(outer[0], fetched, alpha))
    del fetched
    return parts[0] if len(parts) == 1 else algebra.add(parts[0], 1, parts[1])


def _outer_rows(a: Pattern, is_remote: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return which rows of A wait for the remote rows of B."""
    is_outer = np.zeros(len(a.rows), bool)
    is_outer[a.host_block_rows[is_remote[a.host_indices]]] = True
    if np.diff(a.host_indptr)[~is_outer].sum() < _LEAST_INNER_SHARE * len(a):
        is_outer[:] = True
    return is_outer


def _rows_of(
    a: Values, chosen: NDArray[np.bool_], result: Pattern | None
) -> tuple[Values, Pattern | None]:
    """Return some rows of A, and of the result's pattern if that is given."""
    if chosen.all():
        return a, result
    part = combine(_restricted(a.pattern, chosen), (1, a))
    part.pattern.row_order = a.pattern.rows_by_locality()
    return part, None if result is None else _restricted(result, chosen)


def _restricted(pattern: Pattern, chosen: NDArray[np.bool_]) -> Pattern:
    rows = pattern.host_block_rows
    blocks = rows[chosen[rows]], pattern.host_indices[chosen[rows]]
    return Pattern.from_host(pattern.backend, pattern.rows, pattern.columns, *blocks)


def _requests(a: Values | None, cut: float) -> NDArray[Any]:
    """Return the rows of B that A touches and, with a filter, each one's least useful norm."""
    dtype = _REQUEST_WITH_FLOOR if cut > 0 else REQUEST
    if a is None:
        return np.empty(0, dtype)
    pattern = a.pattern
    rows = np.flatnonzero(np.bincount(pattern.host_indices))
    requests = np.empty(len(rows), dtype)
    requests["row"] = rows
    if cut > 0:
        # The rule of `each_product` in templates/team/parts.j2, with room for rounding.
        least = cut / np.diff(pattern.host_indptr)[pattern.host_block_rows] * (1 - 1e-9)
        floors = np.full(len(pattern.columns), np.inf)
        with np.errstate(all="ignore"):
            np.minimum.at(floors, pattern.host_indices, least / pattern.backend.download(a.norms))
        requests["floor"] = floors[rows]
    return requests


def _requested_blocks(
    b: Values, requests: NDArray[Any], counts: NDArray[np.int64]
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return the blocks that the ranks have asked for, and how many go to each."""
    indptr = b.pattern.host_indptr
    lengths = np.diff(indptr)[requests["row"]]
    starts = starts_of(lengths)
    blocks = np.repeat(indptr[requests["row"]] - starts[:-1], lengths) + np.arange(starts[-1])
    bounds = starts[starts_of(counts)]
    if requests.dtype == _REQUEST_WITH_FLOOR:
        norms = b.pattern.backend.download(b.norms)[blocks]
        needed = ~(norms < np.repeat(requests["floor"], lengths))  # A NaN on either side counts.
        blocks, bounds = blocks[needed], starts_of(needed)[bounds]
    return blocks, np.diff(bounds)
