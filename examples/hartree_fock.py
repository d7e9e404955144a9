"""A self-consistent Hartree-Fock calculation that never diagonalises, checked against PySCF's.

\b
    pip install pyscf
    python examples/hartree_fock.py --molecules 8

For a chain of water molecules, PySCF builds the Fock matrix from a density matrix, and
`smm.linalg.density_matrix` finds the next density matrix from that. A block is two atoms.
"""

import math
from typing import Any

import click
import numpy as np
from pyscf import gto, scf
from rich.console import Console
from rich.progress import Progress

import smm
from smm import BlockMatrix

WATER = [("O", 0.0, 0.0), ("H", 0.757, 0.586), ("H", -0.757, 0.586)]
SPACING = 3.0
"""In Angstrom."""
MOST_CYCLES = 50


def self_consistent_energy(method: Any, eps: float, device: str | None, bar: Progress) -> float:
    """Iterate until the density matrix changes by little more than the filter's noise."""
    molecule, overlap, core = method.mol, method.get_ovlp(), method.get_hcore()
    sizes, occupied = np.diff(molecule.aoslice_by_atom()[:, 2:]).ravel(), molecule.nelec[0]
    S = BlockMatrix.from_dense(overlap, sizes, eps=eps, device=device)
    Z = smm.linalg.inverse_sqrt(S, eps=eps)  # Once for all cycles.

    goal = max(1000 * eps, 1e-7)
    task = bar.add_task("", total=-math.log(goal))
    density, mixer = method.get_init_guess(), scf.diis.CDIIS()
    for cycle in range(1, MOST_CYCLES + 1):
        fock = core + method.get_veff(dm=density)
        if cycle > 1:
            fock = mixer.update(overlap, density, fock)
        result = smm.linalg.density_matrix(
            BlockMatrix.from_dense(fock, sizes, eps=eps, device=device),
            S,
            n_occupied=occupied,
            eps=eps,
            inverse_sqrt=Z,
            callback=lambda step: bar.update(task, description=f"{step.stage:16}"),
        )
        before, density = density, 2 * result.density.to_dense()
        change = np.abs(density - before).max()
        bar.update(task, completed=-math.log(np.clip(change, goal, 1)))
        bar.print(f"cycle {cycle:2}: {result.iterations} products, a change of {change:.1e}")
        if change < goal:
            return float(method.energy_tot(density))
    raise click.ClickException(f"no convergence in {MOST_CYCLES} cycles; use a smaller --eps")


@click.command(help=__doc__)
@click.option("--molecules", type=click.IntRange(1), default=8, show_default=True)
@click.option("--eps", type=click.FloatRange(0, 1e-5), default=1e-8, show_default=True)
@click.option("--device", help="cpu, cuda or hip.  [default: a GPU, if there is one]")
def main(molecules: int, eps: float, device: str | None) -> None:
    atoms = [(name, (x, y, SPACING * z)) for z in range(molecules) for name, x, y in WATER]
    method = scf.RHF(gto.M(atom=atoms, basis="6-31g", verbose=0))
    try:
        with Progress(console=Console(highlight=False), transient=True) as bar:
            energy = self_consistent_energy(method, eps, device, bar)
    except smm.SmmError as error:
        raise click.ClickException(str(error)) from None
    difference = energy - method.kernel()
    click.echo(f"energy: {energy:.8f} Hartree, {difference:.1e} off PySCF's")
    if not abs(difference) < molecules * (1e-8 + 100 * eps):
        raise click.ClickException("that is more than eps explains")


if __name__ == "__main__":
    main()
