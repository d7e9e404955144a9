"""Numbers that stand for blocks' coordinates, and are in the same order as those."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import stable_order

Integers = NDArray[np.int64]

MOST_KEYS = 2**62


def keys_of(coords: Integers, counts: Iterable[int]) -> Integers:
    """Return a key for each column of coordinates, whose rows are each below their count."""
    keys, span = np.zeros(coords.shape[1], np.int64), 1
    for row, count in zip(coords, counts, strict=True):
        if span * count > MOST_KEYS:
            keys, span = ranked(keys)[0], len(keys)
        keys *= count
        keys += row
        span *= count
    return keys


def runs_of(keys: Integers) -> tuple[Integers, NDArray[np.bool_]]:
    """Return the stable order of keys, and at which places in it a new key starts."""
    order, is_new = stable_order(keys), np.ones(len(keys), bool)
    ordered = keys.take(order)
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    return order, is_new


def ranked(keys: Integers) -> tuple[Integers, Integers]:
    """Number the distinct keys from 0. Return each key's number, and each number's first place."""
    order, is_new = runs_of(keys)
    ranks = np.empty_like(order)
    ranks[order] = is_new.cumsum() - 1
    return ranks, order.compress(is_new)


def split_like(joined: Integers, parts: Sequence[Integers]) -> list[Integers]:
    """Split what has a value for each column of several arrays."""
    ends = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    return [joined[first:end] for first, end in itertools.pairwise(ends)]


def joint_keys(parts: Sequence[Integers], counts: Iterable[int]) -> list[Integers]:
    """Return keys for several arrays of coordinates, which can be compared between them."""
    return split_like(keys_of(np.concatenate(parts, axis=1), counts), parts)


def places_in(known: Integers, wanted: Integers) -> Integers:
    """Return where each key stands among some that ascend, or -1."""
    places = known.searchsorted(wanted)
    return np.where(np.append(known, -1)[places] == wanted, places, -1)
