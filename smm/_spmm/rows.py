"""The block rows of op(A), and how much each holds."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from smm._devices.device import Queue
from smm._sparse.pattern import Pattern
from smm._sparse.transposition import transposed_patterns


class Rows(NamedTuple):
    pattern: Pattern
    """That of op(A), with the offsets of A's stored blocks. It does not keep A's own alive."""
    offsets: NDArray[np.int64]
    """Where each block would start in op(A) itself."""
    starts: NDArray[np.int64]
    """The same for each block row, and where the last would end."""


_known: WeakKeyDictionary[Pattern, dict[bool, Rows]] = WeakKeyDictionary()


def rows_of(queue: Queue, stored: Pattern, op: str) -> Rows:
    """Return the rows of op(A). Only the first call for a pattern waits for the device."""
    known, is_transposed = _known.setdefault(stored, {}), op != "N"
    if is_transposed not in known:
        known[is_transposed] = _find_rows(queue, stored, is_transposed)
    return known[is_transposed]


def _find_rows(queue: Queue, stored: Pattern, is_transposed: bool) -> Rows:
    # A copy, since the cache must not keep its key alive.
    own, view = transposed_patterns(queue, stored) if is_transposed else (stored, replace(stored))
    offsets, indptr = queue.download(own.offsets), own.host_indptr
    starts = np.where(indptr < len(own), offsets.take(indptr, mode="clip"), own.elements)
    return Rows(view, offsets, starts)
