"""The adjoints of a stack are the same entries, with their columns in another order."""

import numpy as np

from smm._core.limits import MAX_INDEX
from smm._devices.device import Queue
from smm._gradients.forms import C, Form, Product, Side, overwriting
from smm._stacks.plans import StackPlan, plan_on
from smm._stacks.problem import make_problem


class StackForm(Form):
    def __init__(self, plan: StackPlan) -> None:
        sides = [Side(plan._dtype, shape) for shape in plan._shapes]
        super().__init__(plan._device, sides, (plan._problem.op_a, plan._problem.op_b))
        self._plan = plan

    def plan(self, queue: Queue, side: int) -> Product:
        plan = self._plan
        problem, shapes, launch = plan._problem, plan._shapes, plan._launch
        left, right = self.factors(side)
        if launch and side != C:
            order = left.side, right.side, side
            triplet = *shapes[side][1:], shapes[left.side][1 if left.transposes else 2]
            problem = make_problem(triplet, plan._dtype, left.op, right.op, problem.deterministic)
            entries = np.take(queue.download(launch.entries), order, axis=1)
            entries &= MAX_INDEX  # The sign bits are hints for the cache.
            counts = [shapes[each][0] for each in order]
            launch = plan_on(self.device, problem, entries, counts)._launch
        return Product(left, right, overwriting(launch))
