"""The baseline on the CPU: three plain loops, and whatever the compiler makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from smm._codegen.targets import Target
from smm._core.errors import UnfitError
from smm._core.integers import split_evenly
from smm._devices.cpu import CACHE_LINE
from smm._stacks.kernels.cpu import CpuConfig
from smm._stacks.kernels.family import Parameters
from smm._stacks.problem import Problem

_TILE_ELEMENTS = 16384


@dataclass(frozen=True)
class LoopsConfig(CpuConfig):
    """A tile is whole rows of c."""

    tile_rows: int


@dataclass(frozen=True)
class Loops(Parameters):
    """One dot product for each element of c. There is nothing to tune."""

    family = "loops"

    def config(self, problem: Problem, target: Target) -> LoopsConfig:
        if target.platform != "c":
            raise UnfitError("the kernel is written in C")
        m, n, _ = problem.triplet
        tiles, rows = split_evenly(m, _TILE_ELEMENTS // n)
        sum_bytes = rows * n * problem.itemsize
        return LoopsConfig(tiles, sum_bytes, sum_bytes + CACHE_LINE, rows)

    @classmethod
    def guesses(cls, problem: Problem, target: Target) -> Sequence[Self]:
        return [cls()] if target.platform == "c" else []
