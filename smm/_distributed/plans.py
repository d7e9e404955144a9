"""Planned products of distributed matrices."""

from typing import TYPE_CHECKING, Any

from smm._core.errors import SmmTypeError
from smm._distributed.calls import Collective
from smm._distributed.exchange import pattern_on
from smm._distributed.functions import placed_factors, updated
from smm._distributed.partition import Partition
from smm._distributed.product import RowProduct
from smm._matrix.block_array import operation
from smm._matrix.dense import has_dense
from smm._matrix.operators import checked_pair
from smm._matrix.products import (
    MatmulPlan,
    check_symmetric,
    checked_plan,
    checked_update,
    plan_matmul,
)
from smm._sparse.triangle import Triangle

if TYPE_CHECKING:
    from smm._distributed.matrix import DistributedMatrix


class DistributedPlan(Collective, MatmulPlan):
    """It keeps the route of B's blocks, and the symbolic phase of each rank's rows."""

    _noun = "plan"

    def __init__(self, A: Any, B: Any, op_a: Any, op_b: Any, hermitian: Any, pattern: Any) -> None:
        self._ops, is_hermitian = checked_plan(A, B, op_a, op_b, hermitian, pattern)
        self._kind, self._partitions = (A.device, A.dtype), (A._partition, B._partition)
        self._patterns = A._values.pattern, B._values.pattern
        left, right = placed_factors(A, B, self._ops)
        given = None if pattern is None else pattern._values_in(left._partition).pattern
        a, b = left._values, right._values
        with left._queue() as queue:
            self._triangle = triangle = Triangle() if is_hermitian else None
            if triangle and given is not None:
                whole = triangle.whole_of(queue, given)
                mirrored = pattern_on(A._ranks, whole, left.owners, queue.device)
                check_symmetric(queue, "pattern", given, mirrored)
                given = triangle.part_of(queue, given)
            self._given = given
            self._rows = RowProduct(A._ranks, right.owners, queue, a, b, 0, given, triangle)
            self._rows.plan(queue, a, b)
        A._ranks.collect(None)  # A failure must not let the ranks' serials part.
        super().__init__(A._ranks)

    @operation
    def __call__(
        self, A: Any, B: Any, *, alpha: complex = 1, beta: complex = 0, out: Any = None,
        stream: Any = None,
    ) -> Any:  # fmt: skip
        checked_pair(A, B)
        A, B = map(_as_planned, (A, B), self._partitions)
        self._check_planned(A, B, self._patterns)
        update = checked_update(A, B, alpha, beta, out, 0, False, *self._ops)
        left, right = placed_factors(A, B, self._ops)
        return updated(update, left, right, out, stream, self._rows, self._triangle, self._given)


class DistributedDensePlan(Collective, MatmulPlan):
    """It keeps the plan for each rank's rows."""

    _noun = "plan"

    def __init__(self, A: Any, B: Any, **options: Any) -> None:
        self._partition = _checked(A)._partition
        self._own: Any = plan_matmul(A.local, B, **options)._product
        A._ranks.collect(None)
        super().__init__(A._ranks)

    @operation
    def __call__(
        self, A: Any, B: Any, *, alpha: complex = 1, beta: complex = 0, out: Any = None,
        stream: Any = None,
    ) -> Any:  # fmt: skip
        A = _as_planned(A, self._partition)
        return self._own(A.local, B, alpha, beta, out, stream, A._multiply_dense)


def plan_on_ranks(
    A: Any, B: Any, *, op_a: Any = "N", op_b: Any = "N", hermitian: Any = False,
    pattern: Any = None,
) -> MatmulPlan:  # fmt: skip
    if has_dense(A, B):
        return DistributedDensePlan(
            A, B, op_a=op_a, op_b=op_b, hermitian=hermitian, pattern=pattern
        )
    return DistributedPlan(A, B, op_a, op_b, hermitian, pattern)


def _as_planned(A: Any, partition: Partition) -> "DistributedMatrix":
    """One with another number of rows stays as it is, to be refused for its pattern."""
    matrix = _checked(A)
    return matrix._placed(partition) if len(matrix.owners) == len(partition.owners) else matrix


def _checked(A: Any) -> "DistributedMatrix":
    if getattr(A, "_kind", None) != "DistributedMatrix":
        raise SmmTypeError(f"A has type {type(A).__name__}; this plan needs a DistributedMatrix")
    matrix: DistributedMatrix = A
    return matrix
