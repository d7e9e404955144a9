"""The adjoints of a list of tasks are the same tasks, with their fields in another order."""

from smm._devices.device import Queue
from smm._gradients.forms import C, Form, Product, Side, overwriting
from smm._gradients.overlaps import Overlay, set_apart
from smm._grouped.cpu import CpuTaskLaunch
from smm._grouped.gpu import SortedTasks
from smm._grouped.plans import TaskPlan, launch_of_own

_M, _N, _K, _OFFSETS = range(4)
"""The rows of a table with a column for each task."""


class TaskForm(Form):
    def __init__(self, plan: TaskPlan) -> None:
        sides = [Side(plan._dtype, length) for length in plan._lengths]
        super().__init__(plan._device, sides, plan._ops)
        self._launch, self._dtype, self._lengths = plan._launch, plan._dtype, plan._lengths

    def plan(self, queue: Queue, side: int) -> Product:
        left, right = self.factors(side)
        if side == C or not self._launch:
            return Product(left, right, overwriting(self._launch))
        assert isinstance(self._launch, CpuTaskLaunch | SortedTasks)
        tasks, coefficients = self._launch.tasks(queue)
        if coefficients is not None and self.ops[side] != "C":
            coefficients = coefficients.conj()

        order, shapes = (left.side, right.side, side), self._block_shapes()
        depth = shapes[left.side][0 if left.transposes else 1]
        tasks = tasks[[*shapes[side], depth, *(_OFFSETS + each for each in order)]]
        first, second, length = (self._lengths[each] for each in order)
        if apart := set_apart(*tasks[[_OFFSETS + C, _M, _N]]):
            tasks[_OFFSETS + C] = apart.offsets
        launch = launch_of_own(
            queue, tasks, (first, second, apart.elements if apart else length), self._dtype,
            left.op, right.op, keep=True, coefficients=coefficients,
        )  # fmt: skip
        start = overwriting(launch)
        return Product(left, right, Overlay(self.device, start, apart, length) if apart else start)

    def _block_shapes(self) -> list[tuple[int, ...]]:
        """Return the fields that are each side's rows and columns, as its blocks are stored."""
        shapes = zip([(_M, _K), (_K, _N), (_M, _N)], [*self.ops, "N"], strict=True)
        return [shape if op == "N" else shape[::-1] for shape, op in shapes]
