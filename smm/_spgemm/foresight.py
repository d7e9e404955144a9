"""The kernels that a product is about to ask for, so that they compile side by side.

The steps load their own kernels. A mistake here therefore costs time, and nothing else.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._devices.parallel import TeamKernel, team_kernel
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import selection_kernels
from smm._spgemm.blockwise.kernels import block_sources
from smm._spgemm.blockwise.tasks import MOST_GROUP_ROWS
from smm._spgemm.tiled.kernel import TileConfig, tile_kernel


def product_sources(
    target: Target,
    dtype: np.dtype[Any],
    a: Pattern,
    b: Pattern,
    tiles: TileConfig | None,
    *,
    is_filtered: bool,
    finds_pattern: bool,
) -> Iterator[Source]:
    """Yield the slow kernels first, and then the others in the order of their use."""
    if not (a and b):
        return
    kernels = [team_kernel("sparse/norms", dtype)] * is_filtered
    if finds_pattern:
        kernels.append(team_kernel("spgemm/mark_products", filtered=is_filtered))
    kernels.append(team_kernel("sparse/add_up"))
    if tiles:
        yield tile_kernel(tiles)
        if finds_pattern and not is_filtered:
            kernels.append(team_kernel("spgemm/mark_products", filtered=False, k_tile=tiles.k_tile))
        kernels += _tiled(dtype, tiles, is_filtered)
    else:
        yield from block_sources(target, dtype, a.rows, a.columns, b.columns)
        kernels += _blockwise(is_filtered, finds_pattern)
    if is_filtered and finds_pattern:  # Small blocks of the result are then dropped.
        kernels += *selection_kernels(), team_kernel("sparse/combine", dtype)
    for kernel in kernels:
        yield kernel(target)


def _blockwise(is_filtered: bool, finds_pattern: bool) -> Iterator[TeamKernel]:
    if not finds_pattern:
        yield team_kernel("spgemm/blockwise/bound_pairs")
    yield team_kernel(
        "spgemm/blockwise/list_pairs", filtered=is_filtered, most_group=MOST_GROUP_ROWS
    )


def _tiled(dtype: np.dtype[Any], config: TileConfig, is_filtered: bool) -> Iterator[TeamKernel]:
    yield team_kernel("spgemm/tiled/mark_tiles")
    for side in (config.a, config.b):
        for step in ("survey_panels", "find_sources", *["weigh_panels"] * is_filtered):
            yield team_kernel(f"spgemm/tiled/{step}", side=side)
        yield team_kernel("spgemm/tiled/pack_panels", dtype, side=side, k_tile=config.k_tile)
    for step in ("count_k_tiles", "list_k_tiles"):
        yield team_kernel(f"spgemm/tiled/{step}", filtered=is_filtered, k_tile=config.k_tile)
    yield team_kernel("spgemm/tiled/mend", dtype)
