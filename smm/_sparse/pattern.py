"""Which blocks a matrix has, in block CSR with sorted columns, and where their elements lie."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import starts_of
from smm._devices.device import Backend
from smm._devices.parallel import Teams
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.ordering import Lines, walk

_MOST_KEEPERS = 2
"""Else `X = X.T` in a loop would leave every pattern alive, for as long as the first."""


@dataclass(eq=False)
class Pattern:
    """It lives on one device and never changes, so matrices share it and what it has learnt."""

    backend: Backend
    rows: Axis
    columns: Axis
    host_indptr: NDArray[np.int64]
    elements: int
    indptr: Any
    block_rows: Any
    indices: Any
    offsets: Any
    """Of each block's first element. Blocks are row-major, and follow each other without gaps."""
    row_order: NDArray[np.int32] | None = None
    column_order: NDArray[np.int32] | None = None
    strips: dict[Any, Any] = field(default_factory=dict, repr=False)
    """The ways in which it has been cut for products on a GPU."""
    _host_indices: NDArray[np.int32] | None = field(default=None, repr=False)
    _transposed: tuple["Pattern", Any] | None = field(default=None, repr=False)
    _keepers: int = field(default=0, repr=False)
    """The length of the chain of patterns that keep this one as their transpose."""

    @classmethod
    def from_host(
        cls, backend: Backend, rows: Axis, columns: Axis, block_rows: Any, indices: Any
    ) -> Self:
        """Build a pattern from the rows and columns of its blocks, in sorted order."""
        check_block_count(len(indices))
        block_rows, indices = block_rows.astype(np.int32), indices.astype(np.int32)
        indptr = starts_of(np.bincount(block_rows, minlength=len(rows)))
        offsets = starts_of(rows.sizes[block_rows] * columns.sizes[indices])
        arrays = map(backend.upload, (indptr, block_rows, indices, offsets[:-1]))
        pattern = cls(backend, rows, columns, indptr, int(offsets[-1]), *arrays)
        pattern._host_indices = indices
        return pattern

    def __len__(self) -> int:
        return int(self.host_indptr[-1])

    @cached_property
    def filled_rows(self) -> int:
        """The rows that have blocks, or 1. A rank's share of a matrix has few."""
        return max(int(np.count_nonzero(np.diff(self.host_indptr))), 1)

    @property
    def host_indices(self) -> NDArray[np.int32]:
        if self._host_indices is None:
            self._host_indices = self.backend.download(self.indices)
        return self._host_indices

    @property
    def host_block_rows(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(len(self.rows), dtype=np.int32), np.diff(self.host_indptr))

    @property
    def host_offsets(self) -> NDArray[np.int64]:
        """Where each block's elements start, and where the last one's end."""
        heights = self.rows.sizes[self.host_block_rows]
        return starts_of(heights * self.columns.sizes[self.host_indices])

    @property
    def arguments(self) -> tuple[Any, ...]:
        """For a team kernel that looks blocks up."""
        return self.indptr, self.indices, self.offsets

    @property
    def block_arguments(self) -> tuple[Any, ...]:
        """For a team kernel whose items are the blocks."""
        sizes = self.rows.device_sizes, self.columns.device_sizes
        return self.block_rows, self.indices, self.offsets, *sizes

    def block_teams(self) -> Teams:
        return Teams(self.backend, len(self), self.elements)

    def matches(self, other: "Pattern") -> bool:
        return self is other or (
            self.rows.matches(other.rows)
            and self.columns.matches(other.columns)
            and np.array_equal(self.host_indptr, other.host_indptr)
            and np.array_equal(self.host_indices, other.host_indices)
        )

    def transposed(self) -> tuple["Pattern", Any]:
        """Return the transpose's pattern, and the offset there of each block here."""
        if self._transposed:
            return self._transposed
        order = np.argsort(self.host_indices, kind="stable")
        blocks = self.host_indices[order], self.host_block_rows[order]
        other = Pattern.from_host(self.backend, self.columns, self.rows, *blocks)
        other.row_order, other.column_order = self.column_order, self.row_order
        found = other, other.offsets_in_order(order)
        if self._keepers < _MOST_KEEPERS:
            self._transposed, other._keepers = found, self._keepers + 1
        return found

    def offsets_in_order(self, order: NDArray[Any]) -> Any:
        """Return the blocks' offsets on the device, with that of block i at place `order[i]`."""
        offsets = np.empty(len(self), np.int64)
        offsets[order] = self.host_offsets[:-1]
        return self.backend.upload(offsets)

    def rows_by_locality(self) -> NDArray[np.int32]:
        """Return the rows in an order in which neighbours share many columns."""
        if self.row_order is None:
            self._find_order(of_rows=True)
        assert self.row_order is not None
        return self.row_order

    def columns_by_locality(self) -> NDArray[np.int32]:
        """Return the columns in an order in which neighbours share many rows."""
        if self.column_order is None:
            self._find_order(of_rows=False)
        assert self.column_order is not None
        return self.column_order

    def inherit_orders(self, rows_from: "Pattern", columns_from: "Pattern") -> None:
        """The same atoms are still neighbours, unless a pattern was too sparse to tell."""
        if self.row_order is None and len(rows_from) > 2 * len(self.rows):
            self.row_order = rows_from.row_order
        if self.column_order is None and len(columns_from) > 2 * len(self.columns):
            self.column_order = columns_from.column_order

    def _find_order(self, *, of_rows: bool) -> None:
        by_row = Lines(self.host_indptr, self.host_indices)
        by_column = by_row.crossing(len(self.columns))
        is_symmetric = all(np.array_equal(by_row[part], by_column[part]) for part in (0, 1))
        order = walk(by_row, by_column) if of_rows else walk(by_column, by_row)
        if self.row_order is None and (of_rows or is_symmetric):
            self.row_order = order
        if self.column_order is None and (not of_rows or is_symmetric):
            self.column_order = order
