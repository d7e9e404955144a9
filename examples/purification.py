"""The density matrix by linear-scaling purification, without diagonalising anything.

\b
    python examples/purification.py                  # a model insulator
    python examples/purification.py system.npz       # your own S and H
    mpiexec -n 4 python examples/purification.py --distributed

The file holds the dense `S` and `H`, `block_sizes`, and `n_occupied`, the number of doubly
occupied orbitals. If it has a `band_energy`, the result is compared with that.
"""

import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import smm
from smm import BlockMatrix
from smm.distributed import DistributedMatrix, local_device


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
    try:
        result = smm.linalg.density_matrix(H, S, n_occupied=occupied, eps=eps)
    except smm.SmmError as error:
        raise click.ClickException(str(error)) from None
    energy, density = result.band_energy, result.density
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
