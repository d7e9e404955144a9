"""Products of a block matrix and a user's dense array: their checks, and where the result goes."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from smm._core.arrays import Array, check_apart, common_dtype
from smm._core.checks import check_factor
from smm._core.errors import SmmValueError
from smm._core.libraries import in_library_of, is_device_array, look_at, note_written, operand
from smm._devices.registry import device_for
from smm._matrix.conversions import host_array
from smm._matrix.operators import check_same
from smm._sparse.values import Values
from smm._spmm.product import form_of, multiply_dense

if TYPE_CHECKING:
    from smm._devices.gpu import GpuQueue


class Roles(NamedTuple):
    """Where the dense array stands, and the checked ops of both factors."""

    is_left: bool = False
    op_matrix: str = "N"
    op_dense: str = "N"
    name: str = "dense"
    """The array's, for messages."""


RIGHT, LEFT = Roles(), Roles(is_left=True)


def times_dense(
    a: Values, dense: Any, roles: Roles = RIGHT, alpha: Any = 1, beta: Any = 0, out: Any = None,
    stream: Any = None,
) -> Any:  # fmt: skip
    """Return alpha times the product + beta out, in `out` or else on the dense array's side."""
    device, x = a.pattern.device, checked_dense(a, dense, roles.name)
    shape, n = _result_shape(a, x, roles)
    form = form_of(roles.is_left, roles.op_matrix, roles.op_dense, n, a.data.dtype, x.dtype)
    alpha, beta = check_factor("alpha", alpha, x.dtype), check_factor("beta", beta, x.dtype)
    if out is not None:
        result, y = out, _checked_out(out, shape, x, a.data)
    elif beta != 0:
        raise SmmValueError(f"beta is {beta}, but there is no out to scale; pass out")
    elif x.on_device:
        y = look_at(result := device.empty_like(dense, shape, x.dtype, stream), "the result")
    else:
        y = look_at(result := np.empty(shape, x.dtype))

    if x.on_device or device.is_host:
        with device.matrix_queue(stream, x, y) as queue:
            multiply_dense(queue, a, x, y, form, alpha, beta)
    else:
        with device.matrix_queue(stream) as queue:
            copy = device.upload(y.owner) if beta != 0 else queue.empty(shape, y.dtype)
            multiply_dense(queue, a, device.upload(x.owner), copy, form, alpha, beta)
            if y.nbytes:
                cast("GpuQueue", queue).fetch(y.owner.ravel().view(np.uint8), copy.pointer)
    if out is not None:
        note_written(out)
    return in_library_of(dense, result) if out is None and x.on_device else result


class DensePlan:
    """A product with a dense array on the right, which has run once and so need never wait."""

    def __init__(self, a: Values, dense: Any, op_a: str, op_b: str) -> None:
        self.pattern, self._roles = a.pattern, Roles(False, op_a, op_b, "B")
        x = checked_dense(a, dense, "B")
        self._form = x.shape, x.dtype
        times_dense(a, dense, self._roles)

    def __call__(self, a: Values, dense: Any, *options: Any) -> Any:
        """Take values with an equal pattern, and the other arguments of `times_dense`."""
        x = checked_dense(a, dense, "B")
        if (x.shape, x.dtype) != self._form:
            shape, dtype = self._form
            raise SmmValueError(
                f"B is {x.dtype} of shape {x.shape}, but the plan is for {dtype} of shape {shape}; "
                "plan again"
            )
        return times_dense(Values(self.pattern, a.data), dense, self._roles, *options)


def times_vector(a: Values, x: Any, op: str) -> Any:
    """Return op(A) @ x for SciPy's solvers, which may pass any dtype that A's can hold."""
    if isinstance(x, np.ndarray) and x.dtype != a.dtype and np.can_cast(x.dtype, a.dtype):
        x = x.astype(a.dtype)
    return times_dense(a, x, Roles(op_matrix=op, name="x"))


def checked_dense(a: Values, dense: Any, name: str) -> Array:
    """Return a user's array, on the host or on the matrix's device."""
    if is_device_array(dense):
        x = operand(name, dense)
        common_dtype(x)
        check_same("device", "the matrix", a.pattern.device.name, name, device_for(None, x).name)
    else:
        x = look_at(host_array(name, dense), name)
    if x.dtype != a.data.dtype and x.dtype.char.lower() != a.data.dtype.char:
        check_same("dtype", "the matrix", a.dtype, name, x.dtype)
    return x


def _result_shape(a: Values, x: Array, roles: Roles) -> tuple[tuple[int, ...], int]:
    """Return it with the number of vectors that the dense array holds."""
    outer, inner = a.pattern.rows.extent, a.pattern.columns.extent
    if roles.is_left != (roles.op_matrix != "N"):
        outer, inner = inner, outer
    has_row_vectors = roles.is_left != (roles.op_dense != "N")
    shape = x.shape[::-1] if has_row_vectors else x.shape
    if len(shape) not in (1, 2) or shape[0] != inner:
        lines = "columns" if has_row_vectors else "rows"
        raise SmmValueError(
            f"{roles.name} has shape {x.shape}; pass a vector or a matrix of {inner} {lines}"
        )
    others = shape[1:]
    return (*others, outer) if roles.is_left else (outer, *others), math.prod(others)


def _checked_out(out: Any, shape: tuple[int, ...], x: Array, data: Array) -> Array:
    y = operand("out", out, output=True)
    common_dtype(x, y)
    if y.shape != shape:
        raise SmmValueError(f"out has shape {y.shape}, but the product has {shape}; pass that")
    check_apart(y, x)
    if data.on_device == y.on_device:
        check_apart(y, replace(data, name="the matrix"))
    return y
