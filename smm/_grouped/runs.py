"""The GPU kernel for a caller that knows its sizes, and lists its own runs."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from smm._codegen.engines import usable_engines
from smm._codegen.fitted import LatencyHiding
from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._grouped.sizes import Sizes
from smm._grouped.warp_tiles import Variant, make_variant, warp_primitives


@dataclass(frozen=True)
class BlockKernel:
    """The kernel for one class of rows."""

    hiding: LatencyHiding
    rows: Sizes
    depths: Sizes
    variants: tuple[Variant, ...]
    op_a: str
    op_b: str

    def warp_tiles(self, m: int, n: int) -> int:
        """Return how many warp tiles cover a block."""
        tile = next(variant.tile for variant in self.variants if n <= variant.columns.most)
        return ceil_div(m, tile.rows) * ceil_div(n, tile.columns)


@functools.lru_cache(maxsize=256)
def gpu_block_kernel(
    target: Target, dtype: np.dtype[Any], rows: Sizes, columns: tuple[Sizes, ...], depths: Sizes,
    op_a: str = "N", op_b: str = "N",
) -> tuple[BlockKernel, Source]:  # fmt: skip
    engine = usable_engines(dtype, target)[0]
    elements = (rows.most + columns[-1].most) * depths.most
    hiding = next(each for each in target.fitted.latency_hiding if elements <= each.most_elements)
    variants = (make_variant(engine, rows, x, depths, hiding.loading_registers) for x in columns)
    kernel = BlockKernel(hiding, rows, depths, tuple(variants), op_a, op_b)
    return kernel, render(
        "grouped/runs", f"smm_grouped_runs_{dtype}_rows{rows.most}_{digest(kernel)}", target,
        dtype=dtype, summed=engine.summed, threads=hiding.warps * target.warp, kernel=kernel,
        primitives=warp_primitives(engine),
    )  # fmt: skip
