"""The matrices that a program holds by number. No number is used twice."""

import ctypes
import itertools
from typing import Any

from smm._core.errors import SmmError


class HandleError(SmmError):
    """A handle holds no matrix."""


_matrices: dict[int, Any] = {}
_numbers = itertools.count(int.from_bytes(b"smm") << 32)
"""Far from the small numbers and the addresses that an uninitialised handle tends to have."""


def matrix_of(name: str, number: int) -> Any:
    if not number:
        raise HandleError(f"{name} is empty: it has been freed, or has never held a matrix")
    if (matrix := _matrices.get(number)) is None:
        raise HandleError(
            f"{name} is stale: its matrix has been freed through a copy of the handle, or it was "
            "not initialised, as C must with {0}"
        )
    return matrix


class Slot:
    """A caller's handle that a call may change. It is empty, or holds a matrix."""

    def __init__(self, name: str, address: int) -> None:
        self._name, self._number = name, ctypes.c_int64.from_address(address)
        if self._number.value:
            self.get()

    def get(self) -> Any:
        return matrix_of(self._name, self._number.value)

    def put(self, matrix: Any) -> None:
        if not self._number.value:
            self._number.value = next(_numbers)
        _matrices[self._number.value] = matrix

    def clear(self) -> None:
        _matrices.pop(self._number.value, None)
        self._number.value = 0
