"""Chosen block rows and block columns. The host never sees the blocks, and nothing sorts them."""

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import stable_order, starts_of
from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._devices.parallel import team_kernel
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.counting import Tally
from smm._sparse.symbolic import Marker, Search, compile_beside_marking, marking_kernel
from smm._sparse.values import Values

_CACHED_BLOCKS, _SHORT_ROW, _NEAR_ROWS = 2**14, 64, 8


def submatrix(
    queue: Queue, values: Values, block_rows: NDArray[np.int64], block_columns: NDArray[np.int64]
) -> Values:
    """Return some block rows and block columns, in any order, and each any number of times."""
    old, device = values.pattern, queue.device
    times_chosen = np.bincount(block_columns, minlength=len(old.columns))
    met = int(np.diff(old.host_indptr)[block_rows].sum())
    if met * int(times_chosen.max(initial=0)) > MAX_INDEX:  # Marking so many would take long.
        lengths = np.diff(starts_of(times_chosen[old.host_indices])[old.host_indptr])
        check_block_count(int(lengths[block_rows].sum()))
    rows = Axis(device, old.rows.host_sizes[block_rows])
    columns = Axis(device, old.columns.host_sizes[block_columns])
    lists = block_rows, block_columns, starts_of(times_chosen), stable_order(block_columns)
    old_rows, old_columns, firsts, new_columns = map(device.upload, lists)
    settings = {"prefetches": device.is_host and _are_scattered(block_rows, met)}
    compile_beside_marking(queue, team_kernel("sparse/submatrix", values.dtype, **settings))
    arguments = {"old": old, "old_rows": old_rows, "firsts": firsts, "new_columns": new_columns}
    marker = Marker(marking_kernel("sparse/mark_chosen", **settings), arguments, met)
    result = Values.empty(queue, Search(Tally(queue), rows, columns, marker).finish(), values.dtype)
    result.for_each_part(
        queue, "sparse/submatrix", settings, old=old, old_rows=old_rows, old_columns=old_columns,
        given=values.data,
    )  # fmt: skip
    return result


def _are_scattered(block_rows: NDArray[np.int64], blocks: int) -> bool:
    """Tell whether many short rows jump about, so that a CPU would mostly wait for memory."""
    count = len(block_rows)
    return _CACHED_BLOCKS < blocks < _SHORT_ROW * count and bool(
        2 * np.count_nonzero(np.abs(np.diff(block_rows)) > _NEAR_ROWS) > count
    )
