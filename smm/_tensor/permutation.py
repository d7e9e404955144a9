"""Copies of blocks that may permute their modes. One kernel serves all shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import starts_of
from smm._devices.device import Device, Queue
from smm._devices.parallel import bound_parallel_for, team_kernel
from smm._sparse import flat
from smm._tensor.keys import Integers
from smm._tensor.structure import Structure, product_of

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


def block_copy(
    device: Device, dtype: np.dtype[Any], extents: Integers, source: Side, destination: Side, *,
    conjugates: bool = False,
) -> Callable[..., None]:  # fmt: skip
    """Plan templates/tensor/permute.j2, given each block's extents along each mode.

    The result takes a queue, and the arrays `source` and `destination`.
    """
    from_steps, to_steps = source.steps(extents), destination.steps(extents)
    is_long = (extents.max(axis=1, initial=0) > 1).tolist()
    read, written = ([x for x in steps if is_long[x]] for steps in (from_steps, to_steps))
    groups = _groups(read, written, may_fuse=source.shape is destination.shape is None)
    modes, blocks, volumes = len(groups), extents.shape[1], extents.prod(axis=0)
    table = np.empty((3 + 4 * modes, blocks), np.int64)
    lengths, sides, from_rows, to_rows = table[3:].reshape(4, modes, blocks)
    for row, group in enumerate(groups):
        lengths[row] = product_of(extents, group)
        from_rows[row], to_rows[row] = from_steps[group[0]], to_steps[group[0]]
    by_source = sorted(range(modes), key=lambda row: read.index(groups[row][0]))
    starts = starts_of(_cut(lengths, by_source, sides) * (volumes > 0))
    table[0], table[1], table[2] = starts[:-1], source.offsets, destination.offsets
    most_modes = max(_FEWEST_MODES, 1 << (modes - 1).bit_length())
    return bound_parallel_for(
        device, team_kernel("tensor/permute", dtype, most_modes=most_modes, conjugates=conjugates),
        int(starts[-1]), int(volumes.sum()), table=device.upload(table), blocks=blocks, modes=modes,
    )  # fmt: skip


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
    device: Device, dtype: np.dtype[Any], structure: Structure, other: Side, *,
    is_source: bool = False, conjugates: bool = False,
) -> Step:  # fmt: skip
    """Return what takes a structure's data to another side, or from it, with a copy if need be."""
    own = own_side(structure)
    long = [mode for mode in other.order if structure.modes[mode].largest > 1]
    if long == sorted(long) and np.array_equal(own.offsets, other.offsets):
        return unmoved(conjugates=conjugates)
    sides = (other, own) if is_source else (own, other)
    copy = block_copy(device, dtype, structure.extents, *sides, conjugates=conjugates)

    def step(queue: Queue, data: Array) -> Array:
        copy(queue, source=data, destination=(moved := queue.empty(structure.elements, dtype)))
        return moved

    return step


def own_side(structure: Structure) -> Side:
    return Side(structure.offsets[:-1], range(len(structure.modes)))


def unmoved(*, conjugates: bool) -> Step:
    """Return the step for data that lies right already."""
    return partial(flat.combine, operation="conjugate") if conjugates else lambda _, data: data
