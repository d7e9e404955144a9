"""The public products of block matrices, at once or through a plan."""

from typing import Any

from smm._core.checks import check_eps, check_factor, check_switch
from smm._core.errors import SmmTypeError, SmmValueError
from smm._matrix.matrix import BlockMatrix
from smm._matrix.operators import M, checked_factors, checked_pair, operation
from smm._sparse import elementwise as algebra
from smm._sparse.values import Values
from smm._spgemm.product import Multiplier


@operation
def matmul(
    A: M,
    B: M,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: M | None = None,
    eps: float = 0,
    keep_pattern: bool = False,
) -> M:
    """Return `alpha * A @ B + beta * out`, in `out` if that is given. The bits are repeatable.

    Args:
        out: Its pattern and values are replaced. It may be A or B. With beta 0 it is not read.
        eps: Small products are skipped, and small blocks dropped. Every block of the result, kept
            or dropped, stays within 2 * eps of the exact one in Frobenius norm.
        keep_pattern: Compute exactly the blocks that `out` has, and drop none of them.
    """
    a, b = checked_factors(A, B)
    alpha, beta = _checked_update(A, B, alpha, beta, out)
    eps, keep_pattern = check_eps(eps), check_switch("keep_pattern", keep_pattern)
    if keep_pattern and out is None:
        raise SmmValueError("keep_pattern needs out, whose pattern it keeps")
    left = A._left_of(B)
    old = left._values_of(out) if out is not None and (keep_pattern or beta != 0) else None
    pattern = old.pattern if old and keep_pattern else None
    if alpha == 0:
        product = algebra.zero_product(a, b, pattern)
    else:
        product = left._product(B, alpha, eps / abs(alpha), pattern)
    result = _added(product, beta, old)
    return _returned(left._with(result if keep_pattern else algebra.filtered(result, eps)), out)


class MatmulPlan:
    """The symbolic phase of a product, done once. Get one from `plan_matmul`."""

    def __init__(self, multiplier: Multiplier, kind: tuple[str, Any]) -> None:
        if not isinstance(multiplier, Multiplier):
            raise SmmTypeError("get a MatmulPlan from plan_matmul")
        self._multiplier, self._kind = multiplier, kind

    @operation
    def __call__(
        self,
        A: BlockMatrix,
        B: BlockMatrix,
        *,
        alpha: complex = 1,
        beta: complex = 0,
        out: BlockMatrix | None = None,
    ) -> BlockMatrix:
        """Do as `matmul` does, for any matrices with the planned patterns, dtype and device."""
        a, b = checked_pair(A, B)
        _check_undistributed(A)
        if (A.device, A.dtype) != self._kind:
            device, dtype = self._kind
            raise SmmValueError(
                f"A is {A.dtype} on {A.device}, but the plan is for {dtype} on {device}; plan again"
            )
        factors = self._multiplier.factors
        for name, given, planned in (("A", a, factors.a), ("B", b, factors.b)):
            if not planned.matches(given.pattern):
                raise SmmValueError(f"{name} has other blocks or sizes than planned; plan again")
        alpha, beta = _checked_update(A, B, alpha, beta, out)
        product = algebra.zero_product(a, b) if alpha == 0 else self._multiplier(a, b, alpha)
        old = None if out is None else out._values
        return _returned(BlockMatrix(_added(product, beta, old)), out)

    def __reduce__(self) -> Any:
        raise SmmTypeError(
            "a plan cannot be pickled or copied; call plan_matmul where it is needed"
        )


@operation
def plan_matmul(A: BlockMatrix, B: BlockMatrix) -> MatmulPlan:
    """Find the pattern and the products of A @ B once, for many products with new values."""
    a, b = checked_factors(A, B)
    _check_undistributed(A)
    return MatmulPlan(algebra.prepare_product(a, b, keep=True), (A.device, A.dtype))


def _check_undistributed(A: Any) -> None:
    if not isinstance(A, BlockMatrix):
        raise SmmTypeError(f"A has type {type(A).__name__}, which has no plans; use smm.matmul")


def _checked_update(A: M, B: M, alpha: Any, beta: Any, out: Any) -> tuple[complex, complex]:
    alpha, beta = check_factor("alpha", alpha, A.dtype), check_factor("beta", beta, A.dtype)
    if out is None:
        if beta != 0:
            raise SmmValueError(f"beta is {beta}, but there is no out to scale; pass out")
        return alpha, beta
    a, old = checked_pair(A, out, ("A", "out"))
    old.pattern.rows.check_matches(a.pattern.rows, "out.row_sizes", "A.row_sizes")
    old.pattern.columns.check_matches(B._values.pattern.columns, "out.col_sizes", "B.col_sizes")
    return alpha, beta


def _added(product: Values, beta: complex, old: Values | None) -> Values:
    return product if beta == 0 or old is None else algebra.add(product, beta, old)


def _returned(result: M, out: M | None) -> M:
    return result if out is None else out._become(result)
