"""The CPU kernel: patches of c in vector registers, fed by broadcasts of a and vectors of b.

A block of c is split into *cache tiles*, one a task; a tile into *panels* of columns; and a panel
into *patches*, whose sums fit in the registers. The depth k is split into *k-tiles*.

A complex product runs as a real one: a row of b is 2n reals, and the real and the imaginary part
of a row of a each get a row of sums, which meet only when c is updated.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from smm._codegen.targets import Target
from smm._core.errors import UnfitError
from smm._core.integers import ceil_div, round_up, split_evenly
from smm._devices.cpu import CACHE_LINE
from smm._stacks.kernels.cpu import CpuConfig
from smm._stacks.kernels.family import Parameters, knob
from smm._stacks.problem import Problem

# Independent sums that keep two multiply-add units with a latency of four cycles busy.
_SUMS_IN_FLIGHT = 8
_LEVEL_1_BYTES = 32 * 1024
# An entry larger than this would push the one before it out of the second-level cache.
_MOST_PREFETCH_BYTES = 320 * 1024
_WHOLE_RUN = 0


class Span(NamedTuple):
    """Pieces of one size that lie side by side, from `start` up to `end`."""

    start: int
    end: int
    size: int


class Patches(NamedTuple):
    """Patches of one shape, stacked in a panel."""

    rows: Span
    chains: int
    """Sets of sums that take the steps of k in turn, where one set would wait on itself."""


class Panels(NamedTuple):
    """Panels of one width."""

    vectors: Span
    patches: tuple[Patches, ...]


class Prefetch(NamedTuple):
    """Each iteration of a patch's loop requests so many places of a block, `stride` bytes apart."""

    requests: int
    stride: int
    locality: int


@dataclass(frozen=True)
class VectorConfig(CpuConfig):
    """Rows, columns and depths count elements; lanes and strides count reals."""

    lanes: int
    vector_bytes: int
    tile_rows: int
    tile_columns: int
    column_tiles: int
    vectors: int
    overlap: int
    """The lanes that a row's last vector shares with the one before, to end where the row does."""
    panels: tuple[Panels, ...]
    depth: int
    unroll: int
    batch: int
    """The entries that a patch takes before its sums leave the registers; 0 for a whole run."""
    packed_a_stride: int
    """0 if a is read in place."""
    packed_b_reals: int
    """0 if b is read in place."""
    distance: int
    """How many entries ahead blocks are prefetched; 0 for not at all."""
    prefetches: tuple[Prefetch, ...]
    """For a and b."""


@dataclass(frozen=True)
class Vector(Parameters):
    """Sizes are upper bounds, so that a setting carries over to other shapes."""

    family = "vector"

    vector_bytes: int = knob(16, 32, 64)
    vectors: int = knob(1, 2, 3, 4, 5, 6, 8)
    """The width of a patch. It is as tall as the registers allow."""
    tile: int = knob(64, 96, 128, 192, 256, 384)
    """The rows and the columns of a tile."""
    depth: int = knob(64, 128, 192, 256, 512)
    unroll: int = knob(1, 2, 4, 8)
    """Steps of k in one iteration of a patch's loop."""
    batch: int = knob(1, 2, 4, 8)
    pack: bool = knob(False, True)
    """Whether to copy each panel of b, and a large a, into the order in which they are read."""
    prefetch_bytes: int = knob(0, 1024, 2048, 4096, 8192, 16384)
    """How far ahead in the stack to prefetch, rounded up to whole batches."""

    def config(self, problem: Problem, target: Target) -> VectorConfig:
        if target.platform != "c":
            raise UnfitError("the kernel is written in C")
        m, n, k = problem.triplet
        reals = 2 if problem.is_complex else 1
        real_bytes = problem.itemsize // reals
        widest = min(self.vector_bytes, target.vector_bytes) // real_bytes
        lanes = min(widest, 1 << (n * reals).bit_length() - 1)

        row_tiles, rows = split_evenly(m, self.tile)
        column_tiles, columns = split_evenly(n, self.tile)
        if column_tiles > 1:
            columns = round_up(columns, lanes // reals)
        tiles, vectors = row_tiles * column_tiles, ceil_div(columns * reals, lanes)
        k_tiles, depth = split_evenly(k, self.depth)
        unroll = min(self.unroll, depth)
        panels = tuple(
            Panels(span, _patches(rows, span.size, reals, unroll, target))
            for span in _spans(vectors, self.vectors)
        )
        patches = sum(_count(p.vectors) * _count(q.rows) for p in panels for q in p.patches)

        a_bytes, b_bytes = m * k * problem.itemsize, k * n * problem.itemsize
        is_whole = tiles == k_tiles == 1
        a_is_scattered = not is_whole or (problem.op_a != "N" and a_bytes > _LEVEL_1_BYTES)
        packs_a = self.pack and a_is_scattered and vectors > 2 * self.vectors
        # An odd number of cache lines spreads the rows over all sets of the cache.
        a_lines = ceil_div(depth * problem.itemsize, CACHE_LINE) | 1
        packed_a_stride = a_lines * CACHE_LINE // real_bytes if packs_a else 0
        packed_b_reals = depth * panels[0].vectors.size * lanes if self.pack else 0

        batch = 1 if self.pack or k_tiles > 1 else _WHOLE_RUN if patches == 1 else self.batch
        distance = 0
        prefetches: tuple[Prefetch, ...] = ()
        if self.prefetch_bytes and tiles == 1 and a_bytes + b_bytes <= _MOST_PREFETCH_BYTES:
            distance = round_up(ceil_div(self.prefetch_bytes, a_bytes + b_bytes), batch or 1)
            iterations = patches * k_tiles * (depth // unroll)
            locality = 3 if 2 * (a_bytes + b_bytes) <= _LEVEL_1_BYTES else 2
            sizes = a_bytes, b_bytes, m * n * problem.itemsize
            prefetches = tuple(_prefetch(size, iterations, locality) for size in sizes)

        sum_bytes = rows * reals * vectors * lanes * real_bytes
        packed_bytes = (packed_b_reals + rows * packed_a_stride) * real_bytes
        return VectorConfig(
            cache_tiles=tiles,
            partial_bytes=sum_bytes,
            workspace_bytes=CACHE_LINE + sum_bytes + packed_bytes,
            lanes=lanes,
            vector_bytes=lanes * real_bytes,
            tile_rows=rows,
            tile_columns=columns,
            column_tiles=column_tiles,
            vectors=vectors,
            overlap=vectors * lanes - columns * reals,
            panels=panels,
            depth=depth,
            unroll=unroll,
            batch=batch,
            packed_a_stride=packed_a_stride,
            packed_b_reals=packed_b_reals,
            distance=distance,
            prefetches=prefetches,
        )

    @classmethod
    def guesses(cls, problem: Problem, target: Target) -> Sequence[Self]:
        if target.platform != "c":
            return []
        _, n, k = problem.triplet
        plain = cls(
            vector_bytes=target.vector_bytes,
            vectors=1,
            tile=192,
            depth=192,
            unroll=4,
            batch=4 if k <= 8 else 2 if k <= 16 else 1,
            pack=False,
            prefetch_bytes=4096,
        )
        widths = (dataclasses.replace(plain, vectors=vectors) for vectors in (1, 2, 3, 4, 5, 6))
        configs = {p.config(problem, target): p for p in widths}
        ranked = sorted(configs, key=lambda config: _cycles(config, problem))
        best, *others = (configs[config] for config in ranked[:3])

        reuse = sum(_count(patches.rows) for patches in ranked[0].panels[0].patches)
        b_is_large = k * n * problem.itemsize >= _LEVEL_1_BYTES
        pack = reuse > 1 if problem.op_b != "N" else reuse > 4 and b_is_large
        return [
            *(dataclasses.replace(guess, pack=pack) for guess in (best, *others)),
            dataclasses.replace(best, pack=not pack),
        ]


def _spans(total: int, most: int) -> tuple[Span, ...]:
    """Split `total` into the fewest pieces of at most `most`, which differ by one at most."""
    pieces, size = split_evenly(total, most)
    middle = size * (total - pieces * (size - 1))
    spans = Span(0, middle, size), Span(middle, total, size - 1)
    return spans if middle < total else spans[:1]


def _count(span: Span) -> int:
    return (span.end - span.start) // span.size


def _patches(rows: int, width: int, reals: int, unroll: int, target: Target) -> tuple[Patches, ...]:
    """Split a panel into patches as tall as the registers allow."""
    # Beside the sums, a step holds its shorter operand whole and one piece of the other. The
    # narrowest processors may lack a fused multiply-add, and then need a place for the product.
    registers = target.vector_registers - (2 if target.vector_bytes == 16 else 1)
    tallest = max((registers - width) // width, registers // (width + 1)) // reals
    if not tallest:
        raise UnfitError("one row of a patch does not fit in the registers")
    return tuple(
        Patches(span, max(1, min(unroll, _SUMS_IN_FLIGHT // (span.size * reals * width))))
        for span in _spans(rows, tallest)
    )


def _prefetch(size: int, iterations: int, locality: int) -> Prefetch:
    """Spread requests for each line of a block, however aligned, evenly over the iterations."""
    count = ceil_div(ceil_div(size, CACHE_LINE) + 1, iterations)
    return Prefetch(count, ceil_div(size - 1, count * iterations - 1), locality)


def _cycles(config: VectorConfig, problem: Problem) -> float:
    """Estimate a tile's time for one step of k, at two multiply-adds or two loads a cycle."""
    total = 0.0
    for panels in config.panels:
        for patches in panels.patches:
            rows, width = patches.rows.size * (2 if problem.is_complex else 1), panels.vectors.size
            loads = rows + 1.5 * width  # Vectors often straddle two cache lines.
            slots = max(rows * width, loads, _SUMS_IN_FLIGHT / patches.chains) + loads / 4
            total += _count(panels.vectors) * _count(patches.rows) * slots / 2
    return total
