"""One type for all arrays, smm's own and users', on the host or on a GPU. Nothing is copied."""

import functools
import math
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from smm._core.checks import DTYPE_NAMES, check_dtype
from smm._core.errors import SmmTypeError, SmmValueError

DEFAULT_STREAM = 1
"""CUDA's handle for the legacy default stream. The handle 0 means the same."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Array:
    """What a launch needs to know of an array. Not frozen, which would slow every call."""

    owner: Any
    """Keeps the memory alive: a user's array, or an allocation. On the host, a NumPy array."""
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    on_device: bool = True
    stream: int | None = None
    """The stream on which the array's producer may still be at work."""
    name: str = "the array"
    """For messages."""
    writable: bool = True
    strides: tuple[int, ...] | None = None
    """In bytes; None if the array is C-contiguous."""
    ordinal: int | None = None
    """The GPU, where the array itself says so."""
    platform: str | None = None
    """Likewise, "cuda" or "hip"."""
    is_lent: bool = False
    """Whether its library may reuse the memory at once, even under the default stream's work."""
    is_replayed: bool = False
    """Whether a CUDA graph writes it, so that it may change at any time."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer, not self.writable),
            "stream": self.stream,
        }

    def exported(self) -> Any:
        """Return one of smm's own arrays as a user would hold it: on the host, in NumPy."""
        return self if self.on_device else self.owner

    def view(self, start: int, *shape: int) -> "Array":
        """Return the elements from `start` on of one of smm's own arrays, in a shape."""
        count, size = math.prod(shape), self.dtype.itemsize
        if not self.on_device:
            part = np.asarray(self.owner).ravel()[start : start + count].reshape(shape)
            pointer = self.pointer + start * size
            return Array(part, pointer, shape, self.dtype, count * size, on_device=False)
        return Array(self.owner, self.pointer + start * size, shape, self.dtype, count * size)

    def span(self) -> tuple[int, int]:
        """Return the bytes before `pointer`, and those of the whole array with its gaps."""
        steps = zip(self.shape, self.strides, strict=True) if self.strides else ()
        reaches = [(size - 1) * stride for size, stride in steps]
        before = -sum(reach for reach in reaches if reach < 0)
        return before, sum(map(abs, reaches)) + self.dtype.itemsize if reaches else self.nbytes


def check_apart(output: Array, *inputs: Array) -> None:
    """Refuse an output that lies on the other side from an input, or shares memory with it."""
    start, end = output.pointer, output.pointer + output.nbytes
    for other in inputs:
        if other.on_device != output.on_device:
            host, device = (output, other) if other.on_device else (other, output)
            raise SmmValueError(
                f"{host.name} is on the host but {device.name} is on a GPU; move them to one side"
            )
        if start - other.nbytes < other.pointer < end and other.nbytes and output.nbytes:
            raise SmmValueError(
                f"{output.name} shares memory with {other.name}; pass a copy of {other.name}"
            )


def common_dtype(first: Array, *others: Array) -> str:
    """Return the name of the dtype that the arrays of a product share."""
    name = DTYPE_NAMES.get(first.dtype) or check_dtype(f"the dtype of {first.name}", first.dtype)
    for other in others:
        if other.dtype != first.dtype:
            raise SmmTypeError(
                f"{other.name} has dtype {other.dtype} but {first.name} has {name}; convert them "
                "to one dtype"
            )
    return name


def is_from(kind: type, module: str, name: str) -> bool:
    """Tell whether a type is a library's class, without importing the library."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def look_at_numpy(name: str, array: np.ndarray[Any, Any]) -> Array:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise SmmTypeError(f"{name} is a masked array; pass {name}.filled(0)")
    flags = array.flags
    strides = None if flags.c_contiguous else array.strides
    return Array(
        array, array.ctypes.data, array.shape, array.dtype, array.nbytes,
        False, None, name, flags.writeable, strides,
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def form_of(
    shape: tuple[int, ...], typestr: str, strides: tuple[int, ...] | None
) -> tuple[np.dtype[Any], int, tuple[int, ...] | None]:
    """Return an array's dtype, its bytes, and its strides unless it is contiguous."""
    dtype = np.dtype(typestr)
    nbytes = math.prod(shape) * dtype.itemsize
    if strides and nbytes:
        step = dtype.itemsize
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            if size > 1 and stride != step:
                return dtype, nbytes, strides
            step *= size
    return dtype, nbytes, None


def read_only(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return a view through which the array cannot be written."""
    view = array.view()
    view.flags.writeable = False
    return view


def as_numpy(array: Array) -> np.ndarray[Any, Any]:
    """Return a NumPy array at another's address, which keeps that alive."""
    if not array.nbytes:
        return np.empty(array.shape, array.dtype)
    interface = array.__cuda_array_interface__ | {"strides": array.strides}
    return np.asarray(SimpleNamespace(owner=array.owner, __array_interface__=interface))
