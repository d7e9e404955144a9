"""Tuning tables keep what users stored, and the predictor fills the gaps between their entries."""

import json
import platform
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import smm
from smm._bench.inputs.files import autotuned_triplets
from smm._codegen.targets import cpu_target, gpu_target
from smm._core.checks import DTYPES
from smm._devices import cpu
from smm._stacks.kernels.catalogue import all_guesses, by_rule, from_settings, to_settings
from smm._stacks.problem import Triplet, dbcsr_problem, make_problem
from smm._stacks.selection.choice import choose_kernel
from smm._stacks.selection.tables import (
    SHIPPED_DIRECTORY,
    Table,
    Tuned,
    add_to_table,
    read_table,
    user_table,
)

SM_90, H100 = gpu_target("cuda", "sm_90"), "NVIDIA H100 80GB HBM3"
PROBLEM = make_problem((90, 7, 11))
SETTINGS = {
    "family": "direct",
    "chunk": 3,
    "engine": "fma",
    "rows": 16,
    "columns": 8,
    "depth": 12,
    "batch": 2,
    "slices": 1,
    "warps": 2,
}

# A table as format version 1 was released. Every later release must open it whole.
HEADER = '{"format": "smm-tuning-table", "version": 1, "device": "Card", "arch": "sm_90"}\n'
ENTRY = (
    '{"m": 90, "n": 7, "k": 11, "dtype": "float64", "op_a": "N", "op_b": "N", "schedule": '
    f'"deterministic", "kernel": {json.dumps(SETTINGS)}, "gflops": 12.5, "toolchain": "nvcc 13", '
    '"finished": true}\n'
)


@pytest.fixture
def table(tables):
    tables.mkdir()
    (tables / "card.jsonl").write_text(HEADER + ENTRY)
    return tables / "card.jsonl"


def chosen(problem=PROBLEM, device="Card", target=SM_90):
    kernel, source = choose_kernel(problem, target, device)
    return to_settings(kernel.parameters), source


def test_version_1_opens_whole_and_is_written_back_alike(table):
    assert read_table(table).entries == {PROBLEM: Tuned(SETTINGS, 12.5, "nvcc 13")}
    add_to_table(table, Table("Card", "sm_90", {}))
    assert table.read_text() == HEADER + ENTRY


def test_a_table_survives_an_editor(table):
    table.write_bytes(f"\ufeff{HEADER}\n{ENTRY}  \n".replace("\n", "\r\n").encode())
    assert chosen() == (SETTINGS, "autotuned")


def test_entries_are_keyed_by_device_dtype_ops_and_schedule(table):
    assert chosen() == (SETTINGS, "autotuned")
    assert chosen(device="Another card")[1] == "predicted"
    for change in ({"dtype": "float32"}, {"op_b": "T"}, {"deterministic": False}):
        assert chosen(make_problem(PROBLEM.triplet, **change))[1] == "predicted"


def test_the_users_entry_goes_before_the_shipped_one(tables):
    problem = make_problem((23, 23, 23))
    assert chosen(problem, H100)[1] == "autotuned"
    add_to_table(tables / "mine.jsonl", Table(H100, "sm_90", {problem: Tuned(SETTINGS, 1, "")}))
    assert chosen(problem, H100) == (SETTINGS, "autotuned")


def test_dbcsrs_layout_uses_the_entry_of_the_problem_that_it_is_computed_as(tables):
    native = make_problem((7, 90, 11), op_a="T", deterministic=False)
    add_to_table(tables / "mine.jsonl", Table("Card", "sm_90", {native: Tuned(SETTINGS, 1, "")}))
    assert chosen(dbcsr_problem(Triplet(90, 7, 11), "float64")) == (SETTINGS, "autotuned")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"direct"', '"retired"'),
        ('"chunk": 3', '"chunk": 7'),
        ('"chunk": 3', '"chunks": 3'),
        ('"fma"', '"fma; #error"'),
        ('"rows": 16', '"rows": [16]'),
    ],
)
def test_a_retired_kernel_still_loads_and_is_kept_while_the_predictor_takes_over(table, old, new):
    table.write_text(HEADER + ENTRY.replace(old, new))
    assert chosen()[1] == "predicted"
    add_to_table(table, Table("Card", "sm_90", {make_problem((1, 1, 1)): Tuned(SETTINGS, 1, "")}))
    assert ENTRY.replace(old, new) in table.read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged at line 1"),
        ("[]", "damaged at line 1"),
        (ENTRY, "not the header"),
        (HEADER + ENTRY[:50], "damaged at line 2"),
        (HEADER + ENTRY + ENTRY.replace('"k": 11, ', ""), "line 3: 'k' is missing"),
        (HEADER + ENTRY.replace("90", "0", 1), "line 2: m is 0"),
        (HEADER + ENTRY.replace("12.5", "NaN"), "line 2: gflops"),
        (HEADER.replace(": 1,", ": 2,") + ENTRY, "version 2.*upgrade smm"),
    ],
    ids=range(8),
)
def test_a_table_that_cannot_be_read_is_named_and_never_overwritten(table, text, message):
    table.write_text(text)
    for use in (chosen, lambda: add_to_table(table, Table("Card", "sm_90", {}))):
        with pytest.raises(smm.SmmError, match=f"card.jsonl.*{message}"):
            use()
    assert table.read_text() == text


def test_a_table_holds_one_device(table):
    with pytest.raises(ValueError, match="is the table for Card, not Other"):
        add_to_table(table, Table("Other", "sm_90", {}))


def add_twenty(path, m):
    for k in range(1, 21):
        add_to_table(path, Table("Card", "sm_90", {make_problem((m, 1, k)): Tuned({}, 1, "")}))


def test_tuners_at_once_lose_no_entries(table):
    with ProcessPoolExecutor(4, get_context("spawn")) as processes:
        list(processes.map(add_twenty, [table] * 4, range(1, 5)))
    assert len(read_table(table).entries) == 1 + 4 * 20


def test_the_shipped_table_has_every_autotuned_triplet_and_no_retired_kernel():
    (entries,) = (read_table(path).entries for path in SHIPPED_DIRECTORY.glob("*h100*"))
    assert all(from_settings(tuned.settings, problem, SM_90) for problem, tuned in entries.items())
    for deterministic in (True, False):
        assert {make_problem(t, deterministic=deterministic) for t in autotuned_triplets()} <= set(
            entries
        )


def test_a_prediction_borrows_from_a_near_entry_but_not_from_a_far_one(table):
    target = gpu_target("cuda", "sm_80")
    assert chosen(make_problem((91, 6, 10)), target=target) == (SETTINGS, "predicted")
    far = make_problem((8, 300, 300))
    assert choose_kernel(far, target, "Card").kernel == by_rule(far, target)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "target",
    [SM_90, gpu_target("cuda", "sm_75"), gpu_target("hip", "gfx90a"), cpu_target("x86-64", "")],
    ids=lambda target: target.arch,
)
def test_a_device_in_no_table_gets_predictions_that_fit(target, dtype):
    for triplet in [(1, 1, 1), (23, 23, 23), (80, 80, 80), (3, 200, 8192), (8192, 8192, 8192)]:
        kernel, source = choose_kernel(make_problem(triplet, dtype), target, "Unknown card")
        assert (kernel.target, kernel.problem.triplet, source) == (target, triplet, "predicted")


def test_a_link_to_a_missing_table_is_named(table):
    table.with_name("gone.jsonl").symlink_to("nowhere")
    with pytest.raises(smm.SmmError, match=r"gone\.jsonl"):
        chosen()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_where_float64_is_slow_the_rules_spare_the_padding_of_tensor_cores(arch, dtype):
    target, is_slow = gpu_target("cuda", arch), arch in ("sm_86", "sm_89", "sm_120")
    padded = [(side,) * 3 for side in (4, 5, 6, 9, 10, 11, 12, 13)] + [(8, 8, 1), (96, 96, 2)]
    for triplet in [*padded, (7, 7, 7), (8, 8, 8), (16, 16, 16), (96, 96, 96)]:
        problem = make_problem(triplet, dtype)
        engines = [kernel.parameters.engine for kernel in all_guesses(problem, target)]
        assert engines[0] == ("fma" if is_slow and triplet in padded else "mma")
        assert set(engines) == ({"fma", "mma"} if is_slow else {"mma"})


def test_each_arm_model_has_a_table_that_goes_before_the_one_for_all(tables, tmp_path, monkeypatch):
    def become(*parts):
        core = "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: {}\n\n"
        (tmp_path / "cpuinfo").write_text("".join(map(core.format, parts)))
        cpu.processor_names.cache_clear()
        return cpu.processor_model()

    def store(device, path, depth):
        settings = to_settings(by_rule(PROBLEM, target).parameters) | {"depth": depth}
        add_to_table(path, Table(device, "native", {PROBLEM: Tuned(settings, 1, "cc")}))

    def depth_on(*parts):
        settings, source = chosen(device=become(*parts), target=target)
        assert source == "autotuned"
        return settings["depth"]

    target, shared = cpu_target("native", "__aarch64__"), user_table("aarch64")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(cpu, "_CPU_INFO", tmp_path / "cpuinfo")
    try:
        assert become("0xd0b", "0xd05", "0xd0b") == "aarch64 0x41:0xd05 0x41:0xd0b"
        store("aarch64", shared, 64)
        store(model := become("0xd0c"), user_table(model), 128)
        assert (depth_on("0xd0c"), depth_on("0xd40")) == (128, 64)
        store(become("0xd0c"), shared, 256)  # As `smm-tune --table` does.
        assert (depth_on("0xd0c"), depth_on("0xd40")) == (128, 256)
    finally:
        cpu.processor_names.cache_clear()
