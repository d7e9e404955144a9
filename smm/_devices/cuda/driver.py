"""Calls into NVIDIA's driver that raise smm's errors. Handles are plain integers."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, Self

from cuda.bindings import driver as cu

from smm._core.arrays import DEFAULT_STREAM
from smm._core.errors import DeviceError, SmmError, SmmMemoryError
from smm._devices.device import Launch

FAULT_REMEDY = "after a fault in any kernel, CUDA works again only in a new process"
RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

_OUT_OF_MEMORY, _NOT_READY = 2, 600
_REMEDIES = {
    **dict.fromkeys(
        (200, 209, 222), "the driver may be older than the compiler; see python -m smm"
    ),
    400: "pass a live stream of the GPU that holds the arrays",
    **dict.fromkeys(range(900, 910), "make the plan before the capture of a CUDA graph begins"),
}
_MOST_ARGUMENT_BYTES = 4096


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of the driver, and return its first result if it has one."""
    answer = function(*arguments)
    if answer[0]:
        raise failure(function, answer[0])
    return answer[1] if len(answer) > 1 else None


def failure(function: Callable[..., Any], status: Any) -> SmmError:
    if status == _OUT_OF_MEMORY:
        return SmmMemoryError("the GPU is out of memory; free some arrays, or split the work")
    cause = (cu.cuGetErrorString(status)[1] or b"unknown error").decode()
    remedy = _REMEDIES.get(int(status), FAULT_REMEDY)
    return DeviceError(f"{function.__name__} failed: {cause}; {remedy}")


def new_stream() -> int:
    """Return a stream that does not wait for the default one."""
    return int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def new_event() -> Any:
    """Return an event that only orders work."""
    return call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def has_happened(event: Any) -> bool:
    (status,) = cu.cuEventQuery(event)
    if status and status != _NOT_READY:
        raise failure(cu.cuEventQuery, status)
    return not status


def wait_for(stream: int) -> None:
    """Wait for a stream, even while another is being captured."""
    _, mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)
    try:
        call(cu.cuStreamSynchronize, stream)
    finally:
        if mode is not None:
            cu.cuThreadExchangeStreamCaptureMode(mode)


def may_use_default_stream() -> bool:
    """False while a stream that waits for the default one is being captured."""
    return not cu.cuStreamIsCapturing(DEFAULT_STREAM)[0]


class _Arguments(threading.local):
    """A kernel's packed arguments, in the form of cuLaunchKernel's `extra`."""

    def __init__(self) -> None:
        packed, size = ctypes.create_string_buffer(_MOST_ARGUMENT_BYTES), ctypes.c_size_t()
        self._extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size))
        self.parts = memoryview(packed).cast("B"), size, ctypes.addressof(self._extra)


_arguments = _Arguments()


def start(launch: Launch, packed: bytearray, stream: int) -> None:
    """Start a kernel on any stream."""
    view, size, extra = _arguments.parts
    view[: len(packed)], size.value, source = packed, len(packed), launch.source
    (status,) = cu.cuLaunchKernel(
        launch.function.handle, launch.grid, 1, 1, source.threads, 1, 1, source.shared_bytes,
        stream, 0, extra,
    )  # fmt: skip
    if status:
        raise failure(cu.cuLaunchKernel, status)


class Event:
    """A point in time on the default stream, of the GPU that is current."""

    def __init__(self) -> None:
        self._handle = call(cu.cuEventCreate, 0)

    def record(self) -> None:
        call(cu.cuEventRecord, self._handle, DEFAULT_STREAM)

    def synchronize(self) -> Self:
        call(cu.cuEventSynchronize, self._handle)
        return self

    def time_since(self, start: Self) -> float:
        """cuda-bindings 13 has only a form of this call that drivers before 12.8 lack."""
        events, found = (ctypes.c_void_p(int(x._handle)) for x in (start, self)), ctypes.c_float()
        if status := ctypes.CDLL("libcuda.so.1").cuEventElapsedTime(ctypes.byref(found), *events):
            raise failure(cu.cuEventElapsedTime, cu.CUresult(status))
        return found.value
