"""A pattern with its data, and the operations that go over it block by block."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Operand, look_at
from smm._devices.device import Backend
from smm._devices.parallel import Teams, zeros
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern


@dataclass(eq=False)
class Values:
    """Its data is written once, so matrices may share it."""

    pattern: Pattern
    data: Any
    _norms: Any = field(default=None, repr=False)

    @classmethod
    def empty(cls, pattern: Pattern, dtype: Any) -> "Values":
        return cls(pattern, pattern.backend.ordered((pattern.elements,), dtype))

    @classmethod
    def zeros(cls, pattern: Pattern, dtype: Any) -> "Values":
        return cls(pattern, zeros(pattern.backend, (pattern.elements,), dtype))

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.data.dtype
        return dtype

    @property
    def norms(self) -> Any:
        """Each block's Frobenius norm, in double precision, on the device."""
        if self._norms is None:
            norms = self.pattern.backend.ordered((len(self.pattern),), np.float64)
            self._on_blocks("norms", norms)
            self._norms = norms
        return self._norms

    def moved(
        self, pattern: Pattern, offsets: Any, *, transposes: bool, conjugates: bool = False
    ) -> "Values":
        """Return the blocks, each copied to its offset in another pattern."""
        result = Values.empty(pattern, self.dtype)
        conjugates = conjugates and self.dtype.kind == "c"
        self._on_blocks("move", offsets, result.data, transposes=transposes, conjugates=conjugates)
        return result

    def vdot(self, other: "Values") -> complex:
        backend = self.pattern.backend
        sums = backend.ordered((len(self.pattern),), np.complex128)
        self._on_blocks("vdot", *other.pattern.arguments, other.data, sums)
        return complex(backend.download(sums).sum())

    def discs(self, *, with_radii: bool) -> tuple[NDArray[np.complex128], NDArray[np.float64]]:
        """Return each row's diagonal element and, if asked, the sum of its others' magnitudes."""
        pattern, backend = self.pattern, self.pattern.backend
        centres = backend.ordered((pattern.rows.extent,), np.complex128)
        radii = backend.ordered((pattern.rows.extent * with_radii,), np.float64)
        Teams(backend, len(pattern.rows), pattern.elements).run(
            "discs", self.dtype, *pattern.arguments, self.data, pattern.rows.device_starts,
            pattern.columns.device_starts, centres, radii if with_radii else None,
        )  # fmt: skip
        return backend.download(centres), backend.download(radii)

    def to_dense(self, shape: tuple[int, ...], like: Any = None) -> Any:
        """Return the whole matrix on the device, in a shape with as many elements."""
        dense = zeros(self.pattern.backend, shape, self.dtype, like)
        self._exchange(look_at("the result", dense), scatters=True)
        return dense

    @classmethod
    def from_dense(cls, pattern: Pattern, dense: Operand) -> "Values":
        values = cls.empty(pattern, dense.dtype)
        values._exchange(dense, scatters=False)
        return values

    def _exchange(self, dense: Operand, *, scatters: bool) -> None:
        pattern, columns = self.pattern, self.pattern.columns
        pattern.block_teams().run(
            "dense", self.dtype, *pattern.block_arguments, pattern.rows.device_starts,
            columns.device_starts, columns.extent, self.data, dense, scatters=scatters,
        )  # fmt: skip

    def _on_blocks(self, template: str, *arguments: Any, **switches: Any) -> None:
        own = *self.pattern.block_arguments, self.data
        self.pattern.block_teams().run(template, self.dtype, *own, *arguments, **switches)


def combine(pattern: Pattern, *terms: tuple[complex, Values]) -> Values:
    """Return the blocks of a pattern from the sum of one or two scaled matrices."""
    result, arguments = Values.empty(pattern, terms[0][1].dtype), list[Any]()
    for factor, values in terms:
        own = (None,) * 3 if values.pattern is pattern else values.pattern.arguments
        arguments += *own, values.data, float(factor.real), float(factor.imag)
    if len(terms) == 1:
        arguments += None, None, None, None, 0.0, 0.0
    result._on_blocks("combine", *arguments)
    return result


def dense_norms(backend: Backend, rows: Axis, columns: Axis, dense: Operand) -> NDArray[np.float64]:
    """Return the Frobenius norm of every block of a dense matrix."""
    norms = backend.ordered((len(rows), len(columns)), np.float64)
    Teams(backend, len(rows) * len(columns), rows.extent * columns.extent).run(
        "dense_norms",
        dense.dtype,
        rows.device_starts,
        columns.device_starts,
        len(columns),
        dense,
        norms,
    )
    return backend.download(norms)
