"""The operands of a batch: how their matrices lie, and how their batch axes broadcast."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from smm._core.arrays import Array, as_numpy, look_at_numpy
from smm._core.errors import SmmValueError
from smm._core.libraries import look_at
from smm._core.limits import MAX_INDEX


class Axis(NamedTuple):
    """A batch axis, with each operand's step along it, in elements."""

    size: int
    a_step: int
    b_step: int


class Operand(NamedTuple):
    array: Array
    steps: tuple[int, ...]
    """In elements; 0 along an axis of size 1."""

    @classmethod
    def of(cls, array: Array) -> "Operand":
        shape, size = array.shape, array.dtype.itemsize or 1
        strides = array.strides or [math.prod(shape[x + 1 :]) * size for x in range(len(shape))]
        pairs = zip(shape, strides, strict=True)
        return cls(array, tuple(stride // size * (length > 1) for length, stride in pairs))

    @property
    def layout(self) -> str:
        """For dense matrices "N" or "T", by rows or by columns, and else "n" or "t"."""
        (height, width), steps = self.array.shape[-2:], self.steps[-2:]
        if steps == (width * (height > 1), int(width > 1)):
            return "N"
        if steps == (int(height > 1), height * (width > 1)):
            return "T"
        return "n" if abs(steps[0]) > abs(steps[1]) else "t"

    def as_blocks(self) -> Array | None:
        """Return it as the blocks of a stack product, if its matrices lie on such a grid."""
        (height, width), extent = self.array.shape[-2:], extent_of(self.array)
        if self.layout.islower() or any(x < 0 or x % (height * width) for x in self.steps[:-2]):
            return None
        block = (height, width) if self.layout == "N" else (width, height)
        if (count := extent.nbytes // extent.dtype.itemsize // (height * width)) > MAX_INDEX:
            return None
        blocks = replace(extent, shape=(count, *block))
        # On the host, the owner is the array, and may be what is uploaded.
        return blocks if blocks.on_device else look_at_numpy(blocks.name, as_numpy(blocks))


def matrices(name: str, given: Any) -> Array:
    """Describe a user's operand, which may have any strides."""
    array = look_at(given, name)
    if len(array.shape) < 2:
        raise SmmValueError(
            f"{name} has shape {array.shape}; it must be (..., rows, columns), so give a vector an "
            "axis of size 1"
        )
    size = array.dtype.itemsize or 1
    if math.gcd(array.pointer, *(array.strides or ())) % size and array.nbytes:
        if array.on_device:
            raise SmmValueError(f"{name} is not aligned to {size} bytes; pass a copy")
        return look_at_numpy(name, array.owner.copy())
    return array


def extent_of(array: Array) -> Array:
    """Return all the memory from an array's first element to its last."""
    if not array.strides:
        return array
    before, nbytes = array.span()
    return replace(array, pointer=array.pointer - before, nbytes=nbytes, strides=None)


def batch_shape(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcast the axes before the last two. NumPy's function for that takes only 32."""
    pairs = [*zip_longest(reversed(left[:-2]), reversed(right[:-2]), fillvalue=1)]
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise SmmValueError(
            f"a has shape {left} and b has {right}; their axes before the last two must be equal, "
            "or of size 1"
        )
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def batch_axes(shape: Sequence[int], a: Operand, b: Operand) -> list[Axis]:
    """Return the fewest axes that describe a batch, at least one."""
    steps = ((0,) * (len(shape) + 2 - len(x.steps)) + x.steps[:-2] for x in (a, b))
    axes: list[Axis] = []
    for size, a_step, b_step in zip(shape, *steps, strict=True):
        if axes and axes[-1][1:] == (size * a_step, size * b_step):
            axes[-1] = Axis(axes[-1].size * size, a_step, b_step)
        elif size > 1:
            axes.append(Axis(size, a_step, b_step))
    return axes or [Axis(1, 0, 0)]
