"""What the symbolic phase knows of A and B, and the pattern of their product."""

from typing import Any, NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.integers import ceil_div
from smm._core.limits import MAX_FACTOR_ELEMENTS, MAX_INDEX
from smm._devices.device import Queue
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.counting import Tally
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Marker, Search, marking_kernel
from smm._sparse.transposition import norms_in_view, transposed_view
from smm._sparse.triangle import Triangle
from smm._sparse.values import Values


class Ops(NamedTuple):
    """For each factor "N", "T", or only for complex numbers "C"."""

    op_a: str = "N"
    op_b: str = "N"


NO_OPS = Ops()


class Factors(NamedTuple):
    """Their patterns and, with a filter, their blocks' norms. See templates/spgemm/factors.j2.

    A factor with an op other than "N" is a `transposed_view`.
    """

    a: Pattern
    b: Pattern
    ops: Ops = NO_OPS
    a_norms: Array | None = None
    b_norms: Array | None = None
    threshold: float = 0.0
    """The products that are skipped for one block of the result add up to less than this."""
    spent: float = 0.0
    """Of the threshold, on blocks that were left out of B, by the rule for one pair."""
    triangle: Triangle | None = None
    """If there is one, only its blocks of the result are found."""
    may_mirror: bool = False
    """Whether the tiled method finds the whole of that triangle, and gives `Mirrored` values."""

    @property
    def is_filtered(self) -> bool:
        return self.threshold > 0

    @property
    def is_halved(self) -> bool:
        return self.triangle is not None

    @property
    def ranks(self) -> Array | None:
        return self.triangle.ranks if self.triangle else None

    @property
    def rough_products(self) -> int:
        return len(self.a) * ceil_div(len(self.b), self.b.filled_rows)


def factors_of(
    queue: Queue, a: Values, b: Values, ops: Ops, triangle: Triangle | None = None
) -> Factors:
    """Return them without a filter."""
    for name, factor in ("A", a.pattern), ("B", b.pattern):
        if factor.elements > MAX_FACTOR_ELEMENTS:
            raise SmmValueError(
                f"{name} stores {factor.elements:,} elements, above the limit of "
                f"{MAX_FACTOR_ELEMENTS:,} for a product; filter it, or split it"
            )
    left = a.pattern if ops.op_a == "N" else transposed_view(queue, a.pattern)
    right = b.pattern if ops.op_b == "N" else transposed_view(queue, b.pattern)
    return Factors(left, right, ops, triangle=triangle)


def with_filter(queue: Queue, factors: Factors, a: Values, b: Values, threshold: float) -> Factors:
    norms = (
        x.norms(queue) if view is x.pattern else norms_in_view(queue, x, view)
        for x, view in ((a, factors.a), (b, factors.b))
    )
    return factors._replace(a_norms=next(norms), b_norms=next(norms), threshold=threshold)


def check_size(factors: Factors) -> None:
    """Refuse a product that is sure to have too many blocks, before any search for them.

    A row has at least as many as the longest row of B that it meets.
    """
    a, b = factors.a, factors.b
    if a and a.filled_rows * b.longest_row > MAX_INDEX:
        met = np.diff(b.host_indptr)[a.host_indices]
        firsts = a.host_indptr[:-1][np.diff(a.host_indptr) > 0]
        check_block_count(int(np.maximum.reduceat(met, firsts).sum()))


def search_product(
    tally: Tally, factors: Factors, axes: tuple[Axis, Axis] | None = None, *,
    is_scratch: bool = False, arguments: dict[str, Any] | None = None, **settings: int,
) -> Search:  # fmt: skip
    """Start to find the pattern of A @ B. See templates/spgemm/mark_products.j2 for the weights."""
    kernel = marking_kernel(
        "spgemm/mark_products", filtered=factors.is_filtered, halved=factors.is_halved, **settings
    )
    marker = Marker(
        kernel,
        {"factors": factors, **(arguments or {})},
        factors.rough_products,
        factors.may_mirror,
    )
    rows, columns = axes or (factors.a.rows, factors.b.columns)
    return Search(tally, rows, columns, marker, is_scratch=is_scratch)
