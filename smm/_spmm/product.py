"""The one way to a product of a block matrix and a dense array, on either side and with any ops.

The kernels know only op(A) times row-major columns. For the other forms a dense array is
rearranged before or after them, which costs little beside the product.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spmm.cpu import CpuProduct
from smm._spmm.gpu import GpuProduct
from smm._spmm.rows import rows_of
from smm._stacks.scaling import scale

DenseLaunch = Callable[[Queue, Array, Array, Array, complex, complex], None]
"""Starts y = alpha op(A) x + beta y, given A's data, x, y, alpha and beta."""

_KEPT_PRODUCTS = 16
_TILE_ELEMENTS, _TILE_SIDE = 512, 32

_products: WeakKeyDictionary[Pattern, dict[Any, DenseLaunch]] = WeakKeyDictionary()


class Move(NamedTuple):
    """What rearranges a dense array."""

    transposes: bool = False
    conjugates: bool = False


class Form(NamedTuple):
    """A product as the kernels see it: y = after(op(A) before(x)), over n columns."""

    op: str
    n: int
    before: Move
    after: Move


def form_of(
    is_left: bool, op_matrix: str, op_dense: str, n: int, matrix: np.dtype[Any],
    dense: np.dtype[Any],
) -> Form:  # fmt: skip
    """Return the form for a dense array that stands left or right of the matrix."""
    if matrix.kind != "c" and op_matrix == "C":
        op_matrix = "T"
    transposes, conjugates = op_dense != "N", op_dense == "C" and dense.kind == "c"
    if not is_left:
        return Form(op_matrix, n, Move(transposes and n > 1, conjugates), Move())
    is_adjoint = op_matrix == "C"  # x A = (A^T x^T)^T, and x A^H = (A x^H)^H.
    before = Move(not transposes and n > 1, conjugates != is_adjoint)
    return Form("T" if op_matrix == "N" else "N", n, before, Move(n > 1, is_adjoint))


def multiply_dense(
    queue: Queue, a: Values, x: Array, y: Array, form: Form, alpha: complex = 1, beta: complex = 0
) -> None:
    """Start y = alpha times the product + beta y. A real matrix may meet complex arrays."""
    if not (a.data.nbytes and x.nbytes and alpha):
        if beta != 1:
            scale(queue, y, beta)
        return
    (op, n, before, after), sums, factors = form, y, (alpha, beta)
    if any(before):
        given, x = x, queue.scratch(x.shape, x.dtype)
        rearrange(queue, given, x, (math.prod(x.shape) // n, n), before)
    is_mixed = x.dtype != a.data.dtype
    if any(after) or (is_mixed and (alpha.imag or beta.imag)):
        sums, factors = queue.scratch(y.shape, y.dtype), (1, 0)
    if is_mixed:  # The real and imaginary parts are columns of their own.
        x, reals = (Array(v.owner, v.pointer, (*v.shape, 2), a.dtype, v.nbytes) for v in (x, sums))
        product = _product(queue, a, op, 2 * n, x.pointer)
        product(queue, a.data, x, reals, factors[0].real, factors[1].real)
    else:
        _product(queue, a, op, n, x.pointer)(queue, a.data, x, sums, *factors)
    if sums is not y:
        m = math.prod(y.shape) // n
        rearrange(queue, sums, y, (n, m) if after.transposes else (m, n), after, alpha, beta)


def _product(queue: Queue, a: Values, op: str, n: int, address: int) -> DenseLaunch:
    """Return the product for n columns at an address. It is made on first use."""
    dtype = a.data.dtype
    has_pairs = not (n % 2 or address % (2 * dtype.itemsize) or dtype.kind == "c")
    if (known := _products.get(a.pattern)) is None:
        known = _products.setdefault(a.pattern, {})
    if not (product := known.get(key := (dtype, op, n, has_pairs))):
        if len(known) >= _KEPT_PRODUCTS:
            known.clear()
        if queue.device.is_host:
            product = known[key] = CpuProduct(queue, rows_of(queue, a.pattern, op), dtype, op, n)
        else:
            product = known[key] = GpuProduct(queue, a.pattern, dtype, op, n, has_pairs)
    return product


def rearrange(
    queue: Queue, x: Array, y: Array, shape: tuple[int, int], move: Move, alpha: complex = 1,
    beta: complex = 0,
) -> None:  # fmt: skip
    """Start y = alpha move(x) + beta y, where y counts as having a shape."""
    rows, columns = shape
    tile_columns = min(columns, max(_TILE_SIDE, _TILE_ELEMENTS // rows))
    tile_rows = _TILE_ELEMENTS // tile_columns
    parallel_for(
        queue, team_kernel("spmm/rearrange", x.dtype),
        ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns), rows * columns, x=x, y=y,
        rows=rows, columns=columns, tile_rows=tile_rows, tile_columns=tile_columns, alpha=alpha,
        beta=beta, **move._asdict(),
    )  # fmt: skip
