"""TeNPy's DMRG for a Hubbard chain, with its effective Hamiltonian applied by smm.

\b
    pip install physics-tenpy
    python examples/tenpy_dmrg.py --sites 16 --bond 400

Each Lanczos solve copies five tensors to the device, and one back. The script runs TeNPy alone too,
compares the energies, and gives the time that each spent in the solves.
"""

import time
from typing import Any

import click
import numpy as np
from tenpy.algorithms.dmrg import TwoSiteDMRGEngine
from tenpy.models.hubbard import FermiHubbardChain
from tenpy.networks.mps import MPS

import smm
from smm import BlockTensor

STEPS = 6
"""Of each Lanczos solve, for both."""


def from_tenpy(array: Any, labels: str, device: str | None) -> BlockTensor:
    """TeNPy keeps a list of blocks, and their coordinates."""
    array = array.transpose(labels.split())
    sizes = [np.diff(leg.slices) for leg in array.legs]
    data = np.concatenate(array._data, axis=None)
    return BlockTensor.from_blocks(sizes, array._qdata, data, device=device)


def to_tenpy(tensor: BlockTensor, like: Any) -> Any:
    sizes, coords, data = tensor.to_blocks()
    shapes = np.stack([each[column] for each, column in zip(sizes, coords.T, strict=True)], axis=1)
    blocks = np.split(data, shapes.prod(axis=1).cumsum()[:-1])
    array = like.zeros_like()
    array._data = [block.reshape(shape) for block, shape in zip(blocks, shapes, strict=True)]
    array._qdata, array._qdata_sorted = coords, False
    return array


class Hamiltonian:
    """Two environments and two sites' operators. Each contraction is planned once."""

    def __init__(self, H: Any, device: str | None) -> None:
        W0 = from_tenpy(H.W0, "wL wR p0 p0*", device)
        W1 = from_tenpy(H.W1, "wL wR p1 p1*", device)
        self._steps = [
            ("wac,cstd->wastd", from_tenpy(H.LP, "wR vR* vR", device)),
            ("wyusvt,wastd->yauvd", smm.einsum("wxus,xyvt->wyusvt", W0, W1)),
            ("ydb,yauvd->auvb", from_tenpy(H.RP, "wL vL vL*", device)),
        ]
        self._coords: Any = None
        self._plans: dict[str, smm.EinsumPlan] = {}

    def __call__(self, theta: BlockTensor) -> BlockTensor:
        if not np.array_equal(theta.coords, self._coords):  # A first guess may lack some blocks.
            self._coords, self._plans = theta.coords, {}
        for subscripts, operator in self._steps:
            if subscripts not in self._plans:
                self._plans[subscripts] = smm.plan_einsum(subscripts, operator, theta)
            theta = self._plans[subscripts](operator, theta)
        return theta


def lanczos(H: Hamiltonian, guess: BlockTensor) -> tuple[float, BlockTensor, int]:
    """Return the lowest energy in a Krylov space, its state, and the steps. Only numbers move."""
    basis, matrix = [guess / guess.norm()], np.zeros((STEPS + 1, STEPS + 1))
    for step in range(STEPS):
        w = H(basis[step])
        matrix[step, step] = smm.vdot(basis[step], w).real
        for earlier in range(max(step - 1, 0), step + 1):
            w = smm.add(w, basis[earlier], beta=-matrix[step, earlier])
        matrix[step + 1, step] = norm = w.norm()
        if norm < 1e-14 or step + 1 == STEPS:
            break
        basis.append(w / norm)
    energies, states = np.linalg.eigh(matrix[: len(basis), : len(basis)])
    state = basis[0] * states[0, 0]
    for vector, weight in zip(basis[1:], states[1:, 0], strict=True):
        state = smm.add(state, vector, beta=weight)
    return energies[0], state / state.norm(), len(basis)


def ground_state(sites: int, bond: int, sweeps: int, device: str | None, by_smm: bool) -> Any:
    """Return the energy, and the seconds of each Lanczos solve."""
    model = FermiHubbardChain({"L": sites, "U": 4.0, "bc_MPS": "finite"})
    neel = [("up", "down")[site % 2] for site in range(sites)]
    psi = MPS.from_product_state(model.lat.mps_sites(), neel, unit_cell_width=sites)
    options = {"trunc_params": {"chi_max": bond, "svd_min": 1e-14}, "diag_method": "lanczos"}
    if not by_smm:
        options["lanczos_params"] = {"N_min": STEPS, "N_max": STEPS}
    engine, seconds = TwoSiteDMRGEngine(psi, model, options), []

    def solve_by_smm(guess: Any) -> tuple[float, Any, int, float]:
        start = from_tenpy(guess, "vL p0 p1 vR", device)
        energy, state, steps = lanczos(Hamiltonian(engine.eff_H, device), start)
        return energy, to_tenpy(state, guess), steps, 1 - abs(smm.vdot(start, state))

    solve = solve_by_smm if by_smm else engine.diag

    def timed(guess: Any) -> Any:
        start, result = time.perf_counter(), solve(guess)
        seconds.append(time.perf_counter() - start)
        return result

    engine.diag = timed
    for _ in range(sweeps):
        engine.sweep()
    return model.H_MPO.expectation_value(psi), seconds


@click.command(help=__doc__)
@click.option("--sites", type=click.IntRange(4), default=10, show_default=True)
@click.option("--bond", type=click.IntRange(4), default=100, show_default=True)
@click.option("--sweeps", type=click.IntRange(1), default=6, show_default=True)
@click.option("--device", help="cpu, cuda or hip.  [default: a GPU, if there is one]")
def main(sites: int, bond: int, sweeps: int, device: str | None) -> None:
    energies = []
    for name in ("smm", "TeNPy"):
        energy, seconds = ground_state(sites, bond, sweeps, device, by_smm=name == "smm")
        last = sum(seconds[-len(seconds) // sweeps :])
        click.echo(f"{name:5} energy {energy:.12f}, {last:.3f} s in the last sweep's solves")
        energies.append(energy)
    if not abs(energies[0] - energies[1]) < 1e-8:
        raise click.ClickException("the energies differ by more than 1e-8; try more --sweeps")


if __name__ == "__main__":
    main()
