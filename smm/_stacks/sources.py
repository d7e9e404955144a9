"""Kernel source for people to read or to build themselves. It needs no device."""

from numpy.typing import DTypeLike

from smm._codegen.compilers import find_target
from smm._codegen.targets import Target
from smm._devices.cpu import processor_model
from smm._stacks.kernels.family import render_kernel
from smm._stacks.problem import Problem, make_problem
from smm._stacks.selection.choice import Choice, choose_kernel


def choose_offline(problem: Problem, target: Target) -> Choice:
    """Choose a kernel from the tables of this processor, or of any GPU of the architecture."""
    device = processor_model() if target.arch == "native" else None
    return choose_kernel(problem, target, device)


def render(
    m: int,
    n: int,
    k: int,
    *,
    dtype: DTypeLike = "float64",
    op_a: str = "N",
    op_b: str = "N",
    deterministic: bool = True,
    target: str = "cuda",
    arch: str | None = None,
) -> str:
    """Return the self-contained source of the stack kernel for one block shape.

    `target` is "cuda", "hip" or "c". `arch` defaults to "sm_90", "gfx90a" and "native".
    """
    problem = make_problem((m, n, k), dtype, op_a, op_b, deterministic)
    return render_kernel(choose_offline(problem, find_target(target, arch)).kernel).text
