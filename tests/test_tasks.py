"""Tasks of mixed shapes, through `multiply_tasks` and `plan_tasks`, on every back end."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cases import apply_op, assert_close, between_guard_pages, get, put, random_array, seeded
from hypothesis import example, given
from hypothesis import strategies as st

import smm
from smm._devices import registry
from smm._devices.cpu import CpuDevice
from smm._devices.device import Device
from smm._grouped.shares import share_out
from smm._grouped.tasks import TaskRuns

MIXED = [(3, 2, [4, 1]), (20, 17, [5, 0, 9]), (40, 35, [7]), (0, 4, [2]), (2, 2, [0])]
"""Runs as (m, n, each task's k), with every class of blocks."""
SPLIT = [(1, 1, [65_021]), (5, 3, [7] * 300), (20, 20, [700, 1]), (70, 66, [600])]
"""Runs whose parts a GPU sums apart."""
HEAVY = [
    (1, 1, [300_000]), (520, 270, [40]), (70, 66, [600, 3, 500]), (1, 3000, [90]),
    (3000, 1, [90]), (300, 1100, [1, 2]), (9, 9, [9] * 3000), (2, 3, [1]),
]  # fmt: skip
"""Runs that the CPU's threads share, by tiles and by parts of k."""

PROBLEMS = [("float64", "NN"), ("float32", "TN"), ("complex128", "CT"), ("complex64", "NC")]
WAYS = ("checked", "unchecked", "atomic", "planned")

_side, _short = st.integers(0, 40) | st.sampled_from([64, 65, 130]), st.integers(1, 4)
_depths = st.lists(st.integers(0, 20) | st.sampled_from([33, 70]), min_size=1, max_size=3)
any_runs = st.lists(
    st.tuples(_side, _side, _depths)
    | st.tuples(_short, _short, st.lists(st.integers(100, 3000), min_size=1, max_size=2))
    | st.tuples(_short, st.integers(100, 1100), st.lists(_short, min_size=1, max_size=3))
    | st.tuples(st.integers(100, 1100), _short, st.lists(_short, min_size=1, max_size=3))
    | st.tuples(st.integers(1, 9), _short, st.builds(lambda k: [k, 0, 2] * 70, _short)),
    max_size=5,
)


@pytest.fixture(params=["emulated", "driver", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    request.getfixturevalue(request.param)
    return registry.named_device("cuda")


def make_case(runs, dtype="float64", gap=1):
    """Return a, b, c and shuffled tasks. Some blocks of a and b start or end with their buffers."""
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, *(m * n + gap for m, n, _ in runs)])
    rows = [(m, n, k, 0, 0, c) for (m, n, ks), c in zip(runs, starts, strict=False) for k in ks]
    tasks = np.array(rows, np.int64).reshape(-1, 6)
    sizes = tasks[:, [0, 2]] * tasks[:, [2, 1]]
    lengths = sizes.max(axis=0, initial=0) + 9
    tasks[:, 3:5] = rng.integers(lengths - sizes, endpoint=True)
    tasks[::3, 3:5], tasks[1::3, 3:5] = (lengths - sizes)[::3], 0
    a, b, c = (random_array(rng, each, dtype) for each in (*lengths, max(starts[-1] - gap, 0)))
    return a, b, c, rng.permutation(tasks)


def block(buffer, offset, rows, columns, op="N"):
    shape = (rows, columns) if op == "N" else (columns, rows)
    return apply_op(buffer[offset:][: rows * columns].reshape(shape), op)


def assert_right(found, a, b, c, tasks, alpha=1, beta=1, op_a="N", op_b="N", coefficients=None):
    a, b, c = (each.astype(np.promote_types(each.dtype, float)) for each in (a, b, c))
    c = beta * c if beta else np.zeros_like(c)
    factors = alpha * (np.ones(len(tasks)) if coefficients is None else coefficients)
    for (m, n, k, i, j, place), factor in zip(tasks.tolist(), factors, strict=True):
        block(c, place, m, n)[...] += factor * block(a, i, m, k, op_a) @ block(b, j, k, n, op_b)
    assert_close(found, c, np.bincount(tasks[:, 5], tasks[:, 2]).max(initial=0))


def copies(backend, arrays):
    return [put(backend, each.copy()) for each in arrays]


def multiply(way, a, b, c, tasks, alpha=1, beta=1, **options):
    if way == "planned":
        return smm.plan_tasks(a, b, c, tasks, **options)(a, b, c, alpha=alpha, beta=beta)
    options |= {"check": way == "checked", "deterministic": way != "atomic"}
    return smm.multiply_tasks(a, b, c, tasks, alpha=alpha, beta=beta, **options)


def check(
    backend, runs, dtype="float64", ops="NN", way="checked", *, alpha=1, beta=1, gap=1,
    weighted=False, place=None, place_table=np.copy,
):  # fmt: skip
    """Compare with NumPy, and return c. With beta 0, it starts as NaN."""
    *host, tasks = make_case(runs, dtype, gap)
    if beta == 0:
        host[2].fill(np.nan)
    weights = random_array(np.random.default_rng(1), len(tasks), dtype) if weighted else None
    a, b, c = map(place, host) if place else copies(backend, host)
    options = {"op_a": ops[0], "op_b": ops[1], "alpha": alpha, "beta": beta}
    factors = place_table(weights) if weighted else None
    assert multiply(way, a, b, c, place_table(tasks), coefficients=factors, **options) is c
    assert_right(found := get(backend, c), *host, tasks, coefficients=weights, **options)
    return found


@pytest.mark.parametrize(("dtype", "ops"), PROBLEMS)
@seeded(20)
@given(
    runs=any_runs,
    way=st.sampled_from(WAYS),
    alpha=st.sampled_from([1, -0.5 + 1j]),
    beta=st.sampled_from([0, 1, 0.5 - 1j]),
    gap=st.integers(0, 1),
    is_resident=st.booleans(),
)
@example(runs=SPLIT, way="checked", alpha=1, beta=0, gap=0, is_resident=True)
@example(runs=SPLIT, way="atomic", alpha=-0.5 + 1j, beta=0, gap=1, is_resident=True)
def test_any_tasks_give_what_numpy_does(
    backend, dtype, ops, runs, way, alpha, beta, gap, is_resident
):
    alpha, beta = (each if "complex" in dtype else each.real for each in (alpha, beta))
    check(
        backend, runs, dtype, ops, way, alpha=alpha, beta=beta, gap=gap, weighted="T" in ops,
        place_table=(lambda table: put(backend, table)) if is_resident else np.copy,
    )  # fmt: skip


@pytest.mark.parametrize(("dtype", "ops"), PROBLEMS)
@seeded(100)
@given(runs=any_runs, beta=st.sampled_from([0, 0.5]), weighted=st.booleans(), at_end=st.booleans())
@example(runs=HEAVY, beta=0, weighted=False, at_end=True)
@example(runs=HEAVY, beta=0.5, weighted=True, at_end=False)
def test_the_cpu_stays_inside_its_buffers(cpu, dtype, ops, runs, beta, weighted, at_end):
    check(
        cpu, runs, dtype, ops, alpha=-1, beta=beta, gap=0, weighted=weighted,
        place=lambda array: between_guard_pages(array, at_end),
    )  # fmt: skip


@pytest.mark.parametrize(("vector_bytes", "problem"), [(32, PROBLEMS[2]), (16, PROBLEMS[1])])
def test_a_cpu_with_narrower_vectors_and_fewer_registers(vector_bytes, problem, monkeypatch):
    monkeypatch.setitem(registry._opened, "cpu", cpu := CpuDevice())
    cpu.target = replace(cpu.target, vector_bytes=vector_bytes, vector_registers=16)
    every_edge = [(m, n, [3]) for m in (*range(1, 18), 64, 67) for n in range(1, 80)]
    check(cpu, HEAVY + every_edge, *problem, beta=0.5)


@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_a_product(gpu, way, side):
    place = np.copy if side == "host" else lambda table: put(gpu, table)
    check(gpu, MIXED, "float32", "TN", way, alpha=2, beta=0.5, weighted=True, place_table=place)


@pytest.mark.parametrize("way", ["checked", "atomic"])
@pytest.mark.parametrize(("dtype", "offset"), [("int32", 0), ("int64", 1), (">i8", 0)])
def test_tasks_of_any_integers_strides_and_alignment(backend, way, dtype, offset):
    def by_columns(tasks):
        memory = np.frombuffer(bytes(offset) + tasks.T.astype(dtype).tobytes(), np.uint8).copy()
        view = np.ndarray(tasks.shape, dtype, memory, offset, order="F")
        if backend.is_host:
            return view
        owner = backend.upload(memory)
        form = view.__array_interface__ | {"data": (owner.pointer + offset, False)}
        return SimpleNamespace(__cuda_array_interface__=form, owner=owner)

    check(backend, MIXED, way=way, place_table=by_columns)


def test_host_arrays_visit_a_gpu_that_is_named(gpu):
    a, b, c, tasks = make_case(MIXED)
    found = smm.multiply_tasks(a, b, c.copy(), tasks.tolist(), beta=2, device="cuda")
    assert_right(found, a, b, c, tasks, beta=2)


def test_host_arrays_go_to_the_gpu_without_a_c_compiler(emulated, monkeypatch):
    monkeypatch.setenv("CC", "no-compiler-for-tasks")
    monkeypatch.setenv("SMM_DEVICE", "cuda")
    monkeypatch.setitem(registry._opened, "cpu", cpu := CpuDevice())
    with pytest.warns(UserWarning, match="host arrays are copied"):
        check(cpu, MIXED)


def test_the_bits_repeat_with_or_without_a_plan(backend):
    ways = "checked", "checked", "planned"
    assert len({check(backend, MIXED + SPLIT, way=x, beta=0.3).tobytes() for x in ways}) == 1


@pytest.mark.parametrize(("dtype", "ops"), PROBLEMS)
def test_the_bits_do_not_depend_on_the_threads(cpu, dtype, ops, monkeypatch):
    found = set()
    for threads in "129":
        monkeypatch.setenv("SMM_NUM_THREADS", threads)
        runs = [*HEAVY, (333, 259, [300, 2, 290])]
        found.add(check(cpu, runs, dtype, ops, alpha=0.7, weighted="T" in ops).tobytes())
    assert len(found) == 1


@pytest.mark.parametrize(
    "shape", [(300, 300, 300), (1000, 1000, 1000), (64, 64, 10**5), (1, 1, 10**7), (9000, 2, 900)]
)
def test_one_large_task_has_shares_for_many_threads(shape):
    runs = TaskRuns(np.array([(*shape, 0, 0, 0)]), [10**7] * 3)
    shares = share_out(runs, np.dtype(float), most_threads=16)
    assert len(shares.table) >= 2 * min(shares.threads, 16) >= 8


@pytest.mark.parametrize("way", WAYS)
def test_with_alpha_0_a_and_b_are_not_read(backend, way):
    a, b, c, tasks = make_case(MIXED)
    found = multiply(way, *copies(backend, (a * np.nan, b * np.nan, c)), tasks, alpha=0, beta=2)
    np.testing.assert_array_equal(get(backend, found), 2 * c)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("count", [0, 3])
def test_rows_of_zeros_add_nothing_even_to_an_empty_c(backend, way, count):
    for c in (np.ones(4), np.ones(0)):
        arrays = copies(backend, (c[:0], c[:0], c, np.zeros((count, 6), np.int64)))
        np.testing.assert_array_equal(get(backend, multiply(way, *arrays, beta=2)), 2 * c)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("side", [3, 20, 40])
def test_a_task_without_depth_adds_nothing_whatever_its_factors(backend, way, side):
    size = side**2
    tasks = np.array([(side, side, k, 0, 0, c) for k, c in [(0, 0), (0, size), (4, size)]])
    weights = np.array([np.nan, np.inf, 1], np.float32)
    for alpha in (1, np.inf):
        a, c, table = copies(backend, [np.ones(4 * side, "f"), np.ones(2 * size, "f"), tasks])
        multiply(way, a, a, c, table, alpha, beta=2, op_a="T", coefficients=weights)
        np.testing.assert_array_equal(get(backend, c), np.repeat([2, 2 + 4 * alpha], size))


def test_nothing_is_compiled_for_a_new_shape(backend, monkeypatch):
    for way in WAYS:
        check(backend, MIXED, way=way)
    monkeypatch.setattr(type(backend.compiler), "build", None)
    monkeypatch.setattr(Device, "compile_ahead", lambda *_: None)
    for way in WAYS:
        check(backend, [(7, 11, [13]), (1, 300, [1]), (33, 37, [41, 2])], way=way)


WRONG = [
    ((-1, 2, 2, 0, 0, 8), ValueError, r"tasks\[1, 0\] is -1, but m goes"),
    ((0, 2**31, 0, 0, 0, 8), ValueError, r"tasks\[1, 1\] is 2147483648, but n goes"),
    ((2, 2, 2**32 + 2, 0, 0, 8), ValueError, r"tasks\[1, 2\] is 4294967298, but k goes"),
    ((2, 2, 2, 17, 0, 8), IndexError, r"tasks\[1, 3\] is 17, but a has 20 .* use 0 to 16"),
    ((2, 2, 2, 0, -1, 8), IndexError, r"tasks\[1, 4\] is -1, but b"),
    ((2, 2, 2, 0, 0, 2**63 - 1), IndexError, r"tasks\[1, 5\] is 9223372036854775807, but c"),
    ((2**31 - 1,) * 3 + (0,) * 3, IndexError, "check the task's m, n and k"),
    ((0, 2, 2, 0, 17, 0), IndexError, r"tasks\[1, 4\] is 17, but b"),
    ((2, 0, 0, 0, 0, 21), IndexError, r"tasks\[1, 5\] is 21, but c"),
    ((2, 2, 2, 0, 0, 3), ValueError, r"tasks\[0\] .* overlaps that of tasks\[1\]"),
    ((1, 4, 2, 0, 0, 0), ValueError, r"tasks\[0\] .* overlaps that of tasks\[1\]"),
    ((1, 1, 0, 0, 0, 1), ValueError, r"tasks\[0\] .* overlaps that of tasks\[1\]"),
]


@pytest.mark.parametrize(("task", "kind", "message"), WRONG)
def test_a_wrong_task_is_named_before_c_changes(backend, task, kind, message):
    a, c = copies(backend, [np.ones(20)] * 2)
    tasks = np.array([(2, 2, 2, 0, 0, 0), task, (2, 2, 2, 0, 0, 16)])
    resident = put(backend, tasks)
    for way, table in [*((x, tasks) for x in WAYS), ("checked", resident), ("planned", resident)]:
        with pytest.raises(kind, match=message) as caught:
            multiply(way, a, a, c, table, beta=0)
        assert isinstance(caught.value, smm.SmmError)
    np.testing.assert_array_equal(get(backend, c), 1)


@seeded(60)
@given(rows=st.lists(st.tuples(*[st.integers(0, 3)] * 3, *[st.integers(-1, 13)] * 3), max_size=3))
def test_the_device_refuses_what_the_host_does(emulated, rows):
    def outcome(backend):
        arrays = np.ones(14), np.ones(14), np.zeros(13), np.array(rows, int).reshape(-1, 6)
        try:
            return get(backend, smm.multiply_tasks(*copies(backend, arrays))).tolist()
        except smm.SmmError as error:
            return str(error)

    assert outcome(emulated) == outcome(registry.named_device("cpu"))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"tasks": [(1, 1, 1)]}, ValueError, r"must be \(count, 6\)"),
        ({"tasks": np.ones((1, 6))}, TypeError, "float64"),
        ({"coefficients": [1, 2]}, ValueError, "one for each task"),
        ({"coefficients": [1j]}, TypeError, "blocks are real"),
        ({"coefficients": [1e300]}, ValueError, "beyond the range of float32"),
        ({"op_b": "X"}, ValueError, "op_b"),
    ],
)
def test_a_wrong_argument_is_named(backend, change, kind, message):
    a, c = copies(backend, [np.ones(4, np.float32)] * 2)
    with pytest.raises(kind, match=message):
        smm.multiply_tasks(a, a, c, beta=0, **{"tasks": [(1, 1, 1, 0, 0, 0)]} | change)
    np.testing.assert_array_equal(get(backend, c), 1)


def test_a_plan_takes_only_arrays_of_its_lengths_and_dtype(backend):
    a, square, longer, other = copies(
        backend, (np.ones(4), np.ones((2, 2)), np.ones(5), np.ones(4, np.complex64))
    )
    plan = smm.plan_tasks(a, a, square, [(2, 2, 2, 0, 0, 0)])
    np.testing.assert_array_equal(get(backend, plan(square, square, a)), 3)
    with pytest.raises(ValueError, match="b has 5 elements, but the plan is for 4"):
        plan(a, longer, square)
    with pytest.raises(TypeError, match="c has dtype complex64, but the plan is for float64"):
        plan(a, a, other)
    with pytest.raises(smm.SmmError, match="cannot be pickled"):
        pickle.dumps(plan)


def test_a_plan_owns_its_tasks_and_coefficients(backend):
    *host, tasks = make_case(MIXED, "float32")
    weights = np.linspace(-1, 1, len(tasks), dtype=np.float32)
    a, b, c = copies(backend, host)
    tables = [backend.upload(each.copy()) for each in (tasks, weights)]
    table, factors = (each.exported() for each in tables)
    plan = smm.plan_tasks(a, b, c, table, coefficients=factors, op_a="T")
    with backend.queue() as queue:
        for each in tables:
            queue.clear(each)
    check(backend, MIXED[1:])  # It reuses scratch memory.
    assert_right(get(backend, plan(a, b, c)), *host, tasks, op_a="T", coefficients=weights)


def test_a_plan_runs_on_two_streams_at_once(driver):
    gpu, streams = registry.named_device("cuda"), (driver.new_stream(), driver.new_stream())
    *host, tasks = make_case(SPLIT[:3])
    a, b, *outputs = map(gpu.upload, (*host, host[2]))
    plan = smm.plan_tasks(a, b, outputs[0], tasks)
    for _ in range(2):
        for alpha, c, stream in zip((1, -1), outputs, streams, strict=True):
            plan(a, b, c, alpha=alpha / 2, stream=stream)
    for alpha, c, stream in zip((1, -1), outputs, streams, strict=True):
        assert_right(gpu.download(c, stream), *host, tasks, alpha)


@pytest.mark.parametrize("way", ["unchecked", "atomic"])
def test_an_unchecked_call_is_replayed_with_new_tasks(driver, way):
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    *host, tasks = make_case(MIXED)
    a, b, c, table = map(gpu.upload, (*host, 0 * tasks))
    driver.begin_capture(stream)
    multiply(way, a, b, c, table, stream=stream)
    graph = driver.end_capture(stream)
    with gpu.queue(stream) as queue:
        queue.copy(table, gpu.upload(tasks))
    graph.replay(driver.stream(stream))
    assert_right(gpu.download(c, stream), *host, tasks)


def test_host_tasks_are_planned_and_used_during_a_capture(driver):
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    *host, tasks = make_case(MIXED + SPLIT[1:2])
    a, b, c = map(gpu.upload, host)
    driver.begin_capture(stream)
    smm.plan_tasks(a, b, c, tasks)(a, b, c, stream=stream)
    smm.multiply_tasks(a, b, c, tasks, stream=stream)
    graph = driver.end_capture(stream)
    for _ in range(2):
        graph.replay(driver.stream(stream))
    assert_right(gpu.download(c, stream), *host, np.tile(tasks, (4, 1)))


@pytest.mark.parametrize("way", WAYS)
def test_the_stream_of_the_tasks_is_waited_for(driver, way):
    gpu, producer = registry.named_device("cuda"), driver.new_stream()
    *host, tasks = make_case(MIXED)
    a, b, c, late = map(gpu.upload, (*host, 0 * tasks))
    with gpu.queue(producer) as queue:
        queue.copy(late, gpu.upload(tasks))
    late.stream = producer
    assert_right(gpu.download(multiply(way, a, b, c, late)), *host, tasks)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_every_class_of_blocks_for_compute_sanitizer(cuda, way):
    lines = [(1, 300, [1]), (300, 2, [2]), (130, 70, [33])]
    check(cuda, MIXED + SPLIT + lines, way=way, beta=0.5, place_table=cuda.upload)
