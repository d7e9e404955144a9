"""Arithmetic on sizes and counts."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def split_evenly(total: int, most: int) -> tuple[int, int]:
    """Cover `total` with the fewest pieces of at most `most`; return how many, and how large."""
    pieces = ceil_div(total, most)
    return pieces, ceil_div(total, pieces)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def starts_of(lengths: NDArray[Any], dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """Return where pieces of these lengths start when laid end to end, and where the last ends."""
    starts = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=starts[1:])
    return starts
