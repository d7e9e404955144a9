"""The exchange matrix in the resolution of the identity, from PySCF's three-index integrals.

\b
    pip install pyscf
    python examples/ri_exchange.py --molecules 8

With the integrals (P|ik), the Coulomb metric V = (P|Q) and a density matrix D,

\b
    K_ij = sum (P|ik) inverse(V)_PQ (Q|jl) D_kl.

A block is three atoms, and has no integrals to speak of if those of i and k are far apart. The
script compares K with PySCF's own, for a chain of water molecules.
"""

from typing import Any

import click
import numpy as np
from pyscf import df, gto, scf

import smm
from smm import BlockMatrix, BlockTensor

WATER = [("O", 0.0, 0.0), ("H", 0.757, 0.586), ("H", -0.757, 0.586)]
SPACING = 3.0
"""In Angstrom."""
AUXILIARY_BASIS = "def2-universal-jkfit"


def atom_sizes(molecule: Any) -> Any:
    return np.diff(molecule.aoslice_by_atom()[:, 2:]).ravel()


@click.command(help=__doc__)
@click.option("--molecules", type=click.IntRange(1), default=6, show_default=True)
@click.option("--eps", type=click.FloatRange(1e-12, 1), default=1e-9, show_default=True)
@click.option("--device", help="cpu, cuda or hip.  [default: a GPU, if there is one]")
def main(molecules: int, eps: float, device: str | None) -> None:
    atoms = [(name, (x, y, SPACING * z)) for z in range(molecules) for name, x, y in WATER]
    chain = gto.M(atom=atoms, basis="def2-svp")
    auxiliary = df.make_auxmol(chain, AUXILIARY_BASIS)
    orbitals, fitting = atom_sizes(chain), atom_sizes(auxiliary)
    density = scf.hf.init_guess_by_minao(chain)

    integrals = df.incore.aux_e2(chain, auxiliary).T
    T = BlockTensor.from_dense(integrals, [fitting, orbitals, orbitals], eps=eps, device=device)
    inverse = np.linalg.inv(auxiliary.intor("int2c2e"))
    fitted = smm.einsum("PQ,Qjl->Pjl", BlockMatrix.from_dense(inverse, fitting, device=device), T)

    # An SCF loop repeats only these two.
    D = BlockMatrix.from_dense(density, orbitals, eps=eps, device=device)
    half = smm.einsum("Pik,kl->Pil", T, D, eps=eps)
    K = smm.einsum("Pil,Pjl->ij", half, fitted, eps=eps).to_matrix([0])

    expected = scf.RHF(chain).density_fit(AUXILIARY_BASIS).get_k(dm=density)
    error = np.abs(K.to_dense() - expected).max()
    click.echo(f"{T!r}\nK is within {error:.1e} of PySCF's")
    if not error < 1e-8 + 1000 * eps:
        raise click.ClickException("that is more than eps explains")


if __name__ == "__main__":
    main()
