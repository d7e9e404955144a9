"""Users' blocks, dense arrays, matrices and files, checked and made into tensors; and back."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from smm._core.checks import as_integers, check_eps, check_range
from smm._core.errors import SmmMemoryError, SmmTypeError, SmmValueError
from smm._core.integers import stable_order, starts_of
from smm._core.limits import (
    MAX_DIMENSION,
    MAX_HOST_BLOCKS,
    MAX_INDEX,
    MAX_MODES,
    MAX_TENSOR_ELEMENTS,
)
from smm._devices.device import Device
from smm._devices.registry import on_host
from smm._matrix import files
from smm._matrix.placement import check_elements, host_copy, kept, placed, queue_for
from smm._sparse.axis import Axis, flat_integers
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._tensor.keys import keys_of, runs_of
from smm._tensor.operations import filtered, in_order
from smm._tensor.permutation import Side, block_copy, own_side, rearranging
from smm._tensor.structure import Blocks, Mode, Structure

HostBlocks = tuple[tuple[NDArray[np.int64], ...], NDArray[np.int64], NDArray[Any]]

_structures: WeakKeyDictionary[Pattern, Structure] = WeakKeyDictionary()


def from_blocks(sizes: Any, coords: Any, data: Any, device: str | None) -> Blocks:
    modes = _checked_modes(sizes)
    given = Structure(modes, _checked_coords(coords, modes))
    home, found = placed("data", data, device)
    order, is_new = runs_of(keys_of(given.coords, given.counts))
    if not is_new.all():
        first, second = order[is_new.argmin() - 1 :][:2]
        raise SmmValueError(
            f"coords[{first}] and coords[{second}] are both {given.coords[:, first].tolist()}; "
            "list each block once"
        )
    check_elements("data", found, given.elements)
    blocks = Blocks(home, given, found)
    if np.any(order[1:] < order[:-1]):
        with queue_for(home, data, found) as queue:
            blocks = in_order(queue, blocks, range(len(modes)))
    if blocks.data is found:
        return blocks._replace(data=kept(home, data, found, copy=True))
    return blocks


def with_data(blocks: Blocks, data: Any, *, copy: bool) -> Blocks:
    home, found = placed("data", data, blocks.device.name)
    check_elements("data", found, blocks.structure.elements)
    return blocks._replace(data=kept(home, data, found, copy=copy))


def to_blocks(blocks: Blocks) -> HostBlocks:
    structure = blocks.structure
    sizes = tuple(mode.sizes.copy() for mode in structure.modes)
    return sizes, structure.coords.T.copy(), host_copy(blocks.device, blocks.data)


def _checked_modes(sizes: Any) -> tuple[Mode, ...]:
    if not isinstance(sizes, list | tuple | np.ndarray) or getattr(sizes, "ndim", 1) == 0:
        raise SmmTypeError(
            f"sizes has type {type(sizes).__name__}; pass a list with the sizes along each mode"
        )
    if len(sizes) > MAX_MODES:
        raise SmmValueError(f"sizes has {len(sizes)} modes, above the limit of {MAX_MODES}")
    found = [flat_integers(f"sizes[{axis}]", each) for axis, each in enumerate(sizes)]
    for axis, each in enumerate(found):
        if (wrong := (each < 0) | (each > MAX_INDEX)).any():
            raise SmmValueError(
                f"sizes[{axis}][{wrong.argmax()}] is {each[wrong.argmax()]}; a tensor's block "
                f"sizes go from 0 to {MAX_INDEX}"
            )
    return tuple(map(Mode, found))


def _checked_coords(coords: Any, modes: Sequence[Mode]) -> NDArray[np.int64]:
    """Return a transposed copy."""
    found = as_integers("coords", on_host("coords", coords), (0, len(modes)))
    if found.shape[1:] != (len(modes),):
        raise SmmValueError(
            f"coords has shape {found.shape}; it must be (blocks, {len(modes)}), with a column "
            "for each mode"
        )
    if found.dtype.kind not in "iu" and found.size:
        raise SmmTypeError(f"coords has dtype {found.dtype}; it must hold integers")
    if not modes:
        found = found[:2]  # Without columns, any number of rows takes no memory. Two are a repeat.
    for axis, (column, mode) in enumerate(zip(found.T, modes, strict=True)):
        meaning = f"sizes[{axis}] has {len(mode)} blocks"
        check_range(f"coords[{{}}, {axis}]", column, 0, len(mode) - 1, meaning)
    return np.array(found.T, np.int64, order="C")


def from_dense(dense: Any, sizes: Any, eps: Any, device: str | None) -> Blocks:
    modes, eps = _checked_modes(sizes), check_eps(eps)
    home, found = placed("dense", dense, device)
    if found.shape != (shape := Structure.empty(modes).shape):
        raise SmmValueError(
            f"dense has shape {found.shape}, but the sizes add up to {shape}; pass sizes that "
            "cover it"
        )
    whole = _all_blocks(modes)
    copy = block_copy(home, found.dtype, whole.extents, _dense_side(whole), own_side(whole))
    with queue_for(home, dense, found) as queue:
        copy(queue, source=found, destination=(data := queue.empty(whole.elements, found.dtype)))
        return filtered(queue, Blocks(home, whole, data), eps or math.ulp(0))


def to_dense(blocks: Blocks) -> NDArray[Any]:
    device, structure, data = blocks
    shape = structure.shape
    try:
        if math.prod(filter(None, shape)) > MAX_TENSOR_ELEMENTS:
            raise MemoryError
        with device.matrix_queue() as queue:
            sides = own_side(structure), _dense_side(structure)
            copy = block_copy(device, data.dtype, structure.extents, *sides)
            copy(queue, source=data, destination=(dense := queue.zeros(shape, data.dtype)))
            return queue.download(dense)
    except MemoryError as error:
        raise SmmMemoryError(
            f"out of memory for a dense tensor of shape {shape}; use to_blocks"
        ) from error


def _all_blocks(modes: tuple[Mode, ...]) -> Structure:
    """Return every block that has elements."""
    filled = [np.flatnonzero(mode.sizes) for mode in modes]
    if (count := math.prod(map(len, filled))) > MAX_HOST_BLOCKS:
        raise SmmValueError(
            f"the sizes make {count:,} blocks, above the limit of {MAX_HOST_BLOCKS:,} for a "
            "conversion; use larger blocks, or fewer modes"
        )
    coords = np.array(np.meshgrid(*filled, indexing="ij", copy=False), np.int64)
    return Structure(modes, coords.reshape(len(modes), count))


def _dense_side(structure: Structure) -> Side:
    corners, shape = np.zeros(len(structure), np.int64), structure.shape
    for mode, row, length in zip(structure.modes, structure.coords, shape, strict=True):
        corners = corners * length + starts_of(mode.sizes)[row]
    return Side(corners, range(len(shape)), shape)


def from_matrix(values: Values) -> Blocks:
    """A matrix's data is that of a tensor already."""
    if (structure := _structures.get(pattern := values.pattern)) is None:
        modes = Mode(pattern.rows.host_sizes), Mode(pattern.columns.host_sizes)
        coords = np.array([pattern.host_block_rows, pattern.host_indices], np.int64)
        structure = _structures[pattern] = Structure(modes, coords)
    return Blocks(pattern.device, structure, values.data)


def to_matrix(blocks: Blocks, row_modes: list[int]) -> Values:
    device, structure, data = blocks
    column_modes = [axis for axis in range(len(structure.modes)) if axis not in row_modes]
    filled = np.flatnonzero(structure.volumes)
    (rows, block_rows), (columns, indices) = (
        _fused(device, structure.taken(filled).transposed(axes))
        for axes in (row_modes, column_modes)
    )
    order = stable_order(block_rows * len(columns) + indices)
    pattern = Pattern.from_host(device, rows, columns, block_rows[order], indices[order])
    offsets = np.zeros(len(structure), np.int64)
    offsets[filled[order]] = pattern.host_offsets[:-1]
    arrange = rearranging(device, data.dtype, structure, Side(offsets, row_modes + column_modes))
    with device.matrix_queue() as queue:
        return Values(pattern, arrange(queue, data))


def _fused(device: Device, structure: Structure) -> tuple[Axis, NDArray[np.int64]]:
    """Return the axis that some modes make, and the place of each block along it."""
    if (largest := math.prod(mode.largest for mode in structure.modes)) > MAX_DIMENSION:
        raise SmmValueError(
            f"the matrix would have a block size of {largest:,}, above its limit of "
            f"{MAX_DIMENSION}; fuse fewer modes, or contract the tensor with einsum"
        )
    sizes, places = _all_blocks(structure.modes).volumes, np.zeros(len(structure), np.int64)
    for mode, row in zip(structure.modes, structure.coords, strict=True):
        filled = starts_of(mode.sizes > 0)
        places = places * filled[-1] + filled[row]
    return Axis(device, sizes), places


def checked_axes(name: str, given: Any, count: int) -> list[int]:
    """Return a user's distinct modes of a tensor. Negative ones count from the end."""
    try:
        axes = [operator.index(x) for x in (given if isinstance(given, Iterable) else [given])]
    except TypeError:
        raise SmmTypeError(f"{name} is {given!r:.60}; pass a list of modes' numbers") from None
    found = [axis % count for axis in axes if -count <= axis < count]
    if len(set(found)) < len(axes):
        raise SmmValueError(
            f"{name} is {axes!r:.60}, but the tensor has {count} modes, numbered from 0; name "
            "each at most once"
        )
    return found


def save(blocks: Blocks, path: Any) -> None:
    sizes, coords, data = to_blocks(blocks)
    named = {f"sizes_{axis}": each for axis, each in enumerate(sizes)}
    files.write(path, files.TENSOR, {**named, "coords": coords, "data": data})


def load(path: Any, device: str | None) -> Blocks:
    def build(arrays: files.Arrays, device: str) -> Blocks:
        count = sum(name.startswith("sizes_") for name in arrays)
        sizes = [arrays[f"sizes_{axis}"] for axis in range(count)]
        return from_blocks(sizes, arrays["coords"], arrays["data"], device)

    return files.read(path, files.TENSOR, build, device)
