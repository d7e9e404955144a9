"""Running the kernels of templates/team/, which serve the CPU and the GPU alike.

On a GPU they run on the default stream. Arguments are arrays, None for a null pointer, ints and
floats.
"""

import ctypes
import functools
import re
from typing import Any

import numpy as np

from smm._codegen.rendering import Source, number_settings, render
from smm._codegen.targets import Target
from smm._core.arrays import DEFAULT_STREAM, Operand, look_at
from smm._core.integers import ceil_div
from smm._core.threads import run_on_threads
from smm._devices.cpu import CpuBackend
from smm._devices.device import Backend
from smm._devices.gpu import DeviceArray, GpuBackend
from smm._devices.jobs import claim_size, useful_threads

_GPU_THREADS = 128
_RESIDENT_TEAMS, _WAVES = 64, 8
"""On a multiprocessor. Several waves of teams end evenly, but each team needs its own scratch."""
_WORK_PER_THREAD = 200_000
_MOST_SCRATCH_BYTES = 256 * 2**20

# Leads a queue's arrays, so that those of other libraries are ordered with the default stream.
_ON_DEFAULT_STREAM = Operand("", None, 0, (0,), np.dtype(np.uint8), 0, True, stream=DEFAULT_STREAM)


class Teams:
    """The teams that share one kernel's items. `work` is roughly the operations in all of them."""

    def __init__(self, backend: Backend, items: int, work: int, scratch_bytes: int = 0) -> None:
        if isinstance(backend, GpuBackend):
            most = backend.multiprocessors * _RESIDENT_TEAMS * (1 if scratch_bytes else _WAVES)
        else:
            most = useful_threads(items, work, _WORK_PER_THREAD)
        self._backend, self._items, self._scratch_bytes = backend, items, scratch_bytes
        self._count = max(1, min(most, items, _MOST_SCRATCH_BYTES // max(scratch_bytes, 1)))

    def scratch(self) -> Any:
        """Return `scratch_bytes` of zeros for each team."""
        return zeros(self._backend, (self._count * self._scratch_bytes,), np.uint8)

    def run(self, template: str, dtype: Any, *arguments: Any, **switches: Any) -> None:
        if self._items:
            name = np.dtype(dtype).char
            self.run_source(_source(template, self._backend.target, name, **switches), *arguments)

    def run_source(self, source: Source, *arguments: Any) -> None:
        backend = self._backend
        if isinstance(backend, CpuBackend):
            self._run_on_threads(backend.load(source), arguments)
            return
        assert isinstance(backend, GpuBackend)
        function = backend.load(source, _signature(*map(type, arguments)))
        values = [each if type(each) in (int, float) else pointer_of(each) for each in arguments]
        blocks = ceil_div(self._count * backend.target.warp, _GPU_THREADS)
        foreign = (each for each in arguments if isinstance(each, Operand))
        with backend.queue(None, _ON_DEFAULT_STREAM, *foreign) as queue:
            queue.launch(function, blocks, _GPU_THREADS, 0, self._items, self._count, *values)

    def _run_on_threads(self, function: Any, arguments: tuple[Any, ...]) -> None:
        next_item, workers = ctypes.c_longlong(0), iter(range(self._count))
        claim, values = claim_size(self._items, self._count), list(map(_to_c, arguments))

        def work() -> None:
            own = map(_to_c, (claim, next(workers), self._items))
            function(ctypes.byref(next_item), *own, *values)

        run_on_threads(work, self._count)


def pointer_of(array: Any) -> int:
    """Return the address of one of smm's own arrays, of an `Operand`, or of None."""
    if isinstance(array, DeviceArray | Operand):
        return array.pointer
    return 0 if array is None else int(array.ctypes.data)


def zeros(backend: Backend, shape: tuple[int, ...], dtype: Any, like: Any = None) -> Any:
    """Return a new array of zeros, from the library of `like` if that is given."""
    if backend.is_host:
        return np.zeros(shape, dtype)
    array = backend.ordered(shape, dtype) if like is None else backend.empty(shape, dtype, like)
    found = look_at("the result", array)
    with backend.queue(None, _ON_DEFAULT_STREAM, found) as queue:
        backend.scale(found, 0, queue)
    return array


@functools.cache
def _source(template: str, target: Target, dtype: str, **switches: Any) -> Source:
    words = re.findall(r"\w+", str([template, dtype, *switches.values()]))
    name = "_".join(["smm", *words])
    return render(f"team/{template}", name, target, **number_settings(dtype), **switches)


@functools.cache
def _signature(*kinds: type) -> str:
    return "qq" + "".join({int: "q", float: "d"}.get(kind, "P") for kind in kinds)


def _to_c(value: Any) -> Any:
    if type(value) is int:
        return ctypes.c_longlong(value)
    return ctypes.c_double(value) if type(value) is float else ctypes.c_void_p(pointer_of(value))
