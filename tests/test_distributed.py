"""Distributed matrices agree with dense NumPy, and their ranks fail together.

Most of the tests are in on_ranks*.py, which one launch runs for each number of ranks.
"""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from programs import on_ranks, run
from scipy import linalg

from smm._bench.patterns import BlockPattern, generate_pattern
from smm._codegen.targets import gpu_target
from smm._distributed import library

TESTS = Path(__file__).parent
EXAMPLE = TESTS.parent / "examples" / "purification.py"
MODEL = runpy.run_path(str(TESTS.parent / "tools" / "scale_model.py"))
ON_A_DEVICE = (
    "ragged or one-row or no-blocks or bound or in_pieces or buffers or parts or touched or tiles"
    " or added_up or their_device"
)


def pytest_on_ranks(ranks, device, *arguments, **environment):
    """With `-m mpi4py`, the first rank that fails ends the others."""
    options = "-xq", "--tb=short", "--noconftest", "-pno:cacheprovider", *arguments
    output, _ = on_ranks(
        ranks, "-m", "mpi4py", "-m", "pytest", *options, *sorted(TESTS.glob("on_ranks*.py")),
        ON_RANKS_DEVICE=device, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **environment,
    )  # fmt: skip
    assert output.count(" passed") == ranks


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 3, 4))]
)
def test_on_the_cpu(ranks):
    pytest_on_ranks(ranks, "cpu")


@pytest.mark.slow
def test_on_the_emulator(emulated):
    pytest_on_ranks(2, "emulated", "-k", ON_A_DEVICE)


@pytest.mark.gpu
def test_two_ranks_on_the_gpus_of_one_node(cuda):
    pytest_on_ranks(2, "cuda", "-k", f"{ON_A_DEVICE} or other_operations")


@pytest.mark.slow
def test_ranks_share_an_empty_compile_cache(tmp_path):
    pytest_on_ranks(3, "cpu", "-k", "test_products and no-blocks", SMM_CACHE_DIR=tmp_path)


def test_importing_does_not_start_mpi_and_its_absence_gets_a_remedy():
    program = """
        import sys
        import smm.distributed
        assert "mpi4py" not in sys.modules
        sys.modules["mpi4py"] = None
        try:
            smm.distributed.DistributedMatrix.identity([1])
        except smm.SmmError as error:
            print(error)
    """
    assert "pip install mpi4py" in run(program, prelude="")


@pytest.mark.parametrize(
    ("vendor", "setting", "expected"),
    [
        (("Open MPI", (4, 1, 6)), "", False),
        (("Open MPI", (4, 1, 6)), "1", True),
        (("Open MPI", (5, 0, 0)), "", True),
        (("MPICH", (4, 2, 0)), "", True),
    ],
)
def test_the_yes_of_open_mpi_4_to_device_buffers_is_not_believed(
    monkeypatch, vendor, setting, expected
):
    module = SimpleNamespace(__file__="", get_vendor=lambda: vendor)
    says_yes = SimpleNamespace(MPIX_Query_cuda_support=lambda: 1)
    monkeypatch.setattr(library, "mpi", lambda: module)
    monkeypatch.setattr(library, "ctypes", SimpleNamespace(CDLL=lambda name: says_yes))
    monkeypatch.setattr(library, "_supports", library._supports.__wrapped__)
    monkeypatch.setenv("SMM_MPI_DEVICE_BUFFERS", setting)
    gpu = SimpleNamespace(is_host=False, target=gpu_target("cuda", "sm_90"))
    assert library.reaches(gpu) == expected


AFTER_FINALIZE = """
import gc, smm
from mpi4py import MPI
from smm.distributed import DistributedMatrix, local_device
A = DistributedMatrix.identity([2, 3], device="cpu")
B = DistributedMatrix.identity([2, 3], MPI.COMM_WORLD.Dup(), device="cpu")
plan, x = smm.plan_matmul(A, A), A.diagonal()
MPI.Finalize()
uses = "A@A A+A A-A -A 2*A A/2 A.T A.H A.filter(1) A.trace() A.norm() A.gershgorin() A.gather()"
uses += " A.identity_like() smm.matmul(A,A) smm.vdot(A,A) B.T local_device() A.scatter(A.local)"
uses += " A@x x@A A.save('a') A.load('a') A.to('cpu') A.to_dense() plan(A,A)"
for use in uses.split():
    try:
        eval(use)
    except smm.SmmError as error:
        assert "MPI is not running" in str(error), use
    else:
        raise AssertionError(use)
repr(A.copy()), A.local.to_dense(), A.owners, A.comm, A.nblocks
del B
gc.collect()
"""


def test_after_mpi_has_ended_a_matrix_raises_and_nothing_aborts():
    assert on_ranks(2, "-c", AFTER_FINALIZE) == ("", "")


@pytest.mark.slow
def test_purification_gives_one_band_energy_on_one_rank_and_on_four():
    system = runpy.run_path(str(EXAMPLE))["model"](40)
    levels = linalg.eigh(system["H"], system["S"], eigvals_only=True)
    energies = [2 * levels[: system["n_occupied"]].sum()]
    for ranks in (1, 4):
        output, _ = on_ranks(ranks, EXAMPLE, "--distributed", "--atoms", 40, "--device", "cpu")
        assert f"on {ranks} rank" in output
        energies.append(float(output.partition("band energy:")[2]))
    assert np.ptp(energies) < 1e-5


def test_purification_ends_on_every_rank_if_the_file_cannot_be_read():
    _, complaints = on_ranks(2, EXAMPLE, "--distributed", "absent.npz", status=1)
    assert complaints.count("absent.npz") == 1


def timer(ranks, arguments, setup="", **options):
    program = f"{setup}\nfrom smm._commands.timer import main\nmain()"
    words = f"matmul --distributed --device cpu --block-sizes 2,3 --repeat 1 {arguments}".split()
    output, complaints = on_ranks(ranks, "-c", program, *words, **options)
    return output.splitlines(), complaints


def test_the_model_predicts_what_the_timer_counts_on_each_rank(tmp_path):
    lines, _ = timer(3, f"molecule scattered --rows 600 --json {tmp_path}/out.json")
    assert [line.split()[:3] for line in lines[4:7]] == [["#", "rank", str(n)] for n in range(3)]
    assert (len(lines), lines[-1]) == (12, "# Done, found 0 errors.")
    for result in json.loads((tmp_path / "out.json").read_text())["results"]:
        model = MODEL["Model"](generate_pattern(result["pattern"], 600, (2, 3), seed=0))
        received, flops = model.by_rows(3)
        assert [each["received_bytes"] for each in result["by_rank"]] == received.tolist()
        assert [each["flops"] for each in result["by_rank"]] == flops.tolist()
        assert result["sent_bytes"] == received.sum() > 0
        assert result["balance"] == pytest.approx(flops.max() / flops.mean())
        assert result["balance"] < 1.05


def test_the_model_of_cannons_algorithm_gives_the_textbook_figures_for_a_full_matrix():
    blocks = np.ones((8, 8)).nonzero()[1]
    model = MODEL["Model"](BlockPattern("", np.full(8, 5), np.arange(0, 65, 8), blocks, blocks))
    received, flops = model.by_cannon(16)
    assert received.tolist() == [2 * 3 * 4 * (25 * 8 + 8)] * 16
    assert flops.tolist() == [2 * 40**3 / 16] * 16
    output = CliRunner().invoke(MODEL["main"], ["--rows", "30"]).output
    assert output.splitlines()[-1].startswith("| 1,024 |")


def test_the_timer_notices_a_wrong_rank():
    setup = """
from smm._distributed import functions, product
functions.multiply_rows = lambda ranks, owners, queue, a, b, alpha, *rest, **named: (
    product.multiply_rows(ranks, owners, queue, a, b, alpha + 1e-6 * ranks.rank, *rest, **named)
)"""
    lines, _ = timer(2, "--rows 30", setup, status=1)
    assert lines[-2].startswith("ERROR solid max_error")


ONE_BAD_EPS = """
import sys
from mpi4py import MPI
sys.argv += ["--eps", str(-MPI.COMM_WORLD.rank)]"""


@pytest.mark.parametrize(
    ("arguments", "setup", "message"),
    [("absent.npz", "", "absent.npz is neither"), ("", ONE_BAD_EPS, "on rank 1: eps is -1")],
    ids=["file", "eps"],
)
def test_a_wrong_call_of_the_timer_ends_every_rank_with_one_message(arguments, setup, message):
    lines, complaints = timer(2, arguments, setup, status=255)
    assert (lines, complaints.count(message)) == ([], 1)
