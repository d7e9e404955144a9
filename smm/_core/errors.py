"""The errors that smm raises. Each message names what was found and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class SmmError(Exception):
    """The base of every error that smm raises."""


class SmmValueError(SmmError, ValueError):
    """An argument or a file holds a value that smm cannot use."""


class SmmTypeError(SmmError, TypeError):
    """An argument has the wrong type or dtype."""


class SmmIndexError(SmmError, IndexError):
    """A stack names a block that does not exist."""


class SmmMemoryError(SmmError, MemoryError):
    """The host or the device ran out of memory. The library still works afterwards."""


class CompileError(SmmError, RuntimeError):
    """A compiler is missing, or refused a kernel."""


class DeviceError(SmmError, RuntimeError):
    """A device is missing or unusable, or its driver reported a failure."""


@contextmanager
def host_memory() -> Iterator[None]:
    """Report a failed allocation on the host as an `SmmError`."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, SmmError):
            raise
        raise SmmMemoryError(
            f"the host is out of memory ({error}); free some arrays, or split the work"
        ) from error


class UnfitError(Exception):
    """The parameters do not suit this problem or target. It never reaches a user."""
