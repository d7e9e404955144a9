"""The timer's modes for whole calls give only right calls a time, and outlast their baselines."""

import csv
import ctypes
import importlib.util
import json
import sys
from ctypes import c_int, c_longlong, c_size_t
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from emulator.device import memory_at
from scipy import sparse

import smm
from smm._bench.calls import batches, contractions, once, task_batches, tasks
from smm._bench.calls.generated import GENERATED
from smm._bench.inputs.squares import Square
from smm._bench.inputs.tasks import fused
from smm._bench.patterns import BlockPattern, generate_pattern
from smm._bench.workloads import UNIFORM, make_workload
from smm._core.arrays import as_numpy
from smm._core.checks import DTYPES
from smm._stacks.problem import make_problem

QUICK = {
    "once": "once 5x7x3 --entries 70",
    "bmm": "bmm 5x7x3 --working-set 20kB",
    "tasks": "tasks tasks.npy",
    "einsum": "einsum contraction.npz",
}
CALLS = {"once": ("checked", "unchecked", "planned"), "bmm": ("bmm",), "tasks": ("planned", "once")}
CALLS["einsum"] = CALLS["tasks"]
CALLS["task-batches"] = "whole", "device"
IN_BATCHES = "task-batches molecule --rows 4 --block-sizes 2,3 --batch 7"
TASKS = [
    (5, 7, 3, 0, 1, 3),
    (1, 40, 1, 4, 0, 50),
    (5, 7, 9, 2, 6, 3),
    (2, 2, 0, 0, 0, 40),
    (0, 3, 3, 0, 0, 10),
    (5, 7, 3, 9, 8, 90),
]
"""Some share a shape or a block of c, two are empty, and c has gaps."""
CONTRACTION = {
    "subscripts": "jhi,kjh->kih",
    "sizes_h": [2, 1],
    "sizes_i": [3, 0, 5],
    "sizes_j": [4, 2, 6],
    "sizes_k": [7, 2],
    "coords_a": [[1, 0, 2], [0, 0, 2], [0, 1, 0], [1, 0, 1], [2, 1, 0]],
    "coords_b": [[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1], [1, 2, 0]],
}
"""It has a batch, needs permutations, and has blocks that are empty or meet no other."""
TORCH = ["torch"] * bool(importlib.util.find_spec("torch"))


@pytest.fixture
def timer(command):
    """Returns the status, the lines and the results."""
    np.save("tasks.npy", TASKS)
    np.savez("contraction.npz", **CONTRACTION)

    def run(arguments, device="cpu"):
        status, lines, _ = command("timer", f"{arguments} --device {device} --repeat 1 --json j")
        report = json.loads(Path("j").read_text(), parse_constant=pytest.fail)
        return status, lines, report["results"]

    return run


def assert_timed(outcome, mode, baselines=()):
    status, lines, results = outcome
    assert (status, lines[-1]) == (0, "# Done, found 0 errors."), lines
    for result in results:
        timed = [key for key, value in result.items() if key.endswith("_ms") and value]
        assert timed == [f"{name}_ms" for name in (*CALLS[mode], *baselines)], lines


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", QUICK)
def test_the_cpu_is_timed_beside_numpy_and_pytorch(timer, mode, dtype):
    assert_timed(timer(f"{QUICK[mode]} --dtype {dtype}"), mode, ["numpy", *TORCH])


def test_a_task_may_be_longer_than_a_block_of_a_stack(timer):
    assert_timed(timer("tasks 1x65021x1 1x1x65021 --baseline none"), "tasks")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", QUICK)
def test_a_card_is_timed_beside_pytorch_and_cublas(cuda, timer, mode, dtype):
    has_blas = mode == "bmm" or (mode != "once" and "float" in dtype)
    outcome = timer(f"{QUICK[mode]} --dtype {dtype}", "cuda")
    assert_timed(outcome, mode, TORCH + ["blas"] * has_blas)


@pytest.mark.parametrize(
    ("fixture", "device"),
    [
        ("driver", "cuda"),
        ("stand_in", "hip"),
        pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
        pytest.param("hip", "hip", marks=pytest.mark.hip),
    ],
)
@pytest.mark.parametrize("mode", QUICK)
def test_a_gpu_needs_no_other_library(request, timer, mode, fixture, device):
    request.getfixturevalue(fixture)
    assert_timed(timer(f"{QUICK[mode]} --baseline none", device), mode)


@pytest.fixture
def gpu_tensors(emulated, monkeypatch):
    """Has PyTorch for the CPU take the emulator's memory, and pass for a build with a GPU."""
    torch = pytest.importorskip("torch")

    class OnGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 0

    def as_tensor(array, device):
        assert device == "cuda:0"
        if not isinstance(array, np.ndarray):
            array = as_numpy(array)
        return torch.from_numpy(array).as_subclass(OnGpu)

    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)


@pytest.mark.parametrize("mode", QUICK)
def test_beside_pytorch_smm_gets_tensors_too(gpu_tensors, timer, mode):
    assert_timed(timer(f"{QUICK[mode]} --baseline torch", "cuda"), mode, ["torch"])
    assert json.loads(Path("j").read_text())["arrays"] == "torch"


def at(address, dtype, count=1):
    return np.frombuffer(ctypes.string_at(address, count * np.dtype(dtype).itemsize), dtype)


def column_major_gemm(dtype, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    def matrix(pointer, pitch, rows, columns):
        stored = memory_at(int(pointer), int(pitch * columns * dtype.itemsize)).view(dtype)
        return stored.reshape(columns, pitch).T[:rows]

    assert op_a == op_b == 0
    assert min(m, n, k) > 0
    out = matrix(c, ldc, m, n)
    out[...] = alpha * matrix(a, lda, m, k) @ matrix(b, ldb, k, n) + beta * out


def strided_gemm(dtype, handle, op_a, op_b, m, n, k, alpha, *rest):
    a, lda, step_a, b, ldb, step_b, beta, c, ldc, step_c, count = rest
    for x in range(0, count * dtype.itemsize, dtype.itemsize):
        column_major_gemm(
            dtype, op_a, op_b, m, n, k, at(alpha, dtype), a + x * step_a, lda, b + x * step_b, ldb,
            at(beta, dtype), c + x * step_c, ldc,
        )  # fmt: skip
    return 0


def grouped_gemm(dtype, handle, *arguments):
    *lists, groups, sizes = arguments
    sizes = at(sizes, np.intc, groups)
    readers = {
        "i": lambda address: at(address, np.intc, groups).repeat(sizes),
        "f": lambda address: at(address, dtype, groups).repeat(sizes),
        "p": lambda address: memory_at(address, 8 * int(sizes.sum())).view(np.uintp),
    }
    columns = (readers[kind](each) for kind, each in zip("iiiiifpipifpi", lists, strict=True))
    for one in zip(*columns, strict=True):
        column_major_gemm(dtype, *one)
    return 0


@pytest.fixture
def cublas(emulated, monkeypatch):
    """C functions with the prototypes in cublas_api.h, which work on the emulator's memory."""
    pathfinder = pytest.importorskip("cuda.pathfinder")
    kinds, library = {"p": c_size_t, "i": c_int, "l": c_longlong}, SimpleNamespace()

    def export(name, signature, function):
        callback = ctypes.CFUNCTYPE(c_int, *map(kinds.get, signature))(function)
        # As in a real library, the caller is not told the types.
        setattr(library, name, ctypes.cast(callback, ctypes.CFUNCTYPE(c_int)))

    export("cublasCreate_v2", "p", lambda handle: 0)
    for letter, dtype in zip("DSZC", map(np.dtype, DTYPES), strict=True):
        name = f"cublas{letter}gemm"
        export(f"{name}StridedBatched", "piiiiippilpilppili", partial(strided_gemm, dtype))
        if dtype.kind == "f":
            export(f"{name}GroupedBatched", "p" * 14 + "ip", partial(grouped_gemm, dtype))
    monkeypatch.setattr("smm._bench.blas.ctypes", SimpleNamespace(CDLL=lambda path: library))
    found = SimpleNamespace(abs_path="libcublas.so")
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: found)
    return library


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_cublas_multiplies_a_strided_batch(cublas, timer, dtype):
    assert_timed(timer(f"{QUICK['bmm']} --dtype {dtype} --baseline blas", "cuda"), "bmm", ["blas"])


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda *_: 0, "max_error"), (lambda *_: 15, "status 15"), (None, "has no cublasDgemm")],
)
def test_a_baseline_that_is_wrong_or_fails_gets_no_time(cublas, timer, function, message):
    del cublas.cublasDgemmStridedBatched
    if function:
        cublas.cublasDgemmStridedBatched = function
    _, lines, (result,) = outcome = timer(f"{QUICK['bmm']} --baseline blas --csv c", "cuda")
    assert_timed(outcome, "bmm")
    assert message in result["blas_failure"]
    assert lines[-2].endswith(f"| blas failed: {result['blas_failure']}")
    (row,) = csv.DictReader(Path("c").read_text().splitlines())
    assert (row["blas_ratio"], row["version"], "blas_failure" in row) == ("", "1", False)


def test_a_baseline_that_cannot_run_is_left_out(timer, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    _, lines, _ = outcome = timer(f"{QUICK['bmm']} --baseline blas,torch,numpy")
    assert_timed(outcome, "bmm", ["numpy"])
    assert "# Baseline blas: left out, since it does not run on cpu" in lines
    assert any(line.endswith("pip install torch") for line in lines)


@pytest.mark.parametrize("fault", ["idle", "nan", "failure"])
def test_one_wrong_way_to_call_costs_a_stack_all_its_times(timer, monkeypatch, fault):
    right = smm.multiply_stack

    def wrong_unless_checked(a, b, c, stack, check=True, **options):
        if check or c.shape[1] != 5:
            right(a, b, c, stack, **options)
        elif fault == "nan":
            right(a, b, c, stack, **options)[-1, -1, -1] = np.nan
        elif fault == "failure":
            raise smm.DeviceError("no\nlaunch")

    monkeypatch.setattr(once, "multiply_stack", wrong_unless_checked)
    status, lines, (wrong, following) = timer(f"{QUICK['once']} 3x4x2 --baseline numpy")
    line, _ = (line for line in lines[1:] if not line.startswith("#"))
    assert line.startswith("ERROR 5 x 7 x 3 ")
    assert line.endswith("no launch" if fault == "failure" else "in unchecked")
    assert (status, wrong["ok"], following["ok"]) == (1, False, True)
    assert wrong.keys() == following.keys()
    assert not any(wrong[key] for key in wrong if key.endswith(("_ms", "gflops")))


@pytest.mark.parametrize("wrong", [0, -1, slice(10_000, -10_000)], ids=["first", "last", "middle"])
def test_the_sample_of_a_batch_has_both_ends_and_some_between(timer, monkeypatch, wrong):
    def skipping(a, b, out):
        before = out[wrong].copy()
        np.matmul(a, b, out=out)[wrong] = before

    monkeypatch.setattr(batches, "bmm", skipping)
    status, lines, _ = timer("bmm 2x2x2 --working-set 10MB --baseline none")
    assert status == 1
    assert lines[-2].startswith("ERROR 2 x 2 x 2 max_error")


def test_a_sweep_of_batches_has_the_cubes_and_counts_all_three_arrays(timer, monkeypatch):
    monkeypatch.setattr(batches, "bmm", np.matmul)
    _, _, results = timer("bmm --working-set 96kB --baseline numpy")
    assert [result["m"] for result in results] == list(range(2, 65))
    first, last = results[0], results[-1]
    assert (first["matrices"], last["matrices"]) == (1000, 1)
    assert first["gbytes_per_second"] == pytest.approx(96_000 / first["bmm_ms"] / 1e6)
    assert first["gflops"] == pytest.approx(16_000 / first["bmm_ms"] / 1e6)
    assert first["numpy_ratio"] == pytest.approx(first["numpy_ms"] / first["bmm_ms"])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_cublas_multiplies_groups_of_real_tasks(cublas, timer, dtype):
    outcome = timer(f"{QUICK['tasks']} 3x4x5 --dtype {dtype} --baseline blas", "cuda")
    assert_timed(outcome, "tasks", ["blas"])


def test_cublas_has_no_groups_of_complex_tasks(cublas, timer):
    _, lines, _ = outcome = timer(f"{QUICK['tasks']} --dtype complex128 --baseline blas", "cuda")
    assert_timed(outcome, "tasks")
    assert lines[-2].endswith("no grouped GEMM for complex numbers")


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["", "--atomic"])
def test_the_generated_tasks_on_a_card(cuda, timer, options):
    assert_timed(timer(f"tasks {options} --baseline blas", "cuda"), "tasks", ["blas"])


@pytest.mark.parametrize("place", [0, 3, 37, 41, 49, -1])
def test_a_small_error_in_any_block_or_gap_of_c_is_noticed(timer, monkeypatch, place):
    def erring(*arguments, **options):
        smm.multiply_tasks(*arguments, **options)[place] += 1e-12

    monkeypatch.setattr(tasks, "multiply_tasks", erring)
    status, lines, _ = timer(f"{QUICK['tasks']} --baseline none")
    assert (status, lines[-2]) == (1, "ERROR tasks.npy max_error 1e-12 in once")


def test_a_contraction_that_forgets_to_permute_is_noticed(timer, monkeypatch):
    def erring(subscripts, A, B):
        C = smm.einsum(subscripts, A, B)
        return C.with_data(C.transpose([2, 1, 0]).data)

    monkeypatch.setattr(contractions, "einsum", erring)
    status, lines, _ = timer(f"{QUICK['einsum']} --baseline none")
    assert (status, lines[-2].endswith("in once")) == (1, True)


def test_a_generated_contraction_with_permutations_is_timed(timer):
    assert_timed(timer("einsum crossed --baseline none"), "einsum")


def test_tasks_are_counted_rightly(timer):
    _, _, (result,) = timer(f"{QUICK['tasks']} --atomic --dtype complex64 --baseline none")
    assert (result["tasks"], result["shapes"], result["schedule"]) == (6, 5, "atomic")
    assert result["gflops"] == pytest.approx(8 * (35 * 15 + 40) / result["planned_ms"] / 1e6)


def test_a_file_of_tasks_is_not_overwritten(timer, command):
    status, _, complaint = command("timer", f"{QUICK['tasks']} --csv tasks.npy")
    assert (status, "named twice" in complaint) == (255, True)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_generated_lists_have_the_lengths_that_the_manual_gives(seed):
    lists = (fused(generate(np.random.default_rng(seed))) for generate in GENERATED.values())
    assert [len(each.tasks) for each in lists] == [28_900, 895, 1_229, 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_batches_of_tasks_are_timed_and_counted(timer, dtype):
    _, _, (result,) = outcome = timer(f"{IN_BATCHES} --dtype {dtype}")
    assert_timed(outcome, "task-batches")
    pattern = generate_pattern("molecule", 4, (2, 3), seed=0)
    stored = sparse.csr_array((np.ones(len(pattern.indices)), pattern.indices, pattern.indptr))
    products = (stored @ stored).sum()
    assert (result["tasks"], result["batches"]) == (products, np.ceil(products / 7))


def test_batches_of_tasks_are_timed_beside_cublas(cublas, timer):
    assert_timed(timer(f"{IN_BATCHES} --baseline blas", "cuda"), "task-batches", ["blas"])


def test_the_devices_time_is_that_of_all_batches(driver, timer, monkeypatch):
    monkeypatch.setattr(task_batches, "_QUEUED_AT_ONCE", 3)
    assert_timed(timer(f"{IN_BATCHES} --baseline none", "cuda"), "task-batches")
    names = [name for name, _ in driver.launched]
    first_gate = names.index("smm_gate")
    timed = [name for name in names[first_gate:] if name != "smm_gate"]
    assert names[:first_gate] == 2 * timed  # For the check, and for the wall clock.


@pytest.mark.gpu
def test_batches_of_tasks_on_a_card(cuda, timer):
    assert_timed(timer("task-batches --rows 200", "cuda"), "task-batches", ["blas"])


def test_a_lost_batch_of_tasks_is_noticed(timer, monkeypatch):
    def erring(a, b, c, batch, **options):
        if len(batch) == 7:
            smm.multiply_tasks(a, b, c, batch, **options)

    monkeypatch.setattr(task_batches, "multiply_tasks", erring)
    status, lines, _ = timer(IN_BATCHES)
    assert (status, lines[-2].split()[:3]) == (1, ["ERROR", "molecule", "max_error"])


def test_the_tasks_of_a_square_are_in_the_order_of_the_left_blocks():
    sizes, indptr, indices = map(np.array, ([2, 5, 3], [0, 2, 2, 4], [0, 2, 1, 2]))
    square = Square(BlockPattern("", sizes, indptr, indices, np.ones(4)))
    assert square.tasks.tolist() == [
        [2, 2, 2, 0, 0, 0],
        [2, 3, 2, 0, 4, 14],
        [2, 5, 3, 4, 10, 4],
        [2, 3, 3, 4, 25, 14],
        [3, 5, 3, 25, 10, 20],
        [3, 3, 3, 25, 25, 35],
    ]
    assert (square.factor_length, square.row_elements.tolist()) == (34, [0, 20, 20, 44])


def test_the_stack_that_is_used_once_is_in_random_order():
    workload = make_workload(UNIFORM, make_problem((13, 13, 13)), 160_000)
    assert workload.block_counts == (10_000, 10_000, 10_000)
    assert 0.49 < np.mean(np.diff(workload.stack[:, 2]) < 0) < 0.51


def test_an_interrupted_run_keeps_its_results(timer, monkeypatch):
    class Stop(BaseException):
        pass

    def stopping(a, b, out):
        if out.shape[0] > 2 and out.shape[1] == 3:
            raise Stop
        np.matmul(a, b, out=out)

    monkeypatch.setattr(batches, "bmm", stopping)
    with pytest.raises(Stop):
        timer(f"{QUICK['bmm']} 3x3x3 --baseline none")
    assert [result["m"] for result in json.loads(Path("j").read_text())["results"]] == [5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("once 5x5", "not a triplet"),
        ("bmm 5x5x0", "k"),
        ("bmm --working-set 1TB", "up to 16GB"),
        ("once --baseline blas", "is not one of"),
        ("tasks sector", "not a file, a triplet or one of mixed"),
        ("tasks 65536x65536x1", "c would have 4,294,967,296 elements"),
        ("einsum sector", "not a file or one of mixed"),
        ("tasks absent.npy", "cannot read absent.npy"),
        ("5x5x5 bmm", "first argument"),
        ("bmm --json same --csv same", "named twice"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(command, arguments, message):
    status, lines, complaint = command("timer", arguments)
    assert (status, lines) == (255, [])
    assert message in complaint
