"""The transpose of a matrix. A pattern's is kept for as long as that pattern lives."""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div, stable_order
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.ordering import COLUMNS, ROWS, pass_order
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import pattern_of_keys
from smm._sparse.values import Values
from smm._stacks.sorting import ascending_order, table_steps

LEAST_SORTED_ON_GPU = 2**13
"""The host sorts fewer blocks sooner than the launches would take."""

_MOST_KEEPERS = 2
"""Else `X = X.T` in a loop would leave every pattern alive, for as long as the first."""


class _Transpose(NamedTuple):
    pattern: Pattern
    destinations: Array
    """The offset in that pattern of each block of the original."""
    view: Pattern
    """The same blocks, with their offsets in the original's data."""


_transposes: WeakKeyDictionary[Pattern, _Transpose] = WeakKeyDictionary()
_keepers: WeakKeyDictionary[Pattern, int] = WeakKeyDictionary()
"""The length of the chain of patterns that keep one as their transpose."""


def transposed(queue: Queue, values: Values, *, conjugates: bool) -> Values:
    pattern, destinations, _ = _transpose(queue, values.pattern)
    conjugates = conjugates and values.dtype.kind == "c"
    return values.moved(queue, pattern, destinations, transposes=True, conjugates=conjugates)


def transposed_view(queue: Queue, pattern: Pattern) -> Pattern:
    """Return the transpose through which a product reads the original's data.

    Unlike any other pattern's, its blocks are column-major and in no order.
    """
    return _transpose(queue, pattern).view


def transposed_patterns(queue: Queue, pattern: Pattern) -> tuple[Pattern, Pattern]:
    """Return the transpose's own pattern, and that view."""
    found = _transpose(queue, pattern)
    return found.pattern, found.view


def norms_in_view(queue: Queue, values: Values, view: Pattern) -> Array:
    """Return a matrix's norms in the order of its `transposed_view`."""
    norms, count = queue.empty(len(view), np.float64), len(view)
    parallel_for(
        queue, team_kernel("sparse/view_norms"), ceil_div(count, queue.device.target.warp or 1),
        count, pattern=values.pattern, view=view, count=count, stored=values.norms(queue),
        norms=norms,
    )  # fmt: skip
    return norms


def _transpose(queue: Queue, pattern: Pattern) -> _Transpose:
    if not (found := _transposes.get(pattern)):
        # A capture would only record the sort.
        on_host = queue.device.is_host or queue.is_capturing or len(pattern) < LEAST_SORTED_ON_GPU
        other, destinations, sources = _on_host(pattern) if on_host else _on_gpu(queue, pattern)
        view = replace(other, offsets=sources).knowing(
            filled_rows=other.filled_rows, longest_row=other.longest_row
        )
        found = _Transpose(other, destinations, view)
        if (keepers := _keepers.get(pattern, 0)) < _MOST_KEEPERS:
            _transposes[pattern], _keepers[other] = found, keepers + 1
    for heir in found.pattern, found.view:
        pass_order(pattern, ROWS, heir, COLUMNS)
        pass_order(pattern, COLUMNS, heir, ROWS)
    return found


def _on_host(pattern: Pattern) -> tuple[Pattern, Array, Array]:
    order = stable_order(pattern.host_indices.astype(np.int64))
    blocks = pattern.host_indices[order], pattern.host_block_rows[order]
    other = Pattern.from_host(pattern.device, pattern.columns, pattern.rows, *blocks)
    return other, other.offsets_in_order(order), pattern.device.upload(pattern.host_offsets[order])


def _on_gpu(queue: Queue, pattern: Pattern) -> tuple[Pattern, Array, Array]:
    count, rows, columns = len(pattern), pattern.rows, pattern.columns
    keys = queue.scratch(count, np.int64)
    destinations, sources = (queue.empty(count, np.int64) for _ in range(2))

    def run(**given: Any) -> None:
        parallel_for(
            queue, team_kernel("sparse/transpose"), ceil_div(count, queue.device.target.warp),
            count, pattern=pattern, count=count, rows=len(rows), keys=keys,
            destinations=destinations, sources=sources, **given,
        )  # fmt: skip

    run(order=None, order_step=0, new_offsets=None)
    order = ascending_order(queue, pattern.indices, len(columns) - 1)  # The rows ascend already.
    other = pattern_of_keys(queue, columns, rows, keys, order)
    run(order=order, order_step=table_steps(order)[0], new_offsets=other.offsets)
    return other, destinations, sources
