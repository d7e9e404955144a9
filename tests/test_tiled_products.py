"""Products in tiles agree with dense NumPy, and with the same products block by block."""

import logging
import re
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cases import compiler_or_skip, get, seeded
from emulator import EmulatedDevice, KernelFault
from hypothesis import given
from hypothesis import strategies as st
from matrices import assert_equals, blocky, matrix, norms_of

import smm
from smm import BlockMatrix
from smm._bench.patterns import generate_pattern
from smm._codegen.fitted import Fitted
from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._core.limits import MAX_DIMENSION
from smm._devices import registry
from smm._sparse import ordering
from smm._spgemm import cost
from smm._spgemm.tiled import product as tiled
from smm._spgemm.tiled import survey
from smm._spgemm.tiled.kernel import tile_config, tile_kernel

ROWS, INNER, COLUMNS = [5, 13, 23, 70, 6, 6, 1, 9] * 2, [3, 23, 8, 5, 4, 70] * 2, [6, 23, 5, 40] * 2


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def emulate(emulated, monkeypatch):
    """Puts another architecture in the emulated GPU's place."""

    def replace(arch):
        backend = EmulatedDevice(arch, multiprocessors=2, seed=1)
        backend.name = emulated.name
        monkeypatch.setitem(registry._opened, emulated.name, backend)
        return backend

    return replace


def product_of(plan):
    return plan._product.method


axes = st.lists(st.sampled_from([1, 2, 5, 8, 13, 23, 33, 70]), min_size=1, max_size=9)


@seeded(12)
@given(
    axes, axes, axes, st.sampled_from(DTYPES), st.sampled_from([0.15, 0.6, 1]), st.integers(0, 99)
)
def test_any_product(gpu, in_tiles, rows, inner, columns, dtype, density, seed):
    A, a = matrix(gpu, rows, inner, dtype, density, seed)
    B, b = matrix(gpu, inner, columns, dtype, 0.6, seed + 1)
    alpha = 0.5 - 1j if A.dtype.kind == "c" else -0.5
    in_tiles.clear()
    C = smm.matmul(A, B, alpha=alpha)
    assert_equals(C, alpha * a @ b, sum(inner))
    assert len(in_tiles) == (C.nblocks > 0) and all(in_tiles)


@pytest.mark.parametrize(
    ("inner", "dtype"),
    [(INNER, "float64"), (INNER, "float32"), ([6, 1, 5] * 41, "float64")],
    ids=["deep", "single precision", "more k-tiles than a warp has lanes"],
)
def test_tiles_give_the_bits_of_blocks(gpu, request, inner, dtype):
    (A, _), (B, _) = (
        matrix(gpu, ROWS, inner, dtype, 0.3),
        matrix(gpu, inner, COLUMNS, dtype, 0.5, 1),
    )
    by_blocks = smm.matmul(A, B, alpha=0.1).to_blocks()
    results = request.getfixturevalue("in_tiles")
    for found, expected in zip(smm.matmul(A, B, alpha=0.1).to_blocks(), by_blocks, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert results[0]


@pytest.mark.parametrize("blocks", [5, 6], ids=["shallow", "deep"])
@pytest.mark.parametrize("depth", [1, 4, 5, 8, 12, 13, 36, 37])
def test_k_groups_that_are_partly_empty(gpu, in_tiles, depth, blocks):
    inner = [depth] * blocks
    (A, a), (B, b) = matrix(gpu, ROWS[:5], inner), matrix(gpu, inner, COLUMNS[:4], seed=1)
    assert_equals(A @ B, a @ b, sum(inner))
    assert in_tiles[0]


@pytest.mark.parametrize("inner", [[3], [3, 32]], ids=["shallow", "deep"])
def test_a_tile_with_a_block_for_each_element(gpu, in_tiles, inner):
    (A, a), (B, b) = matrix(gpu, [1] * 131, inner), matrix(gpu, inner, [1] * 99, seed=1)
    assert_equals(A @ B, a @ b, sum(inner))
    assert in_tiles[0]


def test_tiny_blocks_enlarge_only_the_lists_of_their_own_tiles(emulated, in_tiles):
    def list_bytes(sizes):
        A, _ = matrix(emulated, sizes, [4], density=1)
        (batch,) = product_of(smm.plan_matmul(A, A.T))._kept
        return get(emulated, batch["lists"]).nbytes

    assert list_bytes([1] * 128 + [64] * 20) < 3 * list_bytes([1] * 128)


@pytest.mark.parametrize("axis", range(3))
def test_the_largest_block_size(gpu, in_tiles, axis):
    rows, inner, columns = ([1, MAX_DIMENSION] if each == axis else [2, 1] for each in range(3))
    (A, a), (B, b) = matrix(gpu, rows, inner, density=1), matrix(gpu, inner, columns, density=1)
    assert_equals(A @ B, a @ b, sum(inner))
    assert in_tiles[0]


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("side", [0, 1])
def test_a_value_that_is_not_finite_stays_in_its_blocks(gpu, in_tiles, bad, side):
    dense = [np.eye(6), np.kron(np.ones((3, 3)), np.eye(2))]
    dense[1][0, 0] = bad
    I, X = (BlockMatrix.from_dense(each, [2] * 3, device=gpu.name) for each in dense)  # noqa: E741
    found = (I @ X if side else X @ I).to_dense()
    assert not np.isfinite(found[0, 0])
    found[:2, :2] = dense[1][:2, :2] = 0
    np.testing.assert_array_equal(found, dense[1])
    assert in_tiles


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_values_that_are_not_finite_give_what_the_blocks_alone_give(gpu, in_tiles, dtype):
    A, a = matrix(gpu, COLUMNS, COLUMNS, dtype, density=0.5)
    *pattern, data = A.to_blocks()
    data[[0, -1]] = np.inf, np.nan
    spoilt, plan = BlockMatrix.from_blocks(*pattern, data, device=gpu.name), smm.plan_matmul(A, A)
    found = plan(A, spoilt, alpha=-2).to_dense()
    expected = smm.matmul(A.to("cpu"), spoilt.to("cpu"), alpha=-2).to_dense()
    finite = np.isfinite(expected)
    assert 0 < finite.mean() < 1
    np.testing.assert_array_equal(np.isfinite(found), finite)
    compared = finite if dtype == "complex128" else ...  # There, inf and NaN depend on the formula.
    np.testing.assert_allclose(found[compared], expected[compared], atol=1e-4)
    assert_equals(plan(A, A), a @ a, len(a))
    assert len(in_tiles) == 2


def test_small_products_are_skipped_within_the_bound(gpu, in_tiles):
    inner, eps = [4, 9] * 10, 1e-3
    scales = np.repeat(np.logspace(0, -8, len(inner)), inner)
    a, b = blocky(ROWS, inner, density=0.8) * scales, blocky(inner, COLUMNS, seed=1)
    A = BlockMatrix.from_dense(a, ROWS, inner, device=gpu.name)
    B = BlockMatrix.from_dense(b, inner, COLUMNS, device=gpu.name)
    errors = norms_of(smm.matmul(A, B, eps=eps).to_dense() - a @ b, ROWS, COLUMNS)
    assert errors.max() <= 2 * eps
    assert np.median(errors) > 1e-9, "nothing was skipped"
    assert in_tiles[0]


def test_small_products_share_the_allowance_of_their_row(gpu, in_tiles):
    """Each product is below eps, but not their sum. The tile's other rows and columns are tiny."""
    a = np.full((3, 12), 1e-9)
    a[1] = 0.3**0.5
    A = BlockMatrix.from_dense(a, [1] * 3, [1] * 12, device=gpu.name)
    assert smm.matmul(A, A.T, eps=1).block(1, 1).item() == pytest.approx(3.6)
    assert in_tiles[0]


def skipped_by_tiles(gpu, a, b, rows, columns):
    """Return what a product loses at eps 1. It gets a last large term, which keeps all blocks."""
    a, b = np.c_[a, np.full(len(a), 9)], np.r_[b, np.full((1, b.shape[1]), 9)]
    A = BlockMatrix.from_dense(a, rows, [1] * len(b), device=gpu.name)
    B = BlockMatrix.from_dense(b, [1] * len(b), columns, device=gpu.name)
    return a @ b - smm.matmul(A, B, eps=1).to_dense()


def test_a_tile_skips_what_fits_its_allowance_but_not_on_the_diagonal(gpu, in_tiles):
    """Of 21 products, only the first is below its equal share of eps."""
    a = np.tile(np.r_[0.001, [0.1] * 5, [0.2] * 14], (97, 1))
    lost = skipped_by_tiles(gpu, a, np.ones((20, 97)), [1] * 97, [1] * 97)
    np.testing.assert_allclose(lost.diagonal(), 0.001)
    assert set(lost.round(6).flat) == {0.001, 0.501}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("share", [0.4, 0.9])
def test_the_tiles_of_one_block_share_its_allowance(gpu, in_tiles, monkeypatch, axis, share):
    """The block lies in two tiles, between neighbours whose large values fix what each may skip."""
    monkeypatch.setattr(
        ordering, "_walk", lambda _, indptr, *__: np.arange(len(indptr) - 1, dtype="i4")
    )
    sizes, a = [1, 96 if axis else 128, 1], np.zeros((98 if axis else 130, 21))
    a[[1, -1], :10], a[[0, -2], 10:20] = [[share / 10], [9]], [[9], [share / 10]]
    a[[0, -1], 20] = 9
    factors = (a, np.ones((21, 1)), sizes, [1]), (np.ones((1, 21)), a.T, [1], sizes)
    lost = np.linalg.norm(skipped_by_tiles(gpu, *factors[axis]))
    assert lost == pytest.approx(share * 2**0.5 if share < 0.5 else 0, abs=1e-12)


@seeded(6)
@given(axes, axes, st.integers(0, 99), st.sampled_from([1e-4, 1e-2, 1]))
def test_any_filtered_product_keeps_its_bound(gpu, in_tiles, rows, columns, seed, eps):
    inner = [1, 2, 40] * (13 + seed % 2)
    a = abs(blocky(rows, inner, density=0.7, seed=seed, decades=5))
    b = abs(blocky(inner, columns, density=0.7, seed=seed + 1, decades=5))
    A = BlockMatrix.from_dense(a, rows, inner, device=gpu.name)
    B = BlockMatrix.from_dense(b, inner, columns, device=gpu.name)
    found = smm.matmul(A, B, eps=eps).to_dense()
    limits = np.where(norms_of(found, rows, columns) > 0, eps, 2 * eps)
    assert (norms_of(found - a @ b, rows, columns) <= limits).all()


def test_a_filter_skips_the_same_in_any_batches_and_without_a_table(gpu, in_tiles, monkeypatch):
    def product():
        inner = [1, 2] * 75 + [40]  # More panels than a team takes at once.
        A, a = matrix(gpu, ROWS, inner, density=0.4, decades=6)
        B, b = matrix(gpu, inner, COLUMNS, density=0.5, seed=1, decades=6)
        return smm.matmul(A, B, eps=0.1).to_dense() - a @ b

    errors = product()
    assert 1e-4 < norms_of(errors, ROWS, COLUMNS).max() <= 0.2
    monkeypatch.setattr(tiled, "BATCH_ENTRIES", 300)
    monkeypatch.setattr("smm._spgemm.tiled.panels.MOST_STRETCHES_A_PANEL", 0)
    np.testing.assert_array_equal(product(), errors)


def test_a_kept_pattern_gets_zeros_where_no_product_reaches(gpu, in_tiles):
    a = blocky(ROWS, INNER, density=0.3)
    a[sum(ROWS[:2]) :] = 0
    A, (B, b) = BlockMatrix.from_dense(a, ROWS, INNER, device=gpu.name), matrix(gpu, INNER, COLUMNS)
    out, old = matrix(gpu, ROWS, COLUMNS, seed=2)
    smm.matmul(A, B, out=out, keep_pattern=True)
    assert_equals(out, np.where(old != 0, a @ b, 0), sum(INNER))
    assert in_tiles[0]


@pytest.mark.parametrize("kept_entries", [0, 2**30])
def test_a_plan_takes_new_values_in_any_batches(gpu, in_tiles, monkeypatch, kept_entries):
    monkeypatch.setattr(tiled, "BATCH_ENTRIES", 300)
    monkeypatch.setattr(tiled, "KEPT_ENTRIES", kept_entries)
    (A, a), (B, b) = matrix(gpu, ROWS, INNER, density=0.3), matrix(gpu, INNER, COLUMNS, seed=1)
    plan = smm.plan_matmul(A, B)
    for factor in (1, -3):
        assert_equals(plan(factor * A, B), factor * a @ b, sum(INNER))
    assert len(in_tiles) == 2 and all(in_tiles)


def test_patterns_are_found_with_a_mask_for_each_team(gpu, in_tiles, monkeypatch):
    monkeypatch.setattr(gpu.target.fitted, "most_mask_words", 1)
    (A, a), (B, b) = matrix(gpu, ROWS, INNER, density=0.2), matrix(gpu, INNER, COLUMNS, seed=1)
    assert_equals(A @ B + A @ B, 2 * a @ b, sum(INNER))


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize(
    ("dtype", "mean_depth"), [("float32", 1), ("complex64", 1), ("complex128", 99)]
)
@pytest.mark.parametrize("mirrors", [False, True])
def test_the_kernel_compiles(arch, mean_depth, dtype, mirrors):
    target, inner = gpu_target("cuda", arch), SimpleNamespace(distinct=INNER, mean_size=mean_depth)
    source = tile_kernel(tile_config(target, np.dtype(dtype), inner), mirrors=mirrors)
    assert source.name.encode() in compiler_or_skip(target).build(source.text)


def is_tiled(plan):
    return isinstance(product_of(plan), tiled.TiledProduct)


@pytest.mark.parametrize(
    ("arch", "empty_rows", "pays"),
    [
        ("sm_90", 0, True),
        ("sm_90", 99, False),
        ("sm_120", 0, False),
        ("sm_80", 0, False),
        ("gfx90a", 0, False),
    ],
)
def test_tiles_need_tma_fast_float64_and_rows_that_are_not_empty(emulate, arch, empty_rows, pays):
    side, device = 1024, emulate(arch).name
    rows, indptr = [side] + [MAX_DIMENSION] * empty_rows, [0] + [1] * (1 + empty_rows)
    A = BlockMatrix.from_blocks(rows, [side], indptr, [0], np.ones(side**2), device=device)
    B = BlockMatrix.identity([side], device=device)
    assert is_tiled(smm.plan_matmul(A, B)) == is_tiled(smm.plan_matmul(B, A.T)) == pays


@pytest.mark.parametrize(("kind", "pays"), [("molecule", True), ("scattered", False)])
def test_tiles_are_chosen_only_where_neighbours_are_alike(gpu, monkeypatch, kind, pays):
    monkeypatch.setattr("smm._bench.patterns._BLOCKS_PER_ROW", 20)
    arrays = generate_pattern(kind, 250, (13,), 0).filled("float64", 0)
    A = BlockMatrix.from_blocks(*arrays, device=gpu.name)
    assert not is_tiled(smm.plan_matmul(A, A)), "the product is too small"
    monkeypatch.setattr(Fitted, "least_tiled_terms", 0)
    assert is_tiled(smm.plan_matmul(A, A)) == pays


def test_a_product_that_the_cost_model_itself_sends_to_tiles(gpu, monkeypatch):
    monkeypatch.setattr(Fitted, "least_tiled_terms", 0)
    rows, inner, columns = [5] * 52, [6] * 11, [4, 3] * 29
    (A, a), (B, b) = matrix(gpu, rows, inner, density=0.9), matrix(gpu, inner, columns, density=1)
    plan = smm.plan_matmul(A, B)
    assert is_tiled(plan)
    assert_equals(plan(A, B), a @ b, sum(inner))


@pytest.mark.parametrize(("eps", "method"), [(1e-30, "tiled"), (1e-3, "blockwise")])
def test_a_filter_that_only_blocks_can_use_changes_the_method(
    gpu, monkeypatch, caplog, eps, method
):
    """Each panel has one large block, so tiles can skip nothing."""
    for verdict in ("is_large", "tiles_may_pay", "tiles_pay"):
        monkeypatch.setattr(cost, verdict, lambda *arguments: True)
    a, b = np.full((8, 3), 1e-9), np.full((3, 6), 1e-9)
    a[0], b[:, 0] = 1, 1
    a, b = (np.kron(x, np.ones((16, 16))) for x in (a, b))
    A, B = (
        BlockMatrix.from_dense(x, *([16] * (n // 16) for n in x.shape), device=gpu.name)
        for x in (a, b)
    )
    with caplog.at_level(logging.DEBUG, "smm"):
        np.testing.assert_allclose(smm.matmul(A, B, eps=eps).to_dense(), a @ b, atol=2 * eps)
    assert f"{method} product" in caplog.text


def test_what_a_product_keeps_of_a_matrix_goes_with_that_matrix(emulated, in_tiles):
    A, _ = matrix(emulated, COLUMNS, COLUMNS)
    A @ A
    kept = [weakref.ref(each) for each in survey._panels[A._values.pattern].values()]
    kept += [weakref.ref(each().axis) for each in kept]
    del A
    in_tiles.clear()
    assert [each() for each in kept] == [None] * 4


@pytest.mark.parametrize("of_rows", [True, False])
def test_neighbours_in_a_shuffled_band_are_found(of_rows):
    rng = np.random.default_rng(0)
    places = [rng.permutation(300), rng.permutation(300)]
    band = abs(places[0][:, None] - places[1]) < 12
    pattern = BlockMatrix.from_dense(1.0 * band, [1] * 300, device="cpu")._values.pattern
    order = ordering.locality_order(pattern, ordering.ROWS if of_rows else ordering.COLUMNS)
    assert sorted(order) == list(range(300))
    assert np.median(abs(np.diff(places[not of_rows][order]))) <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(5, 6), (13, 40)])
def test_many_tiles_on_a_full_card(cuda, monkeypatch, dtype, sizes):
    monkeypatch.setattr(Fitted, "least_tiled_terms", 0)
    arrays = generate_pattern("molecule", 3000 // sizes[0], sizes, 0).filled(dtype, 0)
    A = BlockMatrix.from_blocks(*arrays, device=cuda.name)
    plan = smm.plan_matmul(A, A)
    assert isinstance(product_of(plan), tiled.TiledProduct)
    first, a = plan(A, A), A.to_dense()
    assert_equals(first, a @ a, len(a))
    assert all((plan(A, A) - first).norm() == 0 for _ in range(5))


RACES = {
    "committed early": (
        r"(ring.shared.commands.* = command;)\s+ring.commit\(bytes\);",
        r"ring.commit(bytes), --ring.committed; \1 ++ring.committed;",
    ),
    "freed early": (r"(?s)(const Command last = consume.*)(mbarrier_arrive\(.*?;)", r"\2 \1"),
    "ring overrun": (r"my_start <= RING_BYTES", "my_start <= 2 * RING_BYTES"),
}


@pytest.mark.parametrize("race", RACES)
def test_the_emulator_reports_a_planted_race(emulated, in_tiles, monkeypatch, race):
    load, (right, wrong) = emulated.load, RACES[race]

    def load_planted(source):
        return load(replace(source, text=re.sub(right, wrong, source.text)))

    monkeypatch.setattr(emulated, "load", load_planted)
    (A, _), (B, _) = matrix(emulated, ROWS, INNER * 3), matrix(emulated, INNER * 3, COLUMNS)
    with pytest.raises(KernelFault, match="not awaited" if race == "ring overrun" else "in a race"):
        A @ B


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("inner", [INNER * 3, INNER * 3 + [1]], ids=["deep", "shallow"])
def test_a_filtered_product_in_tiles_for_compute_sanitizer(cuda, in_tiles, dtype, inner):
    (A, a), (B, b) = matrix(cuda, ROWS, inner, dtype), matrix(cuda, inner, COLUMNS, dtype)
    assert_equals(smm.matmul(A, B, eps=1e-20), a @ b, sum(inner))
    assert in_tiles[0]
