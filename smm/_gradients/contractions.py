"""The adjoints of a contraction are contractions, each within its operand's blocks."""

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._gradients.forms import OTHERS, C, Factor, Form, Product, Side, copy_result
from smm._tensor.contraction import plan_contraction
from smm._tensor.einsum import EinsumPlan
from smm._tensor.problem import Operand


class ContractionForm(Form):
    is_chained = True

    def __init__(self, plan: EinsumPlan) -> None:
        self._problem, self._method = problem, method = plan._problem, plan._method
        result = Operand(problem.letters, method.result, conjugates=problem.dtype.kind == "c")
        self._operands = problem.a, problem.b, result
        """As they enter the form, which conjugates c."""
        sides = [Side(problem.dtype, each.structure.elements) for each in self._operands]
        super().__init__(plan._device, sides)

    def plan(self, queue: Queue, side: int) -> Product:
        problem, method, own = self._problem, self._method, self._operands[side]
        if side != C:
            a, b = (self._operands[each] for each in OTHERS[side])
            if problem.dtype.kind == "c" and not own.conjugates:
                a, b = (each._replace(conjugates=not each.conjugates) for each in (a, b))
            problem = problem._replace(a=a, b=b, letters=own.letters, pattern=own.structure)
            method = plan_contraction(queue, problem, keep=True)

        def start(queue: Queue, x: Array, y: Array, out: Array) -> None:
            copy_result(queue, out, method(queue, x, y))

        left, right = map(Factor, OTHERS[side])
        return Product(left, right, start)
