"""Batched small-matrix multiplication through generated GPU and CPU kernels."""

from smm import dbcsr
from smm._backends.devices import synchronize
from smm._core.errors import CompileError, DeviceError, SmmError
from smm._core.version import __version__
from smm._packing import pack, unpack
from smm._plans import PlanInfo, StackPlan, multiply_stack, plan_stack
from smm._sources import render

__all__ = [
    "CompileError",
    "DeviceError",
    "PlanInfo",
    "SmmError",
    "StackPlan",
    "__version__",
    "dbcsr",
    "multiply_stack",
    "pack",
    "plan_stack",
    "render",
    "synchronize",
    "unpack",
]
