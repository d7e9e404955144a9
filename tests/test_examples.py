"""The solvers' examples find the energies that diagonalising gives."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import linalg

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "purification.py"))


def run(tmp_path, system, *arguments):
    np.savez(tmp_path / "system.npz", **system)
    return CliRunner().invoke(EXAMPLE["main"], [str(tmp_path / "system.npz"), *arguments])


@pytest.mark.parametrize("eps", ["0", "1e-7"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_band_energy(request, tmp_path, device, eps):
    request.getfixturevalue(device)
    system = EXAMPLE["model"](60)
    levels = linalg.eigh(system["H"], system["S"], eigvals_only=True)
    result = run(tmp_path, system, "--device", device, "--eps", eps)
    found = float(result.output.partition("band energy:")[2])
    assert found == pytest.approx(2 * levels[: system["n_occupied"]].sum(), abs=1e-5)


def test_systems_without_an_answer_get_a_message(tmp_path):
    system = EXAMPLE["model"](4)
    assert "positive definite" in run(tmp_path, system | {"S": system["H"]}).output
    gapless = {"S": np.eye(26), "H": np.diag([-1.0] * 13 + [1.0] * 13), "n_occupied": 6}
    assert "gap" in run(tmp_path, system | gapless).output


def test_without_mpi_the_message_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "pip install mpi4py" in run(tmp_path, {}, "--distributed").output


def test_a_damaged_file_gives_no_energy(tmp_path):
    path = tmp_path / "system.npz"
    np.savez(path, **EXAMPLE["model"](10))
    data = bytearray(path.read_bytes())
    data[data.index(b"\x93NUMPY", data.index(b"H.npy")) + 8] ^= 16  # The header's length.
    path.write_bytes(data)
    assert "H.npy is damaged" in CliRunner().invoke(EXAMPLE["main"], [str(path)]).output


def test_hartree_fock_converges_to_the_energy_of_pyscf():
    pytest.importorskip("pyscf")
    main = runpy.run_path(str(ROOT / "examples" / "hartree_fock.py"))["main"]
    result = CliRunner().invoke(main, "--molecules 2 --device cpu", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert abs(float(result.output.partition("Hartree,")[2].split()[0])) < 1e-7


def test_the_benchmark_knows_the_exact_energy_of_its_insulator(cpu):
    benchmark = runpy.run_path(str(ROOT / "tools" / "density_benchmark.py"))
    system = benchmark["insulator"](5, "cpu")
    assert benchmark["dense_solver"](system, cpu)() == pytest.approx(system.band_energy, rel=1e-12)
