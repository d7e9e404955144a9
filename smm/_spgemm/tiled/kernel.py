"""The numbers of the tile kernel, templates/spgemm/tiled/multiply.j2, which explains them."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smm._codegen.engines import WarpTile, make_engine
from smm._codegen.fitted import CtaShape
from smm._codegen.rendering import digest, real_type, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._sparse.axis import Axis

K_GROUP = 8
"""The values of k that one `mma` instruction takes."""

_RESERVED_BYTES = 1024  # Each thread block takes this much shared memory for itself.
_MIRRORS_BYTES = 128  # The kernel that mirrors takes this from its ring, for one more mbarrier.


class Side(NamedTuple):
    """How a CTA tile covers the rows of A (`operand` "a"), or the columns of B ("b")."""

    operand: str
    length: int
    fragment: int
    warps: int
    """The fragments are dealt to so many warps in turn, which evens out their work."""

    def __str__(self) -> str:
        return "{}{}x{}x{}".format(*self)


@dataclass(frozen=True)
class TileConfig:
    target: Target
    shape: CtaShape
    mma: WarpTile
    """What one fragment of A and one of B add to."""
    a: Side
    b: Side
    skips_steps: bool
    """Whether some inner size leaves half of a k-group empty. Skipping that takes more code."""
    k_tile: int
    """The most values of k in a k-tile. The ring holds two of the largest."""
    ring_bytes: int
    stage_bytes: int
    """The most for a stage of several k-tiles."""
    shared_bytes: int

    def __hash__(self) -> int:
        return hash((self.a, self.b))  # Hashing all that it holds would take as long as a launch.

    @property
    def staging_bytes(self) -> int:
        """For the transpose of a CTA tile, whose padding spreads the lanes over all banks."""
        return self.b.length * (self.a.length + 4) * np.dtype(self.mma.engine.stored).itemsize

    def can_mirror(self, blocks: int) -> bool:
        """Tell whether the ring holds the last stage of a CTA tile with so many blocks."""
        map_bytes = 8 * (self.a.length + self.b.length + 2 * blocks)
        return self.staging_bytes + map_bytes <= self.ring_bytes - _MIRRORS_BYTES


def has_tiles(target: Target) -> bool:
    """Tell whether one warp can do all the copying, and padding in double is cheap."""
    return target.has_tma and target.has_fast_float64


def tile_config(target: Target, dtype: np.dtype[Any], inner: Axis) -> TileConfig | None:
    if not has_tiles(target):
        return None
    is_shallow = inner.mean_size <= target.fitted.deepest_shallow
    skips_steps = any(-size % K_GROUP >= K_GROUP / 2 for size in inner.distinct)
    return _config(target, dtype, is_shallow, skips_steps)


@functools.cache
def _config(
    target: Target, dtype: np.dtype[Any], is_shallow: bool, skips_steps: bool
) -> TileConfig:
    fitted, mma = target.fitted, WarpTile(make_engine("mma", dtype, target), 2, 1)
    shape = (fitted.shallow_shapes if is_shallow else fitted.deep_shapes)[dtype.kind == "c"]
    down, across = shape.warps_down, shape.warps_across
    a = Side("a", down * shape.mmas_down * mma.rows, mma.rows, down)
    b = Side("b", across * shape.mmas_across * mma.columns, mma.columns, across)

    header_bytes = shape.stages * 16 * (target.warp + down * across + 1)  # commands and mbarriers
    room = (target.shared_bytes + _RESERVED_BYTES) // shape.resident - _RESERVED_BYTES
    ring_bytes = (room - header_bytes) // 128 * 128
    k_group_bytes = K_GROUP * (a.length + b.length) * mma.engine.value_bytes
    return TileConfig(
        target,
        shape,
        mma,
        a,
        b,
        skips_steps,
        k_tile=min(fitted.deepest_k_tile, ring_bytes // 2 // k_group_bytes * K_GROUP),
        ring_bytes=ring_bytes,
        stage_bytes=min(ring_bytes // 3, fitted.stage_bytes),
        shared_bytes=ring_bytes + header_bytes,
    )


def tile_kernel(config: TileConfig, *, mirrors: bool = False) -> Source:
    """With `mirrors`, its epilogue also stores each block's conjugate transpose.

    That needs `can_mirror`.
    """
    return _kernel(config, mirrors)


@functools.cache
def _kernel(config: TileConfig, mirrors: bool) -> Source:
    engine, target = config.mma.engine, config.target
    size = f"{config.a.length}x{config.b.length}" + "_mirrors" * mirrors
    return render(
        "spgemm/tiled/multiply", f"smm_spgemm_tiled_{engine.stored}_{size}_{digest(config)}",
        target, dtype=engine.summed, stored=real_type(engine.stored), config=config,
        threads=(config.a.warps * config.b.warps + 1) * target.warp,
        shared_bytes=config.shared_bytes, mirrors=mirrors,
        ring_bytes=config.ring_bytes - _MIRRORS_BYTES * mirrors,
    )  # fmt: skip
