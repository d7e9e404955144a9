"""All that differs where PyCUDA is installed: it launches on its own streams and the default one.

It takes no other stream, and hides its handles. So each binary is loaded by the driver as well.
"""

import sys
from collections.abc import Callable
from typing import Any

from smm._codegen.source import Source
from smm._core.arrays import DEFAULT_STREAM
from smm._core.errors import DeviceError, SmmValueError
from smm._devices.cuda.driver import FAULT_REMEDY
from smm._devices.device import Launch

try:
    from pycuda import driver
except ImportError:
    driver = None

IS_INSTALLED = driver is not None
ALLOCATION_ERRORS = (driver.MemoryError,) if driver else ()


def load_module(ordinal: int, binary: bytes) -> Any:
    """Return PyCUDA's own module, or None. It may leave another context current."""
    if not driver:
        return None
    context = driver.Device(ordinal).retain_primary_context()
    context.push()
    try:
        return _checked(driver.module_from_buffer, binary), context
    finally:
        context.pop()


def find_function(module: Any, source: Source) -> Any:
    if not module:
        return None
    function = _checked(module[0].get_function, source.name)
    limit = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(function.set_attribute, limit, source.shared_bytes)
    return function


def launches_on(stream: Any, handle: int) -> bool:
    """Tell whether `start` can take a user's stream, given with its handle."""
    return handle == DEFAULT_STREAM or type(stream) is driver.Stream


def start(launch: Launch, packed: bytearray, stream: Any) -> None:
    source, stream = launch.source, stream if type(stream) is driver.Stream else None
    # PyCUDA's public calls end in this one, but would first pack the arguments again.
    _checked(
        launch.function.of_pycuda._launch_kernel,
        (launch.grid,), (source.threads,), packed, source.shared_bytes, stream,
    )  # fmt: skip


def empty_like(like: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Return a GPUArray from the allocator of another."""
    if driver.Context.get_current() is None:
        raise SmmValueError("PyCUDA has no context on this thread to allocate in; push one")
    return sys.modules["pycuda.gpuarray"].empty(shape, dtype, allocator=like.allocator)


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except driver.Error as error:
        raise DeviceError(f"PyCUDA reported a failure: {error}; {FAULT_REMEDY}") from error
