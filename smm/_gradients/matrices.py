"""The adjoints of a sparse product are sparse products, each within its operand's pattern."""

from typing import Any

import numpy as np

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._gradients.forms import C, Form, Product, Side, copy_result
from smm._sparse.values import Values
from smm._spgemm import product as spgemm
from smm._spgemm.factors import Ops


class SparseForm(Form):
    is_chained = True

    def __init__(self, product: spgemm.Product, dtype: np.dtype[Any]) -> None:
        self._product, self._dtype = product, dtype
        self._patterns = patterns = (*product.patterns, product.method.result)
        sides = [Side(dtype, each.elements) for each in patterns]
        super().__init__(patterns[C].device, sides, product.ops)

    def plan(self, queue: Queue, side: int) -> Product:
        left, right = self.factors(side)
        patterns, product = (self._patterns[left.side], self._patterns[right.side]), self._product
        if side != C:
            a, b = (Values(each, queue.empty(0, self._dtype)) for each in patterns)  # Never read.
            ops, wanted = Ops(left.op, right.op), self._patterns[side]
            product = spgemm.Product(queue, a, b, pattern=wanted, ops=ops, keep=True)

        def start(queue: Queue, x: Array, y: Array, out: Array) -> None:
            result = product(queue, Values(patterns[0], x), Values(patterns[1], y), 1)
            copy_result(queue, out, result.data)

        return Product(left, right, start)
