"""smm-generate --library: the project builds, and its functions agree with NumPy."""

import functools
import itertools
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import numpy as np
import pytest
from bindings import compile_bindings
from cases import (
    AWKWARD_TRIPLETS,
    RUNS,
    assert_close,
    between_guard_pages,
    compiler_or_skip,
    make_dbcsr_case,
    random_array,
)
from emulator import EmulatedDevice
from libraries import EmulatedLibrary, Library, build, run, write_project

from smm._codegen.compilers import find_target
from smm._core.checks import DTYPES
from smm._core.integers import ceil_div
from smm._devices import registry
from smm._grouped import atomic
from smm._library.kernels import general_kernels, helper_kernels
from smm._stacks.problem import Triplet, dbcsr_problem
from smm._stacks.sources import choose_offline

pytestmark = pytest.mark.slow

LISTED = [
    ((5, 13, 23), "float64"),
    ((32, 32, 32), "float64"),
    ((81, 9, 7), "float64"),
    ((7, 9, 81), "float64"),
    ((5, 13, 23), "float32"),
    ((6, 4, 3), "complex128"),
    ((6, 4, 3), "complex64"),
]
UNLISTED = [
    *((triplet, "float64") for triplet in AWKWARD_TRIPLETS),
    *((triplet, "float64") for triplet in [(13, 5, 23), (80, 80, 80), (80, 3, 81), (2, 131, 3)]),
    *((t, d) for t in [(3, 7, 2), (15, 9, 18), (23, 17, 5), (29, 31, 83)] for d in DTYPES),
]
SHAPES = pytest.mark.parametrize(("triplet", "dtype"), LISTED + UNLISTED, ids=str)

DBCSR_TYPES = {"float32": 1, "float64": 3, "complex64": 5, "complex128": 7}
MAX_KERNEL_DIM = 80
BAD_TYPE, BAD_SHAPE, BAD_COUNT, BAD_POINTER, NO_MEMORY = range(-1, -6, -1)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Writes a new project of the listed shapes."""

    def write(target, *options):
        folder = tmp_path_factory.mktemp(target)
        rows = (f"{m},{n},{k},{dtype}\n" for (m, n, k), dtype in LISTED)
        (folder / "cases.csv").write_text("m,n,k,dtype\n" + "".join(rows))
        options += "--cases", folder / "cases.csv", "--target", target
        return write_project(folder / "my smm", *options)

    return write


@pytest.fixture(scope="module")
def built(project):
    """Returns a target's build folder."""

    @functools.cache
    def folder(target):
        if target == "cuda" and not shutil.which("nvcc"):
            pytest.skip("needs nvcc")
        return build(project(target), "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror")

    return folder


@pytest.fixture(scope="module")
def on_c(built):
    return Library(built("c") / "libsmm.so", registry.named_device("cpu"))


@pytest.fixture(scope="module")
def on_cuda(cuda, built):
    return Library(built("cuda") / "libsmm.so", cuda)


@pytest.fixture(scope="module")
def on_emulator(_emulator, project):
    return EmulatedLibrary(project("cuda"), _emulator)


@pytest.fixture(scope="module")
def on_hip_emulator(_emulator, project):
    return EmulatedLibrary(project("hip"), EmulatedDevice("gfx90a"))


@pytest.fixture(params=["c", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def library(request):
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture
def streams(library):
    """The handles of eight streams that do not wait for the default one."""
    if library.backend.is_host or isinstance(library, EmulatedLibrary):
        yield list(range(101, 109))
        return
    from smm._devices.cuda.driver import new_stream

    with library.backend.current():
        made = [new_stream() for _ in range(8)]
    yield made


def runs_for(triplet):
    return RUNS if np.prod(triplet) < 50_000 else (1, 2)


def check_multiply(library, triplet, dtype, runs):
    a, b, c, stack, expected = make_dbcsr_case(triplet, dtype, runs)
    a, b, c, stack = library.put(a, b, c, stack - 1)
    status = library.smm_multiply(DTYPES.index(dtype), *triplet, a, b, c, stack, sum(runs), None)
    assert status == 0
    assert_close(library.get(c), expected, max(runs) * triplet[2])


class DbcsrCall:
    """A stack as DBCSR has it, with blocks of B that start out as k x n."""

    def __init__(self, library, triplet, dtype, runs):
        m, n, k = self.triplet = triplet
        self.library, self.type = library, DBCSR_TYPES[dtype]
        rng, blocks = np.random.default_rng(1), 3
        a = random_array(rng, (blocks, k, m), dtype)
        b = random_array(rng, (blocks, n, k), dtype)
        self.first_c = random_array(rng, (len(runs), n, m), dtype)
        stack = rng.integers(blocks, size=(sum(runs), 3))
        stack[:, 2] = rng.permutation(np.repeat(np.arange(len(runs)), runs))
        self.sums = np.zeros(self.first_c.shape, np.promote_types(dtype, np.float64))
        np.add.at(self.sums, stack[:, 2], b[stack[:, 1]].astype(self.sums.dtype) @ a[stack[:, 0]])

        offsets = (1 + stack * (m * k, k * n, m * n)).astype(np.int32)
        self.rows = np.c_[np.tile(triplet, (len(stack), 1)), offsets, stack[:, 2]].astype(np.int32)
        starts = np.int32([-1, *range(0, b.size, k * n)])  # The first belongs to another call.
        self.a, self.b, self.c, self.stack, starts = library.put(
            a, b, self.first_c, offsets, starts
        )
        arguments = starts, 1, blocks, self.b, self.type, k, n, MAX_KERNEL_DIM, byref(c_void_p())
        assert library.libsmm_acc_transpose(*arguments) == 0
        assert library.smm_synchronize(None) == 0

    def process(self, stack_stream, c_stream):
        """Pass only the stack that a block of this size is to be read from."""
        stacks = (self.rows, None) if max(self.triplet) > MAX_KERNEL_DIM else (None, self.stack)
        return self.library.libsmm_acc_process(
            *stacks, len(self.rows), self.type, self.a, self.b, self.c, *self.triplet,
            MAX_KERNEL_DIM, 1, byref(c_void_p(stack_stream)), byref(c_void_p(c_stream)),
        )  # fmt: skip


class Mixed:
    """The products of two full matrices of blocks, as zero-based tasks in the order of A's blocks.

    A block of B is stored as n x k, unless n or k is above `transposed_up_to`.
    """

    def __init__(self, dtype, ms, ns, ks, transposed_up_to=np.inf):
        rng, wide = np.random.default_rng(3), np.promote_types(dtype, np.float64)
        a, b, c = (
            {(i, j): random_array(rng, (rows[i], columns[j]), dtype)
             for i, j in np.ndindex(len(rows), len(columns))}
            for rows, columns in ((ms, ks), (ks, ns), (ms, ns))
        )  # fmt: skip
        sums = {(i, j): sum(a[i, p].astype(wide) @ b[p, j] for p in range(len(ks))) for i, j in c}
        b = {at: x.T if max(x.shape) <= transposed_up_to else x for at, x in b.items()}
        self.a, self.b, self.c, self.sums = (
            np.concatenate([block.ravel("F") for block in x.values()]) for x in (a, b, c, sums)
        )
        a, b, c = (
            dict(zip(x, np.cumsum([0, *map(np.size, x.values())]), strict=False)) for x in (a, b, c)
        )
        self.terms = sum(ks)
        self.tasks = np.int32([
            (ms[i], ns[j], ks[p], a[i, p], b[p, j], c[i, j])
            for i, p, j in np.ndindex(len(ms), len(ks), len(ns))
        ])  # fmt: skip

    def check_tasks(self, library, alpha=1, stream=None):
        a, b, c, tasks = library.put(self.a, self.b, self.c, self.tasks)
        kind, factor = DTYPES.index(self.c.dtype.name), np.array([alpha], self.c.dtype)
        assert (
            library.smm_multiply_tasks(kind, factor, a, b, c, tasks, len(self.tasks), stream) == 0
        )
        assert_close(library.get(c, stream), self.c + alpha * self.sums, 4 * self.terms)

    def process(self, library, stack_stream=None, c_stream=None):
        """Pass the tasks as DBCSR does, and spoil them at once. Return the status and c."""
        a, b, c = library.put(self.a, self.b, self.c)
        rows = np.c_[self.tasks[:, :3], self.tasks[:, 3:] + 1, self.tasks[:, 0]].copy()
        status = library.libsmm_acc_process(
            rows, None, len(rows), DBCSR_TYPES[self.c.dtype.name], a, b, c,
            *rows[:, :3].max(axis=0).tolist(), MAX_KERNEL_DIM, 0,
            byref(c_void_p(stack_stream)), byref(c_void_p(c_stream)),
        )  # fmt: skip
        rows[:] = 1
        return status, library.get(c, stack_stream)

    def check_dbcsr(self, library, *streams):
        status, c = self.process(library, *streams)
        assert status == 0
        assert_close(c, self.c + self.sums, self.terms)


@SHAPES
def test_multiply(library, triplet, dtype):
    assert library.smm_is_listed(DTYPES.index(dtype), *triplet) == ((triplet, dtype) in LISTED)
    check_multiply(library, triplet, dtype, runs_for(triplet))


@SHAPES
def test_dbcsr_transposes_and_then_processes(library, streams, triplet, dtype):
    call = DbcsrCall(library, triplet, dtype, runs_for(triplet))
    assert call.process(*streams[:2]) == 0
    assert_close(library.get(call.c, streams[0]), call.first_c + call.sums, max(RUNS) * triplet[2])


def test_a_warp_takes_more_entries_of_an_unlisted_shape_than_it_has_lanes(on_emulator, monkeypatch):
    monkeypatch.setattr(on_emulator.hooks, "multiprocessors", 1)
    check_multiply(on_emulator, (2, 3, 2), "float64", (1, 7, 92) * 100)
    assert on_emulator.launches[-1].arguments[6] > 32


@pytest.mark.parametrize(
    ("triplet", "side"), [((7, 7, 99), 8), ((13, 9, 5), 16), ((40, 37, 2), 24), ((96, 96, 1), 32)]
)
def test_an_unlisted_shape_is_one_launch_with_a_tile_that_fits(on_emulator, triplet, side):
    on_emulator.launches.clear()
    check_multiply(on_emulator, triplet, "float64", (2, 1))
    assert [launch.name for launch in on_emulator.launches] == [f"smm_d_general_{side}"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_general_cpu_kernel_stays_inside_its_arrays(on_c, dtype):
    for m, k in itertools.product(range(1, 70), (1, 2, 19)):
        a, b, c, stack, expected = make_dbcsr_case((m, 3, k), dtype, (2,))
        a, b, c = (between_guard_pages(array, at_end=True) for array in (a, b, c))
        stack -= 1
        assert on_c.smm_multiply(DTYPES.index(dtype), m, 3, k, a, b, c, stack, 2, None) == 0
        assert_close(c, expected, 2 * k)


@pytest.mark.gpu
@SHAPES
def test_a_stack_that_fills_the_card(on_cuda, triplet, dtype):
    check_multiply(on_cuda, triplet, dtype, RUNS * (400 if np.prod(triplet) < 50_000 else 30))


@pytest.mark.parametrize("triplet", [(5, 13, 23), (13, 5, 23), (7, 9, 81), (2, 131, 3)], ids=str)
def test_threads_add_to_the_same_blocks_from_their_own_streams(library, streams, triplet):
    call = DbcsrCall(library, triplet, "float64", (2, 3))
    rounds = 1 if isinstance(library, EmulatedLibrary) else 300

    def work(stream):
        statuses = {call.process(stream, stream) for _ in range(rounds)}
        return statuses | {library.smm_synchronize(stream)}

    with ThreadPoolExecutor(len(streams)) as threads:
        assert set().union(*threads.map(work, streams)) == {0}
    expected = call.first_c + len(streams) * rounds * call.sums
    np.testing.assert_allclose(library.get(call.c), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ["of a", "of c", "random"])
def test_tasks_of_mixed_shapes_in_any_order(library, streams, order, dtype):
    case = Mixed(dtype, (5, 0, 13, 1, 33), (23, 0, 2, 9), (7, 0, 1, 18))
    if order == "of c":
        case.tasks = case.tasks[np.argsort(case.tasks[:, 5], kind="stable")]
    elif order == "random":
        case.tasks = np.random.default_rng(4).permutation(case.tasks)
    case.check_tasks(library, -1.5 + 2j if "complex" in dtype else -1.5, streams[0])


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize(
    "sizes",
    [((150, 3), (131, 2), (90, 4)), ((2,), (3,), (20_000, 5)), ((9_000,), (1,), (1, 2))],
    ids=["large", "deep", "tall"],
)
def test_heavy_tasks_beside_light_ones(library, sizes, dtype):
    case = Mixed(dtype, *sizes)
    case.tasks = case.tasks[np.argsort(case.tasks[:, 5], kind="stable")]
    for alpha in (1, 2):
        case.check_tasks(library, alpha)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_tasks_that_fill_the_card(on_cuda, dtype):
    sizes = (5, 13, 5, 23, 1, 6) * 10 + (300,)
    Mixed(dtype, sizes, sizes, sizes).check_tasks(on_cuda)
    Mixed(dtype, sizes, sizes, sizes, MAX_KERNEL_DIM).check_dbcsr(on_cuda)


def test_threads_with_light_and_with_heavy_batches_each_get_their_own_products(library, streams):
    """DBM calls like this. On a GPU, all calls share the mark that there is heavy work."""
    on_card = not (library.backend.is_host or isinstance(library, EmulatedLibrary))
    light = (6, 5, 13, 23) * (8 if on_card else 1)
    cases = [Mixed("float64", light, light, light), Mixed("float64", (6, 200), (5, 190), (1, 500))]

    def work(thread):
        for turn in range(10 if on_card else 1):
            cases[(thread + turn) % 2].check_tasks(library, -0.5, streams[thread])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_threads_add_tasks_to_the_same_blocks(library, streams):
    case = Mixed("float64", (5, 140), (13, 131), (70, 9))
    a, b, c, tasks = library.put(case.a, case.b, case.c, case.tasks[[0, 2, 1, 3, 4, 6, 5, 7]])
    rounds, one = 1 if isinstance(library, EmulatedLibrary) else 100, np.ones(1)

    def work(stream):
        statuses = {
            library.smm_multiply_tasks(0, one, a, b, c, tasks, 8, stream) for _ in range(rounds)
        }
        return statuses | {library.smm_synchronize(stream)}

    with ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(work, streams[:4])) == {0}
    expected = case.c + 4 * rounds * case.sums
    np.testing.assert_allclose(library.get(c), expected, rtol=1e-10, atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"type": 4}, BAD_TYPE),
        ({"count": -1}, BAD_COUNT),
        ({"alpha": None}, BAD_POINTER),
        ({"b": None}, BAD_POINTER),
        ({"a": 4}, BAD_POINTER),
        ({"tasks": None}, BAD_POINTER),
        ({"count": 0, "alpha": None, "tasks": None}, 0),
        ({"alpha": np.zeros(1)}, 0),
    ],
    ids=str,
)
def test_a_wrong_or_empty_call_for_tasks_changes_nothing(library, changes, status):
    a, c, tasks = library.put(np.full(4, np.nan), np.ones(4), np.int32([2, 2, 2, 0, 0, 0]))
    right = {"type": 0, "alpha": np.ones(1), "a": a, "b": a, "c": c, "tasks": tasks, "count": 1}
    assert library.smm_multiply_tasks(*{**right, **changes}.values(), None) == status
    assert library.get(c).tolist() == [1] * 4


def test_an_unlisted_shape_takes_offsets_before_its_pointers(library):
    a, c, stack = library.put(np.arange(4.0), np.zeros(4), np.int32([-1, -2, -4]))
    ends = (array.ctypes.data if library.backend.is_host else array.pointer for array in (a, a, c))
    assert library.smm_multiply(0, 1, 1, 1, *(end + 32 for end in ends), stack, 1, None) == 0
    assert library.get(c).tolist() == [6, 0, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_dbcsrs_mixed_stack_has_b_transposed_only_within_the_limit(library, streams, dtype):
    case = Mixed(dtype, (5, 0, 83), (3, 80, 81), (80, 0, 2, 81), MAX_KERNEL_DIM)
    case.check_dbcsr(library, *streams[:2])
    case.tasks = case.tasks[np.argsort(case.tasks[:, 5], kind="stable")]
    case.check_dbcsr(library, *streams[:2])


def test_a_mixed_stack_is_one_launch_on_the_stream_of_stacks(on_emulator):
    on_emulator.launches.clear()
    on_emulator.waits.clear()
    Mixed("float64", (5, 200), (3, 100), (90, 2), MAX_KERNEL_DIM).check_dbcsr(on_emulator, 7, 8)
    assert [launch.stream for launch in on_emulator.launches] == [7]
    assert (on_emulator.waits, on_emulator.memory) == ([7, 7], {})  # The last wait is the test's.


@pytest.mark.parametrize(
    ("failure", "status"), [(("launch_error", 209), -1209), (("has_memory", False), NO_MEMORY)]
)
def test_a_mixed_stack_that_fails_is_left_whole_to_dbcsr(on_emulator, monkeypatch, failure, status):
    case = Mixed("float64", (5, 2), (3,), (4,))
    monkeypatch.setattr(on_emulator, *failure)
    found, c = case.process(on_emulator)
    assert (found, c.tolist(), on_emulator.memory) == (status, case.c.tolist(), {})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("m", "n", "count"), [(1, 9, 3), (2, 3, 400), (23, 14, 7), (80, 80, 2), (150, 131, 2)]
)
def test_transpose_moves_the_named_blocks_alone(library, m, n, count, dtype):
    check_transpose(library, m, n, count, dtype)


@pytest.mark.gpu
def test_transposes_beyond_the_scratch_memory_go_in_batches(on_cuda):
    check_transpose(on_cuda, 700, 901, 7, "float64")


def check_transpose(library, m, n, count, dtype):
    rng = np.random.default_rng(2)
    expected = random_array(rng, count * (m * n + 1) - 1, dtype)
    starts = rng.permutation(count).astype(np.int32) * (m * n + 1)
    data, offsets = library.put(expected, starts)
    for start in starts:
        block = expected[start : start + m * n]
        block[:] = block.reshape(n, m).T.flatten()
    assert library.smm_transpose(DTYPES.index(dtype), m, n, data, offsets, count, None) == 0
    np.testing.assert_array_equal(library.get(data), expected)


def test_norms_are_sums_of_squares(library, streams):
    sizes = np.int32([1, 0, 25, 64, 65, 6400])
    starts, values = np.cumsum(sizes, dtype=np.int32) - sizes, np.linspace(-2, 1, sizes.sum())
    expected = [np.sum(values[at : at + size] ** 2) for at, size in zip(starts, sizes, strict=True)]
    data, starts, sizes, norms = library.put(values, starts, sizes, np.full(7, -1, np.float32))
    assert (
        library.c_calculate_norms(data, 6, starts, sizes, norms, byref(c_void_p(streams[0]))) == 0
    )
    np.testing.assert_allclose(library.get(norms, streams[0]), [*expected, -1], rtol=2e-7)
    assert library.c_calculate_norms(None, 0, None, None, None, None) == 0
    assert library.c_calculate_norms(None, 6, starts, sizes, norms, None) == -1


def test_what_dbcsr_asks_at_the_start_and_the_end(library):
    assert (library.libsmm_acc_init(), library.libsmm_acc_finalize()) == (0, 0)
    assert library.libsmm_acc_is_thread_safe() == 1
    assert library.libsmm_acc_gpu_warp_size() == (1 if library.backend.is_host else 32)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"type": 4}, BAD_TYPE),
        ({"type": -1}, BAD_TYPE),
        ({"m": 0}, BAD_SHAPE),
        ({"k": 8193}, BAD_SHAPE),
        ({"count": -1}, BAD_COUNT),
        ({"count": 10**9 + 1}, BAD_COUNT),
        ({"b": None}, BAD_POINTER),
        ({"a": 4}, BAD_POINTER),
        ({"stack": None}, BAD_POINTER),
        ({"count": 0, "a": None, "stack": None}, 0),
    ],
    ids=str,
)
def test_a_wrong_or_empty_call_changes_nothing(library, changes, status):
    a, c, stack = library.put(np.ones(4), np.ones(4), np.zeros(3, np.int32))
    right = {"type": 0, "m": 2, "n": 2, "k": 2, "a": a, "b": a, "c": c, "stack": stack, "count": 1}
    assert library.smm_multiply(*{**right, **changes}.values(), None) == status
    assert library.get(c).tolist() == [1] * 4


def test_too_much_memory_is_a_status(library):
    memory = c_void_p(1)
    assert library.smm_allocate(byref(memory), 2**60) < 0
    assert (memory.value, library.smm_message(NO_MEMORY)) == (None, b"out of memory")
    assert (library.smm_allocate(byref(memory), 8), library.smm_free(memory)) == (0, 0)


@pytest.mark.parametrize(("triplet", "used", "waits"), [((5, 13, 23), 7, []), ((7, 9, 81), 8, [8])])
def test_large_blocks_run_on_the_stream_of_c_and_are_awaited(on_emulator, triplet, used, waits):
    call = DbcsrCall(on_emulator, triplet, "float64", (1,))
    on_emulator.waits.clear()
    assert call.process(7, 8) == 0
    launch = on_emulator.launches[-1]
    assert launch.name.startswith(f"smm_d_{Triplet(*triplet)}_")
    assert (launch.stream, on_emulator.waits, on_emulator.memory) == (used, waits, {})


def test_a_failure_of_the_gpu_is_a_status(on_emulator, monkeypatch):
    call = DbcsrCall(on_emulator, (7, 9, 81), "float64", (1,))
    monkeypatch.setattr(on_emulator, "launch_error", 209)
    assert (call.process(7, 8), on_emulator.memory) == (-1209, {})
    assert on_emulator.smm_message(-1209) == b"the runtime's own words"
    monkeypatch.setattr(on_emulator, "has_memory", False)
    assert call.process(7, 8) == NO_MEMORY


def test_dbcsrs_user_is_told_once_of_a_failed_launch(on_emulator, monkeypatch, capfd):
    call = DbcsrCall(on_emulator, (7, 9, 5), "float64", (1,))
    monkeypatch.setattr(on_emulator, "launch_error", 98)
    assert [call.process(7, 8) for _ in "12"] == [-1098] * 2
    assert capfd.readouterr().err.count("status -1098 (the runtime's own words)") == 1


@pytest.mark.parametrize("triplet", [(5, 13, 23), (32, 32, 32), (81, 9, 7)], ids=str)
def test_kernels_are_launched_as_python_launches_them(on_emulator, monkeypatch, triplet):
    problem = dbcsr_problem(Triplet(*triplet), "float64")
    kernel, multiprocessors = choose_offline(problem, find_target("cuda")).kernel, 132
    config, anywhere = kernel.config, 256
    monkeypatch.setattr(on_emulator, "runs_kernels", False)
    monkeypatch.setattr(on_emulator.hooks, "multiprocessors", multiprocessors)
    for count in np.geomspace(1, 10**9, 300).astype(int).tolist():
        assert on_emulator.smm_multiply(0, *triplet, *[anywhere] * 4, count, None) == 0
        chunk = config.fill_waves(
            count,
            kernel.parameters.task_entries(config, count, multiprocessors),
            multiprocessors,
            kernel.target,
        )
        tasks, launch = ceil_div(count, chunk), on_emulator.launches[-1]
        assert launch.geometry == (config.thread_blocks(tasks), config.threads, config.shared_bytes)
        assert launch.arguments[-3:] == [count, min(chunk, count), tasks]


def test_tasks_are_launched_as_python_launches_them(on_emulator, monkeypatch):
    multiprocessors, anywhere, stamps = 132, 256, []
    monkeypatch.setattr(on_emulator, "runs_kernels", False)
    monkeypatch.setattr(on_emulator.hooks, "multiprocessors", multiprocessors)
    for count in np.geomspace(1, 10**9, 300).astype(int).tolist():
        assert on_emulator.smm_multiply_tasks(0, np.ones(1), *[anywhere] * 4, count, None) == 0
        light, heavy = (
            geometry(count, multiprocessors * atomic.WARPS, 32)
            for geometry in (atomic.light_geometry, atomic.heavy_geometry)
        )
        for launch, expected in zip(on_emulator.launches[-2:], (light, heavy), strict=True):
            assert launch.geometry[0] == expected.grid
            assert launch.arguments[4:9] == [count, *expected, atomic.LIGHT_WORK * light.parts]
        stamps.append(launch.arguments[10])
    assert stamps == sorted(set(stamps))


def check_every_size_of_tile(library, dtypes, listed=()):
    shapes = [(3, 7, 2), (15, 9, 18), (23, 17, 5), (29, 31, 83)]
    for triplet, dtype in [*listed, *itertools.product(shapes, dtypes)]:
        call = DbcsrCall(library, triplet, dtype, (1, 3))
        assert call.process(7, 8) == 0
        assert_close(library.get(call.c), call.first_c + call.sums, 3 * triplet[2], str(triplet))
    for dtype in dtypes:
        Mixed(dtype, (5, 23, 33), (0, 9, 17), (6, 1100)).check_tasks(library, -2)
        Mixed(dtype, (5, 23), (9, 81), (6, 81), MAX_KERNEL_DIM).check_dbcsr(library)


def test_the_hip_library_on_the_emulator(on_hip_emulator):
    assert on_hip_emulator.libsmm_acc_gpu_warp_size() == 64
    check_every_size_of_tile(on_hip_emulator, DTYPES, LISTED)


@pytest.mark.parametrize(
    ("target", "arch", "dtypes"),
    [("cuda", "sm_75", ("float64", "complex64")), ("hip", "gfx906", ("float32", "complex128"))],
)
def test_general_kernels_without_tensor_or_matrix_cores(_emulator, project, target, arch, dtypes):
    library = EmulatedLibrary(project(target, "--arch", arch), EmulatedDevice(arch))
    check_every_size_of_tile(library, dtypes)


def test_hip_allocates_only_memory_that_takes_atomic_adds(on_hip_emulator, monkeypatch):
    library, memory = on_hip_emulator, c_void_p()
    assert library.smm_allocate(byref(memory), 24) == 0
    assert library.coarse == {memory.value: 24}
    assert library.smm_free(memory) == 0
    monkeypatch.setattr(library, "advice_error", 801)
    assert library.smm_allocate(byref(memory), 24) == -1801
    assert (memory.value, library.memory) == (None, {})


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_hiprtc_compiles_the_librarys_own_kernels(arch):
    target = find_target("hip", arch)
    general, helpers = general_kernels(target), helper_kernels(target)
    texts = [*(text for _, text in general), *helpers.values()]
    # hiprtc takes no host code, and the last function of each text is that.
    device_code = "".join(text.rpartition('extern "C"')[0] for text in texts)
    binary = compiler_or_skip(target).compile(device_code)
    names = [*(row.name for row, _ in general), *helpers]
    assert not [name for name in names if f"{name}.kd".encode() not in binary]


@pytest.mark.parametrize("target", ["c", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("language", ["c", "fortran"])
def test_the_examples_find_every_element_right(request, built, target, language):
    request.getfixturevalue(f"on_{target}")
    if language == "fortran":
        run("gfortran", "--version")
    assert run(built(target) / f"example_{language}").splitlines() == [
        "5 x 13 x 23, listed kernel: 0 of 195 elements are wrong",
        "83 x 37 x 21, general kernel: 0 of 9213 elements are wrong",
        "27 tasks of mixed shapes: 0 of 1521 elements are wrong",
    ]


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_a_library_exports_its_interface_and_nothing_else(built, target):
    symbols = run("nm", "-D", "--defined-only", "-j", built(target) / "libsmm.so").split()
    own = "allocate free is_listed message multiply multiply_tasks synchronize transpose"
    dbcsr = "finalize gpu_warp_size init is_thread_safe process transpose"
    assert set(symbols) == {
        *(f"smm_{name}" for name in own.split()),
        *(f"libsmm_acc_{name}" for name in dbcsr.split()),
        "c_calculate_norms",
    }


def test_a_fortran_project_finds_the_installed_library(built, tmp_path):
    run("gfortran", "--version")
    run("cmake", "--install", built("c"), "--prefix", tmp_path / "prefix")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.22)
        project(user Fortran)
        find_package(smm REQUIRED)
        add_executable(user user.f90)
        target_link_libraries(user smm::fortran)
    """)
    (tmp_path / "user.f90").write_text("""
        use smm
        complex :: a(4) = [(1, 2), (3, 4), (5, 6), (7, 8)], c(2) = 0
        integer :: stack(3, 1) = reshape([2, 4, 2], [3, 1])
        print *, smm_multiply(1, 1, 1, a, a, c, stack), smm_multiply(1, 1, 1, a(::2), a, c, stack)
        print *, smm_multiply(1, 1, 1, a, a, c, transpose(stack)), smm_transpose(2, 2, a, [1])
        print *, int(c%re), int(c%im), int(a%re), smm_message(SMM_NO_MEMORY)
        end
    """)
    output = run(build(tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix") / "user")
    assert " ".join(output.split()) == "0 -4 -3 0 0 -11 0 52 1 5 3 7 out of memory"


def run_fortran(built, folder, program, *options):
    """Compile the module's source into a program, with run-time checks, and return its words."""
    (folder / "user.f90").write_text(program)
    run(
        *("gfortran", "-std=f2018", "-fcheck=all", "-Wall", "-Werror", "-J", folder),
        *(built("c").parent / "include/smm.f90", "-c", "-o", folder / "smm.o"),
    )
    run(
        *("gfortran", "-fopenmp", "-I", folder, *options, folder / "user.f90", folder / "smm.o"),
        *(built("c") / "libsmm.so", f"-Wl,-rpath,{built('c')}", "-o", folder / "user"),
    )
    return run(folder / "user").split()


def test_fortran_threads_call_a_module_that_was_built_without_openmp(built, tmp_path):
    program = """
        use smm
        double precision :: a(1600) = 1, c(1600) = 0
        integer :: stack(3, 10) = 1, failures = 0, i
        !$omp parallel do num_threads(4) reduction(+:failures)
        do i = 1, 2000
          failures = failures + abs(smm_multiply(40, 40, 40, a, a, c, stack))
        end do
        print *, failures, count(c /= 2000 * 10 * 40)
        end
    """
    assert run_fortran(built, tmp_path, program) == ["0", "0"]


def test_fortran_refuses_a_section_of_components_and_does_not_copy_it(built, tmp_path):
    program = """
        use smm
        type pair; real :: x, y; end type
        type(pair) :: q(4) = pair(1, 2)
        complex :: z(4) = 0
        real :: a(4) = 1
        integer :: stack(3, 1) = 1
        print *, smm_multiply(2, 2, 2, a, a, q%x, stack), smm_multiply(2, 2, 2, a, a, z%re, stack)
        print *, smm_multiply(2, 2, 2, q%y, a, a, stack), smm_transpose(2, 2, q%x, [1])
        print *, count(q%x /= 1 .or. q%y /= 2 .or. z /= 0 .or. a /= 1)
        end
    """
    assert list(map(int, run_fortran(built, tmp_path, program))) == [*[BAD_POINTER] * 4, 0]


def test_a_program_uses_both_modules_and_only_the_bindings_start_python(built, tmp_path):
    program = """
        use smm
        use smm_matrices
        double precision :: a(1) = 3, c(1) = 0, trace
        type(smm_matrix) :: matrix
        print *, smm_multiply(1, 1, 1, a, a, c, reshape([1, 1, 1], [3, 1])) == SMM_OK
        call execute_command_line("grep -c libpython /proc/$PPID/maps")
        print *, smm_matrix_from_blocks(matrix, [1], [1], [1, 2], [1], c, "cpu") == SMM_MATRIX_OK
        print *, smm_matrix_trace(matrix, trace), nint(trace), SMM_FLOAT32 == SMM_MATRIX_FLOAT32
        end
    """
    include, library, _ = compile_bindings(tmp_path / "bindings")
    options = "-J", tmp_path, tmp_path / "bindings/include/smm_matrices.f90", library
    assert sorted(run_fortran(built, tmp_path, program, *options)) == [*"009TTT"]
    headers = "-include", built("c").parent / "include/smm.h", "-include", "smm_matrices.h"
    run("gcc", include, *headers, "-fsyntax-only", "-x", "c", "/dev/null")


def test_fortran_threads_get_their_own_messages(built, tmp_path):
    program = """
        use smm
        integer :: lengths(0:1), wrong = 0, i
        lengths = [len(smm_message(0)), len(smm_message(-3))]
        !$omp parallel do num_threads(2) reduction(+:wrong)
        do i = 1, 2000000
          if (length(-3 * mod(i, 2)) /= lengths(mod(i, 2))) wrong = wrong + 1
        end do
        print *, wrong, lengths(0) == lengths(1)
        contains
          integer function length(status)
            integer :: status
            character(99) :: text
            text = smm_message(status)
            length = len_trim(text)
          end
        end
    """
    assert run_fortran(built, tmp_path, program) == ["0", "F"]


def test_fortran_checks_the_longest_and_the_shortest_stacks_as_c_does(built, tmp_path):
    program = """
        use iso_c_binding
        use smm
        real :: a(4) = 1, c(4) = 0
        integer, target :: one(3, 1) = 1
        integer, pointer :: stack(:, :), offsets(:)
        call c_f_pointer(c_loc(one), stack, [3_c_size_t, 2_c_size_t**32 + 1])
        call c_f_pointer(c_loc(one), offsets, [2_c_size_t**32])
        print *, smm_multiply(2, 2, 2, a, a, c, stack), smm_transpose(2, 2, a, offsets)
        print *, smm_multiply(0, 2, 2, a, a, c, one(:, :0)), smm_transpose(0, 2, a, one(:0, 1))
        print *, smm_multiply(2, 2, 2, a(:0), a, c, one(:, :0)), count(c /= 0)
        end
    """
    expected = [BAD_COUNT, BAD_COUNT, BAD_SHAPE, BAD_SHAPE, 0, 0]
    assert list(map(int, run_fortran(built, tmp_path, program))) == expected


def test_fortran_tasks_are_one_based_and_checked(built, tmp_path):
    program = """
        use smm
        complex :: a(3) = [(1, 2), (3, 4), (5, 6)], c(2) = 0, i = (0, 1)
        integer :: tasks(6, 2) = reshape([1, 1, 1, 2, 3, 2, 0, 1, 1, 1, 1, 1], [6, 2])
        print *, smm_multiply_tasks(i, a, a, c, tasks), smm_multiply_tasks(i, a, a, c, tasks(:, :0))
        print *, smm_multiply_tasks(i, a, a, c, tasks(:3, :))
        print *, smm_multiply_tasks(i, a(::2), a, c, tasks), int(c%re), int(c%im)
        end
    """
    expected = [0, 0, BAD_COUNT, BAD_POINTER, 0, -38, 0, -9]
    assert list(map(int, run_fortran(built, tmp_path, program))) == expected


DBM_FORMS = {
    "NONE": ("double, int, const dbm_task_t *", "2, count, NULL"),
    "SMM_DBM_MNK_RANGE": ("const int[3][2], double, int", "NULL, 2, count"),
    "SMM_DBM_SHAPE": (
        "double, int, const dbm_batch_shape_t *, const dbm_task_t *",
        "2, count, NULL, NULL",
    ),
    "SMM_DBM_BATCH": ("double, const dbm_batch_t *", "2, &(dbm_batch_t){count}"),
}
"""For each macro, the arguments between the stream and the tasks, and values for them."""


@pytest.fixture(scope="module")
def dbm_file(project):
    return project("cuda") / "dbm/dbm_multiply_gpu_kernel.cu"


def compile_for_dbm(dbm_file, folder, form, *options, shape="m, n, k"):
    """Compile the library's file against a stand-in for DBM's header, and return the complaints."""
    (folder / "dbm_multiply_gpu_kernel.h").write_text(f"""
        #define __OFFLOAD
        typedef struct Stream *offloadStream_t;
        typedef struct {{ int {shape}, offset_a, offset_b, offset_c; }} dbm_task_t;
        typedef struct {{ int ntasks; }} dbm_batch_t;
        typedef struct {{ int max_m; }} dbm_batch_shape_t;
        #ifdef __cplusplus
        extern "C"
        #endif
        void dbm_multiply_gpu_launch_kernel(offloadStream_t, {DBM_FORMS[form][0]},
            const dbm_task_t *, const double *, const double *, double *);
    """)
    command = ["gcc", "-Wall", "-Wextra", "-Werror", *options, "-c", dbm_file]
    command += ["-I", folder, "-I", dbm_file.parents[1] / "include", "-o", folder / "dbm.o"]
    return subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize("form", DBM_FORMS)
def test_dbm_gets_its_products_or_an_abort(built, dbm_file, tmp_path, form, language):
    assert not compile_for_dbm(
        dbm_file, tmp_path, form, "-D__OFFLOAD_CUDA", f"-D{form}", "-x", language
    )
    (tmp_path / "user.c").write_text(f"""
        #include <stdio.h>
        #include "dbm_multiply_gpu_kernel.h"
        int main(int words, char **line) {{
            const int count = words > 1 ? -1 : 1;
            const dbm_task_t task = {{2, 1, 1, 0, 2, 1}};
            double a[] = {{1, 2, 3}}, c[3] = {{0}};
            dbm_multiply_gpu_launch_kernel(NULL, {DBM_FORMS[form][1]}, &task, a, a, c);
            printf("%g %g %g", c[0], c[1], c[2]);
        }}
    """)
    run(
        *("gcc", tmp_path / "user.c", tmp_path / "dbm.o", built("c") / "libsmm.so"),
        *(f"-Wl,-rpath,{built('c')}", "-o", tmp_path / "user"),
    )
    assert run(tmp_path / "user") == "0 6 12"
    failed = subprocess.run(
        [tmp_path / "user", "fail"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (failed.returncode, "status -3" in failed.stderr) == (-signal.SIGABRT, True)


@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_dbm_that_differs_does_not_compile(dbm_file, tmp_path, language):
    complaints = functools.partial(compile_for_dbm, dbm_file, tmp_path)
    for form, macro in itertools.permutations(DBM_FORMS, 2):
        assert "conflicting" in complaints(form, "-D__OFFLOAD_CUDA", f"-D{macro}", "-x", language)
    assert "not laid out" in complaints("NONE", "-D__OFFLOAD_CUDA", "-x", language, shape="n, m, k")
    assert "another back end" in complaints("NONE", "-D__OFFLOAD_HIP", "-x", language)


def test_the_hip_library_serves_a_dbm_with_device_memory(project, tmp_path):
    file = project("hip") / "dbm/dbm_multiply_gpu_kernel.cu"
    complaints = functools.partial(
        compile_for_dbm, file, tmp_path, "NONE", "-xc++", "-D__OFFLOAD_HIP"
    )
    assert not complaints()
    assert "hipMalloc" in complaints("-D__OFFLOAD_UNIFIED_MEMORY")


def test_a_second_run_replaces_the_kernels_and_keeps_other_files(command, tmp_path):
    assert command("generate", "--sizes '2 3' --target c --library out")[0] == 0
    (tmp_path / "out/kernels/mine.c").write_text("mine")
    assert command("generate", "4x4x4 --library out")[0] == 0
    assert [path.name for path in tmp_path.glob("out/kernels/*.c")] == ["mine.c"]
    assert [path.name for path in tmp_path.glob("out/src/?pu.*")] == ["gpu.cu"]
    assert "4x4x4" in (tmp_path / "out/kernels/listed_0.cu").read_text()
    assert len(list(tmp_path.glob("out/dbm/*"))) == 1
    assert command("generate", "4x4x4 --target c --library out")[0] == 0
    assert not list(tmp_path.glob("out/dbm/*"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("5x5x5 --library .", "is not empty"),
        ("5x5x5 --library new --compile", "leave out --out and --compile"),
        ("5x5x5 --library new --out other", "leave out --out and --compile"),
        ("5x5x5 --library new --op-a T", "no choice of transposes"),
        ("--cases native.csv --library new", "DBCSR's layout"),
        ("5x5x5 --library new --layout native", "DBCSR's layout"),
        ("--library new", "no triplets were chosen"),
    ],
)
def test_a_wrong_command_writes_nothing(command, tmp_path, arguments, complaint):
    files = {"CMakeLists.txt": "project(mine)", "native.csv": "m,n,k,layout\n5,5,5,native\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, _, message = command("generate", arguments)
    assert (status, complaint in message) == (255, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
