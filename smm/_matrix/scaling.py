"""A matrix's rows and columns times a user's factors, which may lie on either side."""

from typing import Any

import numpy as np

from smm._core.arrays import Array, common_dtype
from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.libraries import is_device_array, operand
from smm._devices.device import Device
from smm._matrix.placement import host_array
from smm._sparse import flat
from smm._sparse.elementwise import weighted
from smm._sparse.values import Values

_REAL, _COMPLEX = np.dtype(np.float64), np.dtype(np.complex128)


def scaled(values: Values, rows: Any, cols: Any) -> Values:
    """The result has the matrix's precision, and is complex if the matrix or a factor is."""
    pattern, device, dtype = values.pattern, values.pattern.device, values.dtype
    users: list[Array] = []
    left = _factors("rows", rows, pattern.rows.extent, device, users)
    is_same = cols is rows and pattern.rows.extent == pattern.columns.extent
    right = left if is_same else _factors("cols", cols, pattern.columns.extent, device, users)
    if (left and left.dtype.kind == "c") or (right and right.dtype.kind == "c"):
        dtype = np.promote_types(dtype, np.complex64)
    wide = _COMPLEX if dtype.kind == "c" else _REAL
    with device.matrix_queue(None, *users) as queue:
        if left and left.dtype != wide:
            left = flat.combine(queue, left, dtype=wide)
        if right and right.dtype != wide:
            right = flat.combine(queue, right, dtype=wide)
        return weighted(queue, values, left, right, dtype)


def _factors(name: str, given: Any, count: int, device: Device, users: list[Array]) -> Array | None:
    """Return them on the device. If they are the user's own array, that joins `users`."""
    if given is None:
        return None
    if is_device_array(given) and not device.is_host:
        common_dtype(found := operand(name, given))  # The queue refuses one from another GPU.
        users.append(found)
    elif isinstance(given, int | float | complex):
        raise SmmTypeError(f"{name} is {given}; pass a vector, or use {given} * A")
    else:
        found = device.upload(host_array(name, given, takes_integers=True))
    if found.shape != (count,):
        raise SmmValueError(
            f"{name} has shape {found.shape}; pass a vector of {count} factors, one for each of "
            f"the matrix's {'rows' if name == 'rows' else 'columns'}"
        )
    return found
