"""One type for all arrays, smm's own and users', on the host or on a GPU. Nothing is copied."""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smm._core.checks import check_dtype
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

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer, False),
            "stream": self.stream,
        }

    def exported(self) -> Any:
        """Return one of smm's own arrays as a user would hold it: on the host, in NumPy."""
        return self if self.on_device else self.owner

    def view(self, start: int, *shape: int) -> "Array":
        """Return the elements from `start` on of a contiguous array, in a shape."""
        count, size = math.prod(shape), self.dtype.itemsize
        if not self.on_device:
            return look_at(np.asarray(self.owner).ravel()[start : start + count].reshape(shape))
        return replace(self, pointer=self.pointer + start * size, shape=shape, nbytes=count * size)

    def span(self) -> tuple[int, int]:
        """Return the bytes before `pointer`, and those of the whole array with its gaps."""
        steps = zip(self.shape, self.strides, strict=True) if self.strides else ()
        reaches = [(size - 1) * stride for size, stride in steps]
        before = -sum(reach for reach in reaches if reach < 0)
        return before, sum(map(abs, reaches)) + self.dtype.itemsize if reaches else self.nbytes


def is_device_array(array: Any) -> bool:
    """Tell device arrays from host data, without asking them to export anything."""
    if is_from(type(array), "torch", "Tensor"):
        return bool(array.is_cuda)
    return hasattr(type(array), "__cuda_array_interface__") or hasattr(
        array, "__cuda_array_interface__"
    )


def look_at(array: Any, name: str = "the array") -> Array:
    """Describe a NumPy array or a device array, whatever its strides."""
    return _reader(array.__class__)(name, array)


def operand(name: str, array: Any, *, output: bool = False) -> Array:
    """Describe an array that a kernel is to use in place, and refuse one that it cannot."""
    found = _reader(array.__class__)(name, array)
    if found.strides is not None:
        raise SmmValueError(
            f"{name} has shape {found.shape} and byte strides {found.strides}, so it is not "
            "C-contiguous; pass a contiguous copy (ascontiguousarray, or .contiguous())"
        )
    alignment = found.dtype.itemsize if found.on_device else found.dtype.alignment
    if found.nbytes and found.pointer % alignment:
        raise SmmValueError(
            f"{name} starts at {found.pointer:#x}, not a multiple of {alignment} bytes; pass a copy"
        )
    if output and not found.writable:
        raise SmmValueError(f"{name} is read-only; pass an array that may be written")
    return found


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
    name = check_dtype(f"the dtype of {first.name}", first.dtype)
    for other in others:
        if other.dtype != first.dtype:
            raise SmmTypeError(
                f"{other.name} has dtype {other.dtype} but {first.name} has {name}; convert them "
                "to one dtype"
            )
    return name


def stream_handle(stream: Any) -> int:
    """Return the handle of an integer, or of a PyCUDA, CuPy or PyTorch stream."""
    attribute = _handle_attribute(stream.__class__)
    handle = getattr(stream, attribute) if attribute else stream
    if type(handle) is not int and not isinstance(handle, np.integer):
        raise SmmTypeError(
            f"stream has type {type(stream).__name__}; pass an integer handle, or a PyCUDA, CuPy "
            "or PyTorch stream"
        )
    # The driver reads any handle but its three constants as an address.
    if not (0 <= handle <= 2 or 4096 <= handle < 2**64):
        raise SmmValueError(f"stream is {handle}, which is not a stream's handle; pass the stream")
    return int(handle) or DEFAULT_STREAM


def is_from(kind: type, module: str, name: str) -> bool:
    """Tell whether a type is a library's class, without importing the library."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@functools.lru_cache(maxsize=64)
def _reader(kind: type) -> Callable[[str, Any], Array]:
    if issubclass(kind, np.ndarray):
        return _look_at_numpy
    if is_from(kind, "torch", "Tensor"):
        return _look_at_tensor
    return _look_at_gpuarray if is_from(kind, "pycuda.gpuarray", "GPUArray") else _look_at_interface


@functools.lru_cache(maxsize=64)
def _handle_attribute(kind: type) -> str | None:
    """Return where a library's stream keeps its handle. Arrays and events have such names too."""
    is_stream = any("Stream" in base.__name__ for base in kind.__mro__)
    names = {"torch": "cuda_stream", "cupy": "ptr", "pycuda": "handle"}
    libraries = (base.__module__.partition(".")[0] for base in kind.__mro__ if is_stream)
    return next((names[library] for library in libraries if library in names), None)


def _look_at_numpy(name: str, array: np.ndarray[Any, Any]) -> Array:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise SmmTypeError(f"{name} is a masked array; pass {name}.filled(0)")
    flags = array.flags
    strides = None if flags.c_contiguous else array.strides
    return Array(
        array, array.ctypes.data, array.shape, array.dtype, array.nbytes,
        False, None, name, flags.writeable, strides,
    )  # fmt: skip


def _look_at_gpuarray(name: str, array: Any) -> Array:
    """Ask PyCUDA directly, in half the time that its interface takes."""
    strides = None if array.flags.c_contiguous or not array.nbytes else array.strides
    pointer = int(array.gpudata) if array.nbytes else 0
    return Array(
        array, pointer, array.shape, array.dtype, array.nbytes, True, None, name, True, strides
    )


def _look_at_interface(name: str, array: Any) -> Array:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise SmmTypeError(
            f"{name} has type {type(array).__name__}; pass a NumPy array, or a device array with "
            "__cuda_array_interface__ (PyCUDA, CuPy, PyTorch)"
        )
    if interface.get("mask") is not None:
        raise SmmTypeError(f"{name} has a mask; pass an array without one")
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    dtype, nbytes, strides = _form(shape, interface["typestr"], strides and tuple(strides))
    pointer, read_only = interface["data"]
    stream = interface.get("stream")
    return Array(
        array, pointer or 0, shape, dtype, nbytes,
        True, None if stream is None else stream or DEFAULT_STREAM, name, not read_only, strides,
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _form(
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


_TENSOR_DTYPES: dict[Any, np.dtype[Any]] = {}


def _look_at_tensor(name: str, tensor: Any) -> Array:
    """Ask PyTorch directly: its interface is slow, and hides the stream and lazy conjugation."""
    torch = sys.modules["torch"]
    if not tensor.is_cuda:
        raise SmmTypeError(
            f"{name} is a PyTorch tensor on {tensor.device}; pass {name}.numpy() or {name}.cuda()"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise SmmValueError(
            f"{name} is conjugated or negated lazily; pass {name}.resolve_conj().resolve_neg()"
        )
    if tensor.requires_grad:
        raise SmmValueError(f"{name} requires a gradient, which smm has not; pass {name}.detach()")
    if tensor.layout is not torch.strided:
        raise SmmTypeError(f"{name} has the layout {tensor.layout}; pass {name}.to_dense()")
    dtype = _TENSOR_DTYPES.get(tensor.dtype)
    if dtype is None:
        try:
            dtype = _TENSOR_DTYPES[tensor.dtype] = np.dtype(
                str(tensor.dtype).removeprefix("torch.")
            )
        except TypeError:
            raise SmmTypeError(f"{name} has dtype {tensor.dtype}; pass {name}.float()") from None
    strides = None if tensor.is_contiguous() else tuple(s * dtype.itemsize for s in tensor.stride())
    ordinal = tensor.get_device()
    # The public `current_stream` builds an object, which costs as much as the launch itself.
    stream = torch._C._cuda_getCurrentRawStream(ordinal) or DEFAULT_STREAM
    return Array(
        tensor, tensor.data_ptr(), tuple(tensor.shape), dtype, tensor.nbytes,
        True, stream, name, True, strides, ordinal,
    )  # fmt: skip
