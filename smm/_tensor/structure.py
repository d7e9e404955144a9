"""Which blocks a tensor has. All of it is on the host, where contractions are planned."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.integers import starts_of
from smm._core.limits import MAX_TENSOR_ELEMENTS
from smm._core.memo import remembered
from smm._devices.device import Device
from smm._tensor.keys import Integers


def product_of(extents: Integers, rows: Sequence[int]) -> Integers:
    """Return the product of some rows. That of one is not a copy."""
    factors = [extents[row] for row in rows] or [np.ones(extents.shape[1], np.int64)]
    product: Integers = functools.reduce(operator.mul, factors)
    return product


class Mode:
    """The sizes of the blocks along one mode. It never changes, so tensors share it."""

    def __init__(self, sizes: NDArray[Any]) -> None:
        self._bytes = sizes.astype(np.int64).tobytes()
        self.sizes = np.frombuffer(self._bytes, np.int64)
        self.largest = int(self.sizes.max(initial=0))
        self.has_zeros = not self.sizes.all()
        self.is_unit = self.largest <= 1 and not self.has_zeros

    def __len__(self) -> int:
        return len(self.sizes)

    def matches(self, other: "Mode") -> bool:
        return self._bytes == other._bytes

    def check_matches(self, other: "Mode", name: str, other_name: str) -> None:
        if self.matches(other):
            return
        found = f"they have {len(self)} and {len(other)} blocks"
        if len(self) == len(other):
            place = int(np.argmax(self.sizes != other.sizes))
            found = f"block {place} has the sizes {self.sizes[place]} and {other.sizes[place]}"
        raise SmmValueError(f"{name} and {other_name} must be equal, but {found}")


@dataclass(frozen=True, eq=False)
class Structure:
    """It never changes, so tensors share it. Blocks are in C order, and lie end to end."""

    modes: tuple[Mode, ...]
    coords: Integers
    """A row for each mode, and a column for each block. A tensor's columns ascend."""

    @classmethod
    def empty(cls, modes: tuple[Mode, ...]) -> "Structure":
        return cls(modes, np.empty((len(modes), 0), np.int64))

    def __len__(self) -> int:
        return int(self.coords.shape[1])

    @property
    def counts(self) -> list[int]:
        """The blocks along each mode, stored or not."""
        return [len(mode) for mode in self.modes]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(mode.sizes.sum()) for mode in self.modes)

    @property
    def has_zeros(self) -> bool:
        return any(mode.has_zeros for mode in self.modes)

    @remembered
    def extents(self) -> Integers:
        """Each block's size along each mode, laid out as `coords` is."""
        extents = np.ones(self.coords.shape, np.int64)
        for mode, row, found in zip(self.modes, self.coords, extents, strict=True):
            if not mode.is_unit:
                found[:] = mode.sizes[row]
        return extents

    @remembered
    def volumes(self) -> Integers:
        most = len(self) * math.prod(mode.largest for mode in self.modes)
        if most > MAX_TENSOR_ELEMENTS < (total := self.extents.prod(axis=0, dtype=float).sum()):
            raise SmmValueError(
                f"the blocks would have {total:.3g} elements, which no device holds"
            )
        volumes = np.ones(len(self), np.int64)  # A result seldom needs its extents.
        for mode, row in zip(self.modes, self.coords, strict=True):
            if not mode.is_unit:
                volumes *= mode.sizes.take(row)
        return volumes

    @remembered
    def offsets(self) -> Integers:
        """Where each block starts, and where the last one ends."""
        return starts_of(self.volumes)

    @remembered
    def elements(self) -> int:
        return int(self.offsets[-1])

    def taken(self, blocks: Integers) -> "Structure":
        return Structure(self.modes, self.coords.take(blocks, axis=1))

    def transposed(self, axes: Sequence[int]) -> "Structure":
        """Return some of the modes in another order. The blocks keep theirs."""
        return Structure(tuple(self.modes[axis] for axis in axes), self.coords.take(axes, axis=0))

    def matches(self, other: "Structure") -> bool:
        return self is other or (
            np.array_equal(self.coords, other.coords)
            and all(map(Mode.matches, self.modes, other.modes))
        )


class Blocks(NamedTuple):
    """A structure with its data, which is written once."""

    device: Device
    structure: Structure
    data: Array
