"""Orders of a pattern's rows, and of its columns, in which neighbours are alike.

They are found when first asked for, and kept as long as the pattern lives.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import CompileError
from smm._devices.device import Device
from smm._devices.parallel import parallel_for, team_kernel
from smm._devices.registry import named_device
from smm._sparse.likeness import are_equal
from smm._sparse.pattern import Pattern

ROWS, COLUMNS = 0, 1
Order = NDArray[np.int32]

_SIGNATURE_WORDS = 8
_orders: list[WeakKeyDictionary[Pattern, Order]] = [WeakKeyDictionary(), WeakKeyDictionary()]
"""For ROWS and for COLUMNS."""


def locality_order(pattern: Pattern, axis: int) -> Order:
    """Return the rows in an order in which neighbours share many columns, or the reverse."""
    if pattern not in _orders[axis]:
        from scipy import sparse

        indptr, indices = by_row = pattern.host_indptr, pattern.host_indices
        shape = len(pattern.rows), len(pattern.columns)
        other = sparse.csr_array((np.ones(len(indices), bool), indices, indptr), shape).tocsc()
        by_column = other.indptr.astype(np.int64), other.indices.astype(np.int32, copy=False)
        lines = by_row + by_column if axis == ROWS else by_column + by_row
        try:  # One core is quicker at it than one warp, but needs a C compiler.
            order = _walk(named_device("cpu"), *lines)
        except CompileError:
            order = _walk(pattern.device, *lines)
        is_symmetric = np.array_equal(indptr, by_column[0]) and np.array_equal(
            indices, by_column[1]
        )
        for each in (ROWS, COLUMNS) if is_symmetric else (axis,):
            _orders[each].setdefault(pattern, order)
    return _orders[axis][pattern]


def has_order(pattern: Pattern, axis: int) -> bool:
    return pattern in _orders[axis]


def product_orders(a: Pattern, b: Pattern) -> tuple[Order, Order]:
    """Return the orders of A's rows and B's columns. Equal symmetric patterns need one walk."""
    if b not in _orders[COLUMNS] and are_equal(None, a, b):
        _orders[COLUMNS].setdefault(b, locality_order(a, COLUMNS))
    return locality_order(a, ROWS), locality_order(b, COLUMNS)


def pass_order(source: Pattern, axis: int, heir: Pattern, heirs_axis: int) -> None:
    """Let a pattern that has no order yet use another's, if that is known."""
    if (order := _orders[axis].get(source)) is not None:
        _orders[heirs_axis].setdefault(heir, order)


def inherit_orders(heir: Pattern, rows_from: Pattern, columns_from: Pattern) -> None:
    """The same atoms are still neighbours, unless a pattern was too sparse to tell."""
    for axis, source, lines in (ROWS, rows_from, heir.rows), (COLUMNS, columns_from, heir.columns):
        if len(source) > 2 * len(lines):
            pass_order(source, axis, heir, axis)


def _walk(
    device: Device, indptr: NDArray[Any], indices: NDArray[Any], column_indptr: NDArray[Any],
    rows: NDArray[Any],
) -> Order:  # fmt: skip
    """Order the rows of a pattern that is given both by rows and by columns."""
    count, upload = len(indptr) - 1, device.upload
    with device.matrix_queue() as queue:
        order = queue.empty(count, np.int32)
        parallel_for(
            queue,
            team_kernel("sparse/order_rows", words=_SIGNATURE_WORDS),
            min(count, 1),
            1,
            rows=count,
            indptr=upload(indptr),
            indices=upload(indices),
            column_firsts=upload(column_indptr[:-1].copy()),
            column_ends=upload(column_indptr[1:]),
            column_rows=upload(rows.copy()),
            signatures=queue.zeros((count, _SIGNATURE_WORDS), np.uint64),
            seen=queue.zeros(count, np.int32),
            order=order,
        )
        return queue.download(order)
