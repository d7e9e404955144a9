"""Running the kernels that transpose DBCSR's blocks in place."""

import ctypes
import functools
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from smm._core.arrays import Operand, look_at
from smm._core.integers import ceil_div
from smm._devices.cpu import CpuBackend
from smm._devices.device import Backend
from smm._devices.gpu import GpuBackend, Queue
from smm._devices.jobs import BYTES_PER_THREAD, claim_size, run_job, useful_threads, workspaces
from smm._layout.packers import packer_for
from smm._layout.patches import Tiling
from smm._layout.transposition import GPU_THREADS, GpuTransposition, Transposition, cpu_source

# Unless one block is larger. So much comes from the GPU's pool without a wait for the device.
_GPU_SCRATCH_BYTES = 16 * 2**20
_LARGEST_BLOCK_OF_ONE_THREAD = 2 * 2**20


class Transposer(ABC):
    """The compiled kernels for one shape of block."""

    @abstractmethod
    def __call__(self, offsets: Operand, data: Operand, queue: Any) -> None:
        """Start to transpose at least one block. The offsets are int32, on the same device."""


@functools.lru_cache(maxsize=1024)
def transposer_for(backend: Backend, blocks: Transposition) -> Transposer:
    """Return the transposer for a device, and compile it on first use."""
    if isinstance(backend, GpuBackend):
        layout = GpuTransposition.of(blocks)
        return (_GpuGroups if layout.patches == 1 else _GpuPatches)(backend, layout)
    assert isinstance(backend, CpuBackend)
    is_small = blocks.block_bytes <= _LARGEST_BLOCK_OF_ONE_THREAD
    return (_CpuBlocks if is_small else _CpuPatches)(backend, blocks)


class _GpuGroups(Transposer):
    """Blocks that fit in shared memory."""

    def __init__(self, backend: GpuBackend, layout: GpuTransposition) -> None:
        self._group, self._shared_bytes = layout.group, layout.shared_bytes
        self._function = backend.load(layout.source(backend.target), "PPi", layout.shared_bytes)

    def __call__(self, offsets: Operand, data: Operand, queue: Queue) -> None:
        (count,) = offsets.shape
        queue.hold(offsets)
        queue.launch(
            self._function, ceil_div(count, self._group), GPU_THREADS, self._shared_bytes,
            data.pointer, offsets.pointer, count,
        )  # fmt: skip


class _GpuPatches(Transposer):
    """Larger blocks go to scratch memory and come back transposed, a batch at a time."""

    def __init__(self, backend: GpuBackend, layout: GpuTransposition) -> None:
        self._backend, self._layout = backend, layout
        self._save = backend.load(layout.saving_source(backend.target), "PPP")
        self._transpose = backend.load(layout.source(backend.target), "PPP", layout.shared_bytes)

    def __call__(self, offsets: Operand, data: Operand, queue: Queue) -> None:
        layout, (count,) = self._layout, offsets.shape
        batch = min(max(_GPU_SCRATCH_BYTES // layout.blocks.block_bytes, 1), count)
        scratch = self._backend.allocate((batch, layout.blocks.size), data.dtype)
        queue.hold((offsets, scratch))
        for first in range(0, count, batch):
            grid = min(batch, count - first) * layout.patches
            arrays = data.pointer, offsets.pointer + first * offsets.dtype.itemsize, scratch.pointer
            queue.launch(self._save, grid, GPU_THREADS, 0, *arrays)
            queue.launch(self._transpose, grid, GPU_THREADS, layout.shared_bytes, *arrays)


class _Job(ctypes.Structure):
    """`struct Job` of templates/c/transpose.j2."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "offsets")),
        *((name, ctypes.c_int64) for name in ("count", "claim", "next_block")),
    )


class _CpuBlocks(Transposer):
    """Each thread takes blocks of its own."""

    def __init__(self, backend: CpuBackend, blocks: Transposition) -> None:
        self._block_bytes = blocks.block_bytes
        self._function = backend.load(cpu_source(blocks, backend.target))

    def __call__(self, offsets: Operand, data: Operand, queue: Any) -> None:
        (count,) = offsets.shape
        threads = useful_threads(count, count * self._block_bytes, BYTES_PER_THREAD)
        job = _Job(data.pointer, offsets.pointer, count, claim_size(count, threads), 0)
        run_job(self._function, job, workspaces(threads, self._block_bytes))


class _CpuPatches(Transposer):
    """The threads share one large block at a time, which is a matrix of one transposed tile."""

    def __init__(self, backend: CpuBackend, blocks: Transposition) -> None:
        self._backend, self._shape = backend, (blocks.n, blocks.m)
        tiling = Tiling(*self._shape, blocks.itemsize, transpose_inner=True)
        self._packer = packer_for(backend, tiling, unpacks=False)

    def __call__(self, offsets: Operand, data: Operand, queue: Any) -> None:
        scratch = look_at("scratch", np.empty(self._shape, data.dtype))
        for offset in offsets.array.tolist():
            block = self._backend.view(np.asarray(data.array), offset, self._shape)
            self._packer(look_at("data", block), scratch, queue)
            self._backend.copy(block, scratch.array)
