"""On the emulator and on a card, the generated GPU kernels give NumPy's answer in every element."""

import dataclasses
import mmap
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from cases import (
    AWKWARD_TRIPLETS,
    RUNS,
    assert_close,
    call,
    check,
    check_all,
    check_dbcsr,
    first_guess,
    make_case,
    multiply,
    one_element_in,
    put,
    reference,
)
from emulator import EmulatedDevice

from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._core.libraries import operand
from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.family import Kernel
from smm._stacks.kernels.naive import Naive
from smm._stacks.kernels.staged import Staged
from smm._stacks.launch import bind
from smm._stacks.problem import Triplet, dbcsr_problem, make_problem
from smm._stacks.runs import Runs

FAN_IN = 16
"""How many parts of a long run are added up at once."""


class Variant(NamedTuple):
    """A family, an engine and a schedule."""

    family: type
    engine: str | None
    deterministic: bool

    def __str__(self):
        schedule = "deterministic" if self.deterministic else "atomic"
        return "-".join(filter(None, (self.family.family, self.engine, schedule)))

    def kernel(self, backend, triplet, dtype="float64", ops="NN", **changes):
        problem = make_problem(triplet, dtype, *ops, self.deterministic)
        return self.kernel_for(backend, problem, **changes)

    def kernel_for(self, backend, problem, **changes):
        # An architecture without tensor cores has fma guesses for every dtype.
        model = gpu_target("cuda", "sm_90" if self.engine == "mma" else "sm_75")
        guess = self.family.guesses(problem, model)[0]
        assert getattr(guess, "engine", None) == self.engine
        return Kernel(problem, backend.target, dataclasses.replace(guess, **changes))


TILED = [
    Variant(family, engine, deterministic)
    for family in (Direct, Staged)
    for engine in ("mma", "fma")
    for deterministic in (True, False)
]
NAIVE = Variant(Naive, None, deterministic=False)
VARIANTS = [*TILED, NAIVE]
PAIRWISE = [
    Variant(Direct, "mma", deterministic=True),
    Variant(Direct, "fma", deterministic=False),
    Variant(Staged, "mma", deterministic=False),
    Variant(Staged, "fma", deterministic=True),
]
"""Half of the tiled variants, in which any two of family, engine and schedule meet."""


def each(variants):
    return pytest.mark.parametrize("variant", list(variants), ids=str)


each_variant = each(VARIANTS)
each_deterministic_variant = each(variant for variant in VARIANTS if variant.deterministic)
each_atomic_variant = each(variant for variant in VARIANTS if not variant.deterministic)
each_family = pytest.mark.parametrize("family", [Direct, Staged])
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "emulated":
        return EmulatedDevice("sm_90", seed=1)
    card = request.getfixturevalue("cuda")
    if not card.target.has_fast_float64 or not card.target.has_tensor_cores:
        pytest.skip("needs a card with float64 tensor cores")
    return card


@each_dtype
@pytest.mark.parametrize("engine", ["mma", "fma"])
def test_a_tile_leaves_through_a_staging_buffer_at_every_alignment(backend, engine, dtype):
    variant = Variant(Direct, engine, deterministic=False)
    kernel = variant.kernel(backend, (17, 9, 3), dtype, rows=16, columns=16, chunk=5)
    if backend.target.has_tma:
        assert kernel.config.staging_bytes
    check(backend, kernel, runs=(1, 2, 1, 1, 7, 1, 1, 3))


@each_variant
@each_dtype
def test_alpha_and_beta_apply_once_and_beta_zero_ignores_nan(backend, variant, dtype):
    kernel = variant.kernel(backend, (5, 5, 5), dtype)
    scalars = [(1, 1), (-2, 1), (-0.5, 2), (1.5, 0), (0, -1)]
    if kernel.problem.is_complex:
        scalars += [(0.5 - 1j, -1 + 0.25j), (1j, 1j), (1j, 0)]
    for alpha, beta in scalars:
        check(backend, kernel, alpha=alpha, beta=beta)


@each_variant
@pytest.mark.parametrize(
    ("dtype", "ops"),
    [("float64", "NT"), ("float32", "TN"), ("complex128", "CT"), ("complex64", "TC")],
)
def test_operands_may_be_transposed_and_conjugated(backend, variant, dtype, ops):
    check(backend, variant.kernel(backend, (18, 11, 7), dtype, ops), alpha=-2, beta=0.5)


@pytest.mark.parametrize("triplet", AWKWARD_TRIPLETS, ids=str)
def test_ragged_and_large_blocks(backend, triplet):
    kernels = [
        variant.kernel(backend, triplet)
        for variant in (*PAIRWISE, NAIVE)
        if variant.family.guesses(make_problem(triplet), backend.target)
    ]
    check_all(backend, kernels, runs=(1, 3), beta=0.5)


@each(TILED)
@pytest.mark.parametrize("ops", ["NN", "TT"])
def test_a_block_that_is_cut_along_every_dimension(backend, variant, ops):
    warps = {"warps_down": 2, "warps_across": 2} if variant.family is Staged else {}
    kernel = variant.kernel(backend, (35, 34, 18), ops=ops, rows=8, columns=8, depth=8, **warps)
    assert kernel.config.thread_blocks(tasks=1) > 4
    check(backend, kernel, runs=(1, 2, 9), beta=0.5)


@each_family
@pytest.mark.parametrize("deterministic", [True, False], ids=["deterministic", "atomic"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_75", "gfx906"])
def test_other_architectures(arch, deterministic, family):
    backend = EmulatedDevice(arch, seed=1)
    problems = [
        make_problem((23, 23, 23), "float64", deterministic=deterministic),
        make_problem((13, 18, 9), "complex64", "C", "T", deterministic),
    ]
    kernels = [first_guess(family, problem, backend.target) for problem in problems]
    check_all(backend, kernels, alpha=-2, beta=0.5)


@each_family
@pytest.mark.parametrize("size", [16, 23])
@pytest.mark.parametrize(("dtype", "deterministic"), [("float64", True), ("float32", False)])
def test_no_parameter_changes_the_answer(backend, dtype, deterministic, size, family):
    problem, target = make_problem((size,) * 3, dtype, deterministic=deterministic), backend.target
    guesses = family.guesses(problem, target)
    neighbours = [other for guess in guesses for other in guess.neighbours(problem, target)]
    kernels = [Kernel(problem, target, parameters) for parameters in (*guesses, *neighbours)]
    check_all(backend, list({kernel.behaviour: kernel for kernel in kernels}.values()))


@each_deterministic_variant
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("size", [5, 16])
def test_views_that_start_one_element_into_a_buffer(backend, variant, dtype, size):
    check(backend, variant.kernel(backend, (size,) * 3, dtype), place=one_element_in(backend))


@each_atomic_variant
@pytest.mark.parametrize(
    ("triplet", "dtype"),
    [((5, 7, 3), "complex128"), ((12, 20, 8), "float64"), ((16, 4, 6), "float32")],
    ids=str,
)
def test_dbcsr_offsets_name_column_major_blocks_anywhere(backend, variant, triplet, dtype):
    check_dbcsr(backend, variant.kernel_for(backend, dbcsr_problem(Triplet(*triplet), dtype)))


@each(TILED)
def test_a_task_with_more_entries_than_a_warp_has_lanes(variant):
    backend, runs = EmulatedDevice(seed=1), (*RUNS, 160)
    kernel = variant.kernel(backend, (5, 5, 5), chunk=40)
    entries = kernel.parameters.task_entries(kernel.config, sum(runs), backend.multiprocessors)
    assert entries > kernel.config.split_k * backend.target.warp
    check(backend, kernel, runs)


@each_deterministic_variant
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_long_run_gives_the_same_bits_in_any_order_and_on_every_call(variant, dtype):
    backend = EmulatedDevice(multiprocessors=1000)
    kernel = variant.kernel(backend, (5, 5, 5), dtype)
    # On so large a card a task has one entry for each warp, so these runs have so many parts.
    parts = FAN_IN**2 + FAN_IN + 1, 1, FAN_IN, FAN_IN + 1, 2
    runs = [count * kernel.config.split_k for count in parts]
    assert kernel.parameters.task_entries(kernel.config, sum(runs), 1000) == kernel.config.split_k

    a, b, c, stack = make_case(kernel.problem, runs)
    product, results = bind(backend, kernel, Runs(stack)), []
    for seed in range(3):
        backend.seed = seed
        results.append(call(backend, product, *map(partial(put, backend), (a, b, c)), 2, 0.5))
    assert len({result.tobytes() for result in results}) == 1
    assert_close(results[0], reference(kernel.problem, a, b, c, stack, 2, 0.5), max(runs) * 5)


@each_variant
@pytest.mark.parametrize("poison", [np.inf, np.nan])
@pytest.mark.parametrize(("triplet", "changes"), [((5, 5, 5), {}), ((9, 6, 13), {"depth": 8})])
def test_infinity_and_nan_stay_in_their_row_and_column(backend, variant, poison, triplet, changes):
    kernel = variant.kernel(backend, triplet, **(changes if variant.engine else {}))
    a, b, c, _ = make_case(kernel.problem, RUNS)
    # These lie beside the padding of other rows and blocks, or where an earlier panel leaves them.
    a[1, 0, 0] = a[1, -1, -1] = a[1, 2, 5 % triplet[2]] = poison
    b[3, 0, 0] = b[3, -1, -1] = poison
    stack = np.array([(0, 2, 0), (1, 2, 1), (2, 4, 2), (0, 3, 3), (2, 2, 4)], np.int32)
    stack = np.repeat(stack, 5, axis=0)
    with np.errstate(invalid="ignore"):
        expected = reference(kernel.problem, a, b, c, stack)
    assert np.isfinite(expected[::2]).all()
    assert_close(multiply(backend, kernel, a, b, c, stack), expected, 5 * triplet[2])


@each_variant
def test_blocks_beyond_element_2_to_the_31(variant):
    backend = EmulatedDevice()
    kernel, last = variant.kernel(backend, (5, 5, 5), "float32"), 2**31 // 25 + 1
    a, b, c, _ = make_case(kernel.problem, RUNS)
    try:
        # Only the pages that are touched take memory.
        memory = mmap.mmap(-1, (last + 3) * c[0].nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        pytest.skip(f"cannot reserve 8 GiB of addresses: {error}")
    blocks = np.frombuffer(memory, np.float32).reshape(-1, 5, 5)
    blocks[last:] = a[0], b[0], c[0]

    whole = operand("blocks", backend.adopt(blocks))
    product = bind(backend, kernel, Runs(np.array([(last, last + 1, last + 2)], np.int32)))
    with backend.queue(None, whole) as queue:
        product(queue, whole, whole, whole, 1, 1)
    assert_close(blocks[-1], c[0] + a[0] @ b[0], 5)


@pytest.mark.gpu
@each_variant
def test_in_allocations_of_their_own_for_compute_sanitizer(cuda, variant):
    """With no slack around the arrays, memcheck sees any stray access. See docs/architecture.md."""
    if variant.engine == "mma" and not cuda.target.has_fast_float64:
        pytest.skip("needs a card with float64 tensor cores")
    kernels = [
        variant.kernel(cuda, (5, 5, 5)),
        variant.kernel(cuda, (47, 37, 21), "float32", "TT"),
        variant.kernel(cuda, (18, 16, 40), "complex128", "NC"),
    ]
    if variant.engine and cuda.target.fitted.most_hinted_entries:
        kernels.append(dataclasses.replace(kernels[1], hinted=True))
    check_all(cuda, kernels, runs=(*[1] * 600, 3, 40), beta=0.5, place=cuda.upload)


@each_dtype
@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "sm_75", "gfx90a", "gfx906", "gfx1100"])
def test_every_size_has_a_guess_that_fits(arch, dtype):
    target = gpu_target("hip" if arch.startswith("gfx") else "cuda", arch)
    for triplet in [(1, 1, 1), (1, 8192, 1), (8192, 1, 2), (8192, 8192, 8192)]:
        problem = make_problem(triplet, dtype)
        guesses = Staged.guesses(problem, target)
        assert guesses
        for guess in (*guesses, *Direct.guesses(problem, target)):
            assert Kernel.if_fit(problem, target, guess), (triplet, guess)
