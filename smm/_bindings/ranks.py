"""The caller's MPI, which the caller starts and ends, and whose error handlers stay."""

from typing import Any

from smm._core.errors import SmmError, SmmValueError


def communicator(number: int) -> Any:
    """Return mpi4py's communicator for Fortran's."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, errors="default")
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise SmmError(
            f"comm needs an mpi4py for this program's MPI ({error}); with that MPI's mpicc on the "
            "PATH, run: pip install --force-reinstall --no-binary mpi4py mpi4py"
        ) from error
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise SmmValueError(
            "comm is given, but MPI is not running; call smm between MPI_Init and MPI_Finalize, "
            f"and link the MPI that mpi4py has, which is {MPI.get_vendor()[0]}"
        )
    if not (comm := MPI.Intracomm.f2py(number)):
        raise SmmValueError("comm is MPI_COMM_NULL; call only on the ranks of a communicator")
    return comm
