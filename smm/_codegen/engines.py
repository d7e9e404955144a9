"""How a warp multiplies: on NVIDIA's tensor cores, on AMD's matrix cores, or by multiply-adds."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smm._codegen.targets import Target
from smm._core.errors import UnfitError
from smm._core.integers import ceil_div, round_up

ENGINES = ("mma", "mfma", "mfma4", "fma")

_FRAGMENT_SIDES = {"mma": 8, "mfma": 16, "mfma4": 8}


@dataclass(frozen=True)
class Engine:
    """A warp covers C with fragments of `rows` x `columns`, and advances `step` along k."""

    name: str
    rows: int
    columns: int
    step: int
    accumulators: int
    """The elements of one fragment of C that one lane holds."""
    stored: np.dtype[Any]
    summed: np.dtype[Any]
    pairs_rows: bool = False
    """Whether one instruction takes two fragments, one above the other, in the time of one."""
    slowness: float = field(default=1, repr=False)
    """The time for a multiply-add, where the card's fastest engine takes 1."""

    @property
    def value_bytes(self) -> int:
        return self.summed.itemsize


def make_engine(name: str, dtype: np.dtype[Any], target: Target) -> Engine:
    """Return an engine. On tensor and matrix cores, single precision is summed in double."""
    if name == "fma":
        slowness = 1.2 if fma_rivals_mma(dtype, target) else 2 if dtype.char in "dD" else 1
        return Engine("fma", 8, target.warp // 8, 1, 1, dtype, dtype, slowness=slowness)
    if name not in _matrix_engines(dtype, target):
        raise UnfitError
    side, wide = _FRAGMENT_SIDES[name], np.promote_types(dtype, np.float64)
    pairs_rows, slowness = target.capability >= 90, 2 if name == "mfma4" else 1
    return Engine(name, side, side, 4, side**2 // target.warp, dtype, wide, pairs_rows, slowness)


def usable_engines(dtype: np.dtype[Any], target: Target) -> list[Engine]:
    """Return the engines worth trying for a dtype, the likelier first."""
    names = _matrix_engines(dtype, target)
    if not names or dtype.char in "fF" or fma_rivals_mma(dtype, target):
        names += ("fma",)
    return [make_engine(name, dtype, target) for name in names]


def engines_for_shape(m: int, n: int, k: int, dtype: np.dtype[Any], target: Target) -> list[Engine]:
    """The same for one shape, with small fragments first if they spare more than they cost."""
    engines = usable_engines(dtype, target)

    def cost(engine: Engine) -> float:
        padded = WarpTile(engine, ceil_div(m, engine.rows), ceil_div(n, engine.columns))
        return padded.rows * padded.columns * round_up(k, engine.step) * engine.slowness

    rivals = len(_matrix_engines(dtype, target)) + fma_rivals_mma(dtype, target)
    return [*sorted(engines[:rivals], key=cost), *engines[rivals:]]


def fma_rivals_mma(dtype: np.dtype[Any], target: Target) -> bool:
    """Where float64 is slow, it is about as slow on the tensor cores."""
    return dtype.char in "dD" and target.has_tensor_cores and not target.has_fast_float64


def _matrix_engines(dtype: np.dtype[Any], target: Target) -> tuple[str, ...]:
    if not (dtype.char in "dD" or target.has_fast_float64):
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
    def accumulators(self) -> int:
        """In one lane."""
        return self.row_fragments * self.column_fragments * self.engine.accumulators

    @property
    def accumulator_registers(self) -> int:
        return self.accumulators * self.engine.value_bytes // 4

    @property
    def step_registers(self) -> int:
        """The registers that hold one step's fragments of A and B."""
        return (self.row_fragments + self.column_fragments) * self.engine.stored.itemsize // 4

    @property
    def parts_at_once(self) -> int:
        """How many parts of a long run a warp has the registers to load together."""
        return max(1, min(8, 32 // self.accumulator_registers))

    def staging_bytes(self, m: int, n: int) -> int:
        """Return the room for its share of a block with whole rows, at any alignment."""
        return round_up(min(m, self.rows) * n * self.engine.stored.itemsize, 16) + 16

    @property
    def paired_fragments(self) -> int:
        return self.row_fragments // 2 * 2 if self.engine.pairs_rows else 0

    @property
    def adjacent_columns(self) -> int:
        """The fragments whose columns interleave, so that a lane has neighbours side by side."""
        if self.engine.name != "fma" or 1 in (self.engine.rows, self.engine.columns):
            return 1
        return math.gcd(self.column_fragments, 16 // self.engine.value_bytes)
