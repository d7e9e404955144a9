"""The Fortran module that copies DBCSR's matrices, in programs that are linked with DBCSR."""

import os
from pathlib import Path

import pytest
from libraries import build, run

from smm._commands import generate

pytestmark = pytest.mark.skipif(
    "DBCSR_ROOT" not in os.environ, reason="set DBCSR_ROOT to the prefix of an installed DBCSR"
)

# A user's project, which has only the installed packages.
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(copies C CXX Fortran)
find_package(DBCSR REQUIRED)
find_package(smm_matrices REQUIRED)
add_executable(copies ${SOURCE})
target_link_libraries(copies PRIVATE smm::matrices_dbcsr)
enable_testing()
add_test(alone copies)
if(MPI_FOUND)
  add_test(copies_on_ranks ${MPIEXEC_EXECUTABLE} -n 4 ./copies)
  add_test(example_on_ranks ${MPIEXEC_EXECUTABLE} -n 2 ${EXAMPLE} 3 2)
endif()
"""


@pytest.fixture(autouse=True)
def few_cores(monkeypatch):
    """There are more ranks and threads than cores, so one that waits must not spin."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bindings")
    with pytest.raises(SystemExit, match="0"):
        generate.main(["--bindings", str(folder)])
    build(folder, "-DSMM_WITH_DBCSR=ON", "-DCMAKE_Fortran_FLAGS=-fcheck=bounds,pointer")
    run("cmake", "--install", folder / "build", "--prefix", folder / "prefix")
    return folder


def test_a_product_and_a_chain_equal_those_of_dbcsr(built):
    _, product, chain = run(built / "build/example_dbcsr", "4", "3").splitlines()
    assert product.split()[:2] == ["one", "product"]
    assert float(product.split()[-1]) < 1e-14
    assert float(chain.split()[-1]) < 1e-5


def test_every_type_symmetry_and_distribution_is_copied_both_ways(built, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    build(
        tmp_path,
        f"-Dsmm_matrices_ROOT={built / 'prefix'}",
        f"-DSOURCE={Path(__file__).with_name('dbcsr_copies.F90')}",
        f"-DEXAMPLE={built / 'build/example_dbcsr'}",
    )
    assert "all copies are right" in run("ctest", "--test-dir", tmp_path / "build", "--verbose")
