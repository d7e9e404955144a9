"""SciPy's sparse matrices, checked and turned into values; and the way back.

SciPy checks a matrix's indices only in part, and only when it is built. Its own conversions trust
them, so they are checked here first.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.checks import check_dtype, check_range
from smm._core.errors import SmmTypeError, SmmValueError
from smm._devices.registry import chosen_device
from smm._matrix import conversions
from smm._matrix.placement import host_array
from smm._sparse.reblocking import from_csr, to_csr
from smm._sparse.values import Values

_LINES = "rows", "columns"


def from_scipy(matrix: Any, row_sizes: Any, col_sizes: Any, device: str | None) -> Values:
    from scipy import sparse

    if not sparse.issparse(matrix):
        raise SmmTypeError(f"sparse has type {type(matrix).__name__}; pass a SciPy sparse matrix")
    if matrix.ndim != 2:
        raise SmmValueError(f"sparse has shape {matrix.shape}; it must have two axes")
    check_dtype("the dtype of sparse", matrix.dtype)
    is_blocked = matrix.format == "bsr"
    if row_sizes is None:
        if not is_blocked or col_sizes is not None:
            raise SmmValueError(
                f"sparse is {matrix.format.upper()}; pass row_sizes, or BSR without sizes"
            )
        pairs = zip(matrix.shape, matrix.blocksize, strict=True)
        row_sizes, col_sizes = (np.full(extent // size, size) for extent, size in pairs)
    home = chosen_device(device)
    rows, columns = conversions.make_axes(home, row_sizes, col_sizes, matrix.shape)
    if is_blocked and (*rows.distinct, *columns.distinct) == matrix.blocksize:
        data, indices, indptr = _compressed(matrix)
        indices = indices.astype(np.int64)
        block_rows = conversions.block_rows_of(indptr, len(rows), len(indices))
        found = home.upload(data := data.ravel())
        return conversions.in_order(home, rows, columns, block_rows, indices, "sparse", data, found)
    data, indices, indptr = _canonical_csr(matrix)
    with home.matrix_queue() as queue:
        return from_csr(queue, rows, columns, indptr.astype(np.int64), indices, data)


def to_scipy(values: Values) -> Any:
    from scipy import sparse

    rows, columns = values.pattern.rows, values.pattern.columns
    shape = rows.extent, columns.extent
    if len(rows.distinct) == len(columns.distinct) == 1:
        *_, indptr, indices, data = conversions.to_blocks(values)
        blocks = data.reshape(-1, *rows.distinct, *columns.distinct)
        return sparse.bsr_array((blocks, indices, indptr), shape)
    with values.pattern.device.matrix_queue() as queue:
        return sparse.csr_array(to_csr(queue, values), shape)


def _canonical_csr(matrix: Any) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return data, indices and indptr in which no element comes twice. They may be the user's."""
    from scipy import sparse

    if matrix.format == "coo":
        for name, extent, lines in zip(("row", "col"), matrix.shape, _LINES, strict=True):
            _check_indices(name, getattr(matrix, name), extent, lines)
    elif matrix.format in ("csc", "bsr"):
        _compressed(matrix)
    try:
        given = matrix.tocsr()
    except ValueError as error:
        raise SmmValueError(f"sparse is inconsistent: {error}") from error
    csr = sparse.csr_array(_compressed(given), matrix.shape)  # It has no flags that may be stale.
    if not csr.has_canonical_format:
        csr = csr.copy() if given is matrix else csr
        csr.sum_duplicates()
    return csr.data, csr.indices, csr.indptr


def _compressed(matrix: Any) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the checked data, indices and indptr of CSR, CSC or BSR, without any spare room."""
    sizes = getattr(matrix, "blocksize", (1, 1))
    extents = [extent // size for extent, size in zip(matrix.shape, sizes, strict=True)]
    minor = 0 if matrix.format == "csc" else 1
    indptr, count = matrix.indptr, min(len(matrix.indices), len(matrix.data))
    if len(indptr):
        count = min(count, int(indptr[-1]))
    conversions.check_indptr("sparse.indptr", indptr, extents[1 - minor], count)
    lines = "block columns" if matrix.format == "bsr" else _LINES[minor]
    _check_indices("indices", matrix.indices[:count], extents[minor], lines)
    return host_array("sparse", matrix.data[:count]), matrix.indices[:count], indptr


def _check_indices(name: str, indices: NDArray[Any], extent: int, lines: str) -> None:
    if indices.dtype.kind not in "iu":
        raise SmmTypeError(f"sparse.{name} has dtype {indices.dtype}; it must hold integers")
    check_range(f"sparse.{name}[{{}}]", indices, 0, extent - 1, f"there are {extent} {lines}")
