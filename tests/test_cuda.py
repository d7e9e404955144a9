"""On a real GPU: other libraries' arrays and streams, graphs, memory and forks."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from cases import RUNS, OnlyDlpack, assert_close, get, make_case, reference
from matrices import assert_equals, matrix
from programs import run

import smm
from smm._core.checks import DTYPES
from smm._stacks.problem import make_problem

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

PROBLEM, LONG_RUNS = make_problem((13, 5, 9)), (*RUNS, 2000)
A_LONG_WHILE = 400_000_000  # Cycles, in which an unordered launch would surely run.


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    return jax


@pytest.fixture
def pycuda():
    """PyCUDA's driver module, with the primary context on its stack."""
    driver = pytest.importorskip("pycuda.driver")
    (context := driver.Device(0).retain_primary_context()).push()
    yield driver
    context.pop()


@pytest.fixture(params=["pycuda", "cupy", "torch"])
def library(request, cuda):
    """A function that moves a host array into the library, and one that brings it back."""
    if request.param == "pycuda":
        request.getfixturevalue("pycuda")
        from pycuda import gpuarray

        yield gpuarray.to_gpu, gpuarray.GPUArray.get
    elif request.param == "cupy":
        cupy = request.getfixturevalue("cupy")
        yield cupy.asarray, cupy.asnumpy
    else:
        torch = request.getfixturevalue("torch")
        yield lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy()


class Product:
    """A plan with a run that needs scratch memory, its arrays, and NumPy's answer."""

    def __init__(self, send, **options):
        *self.host, self.stack = make_case(PROBLEM, LONG_RUNS)
        self.a, self.b, self.c = map(send, self.host)
        self.plan = smm.plan_stack(self.a, self.b, self.c, self.stack, **options)

    def check(self, found, alpha=1, beta=1):
        expected = reference(PROBLEM, *self.host, self.stack, alpha, beta, named_only=False)
        assert_close(found, expected, max(LONG_RUNS) * 9 * alpha)


@pytest.fixture
def tensors(torch):
    product = Product(lambda array: torch.from_numpy(array).cuda())
    torch.cuda.synchronize()
    return product


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_are_used_in_place(library, dtype):
    (send, fetch), problem = library, make_problem((13, 5, 9), dtype)
    host = make_case(problem, RUNS)
    a, b, c, stack = map(send, host)
    assert smm.multiply_stack(a, b, c, stack, beta=2) is c
    assert_close(fetch(c), reference(problem, *host, beta=2, named_only=False), 200)


def test_empty_arrays(library):
    send, fetch = library
    a, b, c = (send(np.ones((count, 2, 2))) for count in (0, 0, 1))
    smm.multiply_stack(a, b, send(np.ones((0, 2, 2))), [], beta=0)
    assert (fetch(smm.multiply_stack(a, b, c, send(np.ones((0, 3), int)), beta=3)) == 3).all()


def test_packed_tiles_come_from_the_library_of_the_matrix(library):
    (send, fetch), matrix = library, np.arange(35, dtype=np.int32).reshape(5, 7)
    tiles = smm.pack(send(matrix), (2, 4))
    assert type(tiles) is type(send(matrix))
    np.testing.assert_array_equal(fetch(smm.unpack(tiles, (5, 7))), matrix)


def test_a_strided_stack_on_the_device(cupy):
    product = Product(cupy.asarray)
    stack = cupy.asarray(product.stack[::-1].T.copy()).T[::-1]
    product.check(smm.multiply_stack(product.a, product.b, product.c, stack).get())


def test_tensors_that_hide_something_are_refused(torch):
    a, b, c = torch.ones((3, 1, 2, 2), dtype=torch.complex128, device="cuda")
    for wrong, message in [
        (a.conj(), "resolve_conj"),
        (a.mT, "contiguous"),
        (a.clone().requires_grad_(), "detach"),
        (a.cpu(), "move them to one side"),
        (a.real.bfloat16(), "bfloat16"),
    ]:
        with pytest.raises(smm.SmmError, match=message):
            smm.multiply_stack(wrong, b, c, [(0, 0, 0)])


def test_a_pointer_that_cuda_does_not_know_is_refused(cuda):
    class Impostor:
        def __init__(self):
            self.memory = np.ones((1, 2, 2))
            self.__cuda_array_interface__ = self.memory.__array_interface__

    b, c = (cuda.upload(np.ones((1, 2, 2))) for _ in "bc")
    with pytest.raises(ValueError, match="a is in memory that CUDA does not know"):
        smm.multiply_stack(Impostor(), b, c, [(0, 0, 0)])


@pytest.mark.parametrize("given", ["current", "object", "handle", "generic"])
def test_work_is_ordered_on_a_torch_stream(torch, tensors, given):
    stream, a = torch.cuda.Stream(), torch.zeros_like(tensors.a)
    options = {
        "current": {},
        "object": {"stream": stream},
        "handle": {"stream": stream.cuda_stream},
        "generic": {"stream": torch.Stream(stream.stream_id, 0, stream.device_type)},
    }
    # Loading a kernel may wait for the device, so each is used once beforehand.
    tensors.plan(a, tensors.b, tensors.c.clone(), stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(A_LONG_WHILE)
        a.copy_(tensors.a)
    with torch.cuda.stream(stream if given == "current" else None):
        tensors.plan(a, tensors.b, tensors.c, **options[given])
    assert not stream.query(), "the call waited"
    with torch.cuda.stream(stream):
        tensors.check(tensors.c.cpu().numpy())


def test_a_launch_waits_for_the_stream_that_an_input_announces(torch, cupy):
    product, producer = Product(cupy.asarray), cupy.cuda.Stream(non_blocking=True)
    a, consumer = cupy.zeros_like(product.a), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with producer:
        with torch.cuda.stream(torch.cuda.ExternalStream(producer.ptr)):
            torch.cuda._sleep(A_LONG_WHILE)
        a[...] = product.a
        product.plan(a, product.b, product.c, stream=consumer)
    product.check(product.c.get(stream=consumer))


@pytest.mark.parametrize("kind", ["pycuda", 0, 1, 2])
def test_pycuda_streams_and_the_special_handles(cuda, kind, request):
    product = Product(cuda.upload)
    stream = request.getfixturevalue("pycuda").Stream(1) if kind == "pycuda" else kind
    product.plan(product.a, product.b, product.c, beta=2, stream=stream)
    product.check(get(cuda, product.c, stream), beta=2)
    smm.synchronize()


def test_pycuda_launches_on_every_stream_that_it_can(cuda, pycuda, monkeypatch):
    product = Product(cuda.upload)
    monkeypatch.delattr("smm._devices.cuda.driver.start")
    for stream in (None, pycuda.Stream()):
        product.plan(product.a, product.b, product.c, stream=stream)
        smm.synchronize()
    product.check(get(cuda, product.c), alpha=2)


def test_one_plan_runs_on_many_streams_and_threads_at_once(torch, tensors):
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            c = tensors.c.clone()
            torch.cuda._sleep(A_LONG_WHILE // 10)
            for _ in range(50):
                tensors.plan(tensors.a, tensors.b, c)
            return c.cpu().numpy()

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, range(8)))
    tensors.check(results[0], alpha=50)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_planned_call_is_captured_in_a_graph_that_outlives_the_plan(torch, deterministic):
    product = Product(lambda array: torch.from_numpy(array).cuda(), deterministic=deterministic)
    graph, first = torch.cuda.CUDAGraph(), product.c.clone()
    with torch.cuda.graph(graph):
        product.plan(product.a, product.b, product.c, beta=-1)
    assert torch.equal(product.c, first), "the capture ran the kernel"
    del product.plan
    smm.synchronize()
    others = [smm.plan_stack(product.a, product.b, first, 0 * product.stack) for _ in range(8)]
    for _ in others:
        product.c.copy_(first)
        graph.replay()
        product.check(product.c.cpu().numpy(), beta=-1)


@pytest.mark.parametrize("on_default_stream", [True, False])
def test_a_dropped_plan_is_not_reused_under_its_launch(torch, tensors, on_default_stream):
    with torch.cuda.stream(None if on_default_stream else torch.cuda.Stream()):
        torch.cuda._sleep(A_LONG_WHILE)
        smm.multiply_stack(tensors.a, tensors.b, tensors.c, tensors.stack)
        others = [
            smm.plan_stack(tensors.a, tensors.b, tensors.c, 0 * tensors.stack) for _ in "12345"
        ]
        tensors.check(tensors.c.cpu().numpy())
    del others


def test_an_array_lives_until_its_launch_has_finished(torch, tensors):
    stream, a = torch.cuda.Stream(), tensors.a.clone()
    alive = weakref.ref(a)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(A_LONG_WHILE)
    tensors.plan(a, tensors.b, tensors.c, stream=stream)
    del a
    gc.collect()
    assert alive() is not None
    smm.synchronize()
    assert alive() is None
    tensors.check(tensors.c.cpu().numpy())


def test_plans_give_their_device_memory_back(cuda):
    product = Product(cuda.upload)

    def pooled_bytes():
        for _ in range(300):
            smm.multiply_stack(product.a, product.b, product.c, product.stack, stream=2)
        smm.synchronize()
        gc.collect()
        return sum(cuda.memory._uploads.live.values())

    assert pooled_bytes() >= pooled_bytes()


def test_copies_of_host_arrays_leave_the_card_when_the_call_returns(cuda):
    a = np.ones((2**22, 2, 2))
    c = a.copy()
    plan = smm.plan_stack(a, a, c, [(0, 0, 0)], device="cuda")
    plan(a, a, c)
    with cuda.current():
        assert cuda.memory._uploads.idle_bytes() < 3 * a.nbytes // 2


def test_unplanned_calls_leave_a_capture_on_a_blocking_stream_whole(cupy):
    product, stream = Product(cupy.asarray), cupy.cuda.Stream()
    arrays, on_device = (product.a, product.b, product.c), cupy.asarray(product.stack)
    del product.plan  # Its memory now waits for the default stream, which the capture forbids.
    with stream:
        stream.begin_capture()
        smm.multiply_stack(*arrays, product.stack)
        with pytest.raises(ValueError, match="make a plan beforehand"):
            smm.multiply_stack(*arrays, on_device)
        graph = stream.end_capture()
        graph.launch()
        product.check(product.c.get())


def test_planning_and_packing_keep_to_the_stream_that_they_are_given(cuda, torch, tensors):
    stream, stack = torch.cuda.Stream(), torch.from_numpy(tensors.stack).cuda()
    late = torch.zeros_like(stack)
    # Unlike a tensor, this announces no stream.
    silent = SimpleNamespace(__cuda_array_interface__=late.__cuda_array_interface__)
    smm.pack(silent, (4, 4))
    smm.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(A_LONG_WHILE)
        late.copy_(stack)
    tiles = smm.pack(silent, (4, 4), stream=stream)
    assert tiles.__cuda_array_interface__["stream"] == stream.cuda_stream
    plan = smm.plan_stack(tensors.a, tensors.b, tensors.c, silent, stream=stream)
    tensors.check(plan(tensors.a, tensors.b, tensors.c).cpu().numpy())


def test_running_out_of_device_memory_is_an_smm_error_and_not_the_end(cuda):
    column = cuda.upload(np.ones((2**24, 1)))
    with pytest.raises(MemoryError, match="out of memory") as caught:
        smm.pack(column, (1, 8192))
    assert isinstance(caught.value, smm.SmmError)
    product = Product(cuda.upload)
    product.check(get(cuda, product.plan(product.a, product.b, product.c)))


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_block_beyond_element_2_to_the_31(torch, deterministic):
    last = 2**31 // 25 + 1
    if torch.cuda.mem_get_info()[0] < 20 * 10**9:
        pytest.skip("needs 20 GB of device memory")
    a, c = torch.zeros((2, last + 1, 5, 5), device="cuda")
    a[last] = torch.arange(25).reshape(5, 5)
    c[last] = 1
    smm.multiply_stack(a, a, c, [(last, last, last)], beta=2, deterministic=deterministic)
    block = a[last].cpu().numpy()
    np.testing.assert_array_equal(c[last].cpu().numpy(), block @ block + 2)
    del a, c
    torch.cuda.empty_cache()


@pytest.mark.parametrize("order", ["smm first", "smm last"])
@pytest.mark.usefixtures("torch", "cupy")
def test_calls_alternate_with_torch_and_cupy(order):
    program = f"""
        if {order == "smm first"}:
            check((5, 5, 5), device="cuda")
        import cupy, torch
        a = torch.ones((1, 4, 4)).cuda()
        b, c = cupy.ones((1, 4, 4), "f"), cupy.zeros((1, 4, 4), "f")
        for _ in range(3):
            a += 1
            smm.multiply_stack(a, b, c, [(0, 0, 0)])
            b *= 2
        print(c.max())
    """
    assert run(program) == "96.0\n"


def test_a_forked_child_is_told_to_spawn_and_may_use_the_cpu():
    program = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        blocks = np.ones((3, 1, 2, 2))
        plan = smm.plan_stack(*blocks, [(0, 0, 0)], device="cuda")
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), plan(*blocks).max())
            sys.exit()
        for call in (lambda: plan(*blocks), lambda: check((5, 5, 5), device="cuda")):
            try:
                call()
            except smm.DeviceError as error:
                print("spawn" in str(error), flush=True)
        check((5, 5, 5))
        smm.synchronize()
    """
    assert run(program) == "True\nTrue\n0 3.0\n"


@pytest.mark.parametrize(("module", "said"), [("autoprimaryctx", "3.0"), ("autoinit", "primary")])
def test_pycuda_programs_keep_their_context(module, said):
    pytest.importorskip("pycuda.driver")
    program = f"""
        import pycuda.{module}
        from pycuda import gpuarray
        a, b, c = (gpuarray.to_gpu(np.ones((1, 2, 2))) for _ in "abc")
        try:
            print(smm.multiply_stack(a, b, c, [(0, 0, 0)]).get().max())
        except ValueError as error:
            print(error)
        assert gpuarray.to_gpu(a.get()).get().max() == 1
    """
    assert said in run(program)


def test_an_unusable_gpu_gets_one_warning_with_the_remedy():
    program = """
        import warnings
        from smm._devices.registry import default_device
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(default_device().name, default_device().name, *(w.message for w in caught))
    """
    output = run(program, SMM_NVCC="no-such-nvcc")
    assert output.startswith("cpu cpu using the CPU")
    assert output.count("install the CUDA toolkit") == 1


def test_a_block_matrix_times_a_dense_array_is_of_that_arrays_library(library):
    (send, fetch), dense = library, np.triu(np.arange(36.0).reshape(6, 6))
    product = smm.BlockMatrix.from_dense(send(dense), [2, 4]) @ send(dense)
    assert type(product) is type(send(dense))
    np.testing.assert_array_equal(fetch(product), dense @ dense)


def test_block_matrices_are_ordered_with_the_stream_of_a_dense_operand(torch):
    A = smm.BlockMatrix.identity([2, 4], device="cuda")
    dense = torch.zeros((6, 3), dtype=torch.float64, device="cuda")
    A @ dense
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(A_LONG_WHILE)
        dense += 1
        assert ((A @ dense) == 1).all()


def test_a_write_in_place_makes_pytorch_refuse_a_stale_gradient(torch, tensors):
    loss = (torch.ones_like(tensors.c, requires_grad=True) * tensors.c).sum()
    tensors.plan(tensors.a, tensors.b, tensors.c)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_jax_array_is_waited_for_while_it_is_computed(jax, torch):
    @jax.jit
    def slowly(x):
        return jax.lax.fori_loop(0, 60, lambda _, y: y @ x, x)[:6, :6] * 3

    eye, A = jax.numpy.eye(4096), smm.BlockMatrix.identity([2, 4], dtype="float32")
    for _ in range(3):
        assert smm.BlockMatrix.from_dense(slowly(eye), [2, 4]).trace() == 18
        assert jax.numpy.from_dlpack(A @ slowly(eye)).trace() == 18
        a, c = slowly(eye)[None], torch.zeros((1, 6, 6), device="cuda")
        assert smm.multiply_stack(a, a, c, jax.numpy.zeros((1, 3), int)).sum() == 54
    with pytest.raises(ValueError, match="c is read-only"):
        smm.multiply_stack(c, c, a, [(0, 0, 0)])


def test_dlpack_alone_leads_in_and_out(torch, cupy):
    dense = np.arange(35.0).reshape(5, 7)
    tiles = smm.pack(OnlyDlpack(cupy.asarray(dense)), (2, 4))
    for taken in (torch.from_dlpack(tiles), cupy.from_dlpack(tiles)):
        whole = cupy.from_dlpack(smm.unpack(taken, (5, 7)))
        np.testing.assert_array_equal(whole.get(), dense)


@pytest.mark.parametrize("given", [True, False])
def test_a_product_keeps_to_its_stream_and_is_safe_on_another(cuda, torch, given):
    A, a = matrix(cuda, [5, 13] * 4, [5, 13] * 4, density=1)
    plan, first, second = smm.plan_matmul(A, A), torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # The first round loads the kernels, and fills the pool.
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            torch.cuda._sleep(A_LONG_WHILE)
        with torch.cuda.stream(None if given else first):
            square = plan(A, A, stream=first if given else None)
        cube = plan(square, A, stream=second)
        is_pending = not second.query() and torch.cuda.default_stream().query()
        del square
        assert_equals(cube, a @ a @ a, 1000)
    assert is_pending


@pytest.mark.parametrize("method", ["blockwise", "tiled"])
def test_a_planned_product_is_captured_and_its_memory_ends_with_the_graph(
    cuda, torch, method, request
):
    if method == "tiled":
        request.getfixturevalue("in_tiles")
    A, a = matrix(cuda, [5, 13] * 9, [5, 13] * 9)
    (*pattern, data), plan = A.to_blocks(), smm.plan_matmul(A, A)
    values, graph = torch.from_numpy(data).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        X = smm.BlockMatrix.from_blocks(*pattern, values)
        square = plan(X, X)
    held = weakref.ref(X._values.data.owner)
    del plan, X
    for factor in (4, 16):
        values *= 2
        graph.replay()
        assert_equals(square, factor * a @ a, 1000)
        assert square.norm() == pytest.approx(factor * np.linalg.norm(a @ a))
    del graph
    for _ in range(100):  # The driver reports the end from a thread of its own.
        smm.synchronize()
        time.sleep(0.05 * bool(held()))
    assert held() is None


def test_dropped_matrices_leak_nothing_that_pytorch_needs(cuda, torch):
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with cuda.matrix_queue() as queue:
        queue.zeros(free // 2, np.uint8)
    assert torch.cuda.mem_get_info()[0] > free - total // 6 - 2**27


def test_a_batch_comes_back_in_its_library(library):
    (send, fetch), a = library, np.arange(24.0).reshape(2, 3, 4)
    product = smm.bmm(send(a), send(a.mT.copy()))
    assert type(product) is type(send(a))
    np.testing.assert_array_equal(fetch(product), a @ a.mT)


@pytest.mark.parametrize("size", [3, 70])
def test_a_batch_from_jax_comes_back_to_jax(jax, size):
    a = jax.numpy.ones((5, size, size)) * 2
    product = smm.bmm(a, a)
    assert isinstance(product, jax.Array)
    assert (product == 4 * size).all()
