"""How a GPU's warps share the block rows: in segments of about equal work, whatever the pattern."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import ceil_div, starts_of
from smm._spmm.rows import Rows

_FIELDS = "first", "blocks", "skip", "depth", "m", "row", "rows", "slot", "part", "parts"
SEGMENT = np.dtype([("y_row", np.int64), *((name, np.int32) for name in _FIELDS)])
"""As in templates/spmm/segments.j2."""

TALLEST_LIGHT, DEEPEST_LIGHT = 8, 32
LEAST_DEPTH = 128
"""Of a part, which must be worth its way through scratch memory."""
_MOST_DEPTH = 2**29


class Shares(NamedTuple):
    segments: NDArray[Any]
    slots: int
    """The segments that are parts."""
    light_rows: NDArray[np.int32]
    """These block rows have no segments."""


def share_out(rows: Rows, height: int, wanted: int, least_light: int) -> Shares:
    """Cut the rows into tiles of a height, and those along k until there are nearly `wanted`.

    Rows with little in them are set aside, if there are at least `least_light`.
    """
    axis, starts = rows.pattern.rows, rows.starts
    depths = np.diff(starts) // axis.host_sizes
    is_light = (axis.host_sizes <= TALLEST_LIGHT) & (depths <= DEEPEST_LIGHT)
    is_light &= np.count_nonzero(is_light) >= least_light

    owners, tile = _spread(-(-axis.host_sizes // height) * ~is_light)
    depths = depths[owners]
    grain = min(max(ceil_div(int(depths.sum()), wanted), LEAST_DEPTH), _MOST_DEPTH)
    tile_parts = np.maximum(depths // grain, 1)
    slots = starts_of(tile_parts * (tile_parts > 1))

    tiles, part = _spread(tile_parts)
    owners, parts, row = owners[tiles], tile_parts[tiles], tile[tiles] * height
    m, (size, extra) = axis.host_sizes[owners], np.divmod(depths[tiles], parts)
    depth = size + (part < extra)
    low = starts[owners] + (size * part + np.minimum(part, extra)) * m
    first = np.searchsorted(rows.offsets, low, "right") - 1
    blocks = np.searchsorted(rows.offsets, low + depth * m) - first
    values = (
        axis.host_starts[owners] + row, first, blocks, (low - rows.offsets[first]) // m, depth, m,
        row, np.minimum(m - row, height), slots[tiles], part, parts,
    )  # fmt: skip
    segments = np.empty(len(tiles), SEGMENT)
    for name, value in zip(("y_row", *_FIELDS), values, strict=True):
        segments[name] = value
    return Shares(segments, int(slots[-1]), np.flatnonzero(is_light).astype(np.int32))


def _spread(counts: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each piece's owner and its number there, given how many pieces each owner has."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - starts_of(counts)[owners]
