"""Element-wise operations and filtering, on checked operands. Equal patterns take the flat way."""

from typing import Any

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse import flat
from smm._sparse.likeness import are_equal
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import filtered_pattern, union_pattern
from smm._sparse.values import Values

_BLOCKS_AT_ONCE = 64


def combine(
    queue: Queue, pattern: Pattern, x: Values, alpha: complex = 1, y: Values | None = None,
    beta: complex = 1, *, operation: str = "", dtype: np.dtype[Any] | None = None,
) -> Values:  # fmt: skip
    """Return the blocks of a pattern from alpha x + beta y, or from another operation.

    A block that an operand lacks counts as zero. See sparse/combine.j2.
    """
    other = y.data if y else None
    if x.pattern is pattern and (y is None or y.pattern is pattern):
        data = flat.combine(queue, x.data, alpha, other, beta, operation=operation, dtype=dtype)
        return Values(pattern, data)
    result = Values.empty(queue, pattern, x.dtype if dtype is None else dtype)
    walk = over_blocks(pattern, x, y)
    flat.fill(queue, result.data, x.data, alpha, other, beta, operation, 0, **walk)
    return result


def add(
    queue: Queue, x: Values, beta: complex, y: Values, *, alpha: complex = 1, **options: Any
) -> Values:
    """Return alpha x + beta y on the blocks of either, given the options of `combine`."""
    y = beside(queue, x, y)
    return combine(queue, blocks_of_either(queue, x, y), x, alpha, y, beta, **options)


def multiply(queue: Queue, x: Values, y: Values) -> Values:
    """Return the products of the elements, on the blocks that both have."""
    y = beside(queue, x, y)
    return combine(queue, common_pattern(queue, x.pattern, y.pattern), x, 1, y, operation="product")


def restricted(queue: Queue, x: Values, pattern: Pattern) -> Values:
    """Return values on exactly the blocks of a pattern."""
    if are_equal(queue, x.pattern, pattern):
        return unchanged(queue, Values(pattern, x.data))
    return combine(queue, pattern, x)


def weighted(
    queue: Queue, x: Values, rows: Array | None, columns: Array | None, dtype: np.dtype[Any]
) -> Values:
    """Scale each row and each column. The factors have the kind of the dtype, in double."""
    result, walk = Values.empty(queue, x.pattern, dtype), over_blocks(x.pattern, x, None)
    walk |= {"row_factors": rows, "column_factors": columns}
    flat.fill(queue, result.data, x.data, 1, None, 1, "weighted", 0, **walk)
    return result


def filtered(queue: Queue, values: Values, eps: float) -> Values:
    if eps == 0:
        return values
    pattern = filtered_pattern(queue, values, eps)
    return values if len(pattern) == len(values.pattern) else combine(queue, pattern, values)


def unchanged(queue: Queue, values: Values) -> Values:
    """Return values as the result of an operation, which must not follow a graph's replays."""
    return combine(queue, values.pattern, values) if values.data.is_replayed else values


def beside(queue: Queue, x: Values, y: Values) -> Values:
    """Return y, with the very pattern of x if it has an equal one."""
    if x.pattern is y.pattern or not are_equal(queue, x.pattern, y.pattern):
        return y
    return Values(x.pattern, y.data)


def blocks_of_either(queue: Queue, x: Values, y: Values) -> Pattern:
    """An operand's own pattern serves if it has them all, with all that is known of it."""
    if x.pattern is y.pattern:
        return x.pattern
    return _known(union_pattern(queue, x.pattern, y.pattern), x.pattern, y.pattern)


def common_pattern(queue: Queue, a: Pattern, b: Pattern) -> Pattern:
    """Return the blocks that two patterns both have."""
    if a is b:
        return a
    fewer, more = sorted((a, b), key=len)
    marks = queue.empty(blocks := len(fewer), np.float64)
    parallel_for(
        queue, team_kernel("sparse/find_blocks"), ceil_div(blocks, _BLOCKS_AT_ONCE), blocks,
        a=fewer, b=more, blocks=blocks, piece=_BLOCKS_AT_ONCE, marks=marks,
    )  # fmt: skip
    return _known(filtered_pattern(queue, Values(fewer, marks, marks), 1), fewer)


def over_blocks(pattern: Pattern, x: Values, y: Values | None) -> dict[str, Any]:
    """Return the arguments with which the kernels of `flat` walk over a pattern."""
    return {
        "pattern": pattern,
        "blocks": len(pattern),
        "x_pattern": None if x.pattern is pattern else x.pattern,
        "y_pattern": None if y is None or y.pattern is pattern else y.pattern,
    }


def _known(new: Pattern, *olds: Pattern) -> Pattern:
    """Of patterns that lie within one another, those with as many blocks are equal."""
    return next((old for old in olds if len(old) == len(new)), new)
