"""Products of a block matrix and a user's dense array: their checks, and where the result goes."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from smm._core.arrays import Array, check_apart, common_dtype
from smm._core.checks import check_dtype, check_scale
from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.libraries import in_library_of, is_device_array, look_at, note_written, operand
from smm._devices.device import Device
from smm._devices.registry import device_for
from smm._matrix.block_array import check_same
from smm._matrix.operators import Matrix, check_planned
from smm._matrix.placement import host_array
from smm._sparse import flat
from smm._sparse.values import Values
from smm._spmm.product import Form, form_of, multiply_dense
from smm._stacks.problem import check_op

if TYPE_CHECKING:
    from smm._devices.gpu import GpuDevice, GpuQueue


class Roles(NamedTuple):
    """Where the dense array stands, and the checked ops of both factors."""

    is_left: bool = False
    op_matrix: str = "N"
    op_dense: str = "N"
    name: str = "dense"
    """The array's, for messages."""


RIGHT, LEFT = Roles(), Roles(is_left=True)
_KIND = "a {} matrix on {} times a {} array of shape {}"


def times_dense(
    a: Values, dense: Any, roles: Roles = RIGHT, alpha: Any = 1, beta: Any = 0, out: Any = None,
    stream: Any = None, multiply: Callable[..., None] = multiply_dense,
) -> Any:  # fmt: skip
    """Return alpha times the product + beta out, in `out` or else on the dense array's side."""
    device, rows, columns = a.pattern.device, a.pattern.rows, a.pattern.columns
    x = _operand(device, dense, roles.name)
    shape, form = _analysed(rows.extent, columns.extent, a.data.dtype, x.shape, x.dtype, roles)
    alpha, beta = check_scale("alpha", alpha, x.dtype), check_scale("beta", beta, x.dtype)
    if out is not None:
        result, y = out, _checked_out(out, shape, x, a.data)
    elif beta != 0:
        raise SmmValueError(f"beta is {beta}, but there is no out to scale; pass out")
    elif x.on_device:
        y = look_at(result := device.empty_like(dense, shape, x.dtype, stream), "the result")
        y.ordinal = cast("GpuDevice", device).ordinal  # So the queue need not ask the driver.
    else:
        y = look_at(result := np.empty(shape, x.dtype))

    if x.on_device or device.is_host:
        with device.matrix_queue(stream, x, y) as queue:
            multiply(queue, a, x, y, form, alpha, beta)
    else:
        with device.matrix_queue(stream) as queue:
            copy = device.upload(y.owner) if beta != 0 else queue.empty(shape, y.dtype)
            multiply(queue, a, device.upload(x.owner), copy, form, alpha, beta)
            if y.nbytes:
                cast("GpuQueue", queue).fetch(y.owner.ravel().view(np.uint8), copy.pointer)
    if out is not None:
        note_written(out)
    return in_library_of(dense, result) if out is None and x.on_device else result


def has_dense(A: Any, B: Any) -> bool:
    """Tell whether just one of two factors is a block matrix."""
    return isinstance(A, Matrix) != isinstance(B, Matrix)


def matmul_dense(
    A: Any, B: Any, op_a: Any, op_b: Any, *options: Any, **for_sparse: Any
) -> Any:  # fmt: skip
    """Do as `matmul` does. `options` go to `times_dense`, and those `for_sparse` must be unset."""
    for name, value in for_sparse.items():
        if not (np.isscalar(value) and value == 0):
            raise SmmValueError(f"{name} is only for a product of two block matrices; leave it out")
    op_a, op_b = check_op("op_a", op_a), check_op("op_b", op_b)
    if isinstance(A, Matrix):
        return times_dense(A._values, B, Roles(False, op_a, op_b, "B"), *options)
    return times_dense(B._values, A, Roles(True, op_b, op_a, "A"), *options)


class DensePlan:
    """A product with a dense array on the right, which has run once and so need never wait."""

    def __init__(self, A: Any, B: Any, op_a: Any, op_b: Any) -> None:
        self._pattern, self._kind = _values_of(A).pattern, _kind_of(A._values, B)
        self._roles = Roles(False, check_op("op_a", op_a), check_op("op_b", op_b), "B")
        self.shape = look_at(times_dense(A._values, B, self._roles)).shape
        """Of the result."""

    def __call__(self, A: Any, B: Any, *options: Any) -> Any:
        """`options` go to `times_dense`."""
        a = _values_of(A)
        if (kind := _kind_of(a, B)) != self._kind:
            found, planned = (_KIND.format(*each) for each in (kind, self._kind))
            raise SmmValueError(f"this is {found}, but the plan is for {planned}; plan again")
        if a.pattern is not self._pattern:
            check_planned("A", a.pattern, self._pattern)
            a = Values(self._pattern, a.data)
        return times_dense(a, B, self._roles, *options)


def _values_of(A: Any) -> Values:
    if getattr(A, "_kind", None) != "BlockMatrix":
        raise SmmTypeError(f"A has type {type(A).__name__}; a plan needs a BlockMatrix there")
    return cast("Values", A._values)


def _kind_of(a: Values, B: Any) -> tuple[Any, ...]:
    if isinstance(B, Matrix):
        raise SmmTypeError("B is a block matrix, but the plan is for a dense array; plan again")
    x = _operand(a.pattern.device, B, "B")
    return a.data.dtype, a.pattern.device.name, x.dtype, x.shape


def times_vector(a: Values, x: Any, op: str, **options: Any) -> Any:
    """Return op(A) @ x for SciPy's solvers, whose vectors have dtypes of their own choice."""
    if isinstance(x, np.ndarray) and x.dtype != a.dtype and np.can_cast(x.dtype, np.complex128):
        x = x.astype(np.promote_types(x.dtype, a.dtype), copy=False)
        if (wide := np.promote_types(x.real.dtype, a.dtype)) != a.dtype:
            with a.pattern.device.matrix_queue() as queue:
                a = Values(a.pattern, flat.combine(queue, a.data, dtype=wide))
    return times_dense(a, x, Roles(op_matrix=op, name="x"), **options)


def _operand(device: Device, dense: Any, name: str) -> Array:
    """Return a user's array, on the host or on a device. Its queue will check which GPU that is."""
    if not is_device_array(dense):
        return look_at(host_array(name, dense), name)
    x = operand(name, dense)
    if device.is_host or x.platform != device.target.platform:
        check_same("device", "the matrix", device.name, name, device_for(None, x).name)
    return x


@functools.lru_cache(maxsize=1024)
def _analysed(
    outer: int, inner: int, dtype: np.dtype[Any], given: tuple[int, ...],
    given_dtype: np.dtype[Any], roles: Roles,
) -> tuple[tuple[int, ...], Form]:  # fmt: skip
    """Return the result's shape and the product's form, given the matrix's and the array's."""
    check_dtype(f"the dtype of {roles.name}", given_dtype)
    if given_dtype.char.lower() != dtype.char:
        check_same("dtype", "the matrix", dtype, roles.name, given_dtype)
    if roles.is_left != (roles.op_matrix != "N"):
        outer, inner = inner, outer
    has_row_vectors = roles.is_left != (roles.op_dense != "N")
    shape = given[::-1] if has_row_vectors else given
    if len(shape) not in (1, 2) or shape[0] != inner:
        lines = "columns" if has_row_vectors else "rows"
        raise SmmValueError(
            f"{roles.name} has shape {given}; pass a vector or a matrix of {inner} {lines}"
        )
    vectors = shape[1:]
    form = form_of(*roles[:3], math.prod(vectors), dtype, given_dtype)
    return (*vectors, outer) if roles.is_left else (outer, *vectors), form


def _checked_out(out: Any, shape: tuple[int, ...], x: Array, data: Array) -> Array:
    y = operand("out", out, output=True)
    common_dtype(x, y)
    if y.shape != shape:
        raise SmmValueError(f"out has shape {y.shape}, but the product has {shape}; pass that")
    check_apart(y, x)
    if data.on_device == y.on_device:
        check_apart(y, replace(data, name="the matrix"))
    return y
