"""Kernels between a matrix and its tiles: how the work is split into patches, and their source.

A patch is a rectangle of the padded matrix that one thread block or CPU thread moves at once.
Along each axis it covers several whole tiles, or one piece of a tile that is too long for it.
"""

import functools
import math
from dataclasses import dataclass, replace

from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._devices.cpu import CACHE_LINE

GPU_THREADS = 256
GPU_RESIDENT_BLOCKS = 4
"""Registers are rationed so that a multiprocessor holds at least so many thread blocks."""
GPU_PATCH_BYTES = 16 * 1024
GPU_ROW_BYTES = 256
"""The width of a patch, and so the length of its runs in the matrix."""

CPU_PATCH_BYTES = 128 * 1024
"""At most. Two patches, one of them on its way, must fit in a core's second-level cache."""
CPU_ROW_BYTES = 2048
"""The most for the width of a patch."""
CPU_READ_BYTES = 256
"""Strips that lie side by side in the source are staged together, until they are this wide."""

_GPU_VECTOR_BYTES = 16
_SECTOR_BYTES = 32
_MOST_REQUESTS_AT_ONCE = 32
_CPU_HEIGHTS = (8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Tiling:
    """What a packing kernel is specialised for. The matrix's shape is not part of it."""

    rows: int
    columns: int
    itemsize: int
    transpose_inner: bool = False
    transpose_outer: bool = False

    def counts(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return how many tiles cover a matrix, down and across."""
        return ceil_div(shape[0], self.rows), ceil_div(shape[1], self.columns)

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of a matrix's tiles."""
        outer, inner = self.counts(shape), (self.rows, self.columns)
        return (
            *(outer[::-1] if self.transpose_outer else outer),
            *(inner[::-1] if self.transpose_inner else inner),
        )


@dataclass(frozen=True)
class Extent:
    """A patch along one axis: `tiles` tiles of `size` elements, and `piece` elements of each."""

    size: int
    piece: int
    tiles: int

    @classmethod
    def within(cls, most: int, size: int, itemsize: int) -> "Extent":
        """Return the longest extent of at most `most` elements, in pieces of about one length."""
        if size <= most:
            return cls(size, size, most // size)
        # Where tiles start at a sector, so do their pieces.
        step = math.gcd(size, _SECTOR_BYTES // itemsize)
        pieces = ceil_div(size // step, max(most // step, 1))
        return cls(size, ceil_div(size // step, pieces) * step, 1)

    @property
    def span(self) -> int:
        """The elements of a patch."""
        return self.tiles * self.piece

    @property
    def pieces(self) -> int:
        """The pieces of a tile."""
        return ceil_div(self.size, self.piece)

    def patches(self, tile_count: int) -> int:
        return ceil_div(tile_count, self.tiles) * self.pieces

    def starts_at_multiples_of(self, step: int) -> bool:
        """Tell whether every patch starts and ends at a multiple of `step` in the matrix."""
        return self.span % step == 0 and (self.pieces == 1 or self.size % step == 0)


@dataclass(frozen=True)
class Patch:
    """The shape of a kernel's patches."""

    tiling: Tiling
    down: Extent
    across: Extent

    @classmethod
    def within(cls, tiling: Tiling, most_bytes: int, most_row_bytes: int) -> "Patch":
        itemsize = tiling.itemsize
        across = Extent.within(most_row_bytes // itemsize, tiling.columns, itemsize)
        down = Extent.within(most_bytes // itemsize // across.span, tiling.rows, itemsize)
        return cls(tiling, down, across)

    @property
    def elements(self) -> int:
        return self.down.span * self.across.span

    @property
    def outer(self) -> tuple[Extent, Extent]:
        """The extents of the tiles' first two axes."""
        return (self.across, self.down) if self.tiling.transpose_outer else (self.down, self.across)

    @property
    def inner(self) -> tuple[Extent, Extent]:
        """The extents of the tiles' last two axes."""
        return (self.across, self.down) if self.tiling.transpose_inner else (self.down, self.across)

    @property
    def shortest_run(self) -> int:
        """The elements that lie side by side in the matrix or in the tiles, whichever is fewer."""
        lines, line = self.inner
        run = line.piece
        if line.pieces == 1:
            run *= lines.piece * (self.outer[1].tiles if lines.pieces == 1 else 1)
        return min(run, self.across.span)

    def counts(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return how many patches cover a matrix, down and across."""
        down, across = self.tiling.counts(shape)
        return self.down.patches(down), self.across.patches(across)


@functools.lru_cache(maxsize=1024)
def packing_kernel(tiling: Tiling, target: Target, *, unpacks: bool) -> tuple[Source, Patch]:
    """Render the kernel that packs a matrix into tiles, or the one that unpacks them."""
    name = (
        f"smm_{'unpack' if unpacks else 'pack'}_{tiling.rows}x{tiling.columns}"
        f"_b{8 * tiling.itemsize}{'_inner' * tiling.transpose_inner}"
        f"{'_outer' * tiling.transpose_outer}"
    )
    if 1 in (tiling.rows, tiling.columns):  # Such a tile is stored as its transpose is.
        tiling = replace(tiling, transpose_inner=False)
    build = _cpu_kernel if target.platform == "c" else _gpu_kernel
    return build(name, tiling, target, unpacks)


def transposing_lanes(rows: int, columns: int, itemsize: int, target: Target) -> int:
    """Return the side of the squares that a CPU transposes in its vector registers."""
    # Before AVX-512, no one instruction interleaves vectors of more than 16 bytes.
    vector_bytes = 64 if target.vector_bytes == 64 else 16
    most = 1 if itemsize == 16 else min(rows, columns, vector_bytes // itemsize)
    return 1 << (most.bit_length() - 1)


def _gpu_kernel(name: str, tiling: Tiling, target: Target, unpacks: bool) -> tuple[Source, Patch]:
    patch = Patch.within(tiling, GPU_PATCH_BYTES, GPU_ROW_BYTES)
    vector, line = _GPU_VECTOR_BYTES // tiling.itemsize, patch.inner[1]
    pitch = patch.across.span | 1
    source = render(
        "layout/pack_gpu", name, target, tiling=tiling, patch=patch, unpacks=unpacks, pitch=pitch,
        shared_bytes=patch.down.span * pitch * tiling.itemsize,
        threads=GPU_THREADS, resident_blocks=GPU_RESIDENT_BLOCKS,
        matrix_vector=vector if patch.across.starts_at_multiples_of(vector) else 1,
        tiles_vector=vector if math.gcd(line.size, line.piece) % vector == 0 else 1,
    )  # fmt: skip
    return source, patch


def _cpu_kernel(name: str, tiling: Tiling, target: Target, unpacks: bool) -> tuple[Source, Patch]:
    widths = ((height, min(CPU_ROW_BYTES, CPU_PATCH_BYTES // height)) for height in _CPU_HEIGHTS)
    patches = (Patch.within(tiling, height * width, width) for height, width in widths)
    patch = max(patches, key=lambda each: each.shortest_run)
    lanes = transposing_lanes(patch.down.piece, patch.across.piece, tiling.itemsize, target)
    # A strip is one step along the destination's first axis.
    in_patch = patch.down.tiles if unpacks else patch.outer[0].tiles
    strip_pitch = patch.elements // in_patch + CACHE_LINE // tiling.itemsize
    strips = 1
    if tiling.transpose_outer:
        step = tiling.rows * tiling.columns if unpacks else tiling.columns
        strips = min(ceil_div(CPU_READ_BYTES, step * tiling.itemsize), in_patch)
    requests = patch.down.piece * patch.across.piece * tiling.itemsize / (2 * CACHE_LINE)
    source = render(
        "layout/pack_cpu", name, target, tiling=tiling, patch=patch, unpacks=unpacks, lanes=lanes,
        strips=strips, strip_pitch=strip_pitch, shared_bytes=strips * strip_pitch * tiling.itemsize,
        requests=math.ceil(requests) if 1 <= requests <= _MOST_REQUESTS_AT_ONCE else 0,
    )  # fmt: skip
    return source, patch
