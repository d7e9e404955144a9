"""Plans mark the operands that the cache need not keep, and no result depends on the marks."""

import numpy as np
import pytest
from cases import assert_close, check, first_guess, make_case, multiply, reference

import smm
from smm._backends import hints
from smm._core.problem import Triplet, dbcsr_problem, make_problem
from smm._core.stacks import Runs
from smm._kernels.direct import Direct
from smm._kernels.family import Kernel
from smm._kernels.rendering import render_kernel
from smm._kernels.staged import Staged
from smm._kernels.targets import gpu_target

PROBLEM = make_problem((16, 16, 16))
BLOCK_BYTES = 16 * 16 * 8


def order_of(tasks, slices, wave):
    first, end = np.array(tasks, np.int32).T
    return hints.reading_order(first, end, slices, wave).tolist()


def one_run(a, b):
    return np.column_stack([a, b, np.zeros_like(a)]).astype(np.int32)


def marks_of(a, b, cache_blocks, order=None):
    """Return which a and which b of one run are marked."""
    entries = one_run(a, b)
    order = np.asarray(range(len(a)) if order is None else order, np.int32)
    marked = hints.with_marks(entries, order, PROBLEM, cache_blocks * BLOCK_BYTES)
    assert (entries >= 0).all(), "the stack itself was changed"
    np.testing.assert_array_equal(marked & [0x7FFFFFFF, 0x7FFFFFFF, -1], entries)
    return (marked[:, :2] < 0).T


def test_the_tasks_of_a_wave_read_in_turns():
    tasks = [(0, 3), (3, 6), (6, 9), (9, 10)]
    assert order_of(tasks, slices=1, wave=1) == list(range(10))
    assert order_of(tasks, slices=1, wave=2) == [0, 3, 1, 4, 2, 5, 6, 9, 7, 8]
    assert order_of([(5, 7), (0, 5)], slices=2, wave=1) == [5, 6, 0, 3, 1, 4, 2]


def test_the_order_holds_with_more_moments_than_a_short_key_counts():
    assert order_of([(0, 70_000)], slices=1, wave=1) == list(range(70_000))


def test_blocks_that_return_soon_are_kept_and_the_others_marked():
    twice_in_a_row, twice_far_apart = np.arange(200) // 2, np.arange(200) % 100
    a, b = marks_of(twice_in_a_row, twice_far_apart, cache_blocks=40)
    assert a.tolist() == [False, True] * 100
    assert b.all()


def test_soon_is_judged_by_the_order_of_reading():
    order = np.arange(200).reshape(2, 100).T.ravel()
    a, b = marks_of(np.arange(200) // 2, np.arange(200) % 100, 40, order)
    assert b.tolist() == [False] * 100 + [True] * 100
    assert a.tolist() == [False, True] * 100


def test_a_larger_cache_keeps_more():
    a, b = np.random.default_rng(0).integers(500, size=(2, 4000))
    small, large = (marks_of(a, b, blocks) for blocks in (100, 1000))
    assert 0 < large.sum() < small.sum()
    assert not (large & ~small).any()


@pytest.mark.parametrize(
    ("entries", "blocks", "cache_blocks", "expected"),
    [
        (4000, 500, 1000, True),
        (4000, 500, 1500, False),
        (4000, 50, 1000, False),
        (4000, 500, 0, False),
        (2**17 + 1, 500, 1000, False),
    ],
)
def test_only_short_stacks_that_overflow_are_worth_marking(entries, blocks, cache_blocks, expected):
    runs = Runs(one_run(*np.random.default_rng(0).integers(blocks, size=(2, entries))))
    assert hints.may_pay(runs, PROBLEM, cache_blocks * BLOCK_BYTES) == expected


def test_marks_leave_the_largest_index_whole():
    blocks = 2**31 - 2 - np.arange(50) % 25
    assert marks_of(blocks, blocks, cache_blocks=4).all()


@pytest.mark.parametrize(
    ("problem", "arch", "expected"),
    [
        (PROBLEM, "sm_90", True),
        (PROBLEM, "sm_80", False),
        (make_problem((5, 5, 5)), "sm_90", False),
        (dbcsr_problem(Triplet(16, 16, 16), "float64"), "sm_90", False),
    ],
)
@pytest.mark.parametrize("family", [Direct, Staged])
def test_only_kernels_that_can_gain_give_hints(family, problem, arch, expected):
    kernel = first_guess(family, problem, gpu_target("cuda", arch))
    assert ("evict_first" in render_kernel(kernel).text) == kernel.layout.takes_hints == expected


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    backend = request.getfixturevalue(request.param)
    if not backend.target.gains_from_hints:
        pytest.skip("needs a card whose kernels give hints")
    return backend


@pytest.fixture
def marks(backend, monkeypatch):
    """Shrinks the cache to a few blocks. Lists, for each stack so far, which loads were marked."""
    seen, with_marks = [], hints.with_marks

    def watched(*arguments):
        entries = with_marks(*arguments)
        seen.append(entries[:, :2] < 0)
        return entries

    monkeypatch.setattr(backend, "cache_bytes", 32 * 1024)
    monkeypatch.setattr(hints, "with_marks", watched)
    return seen


@pytest.mark.parametrize("family", [Direct, Staged])
@pytest.mark.parametrize(
    ("dtype", "ops", "deterministic"),
    [
        ("float64", "NN", True),
        ("float64", "TT", False),
        ("float32", "NT", False),
        ("complex128", "CN", True),
        ("complex64", "NC", False),
    ],
)
def test_marked_stacks_give_the_right_answer(backend, marks, family, dtype, ops, deterministic):
    problem = make_problem((23, 21, 22), dtype, *ops, deterministic)
    check(backend, first_guess(family, problem, backend.target), (1, 2, 3, 40), alpha=-2, beta=0.5)
    (marked,) = marks
    assert marked.any(axis=0).all()


@pytest.mark.parametrize("family", [Direct, Staged])
def test_marks_change_no_bit(backend, marks, family, monkeypatch):
    kernel = first_guess(family, make_problem((23, 23, 23)), backend.target)
    case = make_case(kernel.problem, (5, 1, 60))
    with_marks = multiply(backend, kernel, *case)
    monkeypatch.setattr(backend, "cache_bytes", 0)
    assert multiply(backend, kernel, *case).tobytes() == with_marks.tobytes()
    assert [marked.any() for marked in marks] == [True]


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_plan_spends_time_on_marks_and_a_single_product_does_not(backend, marks, deterministic):
    problem = make_problem((23, 23, 23))
    a, b, c, stack = make_case(problem, (5, 1, 30))
    options = {"device": backend.name, "deterministic": deterministic}
    once = smm.multiply_stack(a, b, c.copy(), stack, **options)
    assert not marks
    planned = smm.plan_stack(a, b, c, stack, **options)(a, b, c.copy())
    assert [marked.any() for marked in marks] == [True]
    for found in (once, planned):
        assert_close(found, reference(problem, a, b, c, stack), 30 * 23)


def test_a_kernel_whose_copies_ptxas_would_spoil(backend, marks):
    """See `shared_address` in dialect.j2."""
    parameters = Staged(
        chunk=24,
        engine="mma",
        rows=16,
        columns=24,
        warps_down=1,
        warps_across=1,
        depth=80,
        stages=3,
    )
    check(backend, Kernel(make_problem((9, 22, 63)), backend.target, parameters))
    assert marks[0].any()
