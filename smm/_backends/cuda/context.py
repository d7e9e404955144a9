"""A GPU's primary context, which PyTorch and CuPy use too."""

from collections.abc import Iterator
from contextlib import contextmanager

from pycuda import driver

from smm._backends.cuda import libcuda
from smm._core.errors import DeviceError, SmmError, SmmMemoryError


class Context:
    """Current only inside smm's calls: PyCUDA's stack is per thread, and must end up empty."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = driver.Device(ordinal)
        context = self.device.retain_primary_context()
        self.handle: int = context.handle
        self.push, self.pop = context.push, driver.Context.pop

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
    return DeviceError(f"cuda:{ordinal} reported a failure: {error}")
