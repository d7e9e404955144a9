"""The kernels that a product is about to ask for, so that they compile side by side.

The steps load their own kernels. A mistake here therefore costs time, and nothing else.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._devices.parallel import TeamKernel, team_kernel
from smm._sparse.symbolic import marking_kernel, selection_kernels
from smm._sparse.triangle import mirror_kernel
from smm._spgemm.blockwise.kernels import block_sources
from smm._spgemm.blockwise.tasks import MOST_GROUP_ROWS
from smm._spgemm.factors import Factors, Ops
from smm._spgemm.rowwise import rowwise_kernel
from smm._spgemm.sorted import sorted_kernel
from smm._spgemm.tiled.kernel import TileConfig, tile_kernel


def product_sources(
    target: Target, dtype: np.dtype[Any], factors: Factors, method: str | TileConfig, *,
    is_filtered: bool, finds_pattern: bool,
) -> Iterator[Source]:  # fmt: skip
    """Yield the slow kernels first. A method goes by its name, or the tiled one by its settings."""
    if isinstance(method, TileConfig):
        yield tile_kernel(method, mirrors=factors.may_mirror)
    elif method == "blockwise":
        yield from block_sources(target, dtype, factors)
    elif method == "rowwise":
        yield rowwise_kernel(factors, dtype, is_filtered)(target)
    traits = is_filtered, factors.is_halved, finds_pattern, factors.may_mirror
    yield from _helpers(target, dtype, method, factors.ops, *traits)


@functools.cache
def _helpers(
    target: Target, dtype: np.dtype[Any], method: str | TileConfig, ops: Ops, is_filtered: bool,
    is_halved: bool, finds_pattern: bool, may_mirror: bool,
) -> list[Source]:  # fmt: skip
    kernels = [team_kernel("sparse/norms", dtype)] * is_filtered
    if method == "sorted":
        steps = "count_pairs", *["key_pairs"] * finds_pattern, "write_tasks"
        kernels += (sorted_kernel(step, is_filtered, is_halved) for step in steps)
    elif finds_pattern:
        kernels.append(
            marking_kernel("spgemm/mark_products", filtered=is_filtered, halved=is_halved)
        )
    if finds_pattern or method != "rowwise":
        kernels.append(team_kernel("sparse/add_up"))
    if isinstance(method, TileConfig):
        kernels += _tiled(dtype, method, ops, is_filtered, is_halved, finds_pattern, may_mirror)
    elif method == "blockwise":
        kernels += _blockwise(is_filtered, finds_pattern)
    if finds_pattern and ((is_filtered and not is_halved) or method == "sorted"):
        kernels += selection_kernels()
    if is_halved and not may_mirror:
        by_masks = marking_kernel("sparse/triangle/mark_whole")
        by_keys = team_kernel("sparse/triangle/key_blocks")
        kernels += by_keys if target.platform == "c" else by_masks, mirror_kernel(dtype)
    elif finds_pattern and is_filtered:  # Small blocks of the result are then dropped.
        kernels.append(team_kernel("sparse/combine", dtype))
    return [kernel(target) for kernel in kernels]


def _blockwise(is_filtered: bool, finds_pattern: bool) -> Iterator[TeamKernel]:
    if not finds_pattern:
        yield team_kernel("spgemm/blockwise/bound_pairs")
    yield team_kernel(
        "spgemm/blockwise/list_pairs", filtered=is_filtered, most_group=MOST_GROUP_ROWS
    )


def _tiled(
    dtype: np.dtype[Any], config: TileConfig, ops: Ops, is_filtered: bool, is_halved: bool,
    finds_pattern: bool, mirrors: bool,
) -> Iterator[TeamKernel]:  # fmt: skip
    yield marking_kernel("spgemm/tiled/mark_tiles")
    for side, op in zip((config.a, config.b), ops, strict=True):
        for step in ("survey_panels", "find_sources", *["weigh_panels"] * is_filtered):
            yield team_kernel(f"spgemm/tiled/{step}", side=side)
        yield team_kernel("spgemm/tiled/pack_panels", dtype, side=side, op=op, k_tile=config.k_tile)
    if finds_pattern:
        yield marking_kernel(
            "spgemm/mark_products", filtered=is_filtered, halved=is_halved, k_tile=config.k_tile
        )
    for step in ("count_k_tiles", "list_k_tiles"):
        yield team_kernel(
            f"spgemm/tiled/{step}", filtered=is_filtered, k_tile=config.k_tile, mirrors=mirrors
        )
    yield team_kernel("spgemm/tiled/mend", dtype, **ops._asdict(), mirrors=mirrors)
    if mirrors:
        yield team_kernel("spgemm/tiled/average_diagonal", dtype)
