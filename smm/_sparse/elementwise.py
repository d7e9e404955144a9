"""Sums, scaling and filtering, on checked operands."""

from types import SimpleNamespace

from smm._devices.device import Queue
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import filtered_pattern, union_pattern
from smm._sparse.values import Values


def combine(
    queue: Queue,
    pattern: Pattern,
    x: Values,
    alpha: complex = 1,
    y: Values | None = None,
    beta: complex = 1,
) -> Values:
    """Return the blocks of a pattern from alpha x + beta y."""
    result = Values.empty(queue, pattern, x.dtype)
    result.for_each_block(
        queue, "sparse/combine", x=_term(x, alpha, pattern), y=y and _term(y, beta, pattern)
    )
    return result


def add(queue: Queue, x: Values, beta: complex, y: Values) -> Values:
    """Return x + beta y."""
    return combine(queue, union_pattern(queue, x.pattern, y.pattern), x, 1, y, beta)


def filtered(queue: Queue, values: Values, eps: float) -> Values:
    if eps == 0:
        return values
    pattern = filtered_pattern(queue, values, eps)
    return values if len(pattern) == len(values.pattern) else combine(queue, pattern, values)


def _term(values: Values, factor: complex, result: Pattern) -> object:
    """Return a `Term` of sparse/combine.j2."""
    pattern = None if values.pattern is result else values.pattern
    return SimpleNamespace(pattern=pattern, data=values.data, factor=factor)
