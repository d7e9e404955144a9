"""The few driver calls that PyCUDA lacks: those on other libraries' streams and pointers."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from smm._codegen.source import Source
from smm._core.errors import DeviceError

_library = ctypes.CDLL("libcuda.so.1")
_quick_library = ctypes.PyDLL("libcuda.so.1")  # Keeps Python's lock, for calls that never wait.

_NOT_READY = 600
_POINTER_CONTEXT, _POINTER_MEMORY_TYPE, _POINTER_DEVICE_ORDINAL = 1, 2, 9
_POINTER_ATTRIBUTES = (c_int * 3)(_POINTER_CONTEXT, _POINTER_MEMORY_TYPE, _POINTER_DEVICE_ORDINAL)
_EVENT_DISABLE_TIMING, _MOST_DYNAMIC_SHARED_BYTES = 2, 8

RELAXED_CAPTURE = 2
FAULT_REMEDY = "after a fault in any kernel, CUDA works again only in a new process"
_REMEDIES = {
    400: "pass a live stream of the GPU that holds the arrays",
    **dict.fromkeys(range(900, 910), "make the plan before the capture of a CUDA graph begins"),
}


def _check(name: str, status: int) -> None:
    if status and status != _NOT_READY:
        text = c_char_p()
        _library.cuGetErrorString(status, byref(text))
        cause = (text.value or b"unknown error").decode()
        raise DeviceError(f"{name} failed: {cause}; {_REMEDIES.get(status, FAULT_REMEDY)}")


def _function(name: str, *argtypes: Any) -> Callable[..., bool]:
    """Return a driver function that raises on failure, and returns False for "not ready"."""
    function = _library[name]
    function.argtypes = argtypes

    def call(*arguments: Any) -> bool:
        if status := function(*arguments):
            _check(name, status)
        return not status

    return call


record_event = _function("cuEventRecord", c_void_p, c_void_p)
has_happened = _function("cuEventQuery", c_void_p)
synchronize_stream = _function("cuStreamSynchronize", c_void_p)
set_bytes = _function("cuMemsetD8Async", c_void_p, ctypes.c_ubyte, c_size_t, c_void_p)
copy_bytes = _function("cuMemcpyAsync", c_void_p, c_void_p, c_size_t, c_void_p)
_create_event = _function("cuEventCreate", c_void_p, c_uint)
wait_event = _function("cuStreamWaitEvent", c_void_p, c_void_p, c_uint)
_is_capturing = _function("cuStreamIsCapturing", c_void_p, c_void_p)
_exchange_capture_mode = _function("cuThreadExchangeStreamCaptureMode", c_void_p)
_pointer_attributes = _function("cuPointerGetAttributes", c_uint, c_void_p, c_void_p, c_void_p)
_load_module = _function("cuModuleLoadData", c_void_p, c_char_p)
_get_function = _function("cuModuleGetFunction", c_void_p, c_void_p, c_char_p)
_set_attribute = _function("cuFuncSetAttribute", c_void_p, c_int, c_int)
_occupancy = _function(
    "cuOccupancyMaxActiveBlocksPerMultiprocessor", c_void_p, c_void_p, c_int, c_size_t
)
_current_context = _quick_library.cuCtxGetCurrent


def create_event() -> int:
    """Return an event that only orders work."""
    event = c_void_p()
    _create_event(byref(event), _EVENT_DISABLE_TIMING)
    return event.value or 0


def order_after(earlier: int, later: int, event: int) -> None:
    """Make the stream `later` wait for what the stream `earlier` holds now."""
    record_event(event, earlier)
    wait_event(later, event, 0)


def is_capturing(stream: int) -> bool:
    """Tell whether a stream's work goes into a CUDA graph."""
    status = c_int()
    _is_capturing(stream, byref(status))
    return status.value != 0


def may_use_default_stream() -> bool:
    """False while a stream that waits for the default one is being captured."""
    return not _library.cuStreamIsCapturing(None, byref(c_int()))


def exchange_capture_mode(mode: int) -> int:
    """Set what this thread may do while a graph is being captured; return the setting before."""
    value = c_int(mode)
    _exchange_capture_mode(byref(value))
    return value.value


def current_context() -> int | None:
    """Return the handle of this thread's context."""
    context = c_void_p()
    _current_context(byref(context))
    return context.value


def place_of(pointer: int) -> tuple[int | None, int | None]:
    """Return a pointer's GPU, or None for unknown memory; and its context, if it has one."""
    context, memory_type, ordinal = values = c_void_p(), c_uint(), c_int()
    places = (c_void_p * 3)(*map(ctypes.addressof, values))
    _pointer_attributes(3, _POINTER_ATTRIBUTES, places, pointer)
    return ordinal.value if memory_type.value else None, context.value


def occupancy(binary: bytes, source: Source) -> int:
    """Return a kernel's thread blocks on one multiprocessor. PyCUDA hides its own handle of it."""
    module, function, blocks = c_void_p(), c_void_p(), c_int()
    _load_module(byref(module), binary)
    _get_function(byref(function), module, source.name.encode())
    _set_attribute(function, _MOST_DYNAMIC_SHARED_BYTES, source.shared_bytes)
    _occupancy(byref(blocks), function, source.threads, source.shared_bytes)
    _function("cuModuleUnload", c_void_p)(module)
    return blocks.value
