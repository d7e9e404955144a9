"""The public products of block matrices, at once or through a plan."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from smm._core.checks import SMALLEST_SINGLE, check_eps, check_factor, check_scale, check_switch
from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.handles import with_handle
from smm._devices.device import Queue
from smm._matrix.block_array import check_same, operation
from smm._matrix.dense import DensePlan, has_dense, matmul_dense
from smm._matrix.matrix import BlockMatrix
from smm._matrix.operators import M, Matrix, check_planned, checked_pair
from smm._sparse.axis import Axis
from smm._sparse.elementwise import add, combine, filtered
from smm._sparse.likeness import are_equal
from smm._sparse.pattern import Pattern
from smm._sparse.triangle import Triangle, mirror_kernel
from smm._sparse.values import Values
from smm._spgemm.factors import Ops
from smm._spgemm.product import Product, multiply, triangle_for
from smm._stacks.problem import check_op


@operation
def matmul(
    A: M | Any,
    B: M | Any,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    op_a: str = "N",
    op_b: str = "N",
    hermitian: bool = False,
    eps: float = 0,
    keep_pattern: bool = False,
    stream: Any = None,
) -> M | Any:
    """Return `alpha * A @ B + beta * out`, in `out` if that is given. The bits are repeatable.

    One factor may be a dense array. Then the result and `out` are dense too.

    Args:
        out: Its pattern and values are replaced. It may be A or B. With beta 0 it is not read.
        op_a, op_b: "T" takes that factor's transpose, and "C" its conjugate transpose, in place.
        hermitian: Your word that the result is Hermitian. One triangle is computed, and mirrored.
        eps: Small products are skipped, and small blocks dropped. Every block of the result, kept
            or dropped, stays within 2 * eps of the exact one in Frobenius norm.
        keep_pattern: Compute exactly the blocks that `out` has, and drop none of them.
        stream: A GPU stream or its handle. By default, PyTorch's or CuPy's current one.
    """
    if has_dense(A, B):
        options = alpha, beta, out, stream
        for_sparse = {"eps": eps, "keep_pattern": keep_pattern, "hermitian": hermitian}
        return matmul_dense(A, B, op_a, op_b, *options, **for_sparse)
    update = checked_update(A, B, alpha, beta, out, eps, keep_pattern, op_a, op_b, hermitian)
    a, b, old = A._values, B._values, _values_of(out)
    given = old.pattern if old and update.keep_pattern else None
    with A._queue(stream) as queue:
        triangle = triangle_for(queue, a, b, update.ops, given) if update.hermitian else None
        is_final = update.beta == 0 and update.eps == 0
        method = partial(multiply, ops=update.ops, triangle=triangle, may_mirror=is_final)
        result = update.apply(queue, a, b, old, method, triangle=triangle)
        if triangle and given:
            check_symmetric(queue, "out", given, result.pattern)
            result = Values(given, result.data)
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
        if not isinstance(A, BlockMatrix):
            raise SmmTypeError(f"A is a {A._kind}, but the plan is for a BlockMatrix; plan again")
        product = self._product
        self._check_planned(A, B, product.patterns)
        update = checked_update(A, B, alpha, beta, out, 0, False, *product.ops)
        with A._queue(stream) as queue:
            if queue.is_capturing and out is not None and not out._values.data.is_replayed:
                _check_not_read(out, A, B, update.beta)
            old, triangle = _values_of(out), product.triangle
            if old and triangle and update.beta != 0:
                half = product.method.result  # On that very pattern, the sum needs no wait.
                if are_equal(queue, old.pattern, triangle.whole_of(queue, half)):
                    old = combine(queue, half, old)
            result = update.apply(queue, a, b, old, product, product.given, triangle)
        return returned(BlockMatrix(result), out)

    def __reduce__(self) -> Any:
        raise SmmTypeError(
            "a plan cannot be pickled or copied; call plan_matmul where it is needed"
        )

    def _check_planned(self, A: Matrix, B: Matrix, patterns: tuple[Pattern, Pattern]) -> None:
        if (A.device, A.dtype) != self._kind:
            device, dtype = self._kind
            raise SmmValueError(
                f"A is {A.dtype} on {A.device}, but the plan is for {dtype} on {device}; plan again"
            )
        for name, given, planned in zip("AB", (A, B), patterns, strict=True):
            check_planned(name, given._values.pattern, planned)


@operation
def plan_matmul(
    A: BlockMatrix, B: Any, *, op_a: str = "N", op_b: str = "N", hermitian: bool = False,
    pattern: BlockMatrix | None = None,
) -> MatmulPlan:  # fmt: skip
    """Find the pattern and the products of A @ B once, for many products with new values.

    Args:
        op_a, op_b, hermitian: As for `matmul`.
        pattern: A matrix of any dtype, whose blocks alone are computed. Its values are not read.
    """
    if has_dense(A, B):
        if pattern is not None:
            raise SmmValueError("a product with a dense array is dense; leave pattern out")
        if check_switch("hermitian", hermitian):
            raise SmmValueError(
                "hermitian is only for a product of two block matrices; leave it out"
            )
        dense = DensePlan(A, B, op_a, op_b)
        return with_handle(MatmulPlan(dense, (A.device, A.dtype)), dense.shape)
    ops, is_hermitian = checked_plan(A, B, op_a, op_b, hermitian, pattern)
    a, b, given = A._values, B._values, None if pattern is None else pattern._values.pattern
    with A._queue() as queue:
        triangle = triangle_for(queue, a, b, ops, given, keep=True) if is_hermitian else None
        wanted = triangle.part_of(queue, given) if triangle and given else given
        product = Product(queue, a, b, pattern=wanted, ops=ops, triangle=triangle, keep=True)
        result = product.method.result
        if triangle:
            result = triangle.whole_of(queue, result)
            queue.device.load(mirror_kernel(a.dtype)(queue.device.target))
        if triangle and given:
            check_symmetric(queue, "pattern", given, result)
    return with_handle(MatmulPlan(product, (A.device, A.dtype)), (result.elements,))


def check_symmetric(queue: Queue, name: str, given: Pattern, mirrored: Pattern) -> None:
    """Compare a pattern with what mirroring one of its triangles has made of it."""
    if not are_equal(queue, given, mirrored):
        raise SmmValueError(
            f"{name} has a block without its mirror image, so the result cannot be Hermitian on "
            f"exactly its blocks; pass {name} + {name}.H, or leave hermitian out"
        )


def _check_not_read(out: BlockMatrix, A: BlockMatrix, B: BlockMatrix, beta: complex) -> None:
    if beta != 0 or out is A or out is B:
        raise SmmValueError(
            "out gets new memory, so every replay of the graph would read its present values; "
            "take the returned matrix instead, or build it inside the capture"
        )


def checked_plan(
    A: Any, B: Any, op_a: Any, op_b: Any, hermitian: Any, pattern: Any
) -> tuple[Ops, bool]:
    """Check the arguments of `plan_matmul` for two block matrices. Return ops and `hermitian`."""
    ops, axes = _checked_ops(A, B, op_a, op_b)
    if pattern is not None:
        if not isinstance(pattern, Matrix) or pattern._kind != A._kind:
            raise SmmTypeError(f"pattern has type {type(pattern).__name__}; pass a {A._kind}")
        check_same("device", "A", A.device, "pattern", pattern.device)
        _check_axes(pattern._values.pattern, "pattern", ops, axes)
    return ops, _checked_hermitian(hermitian, ops, axes)


class Update(NamedTuple):
    """The checked options of a product."""

    alpha: complex
    beta: complex
    eps: float
    keep_pattern: bool
    hermitian: bool
    ops: Ops
    axes: tuple[Axis, Axis]
    """Of the result."""

    def apply(
        self,
        queue: Queue,
        a: Values,
        b: Values,
        old: Values | None,
        multiply: Callable[..., Values],
        pattern: Pattern | None = None,
        triangle: Triangle | None = None,
    ) -> Values:
        """Return alpha A @ B + beta old, by a function with the arguments of `multiply`.

        With a triangle, that function need compute no more, and the sum is mirrored.
        """
        alpha, beta, eps, keep_pattern, *_, axes = self
        if old and keep_pattern:
            pattern = triangle.part_of(queue, old.pattern) if triangle else old.pattern
        if alpha != 0:
            # The kernels take alpha in the dtype, where a tiny one would lose its digits.
            is_tiny = a.dtype.char in "fF" and abs(alpha) < SMALLEST_SINGLE
            first = SMALLEST_SINGLE if is_tiny else alpha
            result = multiply(queue, a, b, first, threshold_for(eps, alpha), pattern)
            if is_tiny:
                result = combine(queue, result.pattern, result, alpha / first)
        else:  # Neither A nor B is read.
            pattern = Pattern.empty(queue.device, *axes) if pattern is None else pattern
            result = Values.zeros(queue, pattern, a.dtype)
        if old and beta != 0:
            result = add(queue, result, beta, old)
        finish = triangle.mirrored if triangle else filtered
        return finish(queue, result, 0 if keep_pattern else eps)


def threshold_for(eps: float, alpha: complex) -> float:
    """Return `eps / abs(alpha)`, also where the modulus alone is too large for a float."""
    return eps / math.hypot(alpha.real, alpha.imag)


def checked_update(
    A: M, B: M, alpha: Any, beta: Any, out: Any, eps: Any = 0, keep_pattern: Any = False,
    op_a: Any = "N", op_b: Any = "N", hermitian: Any = False,
) -> Update:  # fmt: skip
    ops, axes = _checked_ops(A, B, op_a, op_b)
    options = checked_options(A.dtype, alpha, beta, out, eps, keep_pattern, check_factor)
    if out is not None:
        _check_axes(checked_pair(A, out, ("A", "out"))[1].pattern, "out", ops, axes)
    return Update(*options, _checked_hermitian(hermitian, ops, axes), ops, axes)


def checked_options(
    dtype: np.dtype[Any], alpha: Any, beta: Any, out: Any, eps: Any, keep_pattern: Any,
    check: Callable[..., complex] = check_scale,
) -> tuple[complex, complex, float, bool]:  # fmt: skip
    """Return alpha, beta, eps and keep_pattern, of a product or a contraction."""
    alpha, beta = check("alpha", alpha, dtype), check("beta", beta, dtype)
    if beta != 0 and out is None:
        raise SmmValueError(f"beta is {beta}, but there is no out to scale; pass out")
    if (is_kept := check_switch("keep_pattern", keep_pattern)) and out is None:
        raise SmmValueError("keep_pattern needs out, whose pattern it keeps")
    return alpha, beta, check_eps(eps), is_kept


def _checked_ops(A: Any, B: Any, op_a: Any, op_b: Any) -> tuple[Ops, tuple[Axis, Axis]]:
    """Check two factors, and return their ops and the axes of their product."""
    a, b = checked_pair(A, B)
    ops = Ops(check_op("op_a", op_a), check_op("op_b", op_b))
    if "C" in ops and a.dtype.kind != "c":
        ops = Ops(*(op.replace("C", "T") for op in ops))
    rows, inner = (a.pattern.rows, a.pattern.columns)[:: 1 if op_a == "N" else -1]
    depths, columns = (b.pattern.rows, b.pattern.columns)[:: 1 if op_b == "N" else -1]
    if not inner.matches(depths):
        inner.check_matches(depths, _sizes_of("A", op_a, 1), _sizes_of("B", op_b, 0))
    return ops, (rows, columns)


def _checked_hermitian(hermitian: Any, ops: Ops, axes: tuple[Axis, Axis]) -> bool:
    is_hermitian, (rows, columns) = check_switch("hermitian", hermitian), axes
    if is_hermitian and not rows.matches(columns):
        names = _sizes_of("A", ops.op_a, 0), _sizes_of("B", ops.op_b, 1)
        raise SmmValueError(
            "a Hermitian result has the same block sizes on both axes, but {} differ from {}; "
            "leave hermitian out".format(*names)
        )
    return is_hermitian


def _check_axes(pattern: Pattern, name: str, ops: Ops, axes: tuple[Axis, Axis]) -> None:
    pattern.rows.check_matches(axes[0], f"{name}.row_sizes", _sizes_of("A", ops.op_a, 0))
    pattern.columns.check_matches(axes[1], f"{name}.col_sizes", _sizes_of("B", ops.op_b, 1))


def _sizes_of(name: str, op: str, axis: int) -> str:
    """Return the attribute that has an axis of a factor with its op."""
    return f"{name}.{'row' if (op == 'N') == (axis == 0) else 'col'}_sizes"


def _values_of(out: Matrix | None) -> Values | None:
    return None if out is None else out._values


def returned(result: M, out: M | None) -> M:
    return result if out is None else out._become(result)
