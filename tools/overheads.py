"""Measure what smm costs the host: importing it, calling a plan, and planning."""

import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import click
import numpy as np

import smm
from smm._bench.workloads import make_workload
from smm._commands.selection import device_option
from smm._devices.device import Device
from smm._devices.registry import chosen_device
from smm._stacks.problem import make_problem

_PROBLEM = make_problem((5, 5, 5))
_IMPORT = "import numpy, time; t = time.perf_counter(); import smm; print(time.perf_counter() - t)"


def median_seconds(call: Callable[[], object], calls: int, rounds: int) -> float:
    """Return the host's time for a call. The device catches up between the rounds."""
    times = []
    for _ in range(rounds):
        smm.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def libraries(device: Device) -> Iterator[tuple[str, Callable[[Any], Any], Any]]:
    """Yield each array library that is installed: its name, its upload, and a stream."""
    if device.is_host:
        yield "NumPy", np.array, None
        return
    with suppress(ImportError):
        import pycuda.autoprimaryctx  # noqa: F401
        from pycuda import driver, gpuarray

        yield "PyCUDA", gpuarray.to_gpu, driver.Stream()
    with suppress(ImportError):
        import cupy

        yield "CuPy", cupy.asarray, cupy.cuda.Stream()
    with suppress(ImportError):
        import torch

        yield "PyTorch", partial(torch.as_tensor, device="cuda"), torch.cuda.Stream()


def report_calls(device: Device) -> None:
    workload = make_workload("standard", _PROBLEM, entries=1 if device.is_host else None)
    for name, upload, stream in libraries(device):
        arrays = [upload(np.zeros(shape)) for shape in _PROBLEM.array_shapes(workload.block_counts)]
        plan = smm.plan_stack(arrays[0], arrays[1], arrays[2], workload.stack)
        line = (
            f"planned call, {name}: {median_seconds(partial(plan, *arrays), 200, 25) * 1e6:.1f} us"
        )
        if stream is not None:
            seconds = median_seconds(partial(plan, *arrays, stream=stream), 200, 25)
            line += f"; given a stream of its own {seconds * 1e6:.1f} us"
        if hasattr(stream, "__enter__"):
            with stream:
                seconds = median_seconds(partial(plan, *arrays), 200, 25)
            line += f"; with that stream current {seconds * 1e6:.1f} us"
        click.echo(line)


def report_planning(device: Device, entries: int) -> None:
    workload = make_workload("shuffled", _PROBLEM, entries)
    a, b, c = (
        device.empty(s, float).exported() for s in _PROBLEM.array_shapes(workload.block_counts)
    )
    plan = partial(smm.plan_stack, a, b, c, workload.stack)
    seconds = median_seconds(plan, 1, 5)
    tracemalloc.start()
    plan()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    click.echo(
        f"planning {entries:,} shuffled entries: {seconds * 1e3:.0f} ms, "
        f"{seconds / entries * 1e9:.0f} ns and {peak / entries:.0f} bytes of host memory an entry"
    )


@click.command()
@device_option
def main(device: str | None) -> None:
    """Print the host's costs."""
    home = chosen_device(device)
    click.echo(f"# {home.describe()}")
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5)]
    click.echo(f"import smm, after numpy: {statistics.median(imports):.3f} s")
    report_calls(home)
    for entries in (1_000_000, 3_000_000, 10_000_000):
        report_planning(home, entries)


if __name__ == "__main__":
    main()
