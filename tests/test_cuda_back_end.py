"""The CUDA back end, through cuda-bindings, on a stand-in driver whose streams are lazy."""

import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cases import RUNS, OnlyDlpack, assert_close, make_case, reference
from matrices import assert_equals, matrix

import smm
from smm import BlockMatrix
from smm._codegen import compilers
from smm._core.errors import CompileError
from smm._devices import registry
from smm._sparse.ordering import ROWS, locality_order
from smm._stacks.problem import make_problem

PROBLEM, LONG_RUNS, SIZES = make_problem((5, 3, 4)), (*RUNS, 100), [2, 3, 2, 3]


@pytest.fixture
def gpu(driver):
    return registry.named_device("cuda")


class Product:
    """A plan with a run that needs scratch memory, its arrays, and NumPy's answer."""

    def __init__(self, gpu, **options):
        *self.host, self.stack = make_case(PROBLEM, LONG_RUNS)
        self.gpu, self.arrays = gpu, [gpu.upload(each) for each in self.host]
        self.plan = smm.plan_stack(*self.arrays, self.stack, **options)

    def check(self, stream=None, alpha=1):
        expected = reference(PROBLEM, *self.host, self.stack, alpha, named_only=False)
        assert_close(self.gpu.download(self.arrays[2], stream), expected, 400 * alpha)


def late_copy(gpu, host, stream):
    """Return an array that gets its values only when a stream's work is waited for."""
    with gpu.queue(stream) as queue:
        queue.copy(late := gpu.empty(host.shape, host.dtype), gpu.upload(host))
    late.stream = stream
    return late


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", ["cuda", "cuda:1"])
def test_host_arrays_go_there_and_back(driver, name, deterministic):
    *host, stack = make_case(PROBLEM, LONG_RUNS)
    expected = reference(PROBLEM, *host, stack, beta=2, named_only=False)
    smm.multiply_stack(*host, stack, beta=2, device=name, deterministic=deterministic)
    assert_close(host[2], expected, 400)


@pytest.mark.parametrize("kind", ["handle", "protocol", "bindings", "per thread"])
def test_a_launch_goes_to_the_users_own_stream(driver, gpu, kind):
    from cuda.bindings.driver import CUstream

    handle, product = 2 if kind == "per thread" else driver.new_stream(), Product(gpu)
    by_protocol = type("Any", (), {"__cuda_stream__": lambda _: (0, handle)})()
    stream = {"protocol": by_protocol, "bindings": CUstream(handle)}.get(kind, handle)
    product.plan(*product.arrays, stream=stream)
    assert driver.launched[-1][1] == handle
    product.check(stream)


def test_the_streams_that_arrays_announce_are_tied_both_ways(driver, gpu):
    product, producer = Product(gpu), driver.new_stream()
    _, b, c = product.arrays
    c.stream = driver.new_stream()
    product.plan(late_copy(gpu, product.host[0], producer), b, c)
    c.stream = None
    product.check(producer)


def test_what_a_launch_needs_lives_until_it_has_finished(driver, gpu):
    product, stream = Product(gpu), driver.new_stream()
    a = gpu.upload(product.host[0])
    smm.multiply_stack(a, *product.arrays[1:], product.stack, stream=stream)
    alive = weakref.ref(a)
    del a
    gpu.free_dropped()
    assert alive() is not None
    product.check(stream)
    smm.synchronize()
    assert alive() is None


def test_a_plan_that_is_dropped_is_freed_behind_the_default_stream(gpu):
    product = Product(gpu)
    smm.multiply_stack(*product.arrays, product.stack)
    with gpu.current():
        gpu.memory.give_back(everything=True)
    product.check()


def test_threads_on_their_own_default_streams_share_no_scratch(gpu):
    product, together = Product(gpu), threading.Barrier(2)

    def order(_):
        with gpu.queue(2) as queue:
            together.wait()
            return queue.order

    with ThreadPoolExecutor(2) as threads:
        assert len(set(threads.map(order, range(2)))) == 2
    product.plan(*product.arrays, stream=2)
    product.check(2)


def test_the_threads_own_gpu_stays_current(driver, gpu):
    other = registry.named_device("cuda:1")
    with other.current():
        before = list(driver.thread.contexts)
        product = Product(gpu)
        product.plan(*product.arrays)
        assert driver.thread.contexts == before
    with pytest.raises(ValueError, match="a is on cuda:1, but the work runs on cuda:0"):
        product.plan(other.upload(product.host[0]), *product.arrays[1:])


def test_memory_and_streams_that_the_driver_does_not_know_are_refused(gpu):
    product = Product(gpu)
    impostor = SimpleNamespace(__cuda_array_interface__=product.host[0].__array_interface__)
    with pytest.raises(ValueError, match="a is in memory that CUDA does not know"):
        product.plan(impostor, *product.arrays[1:])
    with pytest.raises(smm.DeviceError, match="pass a live stream"):
        product.plan(*product.arrays, stream=8192)


def test_an_array_from_dlpack_is_waited_for_and_held(driver, gpu):
    product = Product(gpu)
    late = late_copy(gpu, product.host[0], driver.new_stream())
    tiles = smm.pack(replace(late, shape=(len(product.host[0]) * 5, 4)), (5, 4))
    tiles.shape = late.shape
    lent = OnlyDlpack(tiles)
    product.plan(lent, *product.arrays[1:])
    with pytest.raises(ValueError, match="c is read-only"):
        product.plan(*product.arrays[:2], lent)
    alive = weakref.ref(lent)
    del lent, tiles
    gc.collect()
    assert alive() is not None
    product.check()
    smm.synchronize()
    assert alive() is None


def test_block_matrices_run_on_the_given_stream_and_are_safe_across_streams(driver, gpu):
    (A, a), streams = matrix(gpu, SIZES, SIZES, density=1), [driver.new_stream() for _ in "12"]
    plan = smm.plan_matmul(A, A)
    driver.launched.clear()
    square = plan(A, A, stream=streams[0])
    cube = plan(square, A, stream=streams[1])
    assert [*dict.fromkeys(stream for _, stream in driver.launched)] == streams
    del square  # Its memory may serve the next result, but only after the cube has read it.
    fourth = smm.matmul(cube, A, stream=2)
    assert_equals(fourth, np.linalg.matrix_power(a, 4), 10**4)


@pytest.mark.parametrize("read", ["block", "to_blocks", "to_scipy"])
def test_reading_a_matrix_waits_for_the_stream_that_made_it(driver, gpu, read):
    A, a = matrix(gpu, SIZES, SIZES, density=1)
    square = smm.matmul(A, A, stream=driver.new_stream())
    found = {
        "block": lambda: square.block(0, 0)[0, 0],
        "to_blocks": lambda: square.to_blocks()[-1][0],
        "to_scipy": lambda: square.to_scipy()[0, 0],
    }[read]()
    assert found == pytest.approx((a @ a)[0, 0])


@pytest.mark.parametrize("least_sorted", [1, 100])
def test_assembly_and_conversions_keep_the_order_of_streams(driver, gpu, monkeypatch, least_sorted):
    monkeypatch.setattr("smm._sparse.gathering._LEAST_SORTED_ON_GPU", least_sorted)
    first, second = driver.new_stream(), driver.new_stream()
    A = BlockMatrix.from_coo([2], [2], [0, 0], [0, 0], late_copy(gpu, np.arange(8.0), first))
    B = A.with_blocks([0], [0], late_copy(gpu, np.ones(4), second), add=True).reblock([1, 1])
    out = late_copy(gpu, np.zeros(3), first)
    B.submatrix([1], [1, 0]).to_blocks(out)
    assert gpu.download(out).tolist() == [11, 9, 0]
    C = BlockMatrix.from_scipy(B.to_scipy().tocsr(), [2], device="cuda")
    assert C.to_blocks(np.empty(4))[-1].tolist() == [5, 7, 9, 11]


def test_a_dense_operand_gives_its_stream(driver, gpu):
    (A, a), stream = matrix(gpu, SIZES, SIZES), driver.new_stream()
    driver.launched.clear()
    product = A @ late_copy(gpu, a, stream)
    assert {each for _, each in driver.launched} == {stream}
    assert_close(gpu.download(product), a @ a, 10)


@pytest.mark.parametrize("method", ["blockwise", "tiled"])
def test_a_planned_product_is_replayed_with_new_values(driver, gpu, method, request):
    if method == "tiled":
        request.getfixturevalue("in_tiles")
    (A, a), stream = matrix(gpu, SIZES, SIZES, density=1), driver.new_stream()
    plan, (*pattern, data) = smm.plan_matmul(A, A), A.to_blocks()
    assert plan._product.method.name == method
    values = gpu.upload(data)
    values.stream = stream
    driver.begin_capture(stream)
    X = BlockMatrix.from_blocks(*pattern, values)
    square = plan(X, A, stream=stream)
    with pytest.raises(ValueError, match="make a plan beforehand"):
        smm.matmul(A, A, eps=1e-9, stream=stream)
    with pytest.raises(ValueError, match="every replay of the graph would read its present values"):
        plan(A, A, beta=1, out=A.copy(), stream=stream)
    graph, kept = driver.end_capture(stream), []
    assert A.norm() == pytest.approx(np.linalg.norm(a))
    held = weakref.ref(X._values.data.owner)
    del plan, X, A
    for factor in (1, 3):
        with gpu.queue(stream) as queue:
            queue.copy(values, gpu.upload(factor * data))
        graph.replay(driver.stream(stream))
        smm.synchronize()
        assert_equals(square, factor * a @ a, 100)
        assert square.norm() == pytest.approx(factor * np.linalg.norm(a @ a))
        kept.append(square.filter(0))
    assert_equals(kept[0], a @ a, 100)
    assert held() is not None
    graph.destroy()
    smm.synchronize()
    gc.collect()
    assert held() is None


def test_a_hermitian_plan_is_replayed_with_a_sum(driver, gpu, in_tiles):
    (A, a), stream = matrix(gpu, SIZES, SIZES, density=1), driver.new_stream()
    plan = smm.plan_matmul(A, A, op_a="T", hermitian=True)
    driver.begin_capture(stream)
    C = plan(A, A, beta=2, out=plan(A, A, stream=stream), stream=stream)
    graph = driver.end_capture(stream)
    del plan
    graph.replay(driver.stream(stream))
    smm.synchronize()
    assert_equals(C, 3 * a.T @ a, 100)
    graph.destroy()


def test_a_loop_of_products_in_tiles_takes_no_new_memory(driver, gpu, in_tiles):
    A, a = matrix(gpu, SIZES, SIZES, density=1)
    for _ in range(3):
        in_tiles.clear()
        before = driver.allocations.copy()
        A @ A
    assert driver.allocations.keys() <= before.keys()
    assert_equals(BlockMatrix(in_tiles[0]), a @ a, 100)


def test_nor_does_a_filtered_loop_whose_patterns_change_a_little(driver, gpu, in_tiles):
    A, _ = matrix(gpu, SIZES, SIZES, density=1, decades=2)
    norms, found = np.sort((A @ A).block_norms()), set()
    for eps in 1.001 * norms[[1, 1, 1, 0]]:
        in_tiles.clear()
        before = driver.allocations.copy()
        found.add(smm.matmul(A, A, eps=eps).nblocks)
    assert driver.allocations.keys() <= before.keys()
    assert len(found) == 2


def test_dropped_buffers_of_other_sizes_do_not_pile_up(driver, monkeypatch):
    monkeypatch.setattr(driver, "capacity", 2**35)
    gpu = registry.named_device("cuda")
    for megabytes in range(17, 40):
        with gpu.matrix_queue() as queue:
            queue.empty(megabytes * 2**20, np.uint8)
            queue.download(queue.zeros(1, np.uint8))
        assert sum(map(driver.used, driver.reserved)) < 200 * 2**20


def test_dropped_matrices_leave_at_most_a_sixth_without_another_call(driver, gpu):
    with gpu.matrix_queue() as queue:
        array = queue.empty(driver.capacity // 4, np.uint8)
    assert sum(driver.reserved.values()) >= driver.capacity // 4
    del array
    assert sum(driver.reserved.values()) <= driver.capacity // 6


def test_a_dropped_result_serves_the_next_of_its_size_after_its_last_reader(driver, gpu):
    values, streams = np.arange(50.0), [driver.new_stream() for _ in "12"]
    with gpu.matrix_queue(streams[0]) as queue:
        first, copy, other = (queue.empty(size, np.float64) for size in (50, 50, 90))
        queue.copy(first, gpu.upload(values))
        queue.copy(copy, first)
    pointer = first.pointer
    del other, first
    with gpu.matrix_queue(streams[1]) as queue:
        second, third = (queue.zeros(50, np.float64) for _ in "23")
        assert not queue.download(second).any()
    assert second.pointer == pointer != third.pointer
    assert np.array_equal(gpu.read(copy), values)


@pytest.mark.parametrize("has_pools", [True, False])
def test_a_full_gpu_is_cleared_before_it_is_an_error(driver, monkeypatch, has_pools):
    monkeypatch.setattr(driver, "capacity", 2**20)
    monkeypatch.setattr(driver, "has_pools", has_pools)
    gpu = registry.named_device("cuda")
    with gpu.matrix_queue() as queue:
        queue.zeros(700_000, np.uint8)
    kept = gpu.empty(700_000, np.uint8)
    for nbytes in (kept.nbytes, 2**40):
        with pytest.raises(MemoryError, match="out of memory"):
            gpu.empty(nbytes, np.uint8)
    A, a = matrix(gpu, SIZES, SIZES)
    assert_equals(A @ A, a @ a, 10)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"capability": (7, 0)}, "does not know sm_70; install an older CUDA"),
        ({"capability": (99, 0)}, "does not know sm_990; install a newer CUDA"),
        ({"release": 12080}, "supports CUDA 12, so it is older than nvcc 13.0.*extra cu12"),
    ],
)
def test_a_compiler_that_does_not_suit_gives_a_warning_and_the_cpu(
    driver, monkeypatch, setting, cause
):
    monkeypatch.setattr("smm._devices.cuda.device.cuda_compiler", compilers.cuda_compiler)
    monkeypatch.setenv("SMM_NVCC", "sh -c 'echo V13.0 sm_75 sm_90'")
    monkeypatch.setattr(registry, "_driver", lambda: SimpleNamespace(cuInit=lambda flags: 0))
    for name, value in setting.items():
        monkeypatch.setattr(driver, name, value)
    with pytest.warns(UserWarning, match=f"using the CPU.*{cause}"):
        assert registry._best_device.__wrapped__(0) == "cpu"


@pytest.fixture
def no_c_compiler(driver, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("SMM_DEVICE", "cuda")
    monkeypatch.delitem(registry._opened, "cpu")


@pytest.mark.usefixtures("no_c_compiler")
def test_without_a_c_compiler_a_stack_of_host_arrays_runs_on_the_gpu():
    *host, stack = make_case(PROBLEM, RUNS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {smm.plan_stack(*host, stack).info.device for _ in "12"} == {"cuda:0"}
    assert len(caught) == 1
    with pytest.raises(CompileError, match="install GCC or Clang"):
        smm.plan_stack(*host, stack, device="cpu")


@pytest.mark.usefixtures("no_c_compiler")
def test_without_a_c_compiler_a_warp_finds_neighbouring_rows():
    place = np.random.default_rng(0).permutation(120)
    band = (abs(place[:, None] - place) < 25).astype(float)
    A = BlockMatrix.from_dense(band, [1] * len(band))
    order = locality_order(A._values.pattern, ROWS)
    assert sorted(order) == list(range(len(band)))
    assert np.median(abs(np.diff(place[order]))) <= 2


def test_the_timer_runs(driver, command):
    status, lines, _ = command("timer", "2x3x4 --device cuda --entries 20 --repeat 1")
    assert status == 0
    assert any("Stand-in" in line for line in lines)


def test_a_shared_array_outlives_its_consumers_work(driver, gpu):
    stream, copy = driver.new_stream(), np.zeros(4)
    tiles = smm.pack(gpu.upload(np.ones((2, 2))), (2, 2))
    tiles.__dlpack__(stream=stream)
    smm.synchronize()
    driver.cuMemcpyAsync(copy.ctypes.data, pointer := tiles.pointer, 32, stream)
    del tiles
    with gpu.current():
        gpu.memory.give_back(everything=True)
    smm.synchronize()
    assert copy.tolist() == [1] * 4
    assert pointer not in gpu.memory._uploads.live
