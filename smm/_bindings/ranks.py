"""The caller's MPI, which the caller starts and ends, and whose error handlers stay."""

from contextlib import suppress
from typing import Any

from smm._core.errors import SmmValueError
from smm._distributed.library import mpi


def communicator(number: int) -> Any:
    """Return mpi4py's communicator for Fortran's."""
    with suppress(ImportError):  # `mpi` gives the remedy.
        import mpi4py

        mpi4py.rc(initialize=False, errors="default")
    MPI = mpi()
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise SmmValueError(
            "comm is given, but MPI is not running; call smm between MPI_Init and MPI_Finalize, "
            f"and link the MPI that mpi4py has, which is {MPI.get_vendor()[0]}"
        )
    return MPI.Intracomm.f2py(number)
