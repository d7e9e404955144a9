"""A GPU's primary context, which PyTorch and CuPy use too."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pycuda import driver

from smm._core.arrays import Array
from smm._core.errors import DeviceError, SmmError, SmmMemoryError, SmmValueError
from smm._devices.cuda import libcuda

_MOST_PLACED = 1024


class Context:
    """Current only inside smm's calls: PyCUDA's stack is per thread, and must end up empty."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = driver.Device(ordinal)
        context = self.device.retain_primary_context()
        self.handle: int = context.handle
        self.push, self.pop = context.push, driver.Context.pop
        self._placed: dict[int, int] = {}
        """The identity of the array that was last found here at each pointer."""

    def check_placement(self, arrays: Iterable[Array]) -> None:
        """Refuse memory that this context's kernels cannot use, or cannot be ordered with."""
        for each in arrays:
            if each.ordinal != self.ordinal and self._placed.get(each.pointer) != id(each.owner):
                self._check_new(each)

    def _check_new(self, array: Array) -> None:
        ordinal, context = array.ordinal, None
        if ordinal is None:
            if not array.nbytes:
                return
            ordinal, context = libcuda.place_of(array.pointer)
        if ordinal != self.ordinal:
            place = "in memory that CUDA does not know" if ordinal is None else f"on cuda:{ordinal}"
            raise SmmValueError(
                f"{array.name} is {place}, but the work runs on cuda:{self.ordinal}; move it"
            )
        if context and context != self.handle:
            raise SmmValueError(
                f"{array.name} belongs to a CUDA context of its own, but smm uses the primary "
                "one; import pycuda.autoprimaryctx in place of pycuda.autoinit"
            )
        if len(self._placed) >= _MOST_PLACED:
            self._placed.clear()
        self._placed[array.pointer] = id(array.owner)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Run set-up work, such as allocating and loading, which no graph capture may record."""
        try:
            self.push()
            mode = libcuda.exchange_capture_mode(libcuda.RELAXED_CAPTURE)
            try:
                yield
            finally:
                libcuda.exchange_capture_mode(mode)
                self.pop()
        except driver.Error as error:
            raise translated(error, self.ordinal) from error


def translated(error: BaseException, ordinal: int) -> SmmError:
    """Return one of PyCUDA's errors as one of smm's."""
    if isinstance(error, driver.MemoryError):
        return SmmMemoryError(
            f"cuda:{ordinal} is out of memory ({error}); free some arrays, or split the work"
        )
    return DeviceError(f"cuda:{ordinal} reported a failure: {error}; {libcuda.FAULT_REMEDY}")
