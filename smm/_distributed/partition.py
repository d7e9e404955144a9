"""Which rank holds each block row. Nothing here needs MPI."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._sparse.pattern import Pattern


@dataclass(frozen=True, eq=False)
class Partition:
    """Every rank has the same copy, and results share their operands'."""

    owners: NDArray[np.int32]
    links: int
    """The blocks off the diagonal that it was chosen for. With more, it knows locality better."""
    is_given: bool = False
    """Whether the user chose it."""

    def or_better(self, other: "Partition") -> "Partition":
        """Return the one that two matrices should share. Of two that were given, it is this one."""
        if self.is_given or other.is_given:
            return self if self.is_given else other
        return other if other.links > self.links else self

    def matches(self, other: "Partition") -> bool:
        return self is other or np.array_equal(self.owners, other.owners)


def partition_of(pattern: Pattern, ranks: int) -> Partition:
    """Split the rows into compact parts of equal work.

    That is the work in the matrix's square or, if it has none, the number of elements.
    """
    from smm._distributed.bisection import bisect  # Here, since it imports much of SciPy.

    rows, columns, sizes = pattern.host_block_rows, pattern.host_indices, pattern.rows.host_sizes
    if ranks == 1 or not len(pattern):
        return Partition(share_evenly(np.arange(len(sizes)), sizes, ranks), count_links(pattern))
    # Rows without work are spread too, since they may fill later.
    if pattern.rows.matches(pattern.columns):
        owners = bisect((rows, columns), 1 + square_terms(sizes, rows, columns), ranks)
    else:  # Rows are neighbours through their columns, which become nodes without weight.
        work = 1 + sizes * np.bincount(rows, pattern.columns.host_sizes[columns], len(sizes))
        edges = rows, columns.astype(np.int64) + len(sizes)
        owners = bisect(edges, np.pad(work, (0, len(pattern.columns))), ranks)[: len(sizes)]
    return Partition(owners, count_links(pattern))


def count_links(pattern: Pattern) -> int:
    return int(np.count_nonzero(pattern.host_block_rows != pattern.host_indices))


def square_terms(sizes: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """Return each row's multiply-adds when a matrix with these blocks is squared."""
    elements = sizes * np.bincount(rows, sizes[columns], len(sizes))
    terms: NDArray[Any] = sizes * np.bincount(rows, elements[columns], len(sizes))
    return terms


def share_evenly(order: NDArray[Any], work: NDArray[Any], ranks: int) -> NDArray[np.int32]:
    """Return each row's rank, if each rank takes a stretch of an order."""
    weights, owners = work[order].astype(np.float64), np.empty(len(order), np.int32)
    middles = np.cumsum(weights) - weights / 2
    owners[order] = np.minimum(middles * ranks // weights.sum(), ranks - 1)
    return owners
