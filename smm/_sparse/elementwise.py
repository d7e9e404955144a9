"""Whole operations on checked operands: products, sums and filtering."""

from typing import Any

import numpy as np

from smm._core.arrays import Operand
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Factors, filtered_pattern, product_pattern, union_pattern
from smm._sparse.values import Values, combine
from smm._spgemm.product import Multiplier

_DENSE_COLUMNS = 32


def prepare_product(
    a: Values, b: Values, cut: float = 0.0, pattern: Pattern | None = None, *, keep: bool = False
) -> Multiplier:
    """Run the symbolic phase, within a pattern if one is given. See `Factors` for `cut`."""
    factors = Factors(a.pattern, b.pattern)
    if cut > 0:
        factors = factors._replace(a_norms=a.norms, b_norms=b.norms, cut=cut)
    result = product_pattern(factors) if pattern is None else pattern
    return Multiplier(factors, result, a.dtype, keep)


def zero_product(a: Values, b: Values, pattern: Pattern | None = None) -> Values:
    """Return 0 * A @ B without reading either: zeros in a pattern, or else no blocks."""
    backend, none = a.pattern.backend, np.empty(0, np.int32)
    if pattern is None:
        pattern = Pattern.from_host(backend, a.pattern.rows, b.pattern.columns, none, none)
    return Values.zeros(pattern, a.dtype)


def add(x: Values, beta: complex, y: Values) -> Values:
    """Return x + beta y."""
    return combine(union_pattern(x.pattern, y.pattern), (1, x), (beta, y))


def filtered(values: Values, eps: float) -> Values:
    if eps == 0:
        return values
    pattern = filtered_pattern(values, eps)
    return values if len(pattern) == len(values.pattern) else combine(pattern, (1, values))


def times_dense(a: Values, dense: Operand, like: Any) -> Any:
    """Return A @ dense for a vector or a matrix on A's device, as a product with full blocks."""
    backend, inner = a.pattern.backend, a.pattern.columns
    whole, rest = divmod(dense.shape[1] if len(dense.shape) == 2 else 1, _DENSE_COLUMNS)
    columns = Axis(backend, np.array([_DENSE_COLUMNS] * whole + [rest] * bool(rest), np.int32))
    block_rows, indices = np.indices((len(inner), len(columns)), np.int32).reshape(2, -1)
    b = Values.from_dense(Pattern.from_host(backend, inner, columns, block_rows, indices), dense)
    product = prepare_product(a, b)(a, b, 1)
    return product.to_dense((a.pattern.rows.extent, *dense.shape[1:]), like)
