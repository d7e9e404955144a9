"""The grouped kernels of a blockwise product, which knows its sizes."""

from typing import Any

import numpy as np

from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._grouped.cpu_kernel import cpu_block_kernel, packing_pays
from smm._grouped.runs import BlockKernel, gpu_block_kernel
from smm._grouped.sizes import Sizes
from smm._spgemm.factors import Factors


def block_sources(target: Target, dtype: np.dtype[Any], factors: Factors) -> list[Source]:
    """Return a product's kernels: on a GPU one for each class of rows, and on the CPU only one."""
    if target.platform == "c":
        return [cpu_kernel(target, dtype, factors)]
    return [source for _, source in gpu_block_kernels(target, dtype, factors).values()]


def cpu_kernel(target: Target, dtype: np.dtype[Any], factors: Factors) -> Source:
    rows, columns = factors.a.rows, factors.b.columns
    packs = packing_pays(rows.distinct[-1], columns.distinct[-1])
    return cpu_block_kernel(target, dtype, rows.classes, columns.classes, packs, *factors.ops)


def gpu_block_kernels(
    target: Target, dtype: np.dtype[Any], factors: Factors
) -> dict[Sizes, tuple[BlockKernel, Source]]:
    depths, widths = factors.a.columns.classes, factors.b.columns.classes
    depth = Sizes(depths[0].least, depths[-1].most)
    return {
        rows: gpu_block_kernel(target, dtype, rows, widths, depth, *factors.ops)
        for rows in factors.a.rows.classes
    }
