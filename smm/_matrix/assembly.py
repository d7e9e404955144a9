"""Single blocks that a user names: to build a matrix, to change it, or to cut it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array, read_only
from smm._core.checks import as_integers
from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.libraries import is_device_array, look_at
from smm._devices.device import Device
from smm._devices.registry import device_for, on_host
from smm._matrix import conversions
from smm._matrix.placement import host_array, placed
from smm._sparse import elementwise, flat
from smm._sparse.axis import Axis, checked_indices
from smm._sparse.values import Values


def from_coo(
    row_sizes: Any, col_sizes: Any, rows: Any, cols: Any, blocks: Any, device: str | None
) -> Values:
    data, shapes = _flattened(blocks)
    if device is None and shapes is not None and len(shapes) and is_device_array(blocks[0]):
        device = device_for(None, look_at(blocks[0], "blocks[0]")).name
    home, found = placed("blocks", data, device)
    axes = conversions.make_axes(home, row_sizes, col_sizes)
    return _assembled(home, *axes, rows, cols, data, found, shapes)


def changes_to(old: Values, rows: Any, cols: Any, blocks: Any) -> Values:
    """Return the blocks that a user gives for a matrix, in its dtype."""
    pattern, (data, shapes) = old.pattern, _flattened(blocks, takes_integers=True)
    home, found = placed("blocks", data, pattern.device.name)
    if found.dtype.kind == "c" and old.dtype.kind != "c":
        raise SmmTypeError(
            f"blocks has dtype {found.dtype}, but the matrix has {old.dtype}; pass real blocks, "
            "or convert the matrix with astype"
        )
    new = _assembled(home, pattern.rows, pattern.columns, rows, cols, data, found, shapes)
    if new.dtype == old.dtype:
        return new
    with home.matrix_queue() as queue:
        return Values(new.pattern, flat.combine(queue, new.data, dtype=old.dtype))


def changed(old: Values, changes: Values, *, adds: bool) -> Values:
    with old.pattern.device.matrix_queue() as queue:
        return elementwise.add(queue, old, 1, changes, operation="" if adds else "overlay")


def each_block(values: Values) -> Iterator[tuple[int, int, NDArray[Any]]]:
    """Return an iterator over read-only views of the data, which comes to the host now."""
    pattern = values.pattern
    data = read_only(pattern.device.read(values.data))
    heights, widths = pattern.rows.host_sizes.tolist(), pattern.columns.host_sizes.tolist()
    lists = (x.tolist() for x in (pattern.host_block_rows, pattern.host_indices))
    return (
        (i, j, data[start : start + heights[i] * widths[j]].reshape(heights[i], widths[j]))
        for i, j, start in zip(*lists, pattern.host_offsets[:-1].tolist(), strict=True)
    )


def chosen(name: str, choice: Any, axis: Axis, lines: str) -> NDArray[np.int64]:
    """Return the block rows or columns that a user gives as a list, a slice or a mask."""
    if isinstance(choice, slice):
        try:
            return np.arange(*choice.indices(len(axis)))
        except (TypeError, ValueError) as error:
            raise SmmValueError(f"{name} is {choice}: {error}") from None
    choice = as_integers(name, on_host(name, choice), (0,))
    if choice.dtype != bool:
        return checked_indices(name, choice, axis, lines)
    if choice.shape != (len(axis),):
        raise SmmValueError(
            f"{name} is a mask of shape {choice.shape}; pass one for all {len(axis)} {lines}"
        )
    return np.flatnonzero(choice)


def _flattened(blocks: Any, *, takes_integers: bool = False) -> tuple[Any, NDArray[Any] | None]:
    """Return the blocks' flat data, and their shapes if the user has given any."""
    if isinstance(blocks, Iterator):
        raise SmmTypeError("blocks is an iterator; pass list(blocks)")
    if isinstance(blocks, list | tuple) and blocks and not np.isscalar(blocks[0]):
        return _joined(blocks, takes_integers)
    if is_device_array(blocks):
        return blocks, None
    data = host_array("blocks", blocks, takes_integers=takes_integers)
    if data.ndim != 3:
        return data, None
    return data.ravel(), np.broadcast_to(data.shape[1:], (len(data), 2))


def _joined(blocks: Any, takes_integers: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """A list may be long, so that NumPy's arrays of a dtype are checked once for all."""
    arrays, checked = list(blocks), set()
    for place, block in enumerate(arrays):
        if type(block) is not np.ndarray or block.dtype not in checked:
            name = f"blocks[{place}]"
            block = arrays[place] = host_array(name, block, takes_integers=takes_integers)
            checked.add(block.dtype)
        if block.ndim != 2:
            raise SmmValueError(f"blocks[{place}] has shape {block.shape}; it must have two axes")
    return np.concatenate(arrays, axis=None), np.array([block.shape for block in arrays])


def _assembled(
    device: Device, row_axis: Axis, column_axis: Axis, rows: Any, cols: Any, data: Any,
    found: Array, shapes: NDArray[Any] | None,
) -> Values:  # fmt: skip
    rows = checked_indices("rows", rows, row_axis, "block rows")
    cols = checked_indices("cols", cols, column_axis, "block columns")
    for name, given in ("cols", cols), ("blocks", shapes):
        if given is not None and len(given) != len(rows):
            raise SmmValueError(
                f"rows has {len(rows)} values, but {name} has {len(given)}; pass as many of each"
            )
    if shapes is not None:
        wanted = np.stack([row_axis.host_sizes[rows], column_axis.host_sizes[cols]], axis=1)
        for place in np.flatnonzero((shapes != wanted).any(axis=1))[:1]:
            raise SmmValueError(
                f"blocks[{place}] has shape {tuple(shapes[place].tolist())}, but the block "
                f"({rows[place]}, {cols[place]}) has {tuple(wanted[place].tolist())}"
            )
    return conversions.in_order(device, row_axis, column_axis, rows, cols, "blocks", data, found)
