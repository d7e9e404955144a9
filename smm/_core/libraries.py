"""Users' arrays, from any library. Nothing is copied, and no library is imported.

DLPack is the general way. NumPy, PyTorch, CuPy and PyCUDA are asked directly, which is quicker.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from smm._core import dlpack
from smm._core.arrays import DEFAULT_STREAM, Array, as_numpy, form_of, is_from, look_at_numpy
from smm._core.checks import DTYPES
from smm._core.errors import SmmError, SmmTypeError, SmmValueError

Reader = Callable[[str, Any], Array]


def is_device_array(array: Any) -> bool:
    """Tell device arrays from host data, without asking them to export anything."""
    if _is_tensor(array.__class__):
        return bool(array.is_cuda)
    if _is_cupy(array.__class__):
        return True
    if hasattr(array, "__dlpack_device__"):
        return dlpack.platform_of(array) is not None
    return hasattr(type(array), "__cuda_array_interface__") or hasattr(
        array, "__cuda_array_interface__"
    )


def look_at(array: Any, name: str = "the array") -> Array:
    """Describe an array on either side, whatever its strides."""
    return _reader(array.__class__)(name, array)


def operand(name: str, array: Any, *, output: bool = False) -> Array:
    """Describe an array that a kernel is to use in place, and refuse one that it cannot."""
    found = _reader(array.__class__)(name, array)
    if found.strides is not None:
        remedy = "array to write to" if output else "copy (ascontiguousarray, or .contiguous())"
        raise SmmValueError(
            f"{name} has shape {found.shape} and byte strides {found.strides}, so it is not "
            f"C-contiguous; pass a contiguous {remedy}"
        )
    alignment = found.dtype.itemsize if found.on_device else found.dtype.alignment
    if found.pointer % alignment and found.nbytes:
        raise SmmValueError(
            f"{name} starts at {found.pointer:#x}, not a multiple of {alignment} bytes; pass a copy"
        )
    if output and not found.writable:
        raise SmmValueError(f"{name} is read-only; pass an array that may be written")
    return found


def for_numpy(name: str, data: Any) -> Any:
    """Return host data in a form that NumPy can convert."""
    only_dlpack = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
    return look_at(data, name).owner if only_dlpack or _is_tensor(data.__class__) else data


def note_written(array: Any) -> None:
    """Tell PyTorch of a write in place, so that it refuses a gradient from the old values."""
    if _is_tensor(array.__class__):
        sys.modules["torch"].autograd.graph.increment_version(array)


def in_library_of(like: Any, result: Any, *, always: bool = False) -> Any:
    """Return a result that `Device.empty_like` made, once its work has been started.

    It goes into the library of `like`, if that can be told. Unless `always`, that leaves out those
    with `__cuda_array_interface__`, for which the oldest functions return smm's own array.
    """
    if result.__class__ is like.__class__ or isinstance(like, np.ndarray):
        return result
    if is_from(type(like), "torch", "Tensor"):
        return result if like.is_cuda else sys.modules["torch"].from_numpy(result)
    has_interface = is_device_array(like) and hasattr(like, "__cuda_array_interface__")
    if (has_interface and not always) or not hasattr(like, "__array_namespace__"):
        return result
    taken = like.__array_namespace__().from_dlpack(result)
    return taken if taken.dtype == like.dtype else result  # JAX may lower the precision.


@functools.lru_cache(maxsize=64)
def _is_tensor(kind: type) -> bool:
    return is_from(kind, "torch", "Tensor")


@functools.lru_cache(maxsize=64)
def _is_cupy(kind: type) -> bool:
    return is_from(kind, "cupy", "ndarray")


@functools.lru_cache(maxsize=64)
def _reader(kind: type) -> Reader:
    if issubclass(kind, np.ndarray):
        return look_at_numpy
    if is_from(kind, "torch", "Tensor"):
        return _tensor_reader(sys.modules["torch"])
    if is_from(kind, "cupy", "ndarray"):
        return _cupy_reader(sys.modules["cupy"])
    return _look_at_gpuarray if is_from(kind, "pycuda.gpuarray", "GPUArray") else _look_at_any


def _look_at_any(name: str, array: Any) -> Array:
    speaks_dlpack = hasattr(array, "__dlpack_device__")
    if speaks_dlpack and not (platform := dlpack.platform_of(array)):
        found = look_at_numpy(name, dlpack.from_host(name, array))
    else:
        interface = getattr(array, "__cuda_array_interface__", None)
        # An interface without a stream, such as JAX's, cannot say that its array is still pending.
        if not speaks_dlpack or (interface and "stream" in interface):
            return _look_at_interface(name, array, interface)
        is_writable = bool(interface and not interface["data"][1])
        found = dlpack.from_gpu(name, array, str(platform), is_writable=is_writable)
    found.writable &= not is_from(type(array), "jax", "Array")
    return found


def _look_at_interface(name: str, array: Any, interface: dict[str, Any] | None) -> Array:
    if interface is None:
        raise SmmTypeError(
            f"{name} has type {type(array).__name__}; pass a NumPy array, or an array with "
            "__dlpack__ or __cuda_array_interface__ (PyTorch, JAX, CuPy, PyCUDA)"
        )
    if interface.get("mask") is not None:
        raise SmmTypeError(f"{name} has a mask; pass an array without one")
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    dtype, nbytes, strides = form_of(shape, interface["typestr"], strides and tuple(strides))
    pointer, read_only = interface["data"]
    stream = interface.get("stream")
    return Array(
        array, pointer or 0, shape, dtype, nbytes,
        True, None if stream is None else stream or DEFAULT_STREAM, name, not read_only, strides,
    )  # fmt: skip


def _look_at_gpuarray(name: str, array: Any) -> Array:
    strides = None if array.flags.c_contiguous or not array.nbytes else array.strides
    pointer = int(array.gpudata) if array.nbytes else 0
    return Array(
        array, pointer, array.shape, array.dtype, array.nbytes, True, None, name, True, strides
    )


def _cupy_reader(cupy: Any) -> Reader:
    current, platform = cupy.cuda.get_current_stream, "hip" if cupy.cuda.runtime.is_hip else "cuda"

    def read(name: str, array: Any) -> Array:
        nbytes = array.nbytes
        return Array(
            array, array.data.ptr if nbytes else 0, array.shape, array.dtype, nbytes,
            True, current().ptr or DEFAULT_STREAM, name, True,
            None if array._c_contiguous or not nbytes else array.strides, None, platform,
        )  # fmt: skip

    return read


def _tensor_reader(torch: Any) -> Reader:
    """Each question to a tensor costs the host, so the rare ones come only after a doubt."""
    names = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    dtypes = {getattr(torch, x, None): np.dtype(x) for x in ("bool", "float16", *names, *DTYPES)}
    platform = "hip" if torch.version.hip else "cuda"
    # The public `current_stream` builds an object, which costs as much as the launch itself.
    current: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

    def read(name: str, tensor: Any) -> Array:
        try:
            dtype, pointer = dtypes[tensor.dtype], tensor.data_ptr()
        except (KeyError, RuntimeError):
            raise _refusal(name, tensor) from None
        if tensor.requires_grad or tensor.is_neg() or (dtype.kind == "c" and tensor.is_conj()):
            raise _refusal(name, tensor)
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(step * dtype.itemsize for step in tensor.stride())
        if tensor.is_cuda:
            ordinal = tensor.get_device()
            return Array(
                tensor, pointer, (*tensor.shape,), dtype, tensor.nbytes,
                True, current(ordinal) or DEFAULT_STREAM, name, True, strides, ordinal, platform,
            )  # fmt: skip
        if not tensor.is_cpu:
            raise _refusal(name, tensor)
        # Its own `numpy()` would forbid the tensor to be resized for good.
        found = Array(tensor, pointer, (*tensor.shape,), dtype, tensor.nbytes, strides=strides)
        return look_at_numpy(name, as_numpy(found))

    return read


def _refusal(name: str, tensor: Any) -> SmmError:
    """Return why a tensor cannot be used as it is."""
    if not (tensor.is_cuda or tensor.is_cpu):
        return SmmTypeError(
            f"{name} is a PyTorch tensor on {tensor.device}; pass {name}.cpu() or {name}.cuda()"
        )
    if tensor.is_conj() or tensor.is_neg():
        return SmmValueError(
            f"{name} is conjugated or negated lazily; pass {name}.resolve_conj().resolve_neg()"
        )
    if tensor.requires_grad:
        return SmmValueError(f"{name} requires a gradient, which smm has not; pass {name}.detach()")
    if tensor.layout is not sys.modules["torch"].strided:
        return SmmTypeError(f"{name} has the layout {tensor.layout}; pass {name}.to_dense()")
    if tensor.dtype.itemsize < 4:
        return SmmTypeError(f"{name} has dtype {tensor.dtype}; pass {name}.float()")
    return SmmTypeError(f"{name} has no plain memory, as under vmap; pass an ordinary tensor")
