"""Block CSR in the caller's conventions: counted from 0 or 1, with blocks in either order."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.errors import SmmIndexError, SmmTypeError, SmmValueError
from smm._core.libraries import look_at
from smm._core.limits import MAX_DIMENSION
from smm._matrix import conversions
from smm._matrix.matrix import BlockMatrix
from smm._sparse.values import Values

Indices = NDArray[np.int32]


def built(
    row_sizes: Indices, col_sizes: Indices, indptr: Indices, indices: Indices, data: Any,
    device: str | None, base: int, *, column_major: bool,
) -> BlockMatrix:  # fmt: skip
    """Return a copy of the caller's matrix. A message counts as the caller does."""
    check_range("row_sizes", row_sizes, 1, MAX_DIMENSION, base)
    check_range("col_sizes", col_sizes, 1, MAX_DIMENSION, base)
    check_range("indices", indices, base, len(col_sizes) - 1 + base, base)
    ends = int(indptr[0]), int(indptr[-1])
    if ends != (base, len(indices) + base) or np.any(indptr[1:] < indptr[:-1]):
        raise SmmValueError(
            f"indptr goes from {ends[0]} to {ends[1]}; for the {len(indices)} blocks of indices "
            f"it must rise from {base} to {len(indices) + base}, and never fall"
        )
    csr = row_sizes, col_sizes, indptr - base, indices - base
    copy = not (column_major and isinstance(data, np.ndarray))  # Reordering makes one anyway.
    try:
        matrix = BlockMatrix(conversions.from_blocks(*csr, data, device, copy=copy))
    except SmmValueError:
        _check_blocks(*csr, data.shape[0], base)
        raise
    return _reordered(matrix, was_column_major=True) if column_major else matrix


def read_back(
    matrix: BlockMatrix, indptr: Indices, indices: Indices, data: Any, base: int, *,
    column_major: bool,
) -> None:  # fmt: skip
    """Write to the front of the caller's arrays, or to none of them."""
    if data.dtype != matrix.dtype:
        raise SmmTypeError(f"data has the type {data.dtype}, but the matrix has {matrix.dtype}")
    pattern = matrix._values.pattern
    rows, blocks = len(pattern.rows), len(pattern)
    needs = ("indptr", indptr, rows + 1), ("indices", indices, blocks)
    for name, array, length in (*needs, ("data", data, pattern.elements)):
        if array.shape[0] < length:
            raise SmmValueError(
                f"{name} has room for {array.shape[0]} values, but the matrix has {length}; "
                "smm_matrix_info tells how many"
            )
    own_indptr, own_indices = pattern.host_indptr, pattern.host_indices
    if column_major and pattern.device.is_host and isinstance(data, np.ndarray):
        _reordered(matrix, look_at(data[: pattern.elements]), was_column_major=False)
    else:
        (_reordered(matrix, was_column_major=False) if column_major else matrix).to_blocks(out=data)
    indptr[: rows + 1] = own_indptr + base
    np.add(own_indices, base, out=indices[:blocks])


def _reordered(
    matrix: BlockMatrix, into: Array | None = None, *, was_column_major: bool
) -> BlockMatrix:
    """Return the same pattern, with the elements of each block in the other order."""
    pattern = source = matrix._values.pattern
    if was_column_major:  # Such a block is its transpose, row-major.
        source = replace(
            pattern, rows=pattern.columns, columns=pattern.rows,
            block_rows=pattern.indices, indices=pattern.block_rows,
        )  # fmt: skip
    with matrix._queue() as queue:
        values = Values(source, matrix._values.data)
        return BlockMatrix(values.moved(queue, pattern, pattern.offsets, into, transposes=True))


def check_range(name: str, values: Indices, low: int, high: int, base: int) -> None:
    if len(values) and (values.min() < low or values.max() > high):
        place = int(np.argmax((values < low) | (values > high)))
        element = f"{name}({place + 1})" if base else f"{name}[{place}]"
        raise SmmIndexError(f"{element} is {values[place]}; it must be from {low} to {high}")


def _check_blocks(
    row_sizes: Indices, col_sizes: Indices, indptr: Indices, indices: Indices, elements: int,
    base: int,
) -> None:  # fmt: skip
    """Name the faults that cost too much to look for in every call."""
    rows = np.repeat(np.arange(len(row_sizes)), np.diff(indptr))
    places, counts = np.unique(rows * len(col_sizes) + indices, return_counts=True)
    for place in places[counts > 1][:1].tolist():
        row, column = divmod(place, len(col_sizes))
        raise SmmValueError(f"indices names the block ({row + base}, {column + base}) twice")
    if (needed := row_sizes[rows].astype(np.int64) @ col_sizes[indices]) != elements:
        raise SmmValueError(f"data has {elements} elements, but the blocks have {needed}")
