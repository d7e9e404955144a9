"""What chooses a GPU's kernels for a list of tasks. No shape is part of that."""

from typing import Any, NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.checks import BLAS_LETTERS
from smm._stacks.sorting import table_steps


class TaskProblem(NamedTuple):
    dtype: np.dtype[Any]
    op_a: str
    op_b: str
    is_weighted: bool = False
    """Whether each task has a coefficient."""
    is_tall: bool = False
    """Whether the blocks are so large that a CTA tile of twice the height pays."""
    is_sorted: bool = False
    """Whether each task has a block of c, and their offsets ascend."""

    def __str__(self) -> str:
        ops = f"{self.op_a}{self.op_b}".lower()
        variant = "_weighted" * self.is_weighted + "_tall" * self.is_tall
        return f"{BLAS_LETTERS[self.dtype.name]}{ops}{variant}"


def table_arguments(tasks: Array) -> dict[str, Any]:
    """Return a user's table as kernels take it."""
    pitch, step = table_steps(tasks)
    return {"tasks": tasks, "pitch": pitch, "step": step, "count": tasks.shape[0]}
