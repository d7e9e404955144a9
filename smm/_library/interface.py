"""The types and statuses that the C header and the Fortran module share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smm._codegen.rendering import real_type
from smm._core.limits import MAX_DIMENSION, MAX_ENTRIES

VERSION = 1
"""Of the binary interface. It is the shared library's version, and marks a project's folder."""


@dataclass(frozen=True)
class ElementType:
    dtype: str
    letter: str
    fortran: str
    dbcsr_code: int

    @property
    def constant(self) -> str:
        return f"SMM_{self.dtype.upper()}"

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def is_complex(self) -> bool:
        return np.dtype(self.dtype).kind == "c"

    @property
    def real_bytes(self) -> int:
        return self.itemsize // 2 if self.is_complex else self.itemsize

    @property
    def real(self) -> str:
        return real_type(self.dtype)


TYPES = (
    ElementType("float64", "d", "real(c_double)", 3),
    ElementType("float32", "s", "real(c_float)", 1),
    ElementType("complex128", "z", "complex(c_double_complex)", 7),
    ElementType("complex64", "c", "complex(c_float_complex)", 5),
)
"""In the order of `smm_type`."""


class Status(NamedTuple):
    constant: str
    code: int
    message: str


STATUSES = (
    Status("SMM_OK", 0, "success"),
    Status("SMM_BAD_TYPE", -1, "the type is not one of smm_type"),
    Status("SMM_BAD_SHAPE", -2, f"m, n and k must each be one size from 1 to {MAX_DIMENSION}"),
    Status("SMM_BAD_COUNT", -3, f"a count is outside 0 to {MAX_ENTRIES}, or an extent is wrong"),
    Status("SMM_BAD_POINTER", -4, "an array is null, misaligned or not contiguous"),
    Status("SMM_NO_MEMORY", -5, "out of memory"),
    Status("SMM_DEVICE_ERROR", -1000, "a GPU's error is this status minus its runtime's code"),
)
