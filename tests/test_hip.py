"""The HIP back end, through hip-python: on a stand-in for AMD's runtime, and on a card."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cases import (
    RUNS,
    OnlyDlpack,
    assert_close,
    compiler_or_skip,
    get,
    make_case,
    make_dbcsr_case,
    put,
    reference,
)
from emulator import hip_runtime
from emulator.device import memory_at
from matrices import assert_equals, matrix
from programs import run

import smm
from smm._core.arrays import Array
from smm._core.checks import DTYPES
from smm._core.shared_libraries import mapped_library
from smm._devices import registry
from smm._stacks.problem import make_problem

PROBLEM, LONG_RUNS = make_problem((13, 5, 9)), (*RUNS, 100)
QUICK = "--device hip --repeat 1"


@pytest.fixture(params=["stand_in", pytest.param("hip", marks=pytest.mark.hip)])
def amd(request):
    request.getfixturevalue(request.param)
    return registry.named_device("hip")


@pytest.fixture
def assert_hiprtc_compiles(amd, monkeypatch):
    """The stand-in runs host code, so this shows the kernels that a test has loaded to hiprtc."""
    sources, load = set(), amd.load
    monkeypatch.setattr(amd, "load", lambda source: sources.add(source) or load(source))

    def check():
        binary = compiler_or_skip(amd.target).compile("\n".join(each.text for each in sources))
        assert sources
        assert all(each.name.encode() in binary for each in sources)

    return check


def call(name, *arguments):
    from smm._devices.hip import runtime

    return runtime.call(name, *arguments)


def new_stream():
    return int(call("hipStreamCreateWithFlags", 1))  # It does not wait for the default stream.


def start_copy(to, source, stream):
    from hip import hip

    kind, nbytes = hip.hipMemcpyKind.hipMemcpyDeviceToDevice, np.prod(to.shape) * to.dtype.itemsize
    call("hipMemcpyAsync", to.pointer, source.pointer, nbytes, kind, stream)


def check_product(problem=PROBLEM, device="hip", alpha=-2, beta=0.5):
    a, b, c, stack = make_case(problem, LONG_RUNS)
    expected = reference(problem, a, b, c, stack, alpha, beta, named_only=False)
    smm.multiply_stack(
        a, b, c, stack, alpha=alpha, beta=beta, deterministic=problem.deterministic, device=device
    )
    assert_close(c, expected, 200 * problem.triplet.k)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("deterministic", [True, False])
def test_host_arrays_go_there_and_back(amd, dtype, deterministic):
    factors = {"alpha": 1 - 2j, "beta": 0.5j} if "complex" in dtype else {}
    check_product(make_problem((13, 5, 9), dtype, deterministic=deterministic), **factors)


def test_device_arrays_are_used_where_they_are(amd):
    *host, stack = make_case(PROBLEM, LONG_RUNS)
    a, b, c, entries = map(amd.upload, (*host, stack))
    plan = smm.plan_stack(a, b, c, entries)
    assert (plan.info.device, plan.info.source) == ("hip:0", "predicted")
    assert plan(a, b, c, beta=0) is c
    assert_close(get(amd, c), reference(PROBLEM, *host, stack, 1, 0, named_only=False), 900)


def test_dbcsr_and_packing(amd, assert_hiprtc_compiles):
    *host, stack, expected = make_dbcsr_case((5, 7, 3), "float64")
    a, b, c = map(amd.upload, host)
    smm.dbcsr.process(stack, a, b, c, 5, 7, 3)
    smm.dbcsr.transpose([0], c, 5, 7)
    expected[:35] = expected[:35].reshape(7, 5).T.ravel()
    assert_close(get(amd, c), expected, 51)

    whole = np.arange(20 * 30, dtype=np.int32).reshape(20, 30)
    tiles = smm.pack(amd.upload(whole), (8, 8))
    np.testing.assert_array_equal(get(amd, tiles), smm.pack(whole, (8, 8)))
    np.testing.assert_array_equal(get(amd, smm.unpack(tiles, whole.shape)), whole)
    assert_hiprtc_compiles()


def test_block_matrices(amd, assert_hiprtc_compiles):
    sizes = [5, 13, 5, 23]
    A, a = matrix(amd, sizes, sizes, density=0.7)
    assert A.device == "hip:0"
    assert_equals(smm.matmul(A, A.T, eps=1e-20) - A, a @ a.T - a, 46)
    assert_close(get(amd, A @ amd.upload(a)), a @ a, 46)
    assert_hiprtc_compiles()


@pytest.mark.parametrize("named", [True, False], ids=["named", "announced"])
@pytest.mark.parametrize("hurried", ["default", "user's"])
def test_work_is_ordered_with_a_stream_at_both_ends(amd, named, hurried):
    *host, stack = make_case(PROBLEM, LONG_RUNS)
    (source, b, c), stream = map(amd.upload, host), new_stream()
    a, result = amd.upload(np.zeros_like(host[0])), amd.upload(np.zeros_like(host[2]))
    plan = smm.plan_stack(a, b, c, stack)
    start_copy(a, source, stream)
    if named:
        plan(a, b, c, stream=stream)
    else:
        plan(replace(a, stream=stream), b, c)
    del plan
    start_copy(result, c, stream)
    for each in (None, stream) if hurried == "default" else (stream,):
        call("hipStreamSynchronize", each)
    assert_close(get(amd, result), reference(PROBLEM, *host, stack), 900)


def test_many_threads_at_once(amd):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda alpha: check_product(alpha=alpha), np.linspace(-2, 2, 8)))


def test_running_out_of_memory_is_an_smm_error_and_not_the_end(amd):
    with pytest.raises(MemoryError, match="out of memory") as caught:
        amd.empty((2**45,), np.uint8)
    assert isinstance(caught.value, smm.SmmError)
    assert call("hipGetLastError") is None
    check_product()


def test_memory_that_hip_does_not_know_is_refused(amd):
    a, b, c, stack = make_case(PROBLEM, RUNS)
    impostor = Array(a, a.ctypes.data, a.shape, a.dtype, a.nbytes)
    with pytest.raises(ValueError, match="a points to memory that HIP does not know"):
        smm.multiply_stack(impostor, amd.upload(b), amd.upload(c), stack)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn(amd):
    if not (child := os.fork()):
        try:
            check_product()
        except smm.DeviceError as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "options", ["--entries 20 --dtype complex128 --op-a T --op-b C", "--entries 1 --dtype float32"]
)
def test_the_timer_checks_smm_and_its_baselines(amd, command, options):
    status, lines, _ = command("timer", f"5x7x3 {QUICK} {options} --baseline naive,blas")
    (line,) = (line for line in lines if line.startswith("OK 5 x 7 x 3"))
    assert (status, re.findall(r"\| (\w+) [\d.]+ [\d.]+x", line)) == (0, ["naive", "blas"])
    assert any("hipBLAS" in line for line in lines)


def test_the_timer_multiplies_block_matrices(amd, command):
    options = "--rows 8 --block-sizes 5,13 --baseline dense --json out.json"
    assert command("timer", f"matmul {QUICK} {options}")[0] == 0
    assert json.loads(Path("out.json").read_text())["results"][0]["dense_ms"] > 0


def test_the_library_uses_what_the_tuner_finds(amd, command):
    assert command("tune", "2x3x4 --device hip --entries 8")[0] == 0
    arrays = np.ones((1, 2, 4)), np.ones((1, 4, 3)), np.ones((1, 2, 3))
    assert smm.plan_stack(*arrays, [(0, 0, 0)], device="hip").info.source == "autotuned"


@pytest.mark.hip
def test_pytorchs_tensors_and_streams(hip):
    torch = pytest.importorskip("torch")
    if not torch.version.hip:
        pytest.skip("needs PyTorch for ROCm")
    *host, stack = make_case(PROBLEM, LONG_RUNS)
    with torch.cuda.stream(torch.cuda.Stream()):
        a, b, c = (torch.from_numpy(array).cuda() for array in host)
        found = smm.multiply_stack(a, b, c, stack).cpu().numpy()
    assert_close(found, reference(PROBLEM, *host, stack), 900)


# ---- What only the stand-in can stage ----


def test_an_array_on_an_amd_gpu_does_not_pass_for_one_on_cuda(stand_in, monkeypatch):
    def no_cuda():
        raise smm.DeviceError("no NVIDIA driver")

    monkeypatch.setattr(registry, "_cuda", no_cuda)
    dense = registry.named_device("hip:1").upload(np.eye(2))
    assert smm.BlockMatrix.from_dense(dense, [2], device="hip").device == "hip:1"
    with pytest.raises(smm.DeviceError, match="no NVIDIA driver"):
        smm.BlockMatrix.from_dense(dense, [2], device="cuda")


def test_a_second_gpu_leaves_the_threads_own_current(stand_in):
    check_product(device="hip:1")
    assert stand_in.device == 0
    *host, stack = make_case(PROBLEM, RUNS)
    first, second = registry.named_device("hip:0"), registry.named_device("hip:1")
    a, b, c = map(second.upload, host)
    assert smm.plan_stack(a, b, c, stack).info.device == "hip:1"
    with pytest.raises(ValueError, match="b is on hip:0, but the work runs on hip:1"):
        smm.multiply_stack(a, first.upload(host[1]), c, stack)
    with pytest.raises(smm.DeviceError, match="a live stream of the GPU that holds the arrays"):
        smm.multiply_stack(a, b, c, stack, stream=new_stream())
    np.testing.assert_array_equal(second.download(c), host[2])


@pytest.mark.parametrize(
    ("device", "message"),
    [("hip:2", "no kernels for hip:2.*gfx950.*gfx90a"), ("hip:3", "use hip:0 to hip:2")],
)
def test_an_unknown_architecture_and_a_missing_gpu_are_refused(stand_in, device, message):
    with pytest.raises(smm.DeviceError, match=message):
        check_product(device=device)


@pytest.mark.parametrize("kind", [hip_runtime.HOST, hip_runtime.MANAGED])
def test_memory_that_may_drop_atomic_adds_is_refused(stand_in, kind):
    *host, stack = make_case(PROBLEM, RUNS)
    a, b, c = map(registry.named_device("hip").upload, host)
    c = replace(c, pointer=stand_in.new_memory(c.nbytes, kind))
    with pytest.raises(ValueError, match="c is in managed, page-locked or fine-grained memory"):
        smm.multiply_stack(a, b, c, stack)


def test_a_dead_stream_and_a_capture_are_refused_before_c_changes(stand_in):
    backend, (*host, stack) = registry.named_device("hip"), make_case(PROBLEM, RUNS)
    (a, b, c), stream = map(partial(put, backend), host), new_stream()
    stand_in.stream(stream).is_capturing = True
    with pytest.raises(ValueError, match="captured into a graph"):
        smm.multiply_stack(a, b, c, stack, stream=stream)
    with pytest.raises(smm.DeviceError, match="pass a live stream"):
        smm.multiply_stack(a, b, c, stack, stream=4096)
    np.testing.assert_array_equal(get(backend, c), host[2])


def test_dropped_memory_is_given_back(stand_in):
    backend, half = registry.named_device("hip"), stand_in.capacity // 2
    first = backend.empty((half,), np.uint8).pointer
    second = backend.empty((half + 1,), np.uint8)  # Only fits in place of the first.
    pointers = {first, second.pointer, backend.empty_for_mpi(8, np.uint8).pointer}
    del second
    smm.synchronize()
    assert not pointers & stand_in.allocations.keys()


def test_beside_an_nvidia_gpu_each_array_finds_its_own(stand_in, _emulator, monkeypatch):
    monkeypatch.setattr(registry, "_driver", lambda: True)
    monkeypatch.setattr(registry, "_cuda", lambda: SimpleNamespace(ordinal_of=lambda operand: 0))
    monkeypatch.setitem(registry._opened, "cuda:0", _emulator)
    *host, stack = make_case(PROBLEM, RUNS)
    for backend in (registry.named_device("hip"), _emulator):
        assert smm.plan_stack(*map(partial(put, backend), host), stack).info.device == backend.name


@pytest.mark.parametrize(
    ("setup", "environment", "remedy"),
    [
        ("sys.modules['hip'] = None", {}, "pip install hip-python"),
        ("", {"HIP_VISIBLE_DEVICES": "-1"}, "rocminfo|LD_LIBRARY_PATH"),
    ],
    ids=["no hip-python", "no GPU"],
)
def test_a_broken_installation_gets_its_remedy(setup, environment, remedy):
    pytest.importorskip("hip")
    program = f"""
        import sys
        {setup}
        smm._devices.registry._has_amd_driver = lambda: True
        try:
            check((5, 5, 5), device="hip")
        except smm.DeviceError as error:
            print(error)
    """
    assert re.search(remedy, run(program, **environment))


def test_a_runtime_that_is_loaded_already_is_the_only_one(_stand_in, tmp_path):
    loaded = mapped_library("libamdhip64")
    shutil.copytree(loaded.parent, tmp_path / "lib")
    program = f"""
        import ctypes
        library = ctypes.CDLL({str(loaded)!r})
        answer = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
        target = ctypes.c_void_p.in_dll(library, "hipGetDeviceCount_target")
        target.value = ctypes.cast(answer, ctypes.c_void_p).value
        smm._devices.registry._hip()
        print(len({{line.split()[-1] for line in open("/proc/self/maps") if "amdhip64" in line}}))
    """
    assert run(program, ROCM_PATH=tmp_path) == "1\n"


def test_a_call_on_an_array_from_dlpack_has_finished_when_it_returns(stand_in):
    amd = registry.named_device("hip")
    tiles = smm.pack(amd.upload(np.ones((2, 2))), (2, 2))
    tiles.shape, c = (1, 2, 2), amd.upload(np.zeros((1, 2, 2)))
    smm.plan_stack(tiles, tiles, c, [(0, 0, 0)])(OnlyDlpack(tiles), tiles, c)
    assert (memory_at(c.pointer, c.nbytes).view(float) == 2).all()
