"""The same elements in blocks of other sizes, and in CSR, which has blocks of size 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.integers import ceil_div, starts_of
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse import flat
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.counting import Tally
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Marker, Search, compile_beside_marking, marking_kernel
from smm._sparse.values import Values


def reblocked(queue: Queue, values: Values, rows: Axis, columns: Axis) -> Values:
    """Return the blocks on other axes that overlap a stored block."""
    old = values.pattern
    if old.elements:  # At least so many, which can be told at once.
        check_block_count(old.elements // (rows.distinct[-1] * columns.distinct[-1]))
    tops, new_tops = old.rows.host_starts, rows.host_starts
    firsts = old.host_indptr[np.searchsorted(tops, new_tops[:-1], "right") - 1]
    ends = old.host_indptr[np.searchsorted(tops, new_tops[1:])]
    compile_beside_marking(queue, team_kernel("sparse/reblock", values.dtype))
    pattern = overlapping(queue, rows, columns, firsts, ends, old.indices, old.columns.starts)
    result = Values.empty(queue, pattern, values.dtype)
    sizes: dict[str, Any] = {"down": len(old.rows), "across": len(old.columns)}
    result.for_each_part(queue, "sparse/reblock", old=old, given=values.data, **sizes)
    return result


def from_csr(
    queue: Queue, rows: Axis, columns: Axis, indptr: NDArray[np.int64], indices: NDArray[Any],
    data: NDArray[Any],
) -> Values:  # fmt: skip
    """Return the blocks in which a checked matrix on the host stores something, none twice."""
    upload, bounds, count = queue.device.upload, indptr[rows.host_starts], len(data)
    kernel = team_kernel("sparse/from_csr", data.dtype, wide=indices.dtype == np.int64)
    compile_beside_marking(queue, kernel)
    stored = upload(indices)
    pattern = overlapping(queue, rows, columns, bounds[:-1], bounds[1:], stored, None)
    is_full = pattern.elements == count
    result = (Values.empty if is_full else Values.zeros)(queue, pattern, data.dtype)
    parallel_for(
        queue, kernel, ceil_div(count, flat.PIECE), count, pattern=pattern, down=len(rows),
        across=len(columns), data=result.data, elements=count, piece=flat.PIECE,
        indptr=upload(indptr), indices=stored, given=upload(data),
    )  # fmt: skip
    return result


def to_csr(queue: Queue, values: Values) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the data, indices and indptr on the host, with every element of every block."""
    pattern, rows, columns = values.pattern, values.pattern.rows, values.pattern.columns
    is_wide = max(pattern.elements, rows.extent, columns.extent) > MAX_INDEX
    index = np.int64 if is_wide else np.int32
    indices, data = (queue.empty(pattern.elements, dtype) for dtype in (index, values.dtype))
    values.for_each_part(queue, "sparse/to_csr", {"wide": is_wide}, indices=indices, values=data)
    widths = np.diff(starts_of(columns.host_sizes[pattern.host_indices])[pattern.host_indptr])
    indptr = starts_of(widths.astype(index).repeat(rows.host_sizes), index)
    return queue.download(data), queue.download(indices), indptr


def overlapping(
    queue: Queue, rows: Axis, columns: Axis, firsts: NDArray[np.int64], ends: NDArray[np.int64],
    stored: Array, lefts: Array | None,
) -> Pattern:  # fmt: skip
    """Return the pattern of sparse/mark_overlaps.j2."""
    kernel = marking_kernel("sparse/mark_overlaps", wide=stored.dtype == np.int64)
    arguments = {"columns": columns, "across": len(columns), "stored": stored, "lefts": lefts}
    arguments |= {"firsts": queue.device.upload(firsts), "ends": queue.device.upload(ends)}
    marker = Marker(kernel, arguments, int((ends - firsts).sum()))
    return Search(Tally(queue), rows, columns, marker).finish()
