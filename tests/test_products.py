"""Every method of the sparse product takes ops and patterns, and work follows the data."""

import weakref

import numpy as np
import pytest
from matrices import FEW, assert_equals, blocky, matrix, norms_of
from scipy import sparse

import smm
from smm import BlockMatrix
from smm._devices import registry
from smm._sparse import ordering, symbolic, transposition
from smm._spgemm import cost
from smm._spgemm import sorted as by_sorting
from smm._spgemm.tiled import panels

ROWS, INNER, COLUMNS = [1, 4, 4, 1, 4, 1], [4, 3, 3, 4, 3], [3, 1, 1, 3, 3, 3, 1]
OPS = {"N": lambda x: x, "T": np.transpose, "C": lambda x: x.conj().T}


def stored(device, rows, columns, op, *arguments, **options):
    """Return a matrix, and the dense one that its op gives."""
    X, x = matrix(device, *(rows, columns)[:: 1 if op == "N" else -1], *arguments, **options)
    return X, OPS[op](x)


def method_of(*factors, **options):
    return smm.plan_matmul(*factors, **options)._product.method.name


@pytest.mark.parametrize(
    ("op_a", "op_b", "dtype"),
    [("C", "N", "float64"), ("T", "C", "complex128"), ("C", "T", "complex64")],
)
def test_ops_read_the_factors_where_they_lie(home, monkeypatch, op_a, op_b, dtype):
    monkeypatch.delattr("smm._sparse.values.Values.moved")
    A, a = stored(home, ROWS, INNER, op_a, dtype)
    B, b = stored(home, INNER, COLUMNS, op_b, dtype, seed=1)
    C, c = matrix(home, ROWS, COLUMNS, dtype, seed=2)
    plan = smm.plan_matmul(A, B, op_a=op_a, op_b=op_b)
    assert_equals(plan(A, 2 * B, alpha=-1), -2 * a @ b, 34)
    assert_equals(plan(A, B, alpha=0), 0 * c)
    assert_equals(smm.matmul(A, B, op_a=op_a, op_b=op_b, beta=3, out=C), a @ b + 3 * c, 34)


def test_a_filter_finds_the_norms_of_a_transposed_factor(home):
    (A, a), (B, b) = matrix(home, INNER, ROWS, decades=6), matrix(home, INNER, COLUMNS, decades=6)
    found = smm.matmul(A, B, op_a="T", eps=1e-4)
    assert norms_of(found.to_dense() - a.T @ b, ROWS, COLUMNS).max() <= 2e-4
    assert 0 < found.nblocks < smm.matmul(A, B, op_a="T").nblocks


def test_a_transposed_factor_keeps_an_infinity_in_its_row(home):
    a, (B, b) = blocky(INNER, ROWS, density=1), matrix(home, INNER, COLUMNS, density=0.3)
    a[5, 2] = np.inf
    A = BlockMatrix.from_dense(a, INNER, ROWS, device=home.name)
    found, a[5, 2] = smm.matmul(A, B, op_a="T").to_dense(), 0
    np.testing.assert_allclose(np.delete(found, 2, 0), np.delete(a.T @ b, 2, 0), atol=1e-13)
    np.testing.assert_array_equal(np.isinf(found[2]), b[5] != 0)
    np.testing.assert_allclose(found[2, b[5] == 0], (a.T @ b)[2, b[5] == 0], atol=1e-13)


@pytest.mark.parametrize("density", [0.1, 0.8], ids=["short rows", "long rows"])
def test_a_plan_computes_just_the_blocks_of_its_pattern(home, density):
    (A, a), (B, b) = matrix(home, ROWS, INNER), matrix(home, INNER, COLUMNS * 3, seed=1)
    P, p = matrix(home, ROWS, COLUMNS * 3, "complex64", density, seed=2)
    plan = smm.plan_matmul(A, B, pattern=P)
    for alpha in (2, 0):
        found = plan(A, B, alpha=alpha)
        assert_equals(found, alpha * (p != 0) * (a @ b), 17)
        assert (found.indptr.tolist(), found.indices.tolist()) == (
            P.indptr.tolist(),
            P.indices.tolist(),
        )


def test_factors_that_never_meet_give_no_blocks(home):
    A = BlockMatrix.from_dense(np.diag([1.0] * 4 + [0] * 4), [4, 4], device=home.name)
    B = BlockMatrix.from_dense(np.diag([0.0] * 4 + [1] * 4), [4, 4], device=home.name)
    assert (A @ B).nblocks == 0
    assert_equals(smm.plan_matmul(A, B, pattern=A)(A, B), np.zeros((8, 8)))


def test_an_infinite_out_keeps_its_other_part(backend):
    A = BlockMatrix.identity([1], dtype=complex, device=backend.name)
    C = A.with_data(np.array([complex(np.inf, 5)]))
    assert smm.matmul(A, A, beta=1, out=C).to_dense().item() == complex(np.inf, 5)


def test_sorted_pairs_go_in_batches(emulated, monkeypatch):
    monkeypatch.setattr(cost, "sorting_pays", lambda *_: True)
    monkeypatch.setattr(by_sorting, "BATCH_PAIRS", 20)
    (A, a), (B, b) = matrix(emulated, ROWS, INNER), matrix(emulated, INNER, COLUMNS, seed=1)
    plan = smm.plan_matmul(A, B)
    assert len(plan._product.method._batches) > 1
    assert_equals(plan(A, B), a @ b, 17)


def test_tiles_search_for_panels_where_a_table_would_be_empty(emulated, in_tiles, monkeypatch):
    monkeypatch.setattr(panels, "MOST_STRETCHES_A_PANEL", 0)
    A, a = matrix(emulated, FEW * 3, FEW * 3, density=0.3)
    assert_equals(A @ A, a @ a, len(a))


def test_a_table_of_panels_has_several_stretches(emulated, in_tiles):
    (A, a), (B, b) = matrix(emulated, [4], [3] * 3, density=1), matrix(emulated, [3] * 3, [40] * 45)
    assert_equals(A @ B, a @ b, 9)


@pytest.mark.parametrize("shape", [(1, 1), (40, 7), (3, 1200)])
def test_a_gpu_transposes_a_pattern_as_the_host_does(emulated, cpu, monkeypatch, shape):
    monkeypatch.setattr(transposition, "LEAST_SORTED_ON_GPU", 1)
    rows, columns = (np.resize([1, 4], count).tolist() for count in shape)
    A, a = matrix(emulated, rows, columns, density=1 if shape == (1, 1) else 0.2)
    for found, expected in zip(A.T.to_blocks(), A.to("cpu").T.to_blocks(), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert_equals(smm.matmul(A, A, op_b="T"), a @ a.T, a.shape[1])


def of_ones(device, scipy_matrix):
    rows, columns = (np.ones(count, int) for count in scipy_matrix.shape)
    return BlockMatrix.from_scipy(scipy_matrix, rows, columns, device=device.name)


def test_a_gpu_sorts_for_a_long_row_but_not_for_even_ones(emulated):
    tall = sparse.random_array((1000, 1), density=1, rng=0)
    A, band = (
        of_ones(emulated, tall),
        of_ones(emulated, sparse.eye_array(30) + sparse.eye_array(30, k=1)),
    )
    assert (method_of(A, A, op_a="T"), method_of(band, band)) == ("sorted", "blockwise")
    assert_equals(A.T @ A, (tall.T @ tall).toarray(), 1000)


@pytest.mark.parametrize("method", ["blockwise", "tiled"])
def test_a_product_waits_once(emulated, request, monkeypatch, method):
    if method == "tiled":
        request.getfixturevalue("in_tiles")
    (A, a), waits, kind = matrix(emulated, FEW, FEW), [], type(emulated.queue().__enter__())
    A @ A  # Its panels are surveyed once.
    download = kind.download
    monkeypatch.setattr(kind, "download", lambda *given: waits.append(1) or download(*given))
    C = A @ A
    assert len(waits) == 1
    assert_equals(C, a @ a, 41)


def test_a_product_keeps_no_temporaries(backend, monkeypatch):
    (A, _), (C, _), arrays = matrix(backend, FEW, FEW, decades=4), matrix(backend, FEW, FEW), []
    empty = backend.empty

    def watched(shape, dtype):
        array = empty(shape, dtype)
        arrays.append(weakref.ref(array))
        return array

    A.block_norms()
    monkeypatch.setattr(backend, "empty", watched)
    smm.matmul(A, A, eps=1e-3, beta=1, out=C)
    kept = [each() for each in arrays if each() and each().dtype == C.dtype]
    assert sum(each.shape[0] for each in kept) <= C._values.pattern.elements + C.nblocks


def test_too_many_blocks_are_refused_before_any_search(backend, monkeypatch):
    column = of_ones(backend, sparse.csr_array(np.ones((47_000, 1))))
    row = of_ones(backend, sparse.csr_array(np.ones((1, 47_000))))
    monkeypatch.delattr(symbolic.Search, "__init__")
    with pytest.raises(smm.SmmError, match="at least 2,209,000,000 blocks"):
        column @ row


@pytest.mark.parametrize(("dtype", "op_b"), [("float64", "N"), ("complex64", "C")])
def test_threads_share_a_large_block_and_give_the_same_bits(cpu, monkeypatch, dtype, op_b):
    monkeypatch.setattr("smm._devices.parallel._WORK_PER_THREAD", 1)
    A, a = matrix(cpu, [200, 3, 130], [200, 3, 130], dtype, density=1)
    found = []
    for threads in "15":
        monkeypatch.setenv("SMM_NUM_THREADS", threads)
        found.append(smm.matmul(A, A, op_b=op_b))
    assert_equals(found[0], a @ OPS[op_b](a), 333)
    assert found[0].data.tobytes() == found[1].data.tobytes()


@pytest.mark.parametrize(
    ("width", "keeps", "pays"), [(2, False, False), (40, False, True), (40, True, False)]
)
def test_rows_are_ordered_only_where_that_can_pay(cpu, monkeypatch, width, keeps, pays):
    monkeypatch.setattr(cost, "outgrows_cache", lambda *_: True)
    monkeypatch.setattr(cost, "are_tiny", lambda *_: False)
    A = of_ones(cpu, sparse.diags_array([1.0] * width, offsets=range(width), shape=(500, 500)))
    smm.matmul(A, A, out=A.identity_like(), keep_pattern=keeps)
    assert ordering.has_order(A._values.pattern, ordering.ROWS) == pays


def wide(dtype="float64"):
    return BlockMatrix.from_dense(np.ones((2, 3), dtype), [2], [3], device="cpu")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda A: smm.matmul(A, A, op_a="H"), ValueError, "op_a is 'H'"),
        (lambda A: smm.matmul(A, A.T, op_a="T"), ValueError, "A.row_sizes and B.row_sizes"),
        (lambda A: smm.matmul(A, A, op_b="T", out=A), ValueError, "out.col_sizes and B.row_sizes"),
        (lambda A: smm.plan_matmul(A, A.T, pattern=A), ValueError, "pattern.col_sizes"),
        (lambda A: smm.plan_matmul(A, A.T, pattern=np.eye(2)), TypeError, "pass a BlockMatrix"),
        (lambda A: smm.plan_matmul(A, np.ones(3), pattern=A), ValueError, "leave pattern out"),
        (lambda A: smm.plan_matmul(A, A, op_a="T")(A.T, A), ValueError, "A has other blocks"),
        (
            lambda A: smm.matmul(wide("float32"), np.ones(3, "float32"), alpha=1e-50),
            ValueError,
            "below the range",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(wide())
    assert isinstance(caught.value, smm.SmmError)


@pytest.mark.parametrize(("dtype", "tiny"), [("float32", 1e-50), ("complex64", -1e-44j)])
def test_factors_below_the_range_of_single_precision_keep_their_digits(backend, dtype, tiny):
    F = BlockMatrix.identity([1], dtype=dtype, device=backend.name) * 1e19
    plan, close = smm.plan_matmul(F, F), {"rel": 1e-6, "abs": 0}
    for product in smm.matmul(F, F, alpha=tiny, eps=1e-13), plan(F, F, alpha=tiny):
        assert product.trace() == pytest.approx(tiny * 1e38, **close)
    both = smm.matmul(F, F, alpha=tiny, beta=tiny, out=F * 1e19)
    assert both.trace() == pytest.approx(tiny * 2e38, **close)


@pytest.mark.parametrize("eps", [0, 1e-3])
def test_the_modulus_of_alpha_may_be_too_large_for_a_float(cpu, eps):
    F, alpha = BlockMatrix.identity([1], dtype="complex128", device="cpu") / 2, 1.5e308 + 1.5e308j
    assert smm.matmul(F, F, alpha=alpha, eps=eps).trace() == alpha / 4
    assert smm.einsum("ij,jk->ik", F, F, alpha=alpha, eps=eps).to_dense() == alpha / 4


@pytest.mark.parametrize(("teams", "has_masks"), [(3, True), (6, True), (3, False)])
@pytest.mark.parametrize("columns", [1025, 32768, 32769])
def test_long_rows_are_marked_within_and_beyond_shared_memory(
    backend, monkeypatch, teams, has_masks, columns
):
    monkeypatch.setattr(backend.target.fitted, "marking_teams", teams)
    if not has_masks:
        monkeypatch.setattr(backend.target.fitted, "most_mask_words", 0)
    a = 1.0 * (np.random.default_rng(0).random((3, columns)) < 0.1)
    a[1, -1], a[2, : columns // 2] = 1, 0
    csr = sparse.csr_array(a)
    A = BlockMatrix.from_scipy(csr, [1] * 3, [1] * columns, device=backend.name)
    np.testing.assert_equal((A.indptr, A.indices), (csr.indptr, csr.indices))


def test_a_sorted_plan_runs_behind_the_cuda_back_end(driver, monkeypatch):
    monkeypatch.setattr(cost, "sorting_pays", lambda *_: True)
    monkeypatch.setattr(transposition, "LEAST_SORTED_ON_GPU", 1)
    A, a = matrix(registry.named_device("cuda"), INNER, ROWS)
    plan = smm.plan_matmul(A, A, op_a="T")
    for found in (plan(A, A), A.T @ A, plan(A, A)):
        assert_equals(found, a.T @ a, 17)


def test_several_teams_pack_a_deep_panel(emulated, in_tiles):
    (A, a), (B, b) = (
        matrix(emulated, [5], [150, 3], density=1),
        matrix(emulated, [150, 3], [9], density=1),
    )
    assert_equals(A @ B, a @ b, 153)


@pytest.mark.parametrize("wanted", [0.05, 0.6])
def test_tiny_blocks_of_one_shape_keep_a_pattern_with_short_or_long_rows(wanted):
    rng, sizes = np.random.default_rng(0), [2] * 60
    stored, kept = (np.kron(rng.random((60, 60)) < x, np.ones((2, 2))) for x in (0.5, wanted))
    a = stored * rng.random(stored.shape)
    A, out = (BlockMatrix.from_dense(x, sizes, device="cpu") for x in (a, kept))
    assert_equals(smm.matmul(A, A, out=out, keep_pattern=True), a @ a * kept, terms=120)
