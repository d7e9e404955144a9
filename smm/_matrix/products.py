"""The public products of block matrices, at once or through a plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from smm._core.checks import check_eps, check_factor, check_switch
from smm._core.errors import SmmTypeError, SmmValueError
from smm._devices.device import Queue
from smm._matrix.dense import DensePlan, has_dense, matmul_dense
from smm._matrix.matrix import BlockMatrix
from smm._matrix.operators import M, Matrix, checked_factors, checked_pair, operation
from smm._sparse.elementwise import add, filtered
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm.product import Product, multiply


@operation
def matmul(
    A: M | Any,
    B: M | Any,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    eps: float = 0,
    keep_pattern: bool = False,
    stream: Any = None,
) -> M | Any:
    """Return `alpha * A @ B + beta * out`, in `out` if that is given. The bits are repeatable.

    One factor may be a dense array. Then the result and `out` are dense too.

    Args:
        out: Its pattern and values are replaced. It may be A or B. With beta 0 it is not read.
        eps: Small products are skipped, and small blocks dropped. Every block of the result, kept
            or dropped, stays within 2 * eps of the exact one in Frobenius norm.
        keep_pattern: Compute exactly the blocks that `out` has, and drop none of them.
        stream: A GPU stream or its handle. By default, PyTorch's or CuPy's current one.
    """
    if has_dense(A, B):
        options = alpha, beta, out, stream
        return matmul_dense(A, B, "N", "N", *options, eps=eps, keep_pattern=keep_pattern)
    update = checked_update(A, B, alpha, beta, out, eps, keep_pattern)
    with A._queue(stream) as queue:
        result = update.apply(queue, A._values, B._values, _values_of(out), multiply)
    return returned(A._with(result), out)


class MatmulPlan:
    """The symbolic phase of a product, done once. Get one from `plan_matmul`."""

    def __init__(self, product: Product | DensePlan, kind: tuple[str, Any]) -> None:
        if not isinstance(product, Product | DensePlan):
            raise SmmTypeError("get a MatmulPlan from plan_matmul")
        self._product, self._kind = product, kind

    @operation
    def __call__(
        self,
        A: BlockMatrix,
        B: Any,
        *,
        alpha: complex = 1,
        beta: complex = 0,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Do as `matmul` does, for any matrices with the planned patterns, dtype and device."""
        if isinstance(self._product, DensePlan):
            return self._product(A, B, alpha, beta, out, stream)
        a, b = checked_pair(A, B)
        _check_plannable(A)
        if (A.device, A.dtype) != self._kind:
            device, dtype = self._kind
            raise SmmValueError(
                f"A is {A.dtype} on {A.device}, but the plan is for {dtype} on {device}; plan again"
            )
        factors = self._product.factors
        for name, given, planned in (("A", a, factors.a), ("B", b, factors.b)):
            if not planned.matches(given.pattern):
                raise SmmValueError(f"{name} has other blocks or sizes than planned; plan again")
        update = checked_update(A, B, alpha, beta, out)
        with A._queue(stream) as queue:
            if queue.is_capturing and out is not None and not out._values.data.is_replayed:
                _check_not_read(out, A, B, update.beta)
            result = update.apply(queue, a, b, _values_of(out), self._product)
        return returned(BlockMatrix(result), out)

    def __reduce__(self) -> Any:
        raise SmmTypeError(
            "a plan cannot be pickled or copied; call plan_matmul where it is needed"
        )


@operation
def plan_matmul(A: BlockMatrix, B: Any) -> MatmulPlan:
    """Find the pattern and the products of A @ B once, for many products with new values."""
    if has_dense(A, B):
        return MatmulPlan(DensePlan(A, B, "N", "N"), (A.device, A.dtype))
    a, b = checked_factors(A, B)
    _check_plannable(A)
    with A._queue() as queue:
        return MatmulPlan(Product(queue, a, b, keep=True), (A.device, A.dtype))


def _check_not_read(out: BlockMatrix, A: BlockMatrix, B: BlockMatrix, beta: complex) -> None:
    if beta != 0 or out is A or out is B:
        raise SmmValueError(
            "out gets new memory, so every replay of the graph would read its present values; "
            "take the returned matrix instead, or build it inside the capture"
        )


def _check_plannable(A: Any) -> None:
    if not isinstance(A, BlockMatrix):
        raise SmmTypeError(f"A has type {type(A).__name__}, which has no plans; use smm.matmul")


class Update(NamedTuple):
    """The checked options of a product."""

    alpha: complex
    beta: complex
    eps: float
    keep_pattern: bool

    def apply(
        self,
        queue: Queue,
        a: Values,
        b: Values,
        old: Values | None,
        multiply: Callable[..., Values],
    ) -> Values:
        """Return alpha A @ B + beta old, by a function with the arguments of `multiply`."""
        alpha, beta, eps, keep_pattern = self
        pattern = old.pattern if old and keep_pattern else None
        if alpha != 0:
            result = multiply(queue, a, b, alpha, eps / abs(alpha), pattern)
        else:  # Neither A nor B is read.
            if pattern is None:
                none = np.empty(0, np.int32)
                pattern = Pattern.from_host(
                    queue.device, a.pattern.rows, b.pattern.columns, none, none
                )
            result = Values.zeros(queue, pattern, a.dtype)
        if old and beta != 0:
            result = add(queue, result, beta, old)
        return result if keep_pattern else filtered(queue, result, eps)


def checked_update(
    A: M, B: M, alpha: Any, beta: Any, out: Any, eps: Any = 0, keep_pattern: Any = False
) -> Update:
    a, b = checked_factors(A, B)
    alpha, beta = check_factor("alpha", alpha, a.dtype), check_factor("beta", beta, a.dtype)
    if out is not None:
        _, old = checked_pair(A, out, ("A", "out"))
        old.pattern.rows.check_matches(a.pattern.rows, "out.row_sizes", "A.row_sizes")
        old.pattern.columns.check_matches(b.pattern.columns, "out.col_sizes", "B.col_sizes")
    elif beta != 0:
        raise SmmValueError(f"beta is {beta}, but there is no out to scale; pass out")
    update = Update(alpha, beta, check_eps(eps), check_switch("keep_pattern", keep_pattern))
    if update.keep_pattern and out is None:
        raise SmmValueError("keep_pattern needs out, whose pattern it keeps")
    return update


def _values_of(out: Matrix | None) -> Values | None:
    return None if out is None else out._values


def returned(result: M, out: M | None) -> M:
    return result if out is None else out._become(result)
