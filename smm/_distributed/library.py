"""The MPI library. Importing mpi4py starts MPI, so that waits until it is needed."""

import ctypes
import functools
import os
from typing import Any

from smm._core.errors import SmmError, SmmValueError
from smm._devices.device import Device


@functools.cache
def mpi() -> Any:
    """Return `mpi4py.MPI`."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise SmmError(
            f"MPI cannot start ({error}); install mpi4py and an MPI library, as with: "
            "pip install mpi4py mpich"
        ) from error
    return MPI


def reaches(device: Device) -> bool:
    """Tell whether MPI can send from a device's memory, and receive into it."""
    if device.is_host:
        return True
    setting = os.environ.get("SMM_MPI_DEVICE_BUFFERS", "").strip()
    if setting not in ("", "0", "1"):
        raise SmmValueError(f"SMM_MPI_DEVICE_BUFFERS is {setting!r}; set it to 0 or 1")
    return setting == "1" if setting else _supports(device.target.platform)


@functools.cache
def _supports(platform: str) -> bool:
    """Ask the library that mpi4py is linked to. MPICH and Open MPI share these extensions."""
    vendor, version = mpi().get_vendor()
    if vendor == "Open MPI" and version < (5,):
        return False  # It tells how it was built, even if that support is switched off.
    library = ctypes.CDLL(mpi().__file__)
    names = ("hip", "rocm") if platform == "hip" else (platform,)
    queries = (getattr(library, f"MPIX_Query_{name}_support", None) for name in names)
    return any(query() == 1 for query in queries if query)
