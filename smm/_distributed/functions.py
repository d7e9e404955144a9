"""The distributed forms of the public functions of two matrices."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from smm._core.errors import SmmTypeError
from smm._distributed.exchange import to_owners
from smm._distributed.product import multiply_rows
from smm._matrix import functions
from smm._matrix.dense import has_dense, matmul_dense
from smm._matrix.operators import Matrix, aligned
from smm._matrix.products import Update, check_symmetric, checked_update, returned
from smm._sparse.pattern import Pattern
from smm._sparse.triangle import Triangle
from smm._sparse.values import Values
from smm._spgemm.factors import Ops

if TYPE_CHECKING:
    from smm._distributed.matrix import DistributedMatrix


def matmul(
    A: Any, B: Any, *, alpha: Any = 1, beta: Any = 0, out: Any = None, op_a: Any = "N",
    op_b: Any = "N", stream: Any = None, **for_sparse: Any,
) -> Any:  # fmt: skip
    if has_dense(A, B):
        matrix: Any = A if isinstance(A, Matrix) else B
        if isinstance(out, Matrix):
            raise SmmTypeError(f"out is a {out._kind}, but the product is dense; pass an array")
        options = alpha, beta, out, stream, matrix._multiply_dense
        return matmul_dense(A, B, op_a, op_b, *options, **for_sparse)
    update = checked_update(A, B, alpha, beta, out, op_a=op_a, op_b=op_b, **for_sparse)
    left, right = placed_factors(A, B, update.ops)
    triangle = Triangle() if update.hermitian else None
    multiply = partial(multiply_rows, left._ranks, right.owners, triangle=triangle)
    return updated(update, left, right, out, stream, multiply, triangle)


def placed_factors(
    A: "DistributedMatrix", B: "DistributedMatrix", ops: Ops
) -> tuple["DistributedMatrix", "DistributedMatrix"]:
    """Return op(A), with its rows where those of the product are to be computed, and op(B)."""
    left, right = (
        x if op == "N" else x._transpose(conjugates=op == "C")
        for x, op in zip((A, B), ops, strict=True)
    )
    if not left._partition.links and left._values.pattern.rows.matches(right._values.pattern.rows):
        left = left._placed(left._partition.or_better(right._partition))
    return left, right


def updated(
    update: Update, left: "DistributedMatrix", right: "DistributedMatrix",
    out: "DistributedMatrix | None", stream: Any, multiply: Callable[..., Values],
    triangle: Triangle | None, pattern: Pattern | None = None,
) -> "DistributedMatrix":  # fmt: skip
    """Apply an update to placed factors, and return the result as `matmul` does."""
    is_read = update.keep_pattern or update.beta != 0
    old = out._values_in(left._partition) if out is not None and is_read else None
    with left._queue(stream) as queue:
        values = update.apply(queue, left._values, right._values, old, multiply, pattern, triangle)
    if triangle:  # The mirror images lie in other ranks' rows.
        values = to_owners(left._ranks, values, left.owners)
        if old and update.keep_pattern:
            with left._queue(stream) as queue:
                check_symmetric(queue, "out", old.pattern, values.pattern)
    result = left._with(values)
    if out is not None and out._partition.is_given:
        result = result._placed(out._partition)
    return returned(result, out)


def add(A: Any, B: Any, **factors: Any) -> Any:
    """Even a term that is not read has its say in where the sum lies."""
    x, y = aligned(A, B)
    return x._with(functions.add(x.local, y.local, **factors)._values)


def vdot(A: Any, B: Any) -> Any:
    x, y = aligned(A, B)
    return sum(x._ranks.collect(functions.vdot(x.local, y.local)))


def allclose(A: Any, B: Any, **tolerances: Any) -> bool:
    x, y = aligned(A, B)
    return all(x._ranks.collect(functions.allclose(x.local, y.local, **tolerances)))
