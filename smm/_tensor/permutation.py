"""Copies of blocks that may permute their modes. One kernel serves all shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import starts_of
from smm._devices.device import Device, Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse import flat
from smm._tensor.keys import Integers
from smm._tensor.structure import Structure

Step = Callable[[Queue, Array], Array]
"""Returns flat data in another arrangement."""

_BOX, _SOURCE_RUN = 1024, 32
"""The most elements that a team copies at a time, and those that it should read in a row."""
_FEWEST_MODES = 4


class Side(NamedTuple):
    """Where blocks lie in an array."""

    offsets: Integers
    order: Sequence[int]
    """The modes, from the slowest to the fastest. One whose extents are all 1 may be missing."""
    shape: Sequence[int] | None = None
    """Of the dense array that the blocks are parts of. Without it, each is contiguous."""

    def steps(self, extents: Integers) -> dict[int, Any]:
        """Return the stride of each mode, fastest first: one for all blocks, or one for each."""
        steps, step = {}, 1
        for mode in reversed(self.order):
            steps[mode] = step
            step = step * (extents if self.shape is None else self.shape)[mode]
        return steps


class BlockCopy:
    """The table of templates/tensor/permute.j2, given each block's extents along each mode."""

    def __init__(self, device: Device, extents: Integers, source: Side, destination: Side) -> None:
        from_steps, to_steps = source.steps(extents), destination.steps(extents)
        is_long = (extents.max(axis=1, initial=0) > 1).tolist()
        read, written = ([x for x in steps if is_long[x]] for steps in (from_steps, to_steps))
        groups = _groups(read, written, may_fuse=source.shape is destination.shape is None)
        table = np.empty((3 + 4 * len(groups), extents.shape[1]), np.int64)
        lengths, sides, from_rows, to_rows = np.split(table[3:], 4)
        for row, group in enumerate(groups):
            lengths[row] = extents[group].prod(axis=0)
            from_rows[row], to_rows[row] = from_steps[group[0]], to_steps[group[0]]
        by_source = sorted(range(len(groups)), key=lambda row: read.index(groups[row][0]))
        boxes = _cut(lengths, by_source, sides) * (volumes := extents.prod(axis=0)).astype(bool)
        starts = starts_of(boxes)
        table[0], table[1], table[2] = starts[:-1], source.offsets, destination.offsets
        self._boxes, self._elements = int(starts[-1]), int(volumes.sum())
        self._most_modes = max(_FEWEST_MODES, 1 << (len(groups) - 1).bit_length())
        self._given: dict[str, Any] = {
            "table": device.upload(table),
            "blocks": len(boxes),
            "modes": len(groups),
        }

    def __call__(
        self, queue: Queue, source: Array, destination: Array, *, conjugates: bool = False
    ) -> Array:
        """Start the copy, and return its destination."""
        kernel = team_kernel(
            "tensor/permute", source.dtype, most_modes=self._most_modes, conjugates=conjugates
        )
        parallel_for(
            queue, kernel, self._boxes, self._elements, source=source, destination=destination,
            **self._given,
        )  # fmt: skip
        return destination


def _groups(read: list[int], written: list[int], *, may_fuse: bool) -> list[list[int]]:
    """Join the modes that follow each other on both sides. All lists start with the fastest."""
    groups: list[list[int]] = []
    for mode in written:
        if may_fuse and groups and read.index(mode) == read.index(groups[-1][-1]) + 1:
            groups[-1].append(mode)
        else:
            groups.append([mode])
    return groups


def _cut(lengths: Integers, by_source: list[int], sides: Integers) -> Integers:
    """Fill in the sides of each block's boxes, and return how many of those it has.

    A box first grows along the source's fastest modes, and then along the destination's. The
    arithmetic is in floats, whose division is much quicker.
    """
    whole = np.maximum(lengths, 1, dtype=float)
    box, volume = np.ones_like(whole), np.ones(whole.shape[1])
    for rows, most in (by_source, _SOURCE_RUN), (range(len(whole)), _BOX):
        for row in rows:
            volume /= box[row]
            box[row] = np.minimum(np.floor(most / volume), whole[row])
            volume *= box[row]
    sides[...] = box
    counts: Integers = np.ceil(whole / box).prod(axis=0).astype(np.int64)
    return counts


def rearranging(
    device: Device, structure: Structure, other: Side, *, is_source: bool = False,
    conjugates: bool = False,
) -> Step:  # fmt: skip
    """Return what takes a structure's data to another side, or from it, with a copy if need be."""
    own = own_side(structure)
    long = [mode for mode in other.order if structure.modes[mode].largest > 1]
    if long == sorted(long) and np.array_equal(own.offsets, other.offsets):
        return partial(flat.combine, operation="conjugate") if conjugates else _unmoved
    copy = BlockCopy(device, structure.extents, *((other, own) if is_source else (own, other)))

    def step(queue: Queue, data: Array) -> Array:
        return copy(queue, data, queue.empty(structure.elements, data.dtype), conjugates=conjugates)

    return step


def own_side(structure: Structure) -> Side:
    return Side(structure.offsets[:-1], range(len(structure.modes)))


def _unmoved(queue: Queue, data: Array) -> Array:
    return data
