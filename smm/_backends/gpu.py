"""What every GPU back end shares: which kernels are launched, and with what."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from smm._backends.base import Backend, Product
from smm._core.arrays import Operand, look_at
from smm._core.errors import SmmValueError
from smm._core.stacks import Runs, longest_first
from smm._kernels.device import DeviceLayout, DeviceParameters, TiledLayout, real_type
from smm._kernels.family import Kernel, ceil_div
from smm._kernels.rendering import Source, render, render_kernel

_MOST_THREAD_BLOCKS = 2**31 - 1
_SCALE_THREADS = 256
_SCALE_BLOCKS_PER_MULTIPROCESSOR = 32
_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A C-contiguous array in a back end's own memory, which lives as long as `owner`."""

    owner: Any
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.pointer, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}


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

    def __init__(self) -> None:
        self._scalers: dict[np.dtype[Any], Any] = {}

    @abstractmethod
    def load(self, source: Source, signature: str, shared_bytes: int = 0) -> Any:
        """Compile a kernel whose arguments have a `struct` format, with F and D for complex."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        """Return a new array, aligned to 256 bytes."""

    def bind(self, kernel: Kernel, runs: Runs) -> Product:
        if kernel.problem.deterministic:
            return DeterministicProduct(self, kernel, runs)
        return self.bind_in_place(kernel, look_at("stack", self.upload(runs.entries)))

    def bind_in_place(self, kernel: Kernel, entries: Operand) -> Product:
        return AtomicProduct(self, kernel, entries)

    def scale(self, c: Operand, beta: complex, queue: Queue) -> None:
        count = math.prod(c.shape)
        if not count:
            return
        if beta == 0:
            queue.clear(c.pointer, c.nbytes)
            return
        if c.dtype not in self._scalers:
            real = real_type(c.dtype.char in "dD")
            name, is_complex = f"smm_scale_{c.dtype.name}", c.dtype.kind == "c"
            source = render("scale", name, self.target, is_complex=is_complex, real=real)
            self._scalers[c.dtype] = self.load(source, f"Pq{c.dtype.char}")
        most = self.multiprocessors * _SCALE_BLOCKS_PER_MULTIPROCESSOR
        blocks = min(ceil_div(count, _SCALE_THREADS), most)
        factor = beta if c.dtype.kind == "c" else beta.real
        queue.launch(self._scalers[c.dtype], blocks, _SCALE_THREADS, 0, c.pointer, count, factor)

    def view(self, array: DeviceArray, start: int, shape: tuple[int, ...]) -> DeviceArray:
        pointer = array.pointer + start * array.dtype.itemsize
        return DeviceArray(array.owner, pointer, shape, array.dtype)

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> DeviceArray: ...


class StackLauncher:
    """A loaded stack kernel, with its launch geometry."""

    def __init__(self, backend: GpuBackend, kernel: Kernel) -> None:
        layout, parameters, problem = kernel.layout, kernel.parameters, kernel.problem
        assert isinstance(layout, DeviceLayout)
        assert isinstance(parameters, DeviceParameters)
        self.layout, self._parameters = layout, parameters
        self._multiprocessors, self._is_complex = backend.multiprocessors, problem.is_complex
        element = np.dtype(problem.dtype).char
        signature = f"PPPP{element}" + (f"{element}PPPi" if problem.deterministic else "iii")
        self._function = backend.load(render_kernel(kernel), signature, layout.shared_bytes)
        self._threads, self._shared_bytes = layout.threads, layout.shared_bytes

    def task_entries(self, entries: int) -> int:
        return self._parameters.task_entries(self.layout, entries, self._multiprocessors)

    def thread_blocks(self, tasks: int) -> int:
        blocks = self.layout.thread_blocks(tasks)
        if blocks * self.layout.warps > _MOST_THREAD_BLOCKS:
            raise SmmValueError(f"the stack makes {tasks:,} tasks, too many for a launch; split it")
        return blocks

    def scalar(self, value: complex) -> complex | float:
        return complex(value) if self._is_complex else value.real

    def launch(self, queue: Queue, blocks: int, *arguments: Any) -> None:
        queue.launch(self._function, blocks, self._threads, self._shared_bytes, *arguments)


class AtomicProduct(Product):
    """Warps take equal chunks of the stack, and add to c whenever its block changes."""

    scales_named_blocks = False

    def __init__(self, backend: GpuBackend, kernel: Kernel, entries: Operand) -> None:
        self._launcher, self._entries = StackLauncher(backend, kernel), entries
        self._count = math.prod(entries.shape) // 3
        self._chunk = self._launcher.task_entries(self._count)
        self._tasks = ceil_div(self._count, self._chunk)
        self._blocks = self._launcher.thread_blocks(self._tasks)

    def __call__(
        self, a: Operand, b: Operand, c: Operand, alpha: complex, beta: complex, queue: Queue
    ) -> None:
        queue.hold(self)
        self._launcher.launch(
            queue, self._blocks, a.pointer, b.pointer, c.pointer, self._entries.pointer,
            self._launcher.scalar(alpha), self._count, self._chunk, self._tasks,
        )  # fmt: skip


class DeterministicProduct(Product):
    """Warps take segments of runs. The parts of a long run meet in scratch memory."""

    scales_named_blocks = True

    def __init__(self, backend: GpuBackend, kernel: Kernel, runs: Runs) -> None:
        self._backend, self._launcher = backend, StackLauncher(backend, kernel)
        layout = self._launcher.layout
        assert isinstance(layout, TiledLayout)
        segments = longest_first(runs.segments(self._launcher.task_entries(len(runs.entries))))
        self._tasks = len(segments.table)
        self._blocks = self._launcher.thread_blocks(self._tasks)
        self._entries, self._segments = backend.upload(runs.entries), backend.upload(segments.table)
        tiles = segments.slots * layout.tiles
        self._ticket_bytes = ceil_div(4 * tiles, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._scratch_bytes = self._ticket_bytes + tiles * layout.partial_bytes
        self._scratch: dict[Hashable, DeviceArray] = {}

    def __call__(
        self, a: Operand, b: Operand, c: Operand, alpha: complex, beta: complex, queue: Queue
    ) -> None:
        launcher, tickets = self._launcher, self._scratch_for(queue)
        queue.hold(self)
        launcher.launch(
            queue, self._blocks, a.pointer, b.pointer, c.pointer, self._entries.pointer,
            launcher.scalar(alpha), launcher.scalar(beta), self._segments.pointer,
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
