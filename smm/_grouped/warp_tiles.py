"""The variants of a GPU kernel in which one warp sums a tile of a block."""

from dataclasses import dataclass

from smm._codegen.engines import Engine, WarpTile
from smm._core.integers import ceil_div, split_evenly
from smm._grouped.sizes import Sizes

_LARGEST_TILE = 32
_MOST_BATCH = 8


@dataclass(frozen=True)
class Variant:
    """The code for one class of rows and one of columns. See templates/grouped/warp_tiles.j2."""

    rows: Sizes
    columns: Sizes
    depths: Sizes
    tile: WarpTile
    is_one_tile: bool
    whole_row_fragments: int
    """The fragments that lie inside every block, and so need no check."""
    whole_column_fragments: int
    batch: int
    steps: int
    is_shallow: bool = False
    """Whether it is only for runs whose tasks have a tiny k."""

    @property
    def name(self) -> str:
        sizes = self.rows, self.columns, self.depths
        return "up_to_" + "_by_".join(str(x.most) if x.is_bounded else "any" for x in sizes)

    @property
    def is_one_k_tile(self) -> bool:
        return self.steps * self.tile.engine.step >= self.depths.most

    @property
    def is_wide(self) -> bool:
        return not (self.rows.is_bounded and self.columns.is_bounded)


def largest_warp_tile(engine: Engine, side: int = _LARGEST_TILE) -> tuple[int, int]:
    """Return the most rows and columns of a block that one warp sums at once."""
    return side, min(side, _LARGEST_TILE // 2) if engine.value_bytes == 16 else side


def make_variant(
    engine: Engine, rows: Sizes, columns: Sizes, depths: Sizes, registers: int,
    extent: tuple[int, int] | None = None,
) -> Variant:  # fmt: skip
    """Return a variant that loads into so many registers, with tiles of at most an extent."""
    tallest, widest = extent or largest_warp_tile(engine)
    down, tall = split_evenly(ceil_div(rows.most, engine.rows), ceil_div(tallest, engine.rows))
    across, wide = split_evenly(
        ceil_div(columns.most, engine.columns), ceil_div(widest, engine.columns)
    )
    tile = WarpTile(engine, tall, wide)
    at_once = max(1, registers // tile.step_registers)
    k_tiles, steps = split_evenly(ceil_div(depths.most, engine.step), at_once)
    # Of several tiles, the last may be nearly empty.
    whole_rows, whole_columns = rows.least * (down == 1), columns.least * (across == 1)
    adjacent = tile.adjacent_columns
    return Variant(
        rows=rows,
        columns=columns,
        depths=depths,
        tile=tile,
        is_one_tile=down == across == 1,
        whole_row_fragments=whole_rows // engine.rows,
        whole_column_fragments=whole_columns // (adjacent * engine.columns) * adjacent,
        batch=1 if k_tiles > 1 else min(_MOST_BATCH, at_once // steps),
        steps=steps,
    )


def warp_primitives(engine: Engine, *others: str) -> tuple[str, ...]:
    """Return what such a kernel needs of the dialect."""
    return "shuffle", "loads", engine.name, *["pairs"] * (engine.stored.kind == "c"), *others
