"""The adjoints of a block matrix times a dense array.

That for the array is another such product. That for the matrix is a product of two dense arrays,
sampled on its pattern: a task for each block.
"""

import math
from dataclasses import replace

import numpy as np

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._gradients.forms import A, B, Factor, Form, Product, Side, moved, overwriting
from smm._grouped.plans import launch_of_own
from smm._matrix.dense import DensePlan
from smm._sparse.values import Values
from smm._spmm.product import Move, form_of, multiply_dense


class DenseForm(Form):
    is_chained = True

    def __init__(self, plan: DensePlan) -> None:
        dtype, _, dense_dtype, shape = plan._kind
        self._pattern = pattern = plan._pattern
        self._vectors = math.prod(plan.shape[1:])
        sides = (
            Side(dtype, pattern.elements),
            Side(dense_dtype, shape),
            Side(dense_dtype, plan.shape),
        )
        super().__init__(pattern.device, sides, (plan._roles.op_matrix, plan._roles.op_dense))

    def plan(self, queue: Queue, side: int) -> Product:
        left, right = self.factors(side)
        if side == A:
            return self._sampled(queue, left, right)
        is_left, pattern = right.side == A, self._pattern
        matrix, dense = (right, left) if is_left else (left, right)
        dtypes = self.sides[A].dtype, self.sides[B].dtype
        form = form_of(is_left, matrix.op, dense.op, self._vectors, *dtypes)

        def start(queue: Queue, data: Array, x: Array, out: Array) -> None:
            multiply_dense(queue, Values(pattern, data), x, out, form)

        return Product(matrix, dense, start)

    def _sampled(self, queue: Queue, left: Factor, right: Factor) -> Product:
        """Both arrays get a column for each vector, so that the rows of a block are a stretch."""
        pattern, dtype, depth = self._pattern, self.sides[A].dtype, self._vectors
        moves = [Move(left.transposes, left.conjugates), Move(not right.transposes)]
        op = "C" if right.conjugates else "T"
        if dtype != self.sides[B].dtype:  # The real part of x y^H is a sum over both their parts.
            moves[1], op, depth = Move(not right.transposes, not right.conjugates), "T", 2 * depth
        rows, columns = pattern.rows, pattern.columns
        i, j = pattern.host_block_rows, pattern.host_indices
        tasks = np.stack([
            rows.host_sizes[i], columns.host_sizes[j], np.full(len(pattern), depth),
            rows.host_starts[i] * depth, columns.host_starts[j] * depth, pattern.host_offsets[:-1],
        ])  # fmt: skip
        lengths = rows.extent * depth, columns.extent * depth, pattern.elements
        multiply = overwriting(launch_of_own(queue, tasks, lengths, dtype, "N", op, keep=True))

        def start(queue: Queue, x: Array, y: Array, out: Array) -> None:
            x, y = moved(queue, x, moves[0]), moved(queue, y, moves[1])
            multiply(queue, replace(x, dtype=dtype), replace(y, dtype=dtype), out)

        return Product(Factor(left.side), Factor(right.side), start)
