"""DLPack on GPUs, in and out. On the host, NumPy speaks it."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from smm._core.arrays import DEFAULT_STREAM, Array, as_numpy, form_of
from smm._core.errors import SmmTypeError

DEVICE_TYPES = {"cuda": 2, "hip": 10}

_PLATFORMS = {2: "cuda", 13: "cuda", 10: "hip"}  # 13 is managed memory.
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_READ_ONLY, _IS_COPY = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("ordinal", c_int32),
        ("axes", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("header", c_uint64 * 3), ("flags", c_uint64), ("tensor", _Tensor))


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(capsule: Any) -> int:
    """Return the pointer in any capsule."""
    return int(_address_in(capsule, _name_of(capsule)))


def platform_of(array: Any) -> str | None:
    """Return "cuda" or "hip" for an array on such a GPU."""
    try:
        return _PLATFORMS.get(array.__dlpack_device__()[0])
    except Exception:  # Such as JAX's for a sharded array. `from_host` then gives the cause.
        return None


def from_host(name: str, array: Any) -> np.ndarray[Any, Any]:
    """Return a view. It is read-only unless its library says otherwise."""
    try:
        return np.from_dlpack(array)
    except Exception as error:
        raise _refusal(name, error) from error


def from_gpu(name: str, array: Any, platform: str, *, is_writable: bool) -> Array:
    """Have an array's library order the default stream after its work, and describe the array.

    `is_writable` serves for libraries whose DLPack is too old to say.
    """
    stream = DEFAULT_STREAM if platform == "cuda" else 0
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
        address = _address_in(capsule, label := _name_of(capsule))
    except Exception as error:
        raise _refusal(name, error) from error
    if label == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        tensor, is_writable = versioned.tensor, not versioned.flags & (_READ_ONLY | _IS_COPY)
    else:
        tensor = _Tensor.from_address(address)
    size, shape = tensor.bits // 8, tuple(tensor.shape[: tensor.axes])
    if tensor.kind not in _KINDS or tensor.lanes != 1 or not size:
        raise SmmTypeError(f"{name} has a dtype that NumPy lacks; convert it to float32")
    strides = tuple(size * x for x in tensor.strides[: tensor.axes]) if tensor.strides else None
    dtype, nbytes, strides = form_of(shape, f"{_KINDS[tensor.kind]}{size}", strides)
    # A capsule that nobody has consumed gives the memory back when it is dropped.
    return Array(
        (array, capsule), (tensor.data or 0) + tensor.offset, shape, dtype, nbytes,
        True, DEFAULT_STREAM, name, is_writable, strides, tensor.ordinal, platform, is_lent=True,
    )  # fmt: skip


def capsule_of(array: Array, platform: str, ordinal: int, version: Any = None) -> Any:
    """Return a capsule that keeps a GPU's array alive. NumPy makes it, and never reads the data.

    Only a consumer that knows a `version` from 1 on can be told that the array is read-only.
    """
    if not array.writable and version and version[0] >= 1:
        capsule = as_numpy(array).__dlpack__(max_version=version)
        tensor = _Versioned.from_address(address_of(capsule)).tensor
    else:
        capsule = as_numpy(replace(array, writable=True)).__dlpack__()
        tensor = _Tensor.from_address(address_of(capsule))
    tensor.data, tensor.device_type, tensor.ordinal = array.pointer, DEVICE_TYPES[platform], ordinal
    return capsule


def _refusal(name: str, error: Exception) -> SmmTypeError:
    return SmmTypeError(
        f"{name} cannot be shared through DLPack ({error}); pass an array of a dtype that NumPy "
        "has, which lies whole on the CPU or on one GPU, outside any tracing"
    )
