"""The product in tiles, for factors whose neighbouring rows, and columns, are alike.

A thread block owns a tile of the result, which holds many blocks, and fetches each operand once
for all of them. Every sum runs through k in order, whatever the order of the rows and columns.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from smm._core.integers import starts_of
from smm._devices.device import as_scalar
from smm._devices.gpu import GpuBackend
from smm._devices.parallel import Teams, pointer_of, zeros
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Factors, tile_pattern
from smm._sparse.values import Values
from smm._spgemm.cost import Tiling

CACHE_BYTES = 16 * 2**20
"""For the strips of A that one group of rows of tiles reads."""
BATCH_BYTES, KEPT_BYTES = 2**29, 2**31
"""For the tiles' lists: those made at once, and those that a plan keeps."""

_ENTRY_WORDS = 2
"""The 64-bit words in an entry of a list: a `struct Slice`, or two places of a table."""


class Batch(NamedTuple):
    """Consecutive tiles. On the device: they, the bounds in their lists, and the lists.

    A tile's list has two parts, its slices and then its table.
    """

    tiles: int
    arrays: tuple[Any, ...]


class TiledProduct:
    """With `keep`, the lists are made once if they are not too long; else anew for each use."""

    def __init__(self, factors: Factors, result: Pattern, tiling: Tiling, keep: bool) -> None:
        backend, (kernel, source, a, b) = result.backend, tiling
        assert isinstance(backend, GpuBackend)
        self._backend, self._result, self._tiling = backend, result, tiling
        wide = np.promote_types(kernel.dtype, np.float64)
        self._function = backend.load(source, f"{'P' * 9}{wide.char}i", kernel.shared_bytes)
        words = zeros(backend, (2,), np.int32)
        self._queue = backend.view(words, 0, (1,))
        """Every launch leaves it at zero for the next, which follows on the same stream."""
        self._clear_flags = [backend.view(words, 1, (1,))]
        """A call takes one for itself, and gives it back only if it is still clear."""
        self._is_filtered = factors.cut > 0
        self._arguments = (
            *a.arguments, a.weights(factors.a, factors.a_norms) if self._is_filtered else None,
            *b.arguments, b.weights(factors.b, factors.b_norms) if self._is_filtered else None,
            factors.cut, factors.a.columns.device_sizes, *a.lineup.arguments, *b.lineup.arguments,
        )  # fmt: skip

        grid = tile_pattern(result, a.lineup, b.lineup)
        row_bytes = a.packed_elements * wide.itemsize // grid.filled_rows
        group = max(CACHE_BYTES // max(row_bytes, 1), 1)
        self._tiles = backend.ordered((len(grid),), np.int64)
        counts = backend.ordered((2 * len(grid),), np.int32)
        self._run(
            len(grid), self._tiles, grid.indptr, grid.block_rows, grid.indices, len(grid.rows),
            min(group, backend.target.warp), counts, lists=False,
        )  # fmt: skip
        self._bounds = starts_of(backend.download(counts))
        self._kept = None
        if keep and self._bytes_before(len(grid)) <= KEPT_BYTES:
            self._kept = list(self._make_batches(KEPT_BYTES))

    def __call__(self, a: Values, b: Values, alpha: complex) -> Values | None:
        """Return the product, or None if a factor has a value that is not finite."""
        backend, (kernel, _, a_strips, b_strips) = self._backend, self._tiling
        try:
            is_not_finite = self._clear_flags.pop()
        except IndexError:
            is_not_finite = zeros(backend, (1,), np.int32)
        packed = [
            strips.pack(values, kernel.slice, is_not_finite)
            for strips, values in ((a_strips, a), (b_strips, b))
        ]
        download_flag = backend.download_later(is_not_finite)
        c = Values.empty(self._result, a.dtype)
        arrays = self._queue, a_strips.lineup.places, b_strips.lineup.places, *packed, c.data
        rounded_alpha = a.dtype.type(as_scalar(alpha, a.dtype)).item()  # as it is by blocks
        most = backend.multiprocessors * kernel.shape.resident
        for batch in self._make_batches(BATCH_BYTES) if self._kept is None else self._kept:
            with backend.queue(None) as queue:
                queue.launch(
                    self._function, min(batch.tiles, most), kernel.threads, kernel.shared_bytes,
                    *map(pointer_of, (*batch.arrays, *arrays)), rounded_alpha, batch.tiles,
                )  # fmt: skip
            del batch  # Before the next one is built.
        if download_flag()[0]:
            return None
        self._clear_flags.append(is_not_finite)
        return c

    def _bytes_before(self, tile: int) -> int:
        return 8 * _ENTRY_WORDS * int(self._bounds[2 * tile])

    def _make_batches(self, most: int) -> Iterator[Batch]:
        first, ends = 0, range(self._tiles.shape[0] + 1)
        while first < ends[-1]:
            limit = self._bytes_before(first) + most
            end = max(first + 1, bisect_right(ends, limit, key=self._bytes_before) - 1)
            yield self._make_batch(first, end)
            first = end

    def _make_batch(self, first: int, end: int) -> Batch:
        backend, count = self._backend, end - first
        bounds = (self._bounds[2 * first : 2 * end + 1] - self._bounds[2 * first]).astype(np.int32)
        arrays = (
            backend.view(self._tiles, first, (count,)),
            backend.upload(bounds),
            backend.ordered((int(bounds[-1]), _ENTRY_WORDS), np.int64),
        )
        self._run(count, *self._result.arguments, *arrays, lists=True)
        return Batch(count, arrays)

    def _run(self, count: int, *arguments: Any, lists: bool) -> None:
        kernel = self._tiling.kernel
        Teams(self._backend, count, count).run(
            "slices", np.float64, *self._arguments, *arguments, lists=lists,
            filtered=self._is_filtered, height=kernel.rows.tile, width=kernel.columns.tile,
            slice=kernel.slice,
        )  # fmt: skip
