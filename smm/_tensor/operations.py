"""Operations on the blocks of checked tensors. The arithmetic is that of matrices."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ranges, stable_order, starts_of
from smm._devices.device import Queue
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._tensor.keys import joint_keys, keys_of, places_in, ranked
from smm._tensor.permutation import Side, block_copy, rearranging
from smm._tensor.structure import Blocks, Structure

_STRETCH = 2**16


def in_order(queue: Queue, blocks: Blocks, axes: Sequence[int]) -> Blocks:
    """Return blocks that come in any order with their modes permuted, and sorted."""
    old = blocks.structure
    turned = old.transposed(axes)
    order = stable_order(keys_of(turned.coords, turned.counts))
    new, source = turned.taken(order), Side(old.offsets[order], np.argsort(axes).tolist())
    arrange = rearranging(queue.device, blocks.data.dtype, new, source, is_source=True)
    return Blocks(blocks.device, new, arrange(queue, blocks.data))


def restricted(queue: Queue, blocks: Blocks, new: Structure) -> Array:
    """Return the data on exactly the blocks of another structure with equal modes."""
    if (old := blocks.structure).matches(new):
        return blocks.data
    places = places_in(*joint_keys([old.coords, new.coords], old.counts))
    kept = np.flatnonzero(places >= 0)
    sides = Side(old.offsets[places[kept]], [0]), Side(new.offsets[kept], [0])
    data = (queue.empty if len(kept) == len(new) else queue.zeros)(new.elements, blocks.data.dtype)
    copy = block_copy(queue.device, data.dtype, new.volumes[None, kept], *sides)
    copy(queue, source=blocks.data, destination=data)
    return data


def side_by_side(
    queue: Queue, x: Blocks, y: Blocks, *, needs_both: bool = False
) -> tuple[Structure, Array, Array]:
    """Return the blocks of either tensor, or of both, and the data of each on those."""
    structure = x.structure
    if not structure.matches(y.structure):
        coords = np.concatenate([structure.coords, y.structure.coords], axis=1)
        ranks, firsts = ranked(keys_of(coords, structure.counts))
        chosen = firsts[np.bincount(ranks) == 2] if needs_both else firsts
        structure = Structure(structure.modes, coords.take(chosen, axis=1))
        return structure, restricted(queue, x, structure), restricted(queue, y, structure)
    return structure, x.data, y.data


def block_norms(queue: Queue, blocks: Blocks) -> NDArray[np.float64]:
    """Take the data for a matrix of one row, whose blocks are stretches of the tensor's."""
    device, volumes = queue.device, blocks.structure.volumes
    counts, norms = -(-volumes // _STRETCH), np.zeros(len(volumes))
    lengths = np.minimum(volumes.repeat(counts) - ranges(0, counts) * _STRETCH, _STRETCH)
    if len(lengths):
        axes, places = (Axis(device, np.ones(1)), Axis(device, lengths)), np.arange(len(lengths))
        line = Values(Pattern.from_host(device, *axes, 0 * places, places), blocks.data)
        found, firsts = queue.download(line.norms(queue)), starts_of(counts[counts > 0])[:-1]
        with np.errstate(all="ignore"):
            norms[counts > 0] = np.hypot.reduceat(found, firsts)
    return norms


def filtered(queue: Queue, blocks: Blocks, eps: float) -> Blocks:
    """Drop the blocks whose norm is below eps."""
    if eps == 0 or not (is_small := block_norms(queue, blocks) < eps).any():
        return blocks
    structure = blocks.structure.taken(np.flatnonzero(~is_small))
    return Blocks(blocks.device, structure, restricted(queue, blocks, structure))
