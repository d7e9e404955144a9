"""New patterns, found on the device: of a product, of a sum, and of a filtered matrix."""

from typing import Any, NamedTuple

import numpy as np

from smm._backends.teams import Teams
from smm._blocks.axis import check_block_count, starts_of
from smm._blocks.pattern import Pattern
from smm._blocks.values import Values
from smm._kernels.family import ceil_div

_WORDS_PER_SUMMARY = 32 * 32


class Factors(NamedTuple):
    """The patterns of A and B and, with a filter, their blocks' norms."""

    a: Pattern
    b: Pattern
    a_norms: Any = None
    b_norms: Any = None
    cut: float = 0.0
    """The products that are skipped for one block of the result add up to less than this."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.a.arguments, self.a_norms, *self.b.arguments, self.b_norms

    @property
    def rough_products(self) -> int:
        return len(self.a) * ceil_div(len(self.b), max(len(self.b.rows), 1))


def product_pattern(factors: Factors) -> Pattern:
    return _find("product", factors, factors.rough_products)


def union_pattern(a: Pattern, b: Pattern) -> Pattern:
    return a if a is b else _find("union", Factors(a, b), len(a) + len(b))


def filtered_pattern(values: Values, eps: float) -> Pattern:
    """Return the blocks whose norm is not below eps. That includes those with a NaN."""
    pattern = values.pattern
    return _find("filter", Factors(pattern, pattern, values.norms, None, eps), len(pattern))


def _find(source: str, factors: Factors, work: int) -> Pattern:
    backend, rows, columns = factors.a.backend, factors.a.rows, factors.b.columns
    summaries = ceil_div(len(columns), 32 * _WORDS_PER_SUMMARY)
    teams = Teams(backend, len(rows), work, scratch_bytes=4 * (1 + _WORDS_PER_SUMMARY) * summaries)
    masks = teams.scratch()

    def run(per_row: Any, *outputs: Any) -> None:
        halves = (
            backend.view(per_row, half * (len(rows) + 1), (len(rows) + 1,)) for half in (0, 1)
        )
        teams.run(
            "pattern", np.float64, *factors.arguments, factors.cut, rows.device_sizes,
            columns.device_sizes, masks, summaries, *halves, *outputs,
            source=source, filtered=factors.cut > 0,
        )  # fmt: skip

    # Each row's blocks, and then its elements, travel in one array.
    counts = backend.ordered((2, len(rows) + 1), np.int64)
    run(counts, None, None, None)
    starts = np.stack([starts_of(half[:-1]) for half in backend.download(counts)])
    blocks, elements = starts[:, -1].tolist()
    check_block_count(blocks)
    on_device = backend.upload(starts)
    arrays = [backend.ordered((blocks,), dtype) for dtype in (np.int32, np.int32, np.int64)]
    if blocks:
        run(on_device, *arrays)
    indptr = backend.view(on_device, 0, (len(rows) + 1,))
    pattern = Pattern(backend, rows, columns, starts[0], elements, indptr, *arrays)
    # The same atoms are still neighbours, unless A was too sparse to tell.
    pattern.row_order = factors.a.row_order if len(factors.a) > 2 * len(rows) else None
    return pattern
