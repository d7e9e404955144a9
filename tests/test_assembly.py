"""Matrices are built from single blocks, changed and cut as their dense twins are."""

import numpy as np
import pytest
from cases import get, put, random_array, seeded
from hypothesis import given
from hypothesis import strategies as st
from matrices import FEW, assert_equals, axes, densities, dtypes, eye, mask_of, matrix, seeds

import smm
from smm import BlockMatrix
from smm._core.integers import stable_order, starts_of
from smm._sparse import gathering

counts = st.sampled_from([0, 1, 5, 40])


def listed(heights, widths, dtype, count, seed):
    """Return blocks in any order and with repeats, and their dense sum."""
    rng, tops, lefts = np.random.default_rng(seed), starts_of(heights), starts_of(widths)
    rows, cols = (rng.integers(len(x), size=count) for x in (heights, widths))
    blocks = [
        random_array(rng, (heights[i], widths[j]), dtype) for i, j in zip(rows, cols, strict=True)
    ]
    dense = np.zeros((tops[-1], lefts[-1]), dtype)
    for i, j, block in zip(rows, cols, blocks, strict=True):
        dense[tops[i] : tops[i + 1], lefts[j] : lefts[j + 1]] += block
    return rows, cols, blocks, dense


@seeded(10)
@given(axes.filter(len), axes.filter(len), dtypes, counts, seeds)
def test_listed_blocks_add_up(backend, pieces, monkeypatch, heights, widths, dtype, count, seed):
    monkeypatch.setattr(gathering, "_MOST_TERMS", 2 + seed % 2 * 30)
    rows, cols, blocks, dense = listed(heights, widths, dtype, count, seed)
    data = np.concatenate([np.empty(0, dtype), *blocks], axis=None)
    for form in blocks or data, data, put(backend, data):
        A = BlockMatrix.from_coo(heights, widths, rows, cols, form, device=backend.name)
        assert (A.dtype, A.nblocks) == (dtype, len(set(zip(rows, cols, strict=True))))
        assert_equals(A, dense, count)
    places = [(i, j) for i, j, _ in A.blocks()]
    assert places == sorted(set(zip(rows, cols, strict=True)))
    for i, j, block in A.blocks():
        np.testing.assert_array_equal(block, A.block(i, j), strict=True)
        assert not block.flags.writeable


@seeded(10)
@given(axes.filter(len), axes.filter(len), dtypes, densities, counts, seeds)
def test_blocks_are_replaced_or_added_to(backend, heights, widths, dtype, density, count, seed):
    A, a = matrix(backend, heights, widths, dtype, density, seed)
    *changes, new = listed(heights, widths, dtype, count, seed)
    for add, expected in (False, np.where(new != 0, new, a)), (True, a + new):
        found = A.with_blocks(*changes, add=add)
        assert found.dtype == dtype
        assert_equals(found, expected, count)
        np.testing.assert_array_equal(mask_of(found), mask_of(A) | (new != 0))
    np.testing.assert_array_equal(A.to_dense(), a)


def test_new_blocks_take_the_matrixs_dtype_and_hide_what_was_there(backend):
    A = BlockMatrix.identity([1, 2], dtype="complex64", device=backend.name) * np.nan
    found = A.with_blocks([1, 0], [1, 0], [[[1, 2], [3, 4]], put(backend, np.full((1, 1), 0.5))])
    expected = np.array([[0.5, 0, 0], [0, 1, 2], [0, 3, 4]], "complex64")
    np.testing.assert_array_equal(found.to_dense(), expected, strict=True)


def test_equal_blocks_may_come_in_one_array_which_is_not_kept(backend):
    blocks = np.arange(12.0).reshape(2, 2, 3)
    A = BlockMatrix.from_coo([2, 2], [3], [0, 1], [0, 0], blocks, device=backend.name)
    blocks[:] = 0
    assert_equals(A, np.arange(12.0).reshape(4, 3))


def test_a_block_that_repeats_very_often_is_summed_in_a_tree(emulated):
    zeros, before = np.zeros(count := 32**2 + 1, int), len(emulated.launched)
    A = BlockMatrix.from_coo([1], [1], zeros, zeros, emulated.upload(np.ones(count)))
    assert len(emulated.launched) - before == 3
    assert (A.device, A.block(0, 0)) == ("cuda:0", count)


@pytest.mark.parametrize(
    ("lines", "count"), [(1, 1), (1, 32), (1, 33), (3, 150), (3, 400), (2000, 300), (70_000, 300)]
)
def test_a_long_list_is_sorted_on_the_device_to_the_same_bits(backend, monkeypatch, lines, count):
    rng = np.random.default_rng(0)
    sizes, (rows, cols) = rng.integers(1, 4, lines), rng.integers(lines, size=(2, count))
    given = sizes, sizes, rows, cols, rng.normal(size=sizes[rows] @ sizes[cols])
    expected = BlockMatrix.from_coo(*given, device="cpu").to_blocks()
    monkeypatch.setattr(gathering, "_LEAST_SORTED_ON_GPU", 1)
    most_terms = np.unique(rows * lines + cols, return_counts=True)[1].max()
    if most_terms <= gathering._MOST_TERMS and not backend.is_host:
        monkeypatch.delattr(gathering, "_on_host")
    np.testing.assert_equal(BlockMatrix.from_coo(*given, device=backend.name).to_blocks(), expected)


@pytest.mark.parametrize("largest", [5, 2**53, 2**62])
def test_keys_of_any_size_are_sorted_stably(largest):
    keys = largest - np.random.default_rng(0).integers(5, size=1000)
    given, order = keys.copy(), np.argsort(keys, kind="stable")
    np.testing.assert_array_equal(stable_order(keys), order)
    np.testing.assert_array_equal(stable_order(keys, sorts=True), order)
    np.testing.assert_array_equal(keys, given[order])


def choices(count):
    lists = st.lists(st.integers(0, count - 1), max_size=9) if count else st.just([])
    masks = st.lists(st.booleans(), min_size=count, max_size=count)
    return lists | st.slices(count) | masks


@seeded(25)
@given(axes, axes, dtypes, densities, seeds, st.data())
def test_any_submatrix(backend, heights, widths, dtype, density, seed, draws):
    A, a = matrix(backend, heights, widths, dtype, density, seed)
    picks, lines = [draws.draw(choices(len(sizes))) for sizes in (heights, widths)], []
    found = A.submatrix(*picks)
    for sizes, pick, new in zip(
        (heights, widths), picks, (found.row_sizes, found.col_sizes), strict=True
    ):
        numbers, starts = np.arange(len(sizes))[pick], starts_of(sizes)
        lines.append([line for i in numbers for line in range(starts[i], starts[i + 1])])
        assert new.tolist() == [sizes[i] for i in numbers]
    np.testing.assert_array_equal(found.to_dense(), a[np.ix_(*lines)], strict=True)
    np.testing.assert_array_equal(mask_of(found), mask_of(A)[np.ix_(*lines)])


def test_a_submatrix_of_many_columns_may_permute_and_repeat_them(backend):
    rng, ones = np.random.default_rng(0), np.ones(3000, int)
    A, a = matrix(backend, ones[:4], ones, density=0.3)
    rows, cols = [3, 0, 3], rng.integers(3000, size=5000)
    np.testing.assert_array_equal(A.submatrix(rows, cols).to_dense(), a[np.ix_(rows, cols)])


def test_a_submatrix_may_scatter_and_repeat_many_short_rows():
    rng, count = np.random.default_rng(0), 8000
    rows, cols, *picks = (rng.integers(count, size=x * count) for x in (3, 3, 1, 2))
    ones = np.ones(count, int)
    A = BlockMatrix.from_coo(ones, ones, rows, cols, rng.random(3 * count), device="cpu")
    expected = A.to_scipy().tocsr()[picks[0]][:, picks[1]]
    found = A.submatrix(*picks)
    assert found.nblocks == expected.nnz
    assert (found.to_scipy() != expected).nnz == 0


def test_a_submatrix_is_refused_only_if_it_really_has_too_many_blocks():
    repeats = np.zeros(47_000, int)
    with pytest.raises(ValueError, match="at least 2,209,000,000 blocks"):
        eye(1, 1).submatrix(repeats, repeats)
    assert eye(1, 1).submatrix(repeats, repeats + 1).nblocks == 0


@pytest.mark.parametrize("density", [0, 0.5])
def test_to_blocks_fills_the_front_of_an_array_on_either_side(backend, density):
    A, _ = matrix(backend, FEW, FEW, "complex64", density)
    data = A.to_blocks()[4]
    on_host, beside = np.full(2000, 7, A.dtype), put(backend, np.full(2000, 7, A.dtype))
    fronts = A.to_blocks(on_host)[4], get(backend, A.to_blocks(out=beside)[4])
    assert fronts[0].base is on_host
    for front, whole in zip(fronts, (on_host, get(backend, beside)), strict=True):
        np.testing.assert_array_equal(front, data, strict=True)
        np.testing.assert_array_equal(whole, [*data, *[7] * (2000 - len(data))])


@pytest.mark.parametrize("count", [10**3, 10**6])
def test_a_dense_matrix_that_cannot_fit_is_refused_in_the_users_terms(count):
    A = BlockMatrix.from_coo(sizes := np.full(count, 8000), sizes, [], [], [], device="cpu")
    with pytest.raises(MemoryError, match=rf"shape \({8000 * count}, .* GB; use to_scipy"):
        A.to_dense()


def coo(rows=(0, 1), cols=(1, 0), blocks=None):
    blocks = [np.ones((1, 2)), np.ones((2, 1))] if blocks is None else blocks
    return BlockMatrix.from_coo([1, 2], [1, 2], rows, cols, blocks, device="cpu")


def into_its_own_data():
    return eye(2).with_data(data := np.ones(4), copy=False).to_blocks(data)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: coo(rows=[0, 2]), IndexError, r"rows\[1\] is 2, but there are 2 block rows"),
        (lambda: coo(cols=[-1, 0]), IndexError, r"cols\[0\] is -1"),
        (lambda: coo(cols=[1]), ValueError, "rows has 2 values, but cols has 1"),
        (lambda: coo(rows=[0.0, 1]), TypeError, "must hold integers"),
        (lambda: coo(rows=[1, 0], cols=[0, 1]), ValueError, r"\(1, 2\), but the block \(1, 0\)"),
        (lambda: coo(blocks=[np.ones((1, 2))]), ValueError, "but blocks has 1"),
        (lambda: coo(blocks=[np.ones((1, 2)), np.ones(2)]), ValueError, r"\[1\] has shape \(2,\)"),
        (lambda: coo(blocks=[np.ones((1, 2)), [["a"], ["b"]]]), TypeError, r"dtype of blocks\[1\]"),
        (lambda: coo(blocks=np.ones(5)), ValueError, "have 4 elements"),
        (lambda: coo(blocks=iter([])), TypeError, r"list\(blocks\)"),
        (lambda: eye(1).with_blocks(0, 0, [1.0]), ValueError, "flat list of integers"),
        (lambda: eye(1).with_blocks([0], [0], [1j]), TypeError, "astype"),
        (lambda: eye(1).with_blocks([0], [0], [1.0], add="no"), TypeError, "True or False"),
        (lambda: eye(1, 2).submatrix([2], [0]), IndexError, r"block_rows\[0\] is 2"),
        (lambda: eye(1, 2).submatrix([0], [True]), ValueError, "all 2 block columns"),
        (lambda: eye(1, 2).submatrix(slice(0.5), [0]), ValueError, "block_rows is slice"),
        (lambda: eye(1).submatrix([0] * 47_000, [0] * 47_000), ValueError, "above the limit"),
        (lambda: eye(2).to_blocks(np.ones(3)), ValueError, "at least 4 elements"),
        (lambda: eye(2).to_blocks(np.ones((4, 4))), ValueError, "flat array"),
        (lambda: eye(2).to_blocks(np.ones(4, "float32")), TypeError, "one dtype"),
        (lambda: eye(2).to_blocks(eye(2).data), ValueError, "read-only"),
        (into_its_own_data, ValueError, "shares memory with the matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, smm.SmmError)
