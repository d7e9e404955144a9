"""Batched small-matrix multiplication through generated GPU and CPU kernels."""

from smm import dbcsr, distributed
from smm._backends.devices import synchronize
from smm._blocks.matrix import BlockMatrix
from smm._blocks.operators import vdot
from smm._blocks.products import MatmulPlan, matmul, plan_matmul
from smm._core.errors import CompileError, DeviceError, SmmError
from smm._core.version import __version__
from smm._packing import pack, unpack
from smm._plans import PlanInfo, StackPlan, multiply_stack, plan_stack
from smm._sources import render

__all__ = [
    "BlockMatrix",
    "CompileError",
    "DeviceError",
    "MatmulPlan",
    "PlanInfo",
    "SmmError",
    "StackPlan",
    "__version__",
    "dbcsr",
    "distributed",
    "matmul",
    "multiply_stack",
    "pack",
    "plan_matmul",
    "plan_stack",
    "render",
    "synchronize",
    "unpack",
    "vdot",
]
