"""A pattern with its data, and what is read from it block by block."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.pattern import Pattern


@dataclass(eq=False)
class Values:
    """Its data is written once, unless a graph replays that, so matrices may share it."""

    pattern: Pattern
    data: Array
    _norms: Array | None = None

    @classmethod
    def empty(cls, queue: Queue, pattern: Pattern, dtype: DTypeLike) -> Self:
        return cls(pattern, queue.empty(pattern.elements, dtype))

    @classmethod
    def zeros(cls, queue: Queue, pattern: Pattern, dtype: DTypeLike) -> Self:
        return cls(pattern, queue.zeros(pattern.elements, dtype))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    def for_each_block(
        self, queue: Queue, template: str, settings: dict[str, bool] | None = None, **given: Any
    ) -> None:
        """Start a kernel on templates/sparse/each_block.j2, given its further arguments."""
        pattern, kernel = self.pattern, team_kernel(template, self.dtype, **settings or {})
        parallel_for(
            queue, kernel, len(pattern), pattern.elements, pattern=pattern, data=self.data, **given
        )

    def norms(self, queue: Queue) -> Array:
        """Return each block's Frobenius norm, in double precision."""
        if self._norms is not None:
            return self._norms
        norms = queue.empty(len(self.pattern), np.float64)
        self.for_each_block(queue, "sparse/norms", norms=norms)
        if not (self.data.is_replayed or norms.is_replayed):
            self._norms = norms
        return norms

    def vdot(self, queue: Queue, other: "Values") -> complex:
        sums = queue.empty((len(self.pattern), 2), np.float64)
        self.for_each_block(queue, "sparse/vdot", y=other.pattern, y_data=other.data, sums=sums)
        return complex(queue.download(sums).view(complex).sum())

    def discs(self, queue: Queue, *, with_radii: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each row's diagonal element and, if asked, the sum of its others' magnitudes."""
        pattern, count = self.pattern, self.pattern.rows.extent
        centres = queue.empty(2 * count, np.float64)
        radii = queue.empty(count * with_radii, np.float64)
        parallel_for(
            queue, team_kernel("sparse/discs", self.dtype), len(pattern.rows), pattern.elements,
            pattern=pattern, data=self.data, centres=centres, radii=radii if with_radii else None,
        )  # fmt: skip
        return queue.download(centres).view(complex), queue.download(radii)

    def moved(self, queue: Queue, pattern: Pattern, offsets: Array, **settings: bool) -> "Values":
        """Return the blocks, each at its offset in another pattern. See sparse/move.j2."""
        result = Values.empty(queue, pattern, self.dtype)
        self.for_each_block(queue, "sparse/move", settings, offsets=offsets, moved=result.data)
        return result
