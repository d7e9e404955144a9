"""The sizes of a matrix's block rows, or of its block columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.checks import as_integers, check_range, check_stack_form
from smm._core.errors import SmmValueError
from smm._core.integers import starts_of
from smm._core.limits import MAX_DIMENSION, MAX_INDEX
from smm._core.memo import remembered
from smm._devices.device import Device
from smm._devices.registry import on_host
from smm._grouped.sizes import Sizes, size_classes


class Axis:
    """Block sizes, on the host and on one device. It never changes, so matrices share it."""

    def __init__(self, device: Device, sizes: NDArray[Any]) -> None:
        self._bytes = sizes.astype(np.int32).tobytes()
        self.host_sizes = np.frombuffer(self._bytes, np.int32)
        self.host_starts = starts_of(self.host_sizes)
        self.extent = int(self.host_starts[-1])
        self.distinct: list[int] = np.flatnonzero(np.bincount(self.host_sizes)).tolist()
        self.sizes = device.upload(self.host_sizes)
        self.starts = device.upload(self.host_starts)
        self.packings: dict[str, bytearray] = {}
        """Its bytes as a kernel's argument."""

    def __len__(self) -> int:
        return len(self.host_sizes)

    @remembered
    def classes(self) -> tuple[Sizes, ...]:
        return size_classes(self.distinct)

    @remembered
    def mean_size(self) -> float:
        return self.extent / len(self)

    def matches(self, other: "Axis") -> bool:
        if self._bytes != other._bytes:
            return False
        # Bytes are equal to themselves at once, so the two now share theirs.
        self._bytes = other._bytes = min(self._bytes, other._bytes, key=id)
        return True

    def check_matches(self, other: "Axis", name: str, other_name: str) -> None:
        """Raise an error that shows the first difference."""
        if self.matches(other):
            return
        if len(self) != len(other):
            found = f"there are {len(self)} and {len(other)} of them"
        else:
            place = int(np.argmax(self.host_sizes != other.host_sizes))
            found = f"size {place} is {self.host_sizes[place]} and {other.host_sizes[place]}"
        raise SmmValueError(f"{name} and {other_name} must be equal, but {found}")


def flat_integers(name: str, values: Any) -> NDArray[Any]:
    """Return a user's list of integers, from either side, on the host."""
    array = as_integers(name, on_host(name, values), (0,))
    check_stack_form(name, array.shape, array.dtype, flat=True)
    return array


def checked_sizes(name: str, values: Any) -> NDArray[Any]:
    """Return a user's block sizes."""
    sizes = flat_integers(name, values)
    wrong = (sizes < 1) | (sizes > MAX_DIMENSION)
    if wrong.any():
        place = int(wrong.argmax())
        raise SmmValueError(
            f"{name}[{place}] is {sizes[place]}; block sizes go from 1 to {MAX_DIMENSION}"
        )
    return sizes


def checked_indices(name: str, values: Any, axis: Axis, lines: str) -> NDArray[np.int64]:
    """Return a user's numbers of blocks along an axis, whose `lines` are "block rows" or such."""
    indices = flat_integers(name, values)
    check_range(f"{name}[{{}}]", indices, 0, len(axis) - 1, f"there are {len(axis)} {lines}")
    return indices.astype(np.int64, copy=False)


def check_block_count(count: int) -> None:
    if count > MAX_INDEX:
        raise SmmValueError(
            f"the matrix would have at least {count:,} blocks, above the limit of {MAX_INDEX:,}; "
            "use larger blocks, or a larger eps"
        )
