"""One rank's rows of A @ B.

The rank fetches the rows of B that its rows of A touch. While they travel, it multiplies its
*interior* rows, which touch its own rows of B alone, and runs the symbolic phase of the *boundary*
rows. A row is never split. So each block sums the same products in the same order as on one device,
a filter keeps its bound, and there are no partial sums to add.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import starts_of
from smm._devices.device import Queue
from smm._distributed.communicator import Communicator
from smm._distributed.exchange import Route, by_rank
from smm._sparse.elementwise import add, combine
from smm._sparse.ordering import ROWS, locality_order, pass_order
from smm._sparse.pattern import Pattern
from smm._sparse.triangle import Triangle
from smm._sparse.values import Values
from smm._spgemm.product import Product
from smm._spgemm.tiled.kernel import has_tiles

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
    triangle: Triangle | None = None,
) -> Values:
    """Do as `multiply` does, for the rows of A that this rank holds."""
    product = RowProduct(ranks, b_owners, queue, a, b, threshold, pattern, triangle)
    return product(queue, a, b, alpha)


class RowProduct:
    """As a `Product`, for the rows of A that this rank holds. All ranks make and call theirs."""

    def __init__(
        self, ranks: Communicator, b_owners: NDArray[np.int32], queue: Queue, a: Values, b: Values,
        threshold: float, pattern: Pattern | None, triangle: Triangle | None,
    ) -> None:  # fmt: skip
        is_boundary = _boundary_rows(a.pattern, b_owners != ranks.rank)
        # Tiles add up what they skip, but cannot see the blocks that stay behind.
        spent = threshold / 2 if has_tiles(queue.device.target) else threshold
        rows = partial(_Rows, a.pattern, pattern, threshold=threshold, triangle=triangle)
        self._boundary = rows(is_boundary, spent=spent) if is_boundary.any() else None
        self._interior = None if self._boundary and is_boundary.all() else rows(~is_boundary)

        requests = _requests(queue, a, is_boundary, threshold, spent)
        order, counts = by_rank(b_owners[requests["row"]], ranks.size)
        blocks, counts = _requested_blocks(queue, b, *ranks.swap(requests[order], counts))
        norms = queue.download(b.norms(queue)) if threshold > 0 else None
        self._route = Route(ranks, b.pattern, blocks, counts, norms=norms)

    def plan(self, queue: Queue, a: Values, b: Values) -> None:
        """Run the symbolic phases now, and keep them for many calls."""
        if self._interior:
            self._interior.plan(queue, a, b)
        if self._boundary:
            self._boundary.plan(queue, a, Values.empty(queue, self._route.pattern, b.dtype))

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex, *_: Any) -> Values:
        pending, parts = self._route.start(queue, b), []
        try:
            if self._interior:
                parts.append(self._interior.prepared(queue, a, b)(alpha))
            boundary = self._boundary and self._boundary.prepared(queue, a, pending.values)
        finally:
            pending.wait()
        if boundary:
            parts.append(boundary(alpha))
        del pending, boundary
        return parts[0] if len(parts) == 1 else add(queue, parts[0], 1, parts[1])


class _Rows:
    """Some rows of A, and of the result's pattern if that is given."""

    def __init__(
        self, a: Pattern, given: Pattern | None, chosen: NDArray[np.bool_], **options: Any
    ) -> None:
        self._product: Callable[..., Product] = partial(Product, **options)
        self._given = given
        self._part: Pattern | None = None
        self._planned: Product | None = None
        if not chosen.all():
            self._part = _restricted(a, chosen)
            self._given = None if given is None else _restricted(given, chosen)
            locality_order(a, ROWS)  # Once for all products with A, and not for each part.
            pass_order(a, ROWS, self._part, ROWS)

    def plan(self, queue: Queue, a: Values, b: Values) -> None:
        self._planned = self._product(queue, self._of(queue, a), b, pattern=self._given, keep=True)

    def prepared(self, queue: Queue, a: Values, b: Values) -> Callable[[complex], Values]:
        """Return what starts the numeric phase, given alpha. Until then, B's data is not read."""
        a = self._of(queue, a)
        product = self._planned or self._product(queue, a, b, pattern=self._given)
        return partial(product, queue, a, b)

    def _of(self, queue: Queue, a: Values) -> Values:
        return a if self._part is None else combine(queue, self._part, a)


def _boundary_rows(a: Pattern, is_remote: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return which rows of A wait for the remote rows of B."""
    is_boundary = np.zeros(len(a.rows), bool)
    is_boundary[a.host_block_rows[is_remote[a.host_indices]]] = True
    if np.diff(a.host_indptr)[~is_boundary].sum() < _LEAST_INTERIOR_SHARE * len(a):
        is_boundary[:] = True
    return is_boundary


def _restricted(pattern: Pattern, chosen: NDArray[np.bool_]) -> Pattern:
    rows = pattern.host_block_rows
    blocks = rows[chosen[rows]], pattern.host_indices[chosen[rows]]
    return Pattern.from_host(pattern.device, pattern.rows, pattern.columns, *blocks)


def _requests(
    queue: Queue, a: Values, chosen: NDArray[np.bool_], threshold: float, spent: float
) -> NDArray[Any]:
    """Return the rows of B that some of A's touch; with a filter, each one's least useful norm."""
    pattern, block_rows = a.pattern, a.pattern.host_block_rows
    blocks = chosen[block_rows]
    rows = np.flatnonzero(np.bincount(columns := pattern.host_indices[blocks]))
    requests = np.empty(len(rows), _REQUEST_WITH_FLOOR if threshold > 0 else REQUEST)
    requests["row"] = rows
    if threshold > 0 and len(rows):
        # The rule of `each_pair` in templates/spgemm/factors.j2, with room for rounding.
        least = spent / np.diff(pattern.host_indptr)[block_rows[blocks]] * (1 - 1e-9)
        floors = np.full(len(pattern.columns), np.inf)
        with np.errstate(all="ignore"):
            np.minimum.at(floors, columns, least / queue.download(a.norms(queue))[blocks])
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
