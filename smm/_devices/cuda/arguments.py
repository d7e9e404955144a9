"""Where a kernel's arguments lie in the one buffer that PyCUDA launches it with."""

import numpy as np


def padded(signature: str) -> str:
    """Return a signature as a `struct` format that aligns each argument to its whole size.

    Kernels expect that. PyCUDA by itself aligns a complex number only as one of its parts.
    """
    codes, end = [], 0
    for code in signature:
        size = np.dtype(code).itemsize
        gap = -end % size
        codes.append("x" * gap + code)
        end += gap + size
    return "".join(codes)
