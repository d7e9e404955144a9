"""Checking a whole product with NumPy alone, at far less than the product's cost.

Some block rows are compared element by element. Every other element is covered by a random
projection, C x against A (B x), which a wrong, missing or misplaced value upsets.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import starts_of

_COMPARED_ROWS = 8
_ROUNDING = 16


class HostBlocks:
    """Square block CSR on the host, read one block row at a time."""

    def __init__(self, arrays: Sequence[NDArray[Any]]) -> None:
        self.sizes, _, self.indptr, self.indices, self.data = arrays
        self.starts = starts_of(self.sizes)
        heights = np.repeat(self.sizes, np.diff(self.indptr))
        self._offsets = starts_of(heights * self.sizes[self.indices])

    def strip(self, row: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return a row's blocks side by side, and the matrix's column for each of theirs."""
        blocks = slice(self.indptr[row], self.indptr[row + 1])
        widths = self.sizes[self.indices[blocks]]
        inside = np.arange(widths.sum()) - np.repeat(starts_of(widths)[:-1], widths)
        top = np.repeat(self._offsets[blocks], widths) + inside
        places = top + np.arange(self.sizes[row])[:, None] * np.repeat(widths, widths)
        return self.data[places], np.repeat(self.starts[self.indices[blocks]], widths) + inside

    def times(self, x: NDArray[Any], *, magnitudes: bool = False) -> NDArray[Any]:
        strips = map(self.strip, range(len(self.sizes)))
        return np.concatenate([(np.abs(s) if magnitudes else s) @ x[where] for s, where in strips])


class ProductCheck:
    """What A @ B must satisfy, with each block allowed to be off by 2 eps."""

    def __init__(self, a: HostBlocks, b: HostBlocks, seed: int) -> None:
        self._a, self._b, rng = a, b, np.random.default_rng(seed)
        self._rounding = _ROUNDING * float(np.finfo(a.data.dtype).eps)
        # A term that underflows loses up to the least subnormal number, however small it is.
        self._underflow = float(np.finfo(a.data.dtype).smallest_subnormal) * int(a.starts[-1])
        self.x = rng.uniform(0.5, 1, a.starts[-1]) * rng.choice([-1, 1], a.starts[-1])
        self._projected = a.times(b.times(self.x))
        self._scale = a.times(b.times(np.abs(self.x), magnitudes=True), magnitudes=True)
        self._rows = rng.permutation(len(a.sizes))[:_COMPARED_ROWS]

    def fault(self, c: HostBlocks, eps: float = 0.0) -> str | None:
        """Return what is wrong with a result, if anything."""
        for row in self._rows:
            errors, scale = self._row_errors(c, row)
            allowed = 2 * eps + self._block_norms(self._rounding * scale + self._underflow)
            if not np.all(self._block_norms(errors) <= allowed):
                return f"max_error {np.abs(errors).max():.2g} in block row {row}"
        return self.projection_fault(c.times(self.x), eps)

    def projection_fault(self, found: NDArray[Any], eps: float = 0.0) -> str | None:
        """Do the same for the result times `x`."""
        errors, dropped = (
            np.abs(found - self._projected),
            2 * eps * self._block_norms(self.x[None]).sum(),
        )
        if np.all(errors <= dropped + self._rounding * self._scale + self._underflow * len(errors)):
            return None
        return f"max_error {errors.max():.2g} in a random projection"

    def _row_errors(self, c: HostBlocks, row: int) -> tuple[NDArray[Any], NDArray[Any]]:
        a, b = self._a, self._b
        errors = np.zeros((a.sizes[row], a.starts[-1]), np.promote_types(a.data.dtype, float))
        scale, (left, _), done = np.zeros(errors.shape), a.strip(row), 0
        for inner in a.indices[a.indptr[row] : a.indptr[row + 1]]:
            block, (right, where) = left[:, done : done + a.sizes[inner]], b.strip(inner)
            errors[:, where] += np.einsum(
                "mk,kn->mn", block.astype(errors.dtype), right, optimize=True
            )
            scale[:, where] += np.abs(block) @ np.abs(right)
            done += a.sizes[inner]
        found, where = c.strip(row)
        errors[:, where] -= found
        return errors, scale

    def _block_norms(self, strip: NDArray[Any]) -> NDArray[Any]:
        norms: NDArray[Any] = np.sqrt(
            np.add.reduceat((np.abs(strip) ** 2).sum(axis=0), self._a.starts[:-1])
        )
        return norms
