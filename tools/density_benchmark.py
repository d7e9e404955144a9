"""Time `density_matrix` against the order of the matrix, beside a dense eigensolver.

The insulator is a periodic cube of like molecules, with 6 orbitals each, of which 4 are occupied.
Bloch's theorem gives its exact band energy, against which both ways are checked.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import smm
from smm._bench.baselines import as_tensor, import_torch
from smm._bench.measuring import wall_milliseconds
from smm._bench.plot import check_can_plot
from smm._bench.reports import figure
from smm._commands.running import Command
from smm._commands.selection import device_option
from smm._core.threads import thread_count
from smm._devices.device import Device
from smm._devices.registry import chosen_device

_LEVELS, _OCCUPIED = np.array([-0.75, -0.6, -0.55, -0.5, 0.0, 0.2]), 4
_REACH, _DECAY = 2.5, 4.0
"""Of the couplings, in units of the lattice."""
_OVERLAP, _HOPPING = 0.015, 0.004
"""The usual element between nearest neighbours."""
_ROUNDS, _SLOW_MILLISECONDS = 3, 1000


class Insulator(NamedTuple):
    H: smm.BlockMatrix
    S: smm.BlockMatrix
    molecules: int
    band_energy: float


class Timing(NamedTuple):
    order: int
    sparse: float
    dense: float | None


def insulator(side: int, device: str) -> Insulator:
    size, span = len(_LEVELS), range(-int(_REACH), int(_REACH) + 1)
    shifts = np.array([x for x in itertools.product(span, repeat=3) if math.hypot(*x) <= _REACH])
    distances = np.linalg.norm(shifts, axis=1)
    couplings = np.random.default_rng(0).normal(size=(2, len(shifts), size, size))
    couplings = (couplings + couplings[:, ::-1].mT) / math.sqrt(2)  # Reversed, shifts are negated.
    couplings *= np.exp(-_DECAY * abs(distances - 1))[:, None, None]
    s = _OVERLAP * couplings[0]
    h = _HOPPING * couplings[1] + s * (_LEVELS[:, None] + _LEVELS) / 2
    h[distances == 0], s[distances == 0] = np.diag(_LEVELS), np.eye(size)

    sites = np.indices([side] * 3).reshape(3, -1).T
    phases = np.exp(2j * np.pi * sites @ shifts.T / side)
    whitening = np.linalg.inv(np.linalg.cholesky(np.tensordot(phases, s, 1)))
    bands = np.linalg.eigvalsh(whitening @ np.tensordot(phases, h, 1) @ whitening.conj().mT)

    sizes, indptr = [size] * len(sites), np.arange(len(sites) + 1) * len(shifts)
    indices = ((sites[:, None] + shifts) % side @ [side * side, side, 1]).ravel()
    build = partial(smm.BlockMatrix.from_blocks, sizes, sizes, indptr, indices, device=device)
    H, S = (build(np.tile(blocks.ravel(), len(sites))) for blocks in (h, s))
    return Insulator(H, S, len(sites), 2 * float(bands[:, :_OCCUPIED].sum()))


def dense_solver(system: Insulator, device: Device) -> Callable[[], float]:
    """Return what finds the density matrix by SciPy or PyTorch, and gives its band energy."""
    h, s, occupied = system.H.to_dense(), system.S.to_dense(), _OCCUPIED * system.molecules

    def by_scipy() -> NDArray[Any]:
        return np.asarray(scipy.linalg.eigh(h, s)[1][:, :occupied])

    def by_torch() -> Any:
        factor, solve = torch.linalg.cholesky(s), torch.linalg.solve_triangular
        orthonormal = solve(factor, solve(factor, h, upper=False).T, upper=False)
        return solve(factor.T, torch.linalg.eigh(orthonormal)[1][:, :occupied], upper=True)

    def band_energy() -> float:
        orbitals = by_scipy() if device.is_host else by_torch()
        return 2 * float(((orbitals @ orbitals.T) * h).sum())

    if not device.is_host:
        torch = import_torch(device)
        h, s = as_tensor(torch, device, h), as_tensor(torch, device, s)
    return band_energy


def timed(system: Insulator, device: Device, solver: Callable[[], float]) -> tuple[float, float]:
    """Return the milliseconds, and the error for each molecule. A first call warms up."""
    energies: list[float] = []
    measure = partial(wall_milliseconds, device, lambda: energies.append(solver()))
    milliseconds = measure(1 if measure(1) > _SLOW_MILLISECONDS else _ROUNDS)
    return milliseconds, (energies[-1] - system.band_energy) / system.molecules


def compare(side: int, device: Device, eps: float, most_dense: int) -> tuple[Timing, str]:
    system, results = insulator(side, device.name), list[Any]()

    def sparse_solver() -> float:
        occupied, results[:] = _OCCUPIED * system.molecules, []
        results.append(smm.linalg.density_matrix(system.H, system.S, n_occupied=occupied, eps=eps))
        return float(results[0].band_energy)

    order, dense = system.H.shape[0], None
    sparse, error = timed(system, device, sparse_solver)
    line = (
        f"order {order} ms {figure(sparse)} products {results[0].iterations} blocks_a_row "
        f"{results[0].density.nblocks // system.molecules} error {error:.1e}"
    )
    if order <= most_dense:
        dense, dense_error = timed(system, device, dense_solver(system, device))
        line += f" | eigh {figure(dense)} ms {dense / sparse:.2f}x"
        error = np.max(np.abs([error, dense_error]))
    if not abs(error) < 10 * eps + 1e-10:
        raise click.ClickException(f"a band energy is off by {error:.1e} for each molecule")
    return Timing(order, sparse, dense), line


def draw(path: Path, timings: Sequence[Timing], title: str) -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(7, 4.2), layout="constrained")
    axes = picture.subplots()
    sparse = [(each.order, each.sparse) for each in timings]
    dense = [(each.order, each.dense) for each in timings if each.dense]
    for label, points in ("smm.linalg.density_matrix", sparse), ("dense eigh", dense):
        if points:
            axes.loglog(*zip(*points, strict=True), "o-", label=label, markersize=4)
    axes.set(title=title, xlabel="order of the matrix", ylabel="milliseconds")
    axes.grid(alpha=0.25, which="both")
    axes.legend(loc="upper left")
    picture.savefig(path, dpi=110)


@click.command(cls=Command, help=__doc__)
@click.argument("sides", nargs=-1, type=click.IntRange(5, 100))
@click.option("--eps", type=click.FloatRange(0, 1e-3), default=1e-6, show_default=True)
@click.option("--most-dense", default=15_000, show_default=True, help="The largest order for eigh.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the times.")
@device_option
def main(
    sides: Sequence[int], eps: float, most_dense: int, plot: Path | None, device: str | None
) -> int:
    home, timings = chosen_device(device), []
    if plot:
        check_can_plot(plot)
    click.echo(f"# {home.describe()}")
    with threadpool_limits(thread_count()):
        for side in sorted(sides or ((6, 8, 10, 13) if home.is_host else (6, 8, 10, 13, 20, 32))):
            timing, line = compare(side, home, eps, most_dense)
            timings.append(timing)
            click.echo(line)
    if plot:
        draw(plot, timings, f"The density matrix of an insulator on {home.name}, eps={eps:g}")
    return 0


if __name__ == "__main__":
    main()
