"""What the first release stored still opens whole. Never write the files in data/ anew."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np

import smm
from smm._bench.inputs.files import read_speeds
from smm._codegen.targets import cpu_target
from smm._stacks.kernels.catalogue import to_settings
from smm._stacks.selection.choice import choose_kernel
from smm._stacks.selection.tables import read_table

DATA = Path(__file__).parent / "data"
DENSE = np.array([[0, 0, 0], [1, 2, 5], [3, 4, 6]]) + 0.5j * np.array([[0, 0, 1], [1] * 3, [1] * 3])


def test_a_saved_and_a_pickled_matrix_open():
    saved = smm.BlockMatrix.load(DATA / "matrix-format-1.npz", device="cpu")
    for A in (saved, pickle.loads((DATA / "matrix-1.pickle").read_bytes())):
        assert (A.row_sizes.tolist(), A.col_sizes.tolist(), A.nblocks) == ([1, 2], [2, 1], 3)
        np.testing.assert_array_equal(A.to_dense(), DENSE, strict=True)


def test_every_entry_of_a_users_table_applies(tables):
    tables.mkdir()
    table = read_table(Path(shutil.copy(DATA / "tuning-table-1.jsonl", tables)))
    assert len(table.entries) == 2
    for problem, tuned in table.entries.items():
        kernel, source = choose_kernel(problem, cpu_target("native", "__AVX512F__"), table.device)
        assert (to_settings(kernel.parameters), source) == (tuned.settings, "autotuned")


def test_the_timers_results_serve_as_a_comparison():
    results = json.loads((DATA / "timer-results-1.json").read_text())["results"]
    speeds = [(*each.triplet, each.gflops) for each in read_speeds(DATA / "timer-results-1.csv")]
    assert speeds == [(row["m"], row["n"], row["k"], row["gflops"]) for row in results]
    assert len(speeds) == 2


def test_a_manifest_is_extended_and_its_launch_keys_stay(command, tmp_path):
    released = json.loads((DATA / "manifest-1.json").read_text())["kernels"]
    shutil.copy(DATA / "manifest-1.json", tmp_path / "manifest.json")
    for kernel in released:
        (tmp_path / kernel["file"]).touch()
    assert command("generate", "6x6x6 --out .")[0] == 0
    *kept, added = json.loads((tmp_path / "manifest.json").read_text())["kernels"]
    assert kept == released
    assert added["launch"].keys() == released[0]["launch"].keys()
