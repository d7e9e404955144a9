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


def scaled(values: Values, rows: Any, cols: Any) -> Values:
    """The result has the matrix's precision, and is complex if the matrix or a factor is."""
    pattern, device = values.pattern, values.pattern.device
    sides = ("rows", rows, pattern.rows.extent), ("cols", cols, pattern.columns.extent)
    factors = [_factors(*side, device) for side in sides]
    dtype = values.dtype
    if any(each and each.dtype.kind == "c" for each in factors):
        dtype = np.promote_types(dtype, np.complex64)
    wide = np.promote_types(dtype, np.float64)
    users = [x for x, own in zip(factors, (rows, cols), strict=True) if x and is_device_array(own)]
    with device.matrix_queue(None, *users) as queue:
        widened = [
            flat.combine(queue, x, dtype=wide) if x and x.dtype != wide else x for x in factors
        ]
        return weighted(queue, values, widened[0], widened[1], dtype)


def _factors(name: str, given: Any, count: int, device: Device) -> Array | None:
    if given is None:
        return None
    if isinstance(given, int | float | complex):
        raise SmmTypeError(f"{name} is {given}; pass a vector, or use {given} * A")
    if is_device_array(given) and not device.is_host:
        common_dtype(found := operand(name, given))  # The queue refuses one from another GPU.
    else:
        found = device.upload(host_array(name, given, takes_integers=True))
    if found.shape != (count,):
        raise SmmValueError(
            f"{name} has shape {found.shape}; pass a vector of {count} factors, one for each of "
            f"the matrix's {'rows' if name == 'rows' else 'columns'}"
        )
    return found
