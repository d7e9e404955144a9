"""How blocks of many modes become the matrices of tasks, and which way is the cheapest.

A block is a row of matrices if its modes are: some that tasks loop over, then those of the matrix's
rows, then those of its columns. Ops and the order of the operands make up for transposed matrices.
Any other block is permuted. Only modes with a size above 1 are considered here.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from smm._tensor.subscripts import Subscripts, among, besides

_TILE = 64
_LOAD, _AREA = 0.2, 0.05
"""What a task pays for an element that it loads for a tile, and for one of its block of c."""


class Prices(NamedTuple):
    """In the time that it takes to permute one element."""

    task: int
    """To plan it, and to start it."""
    permutation: int


CPU_PRICES, GPU_PRICES = Prices(60, 50_000), Prices(1500, 1_000_000)


class Layout(NamedTuple):
    loops: str
    rows: str
    """From A. In the product they are the columns if it `is_swapped`."""
    columns: str
    summed: str
    orders: Subscripts
    """Of the modes of each block, while it is multiplied."""
    is_copied: tuple[bool, ...]
    is_swapped: bool
    op_a: str
    op_b: str

    def cost(self, extents: Mapping[str, float], pairs: int, prices: Prices) -> float:
        """Leave out the permutations, and the arithmetic, which is the same for all."""
        groups = self.loops, self.rows, self.columns, self.summed
        loops, m, n, k = (math.prod(map(extents.__getitem__, group)) for group in groups)
        loads = k * (m * max(n / _TILE, 1) + n * max(m / _TILE, 1))
        return pairs * loops * (prices.task + _LOAD * loads + _AREA * m * n)


def cheapest(
    layouts: Sequence[Layout], extents: Mapping[str, float], pairs: int, elements: Sequence[int],
    prices: Prices,
) -> Layout:  # fmt: skip
    """Choose, given the mean extent of each mode, and the elements of A, B and the result."""
    best, least = layouts[0], math.inf
    copies = [each + prices.permutation for each in elements]
    for layout in layouts:
        cost: float = sum(itertools.compress(copies, layout.is_copied))
        if cost < least and (cost := cost + layout.cost(extents, pairs, prices)) < least:
            best, least = layout, cost
    return best


@functools.lru_cache(maxsize=1024)
def layouts_of(modes: Subscripts, conj_a: bool, conj_b: bool) -> tuple[Layout, ...]:
    """Return for each choice of the tensors to copy the layout with the fewest loops."""
    choices = itertools.product((False, True), repeat=3)
    found = [_layout(modes, is_copied, conj_a, conj_b) for is_copied in choices]
    if found[0] and not found[0].loops:  # Nothing beats blocks that are matrices as they lie.
        del found[1:]
    return tuple(layout for layout in found if layout)


def _layout(
    modes: Subscripts, is_copied: tuple[bool, ...], conj_a: bool, conj_b: bool
) -> Layout | None:
    kept = [each for each, copied in zip(modes, is_copied, strict=True) if not copied]
    loops = _loops(modes, kept)

    def group(first: str, second: str) -> str:
        """The modes that two tensors share take the order of one that is kept."""
        leader, other = (second, first) if second in kept else (first, second)
        return besides(among(leader, other), loops)

    rows, columns, summed = (
        group(modes.a, modes.c),
        group(modes.b, modes.c),
        group(modes.a, modes.b),
    )
    is_swapped = not (is_copied[2] or modes.c.endswith(rows + columns))
    usual = rows + summed, summed + columns, rows + columns
    turned = summed + rows, columns + summed, columns + rows
    plain, transposed = (turned, usual) if is_swapped else (usual, turned)
    orders = [
        among(loops, own) + tail if copied else own
        for own, tail, copied in zip(modes, plain, is_copied, strict=True)
    ]
    ops = []
    for x, conjugates in enumerate((conj_a, conj_b)):
        if conjugates and not is_copied[x]:  # No op conjugates without transposing.
            if not orders[x].endswith(transposed[x]):
                return None
            ops.append("C")
        else:
            ops.append("N" if orders[x].endswith(plain[x]) else "T")
    return Layout(loops, rows, columns, summed, Subscripts(*orders), is_copied, is_swapped, *ops)


def _loops(modes: Subscripts, kept: list[str]) -> str:
    """Return the fewest modes to loop over, so that some tensors can stay. Summed ones are last."""
    loops, before = set(modes.a) & set(modes.b) & set(modes.c), -1
    while len(loops) > before:
        before = len(loops)
        tails = [_matrix_in(each, modes, loops) for each in kept]
        for each, tail in zip(kept, tails, strict=True):
            loops.update(each.removesuffix(tail))
        for one, other in itertools.combinations(tails, 2):
            first, second = among(one, other), among(other, one)
            while not second.endswith(first):
                loops.add(first[0])
                first = first[1:]
    return among(modes.c + besides(modes.a, modes.c), "".join(loops))


def _matrix_in(order: str, modes: Subscripts, loops: set[str]) -> str:
    """Return the longest end of a block's modes that is one group of rows and one of columns."""
    free = itertools.takewhile(lambda mode: mode not in loops, reversed(order))
    groups = itertools.groupby(free, lambda mode: [mode in each for each in modes])
    return "".join("".join(group) for _, group in itertools.islice(groups, 2))[::-1]
