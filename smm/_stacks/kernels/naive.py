"""The naive GPU kernel, which the timer shows as a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._stacks.kernels.family import UnfitError, knob
from smm._stacks.kernels.gpu import DeviceLayout, DeviceParameters, real_type
from smm._stacks.problem import Problem


@dataclass(frozen=True)
class Naive(DeviceParameters):
    """One thread for each output element of each entry, under the atomic schedule."""

    family = "naive"

    chunk: int = knob(1)

    def layout(self, problem: Problem, target: Target) -> DeviceLayout:
        if problem.deterministic:
            raise UnfitError
        m, n, _ = problem.triplet
        real = real_type(problem.is_double)
        return DeviceLayout(
            warp=target.warp,
            warps=256 // target.warp,
            shared_bytes=0,
            tiles=ceil_div(m * n, target.warp),
            slices=1,
            stored_type=real,
            summed_type=real,
            primitives=("atomic",),
        )

    @classmethod
    def guesses(cls, problem: Problem, target: Target) -> Sequence[Self]:
        return [cls(chunk=1)]
