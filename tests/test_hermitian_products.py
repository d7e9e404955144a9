"""With hermitian=True, every method computes one triangle, and the result is exactly Hermitian."""

import numpy as np
import pytest
from cases import seeded
from hypothesis import given
from hypothesis import strategies as st
from matrices import assert_equals, densities, mask_of, matrix, norms_of, seeds

import smm
from smm import BlockMatrix
from smm._codegen.fitted import Fitted
from smm._devices import registry
from smm._gradients.catalogue import form_for
from smm._sparse import ordering
from smm._sparse.triangle import Mirrored
from smm._spgemm import cost

ROWS, INNER = [1, 4, 4, 1, 4, 1, 4, 4], [4, 3, 3, 4, 3]

axes = st.lists(st.sampled_from([1, 4]), min_size=1, max_size=12)


def assert_hermitian(C, expected, terms=50):
    assert_equals(C, expected, terms)
    np.testing.assert_array_equal(C.to_dense(), C.to_dense().conj().T)
    np.testing.assert_array_equal(mask_of(C), mask_of(C).T)


def test_any_product(home):
    @seeded(8)
    @given(axes, densities, seeds)
    def check(rows, density, seed):
        A, a = matrix(home, INNER, rows, "complex128", density, seed)
        assert_hermitian(smm.matmul(A, A, op_a="C", alpha=-2, hermitian=True), -2 * a.conj().T @ a)

    check()


def test_only_the_sum_need_be_hermitian(home):
    (A, a), (B, b) = matrix(home, ROWS, INNER, density=0.3), matrix(home, INNER, ROWS, seed=1)
    C = (A @ B).T
    assert smm.matmul(A, B, beta=1, out=C, hermitian=True) is C
    assert_hermitian(C, a @ b + (a @ b).T)
    smm.matmul(A, B, alpha=0, beta=2, out=C, hermitian=True)
    assert_hermitian(C, 2 * (a @ b + (a @ b).T))


def test_a_filter_keeps_its_bound(home):
    A, a = matrix(home, ROWS, INNER, decades=6)
    found = smm.matmul(A, A.T, eps=1e-4, hermitian=True)
    assert_hermitian(found, found.to_dense())
    assert norms_of(found.to_dense() - a @ a.T, ROWS, ROWS).max() <= 2e-4
    assert 0 < found.nblocks < (A @ A.T).nblocks
    assert smm.matmul(A, A.T, eps=1e4, hermitian=True).nblocks == 0


@pytest.mark.parametrize("eps", [0, 1e-3])
def test_masks_and_a_sort_find_the_same_whole(backend, pieces, monkeypatch, eps):
    A, a = matrix(backend, [1, 2, 1] * 14, INNER, density=0.3, decades=4)
    by_masks = smm.matmul(A, A.T, eps=eps, hermitian=True)
    assert abs(by_masks.to_dense() - a @ a.T).max() <= 2 * eps + 1e-13
    monkeypatch.setattr(backend.target.fitted, "most_mask_words", 0)
    by_sorting = smm.matmul(A, A.T, eps=eps, hermitian=True)
    np.testing.assert_equal(by_sorting.to_blocks(), by_masks.to_blocks())


def test_a_plan_computes_half_of_the_blocks(home):
    A, a = matrix(home, ROWS, INNER, density=1)
    plan = smm.plan_matmul(A, B := A.T, hermitian=True)
    assert len(plan._product.method.result) == len(ROWS) * (len(ROWS) + 1) // 2
    assert_hermitian(C := plan(A, 2 * B), 2 * a @ a.T)
    assert_hermitian(plan(A, B, beta=-2, out=C), -3 * a @ a.T)
    assert_hermitian(plan(A, B, beta=1, out=C.identity_like()), a @ a.T + np.eye(len(a)))


def test_a_graph_replays_a_plan_after_its_memory_could_have_been_reused(driver, in_tiles):
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    A, a = matrix(gpu, ROWS, INNER)
    plan = smm.plan_matmul(A, A, op_b="T", hermitian=True)
    driver.begin_capture(stream)
    C = plan(A, A, stream=stream)
    plan(A, A, beta=2, out=C, stream=stream)
    graph = driver.end_capture(stream)
    del plan
    in_tiles.clear()
    for seed in 1, 2:
        B, b = matrix(gpu, ROWS, INNER, seed=seed)
        assert_hermitian(smm.matmul(B, B, op_b="T", hermitian=True), b @ b.T)
        graph.replay(driver.stream(stream))
        smm.synchronize()
        assert_hermitian(C, 3 * a @ a.T)
    graph.destroy()


def test_a_given_pattern_must_be_symmetric(home):
    (A, a), (P, p) = matrix(home, ROWS, INNER), matrix(home, ROWS, ROWS, density=0.3)
    B, C = A.T, P + P.T
    expected = a @ a.T * mask_of(C)
    assert_hermitian(smm.plan_matmul(A, B, hermitian=True, pattern=C)(A, B), expected)
    found = smm.matmul(A, B, beta=1, out=C.copy(), keep_pattern=True, hermitian=True)
    assert_hermitian(found, expected + p + p.T)
    assert found.nblocks == C.nblocks
    with pytest.raises(ValueError, match="pattern has a block without its mirror image"):
        smm.plan_matmul(A, B, hermitian=True, pattern=P)
    with pytest.raises(ValueError, match="out has a block without its mirror image"):
        smm.matmul(A, B, out=P, keep_pattern=True, hermitian=True)
    assert_equals(P, p)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_large_blocks_and_an_infinity(backend, dtype):
    A, a = matrix(backend, [47, 2, 35], [3], dtype, density=1)
    assert_hermitian(smm.matmul(A, A.H, hermitian=True), a @ a.conj().T)
    a[48] = np.inf
    A = BlockMatrix.from_dense(a, [47, 2, 35], [3], device=backend.name)
    is_lost = ~np.isfinite(smm.matmul(A, A.H, hermitian=True).to_dense())
    assert is_lost[48].all() and is_lost[:, 48].all() and is_lost.sum() == 2 * len(a) - 1


@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_of_the_cta_tiles_go_in_any_numbering(request, in_tiles, name):
    places = np.random.default_rng(0).permutation(25)
    near = np.kron(abs(places[:, None] - places) <= 3, np.ones((23, 23)))
    a = near * np.cos(np.add.outer(*[np.arange(len(near))] * 2))
    A = BlockMatrix.from_dense(a, [23] * 25, device=request.getfixturevalue(name).name)
    whole, half = (smm.plan_matmul(A, A, hermitian=each) for each in (False, True))
    assert half._product.method._tiles.shape[0] < 0.7 * whole._product.method._tiles.shape[0]
    assert_hermitian(half(A, A), a @ a, 7 * 23)


@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("rows", "inner", "dtype"),
    [
        ([5, 13, 70, 1, 23, 6] * 2, [3, 8, 5], "float64"),
        ([5, 13, 70, 1, 23, 6] * 2, [3, 23], "float32"),
        ([40, 5, 13, 6, 9], [4, 3, 5], "complex64"),
        ([1, 2] * 45, [3], "float64"),
        ([1, 2] * 45, [3, 32], "float64"),
        ([1] * 67, [3, 32], "complex128"),
        ([150, 3], [3, 32], "float64"),
    ],
)
def test_tiles_store_both_triangles_as_a_copy_would(request, in_tiles, name, rows, inner, dtype):
    device = request.getfixturevalue(name)
    A, a = matrix(device, rows, inner, dtype, density=0.7)
    B = BlockMatrix.from_dense(a.conj().T / 3, inner, rows, device=device.name)
    plan = smm.plan_matmul(A, B, hermitian=True)
    found = smm.matmul(A, B, alpha=-3, hermitian=True)
    assert isinstance(in_tiles[0], Mirrored) and in_tiles[0].data is found._values.data
    assert_hermitian(found, -a @ a.conj().T)
    np.testing.assert_equal(found.to_blocks(), plan(A, B, alpha=-3).to_blocks())
    data = A.to_blocks()[4].copy()
    data[[0, -1]] = np.inf, np.nan
    A = A.with_data(data)
    np.testing.assert_equal(smm.matmul(A, B, hermitian=True).to_blocks(), plan(A, B).to_blocks())


@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lacks", ["masks", "room", "gain"])
def test_tiles_that_would_mirror_may_lack_something(request, in_tiles, monkeypatch, name, lacks):
    rows = [1] * 131 if lacks == "room" else ROWS
    A, a = matrix(device := request.getfixturevalue(name), rows, INNER, density=0.4)
    if lacks == "masks":
        monkeypatch.setattr(device.target.fitted, "most_mask_words", 0)
    elif lacks == "gain":  # Only once the result is known.
        monkeypatch.setattr(cost, "tiles_pay", lambda *given: len(given) < 6)
    assert_hermitian(smm.matmul(A, A.T, hermitian=True), a @ a.T)
    mirrored = [isinstance(each, Mirrored) for each in in_tiles]
    assert mirrored == {"masks": [True], "room": [False], "gain": []}[lacks]


def test_a_triangle_goes_in_tiles_if_the_whole_would(emulated, monkeypatch):
    A, _ = matrix(emulated, [6] * 32, [6] * 11, density=1)
    B, names = A.T, []
    monkeypatch.setattr(cost, "is_large", lambda *_: True)
    for packing_cost in 1, 2, 4, 8, 16, 32, 64:
        monkeypatch.setattr(Fitted, "packing_cost", packing_cost)
        whole, half = (smm.plan_matmul(A, B, hermitian=x)._product.method for x in (False, True))
        assert half.name == whole.name
        names.append(whole.name)
    assert set(names) == {"tiled", "blockwise"}


def test_the_columns_take_the_order_of_each_partners_rows(emulated, in_tiles):
    B, b = matrix(emulated, INNER, ROWS, density=1)
    for order in np.arange(8, dtype=np.int32), np.arange(8, dtype=np.int32)[::-1].copy():
        A = BlockMatrix.from_dense(b.T, ROWS, INNER, device=emulated.name)
        ordering._orders[ordering.ROWS][A._values.pattern] = order
        plan = smm.plan_matmul(A, B, hermitian=True)
        assert plan._product.method._tiling.b.axis.host_order is order
        assert_hermitian(plan(A, B), b.T @ b)
        assert_equals(A @ B, b.T @ b, 50)


def test_what_cannot_be_hermitian_is_refused(cpu):
    (A, _), (B, b) = matrix(cpu, [2, 3], [4]), matrix(cpu, [4], [3, 2])
    for call in smm.matmul, smm.plan_matmul:
        with pytest.raises(ValueError, match=r"A\.row_sizes differ from B\.col_sizes"):
            call(A, B, hermitian=True)
        with pytest.raises(ValueError, match="hermitian is only for a product of two block"):
            call(A, b, hermitian=True)
        with pytest.raises(TypeError, match="hermitian"):
            call(A, A.T, hermitian="no")
    plan = smm.plan_matmul(A, A.T, hermitian=True)
    with pytest.raises(ValueError, match="has no gradients"):
        form_for(plan._handle.number.item())


@pytest.mark.gpu
@pytest.mark.parametrize("eps", [0, 1e-3])
def test_a_hermitian_product_in_tiles_for_compute_sanitizer(cuda, in_tiles, eps):
    A, a = matrix(cuda, [5, 13, 70, 1, 23] * 3, INNER, decades=4)
    assert abs(smm.matmul(A, A.T, eps=eps, hermitian=True).to_dense() - a @ a.T).max() < 2e-3
