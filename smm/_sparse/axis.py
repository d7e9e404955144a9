"""The sizes of a matrix's block rows, or of its block columns."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.checks import as_integers, check_stack_form
from smm._core.errors import SmmValueError
from smm._core.integers import starts_of
from smm._core.limits import MAX_DIMENSION, MAX_INDEX
from smm._devices.device import Backend
from smm._devices.registry import on_host

_KEPT_LINEUPS = 4


class Axis:
    """Block sizes, on the host and on one device. It never changes, so matrices share it."""

    def __init__(self, backend: Backend, sizes: NDArray[Any]) -> None:
        self.sizes = sizes.astype(np.int32)
        self.sizes.flags.writeable = False
        self.starts = starts_of(self.sizes)
        self.extent = int(self.starts[-1])
        self.distinct: list[int] = np.flatnonzero(np.bincount(self.sizes)).tolist()
        self.device_sizes = backend.upload(self.sizes)
        self.device_starts = backend.upload(self.starts)
        self.lineups: deque[Any] = deque(maxlen=_KEPT_LINEUPS)
        """The latest orders in which it was cut into tiles."""

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def mean_size(self) -> float:
        return self.extent / len(self)

    def matches(self, other: "Axis") -> bool:
        return self is other or np.array_equal(self.sizes, other.sizes)

    def check_matches(self, other: "Axis", name: str, other_name: str) -> None:
        """Raise an error that shows the first difference."""
        if self.matches(other):
            return
        if len(self) != len(other):
            found = f"there are {len(self)} and {len(other)} of them"
        else:
            place = int(np.argmax(self.sizes != other.sizes))
            found = f"size {place} is {self.sizes[place]} and {other.sizes[place]}"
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


def check_block_count(count: int) -> None:
    if count > MAX_INDEX:
        raise SmmValueError(
            f"the matrix would have {count:,} blocks, above the limit of {MAX_INDEX:,}; use larger "
            "blocks, or a larger eps"
        )
