"""What the symbolic phase knows of A and B, and the pattern of their product."""

from typing import NamedTuple

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.parallel import team_kernel
from smm._sparse.axis import Axis
from smm._sparse.counting import Tally
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Marker, Search


class Factors(NamedTuple):
    """Their patterns and, with a filter, their blocks' norms. See templates/spgemm/factors.j2."""

    a: Pattern
    b: Pattern
    a_norms: Array | None = None
    b_norms: Array | None = None
    threshold: float = 0.0
    """The products that are skipped for one block of the result add up to less than this."""

    @property
    def is_filtered(self) -> bool:
        return self.threshold > 0

    @property
    def rough_products(self) -> int:
        return len(self.a) * ceil_div(len(self.b), self.b.filled_rows)


def search_product(
    tally: Tally, factors: Factors, axes: tuple[Axis, Axis] | None = None, **settings: int
) -> Search:
    """Start to find the pattern of A @ B. See templates/spgemm/mark_products.j2 for the weights."""
    kernel = team_kernel("spgemm/mark_products", filtered=factors.is_filtered, **settings)
    marker = Marker(kernel, {"factors": factors}, factors.rough_products)
    return Search(tally, *axes or (factors.a.rows, factors.b.columns), marker)
