"""How a warp multiplies: on NVIDIA's tensor cores, on AMD's matrix cores, or by multiply-adds."""

import math
from dataclasses import dataclass

from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._stacks.kernels.family import UnfitError
from smm._stacks.problem import Problem

ENGINES = ("mma", "mfma", "mfma4", "fma")

_FRAGMENT_SIDES = {"mma": 8, "mfma": 16, "mfma4": 8}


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

    @property
    def slowness(self) -> int:
        """The time for a multiply-add, where the card's fastest engine takes 1."""
        return 2 if self.name == "mfma4" or (self.name == "fma" and self.is_double) else 1


def make_engine(name: str, problem: Problem, target: Target) -> Engine:
    """Return an engine. On tensor and matrix cores, single precision is summed in double."""
    size = problem.itemsize
    if name == "fma":
        return Engine("fma", 8, target.warp // 8, 1, 1, problem.is_double, size, size)
    if name not in _matrix_engines(problem, target):
        raise UnfitError
    side, value_bytes = _FRAGMENT_SIDES[name], 16 if problem.is_complex else 8
    cells = side * side // target.warp
    return Engine(name, side, side, 4, cells, True, value_bytes, size, target.capability >= 90)


def usable_engines(problem: Problem, target: Target) -> list[Engine]:
    """Return the engines worth trying for a dtype, the likelier first."""
    names = _matrix_engines(problem, target)
    if not names or not problem.is_double:
        names += ("fma",)
    return [make_engine(name, problem, target) for name in names]


def engines_for_shape(problem: Problem, target: Target) -> list[Engine]:
    """The same for one shape, with small fragments first if they spare more than they cost."""
    m, n, _ = problem.triplet
    engines = usable_engines(problem, target)

    def cost(engine: Engine) -> int:
        padded = WarpTile(engine, ceil_div(m, engine.rows), ceil_div(n, engine.columns))
        return padded.rows * padded.columns * engine.slowness

    matrix = len(_matrix_engines(problem, target))
    return [*sorted(engines[:matrix], key=cost), *engines[matrix:]]


def _matrix_engines(problem: Problem, target: Target) -> tuple[str, ...]:
    if not (problem.is_double or target.has_fast_float64):
        return ()
    if target.has_matrix_cores:
        return "mfma", "mfma4"
    return ("mma",) if target.has_tensor_cores else ()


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
        if self.engine.name != "fma":
            return 1
        return math.gcd(self.column_fragments, 16 // self.engine.value_bytes)
