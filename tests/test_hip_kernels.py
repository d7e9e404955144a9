"""The kernels for AMD's matrix cores: their answers on 64 lanes, and their machine code."""

import re
from pathlib import Path

import numpy as np
import pytest
from cases import (
    AWKWARD_TRIPLETS,
    check,
    check_all,
    check_dbcsr,
    compiler_or_skip,
    first_guess,
    get,
    raw_source,
)
from emulator import PRIMITIVES, EmulatedDevice

from smm._bench.ceilings import peak_kernel
from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._grouped.atomic import atomic_kernels
from smm._grouped.kernels import CLASSES, segment_kernel
from smm._grouped.problem import TaskProblem
from smm._grouped.runs import gpu_block_kernel
from smm._grouped.sizes import Sizes
from smm._stacks.kernels.catalogue import all_guesses, by_rule
from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.family import Kernel, render_kernel
from smm._stacks.kernels.staged import Staged
from smm._stacks.problem import Triplet, dbcsr_problem, make_problem

ARCHS = ["gfx90a", "gfx942"]
HEADLINE = np.loadtxt(Path(__file__).parents[1] / "tools" / "headline.txt", int).tolist()
OPCODES = {"mfma": 0xD3EE, "mfma4": 0xD3EF}
"""The upper half of an instruction's first word: the encoding VOP3P, and opcode 0x6e or 0x6f."""

each_family = pytest.mark.parametrize("family", [Direct, Staged])
each_engine = pytest.mark.parametrize("engine", list(OPCODES))


@pytest.fixture(params=["emulated", pytest.param("hip", marks=pytest.mark.hip)])
def backend(request):
    if request.param == "emulated":
        return EmulatedDevice("gfx90a", seed=1)
    card = request.getfixturevalue("hip")
    if not card.target.has_matrix_cores:
        pytest.skip("needs a card with float64 matrix cores")
    return card


def kernel_on(backend, family, engine, problem, **changes):
    sizes = {"rows": 32, "columns": 16, **changes}
    return first_guess(family, problem, backend.target, engine=engine, **sizes)


@each_family
@each_engine
def test_each_dtype_op_and_schedule(backend, family, engine):
    problems = [
        make_problem((19, 21, 7), dtype, *ops, deterministic)
        for dtype, ops, deterministic in [
            ("float64", "NN", True),
            ("float64", "NT", False),
            ("float32", "TN", True),
            ("complex128", "CT", True),
            ("complex64", "TC", False),
        ]
    ]
    kernels = [kernel_on(backend, family, engine, problem) for problem in problems]
    check_all(backend, kernels, alpha=-2, beta=0.5)
    check(backend, kernels[0], beta=0)
    check(backend, kernels[0], runs=(1, 300))  # More entries than lanes, and a run in many parts.
    check_dbcsr(
        backend, kernel_on(backend, family, engine, dbcsr_problem(Triplet(5, 18, 3), "float64"))
    )


def test_ragged_and_large_blocks(backend):
    kernels = [by_rule(make_problem(triplet), backend.target) for triplet in AWKWARD_TRIPLETS]
    check_all(backend, kernels, runs=(1, 3), beta=0.5)


@each_family
def test_no_parameter_changes_the_answer(backend, family):
    problem, target = make_problem((35, 23, 18)), backend.target
    first = family.guesses(problem, target)[0]
    kernels = [Kernel(problem, target, each) for each in first.neighbours(problem, target)]
    assert {"mfma", "mfma4"} <= {kernel.parameters.engine for kernel in kernels}
    check_all(backend, kernels, runs=(1, 2, 9))


PROBE = """
extern "C" __global__ void probe(ARGUMENTS) {
  double* mine = registers + 6 * threadIdx.x;
  %s, mine[0], mine[1]);
}
"""


def run_probe(backend, engine, call):
    """Return what each lane holds of A and of B, and what the instruction adds to its sums."""
    registers = np.random.default_rng(0).integers(-1000, 1000, (64, 6)).astype(np.float64)
    kernel = kernel_on(backend, Direct, engine, make_problem((8, 8, 4)))
    primitives = PRIMITIVES.search(render_kernel(kernel).text)[0]
    source = raw_source("probe", "double* registers", primitives + PROBE % call, threads=64)
    on_device = backend.upload(registers)
    with backend.queue() as queue:
        queue.launch(source, 1, registers=on_device)
    return registers[:, 0], registers[:, 1], (get(backend, on_device) - registers)[:, 2:]


def test_16x16x4_has_the_layout_that_amd_documents(backend):
    """A[i][k] is in lane 16 k + i, B[k][j] in 16 k + j, C[i][j] in 16 (i % 4) + j at i / 4."""
    a, b, sums = run_probe(backend, "mfma", "mfma_16x16x4(mine[2], mine[3], mine[4], mine[5]")
    i, j = np.indices((16, 16))
    expected = a.reshape(4, 16).T @ b.reshape(4, 16)
    np.testing.assert_array_equal(sums[16 * (i % 4) + j, i // 4], expected)


def test_4x4x4_has_the_layout_that_amd_documents(backend):
    """With 4 block added to each: A[i][k] in 16 k + i, B[k][j] in 16 k + j, C[i][j] in 16 i + j."""
    a, b, sums = run_probe(backend, "mfma4", "mfma_4x4x4(mine[2]")
    expected = np.einsum("kbi,kbj->ibj", a.reshape(4, 4, 4), b.reshape(4, 4, 4))
    np.testing.assert_array_equal(sums[:, 0], expected.ravel())


def engines_in(binary):
    halves = np.frombuffer(binary, "<u4", len(binary) // 4) >> 16
    return {engine for engine, opcode in OPCODES.items() if opcode in halves}


def spills_in(binary):
    """Return the fields of a kernel's metadata, which is MessagePack, that are not zero."""
    names = rb"\.(vgpr_spill_count|sgpr_spill_count|private_segment_fixed_size)(.)"
    fields = re.findall(names, binary, re.DOTALL)
    assert len(fields) == 3
    return [name.decode() for name, value in fields if value != b"\0"]


# The architectures share out the schedules between them.
@pytest.mark.parametrize(("arch", "deterministic"), [("gfx90a", True), ("gfx942", False)])
@pytest.mark.parametrize("triplet", HEADLINE, ids=str)
@pytest.mark.slow
def test_headline_kernels_use_the_matrix_cores_and_spill_nothing(arch, deterministic, triplet):
    target = gpu_target("hip", arch)
    kernel = by_rule(make_problem(triplet, deterministic=deterministic), target)
    binary = compiler_or_skip(target).compile(render_kernel(kernel).text)
    assert engines_in(binary) == {"mfma4" if max(triplet[:2]) <= 8 else "mfma"}
    assert not spills_in(binary)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.slow
def test_so_do_the_kernels_for_block_matrices_and_for_the_peak_rate(arch):
    target, sizes = gpu_target("hip", arch), (Sizes(5, 5), Sizes(13, 13), Sizes(23, 23))
    dtype = np.dtype("float64")
    _, blocks = gpu_block_kernel(target, dtype, sizes[-1], sizes, Sizes(5, 23))
    for source in (blocks, peak_kernel(target, dtype)[0]):
        binary = compiler_or_skip(target).compile(source.text)
        assert "mfma" in engines_in(binary)
        assert not spills_in(binary)


@pytest.mark.slow
def test_the_kernels_for_tasks_use_the_matrix_cores():
    target, problem = gpu_target("hip", "gfx90a"), TaskProblem(np.dtype("float64"), "N", "N", False)
    sources = [segment_kernel(target, problem, kind) for kind in CLASSES]
    for source in sources + atomic_kernels(target, problem, np.dtype("int32"), is_narrow=True):
        assert "mfma" in engines_in(compiler_or_skip(target).compile(source.text)), source.name


def test_a_kernel_without_matrix_cores_and_one_that_spills_would_be_noticed():
    target = gpu_target("hip", "gfx90a")
    kernel = first_guess(Direct, make_problem((32, 32, 4)), target, engine="fma", batch=2)
    starved = render_kernel(kernel).text.replace("bounds__(THREADS, 2)", "bounds__(THREADS, 8)")
    binary = compiler_or_skip(target).compile(starved)
    assert not engines_in(binary)
    assert "vgpr_spill_count" in spills_in(binary)


@pytest.mark.parametrize("dtype", DTYPES)
def test_guesses_leave_room_for_a_second_thread_block_on_a_compute_unit(dtype):
    target = gpu_target("hip", "gfx90a")
    for triplet in (*HEADLINE, *AWKWARD_TRIPLETS):
        for kernel in all_guesses(make_problem(triplet, dtype), target):
            assert kernel.config.shared_bytes <= 32 * 1024, kernel
