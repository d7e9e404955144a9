"""The two ways in which a warp multiplies: on the tensor cores, or by fused multiply-adds."""

import math
from dataclasses import dataclass

from smm._core.problem import Problem
from smm._kernels.family import UnfitError
from smm._kernels.targets import Target

ENGINES = ("mma", "fma")


@dataclass(frozen=True)
class Engine:
    """A warp covers C with fragments of `rows` x `columns`, and advances `step` along k."""

    name: str
    rows: int
    columns: int
    step: int
    cells: int
    """The elements of one fragment of C that one lane holds."""
    is_double: bool
    value_bytes: int
    element_bytes: int
    pairs_rows: bool = False
    """Whether one instruction takes two fragments, one above the other, in the time of one."""


def make_engine(name: str, problem: Problem, target: Target) -> Engine:
    """Return an engine. On the tensor cores, single precision is summed in double."""
    size = problem.itemsize
    if name == "fma":
        return Engine("fma", 8, target.warp // 8, 1, 1, problem.is_double, size, size)
    if not target.has_tensor_cores or not (problem.is_double or target.has_fast_float64):
        raise UnfitError
    value_bytes = 16 if problem.is_complex else 8
    return Engine("mma", 8, 8, 4, 2, True, value_bytes, size, pairs_rows=target.capability >= 90)


def usable_engines(problem: Problem, target: Target) -> list[Engine]:
    """Return the engines worth trying, the likelier first."""
    if not target.has_tensor_cores or not (problem.is_double or target.has_fast_float64):
        return [make_engine("fma", problem, target)]
    names = ("mma",) if problem.is_double else ENGINES
    return [make_engine(name, problem, target) for name in names]


@dataclass(frozen=True)
class WarpTile:
    """The part of a block of C that one warp sums in its registers."""

    engine: Engine
    row_fragments: int
    column_fragments: int

    @property
    def rows(self) -> int:
        return self.row_fragments * self.engine.rows

    @property
    def columns(self) -> int:
        return self.column_fragments * self.engine.columns

    @property
    def sums(self) -> int:
        """The values that one lane accumulates."""
        return self.row_fragments * self.column_fragments * self.engine.cells

    @property
    def sum_registers(self) -> int:
        return self.sums * self.engine.value_bytes // 4

    @property
    def step_registers(self) -> int:
        """The registers that hold one step's fragments of A and B."""
        return (self.row_fragments + self.column_fragments) * self.engine.element_bytes // 4

    @property
    def paired_fragments(self) -> int:
        return self.row_fragments // 2 * 2 if self.engine.pairs_rows else 0

    @property
    def adjacent_columns(self) -> int:
        """The fragments whose columns interleave, so that a lane has neighbours side by side."""
        if self.engine.name == "mma":
            return 1
        return math.gcd(self.column_fragments, 16 // self.engine.value_bytes)
