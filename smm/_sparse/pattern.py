"""Which blocks a matrix has, in block CSR with sorted columns, and where their elements lie."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import starts_of
from smm._core.memo import remembered
from smm._devices.device import Device
from smm._sparse.axis import Axis, check_block_count


@dataclass(frozen=True, eq=False)
class Pattern:
    """It lives on one device and never changes, so matrices share it.

    Kernels take it as the `Pattern` of templates/sparse/pattern.j2. What others learn of a pattern
    they keep themselves, under a weak reference.
    """

    device: Device
    rows: Axis
    columns: Axis
    elements: int
    indptr: Array
    block_rows: Array
    indices: Array
    offsets: Array
    """Of each block's first element. Blocks are row-major, and follow each other without gaps."""
    packings: dict[str, bytearray] = field(default_factory=dict, init=False, repr=False)
    """Its bytes as a kernel's argument."""

    @classmethod
    def from_host(
        cls, device: Device, rows: Axis, columns: Axis, block_rows: Any, indices: Any
    ) -> Self:
        """Build a pattern from the rows and columns of its blocks, in sorted order."""
        check_block_count(len(indices))
        indptr = starts_of(lengths := np.bincount(block_rows, minlength=len(rows)))
        offsets = starts_of(rows.host_sizes.repeat(lengths) * columns.host_sizes.take(indices))
        block_rows, indices = block_rows.astype(np.int32), indices.astype(np.int32)
        arrays = map(device.upload, (indptr, block_rows, indices, offsets[:-1]))
        pattern = cls(device, rows, columns, int(offsets[-1]), *arrays)
        return pattern.knowing(host_indptr=indptr, host_indices=indices)

    @classmethod
    def empty(cls, device: Device, rows: Axis, columns: Axis) -> Self:
        none = np.empty(0, np.int32)
        return cls.from_host(device, rows, columns, none, none)

    def knowing(self, **properties: Any) -> Self:
        """Fill in some of the remembered properties, which spares a wait for the device."""
        vars(self).update(properties)
        return self

    def __len__(self) -> int:
        return self.indices.shape[0]

    @remembered
    def filled_rows(self) -> int:
        """The rows that have blocks, or 1. A rank's share of a matrix has few."""
        return max(int(np.count_nonzero(np.diff(self.host_indptr))), 1)

    @remembered
    def longest_row(self) -> int:
        """The most blocks in one row."""
        return int(np.diff(self.host_indptr).max(initial=0))

    @remembered
    def host_indptr(self) -> NDArray[np.int64]:
        return self.device.read(self.indptr)

    @remembered
    def host_indices(self) -> NDArray[np.int32]:
        return self.device.read(self.indices)

    @property
    def host_block_rows(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(len(self.rows), dtype=np.int32), np.diff(self.host_indptr))

    @property
    def host_offsets(self) -> NDArray[np.int64]:
        """Where each block's elements start, and where the last one's end."""
        heights = self.rows.host_sizes[self.host_block_rows]
        return starts_of(heights * self.columns.host_sizes[self.host_indices])

    @property
    def has_host_copy(self) -> bool:
        """Whether `host_indptr` and `host_indices` need no wait."""
        return "host_indptr" in vars(self) and "host_indices" in vars(self)

    def offsets_in_order(self, order: NDArray[Any]) -> Array:
        """Return the blocks' offsets on the device, with that of block i at place `order[i]`."""
        offsets = np.empty(len(self), np.int64)
        offsets[order] = self.host_offsets[:-1]
        return self.device.upload(offsets)
