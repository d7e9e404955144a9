"""What every device provides: memory, programs and queues. It knows no operation."""

import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._codegen.building import Compiler
from smm._codegen.compilers import compiler_for
from smm._codegen.source import Source, Writer
from smm._codegen.targets import Target
from smm._core.arrays import DEFAULT_STREAM, Array, read_only
from smm._core.memo import remembered

MAILBOX_WORDS = 4

_MOST_SCRATCH_ZEROS = 2**20
_REFUSALS = KeyError, TypeError, AttributeError, OverflowError, struct.error
_NO_WRITERS: list[Writer] = []


class Timing(NamedTuple):
    """Seconds for one call: on the device, and until the host is free again."""

    device: float
    host: float


class Program(NamedTuple):
    """A kernel that a device has loaded."""

    source: Source
    function: Any
    """The device's own handle."""


class Launch:
    """A program on a grid, with some of its arguments checked and packed ahead.

    The grid counts thread blocks on a GPU, and threads on the CPU. Any thread may call a launch.
    A caller that has the arguments in a dict may hand that over, which spares a copy.
    """

    def __init__(
        self, program: Program, grid: int, handed: dict[str, Any] | None = None, /, **bound: Any
    ) -> None:
        self.source, self.function = program
        self.grid = grid
        self._bound = bound = handed or bound
        """Keeps the arrays alive."""
        record = self.source.arguments
        if len(bound) == len(record.writers):
            try:
                self._packed, self._open = record.pack(bound), _NO_WRITERS
                return
            except _REFUSALS:
                self._pack(bytearray(record.size), record.writers, bound)  # It names the argument.
                raise
        self._open = [each for each in record.writers if each[0] not in bound]
        self._packed = bytearray(record.size)
        self._pack(self._packed, [each for each in record.writers if each[0] in bound], bound)

    def __call__(self, queue: "Queue", /, **arguments: Any) -> None:
        """Start the kernel, given the other arguments."""
        packed = self._packed.copy()  # A CPU's kernel writes to it.
        if arguments or self._open:
            self._pack(packed, self._open, arguments)
        queue.start(self, packed)

    def _pack(self, packed: bytearray, writers: list[Writer], arguments: dict[str, Any]) -> None:
        try:
            for name, offset, write in writers:
                write(packed, offset, arguments[name])
        except _REFUSALS as error:
            cause = "lacks" if name not in arguments else "cannot take its"
            raise TypeError(f"{self.source.name} {cause} {name}: {error!r}") from None
        if len(arguments) != len(writers):
            unknown = arguments.keys() - {each[0] for each in writers}
            raise TypeError(f"{self.source.name} cannot take its {', '.join(unknown)}")


class Queue(ABC):
    """One call's work on a device, which runs in order. Open it with `Device.queue`."""

    device: "Device"
    order: Hashable = DEFAULT_STREAM
    """Equal for two queues only if their launches can never overlap."""
    is_capturing = False
    """Whether the work goes into a graph, to run later and perhaps many times."""

    def launch(self, source: Source, grid: int, /, **arguments: Any) -> None:
        """Load a kernel if need be, and start it."""
        Launch(self.device.load(source), grid, arguments)(self)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an array for work in this queue's order, which lets memory be reused at once."""
        return self.device.empty(shape, dtype)

    def scratch(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """Do the same more cheaply, for an array that is of no use once the queue is closed."""
        return self.empty(shape, dtype)

    def mailbox(self) -> Array:
        """Return a few words of zeros, in which kernels leave what the host will `collect`."""
        self.clear(words := self.scratch(MAILBOX_WORDS, np.uint32))
        return words

    def collect(self, mailbox: Array) -> list[int]:
        """Wait for the work so far, and return the words of a mailbox, which is then gone."""
        words: list[int] = self.download(mailbox).tolist()
        return words

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        self.clear(array := self.empty(shape, dtype))
        return array

    def join(self) -> None:  # noqa: B027
        """Take this queue's place in the order of work, even if it gets none."""

    def scratch_zeros(self, length: int, dtype: DTypeLike) -> Array:
        """Return `zeros`, from `scratch` if they are few. A loop then piles up no memory."""
        if self.device.is_host or length > _MOST_SCRATCH_ZEROS:
            return self.zeros(length, dtype)
        self.clear(array := self.scratch(length, dtype))
        return array

    def hold(self, owner: object) -> None:  # noqa: B027
        """Keep an object, and the memory that it owns, alive until the work has finished."""

    def reserve(self, launch: Launch) -> None:  # noqa: B027
        """Allocate now what a launch needs, so that it cannot fail after other work has begun."""

    @abstractmethod
    def start(self, launch: Launch, packed: bytearray) -> None:
        """Start a kernel, given the bytes of its arguments. A `Launch` calls this."""

    @abstractmethod
    def clear(self, array: Array) -> None:
        """Start to fill an array with zeros."""

    @abstractmethod
    def copy(self, destination: Array, source: Array) -> None:
        """Start a copy between two contiguous arrays of one shape."""

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]:
        """Wait for the work so far, and return an array on the host. The CPU does not copy."""


class Device(ABC):
    """The CPU, or one GPU."""

    name: str
    """As users write it: "cpu" or "cuda:0"."""
    model: str
    """The hardware's own name, which tuning tables are kept under."""
    target: Target
    is_host: bool
    cache_bytes: int
    """The size of the L2 cache; on the CPU, of one core's."""
    multiprocessors = 0
    resident_warps = 0
    """The most that the whole GPU runs at once."""
    most_warps = 2**31 - 1
    """In one launch."""
    side_stream: int | None = None
    """A stream for set-up that need not wait for users' work, where the device has one."""

    def __init__(self) -> None:
        self._programs: dict[tuple[str, int], Program] = {}
        self._foreseen: set[str] = set()
        self._modules: dict[bytes, Any] = {}
        """A driver may go on reading a binary, so the keys must live as long as the modules."""

    @remembered
    def compiler(self) -> Compiler:
        return compiler_for(self.target)

    def load(self, source: Source) -> Program:
        """Return a kernel, from memory, the cache or the compiler."""
        if not (program := self._programs.get(key := (source.text, source.shared_bytes))):
            binary = self.compiler.build(source.text)
            self._foreseen.add(source.text)
            with self.current():
                if binary not in self._modules:
                    self._modules.setdefault(binary, self.load_module(binary))
                function = self.find_function(self._modules[binary], source)
            program = self._programs[key] = Program(source, function)
        return program if program.source is source else Program(source, program.function)

    def compile_ahead(self, sources: Iterable[Source]) -> None:
        """Start to compile, side by side, what `load` will be asked for."""
        waiting: list[str] = []
        for source in sources:
            if source.text not in self._foreseen:
                self._foreseen.add(source.text)
                waiting.append(source.text)
                if self.compiler.bundle == 1:  # It need not wait for the others to be rendered.
                    self.compiler.start_building([waiting.pop()])
        if waiting:
            self.compiler.start_building(waiting)

    def resident_blocks(self, program: Program) -> int:
        """Return how many thread blocks of a kernel the whole GPU runs at once."""
        return self.multiprocessors

    def matrix_queue(self, stream: Any = None, *arrays: Array) -> AbstractContextManager[Queue]:
        """Open a queue for block matrices. All such queues of a device keep their work in order.

        With neither a stream nor arrays, it is on the current stream of PyTorch or CuPy.
        """
        return self.queue(stream, *arrays)

    def read(self, array: Array) -> NDArray[Any]:
        """Wait for one of a block matrix's arrays, and return it on the host."""
        with self.matrix_queue() as queue:
            return queue.download(array)

    def download(self, array: Array, stream: Any = None) -> NDArray[Any]:
        """Wait for an array on a user's stream or its own, and return it on the host."""
        with self.queue(stream, array) as queue:
            return queue.download(array)

    def empty_like(self, like: Any, shape: tuple[int, ...], dtype: Any, stream: Any = None) -> Any:
        """Return an array for a user, from the library of `like` where that is possible.

        `stream` is the user's argument to the call that will fill it.
        """
        return self.empty(shape, dtype).exported()

    def share(self, array: Array) -> Any:
        """Return one of a block matrix's arrays for a user to read. It is not a copy."""
        return read_only(array.owner)

    def empty_for_mpi(self, length: int, dtype: DTypeLike) -> Array:
        """Return an array that other processes can map, as they cannot a GPU's pooled memory."""
        return self.empty(length, dtype)

    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        """Time `repeat` calls in a row, and return their mean."""
        start = time.perf_counter()
        for _ in range(repeat):
            call()
        seconds = (time.perf_counter() - start) / repeat
        return Timing(seconds, seconds)

    def current(self) -> AbstractContextManager[None]:
        """Make this the thread's GPU inside a `with` block, as other libraries may need."""
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Wait until the device has finished all that was started."""

    def free_dropped(self) -> None:  # noqa: B027
        """Give the memory of dropped arrays back to the device, even if that takes a wait."""

    @abstractmethod
    def queue(self, stream: Any = None, *arrays: Array) -> AbstractContextManager[Queue]:
        """Open a user's stream, or that of the arrays, for work on them.

        An array on another device is refused. An open queue holds up no other thread.
        """

    @abstractmethod
    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return a new array that any queue may use. On a GPU it is aligned to 256 bytes."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array:
        """Return a host array's values in such an array. The CPU does not copy."""

    @abstractmethod
    def load_module(self, binary: bytes) -> Any:
        """Hand a binary to the driver. Only `load` calls this."""

    @abstractmethod
    def find_function(self, module: Any, source: Source) -> Any:
        """Return what the queue's `start` needs of a kernel. Only `load` calls this."""

    @abstractmethod
    def describe(self) -> str:
        """Return one line about the device for a report."""
