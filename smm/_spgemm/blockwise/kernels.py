"""The grouped kernels of a blockwise product, which knows its sizes."""

from typing import Any

import numpy as np

from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._grouped.cpu_kernel import CpuArithmetic, cpu_block_kernel, packing_pays
from smm._grouped.runs import BlockKernel, gpu_block_kernel
from smm._grouped.sizes import Sizes, size_classes
from smm._sparse.axis import Axis


def block_sources(
    target: Target, dtype: np.dtype[Any], rows: Axis, inner: Axis, columns: Axis
) -> list[Source]:
    """Return a product's kernels: on a GPU one for each class of rows, and on the CPU only one."""
    if target.platform == "c":
        return [cpu_kernel(target, dtype, rows, columns)[1]]
    return [source for _, source in gpu_block_kernels(target, dtype, rows, inner, columns).values()]


def cpu_kernel(
    target: Target, dtype: np.dtype[Any], rows: Axis, columns: Axis
) -> tuple[CpuArithmetic, Source]:
    heights, widths = size_classes(rows.distinct), size_classes(columns.distinct)
    packs = packing_pays(max(rows.distinct, default=0), max(columns.distinct, default=0))
    return cpu_block_kernel(target, dtype, heights, widths, packs)


def gpu_block_kernels(
    target: Target, dtype: np.dtype[Any], rows: Axis, inner: Axis, columns: Axis
) -> dict[Sizes, tuple[BlockKernel, Source]]:
    heights, depths, widths = (size_classes(axis.distinct) for axis in (rows, inner, columns))
    depth = Sizes(depths[0].least, depths[-1].most)
    return {each: gpu_block_kernel(target, dtype, each, widths, depth) for each in heights}
