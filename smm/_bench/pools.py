"""One pool of numbers for each dtype, from which every trial of a sweep takes its blocks."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.threads import worker_count
from smm._devices.device import Device

LARGEST_VALUES = {"random": 1, "integer": 4}
"""For each kind of data, the bound on a real or imaginary part."""

_PIECE = 1 << 21
_ALIGNMENT = 64


class Pool:
    """The same numbers on the host and on the device."""

    def __init__(self, device: Device, dtype: str, elements: int, init: str, seed: int) -> None:
        self.largest = LARGEST_VALUES[init]
        self._host = np.empty(elements, dtype)
        reals = self._host.view(self._host.real.dtype)

        def fill(start: int) -> None:
            rng, piece = np.random.default_rng([seed, start]), reals[start : start + _PIECE]
            if init == "integer":
                piece[:] = rng.integers(-self.largest, self.largest + 1, len(piece), np.int8)
            else:
                piece[:] = 2 * rng.random(len(piece), piece.dtype) - 1

        with ThreadPoolExecutor(worker_count()) as threads:
            list(threads.map(fill, range(0, len(reals), _PIECE)))
        self._on_device = device.upload(self._host)

    @staticmethod
    def elements_for(shapes: tuple[tuple[int, ...], ...]) -> int:
        """Return how large a pool must be to hold arrays of these shapes."""
        return sum(math.prod(shape) + _ALIGNMENT for shape in shapes)

    def take(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[NDArray[Any]], list[Array]]:
        """Return arrays that do not overlap: on the host, and on the device."""
        host, on_device, start = [], [], 0
        for shape in shapes:
            size = math.prod(shape)
            host.append(self._host[start : start + size].reshape(shape))
            on_device.append(self._on_device.view(start, *shape))
            start += size + -size % _ALIGNMENT
        return host, on_device
