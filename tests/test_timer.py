"""smm-timer prints the lines that scripts expect, and gives a wrong kernel no speed."""

import csv
import importlib.util
import json
import re
import signal

import numpy as np
import pytest
from programs import start

from smm._bench.checking import Reference
from smm._bench.inputs.files import autotuned_triplets
from smm._bench.workloads import MOST_BYTES, WORKLOADS, make_workload, workload_size
from smm._commands.selection import predicted_triplets
from smm._core.checks import DTYPES
from smm._core.errors import DeviceError
from smm._stacks.plans import StackPlan
from smm._stacks.problem import make_problem
from smm._stacks.runs import Runs

QUICK = "--device cpu --entries 200 --repeat 1 --warmup 0"


@pytest.fixture
def timer(command):
    return lambda arguments: command("timer", f"{QUICK} {arguments}")


def test_the_lines_that_scripts_look_for(timer):
    status, lines, _ = timer("5x5x5 3,4,2")
    assert status == 0
    assert lines[:2] == ["Time kernels: 5x5x5 3,4,2", "# Time 2 blocksizes ..."]
    assert lines[2].startswith("# Device: cpu, ")
    first, second = (line for line in lines[1:] if not line.startswith("#"))
    assert re.match(r"OK 5 x 5 x 5 GFlop/s [\d.]+ GB/s [\d.]+ time_us .* predicted$", first)
    assert second.startswith("OK 3 x 4 x 2 GFlop/s ")
    assert lines[-1] == "# Done, found 0 errors."


def does_nothing(run, c):
    pass


def writes_nan(run, c):
    run()
    c[-1, -1, -1] = np.nan


def swaps_two_blocks(run, c):
    run()
    c[[0, 1]] = c[[1, 0]]


def swaps_two_elements(run, c):
    run()
    c[3, 0, [0, 1]] = c[3, 0, [1, 0]]


def rounds_to_single_precision(run, c):
    run()
    c[...] = c.astype(np.float32)


def fails_to_launch(run, c):
    raise DeviceError("no\nlaunch")


@pytest.mark.parametrize(
    "fault",
    [
        does_nothing,
        writes_nan,
        swaps_two_blocks,
        swaps_two_elements,
        rounds_to_single_precision,
        fails_to_launch,
    ],
)
def test_a_wrong_kernel_gets_no_speed_and_the_sweep_goes_on(timer, monkeypatch, tmp_path, fault):
    right = StackPlan.__call__

    def wrong_for_5x5(plan, a, b, c):
        return fault(lambda: right(plan, a, b, c), c) if c.shape[1] == 5 else right(plan, a, b, c)

    monkeypatch.setattr(StackPlan, "__call__", wrong_for_5x5)
    status, lines, _ = timer("5x5x5 3x4x2 --json out.json --csv out.csv")
    wrong, following = (line for line in lines[1:] if not line.startswith("#"))
    assert wrong.startswith("ERROR 5 x 5 x 5 ")
    assert "GFlop/s" not in wrong
    assert following.startswith("OK 3 x 4 x 2")
    assert (status, lines[-1]) == (1, "# Done, found 1 errors.")
    report = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    assert (report["results"][0]["ok"], report["results"][0]["gflops"]) == (False, None)
    assert next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))["gflops"] == ""


def test_a_stack_that_exhausts_the_memory_ends_only_its_own_case(timer, monkeypatch):
    def none_for_5x5(name, problem, *rest):
        if problem.triplet.m == 5:
            raise MemoryError
        return make_workload(name, problem, *rest)

    monkeypatch.setattr("smm._bench.trials.make_workload", none_for_5x5)
    status, lines, _ = timer("5x5x5 3x4x2")
    failed, following = (line for line in lines[1:] if not line.startswith("#"))
    assert (status, failed.split()[0], following.split()[0]) == (1, "ERROR", "OK")
    assert "memory" in failed


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_check_notices_one_lost_entry_in_the_longest_run(dtype):
    problem, rng = make_problem((3, 3, 80), dtype), np.random.default_rng(0)
    workload = make_workload("standard", problem)
    a, b, c = (
        rng.uniform(-1, 1, shape).astype(dtype)
        for shape in problem.array_shapes(workload.block_counts)
    )
    reference, (ia, ib, ic) = Reference(problem, [a, b, c], workload.runs, 1), workload.stack.T
    np.add.at(c, ic[:-1], a[ia[:-1]] @ b[ib[:-1]])
    assert not reference.judge(c).ok
    c[ic[-1]] += a[ia[-1]] @ b[ib[-1]]
    assert reference.judge(c).ok


def test_the_exit_status_stops_at_254(timer, monkeypatch, tmp_path):
    monkeypatch.setattr(StackPlan, "__call__", lambda *arguments: None)
    (tmp_path / "cases.csv").write_text("m,n,k\n" + "2,2,2\n" * 256)
    status, lines, _ = timer("--cases cases.csv")
    assert (status, lines[-1]) == (254, "# Done, found 256 errors.")


@pytest.mark.parametrize(
    "options",
    [
        *(f"--workload {name}" for name in WORKLOADS),
        "--entries 1 --baseline naive,blas",
        "--init integer --dtype float32 --op-a T --atomic",
        "--dtype complex128 --op-a C --op-b T --baseline naive,blas",
        "--dtype complex64 --layout dbcsr --baseline naive,blas",
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_option_gives_checked_results(request, timer, device, options):
    request.getfixturevalue(device)
    status, lines, _ = timer(f"5x7x3 {options} --device {device}")
    (line,) = (line for line in lines if line.startswith("OK 5 x 7 x 3"))
    baselines = re.findall(r"\| (\w+) [\d.]+ [\d.]+x", line)
    assert (status, baselines) == (0, ["naive", "blas"] if "baseline" in options else [])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_torch_baseline_is_checked_or_says_how_to_install_it(request, timer, device):
    request.getfixturevalue(device)
    options = f"--dtype complex128 --op-b C --baseline torch --device {device}"
    status, lines, message = timer(f"5x7x3 {options}")
    if importlib.util.find_spec("torch"):
        assert any(re.search(r"\| torch [\d.]+ [\d.]+x", line) for line in lines)
    else:
        assert (status, lines) == (255, [])
        assert "pip install torch" in message


def test_a_wrong_baseline_gets_no_ratio(timer, monkeypatch):
    monkeypatch.setattr("smm._bench.blas.Launch", lambda *_, **__: lambda queue: None)
    status, lines, _ = timer("5x7x3 --baseline blas")
    assert status == 0
    assert any("| blas max_error" in line for line in lines)
    assert not any("Ratio to blas" in line for line in lines)


def test_compare_prints_each_ratio_and_their_geometric_mean(timer, tmp_path):
    (tmp_path / "peer.csv").write_text("m,n,k,gflops\n5,5,5,0.5\n3,4,2,0.02\n9,9,9,1\n")
    _, lines, _ = timer("5x5x5 3x4x2 5x7x3 --compare peer.csv --json out.json")
    first, second, third = json.loads((tmp_path / "out.json").read_text())["results"]
    ratios = first["gflops"] / 0.5, second["gflops"] / 0.02
    assert [line.split()[-1] for line in lines if line.startswith("OK")] == [
        *(f"{ratio:.2f}x" for ratio in ratios),
        third["source"],
    ]
    assert f"geometric mean {(ratios[0] * ratios[1]) ** 0.5:.3f}" in lines[-2]


def test_speeds_follow_from_the_time(timer, tmp_path):
    timer("5x7x3 --dtype complex128 --json new/folder/out.json")
    (result,) = json.loads((tmp_path / "new/folder/out.json").read_text())["results"]
    nanoseconds = result["time_us"] * 1000
    assert result["gflops"] == pytest.approx(8 * 5 * 7 * 3 * 200 / nanoseconds)
    assert result["gbytes_per_second"] == pytest.approx(16 * (200 * 36 + 2 * 12 * 35) / nanoseconds)


def test_its_own_csv_serves_as_a_comparison_and_as_a_triplet_file(timer):
    timer("5x5x5 3x4x2 --csv before.csv")
    status, lines, _ = timer("--triplets before.csv --compare before.csv")
    assert status == 0
    assert "of 2, lowest" in lines[-2]


def test_cases_choose_their_own_settings(timer, tmp_path):
    (tmp_path / "cases.csv").write_text(
        "m,n,k,dtype,entries,trans_A,trans_B,tune\n5,7,3,float32,7,True,False,no\n5,7,3,,,0,,False\n"
    )
    _, lines, _ = timer("--cases cases.csv --json out.json")
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    keys = "dtype", "entries", "op_a", "op_b", "source"
    assert [[result[key] for key in keys] for result in results] == [
        ["float32", 7, "T", "N", "predicted"],
        ["float64", 200, "N", "N", "predicted"],
    ]
    assert any(line.endswith("(float32, TN, deterministic)") for line in lines)


def test_a_case_may_ask_to_be_tuned_first(timer, tmp_path):
    (tmp_path / "cases.csv").write_text("m,n,k,tune\n2,2,2,yes\n")
    _, lines, _ = timer("--cases cases.csv")
    assert [line.split()[-1] for line in lines if line.startswith("OK")] == ["autotuned"]


def test_the_plot_is_a_picture(timer, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "$\\peer$.csv").write_text("m,n,k,gflops\n5,5,5,0.5\n")
    status, _, _ = timer("5x5x5 3x4x2 --plot speeds.svg --compare '$\\peer$.csv'")
    assert status == 0
    assert "arithmetic limit" in (tmp_path / "speeds.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no triplets were chosen"),
        ("5x5", "not a triplet"),
        ("--sizes 5 13", '--sizes "5 13"'),
        ("pack", "first argument"),
        ("5x5x5 --json " + "x" * 300, "name too long"),
        ("5x5x8193", "1 to 8192"),
        ("autotuned.txt", "goes after --triplets"),
        ("--triplets missing.txt", "cannot read missing.txt"),
        ("--triplets bad.txt", "bad.txt, line 2"),
        ("--sizes '" + " ".join(map(str, range(1, 200))) + "'", "more than the limit"),
        ("5x5x5 --entries 0", "--entries"),
        ("5x5x5 --baseline mkl", "mkl"),
        ("5x5x5 --device tpu", "device is 'tpu'"),
        ("5x5x5 --layout dbcsr --op-a T", "no choice of transposes"),
        ("999x999x1 --workload distinct --entries 9999", "do not fit in 4 GB"),
        ("5x5x5 --plot speeds.doc", ".png"),
        ("5x5x5 --json bad.txt/out.json", "cannot write"),
        ("--triplets good.txt --csv good.txt", "named twice"),
        ("5x5x5 --frobnicate", "No such option"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_call_ends_with_255_and_a_message(timer, tmp_path, arguments, message):
    (tmp_path / "good.txt").write_text("5 5 5\n")
    (tmp_path / "bad.txt").write_text("5 5 5\n5 five 5\n")
    status, lines, complaint = timer(arguments)
    assert (status, lines) == (255, [])
    assert message in complaint


@pytest.mark.parametrize("direction", ["pack", "unpack"])
def test_the_tile_kernels(command, direction):
    options = "--device cpu --tile 4x8 --working-set 64KiB --padding 3 --repeat 1"
    status, lines, _ = command("timer", f"{direction} {options}")
    assert status == 0
    assert [line.split()[4:6] for line in lines if line.startswith("OK 4 x 8")] == [
        [dtype, variant]
        for dtype in ("float32", "int32")
        for variant in ("plain", "inner", "outer", "both")
    ]
    assert command("timer", f"{direction} --working-set 1TB")[0] == 255


def test_predicted_triplets_are_seeded_and_not_autotuned():
    sample = predicted_triplets(5000, seed=1)
    assert sample == predicted_triplets(5000, seed=1) != predicted_triplets(5000, seed=2)
    assert len(set(sample) - set(autotuned_triplets())) == 5000


@pytest.mark.parametrize("seed", range(3))
def test_the_standard_workload(seed):
    workload = make_workload("standard", make_problem((23, 23, 23)), seed=seed)
    *lengths, last = np.bincount(workload.stack[:, 2])
    assert (len(workload.stack), workload.block_counts) == (16_005, (10_000, 10_000, 1_000))
    assert (np.diff(workload.stack[:, 2]) >= 0).all()
    assert (min(lengths), max(lengths), len(lengths)) == (4, 27, 999)
    assert 450 < last < 600


def test_the_other_workloads():
    problem = make_problem((23, 23, 23))
    standard, large, shuffled, distinct = (make_workload(name, problem) for name in WORKLOADS)
    assert large.block_counts == (120_000, 120_000, 12_000)
    assert sorted(shuffled.stack.tolist()) == sorted(standard.stack.tolist())
    assert (np.diff(shuffled.stack[:, 2]) < 0).any()
    assert len(Runs(distinct.stack)) == 16_005


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("size", [1, 200, 4096])
def test_workloads_fit_in_4_gb_and_one_entry_is_a_plain_gemm(name, size):
    problem = make_problem((size,) * 3)
    assert sum(workload_size(name, problem, None)[1]) * size**2 * 8 <= MOST_BYTES
    assert workload_size(name, problem, 1) == (1, (1, 1, 1))


def test_its_own_csv_keeps_every_setting_as_cases_and_as_a_comparison(timer, tmp_path):
    (tmp_path / "cases.csv").write_text(
        "m,n,k,dtype,op_a,schedule,layout\n"
        "5,7,3,complex128,c,atomic,\n5,7,3,float32,T,,\n5,7,3,complex64,,,DBCSR\n"
    )
    timer("--cases cases.csv --csv first.csv --json first.json")
    _, lines, _ = timer("--cases first.csv --compare first.csv --json second.json")
    first, second = (
        json.loads((tmp_path / f"{name}.json").read_text())["results"]
        for name in ("first", "second")
    )
    assert [line.partition("(")[2] for line in lines if line.startswith("OK")] == [
        "complex128, CN, atomic)",
        "float32, TN, deterministic)",
        "complex64, DBCSR's layout, atomic)",
    ]
    assert [row["compare_gflops"] for row in second] == [row["gflops"] for row in first]


def test_a_comparison_with_other_settings_says_so(timer, tmp_path):
    (tmp_path / "single.csv").write_text("m,n,k,dtype,op_a,gflops\n5,5,5,float32,N,1\n")
    _, lines, _ = timer("5x5x5 --compare single.csv")
    assert "# Compare: the file's speeds are for dtype float32" in lines


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_sweep_that_is_stopped_saves_what_it_has(tmp_path, ending):
    arguments = ["5x5x5", "3x4x2", *QUICK.split(), "--csv", str(tmp_path / "out.csv")]
    process = start(f"""
        import signal
        from smm._commands import running, timer
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        running.Progress.advance = lambda *arguments: signal.raise_signal({int(ending)})
        timer.main({arguments!r})
    """)
    process.communicate()
    assert process.returncode == -ending
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("5,5,5,")


def test_a_reader_that_leaves_is_not_counted_as_an_error(tmp_path):
    arguments = ["5x5x5", "3x4x2", *QUICK.split(), "--csv", str(tmp_path / "out.csv")]
    process = start(f"""
        import os
        from smm._commands import running, timer
        reader, writer = os.pipe()
        os.close(reader)
        advance = running.Progress.advance
        running.Progress.advance = lambda *arguments: (os.dup2(writer, 1), advance(*arguments))
        timer.main({arguments!r})
    """)
    assert (process.communicate()[1], process.returncode) == ("", -signal.SIGPIPE)
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("5,5,5,")
