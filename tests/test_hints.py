"""Plans mark the operands that the cache need not keep, and no result depends on the marks."""

from dataclasses import replace

import numpy as np
import pytest
from cases import assert_close, call, check, first_guess, make_case, multiply, reference
from emulator import EmulatedDevice
from emulator.compiler import runtime

import smm
from smm._codegen.targets import gpu_target
from smm._stacks import hints
from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.naive import Naive
from smm._stacks.kernels.staged import Staged
from smm._stacks.launch import bind
from smm._stacks.problem import Triplet, dbcsr_problem, make_problem
from smm._stacks.runs import Runs

PROBLEM = make_problem((16, 16, 16))
BLOCK_BYTES = 16 * 16 * 8

each_family = pytest.mark.parametrize("family", [Direct, Staged])


def order_of(tasks, slices, wave):
    first, end = np.array(tasks, np.int32).T
    return hints.reading_order(first, end, slices, wave).tolist()


def one_run(a, b):
    return np.column_stack([a, b, np.zeros_like(a)]).astype(np.int32)


def marks_of(a, b, cache_blocks, order=None):
    """Return which a and which b of one run are marked."""
    entries = one_run(a, b)
    order = np.asarray(range(len(a)) if order is None else order, np.int32)
    marked = hints.with_marks(entries, order, PROBLEM, cache_blocks * BLOCK_BYTES / 4)
    assert (entries >= 0).all(), "the stack itself was changed"
    np.testing.assert_array_equal(marked & [0x7FFFFFFF, 0x7FFFFFFF, -1], entries)
    return (marked[:, :2] < 0).T


def test_the_tasks_of_a_wave_read_in_turns():
    tasks = [(0, 3), (3, 6), (6, 9), (9, 10)]
    assert order_of(tasks, slices=1, wave=1) == list(range(10))
    assert order_of(tasks, slices=1, wave=2) == [0, 3, 1, 4, 2, 5, 6, 9, 7, 8]
    pairs = [(first, first + 2) for first in range(0, 8, 2)]
    overlapping = [8, 0, 9, 1, 10, 11, 2, 4, 12, 3, 5, 6, 7]
    assert order_of([(8, 13), *pairs], slices=1, wave=2) == overlapping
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


def test_the_kept_blocks_take_a_quarter_of_the_cache_on_average():
    # An a of 8 KiB waits for 10 reads, and a b of 2 KiB for 20: about 40 and 20 KiB on average.
    entry, problem = np.arange(400), make_problem((64, 16, 16))
    a, b = entry // 20 * 10 + entry % 10, entry // 40 * 20 + entry % 20
    for kib, kept in [(150, [0, 0]), (170, [200, 0]), (230, [200, 0]), (250, [200, 200])]:
        marked = hints.with_marks(one_run(a, b), entry.astype(np.int32), problem, kib * 1024 / 4)
        assert (marked[:, :2] >= 0).sum(axis=0).tolist() == kept, kib


def test_marks_leave_the_largest_index_whole():
    blocks = 2**31 - 2 - np.arange(50) % 25
    assert marks_of(blocks, blocks, cache_blocks=4).all()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"family": Staged}, True),
        ({"cache_blocks": 1500}, False),
        ({"cache_blocks": 0}, False),
        ({"blocks": 50}, False),
        ({"entries": 2**17 + 1}, False),
        ({"arch": "sm_80"}, False),
        ({"arch": "sm_100"}, False),
        ({"problem": make_problem((8, 8, 8)), "cache_blocks": 10}, False),
        ({"problem": make_problem((128, 128, 128)), "family": Staged}, False),
        ({"problem": make_problem((16, 16, 16), deterministic=False), "family": Naive}, False),
        ({"problem": dbcsr_problem(Triplet(16, 16, 16), "float64")}, False),
    ],
    ids=str,
)
def test_hints_are_given_only_where_they_can_gain(changes, expected):
    def may_pay(
        problem=PROBLEM, family=Direct, arch="sm_90", entries=4000, blocks=500, cache_blocks=1000
    ):
        kernel = first_guess(family, problem, gpu_target("cuda", arch))
        runs = Runs(one_run(*np.random.default_rng(0).integers(blocks, size=(2, entries))))
        return hints.may_pay(kernel, runs, cache_blocks * BLOCK_BYTES)

    assert may_pay(**changes) == expected


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """A GPU whose cache holds only a few blocks."""
    backend = request.getfixturevalue(request.param)
    if not backend.target.fitted.most_hinted_entries:
        pytest.skip("needs a card whose kernels give hints")
    assert request.param == "emulated" or backend.cache_bytes > 2**20
    monkeypatch.setattr(backend, "cache_bytes", 32 * 1024)
    return backend


@pytest.fixture
def marks(backend, monkeypatch):
    """Lists, for each stack that has reached the device, which of its a and b are marked."""
    seen, upload = [], backend.upload

    def watched(array):
        if array.dtype == np.int32 and array.shape[1:] == (3,):
            seen.append(array[:, :2] < 0)
        return upload(array)

    monkeypatch.setattr(backend, "upload", watched)
    return seen


def hinted(family, problem, target, **changes):
    return replace(first_guess(family, problem, target, **changes), hinted=True)


@each_family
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
    check(backend, hinted(family, problem, backend.target), (1, 2, 3, 40), alpha=-2, beta=0.5)
    (marked,) = marks
    assert marked.any(axis=0).all()


@each_family
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_only_a_hinted_kernel_gets_marks_and_they_change_no_bit(backend, marks, family, dtype):
    plain = first_guess(family, make_problem((23, 23, 23), dtype), backend.target)
    factors = (0.3 - 1.1j, 0.7 + 0.2j) if plain.problem.is_complex else (0.3, 0.7)
    case = *make_case(plain.problem, (5, 1, 60)), *factors
    results = [multiply(backend, kernel, *case) for kernel in (plain, replace(plain, hinted=True))]
    assert results[0].tobytes() == results[1].tobytes()
    assert [marked.any() for marked in marks] == [False, True]


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_plan_spends_time_on_marks_and_a_single_product_does_not(backend, marks, deterministic):
    problem = make_problem((23, 23, 23))
    a, b, c, stack = make_case(problem, (5, 1, 30))
    options = {"device": backend.name, "deterministic": deterministic}
    once = smm.multiply_stack(a, b, c.copy(), stack, **options)
    planned = smm.plan_stack(a, b, c, stack, **options)(a, b, c.copy())
    assert [marked.any() for marked in marks] == [False, True]
    for found in (once, planned):
        assert_close(found, reference(problem, a, b, c, stack), 30 * 23)


@pytest.mark.parametrize(("layout", "expected"), [("native", True), ("dbcsr", False)])
def test_the_tuner_gives_hints_only_if_a_plan_would(
    emulated, monkeypatch, command, layout, expected
):
    monkeypatch.setattr(emulated, "cache_bytes", 8 * 1024)
    monkeypatch.setattr(emulated, "launched", [])
    monkeypatch.setattr("smm._autotune.search._MOST_GENERATIONS", 1)
    arguments = f"12x12x12 --atomic --layout {layout} --entries 20 --device cuda"
    assert command("tune", arguments)[0] == 0
    assert {name.endswith("_hinted") for name in emulated.launched} == {expected}


@each_family
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_mark_reaches_the_loads_of_its_own_block(emulated, monkeypatch, family, dtype):
    kernel = hinted(family, make_problem((5, 7, 3), dtype), emulated.target)
    far = 2**16 + 1
    stack = np.array([(0, 0, 0), (1, 1, 0), (2, far, 0), (far, 2, 0)], np.int32)
    signs = np.array([(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0)], np.int32) << 31
    monkeypatch.setattr(hints, "with_marks", lambda entries, *_: entries | signs)
    shapes = kernel.problem.array_shapes((far + 1, far + 1, 1))
    a, b, c = (emulated.upload(np.zeros(shape, dtype)) for shape in shapes)
    call(emulated, bind(emulated, kernel, Runs(stack)), a, b, c)
    for column, array in enumerate((a, b)):
        addresses = [array.owner[index].ctypes.data for index in stack[:, column]]
        found = [runtime().emulator_evicted_first(address) for address in addresses]
        assert found == (signs[:, column] < 0).tolist()


@pytest.mark.parametrize(
    ("deterministic", "changes", "expected"),
    [
        (False, {"warps": 2}, [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]),
        (True, {"warps": 2, "slices": 1}, [2, 5, 3, 6, 4, 7, 0, 8, 1, 9, 10, 11]),
        (True, {"slices": 2}, [2, 5, 3, 6, 4, 7, 8, 10, 9, 11, 0, 1]),
    ],
)
def test_the_order_of_reading_follows_the_launch(monkeypatch, deterministic, changes, expected):
    """The emulator runs one thread block at a time."""
    backend, orders = EmulatedDevice(), []
    monkeypatch.setattr(
        hints, "with_marks", lambda entries, order, *_: orders.append(order) or entries
    )
    problem = make_problem((5, 5, 5), deterministic=deterministic)
    stack = one_run(np.arange(12), np.arange(12))
    stack[:, 2] = np.repeat([0, 1, 2], [2, 6, 4])
    bind(backend, hinted(Direct, problem, backend.target, chunk=3, **changes), Runs(stack))
    assert orders[0].tolist() == expected


@pytest.mark.gpu
def test_a_kernel_whose_copies_ptxas_would_spoil(cuda):
    """See `shared_address` in dialect.j2."""
    if not cuda.target.fitted.most_hinted_entries:
        pytest.skip("needs a card whose kernels give hints")
    problem = make_problem((26, 64, 46), deterministic=False)
    tiling = {"rows": 40, "columns": 24, "warps_down": 1, "warps_across": 3}
    check(cuda, hinted(Staged, problem, cuda.target, depth=80, stages=2, **tiling))
