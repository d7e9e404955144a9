"""Users' dense and block CSR data, checked and turned into values; and the way back."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array, check_apart
from smm._core.checks import check_dtype, check_eps
from smm._core.errors import SmmMemoryError, SmmTypeError, SmmValueError
from smm._core.integers import starts_of
from smm._core.libraries import note_written, operand
from smm._devices.device import Device
from smm._devices.gpu import GpuQueue
from smm._devices.registry import chosen_device, device_for
from smm._matrix.placement import check_elements, host_copy, kept, placed, queue_for
from smm._sparse.axis import Axis, checked_indices, checked_sizes, flat_integers
from smm._sparse.dense import dense_norms, gather_blocks, scatter_blocks
from smm._sparse.gathering import gathered
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

BlockCsr = tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int64], NDArray[np.int32], Any]


def make_axes(
    device: Device, row_sizes: Any, col_sizes: Any, shape: tuple[int, ...] | None = None
) -> tuple[Axis, Axis]:
    """Return the axes for a user's sizes, which must add up to the shape if one is given."""
    rows = columns = Axis(device, checked_sizes("row_sizes", row_sizes))
    if col_sizes is not None:
        columns = Axis(device, checked_sizes("col_sizes", col_sizes))
    if shape is not None and shape != (rows.extent, columns.extent):
        raise SmmValueError(
            f"the matrix has shape {shape}, but the block sizes add up to "
            f"{rows.extent, columns.extent}; pass row_sizes and col_sizes that cover it"
        )
    return rows, columns


def from_dense(dense: Any, row_sizes: Any, col_sizes: Any, eps: Any, device: str | None) -> Values:
    eps = check_eps(eps)
    home, found = placed("dense", dense, device)
    rows, columns = make_axes(home, row_sizes, col_sizes, found.shape)
    with queue_for(home, dense, found) as queue:
        norms = dense_norms(queue, rows, columns, found)
        blocks = np.nonzero((norms != 0) & ~(norms < eps))
        return gather_blocks(queue, Pattern.from_host(home, rows, columns, *blocks), found)


def from_blocks(
    row_sizes: Any, col_sizes: Any, indptr: Any, indices: Any, data: Any, device: str | None,
    *, copy: bool = True,
) -> Values:  # fmt: skip
    home, found = placed("data", data, device)
    rows, columns = make_axes(home, row_sizes, col_sizes)
    indices = checked_indices("indices", indices, columns, "block columns")
    block_rows = block_rows_of(flat_integers("indptr", indptr), len(rows), len(indices))
    values = in_order(home, rows, columns, block_rows, indices, "data", data, found, copy=copy)
    if len(values.pattern) < len(indices):
        sorted_once(block_rows, indices, columns)  # It names the repeated block.
    return values


def sorted_once(
    block_rows: NDArray[np.int64], indices: NDArray[np.int64], columns: Axis
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the rows and columns of a user's blocks in order, and refuse one that repeats."""
    keys = np.sort(block_rows * len(columns) + indices)
    for key in keys[1:][np.diff(keys) == 0][:1].tolist():
        block = divmod(key, len(columns))
        raise SmmValueError(f"indices names the block {block} twice; from_coo adds such blocks up")
    return np.divmod(keys, max(len(columns), 1))


def in_order(
    device: Device, rows: Axis, columns: Axis, block_rows: NDArray[np.int64],
    indices: NDArray[np.int64], name: str, given: Any, found: Array, *, copy: bool = True,
) -> Values:  # fmt: skip
    """Return a user's placed data, with its blocks sorted and the repeats added up.

    Without `copy`, data that is in order already may stay the user's.
    """
    above, below = block_rows[:-1], block_rows[1:]
    if np.all((above < below) | (above == below) & (indices[:-1] < indices[1:])):
        pattern = Pattern.from_host(device, rows, columns, block_rows, indices)
        check_elements(name, found, pattern.elements)
        return Values(pattern, kept(device, given, found, copy=copy))
    offsets = starts_of(rows.host_sizes.take(block_rows) * columns.host_sizes.take(indices))
    check_elements(name, found, int(offsets[-1]))
    with queue_for(device, given, found) as queue:
        return gathered(queue, rows, columns, block_rows, indices, found, device.upload(offsets))


def with_data(pattern: Pattern, data: Any, *, copy: bool) -> Values:
    home, found = placed("data", data, pattern.device.name)
    check_elements("data", found, pattern.elements)
    return Values(pattern, kept(home, data, found, copy=copy))


def block_rows_of(indptr: NDArray[Any], rows: int, blocks: int) -> NDArray[np.int64]:
    """Check a user's indptr, and return each block's row."""
    check_indptr("indptr", indptr, rows, blocks)
    return np.repeat(np.arange(rows, dtype=np.int64), np.diff(indptr).astype(np.intp))


def check_indptr(name: str, indptr: NDArray[Any], lines: int, count: int) -> None:
    if len(indptr) != lines + 1:
        raise SmmValueError(f"{name} has {len(indptr)} values; these sizes need {lines + 1}")
    if indptr[0] != 0 or indptr[-1] != count or np.any(indptr[1:] < indptr[:-1]):
        raise SmmValueError(
            f"{name} goes from {indptr[0]} to {indptr[-1]}; it must rise from 0 to the {count} "
            "values of indices, and never fall"
        )


def identity(sizes: Any, dtype: Any, device: str | None) -> Values:
    home = chosen_device(device)
    axis = Axis(home, checked_sizes("sizes", sizes))
    return unit_rows(home, axis, np.arange(len(axis)), dtype)


def unit_rows(device: Device, axis: Axis, rows: NDArray[Any], dtype: Any) -> Values:
    """Return some block rows of the identity."""
    sizes = axis.host_sizes[rows]
    offsets, starts = starts_of(sizes**2), starts_of(sizes)
    data = np.zeros(offsets[-1], check_dtype("dtype", dtype))
    blocks = np.repeat(np.arange(len(rows)), sizes)
    data[offsets[blocks] + (np.arange(starts[-1]) - starts[blocks]) * (sizes[blocks] + 1)] = 1
    return Values(Pattern.from_host(device, axis, axis, rows, rows), device.upload(data))


def to_dense(values: Values) -> NDArray[Any]:
    shape = values.pattern.rows.extent, values.pattern.columns.extent
    nbytes = shape[0] * shape[1] * values.dtype.itemsize
    try:
        if nbytes > sys.maxsize:
            raise MemoryError
        with values.pattern.device.matrix_queue() as queue:
            return queue.download(scatter_blocks(queue, values, queue.zeros(shape, values.dtype)))
    except MemoryError as error:
        raise SmmMemoryError(
            f"out of memory for a dense matrix of shape {shape}, which takes {nbytes / 1e9:,.1f} "
            "GB; use to_scipy, or take a submatrix first"
        ) from error


def to_blocks(values: Values, out: Any = None) -> BlockCsr:
    pattern = values.pattern
    data = host_copy(pattern.device, values.data) if out is None else _written_to(out, values)
    sizes = pattern.rows.host_sizes.copy(), pattern.columns.host_sizes.copy()
    return *sizes, pattern.host_indptr.copy(), pattern.host_indices.copy(), data


def _written_to(out: Any, values: Values) -> Any:
    """Copy the data to the front of a user's array, and return that front."""
    found, data, device = operand("out", out, output=True), values.data, values.pattern.device
    if found.dtype != data.dtype:
        raise SmmTypeError(
            f"out has dtype {found.dtype}, but the matrix has {data.dtype}; use one dtype"
        )
    if len(found.shape) != 1 or found.shape < data.shape:
        raise SmmValueError(
            f"out has shape {found.shape}; pass a flat array of at least {data.shape[0]} elements"
        )
    if found.on_device and (other := device_for(None, found)) is not device:
        raise SmmValueError(f"out is on {other.name}, but the matrix is on {device.name}; move one")
    front = found.view(0, *data.shape)
    with queue_for(device, out, found) as queue:
        if isinstance(queue, GpuQueue) and not found.on_device:
            queue.fetch(front.owner.view(np.uint8), data.pointer)
        elif data.nbytes:
            check_apart(found, replace(data, name="the matrix"))
            queue.copy(front, data)
    note_written(out)
    return out[: data.shape[0]] if hasattr(out, "__getitem__") else device.share(front)
