"""Calls into HIP that raise smm's errors, on the GPU that they are meant for."""

import functools
import os
from typing import Any, Self

import hip as bindings

from smm._core.errors import DeviceError, SmmMemoryError
from smm._core.shared_libraries import mapped_library
from smm._devices.gpu import fork_message

hip: Any = bindings.hip

_DRIVER_REMEDY = "check the driver with rocminfo, and $HIP_VISIBLE_DEVICES"
_STREAM_REMEDY = "pass a live stream of the GPU that holds the arrays"
_REMEDIES = {
    "hipErrorNoDevice": _DRIVER_REMEDY,
    "hipErrorInvalidDevice": _DRIVER_REMEDY,
    "hipErrorInvalidHandle": _STREAM_REMEDY,
    "hipErrorContextIsDestroyed": _STREAM_REMEDY,
}
_FAULT_REMEDY = "after a fault in any kernel, HIP works again only in a new process"


def call(name: str, *arguments: Any) -> Any:
    """Call a function of HIP's runtime, and return its result if it has one."""
    try:
        status, *results = getattr(hip, name)(*arguments)
    except RuntimeError as error:
        raise DeviceError(
            f"HIP's runtime cannot be loaded ({error}); put ROCm's lib folder on $LD_LIBRARY_PATH, "
            "and install the release of hip-python that matches it"
        ) from error
    except ValueError:  # hip-python has made an enum of a result that a failed call never wrote.
        (status,), results = hip.hipGetLastError(), []
        if not status:
            raise
    if status:
        hip.hipGetLastError()  # Or PyTorch would find the error, and take it for its own.
        if status == hip.hipError_t.hipErrorOutOfMemory:
            raise SmmMemoryError(
                "the AMD GPU is out of memory; free some arrays, or split the work"
            )
        remedy = _REMEDIES.get(status.name, _FAULT_REMEDY)
        raise DeviceError(f"{name} failed with {status.name}; {remedy}")
    return results[0] if results else None


def ask(name: str, answer: Any, subject: int) -> Any:
    """Call a function that fills in a struct, which hip-python 6 and 7 take and 10 returns."""
    try:
        call(name, answer, subject)
    except TypeError:
        return call(name, subject)
    return answer


def call_blas(name: str, *arguments: Any) -> Any:
    """Call a function of hipBLAS, and return its result if it has one."""
    try:
        status, *results = getattr(bindings.hipblas, name)(*arguments)
    except (AttributeError, RuntimeError) as error:
        raise DeviceError(
            f"hipBLAS cannot be loaded ({error}); install ROCm's hipblas, and: "
            "pip install 'hip-python[libraries]'"
        ) from error
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if results else None


def blas_operation(op: str) -> Any:
    return bindings.hipblas.hipblasOperation_t[f"HIPBLAS_OP_{op}"]


@functools.cache
def _first_process() -> int:
    _share_runtime()
    return os.getpid()


def _share_runtime() -> None:
    """Have hip-python take the runtime that PyTorch has loaded. Two would not share pointers."""
    runtime, before = mapped_library("libamdhip64"), os.environ.get("ROCM_PATH")
    if runtime and (runtime.parents[1] / "lib" / "libamdhip64.so").exists():
        os.environ["ROCM_PATH"] = str(runtime.parents[1])  # Read at the first call.
        try:
            call("hipGetDeviceCount")
        finally:
            del os.environ["ROCM_PATH"]
            if before is not None:
                os.environ["ROCM_PATH"] = before


def check_process() -> None:
    if os.getpid() != _first_process():
        raise DeviceError(fork_message("HIP"))


class Event:
    """A point in time on the default stream, of the GPU that is current."""

    def __init__(self) -> None:
        self._handle = call("hipEventCreate")

    def record(self) -> None:
        call("hipEventRecord", self._handle, None)

    def synchronize(self) -> Self:
        call("hipEventSynchronize", self._handle)
        return self

    def time_since(self, start: Self) -> float:
        return float(call("hipEventElapsedTime", start._handle, self._handle))
