"""smm-timer matmul gives only right products a time."""

import json

import numpy as np
import pytest

import smm
from smm._bench import products
from smm._bench.patterns import GENERATED, generate_pattern

QUICK = "matmul --device cpu --rows 30 --block-sizes 3,10 --repeat 1"
PATTERN = {"block_sizes": [2, 3], "indptr": [0, 2, 3], "indices": [1, 0, 1], "norms": [1, 2, 0.5]}


@pytest.mark.parametrize("options", ["", "molecule --eps 1e-3", "scattered --dtype complex64"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generated_patterns_and_baselines(request, command, tmp_path, device, options):
    request.getfixturevalue(device)
    arguments = f"{QUICK} {options} --device {device} --baseline scipy,dense --json out.json"
    status, lines, _ = command("timer", arguments)
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (status, lines[-1]) == (0, "# Done, found 0 errors.")
    assert all(
        result[f"{key}_ms"] > 0 for key in ("planned", "symbolic", "whole", "scipy", "dense")
    )


def test_a_pattern_file_is_counted_rightly_and_its_name_stays_text(command, tmp_path):
    np.savez(tmp_path / "=1+1.npz", **PATTERN)
    assert command("timer", f"{QUICK} =1+1.npz --json out.json --csv out.csv")[0] == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    terms = 2 * 2 * 2 + 2 * 2 * 3 + 2 * 3 * 3 + 3 * 3 * 3
    assert result["products"] == 4
    assert result["gflops"] == pytest.approx(2 * terms / result["planned_ms"] / 1e6)
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("'=1+1.npz,")


def test_products_that_underflow_are_no_error(command, tmp_path):
    np.savez(tmp_path / "faint.npz", **PATTERN | {"norms": [1e-25] * 3})
    assert command("timer", f"{QUICK} faint.npz --dtype float32")[0] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"indices": [1, 0, 2]}, "is 2"), ({"indptr": [0, 3]}, "need 3"), ({"norms": [1]}, "norms")],
)
def test_a_bad_pattern_file_is_a_wrong_call(command, tmp_path, changes, message):
    np.savez(tmp_path / "bad.npz", **PATTERN | changes)
    status, _, complaint = command("timer", f"{QUICK} bad.npz")
    assert status == 255
    assert "bad.npz" in complaint
    assert message in complaint


@pytest.mark.parametrize("row", range(0, 30, 5))
def test_two_swapped_elements_in_any_row_are_noticed(command, monkeypatch, row):
    def swapping(a, b, eps):
        dense, start = (a @ b).to_dense(), a.row_sizes[:row].sum()
        dense[start, [start, start + 1]] = dense[start, [start + 1, start]]
        return smm.BlockMatrix.from_dense(dense, a.row_sizes, device="cpu")

    monkeypatch.setattr(products, "matmul", swapping)
    status, lines, _ = command("timer", QUICK)
    assert status == 1
    assert lines[-2].startswith("ERROR solid max_error")


@pytest.mark.parametrize("kind", GENERATED)
def test_generated_patterns_have_about_100_blocks_a_row_with_their_norms(kind):
    pattern = generate_pattern(kind, 1000, (2, 3), seed=0)
    assert 80 < len(pattern.indices) / 1000 < 130
    A = smm.BlockMatrix.from_blocks(*pattern.filled("complex128", 0), device="cpu")
    np.testing.assert_allclose(A.block_norms(), pattern.norms)
