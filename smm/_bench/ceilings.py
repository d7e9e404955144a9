"""The device's limits, measured: how fast it moves memory, and how fast it multiplies."""

from typing import Any, NamedTuple

import numpy as np

from smm._bench.measuring import Method
from smm._codegen.engines import WarpTile, usable_engines
from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.threads import thread_count
from smm._devices.device import Device

_COPIED_BYTES = 2**29
_GPU_STEPS, _GPU_WARPS, _GPU_TILE_ROWS = 2_000, 8, 32
_CPU_STEPS, _CPU_SUMS = 5_000_000, 12


class Ceilings(NamedTuple):
    gbytes_per_second: float
    """Of a large copy, counting what is read and what is written."""
    gflops: float
    """Of a loop of multiply-adds that stays in the registers."""


def measure_ceilings(device: Device, is_double: bool) -> Ceilings:
    source = device.upload(np.ones(_COPIED_BYTES, np.uint8))
    copy = device.empty(source.shape, np.uint8)
    seconds = Method().time_queued(device, lambda queue: queue.copy(copy, source))
    kernel, flops = peak_kernel(device.target, np.dtype("float64" if is_double else "float32"))
    grid = thread_count() if device.is_host else device.resident_warps // _GPU_WARPS
    steps = _CPU_STEPS if device.is_host else _GPU_STEPS
    sink = device.empty(kernel.threads, np.float64)
    peak = Method().time_queued(
        device, lambda queue: queue.launch(kernel, grid, sink=sink, steps=steps)
    )
    return Ceilings(2 * _COPIED_BYTES / seconds / 1e9, flops * steps * grid / peak / 1e9)


def peak_kernel(target: Target, dtype: np.dtype[Any]) -> tuple[Source, int]:
    """Return the loop, and the operations in a step of one thread block or CPU thread."""
    if target.platform == "c":
        source = render("bench/peak_cpu", "smm_peak", target, dtype=dtype, sums=_CPU_SUMS)
        return source, 2 * target.vector_bytes // dtype.itemsize * _CPU_SUMS
    engine, threads = usable_engines(dtype, target)[0], _GPU_WARPS * target.warp
    tile = WarpTile(engine, _GPU_TILE_ROWS // engine.rows, _GPU_TILE_ROWS // engine.rows)
    source = render(
        "bench/peak_gpu", "smm_peak", target, dtype=engine.summed, threads=threads, tile=tile
    )
    return source, 2 * tile.rows * tile.columns * engine.step * _GPU_WARPS
