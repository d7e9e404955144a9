"""The file of a `BlockMatrix`, for any number of ranks.

Rank 0 alone opens it, and holds the whole pattern. The data passes through it a piece at a time.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.checks import check_dtype
from smm._core.integers import starts_of
from smm._devices.device import Device
from smm._devices.registry import named_device
from smm._distributed import placing
from smm._distributed.calls import check_same_everywhere
from smm._distributed.communicator import Communicator
from smm._distributed.exchange import all_to_first, pattern_on, sent, to_owners
from smm._distributed.partition import Partition
from smm._distributed.spans import Spans, copy_spans
from smm._matrix import conversions, files
from smm._matrix.placement import check_elements
from smm._sparse.axis import checked_indices, flat_integers
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

PIECE_BYTES = 2**26
"""A piece has the blocks that start within so many bytes of the file."""


def save(ranks: Communicator, values: Values, name: Any) -> None:
    check_same_everywhere(ranks, path=str(files.checked_path(name)))
    own, cpu = values.pattern, named_device("cpu")
    whole = pattern_on(ranks, own, np.zeros(len(own.rows), np.int32), cpu)
    firsts = ranks.from_first(lambda: _keys(whole)[_firsts(whole.host_offsets, values.dtype)])
    bounds = np.append(np.searchsorted(_keys(own), firsts), len(own))
    pieces = (
        sent(ranks, values, np.arange(first, end), all_to_first(ranks, end - first), cpu).data.owner
        for first, end in pairwise(bounds)
    )
    if ranks.rank:
        for _ in pieces:
            pass
    else:
        files.save_in_pieces(whole, files.Pieces(values.dtype, whole.elements, pieces), name)


def load(ranks: Communicator, name: Any, owners: Any, home: Device) -> tuple[Values, Partition]:
    check_same_everywhere(ranks, path=str(files.checked_path(name)))
    with ExitStack() as open_file:
        file = None if ranks.rank else files.read(name, files.MATRIX, _opened, "cpu", open_file)
        row_sizes, col_sizes, dtype, count = ranks.collect(file.outline() if file else ())[0]
        nothing = placing.without_blocks(named_device("cpu"), row_sizes, col_sizes, dtype)
        whole = file.pattern if file else nothing.pattern
        partition = placing.partition_of_parts(ranks, whole, owners)
        own = pattern_on(ranks, whole, partition.owners, home)
        keys, offsets = _keys(own), own.host_offsets
        with home.matrix_queue() as queue:
            values = Values.empty(queue, own, dtype)
        for piece in file.pieces() if file else [nothing] * count:
            came = to_owners(ranks, piece, partition.owners, home)
            places = Spans.of_blocks(offsets, np.searchsorted(keys, _keys(came.pattern)))
            with home.matrix_queue() as queue:
                copy_spans(queue, values.data, places, came.data, Spans.whole(places.length))
    return values, partition


class _OpenFile(NamedTuple):
    """Its pattern is checked, and its data is yet to be read."""

    pattern: Pattern
    block_rows: NDArray[np.int64]
    indices: NDArray[np.int64]
    """In the file's order, which need not be the pattern's."""
    offsets: NDArray[np.int64]
    data: files.Unread

    def outline(self) -> tuple[Any, ...]:
        """Return the sizes, the dtype and the number of pieces."""
        sizes = self.pattern.rows.host_sizes, self.pattern.columns.host_sizes
        return *sizes, self.data.dtype, len(_firsts(self.offsets, self.data.dtype))

    def pieces(self) -> Iterator[Values]:
        cpu, axes = self.pattern.device, (self.pattern.rows, self.pattern.columns)
        for first, end in pairwise([*_firsts(self.offsets, self.data.dtype), len(self.indices)]):
            data = self.data.take(int(self.offsets[end] - self.offsets[first]))
            blocks = self.block_rows[first:end], self.indices[first:end]
            yield conversions.in_order(cpu, *axes, *blocks, "data", data, cpu.upload(data))


def _opened(arrays: files.Arrays, device: str) -> _OpenFile:
    cpu, data = named_device(device), arrays["data"]
    check_dtype("the dtype of data", data.dtype)
    rows, columns = conversions.make_axes(cpu, arrays["row_sizes"], arrays["col_sizes"])
    indices = checked_indices("indices", arrays["indices"], columns, "block columns")
    indptr = flat_integers("indptr", arrays["indptr"])
    block_rows = conversions.block_rows_of(indptr, len(rows), len(indices))
    in_order = conversions.sorted_once(block_rows, indices, columns)
    pattern = Pattern.from_host(cpu, rows, columns, *in_order)
    check_elements("data", data, pattern.elements)
    offsets = starts_of(rows.host_sizes[block_rows] * columns.host_sizes[indices])
    return _OpenFile(pattern, block_rows, indices, offsets, data)


def _firsts(offsets: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[np.int64]:
    """Return the first block of each piece."""
    return np.flatnonzero(np.diff(offsets[:-1] * dtype.itemsize // PIECE_BYTES, prepend=-1))


def _keys(pattern: Pattern) -> NDArray[np.int64]:
    """Return rising numbers for the blocks, which mean the same on every rank."""
    return pattern.host_block_rows.astype(np.int64) * len(pattern.columns) + pattern.host_indices
