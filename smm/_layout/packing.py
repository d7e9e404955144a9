"""Packing a matrix into tiles, and unpacking it again."""

import operator
from typing import Any

from smm._core.arrays import Array
from smm._core.checks import DTYPES, check_dimension, check_dtype, check_switch
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._core.libraries import in_library_of, operand
from smm._devices.cpu import BYTES_PER_THREAD, claiming, useful_threads
from smm._devices.device import Queue
from smm._devices.registry import device_for
from smm._layout.patches import Tiling, packing_kernel

PACKING_DTYPES = (*DTYPES, "int32")

# A smaller result may still be in the CPU's cache when its user reads it.
_LEAST_BYTES_PAST_CACHE = 8 * 2**20


@host_memory()
def pack(
    matrix: Any,
    tile: tuple[int, int],
    *,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    stream: Any = None,
) -> Any:
    """Return a matrix's tiles, padded with zeros, as (tile rows, tile columns, rows, columns).

    Args:
        matrix: A C-contiguous array, on either side. The result is of the same library and device.
        tile: The rows and columns of a tile.
        transpose_inner: Whether to swap the result's last two axes.
        transpose_outer: Whether to swap its first two.
        stream: A CUDA stream or its handle. By default, the one that the matrix is on.
    """
    source = _source("matrix", matrix, ("rows", "columns"))
    rows, columns = _pair("tile", tile)
    tiling = Tiling(
        check_dimension("tile[0]", rows),
        check_dimension("tile[1]", columns),
        source.dtype.itemsize,
        check_switch("transpose_inner", transpose_inner),
        check_switch("transpose_outer", transpose_outer),
    )
    device = device_for(None, source)
    tiles = device.empty_like(matrix, tiling.packed_shape(source.shape), source.dtype, stream)
    result = operand("tiles", tiles)
    # The source leads, since the first stream that an array announces is the one to use.
    with device.queue(stream, source, result) as queue:
        move(queue, tiling, source, result, unpacks=False)
    return in_library_of(matrix, tiles)


@host_memory()
def unpack(
    tiles: Any,
    shape: tuple[int, int],
    *,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    stream: Any = None,
) -> Any:
    """Return the matrix that `pack` made these tiles from, without the padding.

    Args:
        tiles: A C-contiguous array, on either side. The result is of the same library and device.
        shape: The rows and columns of the matrix.
        transpose_inner, transpose_outer: As they were given to `pack`.
        stream: A CUDA stream or its handle. By default, the one that the tiles are on.
    """
    source = _source("tiles", tiles, ("tile rows", "tile columns", "rows", "columns"))
    shape = _pair("shape", shape)
    if min(shape) < 0:
        raise SmmValueError(f"shape is {shape}; pass sizes that are not negative")
    inner = check_switch("transpose_inner", transpose_inner)
    outer = check_switch("transpose_outer", transpose_outer)
    rows, columns = (
        check_dimension(f"tiles.shape[{axis}]", source.shape[axis])
        for axis in ((3, 2) if inner else (2, 3))
    )
    tiling = Tiling(rows, columns, source.dtype.itemsize, inner, outer)
    if tiling.packed_shape(shape) != source.shape:
        raise SmmValueError(
            f"tiles has shape {source.shape}, but a matrix of shape {shape} packs into "
            f"{tiling.packed_shape(shape)}; pass the matrix's shape, and the transpose_inner and "
            "transpose_outer that it was packed with"
        )
    device = device_for(None, source)
    matrix = device.empty_like(tiles, shape, source.dtype, stream)
    result = operand("matrix", matrix)
    with device.queue(stream, source, result) as queue:
        move(queue, tiling, result, source, unpacks=True)
    return in_library_of(tiles, matrix)


def move(queue: Queue, tiling: Tiling, matrix: Array, tiles: Array, *, unpacks: bool) -> None:
    """Start to pack or unpack between two arrays that are apart, and whose shapes fit."""
    if not matrix.nbytes:
        return
    source, patch = packing_kernel(tiling, queue.device.target, unpacks=unpacks)
    (height, width), (down, across) = matrix.shape, patch.counts(matrix.shape)
    tile_rows, tile_columns = tiling.counts(matrix.shape)
    grid, on_cpu = down * across, {}
    if queue.device.is_host:
        grid = useful_threads(down * across, tiles.nbytes, BYTES_PER_THREAD)
        on_cpu = claiming(down * across, grid)
        on_cpu["bypasses_cache"] = tiles.nbytes >= _LEAST_BYTES_PAST_CACHE
    queue.launch(
        source, grid, matrix=matrix, tiles=tiles, height=height, width=width, tile_rows=tile_rows,
        tile_columns=tile_columns, patches_across=across, **on_cpu,
    )  # fmt: skip


def _source(name: str, array: Any, axes: tuple[str, ...]) -> Array:
    found = operand(name, array)
    if len(found.shape) != len(axes):
        raise SmmValueError(f"{name} has shape {found.shape}; it must be ({', '.join(axes)})")
    check_dtype(f"the dtype of {name}", found.dtype, PACKING_DTYPES)
    return found


def _pair(name: str, value: Any) -> tuple[int, int]:
    message = f"{name} is {value!r}; pass two integers, (rows, columns)"
    try:
        rows, columns = value
        pair = operator.index(rows), operator.index(columns)
    except TypeError:
        raise SmmTypeError(message) from None
    except ValueError:
        raise SmmValueError(message) from None
    if isinstance(rows, bool) or isinstance(columns, bool):
        raise SmmTypeError(message)
    return pair
