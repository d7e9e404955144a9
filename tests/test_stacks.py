"""`multiply_stack` and `plan_stack` give NumPy's answer on every back end."""

import numpy as np
import pytest
from cases import (
    AWKWARD_TRIPLETS,
    RUNS,
    assert_close,
    get,
    make_case,
    one_element_in,
    put,
    reference,
)

import smm
from smm._core.checks import DTYPES
from smm._stacks.problem import make_problem

each_schedule = pytest.mark.parametrize("deterministic", [True, False], ids=["fixed", "atomic"])


def uploaded(backend, *arrays):
    return [put(backend, array.copy()) for array in arrays]


def check(backend, problem, runs=RUNS, place=None, **factors):
    a, b, c, stack = make_case(problem, runs)
    expected = reference(problem, a, b, c, stack, **factors, named_only=False)
    arrays = [place(x) for x in (a, b, c)] if place else uploaded(backend, a, b, c)
    options = {"op_a": problem.op_a, "op_b": problem.op_b, "deterministic": problem.deterministic}
    assert smm.multiply_stack(*arrays, stack, **factors, **options) is arrays[2]
    assert_close(get(backend, arrays[2]), expected, max(runs) * problem.triplet.k)


@each_schedule
@pytest.mark.parametrize("dtype", DTYPES)
def test_beta_applies_once_to_every_block(backend, dtype, deterministic):
    problem = make_problem((5, 7, 3), dtype, deterministic=deterministic)
    check(backend, problem)
    check(backend, problem, alpha=-0.5, beta=np.float32(2))
    if problem.is_complex:
        check(backend, problem, alpha=1 - 2j, beta=0.5j)


@each_schedule
def test_beta_applies_once_when_every_block_is_named(backend, deterministic):
    problem = make_problem((5, 7, 3))
    a, b, c, stack = make_case(problem, RUNS)
    stack[0, 2], stack[1:5, 2] = 1, (0, 2, 3, 4)
    arrays = uploaded(backend, a, b, c)
    smm.multiply_stack(*arrays, stack, beta=3, deterministic=deterministic)
    assert_close(get(backend, arrays[2]), reference(problem, a, b, c, stack, beta=3), 60)


@pytest.mark.parametrize("ops", ["NT", "TN", "CC", "TC"])
def test_ops(backend, ops):
    check(backend, make_problem((4, 9, 6), "complex128", *ops))


def test_conjugating_real_blocks_only_transposes(backend):
    problem = make_problem((5, 7, 3), op_a="T")
    a, b, c, stack = make_case(problem, RUNS)
    found = smm.multiply_stack(*uploaded(backend, a, b, c), stack, op_a="C")
    assert_close(get(backend, found), reference(problem, a, b, c, stack), 60)


@pytest.mark.parametrize("triplet", [*AWKWARD_TRIPLETS, (8192, 1, 2), (1, 2, 8192)], ids=str)
def test_every_size_runs_on_the_chosen_device(backend, triplet):
    check(backend, make_problem(triplet), runs=(1, 3))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("size", [5, 16])
def test_views_that_start_one_element_into_a_buffer(backend, size, dtype):
    check(backend, make_problem((size,) * 3, dtype), place=one_element_in(backend))


@each_schedule
def test_beta_zero_leaves_no_nan(backend, deterministic):
    a, b, c, _ = make_case(make_problem((5, 7, 3)), (3, 1))
    stack = [(0, 1, 0), (2, 2, 2), (1, 1, 0), (3, 0, 0)]
    arrays = uploaded(backend, a, b, c * np.nan)
    found = get(backend, smm.multiply_stack(*arrays, stack, beta=0, deterministic=deterministic))
    expected = [a[0] @ b[1] + a[1] @ b[1] + a[3] @ b[0], np.zeros((5, 7)), a[2] @ b[2]]
    assert_close(found, expected, 9)


def test_alpha_zero_does_not_read_the_operands(backend):
    a, b, c, stack = make_case(make_problem((5, 7, 3)), RUNS)
    found = smm.multiply_stack(*uploaded(backend, a * np.nan, b, c), stack, alpha=0, beta=2)
    np.testing.assert_array_equal(get(backend, found), 2 * c)


@pytest.mark.parametrize("stack", [[], np.empty((0, 3)), np.empty((0, 3), np.int64)], ids=repr)
@pytest.mark.parametrize("blocks", [0, 2])
def test_an_empty_stack_still_applies_beta(backend, stack, blocks):
    arrays = uploaded(backend, np.ones((0, 2, 3)), np.ones((0, 3, 4)), np.ones((blocks, 2, 4)))
    found = get(backend, smm.multiply_stack(*arrays, stack, beta=3))
    np.testing.assert_array_equal(found, np.full((blocks, 2, 4), 3.0))


def test_an_empty_stack_launches_nothing(emulated):
    arrays, before = uploaded(emulated, *np.ones((3, 1, 2, 2))), len(emulated.launched)
    smm.multiply_stack(*arrays, [])
    assert len(emulated.launched) == before


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda stack: stack.astype(np.uint8),
        lambda stack: stack.astype(">i8"),
        lambda stack: np.repeat(stack, 2, axis=1)[:, ::2],
    ],
)
def test_a_host_stack_may_have_any_integer_form(form):
    problem = make_problem((5, 7, 3))
    a, b, c, stack = make_case(problem, RUNS)
    expected = reference(problem, a, b, c, stack)
    assert_close(smm.multiply_stack(a, b, c, form(stack)), expected, 60)


def test_the_stack_may_be_on_either_side_and_host_arrays_are_copied_on_request(backend):
    problem = make_problem((5, 7, 3))
    a, b, c, stack = make_case(problem, RUNS)
    expected, on_device = reference(problem, a, b, c, stack), put(backend, stack.astype(np.int64))
    assert_close(smm.multiply_stack(a, b, c.copy(), on_device), expected, 60)
    assert smm.multiply_stack(a, b, c, on_device, device=backend.name) is c
    assert_close(c, expected, 60)


def test_a_plan_keeps_its_own_stack_and_serves_other_arrays(backend):
    problem = make_problem((5, 7, 3))
    a, b, c, stack = make_case(problem, RUNS)
    stack = stack[np.argsort(stack[:, 2])]
    expected = reference(problem, 2 * a, b, -c, stack, alpha=3, beta=2, named_only=False)
    plan = smm.plan_stack(*uploaded(backend, a, b, c), stack)
    stack[:] = 0
    for _ in range(2):
        found = plan(*uploaded(backend, 2 * a, b, -c), alpha=3, beta=2)
        assert_close(get(backend, found), expected, 200)


def test_a_plan_says_where_it_runs(backend):
    a, b, c, stack = make_case(make_problem((83, 2, 3)), RUNS)
    info = smm.plan_stack(*uploaded(backend, a, b, c), stack).info
    assert (info.device, info.source) == (backend.name, "predicted")
    assert info.parameters["family"]


def test_a_and_b_may_be_one_read_only_array():
    problem = make_problem((5, 5, 5))
    a, _, c, stack = make_case(problem, RUNS)
    a.flags.writeable = False
    expected = reference(problem, a, a, c, stack)
    assert_close(smm.multiply_stack(a, a, c, stack), expected, 100)


def test_the_deterministic_schedule_repeats_its_bits(backend):
    problem, runs = make_problem((5, 7, 3)), (3000, 1, 70)
    a, b, c, stack = make_case(problem, runs)
    results = [smm.multiply_stack(*uploaded(backend, a, b, c), stack) for _ in range(4)]
    assert len({get(backend, each).tobytes() for each in results}) == 1
    assert_close(get(backend, results[0]), reference(problem, a, b, c, stack), 9000)


def test_a_block_beyond_element_2_to_the_31_on_the_cpu():
    last = 2**31 // 25 + 1
    try:
        a, c = np.zeros((2, last + 1, 5, 5), np.float32)  # Untouched pages take no memory.
    except MemoryError:
        pytest.skip("cannot reserve 16 GiB of addresses")
    a[last] = np.arange(25).reshape(5, 5)
    smm.multiply_stack(a, a, c, [(last, last, last)])
    np.testing.assert_array_equal(c[last], a[last] @ a[last])
