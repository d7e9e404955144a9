"""Which back end serves a call. Each is opened on first use, and then kept."""

import ctypes
import functools
import os
import re
import threading
import warnings
from types import ModuleType
from typing import Any

from smm._backends.base import Backend
from smm._backends.cpu import CpuBackend
from smm._core.arrays import Operand, is_device_array, look_at
from smm._core.errors import CompileError, DeviceError, SmmTypeError, SmmValueError

_NAME = re.compile(r"cpu|(cuda|hip)(?::([0-9]{1,4}))?")

_opened: dict[str, Backend] = {}
_lock = threading.Lock()


def named_backend(device: Any, argument: str = "device") -> Backend:
    """Return the back end for "cpu", "cuda" or "cuda:1"."""
    platform, ordinal = _parse(device, argument)
    if platform == "hip":
        raise DeviceError(
            f"{argument} is {device!r}, but smm cannot launch on AMD GPUs; use 'cpu', or generate "
            "HIP source with smm-generate --target hip"
        )
    name = "cpu" if platform == "cpu" else f"cuda:{ordinal or 0}"
    if name not in _opened:
        with _lock:
            if name not in _opened:
                _opened[name] = CpuBackend() if name == "cpu" else _open_cuda(ordinal or 0)
    return _opened[name]


def backend_for(device: Any, *operands: Operand) -> Backend:
    """Return the back end for a call's `device` argument and its arrays, all on one side."""
    first = operands[0]
    if not first.on_device:
        return named_backend("cpu" if device is None else device)
    platform, ordinal = ("cuda", None) if device is None else _parse(device, "device")
    if platform != "cuda":
        raise SmmValueError(
            f"device is {device!r}, but {first.name} is on a CUDA GPU; leave device out, or pass "
            "NumPy arrays"
        )
    if ordinal is None:
        placed = next((each for each in operands if each.nbytes or each.ordinal is not None), None)
        ordinal = _cuda().ordinal_of(placed) if placed else 0
    return named_backend(f"cuda:{ordinal}")


def on_host(name: str, array: Any, stream: Any = None) -> Any:
    """Return host data as it is, and wait for a copy of a device array."""
    if not is_device_array(array):
        return array
    return backend_for(None, look_at(name, array)).download(array, stream)


def default_backend() -> Backend:
    """Return the back end for `$SMM_DEVICE`, else for the GPU, else for the CPU."""
    setting = os.environ.get("SMM_DEVICE", "").strip()
    return named_backend(setting or _best_device(), "SMM_DEVICE")


def chosen_backend(device: str | None) -> Backend:
    """Return the back end for a `device` that may be left to the default."""
    return default_backend() if device is None else named_backend(device)


def synchronize() -> None:
    """Wait until every device that smm has used has finished its work."""
    for backend in list(_opened.values()):
        backend.synchronize()


def _parse(device: Any, argument: str) -> tuple[str, int | None]:
    remedy = 'use "cpu", "cuda", or a numbered GPU such as "cuda:1"'
    if not isinstance(device, str):
        raise SmmTypeError(f"{argument} is {device!r}, not a string; {remedy}")
    match = _NAME.fullmatch(device)
    if not match:
        raise SmmValueError(f"{argument} is {device!r}; {remedy}")
    return match[1] or "cpu", int(match[2]) if match[2] else None


@functools.cache
def _cuda() -> ModuleType:
    """Import the CUDA back end, and start the driver."""
    if not _driver():
        raise DeviceError("no NVIDIA driver was found (libcuda.so.1); install one, or use 'cpu'")
    try:
        from smm._backends.cuda import backend
    except ImportError as error:
        raise DeviceError(
            f"PyCUDA cannot be imported ({error}); install it with: pip install pycuda"
        ) from error
    backend.device_count()
    return backend


def _open_cuda(ordinal: int) -> Backend:
    count = _cuda().device_count()
    if ordinal >= count:
        raise DeviceError(f"there is no cuda:{ordinal}; use cuda:0 to cuda:{count - 1}")
    backend: Backend = _cuda().CudaBackend(ordinal)
    return backend


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def _best_device() -> str:
    stub_library, no_device = 34, 100
    driver = _driver()
    if not driver or driver.cuInit(0) in (stub_library, no_device):
        return "cpu"
    try:
        _ = named_backend("cuda").compiler
    except (CompileError, DeviceError, SmmValueError) as error:
        warnings.warn(f"using the CPU, since the GPU is unusable: {error}", stacklevel=2)
        return "cpu"
    return "cuda"


def _after_fork() -> None:
    """A thread of the parent may have held the lock, and its GPUs are of no use here."""
    global _lock
    _lock = threading.Lock()
    for name in [name for name in _opened if name != "cpu"]:
        del _opened[name]
    _best_device.cache_clear()


os.register_at_fork(after_in_child=_after_fork)
