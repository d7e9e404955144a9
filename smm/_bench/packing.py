"""Checking and timing `pack` and `unpack`, beside a plain copy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from smm._bench.measuring import Method
from smm._core.arrays import Array
from smm._core.errors import CompileError, DeviceError, SmmValueError, host_memory
from smm._devices.device import Device, Queue
from smm._layout.packing import move
from smm._layout.patches import Tiling

VARIANTS = {
    "plain": (False, False),
    "inner": (True, False),
    "outer": (False, True),
    "both": (True, True),
}
"""Each variant's `transpose_inner` and `transpose_outer`."""

_UNWRITTEN = 0xFFFFFFFF
_COMPARED_WORDS = 2**18

Words = NDArray[np.uint32]


@dataclass(frozen=True)
class PackingResult:
    """One variant's check and speed. Bytes read and bytes written both count."""

    variant: str
    matrix_rows: int
    matrix_columns: int
    ok: bool
    copy_gbytes_per_second: float
    seconds: float | None = None
    gbytes_per_second: float | None = None
    ratio: float | None = None
    """The speed over the copy's. Like the two fields above, None unless the variant is right."""
    failure: str | None = None
    """What was wrong."""


def time_packing(
    direction: Literal["pack", "unpack"],
    device: Device,
    dtype: str,
    tile: tuple[int, int],
    shape: tuple[int, int],
    method: Method,
) -> Iterator[PackingResult]:
    """Compare every element of each variant with NumPy, and time those that are right."""
    with host_memory():
        bench = _Bench(device, np.dtype(dtype), shape, tile, direction == "unpack", method)
        for variant in VARIANTS:
            yield bench.measure(variant)


def matrix_shape(
    tile: tuple[int, int], dtype: str, working_set: int, padding: int
) -> tuple[int, int]:
    """Return a nearly square shape that takes about `working_set` bytes together with its tiles.

    It is `padding` rows and columns short of whole tiles, but never a whole tile.
    """
    (rows, columns), itemsize = tile, np.dtype(dtype).itemsize
    if not 0 <= padding < max(tile):
        raise SmmValueError(
            f"padding is {padding}, but the tile is {rows}x{columns}; use 0 to {max(tile) - 1}"
        )
    least = 2 * rows * columns * itemsize
    if working_set < least:
        raise SmmValueError(
            f"the working set is {working_set:,} bytes, too small for a tile of {rows}x{columns}; "
            f"use at least {least:,}"
        )
    count = working_set // least
    across = min(max(math.isqrt(count * rows // columns), 1), count)
    down = count // across
    return down * rows - min(padding, rows - 1), across * columns - min(padding, columns - 1)


class _Bench:
    """One matrix. On the host an element is a row of 32-bit words, so that bits are compared."""

    def __init__(
        self, device: Device, dtype: np.dtype[Any], shape: tuple[int, int], tile: tuple[int, int],
        unpacks: bool, method: Method,
    ) -> None:  # fmt: skip
        self._device, self._dtype, self._shape, self._tile = device, dtype, shape, tile
        self._unpacks, self._method = unpacks, method
        down, across = Tiling(*tile, dtype.itemsize).counts(shape)
        padded_shape = down * tile[0], across * tile[1], dtype.itemsize // 4
        # Up to 16 GB, every word differs from the others, from the padding and from _UNWRITTEN.
        padded = np.arange(1, math.prod(padded_shape) + 1, dtype=np.uint32).reshape(padded_shape)
        padded[shape[0] :] = padded[:, shape[1] :] = 0
        self._matrix = padded[: shape[0], : shape[1]]
        self._tiles = padded.reshape(down, tile[0], across, tile[1], -1).swapaxes(1, 2)

    def measure(self, variant: str) -> PackingResult:
        device, (inner, outer) = self._device, VARIANTS[variant]
        tiles = self._tiles.swapaxes(2, 3) if inner else self._tiles
        tiles = tiles.swapaxes(0, 1) if outer else tiles
        given, expected = (tiles, self._matrix) if self._unpacks else (self._matrix, tiles)
        source = self._upload(np.ascontiguousarray(given))
        destination = self._upload(np.full(expected.shape, _UNWRITTEN, np.uint32))
        sides = (destination, source) if self._unpacks else (source, destination)
        tiling = Tiling(*self._tile, self._dtype.itemsize, inner, outer)

        def work(queue: Queue) -> None:
            move(queue, tiling, *sides, unpacks=self._unpacks)

        error = self._fault(work, destination, expected)
        seconds = None if error else self._method.time_queued(device, work)
        # The copy overwrites the result, so it comes last.
        flat = [each.view(0, math.prod(self._shape)) for each in (destination, source)]
        copy_seconds = self._method.time_queued(device, lambda queue: queue.copy(*flat))
        copy_speed = 2 * self._matrix.nbytes / copy_seconds / 1e9
        if seconds is None:
            return PackingResult(variant, *self._shape, False, copy_speed, failure=error)
        # Unpacking need not read the padding.
        speed = (self._matrix.nbytes + expected.nbytes) / seconds / 1e9
        return PackingResult(
            variant, *self._shape, True, copy_speed, seconds, speed, speed / copy_speed
        )

    def _upload(self, words: Words) -> Array:
        return self._device.upload(words.view(self._dtype).reshape(words.shape[:-1]))

    def _fault(
        self, work: Callable[[Queue], None], destination: Array, expected: Words
    ) -> str | None:
        try:
            with self._device.queue() as queue:
                work(queue)
        except (CompileError, DeviceError) as error:
            return str(error)
        found = self._device.download(destination).view(np.uint32).reshape(expected.shape)
        wrong, step = 0, max(_COMPARED_WORDS // expected[0].size, 1)
        for start in range(0, len(expected), step):
            differs = found[start : start + step] != expected[start : start + step]
            if differs.any():
                wrong += int(differs.any(axis=-1).sum())
        return f"{wrong:,} of {expected[..., 0].size:,} elements are wrong" if wrong else None
