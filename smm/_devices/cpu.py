"""The CPU: generated C, loaded with ctypes, which releases the GIL for each call.

A kernel is `void name(struct Job *job, void *workspace)`. All threads of a launch call it with the
same job, which holds the arguments, and claim their tasks from a counter in it.
"""

import ctypes
import functools
import itertools
import platform
import re
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._codegen import cache
from smm._codegen.compilers import CCompiler
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.errors import CompileError
from smm._core.integers import ceil_div, round_up
from smm._core.libraries import look_at
from smm._core.memo import remembered
from smm._core.streams import stream_handle
from smm._core.threads import run_interruptibly, run_on_threads, thread_count
from smm._devices.device import Device, Launch, Queue

CACHE_LINE = 64
BYTES_PER_THREAD = 2**20
"""Less than this is moved sooner than another thread is woken."""

_CLAIMS_PER_THREAD = 16
_CPU_INFO = Path("/proc/cpuinfo")
_NO_MEMORY = look_at(np.empty(0))


def useful_threads(tasks: int, work: int, work_per_thread: int) -> int:
    """Return the threads for some work, if each is worth waking only for so much of it."""
    most = min(tasks, ceil_div(work, work_per_thread))
    return min(most, thread_count()) if most > 1 else most


def claiming(tasks: int, threads: int) -> dict[str, int]:
    """Return the last fields of a job, through which threads share tasks. See common/job.j2."""
    return {"tasks": tasks, "claim": ceil_div(tasks, threads * _CLAIMS_PER_THREAD), "next_task": 0}


class LongLaunch(Launch):
    """A job that an interrupt stops with tasks undone. It costs the start of a thread."""


class CpuDevice(Device):
    """The host's cores. Their work is finished when a call returns."""

    name = "cpu"
    is_host = True
    cache_bytes = 2**20

    def __init__(self) -> None:
        super().__init__()
        self.model = processor_model()
        self._spare: deque[Array] = deque(maxlen=1)
        """The latest closed queue's workspace. Freed with a result of like size, it would make the
        C library return both to the system, and every call would pay for new pages."""

    @remembered
    def compiler(self) -> CCompiler:
        """Found on first use: the host's memory serves a GPU without it."""
        return CCompiler()

    @remembered
    def target(self) -> Target:
        return self.compiler.target

    def queue(self, stream: Any = None, *arrays: Array) -> AbstractContextManager[Queue]:
        if stream is not None:
            stream_handle(stream)  # Checked as anywhere, though the CPU has nothing to order.
        return CpuQueue(self, self._spare)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return _own(np.empty(shape, dtype))

    def upload(self, array: NDArray[Any]) -> Array:
        return look_at(np.asarray(array, order="C"))

    def load_module(self, binary: bytes) -> Any:
        return load_library(binary)

    def find_function(self, module: Any, source: Source) -> Any:
        function = module[source.name]
        function.argtypes, function.restype = (ctypes.c_void_p,) * 2, None
        return function

    def describe(self) -> str:
        return f"cpu, {self.model}, {thread_count()} threads, {self.compiler.version}"


class CpuQueue(Queue):
    def __init__(self, device: Device, spare: deque[Array]) -> None:
        self.device, self._memory, self._spare = device, _NO_MEMORY, spare

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        memory, self._memory = self._memory, _NO_MEMORY
        if memory.nbytes:
            self._spare.append(memory)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return _own(np.zeros(shape, dtype))  # Pages that stay zero are never touched.

    def reserve(self, launch: Launch) -> None:
        nbytes = launch.grid * round_up(launch.source.shared_bytes, CACHE_LINE) + CACHE_LINE
        if self._spare and not self._memory.nbytes:
            with suppress(IndexError):  # Another thread was quicker.
                self._memory = self._spare.pop()
        if nbytes > self._memory.nbytes:
            self._memory = self.empty(nbytes, np.uint8)

    def start(self, launch: Launch, packed: bytearray) -> None:
        if not isinstance(launch, LongLaunch):
            return self._run(launch, packed)
        offset, _ = launch.source.arguments.fields["tasks"]
        tasks = ctypes.c_longlong.from_buffer(packed, offset)  # It is written in one store.
        return run_interruptibly(
            lambda: self._run(launch, packed), stop=lambda: setattr(tasks, "value", -1)
        )

    def _run(self, launch: Launch, packed: bytearray) -> None:
        """Each thread's workspace has cache lines of its own."""
        job = ctypes.byref(ctypes.c_char.from_buffer(packed))
        if not launch.source.shared_bytes:
            return run_on_threads(functools.partial(launch.function, job, None), launch.grid)
        self.reserve(launch)
        workspaces = itertools.count(
            round_up(self._memory.pointer, CACHE_LINE),
            round_up(launch.source.shared_bytes, CACHE_LINE),
        )
        return run_on_threads(lambda: launch.function(job, next(workspaces)), launch.grid)

    def clear(self, array: Array) -> None:
        array.owner.fill(0)

    def copy(self, destination: Array, source: Array) -> None:
        """Give each thread one long part, which is what the C library copies fastest."""
        threads = max(1, min(thread_count(), source.nbytes // BYTES_PER_THREAD))
        to, origin = (np.array_split(each.owner.ravel(), threads) for each in (destination, source))
        parts = iter(list(zip(to, origin, strict=True)))

        def work() -> None:
            for part in parts:
                np.copyto(*part)

        run_on_threads(work, threads)

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.owner)


def _own(array: NDArray[Any]) -> Array:
    """Do as `look_at` does, in a third of the time, for an array that was just made."""
    if not array.nbytes:
        return look_at(array)
    pointer = ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return Array(array, pointer, array.shape, array.dtype, array.nbytes, on_device=False)


def load_library(binary: bytes, load: Callable[[str], ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Load a private copy of a shared library, so that the cache may change underneath."""
    try:
        with cache.executable_scratch() as folder:
            path = Path(folder, "kernel.so")
            path.write_bytes(binary)
            return load(str(path))
    except OSError as error:
        raise CompileError(
            f"cannot load a compiled kernel: {error}; set $SMM_CACHE_DIR to a folder that is "
            "writable and allows programs to run"
        ) from error


def processor_model() -> str:
    """Return the name that the processor's tuning table is kept under."""
    return processor_names()[-1]


@functools.cache
def processor_names() -> tuple[str, ...]:
    """Return the names whose tuning tables apply to the processor, the most exact last.

    ARM's models share a name, such as "aarch64", and differ in the numbers of their cores' designs.
    """
    text = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    match = re.search(r"model name\s*: (.+)", text)
    name = match[1].strip() if match else platform.machine()
    cores = re.findall(r"CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)", text, re.DOTALL)
    designs = sorted({f"{implementer}:{part}" for implementer, part in cores})
    return (name, " ".join([platform.machine(), *designs])) if designs else (name,)
