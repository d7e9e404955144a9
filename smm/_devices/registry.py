"""Which device serves a call. Each is opened on first use, and then kept."""

import ctypes
import functools
import os
import re
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from smm._codegen.rtc import WHEELS_REMEDY
from smm._core.arrays import Array
from smm._core.errors import CompileError, DeviceError, SmmTypeError, SmmValueError
from smm._core.libraries import for_numpy, is_device_array, look_at
from smm._devices.cpu import CpuDevice
from smm._devices.device import Device

_NAME = re.compile(r"cpu|(cuda|hip)(?::([0-9]{1,4}))?")
_AMD_DRIVER = Path("/dev/kfd")

_opened: dict[str, Device] = {}
_lock = threading.Lock()


def named_device(device: Any, argument: str = "device") -> Device:
    """Return the device for "cpu", "cuda", "hip" or a numbered GPU such as "cuda:1"."""
    if type(device) is str and (known := _opened.get(device)):
        return known
    platform, ordinal = _parse(device, argument)
    name = "cpu" if platform == "cpu" else f"{platform}:{ordinal or 0}"
    if name not in _opened:
        with _lock:
            if name not in _opened:
                _opened[name] = CpuDevice() if name == "cpu" else _open_gpu(platform, ordinal or 0)
    return _opened[name]


def device_for(device: Any, *arrays: Array) -> Device:
    """Return the device for a call's `device` argument and its arrays, all on one side."""
    first = arrays[0]
    if not first.on_device:
        return named_device("cpu" if device is None else device)
    if device is None and (known := _opened.get(f"{first.platform}:{first.ordinal}")):
        return known  # The array has told all.
    platform, ordinal = (_platform_of(arrays), None) if device is None else _parse(device, "device")
    if platform == "cpu":
        raise SmmValueError(
            f"device is {device!r}, but {first.name} is on a GPU; leave device out, or pass "
            "NumPy arrays"
        )
    if ordinal is None:
        placed = next((each for each in arrays if each.nbytes or each.ordinal is not None), None)
        ordinal = gpu_module(platform).ordinal_of(placed) if placed else 0
    return named_device(f"{platform}:{ordinal}")


def on_host(name: str, array: Any, stream: Any = None) -> Any:
    """Return host data as it is, and wait for a copy of a device array."""
    if not is_device_array(array):
        return for_numpy(name, array)
    found = look_at(array, name)
    return device_for(None, found).download(found, stream)


def device_setting() -> str:
    return os.environ.get("SMM_DEVICE", "").strip()


def default_device() -> Device:
    """Return the device for `$SMM_DEVICE`, else for an NVIDIA GPU, else for the CPU."""
    return device_in_turn(None, 0)


def chosen_device(device: str | None) -> Device:
    """Return the device for a `device` that may be left to the default."""
    return default_device() if device is None else named_device(device)


def device_in_turn(device: Any, turn: int) -> Device:
    """Do the same for one of a node's processes, which take turns at GPUs without a number.

    No other GPU is opened, since that takes its memory, and may lock out its own process.
    """
    argument = "device"
    if device is None:
        device, argument = device_setting() or _best_device(turn), "SMM_DEVICE"
    platform, ordinal = _parse(device, argument)
    if turn and platform != "cpu" and ordinal is None:
        device = f"{platform}:{turn % gpu_module(platform).device_count()}"
    return named_device(device)


def synchronize() -> None:
    """Wait until every device that smm has used has finished its work."""
    for device in list(_opened.values()):
        device.synchronize()


def _parse(device: Any, argument: str) -> tuple[str, int | None]:
    remedy = 'use "cpu", "cuda", "hip", or a numbered GPU such as "cuda:1"'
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
        from smm._devices.cuda import device as device
    except ImportError as error:
        raise DeviceError(f"cuda-bindings cannot be imported ({error}); {WHEELS_REMEDY}") from error
    device.device_count()
    return device


@functools.cache
def _hip() -> ModuleType:
    """Import the HIP back end, and start the runtime."""
    try:
        from smm._devices.hip import device as device
    except ImportError as error:
        raise DeviceError(
            f"hip-python cannot be imported ({error}); install it with: pip install hip-python"
        ) from error
    device.device_count()
    return device


def gpu_module(platform: str) -> ModuleType:
    """Return the back end for "cuda" or "hip", or raise a `DeviceError` with the remedy."""
    if platform == "cuda":
        return _cuda()
    if not _has_amd_driver():
        raise DeviceError(f"no AMD GPU driver was found ({_AMD_DRIVER}); install one, or use 'cpu'")
    return _hip()


def _open_gpu(platform: str, ordinal: int) -> Device:
    module = gpu_module(platform)
    count = module.device_count()
    if ordinal >= count:
        raise DeviceError(
            f"there is no {platform}:{ordinal}; use {platform}:0 to {platform}:{count - 1}"
        )
    device: Device = (module.CudaDevice if platform == "cuda" else module.HipDevice)(ordinal)
    return device


def _platform_of(arrays: Sequence[Array]) -> str:
    """Some arrays do not name their platform. Then, beside CUDA, HIP is asked if it is in use."""
    if named := next((each.platform for each in arrays if each.platform), None):
        return named
    if not _has_amd_driver():
        return "cuda"
    if any(name.startswith("hip") for name in list(_opened)) and any(map(_hip().knows, arrays)):
        return "hip"
    return "cuda" if _driver() else "hip"


@functools.cache
def _has_amd_driver() -> bool:
    return _AMD_DRIVER.exists()


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def _best_device(turn: int) -> str:
    stub_library, no_device = 34, 100
    driver = _driver()
    if not driver or driver.cuInit(0) in (stub_library, no_device):
        return "cpu"
    try:
        _ = device_in_turn("cuda", turn).compiler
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
