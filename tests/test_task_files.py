"""The timer's files of tasks and of contractions are read rightly, or refused with the cause."""

import re
from pathlib import Path

import numpy as np
import pytest

import smm
from smm._bench.inputs.contractions import read_contraction
from smm._bench.inputs.tasks import read_tasks

TASKS = np.array([(2, 3, 4, 0, 0, 0), (2, 3, 1, 8, 12, 0), (1, 1, 1, 0, 0, 6)])
CONTRACTION = {
    "subscripts": "ab,bc->ac",
    "sizes_a": [2, 3],
    "sizes_b": [4, 5],
    "sizes_c": [6],
    "coords_a": [[0, 0], [0, 1], [1, 1]],
    "coords_b": [[1, 0], [0, 0]],
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_refused(name, message):
    with pytest.raises(smm.SmmError, match=f"{name}.*{re.escape(message)}"):
        read_tasks(Path(name))


@pytest.mark.parametrize("dtype", ["i1", "u2", ">i4", "i8", "u8"])
@pytest.mark.parametrize("order", "CF")
def test_tasks_may_be_any_integers_in_any_order(dtype, order):
    np.save("t.npy", TASKS.astype(dtype, order=order))
    found = read_tasks(Path("t.npy"))
    assert (found.tasks.tolist(), found.lengths) == (TASKS.tolist(), [10, 15, 7])


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (TASKS.T, "shape (6, 3)"),
        (TASKS[0], "shape (6,)"),
        (7, "shape ()"),
        (TASKS * 1.0, "dtype float64"),
        (TASKS.astype(object), "not an .npy file of integers"),
        (TASKS[:0], "nothing to time"),
        ([(0, 3, 3, 0, 0, 0)], "nothing to time"),
        (TASKS - 1, "tasks[0, 3] is -1"),
        (np.full((1, 6), 2**64 - 1, np.uint64), "tasks[0, 0] is 18446744073709551615"),
        ([(2**20, 1, 2**20, 0, 0, 0)], "a would have 1,099,511,627,776 elements"),
        ([*TASKS, (1, 2, 1, 0, 0, 4)], "overlaps that of tasks[3]"),
        ([*TASKS, (3, 2, 1, 0, 0, 0)], "overlaps that of tasks[3]"),
    ],
)
def test_bad_tasks_are_refused(tasks, message):
    np.save("t.npy", tasks)
    assert_refused("t.npy", message)


@pytest.mark.parametrize("name", ["t.npy", "t.npz"])
def test_a_file_that_is_cut_short_or_holds_text_is_refused(name):
    np.save("t.npy", TASKS)
    np.savez("t.npz", **CONTRACTION)
    whole = Path(name).read_bytes()
    for content in (b"", b"2 3 4 0 0 0\n", whole[:40], whole[:-8]):
        Path(name).write_bytes(content)
        assert_refused(name, "cut short, damaged or not an .np")


@pytest.mark.parametrize("subscripts", ["ab,bc->ac", " ab, bc -> ca", b"ab,bc->ac", ["ab,bc->ac"]])
def test_a_contraction_has_a_task_for_each_pair_of_blocks_that_meet(subscripts):
    np.savez_compressed("c.npz", **CONTRACTION | {"subscripts": subscripts})
    expected = [[2, 6, 4, 0, 30, 0], [2, 6, 5, 8, 0, 0], [3, 6, 5, 18, 0, 12]]
    assert read_tasks(Path("c.npz")).tasks.tolist() == expected


@pytest.mark.parametrize("subscripts", ["uadv,vdb->uab", "ws,awt->sat", "a,b->ab", "ab,ba->"])
def test_the_fused_tasks_give_the_elements_of_einsum(subscripts):
    rng, (modes_a, modes_b, modes_c) = np.random.default_rng(0), re.split(",|->", subscripts)
    sizes = {mode: rng.permutation([0, 1, 2, 3]) for mode in modes_a + modes_b}
    summed = [mode for mode in modes_a if mode in modes_b]
    arrays, dense, flat = {f"sizes_{mode}": each for mode, each in sizes.items()}, [], []
    for name, modes in ("a", modes_a), ("b", modes_b):
        coords = rng.permutation(np.argwhere(rng.random([4] * len(modes)) < 0.8))
        free = [mode for mode in modes if mode not in summed]
        axes = [modes.index(mode) for mode in (free + summed if name == "a" else summed + free)]
        tensor, blocks = np.zeros([6] * len(modes)), []
        for row in coords:
            spans = zip(map(sizes.get, modes), row, strict=True)
            block = tensor[tuple(slice(x[:i].sum(), x[: i + 1].sum()) for x, i in spans)]
            block[...] = rng.integers(1, 1000, block.shape)
            blocks.append(block.transpose(axes).ravel())
        arrays[f"coords_{name}"] = coords
        dense.append(tensor)
        flat.append(np.concatenate(blocks))
    np.savez("c.npz", subscripts=subscripts, **arrays)
    assert read_contraction(Path("c.npz")).modes_c == modes_c

    found, (a, b) = read_tasks(Path("c.npz")), flat
    c = np.zeros(found.lengths[2])
    for m, n, k, in_a, in_b, in_c in found.tasks:
        product = a[in_a:][: m * k].reshape(m, k) @ b[in_b:][: k * n].reshape(k, n)
        c[in_c:][: m * n] += product.ravel()
    expected = np.einsum(subscripts, *dense).ravel()
    assert sorted(c[c != 0]) == sorted(expected[expected != 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes_c": None}, "has no 'sizes_c'"),
        ({"subscripts": 3}, "not a string"),
        ({"subscripts": "ab,bc"}, "write one string"),
        ({"subscripts": "aa,bc->ac"}, "only once"),
        ({"subscripts": "ab,bc->az"}, "neither tensor has z"),
        ({"subscripts": "ab,bc->a"}, "mode c cannot be fused"),
        ({"sizes_a": [2, -3]}, "sizes_a[1] is -3"),
        ({"sizes_a": [2.5, 3]}, "dtype float64"),
        ({"sizes_c": 6}, "flat list"),
        ({"sizes_a": [2**30] * 2, "sizes_b": [2**30] * 2}, "a would have"),
        ({"sizes_a": [2**20] * 2, "sizes_c": [2**20]}, "c would have"),
        ({"coords_a": [[0, 0, 0]]}, "must be (blocks, 2)"),
        ({"coords_b": [[1, 1]]}, "coords_b[0, 1] is 1, but sizes_c has 1"),
        ({"coords_b": [[1, 0], [1, 0]]}, "[1, 0] more than once"),
        ({"coords_b": np.empty((0, 2), int)}, "nothing to time"),
        ({"coords_a": [[0, 0]], "coords_b": [[1, 0]]}, "nothing to time"),
    ],
)
def test_a_bad_contraction_is_refused(changes, message):
    np.savez("c.npz", **{key: x for key, x in (CONTRACTION | changes).items() if x is not None})
    assert_refused("c.npz", message)
