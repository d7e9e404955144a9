"""The density matrix by linear-scaling purification, without diagonalising anything.

\b
    python examples/purification.py                  # a model insulator
    python examples/purification.py system.npz       # your own S and H
    mpiexec -n 4 python examples/purification.py --distributed

The file holds the dense `S` and `H`, `block_sizes`, and `n_occupied`, the number of doubly
occupied orbitals. If it has a `band_energy`, the result is compared with that.
"""

import math
import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click
import numpy as np

import smm
from smm import BlockMatrix
from smm.distributed import DistributedMatrix, local_device

MOST_STEPS = 100

Matrix = TypeVar("Matrix", BlockMatrix, DistributedMatrix)


def inverse_square_root(S: Matrix, eps: float) -> Matrix:
    """Return S^(-1/2) by the coupled Newton-Schulz iteration."""
    identity = S.identity_like()
    scale = S.gershgorin()[1]
    Y, Z, before = S / scale, identity, np.inf  # Y tends to S^(1/2), and Z to its inverse.
    for _ in range(MOST_STEPS):
        residual = smm.matmul(Z, Y, alpha=-1, beta=1, out=identity.copy(), eps=eps)
        error = residual.norm()
        # The error falls quadratically, until filtering and rounding set a floor.
        if error == 0 or (before < 0.1 and error > before**1.5):
            return Z / math.sqrt(scale)
        if not error < 2 * before:
            break
        step, before = identity + residual / 2, error
        Y, Z = smm.matmul(Y, step, eps=eps), smm.matmul(step, Z, eps=eps)
    raise click.ClickException("S^(-1/2) does not converge; is S positive definite, and eps small?")


def projector(H: Matrix, occupied: int, eps: float) -> Matrix:
    """Return the projector on H's lowest eigenvectors, by second-order spectral projection."""
    identity = H.identity_like()
    low, high = H.gershgorin()
    # Eigenvalues of exactly 0 or 1 would never move, so the bounds get a margin.
    margin = 0.01 * (high - low) or 1.0
    P, errors = ((high + margin) * identity - H) / (high - low + 2 * margin), []
    for _ in range(MOST_STEPS):
        square = smm.matmul(P, P, eps=eps)
        trace, square_trace = P.trace().real, square.trace().real
        errors.append(abs(trace - square_trace))
        # Two steps square the error, until filtering and rounding set a floor.
        stalled = len(errors) > 2 and errors[-3] < 0.01 and errors[-1] > errors[-3] ** 1.5
        if (stalled or errors[-1] == 0) and abs(trace - occupied) < 0.1:
            return P
        # P^2 lowers the trace and 2P - P^2 raises it; both push eigenvalues to 0 and 1.
        lowers = abs(square_trace - occupied) < abs(2 * trace - square_trace - occupied)
        P = square if lowers else 2 * P - square
    raise click.ClickException("the projector does not converge; is there a gap above n_occupied?")


def band_energy(S: Matrix, H: Matrix, occupied: int, eps: float) -> tuple[float, Matrix]:
    """Return twice the sum of the occupied eigenvalues of H c = e S c, and the density matrix."""
    Z = inverse_square_root(S, eps)

    def transformed(M: Matrix) -> Matrix:
        return smm.matmul(smm.matmul(Z, M, eps=eps), Z, eps=eps)

    density = transformed(projector(transformed(H), occupied, eps))
    return 2 * smm.vdot(density, H).real, density


def model(atoms: int) -> dict[str, np.ndarray]:
    """Return a helix of two kinds of atom, whose lower shells are full."""
    rng, site = np.random.default_rng(0), np.arange(atoms)
    sizes = np.where(site % 2, 4, 9)
    places = np.repeat(np.stack([np.cos(site), np.sin(site), 0.4 * site], axis=1), sizes, axis=0)
    distances = np.linalg.norm(places[:, None] - places, axis=2)
    coupling = np.triu(rng.normal(size=distances.shape) * np.exp(-2 * distances) * (distances > 0))
    coupling += coupling.T
    levels = np.repeat(np.where(site % 2, -1.0, 0.5), sizes)
    S, H = np.eye(len(levels)) + 0.2 * coupling, np.diag(levels) - 0.3 * coupling
    return {"S": S, "H": H, "block_sizes": sizes, "n_occupied": np.sum(levels < 0)}


class System(NamedTuple):
    S: Any
    H: Any
    occupied: int
    band_energy: Any


def read(path: str) -> dict[str, Any]:
    with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if damaged := zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile(f"{damaged} is damaged")
        return dict(archive)


def load(path: str | None, atoms: int, eps: float, device: str | None) -> System:
    try:
        arrays = read(path) if path else model(atoms)
        sizes, occupied = arrays["block_sizes"], int(arrays["n_occupied"])
        dense = np.array([arrays["S"], arrays["H"]])  # In one dtype.
        S, H = (BlockMatrix.from_dense(each, sizes, eps=eps, device=device) for each in dense)
    except KeyError as error:
        raise click.ClickException(f"the file has no {error}") from None
    except (smm.SmmError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise click.ClickException(f"cannot use the system: {error}") from None
    if not 0 < occupied < S.shape[0]:
        raise click.ClickException(f"n_occupied is {occupied}; use 1 to {S.shape[0] - 1}")
    return System(S, H, occupied, arrays.get("band_energy"))


def load_on_ranks(path: str | None, atoms: int, eps: float, device: str | None) -> System:
    """Rank 0 alone reads the file. If it fails, the others end too."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The second, if it finds no MPI library.
        raise click.ClickException(f"{error}; pip install mpi4py mpich brings MPI") from None

    comm, whole = MPI.COMM_WORLD, System(None, None, 0, None)
    try:
        whole = whole if comm.rank else load(path, atoms, eps, "cpu")
    finally:
        occupied = comm.bcast(whole.occupied)
    if not occupied:
        raise SystemExit(1)
    try:
        device = device or local_device()
        S, H = (DistributedMatrix.scatter(each, device=device) for each in (whole.S, whole.H))
    except smm.SmmError as error:
        raise click.ClickException(str(error)) from None
    return System(S, H, occupied, whole.band_energy)


@click.command(help=__doc__)
@click.argument("system", required=False)
@click.option("--atoms", default=200, show_default=True, type=click.IntRange(2, 1000))
@click.option("--eps", default=1e-7, show_default=True, help="Blocks below this norm are dropped.")
@click.option("--device", help="cpu, cuda or hip; by default the GPU, if there is one.")
@click.option("--distributed", is_flag=True, help="Spread the matrices over the ranks of mpiexec.")
def main(system: str | None, atoms: int, eps: float, device: str | None, distributed: bool) -> None:
    S, H, occupied, expected = (load_on_ranks if distributed else load)(system, atoms, eps, device)
    say = (lambda line: None) if distributed and S.comm.rank else click.echo
    start = time.perf_counter()
    energy, density = band_energy(S, H, occupied, eps)
    say(f"density matrix: {density}, in {time.perf_counter() - start:.2f} s")
    electrons = 2 * smm.vdot(density, S).real
    say(f"electrons: {electrons:.6f}")
    if abs(electrons - 2 * occupied) > 0.01:
        raise click.ClickException(f"there should be {2 * occupied} electrons; use a smaller --eps")
    say(f"band energy: {energy:.8f}")
    if expected is not None:
        say(f"off the file's by: {energy - expected:.1e}")


if __name__ == "__main__":
    main()
