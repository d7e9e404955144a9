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
    starts[1:] = lengths  # A sum that converts as it goes takes a copy.
    starts.cumsum(out=starts)
    return starts


def ranges(firsts: NDArray[Any] | int, lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Return the ranges of these lengths that start at `firsts`, one after another."""
    starts = starts_of(lengths)
    found: NDArray[np.int64] = np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])
    return found


def stable_order(keys: NDArray[np.int64], *, sorts: bool = False) -> NDArray[np.int64]:
    """Return what a stable `argsort` does, for keys from 0 up. A plain sort is much quicker.

    With `sorts`, the keys are left in that order, sooner than they could be looked up.
    """
    places, bits = np.arange(len(keys)), len(keys).bit_length()
    if (keys[1:] >= keys[:-1]).all():
        return places
    if int(keys.max()).bit_length() + bits > 63:
        places = np.argsort(keys, kind="stable")
        if sorts:
            keys.sort()
        return places
    places |= np.left_shift(keys, bits, dtype=np.int64)
    places.sort()
    if sorts:
        np.right_shift(places, bits, out=keys)
    places &= (1 << bits) - 1
    return places
