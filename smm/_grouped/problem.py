"""What a GPU kernel for tasks is specialised for. No shape is part of that."""

from typing import Any, NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.checks import BLAS_LETTERS


class TaskProblem(NamedTuple):
    dtype: np.dtype[Any]
    op_a: str
    op_b: str
    is_weighted: bool
    """Whether each task has a coefficient."""

    def __str__(self) -> str:
        ops = f"{self.op_a}{self.op_b}".lower()
        return f"{BLAS_LETTERS[self.dtype.name]}{ops}{'_weighted' * self.is_weighted}"


def table_arguments(tasks: Array) -> dict[str, Any]:
    """Return a user's table as kernels take it."""
    size = tasks.dtype.itemsize
    pitch, step = tasks.strides or (tasks.shape[1] * size, size)
    return {"tasks": tasks, "pitch": pitch // size, "step": step // size, "count": tasks.shape[0]}
