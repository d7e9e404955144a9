"""The naive GPU kernel, which the timer shows as a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from smm._codegen.targets import Target
from smm._core.errors import UnfitError
from smm._core.integers import ceil_div
from smm._stacks.kernels.family import knob
from smm._stacks.kernels.gpu import GpuConfig, GpuParameters
from smm._stacks.problem import Problem


@dataclass(frozen=True)
class Naive(GpuParameters):
    """One thread for each output element of each entry, under the atomic schedule."""

    family = "naive"

    chunk: int = knob(1)

    def config(self, problem: Problem, target: Target) -> GpuConfig:
        if problem.deterministic:
            raise UnfitError
        m, n, _ = problem.triplet
        return GpuConfig(
            warp=target.warp,
            warps=256 // target.warp,
            shared_bytes=0,
            warp_tiles=ceil_div(m * n, target.warp),
            split_k=1,
            summed=problem.numpy_dtype,
            primitives=("atomic",),
        )

    @classmethod
    def guesses(cls, problem: Problem, target: Target) -> Sequence[Self]:
        return [cls(chunk=1)]
