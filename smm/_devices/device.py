"""What every back end provides, whether it is the CPU or a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._codegen.compilers import Compiler
from smm._codegen.targets import Target
from smm._core.arrays import Operand
from smm._stacks.kernels.family import Kernel
from smm._stacks.runs import Runs


class Timing(NamedTuple):
    """Seconds for one call: on the device, and until the host is free again."""

    device: float
    host: float


class Product(ABC):
    """A compiled kernel, bound to a stack that is not empty."""

    scales_named_blocks: bool
    """Whether the kernel applies beta to the blocks it writes. If not, beta must be 1."""

    @abstractmethod
    def __call__(
        self, a: Operand, b: Operand, c: Operand, alpha: complex, beta: complex, queue: Any
    ) -> None:
        """Start the product on checked arrays that are on the back end's device."""

    def reserve(self, queue: Any) -> None:  # noqa: B027
        """Do now whatever could fail in a call, before something else changes c."""


class Backend(ABC):
    """One device."""

    name: str
    """As users write it: "cpu" or "cuda:0"."""
    model: str
    """The hardware's own name, which tuning tables are kept under."""
    target: Target
    is_host: bool

    @property
    @abstractmethod
    def compiler(self) -> Compiler:
        """The compiler for this device."""

    def variant_for(self, kernel: Kernel, runs: Runs, *, once: bool = False) -> Kernel:
        """Adjust a kernel to a stack that is not empty, and runs many times or only `once`."""
        parameters = kernel.parameters.for_runs(len(runs.entries) / len(runs))
        return Kernel.if_fit(kernel.problem, kernel.target, parameters) or kernel

    @abstractmethod
    def bind(self, kernel: Kernel, runs: Runs) -> Product:
        """Compile and load a kernel, and prepare a stack for it."""

    @abstractmethod
    def bind_in_place(self, kernel: Kernel, entries: Operand) -> Product:
        """Do the same for an atomic kernel and int32 entries in any order, on this device."""

    @abstractmethod
    def queue(self, stream: Any, *operands: Operand) -> AbstractContextManager[Any]:
        """Open a user's stream, or None, for work on these arrays. Kernels take what it yields.

        An array on another device is refused.
        """

    def prepare_scaling(self, dtype: np.dtype[Any]) -> None:  # noqa: B027
        """Compile what `scale` needs now, where an open queue does not hold up other threads."""

    def free_dropped(self) -> None:  # noqa: B027
        """Give the memory of dropped arrays back to the device, even if that takes a wait."""

    @abstractmethod
    def scale(self, c: Operand, beta: complex, queue: Any) -> None:
        """Multiply an array by beta. With beta 0 it is not read."""

    @abstractmethod
    def empty(
        self, shape: tuple[int, ...], dtype: Any, like: Any = None, stream: Any = None
    ) -> Any:
        """Return a new array on the device, from the library of `like` where that is possible.

        `stream` is the user's argument to the call that will fill it.
        """

    def ordered(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a new array that only the default stream will use, so that it is reused sooner."""
        return self.empty(shape, dtype)

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """Return a host array's values on the device. The host's back end does not copy."""

    @abstractmethod
    def download(self, array: Any, stream: Any = None) -> NDArray[Any]:
        """Wait for an array and return it on the host. The host's back end does not copy."""

    @abstractmethod
    def view(self, array: Any, start: int, shape: tuple[int, ...]) -> Any:
        """Return the elements from `start` on of an array from `upload` or `empty`, in a shape."""

    @abstractmethod
    def copy(self, destination: Any, source: Any) -> None:
        """Start a copy between two arrays of one shape on the device."""

    @abstractmethod
    def time(self, call: Callable[[], object], repeat: int) -> Timing:
        """Time `repeat` calls in a row, and return their mean."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has finished all that was started."""

    @abstractmethod
    def describe(self) -> str:
        """Return one line about the device for a report."""


def as_scalar(value: complex, dtype: np.dtype[Any]) -> complex | float:
    """Return a checked alpha or beta as the Python type that matches a dtype."""
    return complex(value) if dtype.kind == "c" else value.real
