"""Transposing DBCSR's column-major blocks in place."""

import functools
from functools import partial
from typing import Any

from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.cpu import BYTES_PER_THREAD, claiming, useful_threads
from smm._devices.device import Queue
from smm._layout.packing import move
from smm._layout.patches import Tiling, transposing_lanes

GPU_THREADS = 256
GPU_GROUP_BYTES = 8 * 1024
"""Small blocks share a thread block, up to so many bytes of them."""
GPU_PATCH_BYTES, GPU_PATCH_SIDE = 16 * 1024, 32
"""The most that a thread block takes of a block that does not fit in its shared memory."""
GPU_SCRATCH_BYTES = 16 * 2**20
"""For such blocks, unless one is larger."""

_GPU_SHARED_BYTES = 48 * 1024
_LARGEST_BLOCK_OF_ONE_THREAD = 2 * 2**20


def transpose_blocks(queue: Queue, offsets: Array, data: Array, m: int, n: int) -> None:
    """Start to transpose at least one block of m x n elements, at int32 offsets."""
    (count,), itemsize = offsets.shape, data.dtype.itemsize
    block_bytes, target = m * n * itemsize, queue.device.target
    kernel = partial(transposing_kernel, target, itemsize, m=m, n=n)
    queue.hold(offsets)
    if queue.device.is_host and block_bytes <= _LARGEST_BLOCK_OF_ONE_THREAD:
        threads = useful_threads(count, count * block_bytes, BYTES_PER_THREAD)
        source = kernel("cpu", block_bytes, lanes=transposing_lanes(m, n, itemsize, target))
        queue.launch(source, threads, data=data, offsets=offsets, **claiming(count, threads))
        return
    if queue.device.is_host:
        # The threads share one large block at a time, which is a matrix of one transposed tile.
        scratch, tiling = queue.empty((n, m), data.dtype), Tiling(n, m, itemsize, True)
        for offset in offsets.owner.tolist():
            move(queue, tiling, block := data.view(offset, n, m), scratch, unpacks=False)
            queue.copy(block, scratch)
        return

    # Columns lie an odd number of elements apart in shared memory, to spread a row over the banks.
    group = max(GPU_GROUP_BYTES // block_bytes, 1)
    if (shared_bytes := group * n * (m | 1) * itemsize) <= _GPU_SHARED_BYTES:
        source = kernel("groups", shared_bytes, group=group, elements=group * m * n)
        queue.launch(source, ceil_div(count, group), data=data, offsets=offsets, count=count)
        return

    # One patch would overwrite what another has yet to read, so blocks go by way of scratch memory.
    elements = GPU_PATCH_BYTES // itemsize
    columns = min(n, elements // min(m, GPU_PATCH_SIDE))
    rows = min(m, elements // columns)
    sizes = {"rows": rows, "columns": columns, "elements": rows * columns}
    sources = kernel("save", **sizes), kernel("patches", columns * (rows | 1) * itemsize, **sizes)
    batch = min(max(GPU_SCRATCH_BYTES // block_bytes, 1), count)
    scratch = queue.empty((batch, m, n), data.dtype)
    for first in range(0, count, batch):
        some = offsets.view(first, min(batch, count - first))
        grid = some.shape[0] * ceil_div(m, rows) * ceil_div(n, columns)
        for source in sources:
            queue.launch(source, grid, data=data, offsets=some, scratch=scratch)


@functools.lru_cache(maxsize=1024)
def transposing_kernel(
    target: Target, itemsize: int, kind: str, shared_bytes: int = 0, **sizes: Any
) -> Source:
    """Render layout/transpose_KIND.j2. Without `m`, the shape is an argument of the kernel."""
    shape = "_{m}x{n}".format(**sizes) if "m" in sizes else ""
    return render(
        f"layout/transpose_{kind}", f"smm_transpose{shape}_b{8 * itemsize}_{kind}", target,
        threads=GPU_THREADS, shared_bytes=shared_bytes, itemsize=itemsize, sizes=sizes,
    )  # fmt: skip
