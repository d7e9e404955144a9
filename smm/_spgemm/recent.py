"""The structures of the latest small products, whose symbolic phase takes longer than their sums.

Patterns never change, so a structure stays right. It must not refer to them: it goes when they do.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from smm._sparse.pattern import Pattern
from smm._spgemm.blockwise.tasks import TaskList
from smm._spgemm.factors import Factors

MOST_PRODUCTS = 16
MOST_SIZE = 2**16
"""A product's pairs of blocks, with its rows and columns. Each takes at most 50 bytes."""


@dataclass
class Recent:
    """A product that has been asked for. Most never come again, so its first call keeps nothing."""

    watchers: tuple[weakref.ref[Pattern], ...]
    structure: TaskList | Pattern | None = None


_products: dict[Hashable, Recent] = {}
"""The latest is last."""


def repeated(a: Pattern, b: Pattern, factors: Factors, is_rowwise: bool) -> Recent | None:
    """Note a product of two patterns, and return its record if it is small and not the first."""
    key = id(a), id(b), factors.ops, is_rowwise
    if recent := _products.pop(key, None):
        _products[key] = recent
    elif factors.rough_products < room(factors):
        drop = partial(_products.pop, key)  # Called before an id can be used again.
        _products[key] = Recent((weakref.ref(a, drop), weakref.ref(b, drop)))
        for old in list(_products)[:-MOST_PRODUCTS]:
            _products.pop(old, None)
    return recent


def room(factors: Factors) -> int:
    """Return the number of pairs, or of blocks, below which a structure may be kept."""
    return MOST_SIZE - len(factors.a.rows) - len(factors.b.columns)


def forget_products() -> None:
    """Have the next product do its whole symbolic phase, as a benchmark must."""
    _products.clear()
