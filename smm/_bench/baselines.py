"""Other ways to do a trial's product, which the timer shows beside smm's."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from smm._bench.blas import Cublas, GpuBlas, Hipblas, HostBlas
from smm._bench.sweep import Baseline
from smm._bench.trials import Contender, Trial
from smm._core.errors import SmmError
from smm._devices.device import Device
from smm._stacks.kernels.catalogue import naive_kernel
from smm._stacks.selection.choice import Choice


class Opened(NamedTuple):
    baseline: Baseline
    about: str
    """What is inside its figure."""


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SmmError(f"{purpose} needs {package} ({error}): pip install {package}") from error


def import_torch(device: Device) -> Any:
    torch = require("torch", "torch", "the torch baseline")
    if not (device.is_host or torch.cuda.is_available()):
        raise SmmError("this PyTorch cannot use the GPU; install a build for CUDA or ROCm")
    return torch


def as_tensor(torch: Any, device: Device, array: Any) -> Any:
    """Return a tensor on a device. It shares the memory of an array that is there."""
    # PyTorch calls an AMD GPU "cuda" too.
    return torch.as_tensor(array, device=device.name.replace("hip", "cuda"))


def open_cublas(device: Device) -> Cublas:
    return Cublas(device, require("cuda.pathfinder", "cuda-pathfinder", "a cuBLAS baseline"))


def open_gpu_blas(device: Device) -> GpuBlas:
    """Return cuBLAS, or its counterpart on an AMD GPU."""
    return Hipblas(device) if device.target.platform == "hip" else open_cublas(device)


def _open_naive(device: Device) -> Opened:
    def naive(trial: Trial) -> Contender:
        problem = dataclasses.replace(trial.problem, dbcsr=False)
        return trial.planned(Choice(naive_kernel(problem, device.target), "predicted"))

    how = "plain loops" if device.is_host else "one thread"
    return Opened(naive, f"{how} for each element; the summation into C is inside the figure")


def _open_blas(device: Device) -> Opened:
    if device.is_host:
        about = "SciPy's BLAS, a GEMM for each entry; the summation into C is inside the figure"
        return Opened(HostBlas(), about)
    blas = open_gpu_blas(device)
    return Opened(
        blas,
        f"{blas.name}'s batched GEMM; the summation into C is left out, except in the plain GEMM "
        "that serves one entry",
    )


def _open_torch(device: Device) -> Opened:
    about = "gather, bmm and index_add_; the summation into C is inside the figure"
    return Opened(partial(stack_by_torch, import_torch(device)), about)


def stack_by_torch(torch: Any, trial: Trial) -> Contender:
    tensor = partial(as_tensor, torch, trial.device)
    a, b, c = map(tensor, trial.exported)
    ia, ib, ic = (tensor(column.astype("int64")) for column in trial.workload.stack.T)

    def gather(blocks: Any, indices: Any, op: str) -> Any:
        gathered = blocks.index_select(0, indices)
        return gathered if op == "N" else gathered.mT if op == "T" else gathered.mH

    op_a, op_b = trial.problem.op_a, trial.problem.op_b
    return Contender(lambda: c.index_add_(0, ic, gather(a, ia, op_a).bmm(gather(b, ib, op_b))))


BASELINES: dict[str, Callable[[Device], Opened]] = {
    "naive": _open_naive,
    "blas": _open_blas,
    "torch": _open_torch,
}
