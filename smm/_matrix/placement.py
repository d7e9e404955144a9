"""Users' arrays on their way to a device and back, and when they must be copied."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array, common_dtype
from smm._core.checks import check_dtype
from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.libraries import is_device_array, operand
from smm._devices.device import Device, Queue
from smm._devices.registry import chosen_device, device_for, on_host


def host_array(name: str, array: Any, *, takes_integers: bool = False) -> NDArray[Any]:
    """Return a user's array of a supported dtype, C-contiguous on the host."""
    if hasattr(array, "tocoo"):
        raise SmmTypeError(f"{name} is a sparse matrix; convert it with BlockMatrix.from_scipy")
    if np.ma.is_masked(array):
        raise SmmTypeError(f"{name} has masked values; pass {name}.filled(0)")
    array = on_host(name, array)
    try:
        found = np.require(array, requirements=("C", "A", "E"))
    except (TypeError, ValueError) as error:
        raise SmmValueError(f"{name} is not a regular array of numbers: {error}") from error
    if takes_integers and found.dtype.kind in "biu":
        return found.astype(np.float64)
    check_dtype(f"the dtype of {name}", found.dtype)
    return found


def placed(name: str, array: Any, device: str | None) -> tuple[Device, Array]:
    """Return the device for a user's array, and the array on it. It may be the user's own."""
    if is_device_array(array):
        found = operand(name, array)
        common_dtype(found)
        own = device_for(None, found)
        if device in (None, own.name.partition(":")[0]) or chosen_device(device) is own:
            return own, found
    home = chosen_device(device)
    return home, home.upload(host_array(name, array))


def queue_for(device: Device, given: Any, placed: Array) -> AbstractContextManager[Queue]:
    """Work on the stream of a device array, and on the current one for host data."""
    return device.matrix_queue(None, placed) if is_device_array(given) else device.matrix_queue()


def kept(device: Device, given: Any, found: Array, *, copy: bool) -> Array:
    """Return a placed array as data to keep. What has crossed the link is a copy already."""
    if is_device_array(given) != found.on_device:
        return found
    with queue_for(device, given, found) as queue:
        if not (copy or found.is_lent):
            queue.join()
            return found
        data = queue.empty(found.shape, found.dtype)
        if found.nbytes:
            queue.copy(data, found)
        return data


def check_elements(name: str, data: Array, elements: int) -> None:
    if data.shape != (elements,):
        raise SmmValueError(
            f"{name} has shape {data.shape}, but the blocks have {elements} elements; pass "
            "them flat, one row-major block after another"
        )


def host_copy(device: Device, array: Array) -> NDArray[Any]:
    """Return an array that the caller may change."""
    return np.array(array.owner) if device.is_host else device.read(array)
