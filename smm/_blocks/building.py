"""Users' dense, SciPy and block CSR data, checked and turned into values; and the way back."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._backends.base import Backend
from smm._backends.devices import backend_for, chosen_backend, on_host
from smm._blocks.axis import Axis, checked_sizes, flat_integers, starts_of
from smm._blocks.pattern import Pattern
from smm._blocks.values import Values, dense_norms
from smm._core.arrays import Operand, common_dtype, is_device_array, look_at, operand
from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.problem import check_dtype, check_scalar
from smm._core.stacks import check_range

BlockCsr = tuple[
    NDArray[np.int32], NDArray[np.int32], NDArray[np.int64], NDArray[np.int32], NDArray[Any]
]


def check_eps(eps: Any) -> float:
    number = float(check_scalar("eps", eps, is_complex=False).real)
    if not 0 <= number < math.inf:
        raise SmmValueError(f"eps is {eps}; pass 0 or a finite positive number")
    return number


def host_array(name: str, array: Any) -> NDArray[Any]:
    """Return a user's array of a supported dtype, C-contiguous on the host."""
    if hasattr(array, "tocoo"):
        raise SmmTypeError(f"{name} is a sparse matrix; convert it with BlockMatrix.from_scipy")
    if np.ma.is_masked(array):
        raise SmmTypeError(f"{name} has masked values; pass {name}.filled(0)")
    try:
        found = np.require(on_host(name, array), requirements=("C", "A", "E"))
    except (TypeError, ValueError) as error:
        raise SmmValueError(f"{name} is not a regular array of numbers: {error}") from error
    check_dtype(f"the dtype of {name}", found.dtype)
    return found


def placed(name: str, array: Any, device: str | None) -> tuple[Backend, Operand]:
    """Return the device for a user's array, and the array on it. It may be the user's own."""
    if is_device_array(array):
        found = operand(name, array)
        common_dtype(found)
        own = backend_for(None, found)
        if device in (None, own.name.partition(":")[0]) or chosen_backend(device) is own:
            return own, found
    backend = chosen_backend(device)
    return backend, look_at(name, backend.upload(host_array(name, array)))


def make_axes(
    backend: Backend, row_sizes: Any, col_sizes: Any, shape: tuple[int, ...] | None = None
) -> tuple[Axis, Axis]:
    """Return the axes for a user's sizes, which must add up to the shape if one is given."""
    rows = columns = Axis(backend, checked_sizes("row_sizes", row_sizes))
    if col_sizes is not None:
        columns = Axis(backend, checked_sizes("col_sizes", col_sizes))
    if shape is not None and shape != (rows.extent, columns.extent):
        raise SmmValueError(
            f"the matrix has shape {shape}, but the block sizes add up to "
            f"{rows.extent, columns.extent}; pass row_sizes and col_sizes that cover it"
        )
    return rows, columns


def from_dense(dense: Any, row_sizes: Any, col_sizes: Any, eps: Any, device: str | None) -> Values:
    eps = check_eps(eps)
    backend, found = placed("dense", dense, device)
    rows, columns = make_axes(backend, row_sizes, col_sizes, found.shape)
    norms = dense_norms(backend, rows, columns, found)
    blocks = np.nonzero((norms != 0) & ~(norms < eps))
    return Values.from_dense(Pattern.from_host(backend, rows, columns, *blocks), found)


def from_blocks(
    row_sizes: Any, col_sizes: Any, indptr: Any, indices: Any, data: Any, device: str | None
) -> Values:
    backend, found = placed("data", data, device)
    rows, columns = make_axes(backend, row_sizes, col_sizes)
    indices = flat_integers("indices", indices)
    check_range(
        "indices[{}]", indices, 0, len(columns) - 1, f"there are {len(columns)} block columns"
    )
    block_rows = block_rows_of(flat_integers("indptr", indptr), len(rows), len(indices))
    given = Pattern.from_host(backend, rows, columns, block_rows, indices)
    if found.shape != (given.elements,):
        raise SmmValueError(
            f"data has shape {found.shape}, but the blocks have {given.elements} elements; pass "
            "them flat, one row-major block after another"
        )
    keys = block_rows * len(columns) + given.host_indices
    pattern, offsets = given, given.offsets
    if np.any(keys[1:] <= keys[:-1]):
        order = np.argsort(keys)
        if len(repeated := order[1:][np.diff(keys[order]) == 0]):
            block = int(block_rows[repeated[0]]), int(indices[repeated[0]])
            raise SmmValueError(f"indices names the block {block} twice; add the two up")
        pattern = Pattern.from_host(backend, rows, columns, block_rows[order], indices[order])
        offsets = pattern.offsets_in_order(order)
    return Values(given, found).moved(pattern, offsets, transposes=False)


def block_rows_of(indptr: NDArray[Any], rows: int, blocks: int) -> NDArray[np.int64]:
    """Check a user's indptr, and return each block's row."""
    if len(indptr) != rows + 1:
        raise SmmValueError(f"indptr has {len(indptr)} values; {rows} block rows need {rows + 1}")
    if indptr[0] != 0 or indptr[-1] != blocks or np.any(indptr[1:] < indptr[:-1]):
        raise SmmValueError(
            f"indptr goes from {indptr[0]} to {indptr[-1]}; it must rise from 0 to the {blocks} "
            "values of indices, and never fall"
        )
    return np.repeat(np.arange(rows, dtype=np.int64), np.diff(indptr).astype(np.intp))


def from_scipy(matrix: Any, row_sizes: Any, col_sizes: Any, device: str | None) -> Values:
    from scipy import sparse

    if not sparse.issparse(matrix):
        raise SmmTypeError(f"sparse is a {type(matrix).__name__}; pass a SciPy sparse matrix")
    if matrix.ndim != 2:
        raise SmmValueError(f"sparse has shape {matrix.shape}; it must have two axes")
    check_dtype("the dtype of sparse", matrix.dtype)
    if row_sizes is None:
        if matrix.format != "bsr" or col_sizes is not None:
            raise SmmValueError(
                f"sparse is {matrix.format.upper()}; pass row_sizes, or BSR without sizes"
            )
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        sizes = (
            np.full(n // size, size) for n, size in zip(matrix.shape, matrix.blocksize, strict=True)
        )
        count = matrix.indptr[-1]
        arrays = matrix.indptr, matrix.indices[:count], matrix.data[:count].ravel()
        return from_blocks(next(sizes), next(sizes), *arrays, device)

    backend = chosen_backend(device)
    rows, columns = make_axes(backend, row_sizes, col_sizes, matrix.shape)
    stored = matrix.tocoo()
    block_rows = np.searchsorted(rows.starts, stored.row, "right") - 1
    indices = np.searchsorted(columns.starts, stored.col, "right") - 1
    keys, blocks = np.unique(block_rows * len(columns) + indices, return_inverse=True)
    present = np.divmod(keys, max(len(columns), 1))
    offsets = starts_of(rows.sizes[present[0]] * columns.sizes[present[1]])
    inside = (stored.row - rows.starts[block_rows]) * columns.sizes[indices]
    data = np.zeros(offsets[-1], matrix.dtype)
    np.add.at(data, offsets[blocks] + inside + stored.col - columns.starts[indices], stored.data)
    return Values(Pattern.from_host(backend, rows, columns, *present), backend.upload(data))


def identity(sizes: Any, dtype: Any, device: str | None) -> Values:
    dtype, backend = check_dtype("dtype", dtype), chosen_backend(device)
    axis = Axis(backend, checked_sizes("sizes", sizes))
    diagonal = np.arange(len(axis))
    blocks = np.repeat(diagonal, axis.sizes)
    offsets = starts_of(axis.sizes**2)
    data = np.zeros(offsets[-1], dtype)
    data[
        offsets[blocks] + (np.arange(axis.extent) - axis.starts[blocks]) * (axis.sizes[blocks] + 1)
    ] = 1
    return Values(Pattern.from_host(backend, axis, axis, diagonal, diagonal), backend.upload(data))


def host_copy(backend: Backend, array: Any) -> NDArray[Any]:
    """Return an array that the caller may change."""
    return np.array(array) if backend.is_host else backend.download(array)


def to_blocks(values: Values) -> BlockCsr:
    pattern = values.pattern
    sizes = pattern.rows.sizes.copy(), pattern.columns.sizes.copy()
    data = host_copy(pattern.backend, values.data)
    return *sizes, pattern.host_indptr.copy(), pattern.host_indices.copy(), data


def to_scipy(values: Values) -> Any:
    from scipy import sparse

    pattern, (*_, indptr, indices, data) = values.pattern, to_blocks(values)
    rows, columns = pattern.rows, pattern.columns
    shape = rows.extent, columns.extent
    if len(rows.distinct) == len(columns.distinct) == 1:
        blocks = data.reshape(-1, *rows.distinct, *columns.distinct)
        return sparse.bsr_array((blocks, indices, indptr), shape)
    block_rows, widths = pattern.host_block_rows, columns.sizes[indices]
    sizes = rows.sizes[block_rows] * widths
    inside = np.arange(len(data)) - np.repeat(starts_of(sizes)[:-1], sizes)
    row, column = np.divmod(inside, np.repeat(widths, sizes))
    row += np.repeat(rows.starts[block_rows], sizes)
    column += np.repeat(columns.starts[indices], sizes)
    return sparse.csr_array((data, (row, column)), shape)
