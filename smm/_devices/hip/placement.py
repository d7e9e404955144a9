"""Where users' arrays lie. Those of AMD GPUs describe themselves just as CUDA's do."""

from typing import Any

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._devices.hip.runtime import ask, check_process, hip

_TYPES = hip.hipMemoryType


def knows(array: Array) -> bool:
    """Tell whether an array lies in memory that HIP has allocated."""
    return bool(array.pointer) and _place_of(array).type != _TYPES.hipMemoryTypeUnregistered


def ordinal_of(array: Array) -> int:
    """Return the GPU that holds an array, and refuse memory that the kernels cannot use."""
    if not array.nbytes and not knows(array):
        return array.ordinal or 0
    place = _place_of(array)
    if place.type == _TYPES.hipMemoryTypeUnregistered:
        raise SmmValueError(
            f"{array.name} points to memory that HIP does not know; pass a live device array, "
            "and import its library before smm first uses the GPU"
        )
    # In any other memory, gfx90a drops floating-point atomic adds without a word.
    fine_grained = place.allocationFlags & hip.hipDeviceMallocFinegrained
    if place.type != _TYPES.hipMemoryTypeDevice or fine_grained:
        raise SmmValueError(
            f"{array.name} is in managed, page-locked or fine-grained memory; pass an array "
            "from hipMalloc"
        )
    return int(place.device)


def _place_of(array: Array) -> Any:
    check_process()
    nowhere = hip.hipPointerAttribute_t()
    return ask("hipPointerGetAttributes", nowhere, array.pointer) if array.pointer else nowhere
