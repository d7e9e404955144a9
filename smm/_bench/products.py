"""Checking and timing whole products of block matrices, by the wall clock."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.baselines import open_gpu_blas
from smm._bench.measuring import wall_milliseconds
from smm._bench.patterns import BlockPattern
from smm._bench.product_check import HostBlocks, ProductCheck
from smm._core.errors import SmmError, host_memory
from smm._devices.device import Device
from smm._matrix.matrix import BlockMatrix
from smm._matrix.products import matmul, plan_matmul
from smm._stacks.problem import Problem, Triplet

Baseline = Callable[[BlockMatrix, BlockMatrix], tuple[Callable[[], Any], Callable[[Any], Any]]]
"""Prepares a call, and a function that turns its result into a matrix on the host."""


def time_product(
    pattern: BlockPattern, dtype: str, eps: float, measure: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    """Return the results for A @ B, both of one pattern. Only a right answer has times."""
    row = {"pattern": pattern.name, "rows": len(pattern.sizes), "products": pattern.products}
    row |= {"dtype": dtype, "eps": eps, "ok": False, "gflops": None}
    try:
        with host_memory():
            return row | measure(pattern, dtype, eps)
    except SmmError as error:
        return row | {"failure": str(error)}


def measure(
    device: Device,
    pattern: BlockPattern,
    dtype: str,
    eps: float,
    *,
    seed: int,
    repeat: int,
    baselines: Mapping[str, Baseline],
) -> dict[str, Any]:
    """Return the results on one device."""
    flops = int(pattern.row_flops(dtype).sum())
    arrays = [pattern.filled(dtype, seed + offset) for offset in (0, 1)]
    check = ProductCheck(HostBlocks(arrays[0]), HostBlocks(arrays[1]), seed)

    def operands() -> list[BlockMatrix]:
        return [BlockMatrix.from_blocks(*each, device=device.name) for each in arrays]

    def milliseconds(call: Callable[[], object], repeat: int = repeat) -> float:
        return wall_milliseconds(device, call, repeat)

    a, b = operands()
    plan = plan_matmul(a, b)
    whole: Sequence[NDArray[Any]] = matmul(a, b, eps=eps).to_blocks()
    planned: Sequence[NDArray[Any]] = plan(a, b).to_blocks()
    fault = check.fault(HostBlocks(whole), eps)
    if not all(np.array_equal(x, y) for x, y in zip(planned, whole, strict=True)):
        fault = fault or check.fault(HostBlocks(planned))
    if fault:
        return {"failure": fault}
    del whole, planned

    row = {
        "planned_ms": milliseconds(partial(plan, a, b)),
        "symbolic_ms": milliseconds(partial(plan_matmul, a, b)),
        "whole_ms": milliseconds(partial(matmul, a, b, eps=eps)),
        "first_ms": milliseconds(partial(matmul, *operands(), eps=eps), repeat=1),
    }
    results: dict[str, Any] = {"ok": True, "gflops": flops / row["planned_ms"] / 1e6, **row}
    for name, baseline in baselines.items():
        results[f"{name}_ms"] = None
        with suppress(SmmError, MemoryError):
            call, fetch = baseline(a, b)
            if not check.projection_fault(fetch(call()) @ check.x):
                results[f"{name}_ms"] = milliseconds(call, min(repeat, 3))
    return results


def _open_scipy(device: Device) -> Baseline:
    def baseline(a: BlockMatrix, b: BlockMatrix) -> Any:
        return partial(operator.matmul, a.to_scipy(), b.to_scipy()), lambda product: product

    return baseline


def _open_dense(device: Device) -> Baseline:
    blas = None if device.is_host else open_gpu_blas(device)

    def baseline(a: BlockMatrix, b: BlockMatrix) -> Any:
        arrays = [each.to_dense() for each in (a, b)]
        if blas is None:
            return partial(np.matmul, *arrays), lambda product: product
        problem = Problem(Triplet(*a.shape, a.shape[0]), a.dtype.name)
        c = device.empty(a.shape, a.dtype)
        call = partial(blas.gemm, problem, [*map(device.upload, arrays), c], beta=0)
        return call, lambda _: device.download(c)

    return baseline


BASELINES: dict[str, Callable[[Device], Baseline]] = {"scipy": _open_scipy, "dense": _open_dense}
