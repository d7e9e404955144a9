"""The form for each kind of plan."""

from typing import Any

from smm._core.errors import SmmValueError
from smm._core.handles import referent
from smm._gradients.contractions import ContractionForm
from smm._gradients.dense import DenseForm
from smm._gradients.forms import Form
from smm._gradients.matrices import SparseForm
from smm._gradients.stacks import StackForm
from smm._gradients.tasks import TaskForm
from smm._grouped.plans import TaskPlan
from smm._matrix.dense import DensePlan
from smm._stacks.plans import StackPlan
from smm._tensor.einsum import EinsumPlan


def form_for(number: int) -> Form:
    """Return the form of the plan whose handle has this number."""
    found = referent(number)
    form: Form = found.form or _new_form(found.plan)
    found.form = form
    return form


def _new_form(plan: Any) -> Form:
    if isinstance(plan, StackPlan):
        return StackForm(plan)
    if isinstance(plan, TaskPlan):
        return TaskForm(plan)
    if isinstance(plan, EinsumPlan):
        return ContractionForm(plan)
    if isinstance(plan._product, DensePlan):
        return DenseForm(plan._product)
    if plan._product.triangle:
        raise SmmValueError("a plan with hermitian=True has no gradients; plan without it")
    return SparseForm(plan._product, plan._kind[1])
