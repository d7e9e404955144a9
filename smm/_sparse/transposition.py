"""The transpose of a matrix. A pattern's is kept for as long as that pattern lives."""

from weakref import WeakKeyDictionary

import numpy as np

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._sparse.ordering import COLUMNS, ROWS, pass_order
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

_MOST_KEEPERS = 2
"""Else `X = X.T` in a loop would leave every pattern alive, for as long as the first."""

_transposes: WeakKeyDictionary[Pattern, tuple[Pattern, Array]] = WeakKeyDictionary()
"""With the offset there of each block here."""
_keepers: WeakKeyDictionary[Pattern, int] = WeakKeyDictionary()
"""The length of the chain of patterns that keep one as their transpose."""


def transposed(queue: Queue, values: Values, *, conjugates: bool) -> Values:
    found = _transposes.get(values.pattern) or _transpose(values.pattern)
    conjugates = conjugates and values.dtype.kind == "c"
    return values.moved(queue, *found, transposes=True, conjugates=conjugates)


def _transpose(pattern: Pattern) -> tuple[Pattern, Array]:
    order = np.argsort(pattern.host_indices, kind="stable")
    blocks = pattern.host_indices[order], pattern.host_block_rows[order]
    other = Pattern.from_host(pattern.device, pattern.columns, pattern.rows, *blocks)
    pass_order(pattern, ROWS, other, COLUMNS)
    pass_order(pattern, COLUMNS, other, ROWS)
    found = other, other.offsets_in_order(order)
    if (keepers := _keepers.get(pattern, 0)) < _MOST_KEEPERS:
        _transposes[pattern], _keepers[other] = found, keepers + 1
    return found
