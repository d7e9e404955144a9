"""Batched small-matrix multiplication through generated GPU and CPU kernels."""

import importlib as _importlib
from typing import Any as _Any

from smm import dbcsr, distributed
from smm._batches.bmm import bmm
from smm._core.errors import CompileError, DeviceError, SmmError
from smm._core.version import __version__
from smm._devices.registry import synchronize
from smm._grouped.plans import TaskPlan, multiply_tasks, plan_tasks
from smm._layout.packing import pack, unpack
from smm._matrix.functions import add, allclose, vdot
from smm._matrix.matrix import BlockMatrix
from smm._matrix.products import MatmulPlan, matmul, plan_matmul
from smm._stacks.once import multiply_stack
from smm._stacks.plans import PlanInfo, StackPlan, plan_stack
from smm._stacks.sources import render
from smm._tensor.einsum import EinsumPlan, einsum, plan_einsum
from smm._tensor.tensor import BlockTensor

__all__ = [
    "BlockMatrix",
    "BlockTensor",
    "CompileError",
    "DeviceError",
    "EinsumPlan",
    "MatmulPlan",
    "PlanInfo",
    "SmmError",
    "StackPlan",
    "TaskPlan",
    "__version__",
    "add",
    "allclose",
    "bmm",
    "dbcsr",
    "distributed",
    "einsum",
    "linalg",
    "matmul",
    "multiply_stack",
    "multiply_tasks",
    "pack",
    "plan_einsum",
    "plan_matmul",
    "plan_stack",
    "plan_tasks",
    "render",
    "synchronize",
    "unpack",
    "vdot",
]


def __getattr__(name: str) -> _Any:
    """Import these only at their first use, since they import PyTorch, or much of SciPy."""
    if name not in ("linalg", "torch"):
        raise AttributeError(f"module 'smm' has no attribute {name!r}")
    return _importlib.import_module(f"smm.{name}")
