"""An order of a pattern's rows, or columns, in which neighbours are alike. Found on the host."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._codegen.rendering import render
from smm._devices.cpu import CpuBackend
from smm._devices.registry import named_backend

_SIGNATURE_WORDS = 8


class Lines(NamedTuple):
    """The rows of a pattern, or its columns, in CSR."""

    indptr: NDArray[np.int64]
    indices: NDArray[np.int32]

    def crossing(self, count: int) -> "Lines":
        """Return the `count` lines that run the other way."""
        from scipy import sparse

        present = np.ones(len(self.indices), bool), self.indices, self.indptr
        other = sparse.csr_array(present, (len(self.indptr) - 1, count)).tocsc()
        return Lines(other.indptr.astype(np.int64), other.indices.astype(np.int32, copy=False))


def walk(lines: Lines, crossing: Lines) -> NDArray[np.int32]:
    """Return the lines in an order in which neighbours share many indices."""
    count = len(lines.indptr) - 1
    order = np.empty(count, np.int32)
    free = crossing.indptr[:-1].copy(), crossing.indptr[1:], crossing.indices.copy()
    scratch = np.zeros((count, _SIGNATURE_WORDS), np.uint64), np.zeros(count, np.int32)
    if count:
        _kernel()(ctypes.c_int(count), *(each.ctypes for each in (*lines, *free, *scratch, order)))
    return order


@functools.cache
def _kernel() -> Any:
    cpu = named_backend("cpu")
    assert isinstance(cpu, CpuBackend)
    return cpu.load(render("locality", "smm_locality", cpu.target, words=_SIGNATURE_WORDS))
