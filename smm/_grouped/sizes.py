"""Classes of sizes, for a caller that knows its own.

A few distinct sizes get code for each. More are served by a few ranges, so that the number of
kernels stays small.
"""

from collections.abc import Sequence
from typing import NamedTuple

from smm._core.limits import MAX_DIMENSION, MAX_INDEX

_MOST_EXACT_SIZES = 6


class Sizes(NamedTuple):
    """The sizes along one dimension that one piece of code serves."""

    least: int
    most: int

    @property
    def exact(self) -> int | None:
        return self.least if self.least == self.most else None

    @property
    def is_bounded(self) -> bool:
        return self.most <= MAX_DIMENSION

    def __str__(self) -> str:
        return str(self.exact or f"{self.least} to {self.most}")


ANY = Sizes(0, MAX_INDEX)

_RANGES = (Sizes(1, 8), Sizes(9, 16), Sizes(17, 24), Sizes(25, 32), Sizes(33, MAX_DIMENSION))


def size_classes(distinct: Sequence[int]) -> tuple[Sizes, ...]:
    """Return the classes, in ascending order, that cover an axis's ascending distinct sizes."""
    if len(distinct) <= _MOST_EXACT_SIZES:
        return tuple(Sizes(size, size) for size in distinct)
    return tuple(r for r in _RANGES if any(r.least <= size <= r.most for size in distinct))
