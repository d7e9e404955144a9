"""Stacks that a GPU checks, sorts and cuts itself, for `multiply_stack` or for a plan."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cases import assert_close, get, make_case, put, reference, seeded
from emulator import EmulatedDevice
from hypothesis import given
from hypothesis import strategies as st

import smm
from smm._codegen.compilers import Nvcc
from smm._codegen.targets import gpu_target
from smm._core.libraries import look_at
from smm._devices import registry
from smm._stacks import resident
from smm._stacks.problem import make_problem
from smm._stacks.runs import FEW_ENTRIES, Runs, longest_first
from smm._stacks.sorting import SortedStack, ascending_order, room_to_cut, sorting_sources

PROBLEM, RUNS = make_problem((3, 2, 4)), (1, 3, 70, 2, 1, 33)


@pytest.fixture(params=["emulated", "driver", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    request.getfixturevalue(request.param)
    return registry.named_device("cuda")


@seeded(25)
@given(
    count=st.integers(1, 400) | st.sampled_from([1024, 1025, 3000]),
    blocks=st.sampled_from([1, 2, 7, 1024, 1025, 2**20, 2**31 - 1]),
    distinct=st.integers(1, 300),
    length=st.integers(1, 40),
)
def test_the_device_finds_the_segments_that_the_host_does(gpu, count, blocks, distinct, length):
    rng = np.random.default_rng(count)
    c = rng.choice(np.append(rng.integers(blocks, size=distinct), blocks - 1), count)
    stack = np.stack([np.arange(count), rng.integers(9, size=count), c], axis=1, dtype=np.int32)
    with gpu.queue() as queue:
        cut = room_to_cut(queue, count, length, min(count, blocks), tickets=count, pads=True)
        ordered = SortedStack(queue, gpu.upload(stack), (count - 1, 8, blocks - 1), cut, check=True)
        tally = ordered.tally()
        entries, table, tickets = map(queue.download, (ordered.entries, cut.segments, cut.tickets))
    assert not tickets.any()
    runs = Runs(stack)
    np.testing.assert_array_equal(entries, runs.entries)
    expected = runs.segments(length)
    assert tally == (0, expected.slots, len(expected.table), len(runs))
    assert not table[tally.segments :].any()

    def described(table, entries):
        return sorted((c, *rest, entries[i:j].tolist()) for i, j, c, _, *rest in table.tolist())

    used = table[: tally.segments]
    assert described(used, entries) == described(expected.table, runs.entries)
    split = used[used[:, 5] > 1]
    assert sorted(split[:, 3] + split[:, 4]) == list(range(tally.slots))


def order_of_column(gpu, table, most):
    whole = gpu.upload(table)
    keys = replace(whole.view(1, len(table)), strides=table.strides[:1])
    with gpu.queue() as queue:
        return queue.download(ascending_order(queue, keys, most))


@pytest.mark.parametrize("count", [1, 2500])
@pytest.mark.parametrize(
    ("dtype", "most"),
    [("int8", 0), ("int8", 127), ("int32", 5000), ("uint32", 2**32 - 1), ("int64", 2**62)],
)
def test_keys_get_their_stable_ascending_order(gpu, dtype, most, count):
    rng = np.random.default_rng(0)
    distinct = rng.integers(most, size=300, endpoint=True) >> rng.integers(40, size=300) // 30 * 31
    table = rng.choice(np.append(distinct, most), (count, 5)).astype(dtype)
    expected = np.argsort(table[:, 1], kind="stable")
    np.testing.assert_array_equal(order_of_column(gpu, table, most), expected)


@pytest.mark.parametrize("most", [700, 2**14])
def test_a_long_stack_is_counted_by_a_launch_of_its_own(gpu, most):
    stack = np.random.default_rng(0).integers(most, size=(33_000, 3), endpoint=True)
    with gpu.queue() as queue:
        cut = room_to_cut(queue, len(stack), 3, most + 1)
        ordered = SortedStack(queue, gpu.upload(stack), (most,) * 3, cut, check=True)
        tally, entries = ordered.tally(), queue.download(ordered.entries)
    segments = (runs := Runs(stack)).segments(3)
    assert tally == (0, segments.slots, len(segments.table), len(runs))
    np.testing.assert_array_equal(entries, runs.entries)


@pytest.mark.parametrize("blocks", [3, 1500])
def test_a_stack_of_nonsense_stays_inside_its_tables(gpu, blocks):
    a, c = gpu.upload(np.ones((1, 2, 2))), gpu.upload(np.zeros((blocks, 2, 2)))
    stack = np.random.default_rng(0).choice([-1, 2047, *range(0, 2**31, 2**20 + 1)], (2500, 3))
    with pytest.raises(IndexError):
        smm.multiply_stack(a, a, c, gpu.upload(stack))
    assert gpu.download(smm.multiply_stack(a, a, c, gpu.upload(0 * stack[:2]))).sum() == 16


def test_a_wavefront_of_64_lanes_sorts_and_cuts(emulated):
    gpu = EmulatedDevice("gfx90a", seed=1)
    for most in (900, 3000):
        stack = np.random.default_rng(0).integers(most, size=(2500, 3), endpoint=True)
        with gpu.queue() as queue:
            cut = room_to_cut(queue, len(stack), 2, min(most + 1, len(stack)))
            ordered = SortedStack(queue, gpu.upload(stack), (most,) * 3, cut, check=True)
            assert ordered.tally().segments == len(Runs(stack).segments(2).table)
            np.testing.assert_array_equal(queue.download(ordered.entries), Runs(stack).entries)


def test_keys_out_of_range_still_get_a_permutation(gpu):
    table = np.random.default_rng(0).integers(-(2**63), 2**63, size=(300, 2))
    assert sorted(order_of_column(gpu, table, 2**40)) == list(range(300))


@pytest.mark.parametrize("runs", [(1,), (1, 3, 2), (FEW_ENTRIES,), (FEW_ENTRIES, 1)], ids=str)
@pytest.mark.parametrize("beta", [0, 0.3])
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist])
def test_a_tiny_stack_on_the_cpu_gives_the_bits_of_a_plan(runs, beta, form):
    a, b, c, stack = make_case(PROBLEM, runs)
    once = smm.multiply_stack(a, b, c.copy(), form(stack), beta=beta)
    assert_close(once, reference(PROBLEM, a, b, c, stack, 1, beta, named_only=False), 100)
    assert once.tobytes() == smm.plan_stack(a, b, c, stack)(a, b, c, beta=beta).tobytes()


def test_open_queues_of_one_stream_share_no_scratch_memory(driver):
    gpu = registry.named_device("cuda")
    with gpu.queue() as queue:
        earlier = queue.scratch(10, np.int32)
    with gpu.queue(driver.new_stream()) as apart, gpu.queue() as first, gpu.queue() as second:
        pointers = [each.scratch(10, np.int32).pointer for each in (apart, first, first, second)]
    assert len(set(pointers)) == 4
    assert pointers[1] == earlier.pointer


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_takes_the_kernels_of_a_long_stack():
    stack = look_at(np.zeros((50_000, 3), np.uint16))
    sources = sorting_sources(gpu_target("cuda", "sm_90"), stack, cuts=True)
    binary = Nvcc("sm_90").compile("\n".join(source.text for source in sources))
    assert not [source.name for source in sources if source.name.encode() not in binary]


@pytest.mark.parametrize("unnamed", [0, 500, 2000])
@pytest.mark.parametrize("side", ["host", "device"])
def test_the_bits_are_those_of_a_plan(gpu, side, unnamed):
    a, b, c, stack = make_case(PROBLEM, RUNS)
    named, stack[:, 2] = np.unique(stack[:, 2], return_inverse=True)
    c = np.resize(c, (len(named) + unnamed, *c.shape[1:]))
    a, b, once, planned = (put(gpu, each.copy()) for each in (a, b, c, c))
    smm.multiply_stack(a, b, once, stack if side == "host" else put(gpu, stack), beta=0.3)
    smm.plan_stack(a, b, planned, stack)(a, b, planned, beta=0.3)
    assert get(gpu, once).tobytes() == get(gpu, planned).tobytes()


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("runs", [RUNS, (1,), (2,) * 40], ids=len)
def test_an_unchecked_call_never_waits(gpu, runs, deterministic, monkeypatch):
    host = make_case(PROBLEM, runs)
    a, b, c, stack = (put(gpu, each.copy()) for each in host)
    with monkeypatch.context() as patch:
        patch.setattr("smm._devices.gpu.GpuQueue.download", None)
        patch.setattr(SortedStack, "tally", None)
        smm.multiply_stack(
            a, b, c, stack, alpha=2, beta=3, deterministic=deterministic, check=False
        )
    assert_close(get(gpu, c), reference(PROBLEM, *host, 2, 3, named_only=False), 600)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint64"])
def test_a_stack_of_any_integers_and_strides(gpu, dtype):
    *host, stack = make_case(PROBLEM, (1, 3, 20))
    a, b, c = (put(gpu, each.copy()) for each in host)
    columns, size = gpu.upload(stack.T.astype(dtype, order="C")), np.dtype(dtype).itemsize
    form = {"shape": stack.shape, "strides": (size, size * len(stack))}
    view = SimpleNamespace(__cuda_array_interface__=columns.__cuda_array_interface__ | form)
    smm.multiply_stack(a, b, c, view)
    assert_close(get(gpu, c), reference(PROBLEM, *host, stack, named_only=False), 100)


@pytest.mark.parametrize("options", [{}, {"deterministic": False}, {"alpha": 0}], ids=str)
@pytest.mark.parametrize(("column", "value"), [(0, -1), (1, 10**6), (2, 2**32), (2, -(2**63))])
def test_a_wrong_entry_is_named_before_c_changes(gpu, column, value, options):
    *host, stack = make_case(PROBLEM, RUNS)
    (stack := stack.astype(np.int64))[-2, column] = value
    a, b, c = (put(gpu, each.copy()) for each in host)
    with pytest.raises(IndexError, match=rf"stack\[{len(stack) - 2}, {column}\] is {value}, but"):
        smm.multiply_stack(a, b, c, put(gpu, stack), beta=0, **options)
    np.testing.assert_array_equal(get(gpu, c), host[2])


@pytest.mark.gpu
def test_a_large_stack_in_two_passes_for_compute_sanitizer(cuda):
    rng = np.random.default_rng(0)
    a, c = rng.integers(5, size=(50, 2, 2)).astype(float), np.zeros((70_000, 2, 2))
    stack = rng.integers([50, 50, len(c)], size=(200_000, 3))
    stack[::3, 2] = 9
    for check in (True, False):
        arrays = [cuda.upload(each) for each in (a, a, c, stack)]
        found = cuda.download(smm.multiply_stack(*arrays, check=check))
        np.testing.assert_array_equal(found, smm.multiply_stack(a, a, c.copy(), stack))


@pytest.mark.parametrize("deterministic", [True, False])
def test_threads_may_add_to_one_c_on_a_gpu(gpu, deterministic):
    *host, stack = make_case(PROBLEM, RUNS)
    a, b, c = (put(gpu, each.copy()) for each in host)
    plan = smm.plan_stack(a, b, c, stack, deterministic=deterministic)

    def add(_):
        stream = None if deterministic else 2  # Each thread's own.
        plan(a, b, c, stream=stream)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(8)))
    smm.synchronize()
    assert_close(get(gpu, c), reference(PROBLEM, *host, stack, 8, named_only=False), 2400)


def test_an_unchecked_call_is_replayed_with_a_new_stack(driver):
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    *host, stack = make_case(PROBLEM, RUNS)
    a, b, c, entries = map(gpu.upload, (*host, 0 * stack))
    driver.begin_capture(stream)
    smm.multiply_stack(a, b, c, entries, check=False, stream=stream)
    graph = driver.end_capture(stream)
    with gpu.queue(stream) as queue:
        queue.copy(entries, gpu.upload(stack))
    graph.replay(driver.stream(stream))
    assert_close(gpu.download(c, stream), reference(PROBLEM, *host, stack, named_only=False), 300)


def test_a_stacks_stream_is_waited_for_but_not_launched_on(driver):
    gpu, producer = registry.named_device("cuda"), driver.new_stream()
    *host, stack = make_case(PROBLEM, RUNS)
    a, b, c, late = map(gpu.upload, (*host, 0 * stack))
    with gpu.queue(producer) as queue:
        queue.copy(late, gpu.upload(stack))
    late.stream = producer
    smm.multiply_stack(a, b, c, late)
    assert_close(gpu.download(c), reference(PROBLEM, *host, stack, named_only=False), 300)


@pytest.fixture
def all_are_long(monkeypatch):
    def patch():
        monkeypatch.setattr(resident, "LONG", 0)
        monkeypatch.setattr("smm._codegen.fitted.Sm90.most_hinted_entries", 0)

    return patch


def test_the_device_orders_segments_as_the_host_does(gpu):
    rng = np.random.default_rng(0)
    stack = np.zeros((22_000, 3), np.int32)
    stack[:, 2] = rng.integers(12_000, size=len(stack))
    segments = Runs(stack).segments(2)
    with gpu.queue() as queue:
        table = gpu.upload(rng.permutation(segments.table))
        found = queue.download(resident.longest_first(queue, table, table.shape[0], len(stack), 2))
    np.testing.assert_array_equal(found, longest_first(segments).table)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("unnamed", [0, 2000])
@pytest.mark.parametrize(("side", "is_long"), [("device", False), ("device", True), ("host", True)])
def test_the_device_makes_the_plan_that_the_host_does(
    gpu, side, is_long, unnamed, deterministic, all_are_long, monkeypatch
):
    a, b, c, stack = make_case(PROBLEM, RUNS)
    host = a, b, np.resize(c, (len(c) + unnamed, *c.shape[1:]))
    a, b, c, expected = (put(gpu, each.copy()) for each in (*host, host[2]))
    by_host = smm.plan_stack(a, b, c, stack, deterministic=deterministic)
    if is_long:
        all_are_long()
    monkeypatch.setattr("smm._stacks.plans.checked_entries", None)
    given = stack if side == "host" else put(gpu, stack)
    plan = smm.plan_stack(a, b, c, given, deterministic=deterministic)
    smm.multiply_stack(a, b, put(gpu, host[2].copy()), stack[::-1])  # It reuses scratch memory.
    found = get(gpu, plan(a, b, c, beta=0.3))
    assert plan.info == by_host.info
    assert_close(found, reference(PROBLEM, *host, stack, 1, 0.3, named_only=False), 300)
    if deterministic:
        assert found.tobytes() == get(gpu, by_host(a, b, expected, beta=0.3)).tobytes()


@pytest.mark.parametrize("side", ["host", "device"])
def test_a_plan_names_the_wrong_entry_of_a_long_stack(gpu, side, all_are_long):
    all_are_long()
    *host, stack = make_case(PROBLEM, RUNS)
    (stack := stack.astype(np.int64))[7, 1] = 2**32
    with pytest.raises(IndexError, match=r"stack\[7, 1\] is 4294967296, but"):
        smm.plan_stack(*map(gpu.upload, host), stack if side == "host" else put(gpu, stack))


def test_a_long_host_stack_is_planned_during_a_capture_and_run_on_any_stream(driver, all_are_long):
    all_are_long()
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    *host, stack = make_case(PROBLEM, RUNS)
    a, b, c = map(gpu.upload, host)
    driver.begin_capture(stream)
    plan = smm.plan_stack(a, b, c, stack)
    assert not driver.end_capture(stream).work
    found = gpu.download(plan(a, b, c, stream=stream), stream)
    assert_close(found, reference(PROBLEM, *host, stack, named_only=False), 300)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_long_plan_for_compute_sanitizer(cuda, deterministic):
    rng = np.random.default_rng(0)
    a, c = rng.integers(5, size=(50, 2, 2)).astype(float), np.zeros((70_000, 2, 2))
    stack = rng.integers([50, 50, len(c)], size=(200_000, 3))
    stack[::3, 2] = 9
    for entries in (stack, cuda.upload(stack)):
        arrays = [cuda.upload(each) for each in (a, a, c)]
        plan = smm.plan_stack(*arrays, entries, deterministic=deterministic)
        found = cuda.download(plan(*arrays))
        np.testing.assert_array_equal(found, smm.multiply_stack(a, a, c.copy(), stack))
