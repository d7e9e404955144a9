"""Other libraries' streams, as the drivers' handles."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from smm._core.arrays import DEFAULT_STREAM, is_from
from smm._core.errors import SmmTypeError, SmmValueError

_HANDLE_NAMES = {"torch": "cuda_stream", "cupy": "ptr", "pycuda": "handle"}


def stream_handle(stream: Any) -> int:
    """Return the handle of a user's stream, which may be that handle itself."""
    read = _reader(stream.__class__)
    handle = read(stream) if read else stream
    if type(handle) is int and 4096 <= handle < 2**64:
        return handle
    if type(handle) is not int and not isinstance(handle, np.integer):
        raise SmmTypeError(
            f"stream has type {type(stream).__name__}; pass an integer handle, or a PyCUDA, CuPy "
            "or PyTorch stream"
        )
    # The driver reads any handle but its three constants as an address.
    if not (0 <= handle <= 2 or 4096 <= handle < 2**64):
        raise SmmValueError(f"stream is {handle}, which is not a stream's handle; pass the stream")
    return int(handle) or DEFAULT_STREAM


def current_stream(platform: str, ordinal: int) -> int | None:
    """Return the stream that this thread has chosen in PyTorch, or else in CuPy, if it has."""
    torch, cupy, is_hip = sys.modules.get("torch"), sys.modules.get("cupy"), platform == "hip"
    uses_torch = torch and torch.cuda.is_initialized() and bool(torch.version.hip) == is_hip
    if torch and uses_torch and (handle := torch._C._cuda_getCurrentRawStream(ordinal)):
        return int(handle)
    if cupy and cupy.cuda.runtime.is_hip == is_hip:
        return cupy.cuda.get_current_stream(ordinal).ptr or None
    return None


@functools.lru_cache(maxsize=64)
def _reader(kind: type) -> Callable[[Any], Any] | None:
    if is_from(kind, "torch", "Stream") and not is_from(kind, "torch.cuda", "Stream"):
        return _of_any_torch_stream
    if is_from(kind, "cuda.bindings.driver", "CUstream"):
        return int
    if any(base.__name__.endswith("Stream") for base in kind.__mro__):  # Arrays have a `ptr` too.
        for base in kind.__mro__:
            if name := _HANDLE_NAMES.get(base.__module__.partition(".")[0]):
                return functools.partial(_attribute, name)
    return _by_protocol if hasattr(kind, "__cuda_stream__") else None


def _of_any_torch_stream(stream: Any) -> Any:
    if stream.device.type != "cuda":
        return DEFAULT_STREAM
    names = "stream_id", "device_index", "device_type"
    return sys.modules["torch"].cuda.Stream(**{x: getattr(stream, x) for x in names}).cuda_stream


def _attribute(name: str, stream: Any) -> Any:
    return getattr(stream, name, None)


def _by_protocol(stream: Any) -> Any:
    return stream.__cuda_stream__()[1]
