"""The device's limits, measured: how fast it moves memory, and how fast it multiplies."""

from typing import NamedTuple

import numpy as np

from smm._bench.measuring import Method
from smm._codegen.engines import WarpTile, usable_engines
from smm._codegen.rendering import Source, render
from smm._codegen.targets import Target
from smm._core.threads import run_on_threads, thread_count
from smm._devices.cpu import CpuBackend
from smm._devices.device import Backend
from smm._devices.gpu import GpuBackend
from smm._stacks.kernels.gpu import real_type
from smm._stacks.problem import make_problem

_COPIED_BYTES = 2**29
_GPU_STEPS, _GPU_THREADS, _GPU_BLOCKS_PER_MULTIPROCESSOR = 2_000, 256, 8
_GPU_TILE_ROWS = 32
_CPU_STEPS, _CPU_SUMS = 5_000_000, 12


class Ceilings(NamedTuple):
    gbytes_per_second: float
    """Of a large copy, counting what is read and what is written."""
    gflops: float
    """Of a loop of multiply-adds that stays in the registers."""


def measure_ceilings(backend: Backend, is_double: bool) -> Ceilings:
    source = backend.upload(np.ones(_COPIED_BYTES, np.uint8))
    copy = backend.empty(source.shape, np.uint8)
    seconds = Method().time(backend, lambda: backend.copy(copy, source)).device
    if isinstance(backend, GpuBackend):
        flops = _gpu_peak(backend, is_double)
    else:
        assert isinstance(backend, CpuBackend)
        flops = _cpu_peak(backend, is_double)
    return Ceilings(2 * _COPIED_BYTES / seconds / 1e9, flops / 1e9)


def gpu_peak_kernel(target: Target, is_double: bool) -> tuple[WarpTile, Source]:
    problem = make_problem((1, 1, 1), "float64" if is_double else "float32")
    engine = usable_engines(problem, target)[0]
    tile = WarpTile(engine, _GPU_TILE_ROWS // engine.rows, _GPU_TILE_ROWS // engine.rows)
    return tile, render("peak", "smm_peak", target, tile=tile, real=real_type(engine.is_double))


def _gpu_peak(backend: GpuBackend, is_double: bool) -> float:
    tile, source = gpu_peak_kernel(backend.target, is_double)
    function = backend.load(source, "Pi")
    blocks = backend.multiprocessors * _GPU_BLOCKS_PER_MULTIPROCESSOR
    sink = backend.allocate((_GPU_THREADS,), np.float64)

    def call() -> None:
        with backend.queue(None) as queue:
            queue.launch(function, blocks, _GPU_THREADS, 0, sink.pointer, _GPU_STEPS)

    warps = blocks * _GPU_THREADS // backend.target.warp
    flops = 2 * tile.rows * tile.columns * tile.engine.step * _GPU_STEPS * warps
    return flops / Method().time(backend, call).device


def _cpu_peak(backend: CpuBackend, is_double: bool) -> float:
    real, threads = real_type(is_double), thread_count()
    function = backend.load(render("peak", "smm_peak", backend.target, real=real, sums=_CPU_SUMS))

    def call() -> None:
        shares = iter(range(threads))
        run_on_threads(lambda: [function(_CPU_STEPS) for _ in shares], threads)

    lanes = backend.target.vector_bytes // (8 if is_double else 4)
    return 2 * lanes * _CPU_SUMS * _CPU_STEPS * threads / Method().time(backend, call).device
