"""What every GPU back end shares: which kernels are launched, and with what."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from smm._codegen.rendering import Source, number_settings, render, render_kernel
from smm._core.arrays import DEFAULT_STREAM, Operand, is_from, look_at, stream_handle
from smm._core.errors import DeviceError, SmmMemoryError, SmmValueError
from smm._core.integers import ceil_div
from smm._devices.device import Backend, Product
from smm._stacks import hints
from smm._stacks.kernels.family import Kernel
from smm._stacks.kernels.gpu import DeviceLayout, DeviceParameters, TiledLayout
from smm._stacks.runs import Indices, Runs, longest_first

MOST_IDLE_BYTES = 128 * 2**20
"""What a back end keeps of dropped arrays, for reuse."""
IDLE_ORDERED_SHARE = 6
"""Of those from `ordered`, it keeps the GPU's memory divided by this."""

_SCALE_THREADS = 256
_SCALE_BLOCKS_PER_MULTIPROCESSOR = 32
_SCRATCH_ALIGNMENT = 256


def fork_message(runtime: str) -> str:
    return (
        f"{runtime} cannot be used in a forked child of a process that has used it; start "
        "processes with multiprocessing's 'spawn' method, or use device='cpu'"
    )


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A C-contiguous array in a back end's own memory, which lives as long as `owner`."""

    owner: Any
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: int | None = None

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer, False),
            "stream": self.stream,
        }


class Queue(Protocol):
    """A stream, open for launches."""

    @property
    def order(self) -> Hashable:
        """Equal for two queues only if their launches can never overlap."""

    def launch(
        self, function: Any, blocks: int, threads: int, shared_bytes: int, *arguments: Any
    ) -> None:
        """Start a function from `GpuBackend.load`."""

    def clear(self, pointer: int, nbytes: int) -> None:
        """Start to fill memory with zeros."""

    def hold(self, owner: object) -> None:
        """Keep an object, and the memory it owns, alive until the launches have finished."""


class GpuBackend(Backend, ABC):
    """A GPU. A subclass supplies memory, queues and the loading of binaries."""

    is_host = False
    multiprocessors: int
    cache_bytes = 0
    """The size of the L2 cache, if it is known."""
    most_warps = 2**31 - 1
    """In one launch."""
    allocation_errors: tuple[type[Exception], ...] = (MemoryError, RuntimeError)
    """What the arrays' libraries raise when they cannot allocate. Each has its own."""

    def __init__(self) -> None:
        self._compiled: set[Source] = set()
        self._scalers: dict[np.dtype[Any], Any] = {}

    @abstractmethod
    def load(self, source: Source, signature: str, shared_bytes: int = 0) -> Any:
        """Compile a kernel whose arguments have a `struct` format, with F and D for complex."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        """Return a new array, aligned to 256 bytes."""

    def empty(
        self, shape: tuple[int, ...], dtype: Any, like: Any = None, stream: Any = None
    ) -> Any:
        if like is None:
            return self.allocate(shape, dtype)
        try:
            array = self.empty_from_library(shape, dtype, like)
        except self.allocation_errors as error:
            if "memory" not in f"{type(error)} {error}".lower():
                raise DeviceError(f"{self.name} reported a failure: {error}") from error
            raise SmmMemoryError(
                f"no array of shape {shape} fits on {self.name} ({error}); free some arrays"
            ) from error
        if array is not None:
            return array
        own = self.allocate(shape, dtype)
        handle = look_at("like", like).stream if stream is None else stream_handle(stream)
        # The stream that an array announces must live as long as the array.
        owner = own.owner, like if stream is None else stream
        return replace(own, owner=owner, stream=handle or DEFAULT_STREAM)

    def empty_from_library(self, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
        """Return an array that the library of `like` allocates and frees, if smm knows that."""
        if is_from(type(like), "torch", "Tensor"):
            return like.new_empty(shape, dtype=getattr(sys.modules["torch"], np.dtype(dtype).name))
        if is_from(type(like), "cupy", "ndarray"):
            with like.device:
                return sys.modules["cupy"].empty(shape, dtype)
        return None

    def describe(self) -> str:
        return f"{self.name}, {self.model}, {self.target.arch}, {self.compiler.version}"

    def compile_ahead(self, sources: Sequence[Source]) -> None:
        """Compile on all cores what `load` will be asked for, unless it was asked before."""
        if new := [source for source in sources if source not in self._compiled]:
            self.compiler.build_ahead([source.text for source in new])
            self._compiled.update(new)

    def resident_blocks(self, function: Any, layout: DeviceLayout) -> int:
        """Return how many thread blocks of a loaded kernel the whole GPU runs at once."""
        return self.multiprocessors

    def variant_for(self, kernel: Kernel, runs: Runs, *, once: bool = False) -> Kernel:
        kernel = super().variant_for(kernel, runs)
        return replace(kernel, hinted=not once and hints.may_pay(kernel, runs, self.cache_bytes))

    def bind(self, kernel: Kernel, runs: Runs) -> Product:
        if kernel.problem.deterministic:
            return DeterministicProduct(self, kernel, runs)
        return AtomicProduct(self, kernel, runs.entries)

    def bind_in_place(self, kernel: Kernel, entries: Operand) -> Product:
        return AtomicProduct(self, kernel, entries)

    def prepare_scaling(self, dtype: np.dtype[Any]) -> None:
        if dtype not in self._scalers:
            name = f"smm_scale_{dtype.name}"
            source = render("scale", name, self.target, **number_settings(dtype))
            self._scalers[dtype] = self.load(source, f"Pq{dtype.char}")

    def scale(self, c: Operand, beta: complex, queue: Queue) -> None:
        count = math.prod(c.shape)
        if not count:
            return
        if beta == 0:
            queue.clear(c.pointer, c.nbytes)
            return
        self.prepare_scaling(c.dtype)
        most = self.multiprocessors * _SCALE_BLOCKS_PER_MULTIPROCESSOR
        blocks = min(ceil_div(count, _SCALE_THREADS), most)
        factor = beta if c.dtype.kind == "c" else beta.real
        queue.launch(self._scalers[c.dtype], blocks, _SCALE_THREADS, 0, c.pointer, count, factor)

    def download(self, array: Any, stream: Any = None) -> NDArray[Any]:
        found = look_at("the array", array)
        if not found.nbytes:
            return np.empty(found.shape, found.dtype)
        before, nbytes = found.span()
        memory = np.empty(nbytes, np.uint8)
        self.fetch(memory, found.pointer - before, found, stream)
        return np.ndarray(found.shape, found.dtype, memory, before, found.strides)

    def download_later(self, array: DeviceArray) -> Callable[[], NDArray[Any]]:
        """Return a function that downloads an `ordered` array, not waiting for later launches."""
        return partial(self.download, array)

    @abstractmethod
    def fetch(self, memory: NDArray[Any], pointer: int, array: Operand, stream: Any) -> None:
        """Wait for an array, and fill host memory with its bytes from `pointer` on."""

    def view(self, array: DeviceArray, start: int, shape: tuple[int, ...]) -> DeviceArray:
        pointer = array.pointer + start * array.dtype.itemsize
        return DeviceArray(array.owner, pointer, shape, array.dtype)

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> DeviceArray: ...


class GpuProduct(Product, ABC):
    """A loaded stack kernel. Its schedule decides the tasks and the last arguments.

    In a `signature`, e stands for an element.
    """

    def __init__(self, backend: GpuBackend, kernel: Kernel, entries: int, signature: str) -> None:
        layout, parameters = kernel.layout, kernel.parameters
        assert isinstance(layout, DeviceLayout)
        assert isinstance(parameters, DeviceParameters)
        signature = signature.replace("e", kernel.problem.numpy_dtype.char)
        self._backend, self._kernel, self._layout = backend, kernel, layout
        self._function = backend.load(render_kernel(kernel), signature, layout.shared_bytes)
        self._task_entries = parameters.task_entries(layout, entries, backend.multiprocessors)
        self._scalar: Any = complex if kernel.problem.is_complex else float

    def _geometry(self, tasks: int) -> tuple[Any, int, int, int]:
        """Return the arguments of `Queue.launch` that come before the kernel's own."""
        layout = self._layout
        if layout.thread_blocks(tasks) * layout.warps > self._backend.most_warps:
            raise SmmValueError(f"the stack makes {tasks:,} tasks, too many for a launch; split it")
        return self._function, layout.thread_blocks(tasks), layout.threads, layout.shared_bytes

    def _upload(self, entries: Indices, first: Indices, end: Indices) -> DeviceArray:
        """Upload the entries of these tasks, with marks if the kernel reads them."""
        backend, layout = self._backend, self._layout
        if self._kernel.hinted:
            wave = max(layout.wave(backend.resident_blocks(self._function, layout)), 1)
            order = hints.reading_order(first, end, layout.slices, wave)
            entries = hints.with_marks(entries, order, self._kernel.problem, backend.cache_bytes)
        return backend.upload(entries)


class AtomicProduct(GpuProduct):
    """Warps take equal chunks of the stack, and add to c whenever its block changes."""

    scales_named_blocks = False

    def __init__(self, backend: GpuBackend, kernel: Kernel, entries: Operand | Indices) -> None:
        count = entries.shape[0]
        super().__init__(backend, kernel, count, "PPPPeiii")
        blocks = backend.resident_blocks(self._function, self._layout)
        chunk = self._layout.fill_waves(count, self._task_entries, blocks)
        tasks = ceil_div(count, chunk)
        self._launch, self._counts = self._geometry(tasks), (count, chunk, tasks)
        if isinstance(entries, np.ndarray):
            first = np.arange(0, count, chunk, dtype=np.int32)
            entries = look_at(
                "stack", self._upload(entries, first, np.append(first[1:], np.int32(count)))
            )
        self._entries = entries

    def __call__(
        self, a: Operand, b: Operand, c: Operand, alpha: complex, beta: complex, queue: Queue
    ) -> None:
        queue.hold(self)
        queue.launch(
            *self._launch, a.pointer, b.pointer, c.pointer, self._entries.pointer,
            self._scalar(alpha), *self._counts,
        )  # fmt: skip


class DeterministicProduct(GpuProduct):
    """Warps take segments of runs. The parts of a long run meet in scratch memory."""

    scales_named_blocks = True

    def __init__(self, backend: GpuBackend, kernel: Kernel, runs: Runs) -> None:
        super().__init__(backend, kernel, len(runs.entries), "PPPPeePPPi")
        assert isinstance(self._layout, TiledLayout)
        segments = longest_first(runs.segments(self._task_entries))
        self._tasks = len(segments.table)
        self._launch = self._geometry(self._tasks)
        self._entries = self._upload(runs.entries, segments.table[:, 0], segments.table[:, 1])
        self._segments = backend.upload(segments.table)
        tiles = segments.slots * self._layout.tiles
        self._ticket_bytes = ceil_div(4 * tiles, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._scratch_bytes = self._ticket_bytes + tiles * self._layout.partial_bytes
        self._scratch: dict[Hashable, DeviceArray] = {}

    def __call__(
        self, a: Operand, b: Operand, c: Operand, alpha: complex, beta: complex, queue: Queue
    ) -> None:
        tickets = self._scratch_for(queue)
        queue.hold(self)
        queue.launch(
            *self._launch, a.pointer, b.pointer, c.pointer, self._entries.pointer,
            self._scalar(alpha), self._scalar(beta), self._segments.pointer,
            tickets + self._ticket_bytes, tickets, self._tasks,
        )  # fmt: skip

    def reserve(self, queue: Queue) -> None:
        self._scratch_for(queue)

    def _scratch_for(self, queue: Queue) -> int:
        """Return the tickets, which the partial sums follow. Streams must not share them."""
        if not self._scratch_bytes:
            return 0
        scratch = self._scratch.get(queue.order)
        if scratch is None:
            scratch = self._backend.allocate((self._scratch_bytes,), np.uint8)
            queue.clear(scratch.pointer, self._ticket_bytes)
            self._scratch[queue.order] = scratch
        return scratch.pointer
