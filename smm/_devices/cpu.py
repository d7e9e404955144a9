"""The CPU back end: generated C, loaded with ctypes, which releases the GIL for each call."""

import ctypes
import functools
import math
import platform
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._codegen import cache
from smm._codegen.compilers import CCompiler
from smm._codegen.rendering import Source, render_kernel
from smm._core.arrays import Operand, stream_handle
from smm._core.errors import CompileError
from smm._core.integers import ceil_div
from smm._core.threads import run_on_threads, thread_count
from smm._devices.device import Backend, Product, Timing, as_scalar
from smm._devices.jobs import BYTES_PER_THREAD, claim_size, run_job, workspaces
from smm._stacks.kernels.cpu import HostLayout
from smm._stacks.kernels.family import Kernel
from smm._stacks.runs import Runs

# Work is counted in floating-point operations, with a fixed share for what an entry costs anyway.
_ENTRY_OVERHEAD = 256
_WORK_PER_WAKING = 3_000_000
_WORK_PER_SEGMENT = 1_000_000
_MOST_PARTS = 256
_LEAST_SEGMENT = 32


class CpuBackend(Backend):
    """The host's cores."""

    name = "cpu"
    is_host = True

    def __init__(self) -> None:
        self._functions: dict[str, Any] = {}
        self._compiler = CCompiler()
        self.target = self._compiler.target
        self.model = processor_model()

    @property
    def compiler(self) -> CCompiler:
        return self._compiler

    def load(self, source: Source) -> Any:
        """Return a source's function. It takes ctypes values, and its result is ignored."""
        if source.text not in self._functions:
            function = load_library(self.compiler.build(source.text))[source.name]
            function.restype = None
            self._functions[source.text] = function
        return self._functions[source.text]

    def bind(self, kernel: Kernel, runs: Runs) -> Product:
        return CpuProduct(self.load(render_kernel(kernel)), kernel, runs)

    def bind_in_place(self, kernel: Kernel, entries: Operand) -> Product:
        return self.bind(kernel, Runs(entries.array))

    def queue(self, stream: Any, *operands: Operand) -> AbstractContextManager[Any]:
        """The queue holds only the scratch memory that a product has reserved for its call."""
        if stream is not None:
            stream_handle(stream)  # Checked as anywhere, though the CPU has nothing to order.
        return nullcontext({})

    def scale(self, c: Operand, beta: complex, queue: Any) -> None:
        if beta == 0:
            c.array.fill(0)
            return
        with np.errstate(all="ignore"):
            np.multiply(c.array, as_scalar(beta, c.dtype), out=c.array)

    def empty(
        self, shape: tuple[int, ...], dtype: Any, like: Any = None, stream: Any = None
    ) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def download(self, array: Any, stream: Any = None) -> NDArray[Any]:
        return np.asarray(array)

    def view(self, array: Any, start: int, shape: tuple[int, ...]) -> Any:
        return array.reshape(-1)[start : start + int(np.prod(shape))].reshape(shape)

    def copy(self, destination: Any, source: Any) -> None:
        """Give each thread one long part, which is what the C library copies fastest."""
        threads = min(thread_count(), destination.nbytes // BYTES_PER_THREAD)
        if threads < 2 or not (destination.flags.c_contiguous and source.flags.c_contiguous):
            np.copyto(destination, source)
            return
        to, origin = (np.array_split(each.reshape(-1), threads) for each in (destination, source))
        parts = iter(list(zip(to, origin, strict=True)))

        def work() -> None:
            for part in parts:
                np.copyto(*part)

        run_on_threads(work, threads)

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        start = time.perf_counter()
        for _ in range(repeat):
            call()
        seconds = (time.perf_counter() - start) / repeat
        return Timing(seconds, seconds)

    def synchronize(self) -> None:
        """Calls on the CPU are finished when they return."""

    def describe(self) -> str:
        return f"cpu, {self.model}, {thread_count()} threads, {self.compiler.version}"


class _Job(ctypes.Structure):
    """`struct Job` of the C templates: one call, shared by its threads."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("a", "b", "c", "entries", "segments")),
        ("partials", ctypes.c_void_p),
        ("tickets", ctypes.c_void_p),
        ("alpha", ctypes.c_double * 2),
        ("beta", ctypes.c_double * 2),
        *((name, ctypes.c_int64) for name in ("entry_count", "tasks", "claim", "next_task")),
    )


class CpuProduct(Product):
    """Threads claim tasks, each one tile of one segment, from a shared counter.

    The segments depend on the stack alone, so the bits do not depend on the number of threads.
    """

    scales_named_blocks = True

    def __init__(self, function: Any, kernel: Kernel, runs: Runs) -> None:
        assert isinstance(kernel.layout, HostLayout)
        self._function, self._layout, self._entries = function, kernel.layout, runs.entries
        work, count = kernel.problem.flops + _ENTRY_OVERHEAD, len(runs.entries)
        parts = ceil_div(_MOST_PARTS, self._layout.tiles)
        length = max(_LEAST_SEGMENT, _WORK_PER_SEGMENT // work, ceil_div(count, parts))
        self._segments = runs.segments(length)
        self._tasks = len(self._segments.table) * self._layout.tiles
        # Threads wake one after another, so the time is least at a square root.
        self._useful_threads = min(
            self._tasks, max(1, math.isqrt(work * count // _WORK_PER_WAKING))
        )
        if kernel.problem.dbcsr and _blocks_overlap(runs, kernel):
            self._useful_threads = 1

    def reserve(self, queue: Any) -> None:
        threads = min(self._useful_threads, thread_count())
        slots = self._segments.slots * self._layout.tiles
        partials = np.empty(slots * self._layout.partial_bytes, np.uint8)
        memory = workspaces(threads, self._layout.workspace_bytes)
        queue[self] = partials, np.zeros(slots, np.int32), memory

    def __call__(
        self, a: Operand, b: Operand, c: Operand, alpha: complex, beta: complex, queue: Any
    ) -> None:
        if self not in queue:
            self.reserve(queue)
        partials, tickets, memory = queue.pop(self)
        job = _Job(
            a.pointer, b.pointer, c.pointer,
            self._entries.ctypes.data, self._segments.table.ctypes.data,
            partials.ctypes.data, tickets.ctypes.data,
            (alpha.real, alpha.imag), (beta.real, beta.imag),
            len(self._entries), self._tasks, claim_size(self._tasks, len(memory)), 0,
        )  # fmt: skip
        run_job(self._function, job, memory)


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


def _blocks_overlap(runs: Runs, kernel: Kernel) -> bool:
    """Tell whether element offsets name blocks of c that overlap, which threads would race on."""
    m, n, _ = kernel.problem.triplet
    return bool(np.any(np.diff(runs.entries[runs.bounds[:-1], 2]) < m * n))


@functools.cache
def processor_model() -> str:
    """Return the name that the processor's tuning table is kept under."""
    path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", path.read_text()) if path.exists() else None
    return match[1].strip() if match else platform.machine()
