"""Running the packing kernels between arrays that exist already."""

import ctypes
import functools
from abc import ABC, abstractmethod
from typing import Any

from smm._core.arrays import Operand
from smm._devices.cpu import CpuBackend
from smm._devices.device import Backend
from smm._devices.gpu import GpuBackend, Queue
from smm._devices.jobs import BYTES_PER_THREAD, claim_size, run_job, useful_threads, workspaces
from smm._layout.patches import GPU_THREADS, Tiling, packing_kernel

# A smaller result may still be in the cache when its user reads it.
_LEAST_BYTES_PAST_CACHE = 8 * 2**20


class Packer(ABC):
    """A compiled kernel that packs, or unpacks, matrices of any shape."""

    @abstractmethod
    def __call__(self, matrix: Operand, tiles: Operand, queue: Any) -> None:
        """Start to fill one array from the other. They are checked, apart, and not empty."""


@functools.lru_cache(maxsize=1024)
def packer_for(backend: Backend, tiling: Tiling, *, unpacks: bool) -> Packer:
    """Return the packer for a device, and compile it on first use."""
    if isinstance(backend, GpuBackend):
        return _GpuPacker(backend, tiling, unpacks)
    assert isinstance(backend, CpuBackend)
    return _CpuPacker(backend, tiling, unpacks)


class _GpuPacker(Packer):
    def __init__(self, backend: GpuBackend, tiling: Tiling, unpacks: bool) -> None:
        self._kernel = kernel = packing_kernel(tiling, backend.target, unpacks=unpacks)
        self._function = backend.load(kernel.source, "PPqqqqI", kernel.staged_bytes)

    def __call__(self, matrix: Operand, tiles: Operand, queue: Queue) -> None:
        patch = self._kernel.patch
        down, across = patch.counts(matrix.shape)
        queue.launch(
            self._function, down * across, GPU_THREADS, self._kernel.staged_bytes,
            matrix.pointer, tiles.pointer, *matrix.shape, *patch.tiling.counts(matrix.shape),
            across,
        )  # fmt: skip


class _Job(ctypes.Structure):
    """`struct Job` of templates/c/pack.j2."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("matrix", "tiles")),
        *((name, ctypes.c_int64) for name in ("height", "width", "tile_rows", "tile_columns")),
        *((name, ctypes.c_int64) for name in ("patches_across", "patches", "bypasses_cache")),
        *((name, ctypes.c_int64) for name in ("claim", "next_patch")),
    )


class _CpuPacker(Packer):
    def __init__(self, backend: CpuBackend, tiling: Tiling, unpacks: bool) -> None:
        self._kernel = packing_kernel(tiling, backend.target, unpacks=unpacks)
        self._function = backend.load(self._kernel.source)

    def __call__(self, matrix: Operand, tiles: Operand, queue: Any) -> None:
        patch = self._kernel.patch
        down, across = patch.counts(matrix.shape)
        threads = useful_threads(down * across, tiles.nbytes, BYTES_PER_THREAD)
        claim = claim_size(down * across, threads)
        job = _Job(
            matrix.pointer, tiles.pointer, *matrix.shape, *patch.tiling.counts(matrix.shape),
            across, down * across, tiles.nbytes >= _LEAST_BYTES_PAST_CACHE, claim, 0,
        )  # fmt: skip
        run_job(self._function, job, workspaces(threads, self._kernel.staged_bytes))
