"""The generated C kernels give NumPy's answer in every element, and stay inside their arrays."""

import functools
import platform
from types import SimpleNamespace

import pytest
from cases import (
    AWKWARD_TRIPLETS,
    assert_close,
    between_guard_pages,
    check,
    check_dbcsr,
    first_guess,
    make_case,
    multiply,
    one_element_in,
    reference,
)

from smm._codegen.compilers import CCompiler
from smm._codegen.targets import cpu_target, gpu_target
from smm._core.checks import DTYPES
from smm._core.errors import UnfitError
from smm._devices.cpu import CpuDevice
from smm._stacks.kernels.family import Kernel, render_kernel
from smm._stacks.kernels.loops import Loops
from smm._stacks.kernels.vector import Vector
from smm._stacks.launch import bind
from smm._stacks.problem import Triplet, dbcsr_problem, make_problem
from smm._stacks.runs import Runs

SSE = cpu_target("x86-64", "")
AVX = cpu_target("haswell", "__AVX__")
AVX512 = cpu_target("skylake-avx512", "__AVX512F__")

each_family = pytest.mark.parametrize("family", [Vector, Loops])
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(scope="module")
def backend():
    return CpuDevice()


def check_guarded(backend, kernel, check=check, **options):
    """Check with every array against a guard page: a stray access is a segmentation fault."""
    for at_end in (False, True):
        place = functools.partial(between_guard_pages, at_end=at_end)
        check(backend, kernel, place=place, **options)


@each_family
@each_dtype
@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (-0.5, 2), (1.5, 0), (0, -1)])
def test_alpha_and_beta_apply_once_and_beta_zero_ignores_nan(backend, family, dtype, alpha, beta):
    kernel = first_guess(family, make_problem((5, 5, 5), dtype), backend.target)
    check_guarded(backend, kernel, alpha=alpha, beta=beta)


@each_family
@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
@pytest.mark.parametrize(("alpha", "beta"), [(0.5 - 1j, -1 + 0.25j), (1j, 1j), (1j, 0)])
def test_alpha_and_beta_may_be_complex(backend, family, dtype, alpha, beta):
    kernel = first_guess(family, make_problem((5, 5, 5), dtype), backend.target)
    check(backend, kernel, alpha=alpha, beta=beta)


@each_family
@pytest.mark.parametrize(
    ("dtype", "ops"),
    [
        *(("float64", ops) for ops in ("NT", "TN", "TT")),
        *(("complex128", ops) for ops in ("NC", "CN", "TT", "CC")),
        *(("complex64", ops) for ops in ("TC", "CT")),
        ("float32", "TT"),
    ],
)
def test_operands_may_be_transposed_and_conjugated(backend, family, dtype, ops):
    kernel = first_guess(family, make_problem((3, 11, 7), dtype, *ops), backend.target)
    check_guarded(backend, kernel, alpha=-2, beta=0.5)


@each_family
@pytest.mark.parametrize("triplet", AWKWARD_TRIPLETS, ids=str)
def test_ragged_and_large_blocks(backend, family, triplet):
    check_guarded(backend, first_guess(family, make_problem(triplet), backend.target))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("n", [1, 2, 3, 7])
def test_rows_shorter_than_a_vector(backend, dtype, n):
    check_guarded(backend, first_guess(Vector, make_problem((2, n, 3), dtype), backend.target))


@each_family
def test_a_block_one_above_the_limits_of_the_first_guess(backend, family):
    limits = Vector.guesses(make_problem((200, 200, 200)), backend.target)[0]
    problem = make_problem((limits.tile + 1, limits.tile + 1, limits.depth + 1))
    kernel = first_guess(family, problem, backend.target)
    assert kernel.config.cache_tiles > 1
    check_guarded(backend, kernel, runs=(1, 2), beta=0.5)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("dtype", "ops"), [("float32", "NN"), ("float64", "TT"), ("complex128", "CT")]
)
def test_tiles_that_overlap_update_each_element_once(backend, dtype, ops, pack):
    problem = make_problem((65, 65, 65), dtype, *ops)
    kernel = first_guess(Vector, problem, backend.target, vectors=1, tile=64, depth=64, pack=pack)
    assert kernel.config.cache_tiles == 4
    assert bool(kernel.config.packed_a_stride) == pack
    check_guarded(backend, kernel, runs=(1, 3), beta=0.5)


@pytest.mark.parametrize("size", [16, 23])
def test_no_parameter_changes_the_answer(backend, size):
    problem, target = make_problem((size, size, size)), backend.target
    guesses = Vector.guesses(problem, target)
    for parameters in dict.fromkeys([*guesses, *guesses[0].neighbours(problem, target)]):
        check_guarded(backend, Kernel(problem, target, parameters))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("size", [5, 16])
def test_views_that_start_one_element_into_a_buffer(backend, dtype, size):
    kernel = first_guess(Vector, make_problem((size, size, size), dtype), backend.target)
    check(backend, kernel, place=one_element_in(backend))


@each_family
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_dbcsr_offsets_name_column_major_blocks_anywhere(backend, family, dtype):
    kernel = first_guess(family, dbcsr_problem(Triplet(5, 7, 3), dtype), backend.target)
    check_guarded(backend, kernel, check_dbcsr)


@each_family
@pytest.mark.parametrize("triplet", [(23, 23, 23), (256, 16, 16)], ids=str)
def test_a_long_run_gives_the_same_bits_on_any_number_of_threads(
    backend, monkeypatch, family, triplet
):
    problem, runs = make_problem(triplet), (3, 1500, 1, 400)
    kernel = first_guess(family, problem, backend.target)
    a, b, c, stack = make_case(problem, runs)
    assert bind(backend, kernel, Runs(stack))._slots > 4 * kernel.config.cache_tiles, (
        "the runs were not split"
    )

    results = []
    for threads in (1, 2, 3, 8):
        monkeypatch.setenv("SMM_NUM_THREADS", str(threads))
        results.append(multiply(backend, kernel, a, b, c, stack, 2, 0.5))
    assert len({result.tobytes() for result in results}) == 1
    expected = reference(problem, a, b, c, stack, 2, 0.5)
    assert_close(results[0], expected, max(runs) * problem.triplet.k)


def test_a_workspace_serves_the_next_queue_but_never_two_open_ones():
    device, launch = CpuDevice(), SimpleNamespace(grid=2, source=SimpleNamespace(shared_bytes=999))
    with device.queue() as first:
        first.reserve(launch)
        workspace = first._memory
    with device.queue() as second, device.queue() as third:
        second.reserve(launch)
        third.reserve(launch)
        assert second._memory is workspace is not third._memory


@pytest.mark.parametrize("target", [SSE, AVX, AVX512], ids=lambda target: target.arch)
@pytest.mark.parametrize(("dtype", "ops"), [("float64", "NN"), ("complex64", "TC")])
def test_kernels_for_other_vector_widths(backend, target, dtype, ops):
    """The compiler splits vectors that are too wide, so each of these runs on any processor."""
    kernel = first_guess(Vector, make_problem((4, 13, 3), dtype, *ops), target)
    assert kernel.config.vector_bytes == target.vector_bytes
    check_guarded(backend, kernel)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@each_dtype
def test_avx512_kernels_compile(dtype):
    compiler = CCompiler(AVX512.arch)
    assert compiler.target == AVX512
    kernel = first_guess(Vector, make_problem((23, 23, 23), dtype), AVX512)
    assert compiler.compile(render_kernel(kernel).text)


@each_dtype
@pytest.mark.parametrize("target", [SSE, AVX, AVX512], ids=lambda target: target.arch)
@pytest.mark.parametrize("triplet", [(1, 1, 1), (1, 8192, 1), (8192, 1, 2), (8192, 8192, 8192)])
def test_every_guess_fits_at_the_extreme_sizes(dtype, target, triplet):
    problem = make_problem(triplet, dtype)
    guesses = Vector.guesses(problem, target)
    assert guesses
    assert all(Kernel.if_fit(problem, target, guess) for guess in guesses)


@each_family
def test_the_c_families_decline_a_gpu(family):
    problem, gpu = make_problem((5, 5, 5)), gpu_target("cuda", "sm_90")
    assert not family.guesses(problem, gpu)
    with pytest.raises(UnfitError):
        Kernel(problem, gpu, family.guesses(problem, AVX)[0])
