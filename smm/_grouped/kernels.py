"""The GPU kernels that sum segments: one for each class of blocks, whatever their shapes."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from smm._codegen.engines import Engine, WarpTile, usable_engines
from smm._codegen.fitted import StagedShape
from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._grouped.problem import TaskProblem
from smm._grouped.sizes import ANY, Sizes
from smm._grouped.warp_tiles import Variant, largest_warp_tile, make_variant, warp_primitives

CLASSES = ("large", "middling", "tiny")

_WARPS = 4
_TINY_REGISTERS, _MIDDLING_REGISTERS = 32, 32
_TINY_RESIDENT, _MIDDLING_RESIDENT = 5, 4
_TINY_BATCH = 4
_LINE_FRAGMENTS, _SHORTEST_LINE = 16, 129
"""From this length on, lines make no more tiles than the other variants, as the lists assume."""


@dataclass(frozen=True)
class StagedConfig:
    """The numbers of templates/grouped/staged.j2."""

    tile: WarpTile
    warps_down: int
    warps_across: int
    depth: int
    stages: int
    row_unit: int
    """In fragments."""
    column_unit: int

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across

    @property
    def rows(self) -> int:
        return self.warps_down * self.tile.rows

    @property
    def columns(self) -> int:
        return self.warps_across * self.tile.columns

    @property
    def unit_shapes(self) -> list[tuple[int, int]]:
        """The fragments, down and across, that a warp may have."""
        down = range(self.row_unit, self.tile.row_fragments + 1, self.row_unit)
        across = range(self.column_unit, self.tile.column_fragments + 1, self.column_unit)
        return list(itertools.product(down, across))

    def padding(self, k_along_lines: bool) -> int:
        return 4 if k_along_lines else 32 // self.tile.engine.stored.itemsize

    def shared_bytes(self, op_a: str, op_b: str) -> int:
        elements = sum(
            extent * self.depth + (extent if along else self.depth) * self.padding(along)
            for extent, along in ((self.rows, op_a == "N"), (self.columns, op_b != "N"))
        )
        return self.stages * elements * self.tile.engine.stored.itemsize


@dataclass(frozen=True)
class GroupedConfig:
    """The tiles of all classes, which the lists of segments must know too."""

    largest_tiny: ClassVar[int] = 16
    largest_middling: ClassVar[int] = 32
    """Of a block's longer side, unless the other is as short as a tiny block's."""
    deepest_shallow: ClassVar[int] = 2
    task_work: ClassVar[int] = 8

    staged: StagedConfig
    middling: tuple[Variant, ...]
    tiny: tuple[Variant, ...]

    def __str__(self) -> str:
        return digest(self)

    def variants(self, kind: str) -> tuple[Variant, ...]:
        return self.tiny if kind == "tiny" else self.middling

    def slot_warps(self, kind: str) -> int:
        """Return the warps that take one segment."""
        return self.staged.warps if kind == "large" else 1

    def lane_values(self, kind: str) -> int:
        """Return the most sums that one lane hands to another."""
        tiles = [self.staged.tile] if kind == "large" else [x.tile for x in self.variants(kind)]
        return max(tile.accumulators for tile in tiles)


@functools.cache
def grouped_config(target: Target, dtype: np.dtype[Any], is_tall: bool) -> GroupedConfig:
    engine = usable_engines(dtype, target)[0]
    small, tiny = Sizes(1, 8), Sizes(1, GroupedConfig.largest_tiny)
    smallest = make_variant(engine, small, small, ANY, _TINY_REGISTERS // _TINY_BATCH)
    middling = (
        make_variant(engine, rows, columns, ANY, _MIDDLING_REGISTERS)
        for rows, columns in ((small, ANY), (ANY, small), (ANY, ANY))
    )
    return GroupedConfig(
        _staged_config(_staged_shape(target, is_tall), engine),
        (*_lines(engine, target.warp), *middling),
        (
            replace(smallest, batch=_TINY_BATCH),
            make_variant(engine, tiny, tiny, ANY, _TINY_REGISTERS),
        ),
    )


def _lines(engine: Engine, lanes: int) -> list[Variant]:
    """Return the variants whose lanes lie along one row, or column, of a long thin block."""
    long, length = Sizes(_SHORTEST_LINE, ANY.most), lanes * _LINE_FRAGMENTS * 8
    length //= engine.value_bytes
    line = Engine("fma", 1, 1, 1, 1, engine.stored, engine.summed)
    variants = (
        make_variant(replace(line, columns=lanes), Sizes(1, 4), long, ANY, 0, (1, length)),
        make_variant(replace(line, rows=lanes), long, Sizes(1, 2), ANY, 0, (length, 1)),
    )
    return [replace(variant, is_shallow=True) for variant in variants]


def tall_tiles_pay(target: Target, dtype: np.dtype[Any], sides: NDArray[Any]) -> bool:
    """Tell from the m, n and k of all tasks. Such tiles load less, but leave more at the edges."""
    fitted = target.fitted
    if not fitted.tall_shape or dtype != np.float64:
        return False
    if sides[2].max(initial=0) < fitted.least_tall_side:  # The usual case, told quickly.
        return False
    total = (terms := sides.prod(axis=0, dtype=float)).sum()
    is_large = (terms * sides.min(axis=0)).sum() >= fitted.least_tall_side * total
    return bool(is_large and total >= fitted.least_tall_terms)


def _staged_shape(target: Target, is_tall: bool) -> StagedShape:
    fitted = target.fitted
    return fitted.tall_shape if is_tall and fitted.tall_shape else fitted.staged_shape


def _staged_config(shape: StagedShape, engine: Engine) -> StagedConfig:
    columns = shape.warp_columns if engine.value_bytes < 16 else largest_warp_tile(engine)[1]
    tile = WarpTile(engine, shape.warp_rows // engine.rows, columns // engine.columns)
    # Multiply-adds unroll into so much code that only whole tiles get theirs.
    units = (1 + engine.pairs_rows, 1)
    if engine.name == "fma":
        units = tile.row_fragments, tile.column_fragments
    depth = shape.depth * 8 // max(engine.stored.itemsize, 8)
    return StagedConfig(tile, shape.warps_down, shape.warps_across, depth, shape.stages, *units)


@functools.cache
def segment_kernel(target: Target, problem: TaskProblem, kind: str) -> Source:
    if problem.is_tall and kind != "large":
        return segment_kernel(target, problem._replace(is_tall=False), kind)
    config = grouped_config(target, problem.dtype, problem.is_tall)
    staged, engine = config.staged, config.staged.tile.engine
    name = f"smm_grouped_{kind}_{problem}"
    shared: dict[str, Any] = {"dtype": problem.dtype, "summed": engine.summed, "problem": problem}
    shared["task_work"] = config.task_work
    if kind == "large":
        return render(
            "grouped/staged", name, target, threads=staged.warps * target.warp, config=staged,
            shared_bytes=staged.shared_bytes(problem.op_a, problem.op_b),
            primitives=("shuffle", "atomic", "tickets", "shared", "copies", engine.name),
            resident=_staged_shape(target, problem.is_tall).resident, **shared,
        )  # fmt: skip
    return render(
        "grouped/direct", name, target, threads=_WARPS * target.warp, kind=kind,
        variants=config.variants(kind), lane_values=config.lane_values(kind),
        primitives=warp_primitives(engine, "atomic", "tickets"),
        resident=_TINY_RESIDENT if kind == "tiny" else _MIDDLING_RESIDENT, **shared,
    )  # fmt: skip
