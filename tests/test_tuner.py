"""smm-tune saves only kernels that are right and clearly faster, and can be resumed."""

import dataclasses
import math
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import smm
from smm._autotune.search import Search
from smm._bench.trials import Trial
from smm._codegen.targets import gpu_target
from smm._devices.device import Timing
from smm._stacks.kernels.catalogue import all_guesses, by_rule, to_settings
from smm._stacks.problem import make_problem
from smm._stacks.runs import Runs
from smm._stacks.selection.tables import read_table, user_table

PROBLEM = make_problem((2, 3, 4))


@pytest.fixture
def tune(command):
    return lambda arguments: command("tune", f"--device cpu --entries 100 {arguments}")


@pytest.fixture
def saved(cpu):
    return lambda: read_table(user_table(cpu.model)).entries


@pytest.fixture
def stopwatch(cpu, monkeypatch):
    """Replaces the clock: `seconds` gives each kernel's time, and `drops` which ones are wrong."""
    rig = SimpleNamespace(seconds=lambda parameters: 1.0, drops=lambda parameters: False)
    planned = Trial.planned

    def rigged(trial, choice, runs=None):
        parameters, entries = choice.kernel.parameters, trial.workload.runs.entries
        contender = planned(trial, choice, Runs(entries[:-1]) if rig.drops(parameters) else runs)
        contender.call.parameters = parameters
        return contender

    def time(call, repeat):
        return Timing(rig.seconds(call.parameters), 0)

    monkeypatch.setattr(Trial, "planned", rigged)
    monkeypatch.setattr(cpu, "time", time)
    return rig


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_library_uses_a_new_table_at_once(request, tune, device):
    backend = request.getfixturevalue(device)
    arrays = np.ones((1, 2, 4)), np.ones((1, 4, 3)), np.ones((1, 2, 3))

    def info():
        return smm.plan_stack(*arrays, [(0, 0, 0)] * 16, device=device).info

    assert info().source == "predicted"
    status, lines, _ = tune(f"2x3x4 --device {device}")
    assert (status, lines[2].split()[0]) == (0, "TUNED")
    table = read_table(user_table(backend.model))
    assert (table.device, table.entries[PROBLEM].toolchain) == (
        backend.model,
        backend.compiler.version,
    )
    assert (info().source, info().parameters) == ("autotuned", table.entries[PROBLEM].settings)


def test_a_fast_kernel_that_drops_the_last_entry_is_rejected(tune, stopwatch, saved):
    stopwatch.drops = lambda parameters: parameters.unroll == 2
    stopwatch.seconds = lambda parameters: 0.1 if parameters.unroll == 2 else 1.0
    status, lines, _ = tune("2x3x4")
    assert status == 0
    assert any("Rejected" in line and "unroll=2" in line for line in lines)
    assert saved()[PROBLEM].settings["unroll"] != 2


def test_nothing_is_saved_if_every_kernel_is_wrong(tune, stopwatch, cpu):
    stopwatch.drops = lambda parameters: True
    status, lines, _ = tune("2x3x4")
    assert status == 1
    assert "FAILED 2 x 3 x 4: no kernel gave the right answer" in lines
    assert not user_table(cpu.model).exists()


@pytest.mark.parametrize(("seconds", "unroll"), [(0.99, 4), (0.9, 2)])
def test_a_challenger_needs_a_margin(tune, stopwatch, saved, seconds, unroll):
    stopwatch.seconds = lambda parameters: seconds if parameters.unroll == 2 else 1.0
    tune("2x3x4")
    assert saved()[PROBLEM].settings["unroll"] == unroll


def test_a_spent_budget_keeps_what_was_found_and_the_next_run_goes_on(
    tune, stopwatch, saved, monkeypatch
):
    timed = []
    stopwatch.seconds = lambda parameters: timed.append(parameters) or 1.0
    with monkeypatch.context() as patch:  # Each timing takes a second.
        patch.setattr("time.monotonic", lambda: len(timed))
        _, lines, _ = tune("2x3x4 --budget 7")
    assert "1 to go" in lines[-1]
    assert not saved()[PROBLEM].finished

    assert "# Tune 1 blocksizes (0 are in the table)" in tune("2x3x4")[1]
    assert saved()[PROBLEM].finished
    assert "# Tune 0 blocksizes (1 are in the table)" in tune("2x3x4")[1]
    assert "without --again" in tune("2x3x4 --again --budget 1e-9")[1][-1]
    assert "# Tune 1 blocksizes (0 are in the table)" in tune("2x3x4")[1]


def test_an_interrupt_keeps_what_was_found(tune, stopwatch, saved, monkeypatch):
    def seconds(parameters):
        if parameters.unroll == 2:
            raise KeyboardInterrupt
        return 1.0

    stopwatch.seconds, signals = seconds, []
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    monkeypatch.setattr("signal.raise_signal", lambda number: sys.exit(signals.append(number)))
    tune("2x3x4")
    assert signals == [signal.SIGINT]
    assert not saved()[PROBLEM].finished


def test_a_damaged_table_is_named_and_left_alone(tune, tmp_path):
    (tmp_path / "mine.jsonl").write_text("{half a header")
    status, _, message = tune("2x3x4 --table mine.jsonl")
    assert status == 255
    assert "mine.jsonl is damaged at line 1" in message
    assert (tmp_path / "mine.jsonl").read_text() == "{half a header"


def test_the_search_climbs_to_a_best_that_no_guess_has():
    problem, target = make_problem((23, 23, 23), deterministic=False), gpu_target("cuda", "sm_90")
    best = dataclasses.replace(by_rule(problem, target).parameters, chunk=24, warps=16, rows=16)

    def measure(kernel, to_beat):
        if kernel.parameters.family != best.family:
            return 100.0
        pairs = zip(*(to_settings(p).values() for p in (kernel.parameters, best)), strict=True)
        return 10 + sum(abs(math.log2(x / y)) for x, y in pairs if isinstance(x, int))

    search = Search(
        all_guesses(problem, target), SimpleNamespace(measure=measure, is_right=lambda kernel: True)
    )
    while kernels := search.next_generation():
        search.measure_generation(kernels)
    assert search.best.parameters == best
