"""Block tensors with their dense twins, for any back end."""

import numpy as np
from cases import assert_close, random_array
from hypothesis import strategies as st

from smm import BlockTensor

mode_sizes = st.one_of(
    st.lists(st.sampled_from([1, 2, 3, 5]), min_size=1, max_size=3),
    st.lists(st.just(1), min_size=1, max_size=3),
    st.lists(st.sampled_from([0, 1, 2, 4]), max_size=3),
)


def spread(grid, sizes):
    """Return what has a value for each block with one for each element."""
    for axis, each in enumerate(sizes):
        grid = np.repeat(grid, np.array(each, int), axis)
    return grid


def block_of(dense, sizes, coords):
    starts = [sum(each[:index]) for each, index in zip(sizes, coords, strict=True)]
    ends = [sum(each[: index + 1]) for each, index in zip(sizes, coords, strict=True)]
    return dense[(*map(slice, starts, ends), ...)]


def tensor(backend, sizes, dtype="float64", density=0.6, seed=0, decades=0):
    """Return a tensor from blocks in random order, which differ in scale, and its dense twin."""
    rng, grid = np.random.default_rng(seed), tuple(map(len, sizes))
    scales = np.array((rng.random(grid) < density) * 10 ** -rng.uniform(0, decades, grid))
    dense = random_array(rng, tuple(map(sum, sizes)), dtype)
    dense = np.array(dense * spread(scales, sizes), dtype)
    coords = rng.permutation(np.argwhere(scales))
    data = np.concatenate([np.empty(0, dtype), *(block_of(dense, sizes, x) for x in coords)], None)
    return BlockTensor.from_blocks(sizes, coords, data, device=backend.name), dense


def grid_of(T):
    """Return which blocks a tensor stores."""
    grid = np.zeros(tuple(map(len, T.sizes)), bool)
    for coords in T.coords:
        grid[tuple(coords)] = True
    return grid


def assert_holds(T, dense, terms=1):
    """Compare the data block by block, which takes no kernel, and ask that no other is missing."""
    sizes, coords, data = T.to_blocks()
    assert (T.shape, coords.tolist()) == (dense.shape, np.argwhere(grid_of(T)).tolist())
    found, start = np.zeros(T.shape, T.dtype), 0
    for each in coords:
        block = block_of(found, sizes, each)
        block[...] = data[start : start + block.size].reshape(block.shape)
        start += block.size
    assert start == len(data)
    assert_close(found, dense, terms)
