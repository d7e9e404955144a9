"""Every operation on block matrices agrees with dense NumPy, on every back end."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from cases import assert_close, compiler_or_skip, get, put, random_array, seeded
from hypothesis import given
from hypothesis import strategies as st
from matrices import FEW, MANY, assert_equals, blocky, matrix, norms_of
from scipy import sparse

import smm
from smm import BlockMatrix
from smm._core.checks import DTYPES
from smm._spgemm.blockwise import tasks

axes = st.one_of(
    st.just([]),
    st.lists(st.sampled_from([3, 10]), max_size=3).map(lambda more: [3, 10, *more]),
    st.permutations(MANY),
)
densities, seeds = st.sampled_from([0, 0.15, 0.6, 1]), st.integers(0, 99)


@seeded(20)
@given(axes, axes, axes, st.sampled_from(DTYPES), densities, seeds)
def test_any_product(backend, rows, inner, columns, dtype, density, seed):
    A, a = matrix(backend, rows, inner, dtype, density, seed)
    B, b = matrix(backend, inner, columns, dtype, 0.4, seed + 1)
    C, c = matrix(backend, rows, columns, dtype, 0.3, seed + 2)
    alpha = 0.5 - 1j if A.dtype.kind == "c" else -0.5
    assert_equals(A @ B, a @ b, sum(inner))
    assert smm.matmul(A, B, alpha=alpha, beta=2, out=C) is C
    assert_equals(C, alpha * a @ b + 2 * c, sum(inner))


@pytest.mark.parametrize("inner", [[], [3]])
@pytest.mark.parametrize("eps", [0, 1e-3])
def test_a_kept_pattern_survives_empty_factors(backend, inner, eps):
    (A, _), (B, _) = (matrix(backend, *each, density=0) for each in ((FEW, inner), (inner, FEW)))
    C, c = matrix(backend, FEW, FEW)
    assert_equals(smm.matmul(A, B, beta=2, out=C, eps=eps, keep_pattern=True), 2 * c)


@seeded(25)
@given(axes, axes, st.sampled_from(DTYPES), densities, seeds)
def test_any_elementwise_operation(backend, rows, columns, dtype, density, seed):
    A, a = matrix(backend, rows, columns, dtype, density, seed)
    B, b = matrix(backend, rows, columns, dtype, 0.4, seed + 1)
    factor = 2 + 1j if A.dtype.kind == "c" else np.float64(3)
    np.testing.assert_array_equal(A.to_dense(), a)
    for found, expected in [
        (A + B, a + b),
        (A - B, a - b),
        (A + A, a + a),
        (-A, -a),
        (factor * A, factor * a),
        (A / factor, a / factor),
        (A.T, a.T),
        (A.H, a.conj().T),
    ]:
        assert (found.dtype, found.device) == (A.dtype, backend.name)
        assert_equals(found, expected)
    wide = a.astype(np.promote_types(dtype, float))
    assert A.norm() == pytest.approx(np.linalg.norm(wide))
    assert smm.vdot(A, B) == pytest.approx(np.vdot(wide, b))


@seeded(25)
@given(axes, axes, st.sampled_from(DTYPES), densities, seeds)
def test_any_conversion(backend, tmp_path, rows, columns, dtype, density, seed):
    A, a = matrix(backend, rows, columns, dtype, density, seed)
    A.save(tmp_path / "a")
    for other in [
        BlockMatrix.from_blocks(*A.to_blocks(), device=backend.name),
        BlockMatrix.from_scipy(sparse.coo_array(a), rows, columns, device=backend.name),
        BlockMatrix.from_dense(put(backend, a), rows, columns, device=backend.name),
        BlockMatrix.load(tmp_path / "a", device=backend.name),
        A.to("cpu"),
        A.T.T,
    ]:
        for found, expected in zip(other.to_blocks(), A.to_blocks(), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(A.to_scipy().toarray(), a, strict=True)


@seeded(20)
@given(st.sampled_from([1e-5, 1e-3, 1e-1, 10]), st.sampled_from([1, -300, 0.01]), seeds)
def test_every_block_of_a_filtered_product_is_within_twice_eps(backend, eps, alpha, seed):
    sizes = FEW * 2
    (A, a), (B, b), (C, c) = (
        matrix(backend, sizes, sizes, seed=seed + i, decades=6) for i in range(3)
    )
    smm.matmul(A, B, alpha=alpha, beta=-1, out=C, eps=eps)
    assert norms_of(C.to_dense() - (alpha * a @ b - c), sizes, sizes).max() <= 2 * eps
    assert (C.block_norms() >= eps).all()


@pytest.mark.parametrize("share", [0.9, 1.1])
def test_small_products_are_skipped_only_if_all_of_them_together_are_below_eps(backend, share):
    row = np.array([[1] + [share / 100] * 99])
    A = BlockMatrix.from_dense(row, [1], [1] * 100, device=backend.name)
    B = BlockMatrix.from_dense(np.ones((100, 1)), [1] * 100, [1], device=backend.name)
    assert smm.matmul(A, B, eps=1).to_dense()[0, 0] == pytest.approx(1 if share < 1 else row.sum())


def test_keep_pattern_computes_exactly_the_blocks_of_out(backend):
    (A, a), (C, c) = (matrix(backend, FEW, FEW, density=0.3, seed=seed) for seed in (1, 2))
    before = C.to_blocks()
    smm.matmul(A, A, beta=3, out=C, keep_pattern=True, eps=1e-30)
    np.testing.assert_array_equal(C.to_blocks()[3], before[3])
    assert_equals(C, (c != 0) * (a @ a + 3 * c), 41)


def test_out_may_be_an_operand_and_copies_keep_their_values(backend):
    A, a = matrix(backend, FEW, FEW)
    copies = A.copy(), copy.copy(A), copy.deepcopy(A), A.filter(0), A.to(backend.name)
    smm.matmul(A, A, beta=1, out=A)
    assert_equals(A, a @ a + a, 41)
    for each in copies:
        assert_equals(each, a)


def test_beta_zero_does_not_read_out_and_alpha_zero_not_the_operands(backend):
    A, a = matrix(backend, FEW, FEW)
    assert_equals(smm.matmul(A, A, out=A * np.nan, keep_pattern=True), (a != 0) * (a @ a), 41)
    for multiply in (smm.matmul, smm.plan_matmul(A, A)):
        scaled = multiply(A * np.nan, A, alpha=0, beta=2, out=A.copy())
        assert_equals(scaled, 2 * a)
        assert (scaled.nblocks, multiply(A, A, alpha=0).nblocks) == (A.nblocks, 0)
    assert smm.matmul(A, A, alpha=0, out=A.copy(), keep_pattern=True).nblocks == A.nblocks


def test_a_product_filtered_down_to_nothing_still_applies_beta(backend):
    A, a = matrix(backend, FEW, FEW)
    assert smm.matmul(A, A, eps=1e9).nblocks == 0
    assert_equals(smm.matmul(A * 1e-9, A, beta=2, out=A.copy(), eps=1e-3), 2 * a)


def test_a_plan_serves_new_values_and_refuses_other_patterns(backend):
    (A, a), (B, b), (C, c) = (matrix(backend, FEW, FEW, seed=seed) for seed in range(3))
    plan = smm.plan_matmul(A, B)
    rebuilt = BlockMatrix.from_dense(3 * b, FEW, device=backend.name)
    assert plan(A, B).to_dense().tobytes() == (A @ B).to_dense().tobytes()
    assert_equals(plan(-A, rebuilt, alpha=2, beta=-1, out=C), -6 * a @ b - c, 300)
    with pytest.raises(ValueError, match="B has other blocks"):
        plan(A, A)
    single = BlockMatrix.from_dense(a.astype(np.float32), FEW, device=backend.name)
    with pytest.raises(ValueError, match="the plan is for float64"):
        plan(single, single)


def test_the_bits_depend_on_neither_batches_nor_threads(backend, monkeypatch):
    sizes = FEW * 4
    A, a = matrix(backend, sizes, sizes)
    whole = (A @ A).to_dense()
    assert_close(whole, a @ a, len(a))
    monkeypatch.setattr(backend.target.fitted, "batch_products", 300)
    monkeypatch.setattr(tasks, "KEPT_PAIRS", 300)
    monkeypatch.setattr("smm._devices.parallel._WORK_PER_THREAD", 1)
    monkeypatch.setenv("SMM_NUM_THREADS", "3")
    assert (
        (A @ A).to_dense().tobytes()
        == smm.plan_matmul(A, A)(A, A).to_dense().tobytes()
        == whole.tobytes()
    )


def test_more_batches_allocate_no_more_memory_in_all(cpu, monkeypatch):
    A, _ = matrix(cpu, [1] * 100, [1] * 100, density=0.1)
    empty, sizes = cpu.empty, []

    def counted(shape, dtype):
        sizes.append((array := empty(shape, dtype)).nbytes)
        return array

    def allocated(batch_products):
        monkeypatch.setattr(cpu.target.fitted, "batch_products", batch_products)
        sizes.clear()
        A @ A
        return sum(sizes)

    A @ A  # Fills what A keeps.
    monkeypatch.setattr(cpu, "empty", counted)
    assert allocated(1) == allocated(2**20) > 0


def test_long_rows_and_more_columns_than_one_word_of_the_summary(backend):
    a = sparse.random_array((3, 150), density=0.8, rng=0)
    b = sparse.random_array((150, 40_000), density=0.001, rng=1).tolil()
    b[:, 39_999] = 1
    A, B = (
        BlockMatrix.from_scipy(x, *([1] * n for n in x.shape), device=backend.name) for x in (a, b)
    )
    assert (A @ B).nblocks == (a @ b).nnz
    assert_equals(A @ B, (a @ b).toarray(), 150)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_blocks_larger_than_a_tile(backend, dtype):
    A, a = matrix(backend, [70, 33], [33, 70], dtype, density=1)
    assert_equals(A @ A.T, a @ a.T, 103)


def test_nan_stays_in_its_rows_and_is_never_filtered_away(backend):
    a, b = blocky(FEW, FEW, density=1), blocky(FEW, FEW, density=1, seed=1)
    a[5, 17] = np.nan
    A, B = (BlockMatrix.from_dense(x, FEW, eps=1e-9, device=backend.name) for x in (a, b))
    assert_equals(smm.matmul(A, B, eps=1e-9), a @ b, 41)
    assert A.filter(1e9).nblocks == 1


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_norms_neither_vanish_nor_overflow(backend, scale):
    a = blocky(FEW, FEW)
    A, norms = BlockMatrix.from_dense(a * scale, FEW, device=backend.name), norms_of(a, FEW, FEW)
    np.testing.assert_allclose(A.block_norms() / scale, norms[norms > 0])
    assert A.norm() / scale == pytest.approx(np.linalg.norm(a))


def test_filter_and_from_dense_leave_out_the_blocks_below_eps(backend):
    A, a = matrix(backend, FEW, MANY, decades=4)
    norms = norms_of(a, FEW, MANY)
    for each in (
        A.filter(0.05),
        BlockMatrix.from_dense(a, FEW, MANY, eps=0.05, device=backend.name),
    ):
        np.testing.assert_allclose(each.block_norms(), norms[norms >= 0.05])
        assert_equals(each, a * np.repeat(np.repeat(norms >= 0.05, FEW, 0), MANY, 1))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_filter_goes_by_the_exact_norms_and_leaves_them_as_they_are(backend, pieces, dtype):
    sizes = [1, 4, 2, 1, 3] * 3
    A, _ = matrix(backend, sizes, sizes, dtype, decades=3)
    norms = A.block_norms()
    for eps in np.sort(norms)[[5, len(norms) // 2, -5]]:
        fresh = A * 1
        np.testing.assert_allclose(fresh.filter(eps).block_norms(), norms[norms >= eps])
        np.testing.assert_array_equal(fresh.block_norms(), norms)


@pytest.mark.parametrize("dtype", DTYPES)
def test_trace_and_gershgorin_where_the_diagonal_crosses_blocks(backend, dtype):
    A, a = matrix(backend, FEW, [1, 20, 11, 9], dtype, 0.7)
    centres = a.diagonal()
    radii = np.abs(a).sum(axis=1) - np.abs(centres)
    assert A.trace() == pytest.approx(centres.sum(), rel=1e-5)
    assert isinstance(A.trace(), complex if "complex" in dtype else float)
    assert A.gershgorin() == pytest.approx(
        (min(centres.real - radii), max(centres.real + radii)), rel=1e-5
    )


@pytest.mark.parametrize("shape", [(), (0,), (3,), (37,)])
def test_a_product_with_a_dense_array_is_where_that_array_is(backend, shape):
    A, a = matrix(backend, MANY, FEW)
    dense = random_array(np.random.default_rng(0), (41, *shape), "float64")
    on_host, on_device = A @ np.asfortranarray(dense), A @ put(backend, dense)
    assert type(on_host) is np.ndarray
    assert isinstance(on_device, type(put(backend, dense)))
    for found in (on_host, get(backend, on_device)):
        assert_close(found, a @ dense, 41)


def test_blocks_may_come_in_any_order_and_are_copied(backend):
    data = np.arange(9.0)
    A = BlockMatrix.from_blocks(
        [1, 2], [2, 1], [0, 2, 4], [1, 0, 1, 0], put(backend, data), device=backend.name
    )
    data[:] = A.to_blocks()[4][:] = A.block(0, 0)[:] = -1
    assert A.to_dense().tolist() == [[1, 2, 0], [5, 6, 3], [7, 8, 4]]
    assert A.block(1, 0).tolist() == [[5, 6], [7, 8]]
    assert A.to_blocks()[3].tolist() == [0, 1, 0, 1]
    assert A.filter(6).block(1, 1).tolist() == [[0], [0]]


def test_the_identity(backend):
    assert_equals(BlockMatrix.identity(MANY, dtype="complex64", device=backend.name), np.eye(120))
    like = matrix(backend, MANY, MANY, "float32")[0].identity_like()
    assert (like.dtype, like.device, like.row_sizes.tolist()) == ("float32", backend.name, MANY)
    assert_equals(like, np.eye(120))
    with pytest.raises(ValueError, match=r"row_sizes.*col_sizes"):
        matrix(backend, [1, 2], [2, 1])[0].identity_like()


def test_bsr_brings_its_sizes_and_duplicates_add_up():
    bsr = sparse.bsr_array((np.arange(18.0).reshape(3, 2, 3), [1, 0, 1], [0, 3, 3]), (4, 6))
    A = BlockMatrix.from_scipy(bsr, device="cpu")
    assert (A.row_sizes.tolist(), A.col_sizes.tolist(), A.nblocks) == ([2, 2], [3, 3], 2)
    assert (A.to_scipy().format, A.to_scipy().blocksize, len(bsr.indices)) == ("bsr", (2, 3), 3)
    assert_equals(A, bsr.toarray())
    coo = sparse.coo_array(([1.0, 2.0], ([0, 0], [2, 2])), (3, 3))
    assert_equals(BlockMatrix.from_scipy(coo, [1, 2], device="cpu"), coo.toarray())


def test_host_data_goes_to_the_default_device_and_device_data_stays(emulated, monkeypatch):
    monkeypatch.setenv("SMM_DEVICE", "cpu")
    on_device = BlockMatrix.from_dense(emulated.upload(np.eye(2)), [2])
    assert (BlockMatrix.from_dense(np.eye(2), [2]).device, on_device.device) == ("cpu", "cuda:0")
    unpickled = pickle.loads(pickle.dumps(on_device))
    assert_equals(unpickled, np.eye(2))
    assert unpickled.device == "cuda:0"
    with pytest.raises(ValueError, match="A has device cuda:0, but B has cpu"):
        on_device @ BlockMatrix.identity([2])
    with pytest.raises(ValueError, match="dense has cuda:0"):
        BlockMatrix.identity([2]) @ emulated.upload(np.eye(2))


def eye(*sizes, dtype="float64"):
    return BlockMatrix.identity(sizes, dtype=dtype, device="cpu")


def blocks(**changes):
    good = {"row_sizes": [1, 2], "col_sizes": [1, 2], "indptr": [0, 1, 2], "indices": [0, 1]}
    return BlockMatrix.from_blocks(**{**good, "data": np.ones(5), **changes}, device="cpu")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda: eye(1, 2) @ eye(2, 1),
            ValueError,
            "A.col_sizes and B.row_sizes .* size 0 is 1 and 2",
        ),
        (lambda: eye(3) + eye(1, 2), ValueError, "there are 1 and 2"),
        (lambda: eye(3) - eye(3, dtype="float32"), TypeError, "B has float32"),
        (lambda: eye(3) + 1, TypeError, "pass a BlockMatrix"),
        (lambda: np.eye(3) + eye(3), TypeError, "pass a BlockMatrix"),
        (lambda: np.asarray(eye(3)), TypeError, "to_dense"),
        (lambda: eye(3) @ sparse.eye_array(3), TypeError, "from_scipy"),
        (lambda: eye(3).block(np.arange(2), 0), TypeError, "pass an integer"),
        (lambda: smm.MatmulPlan(eye(3), eye(3)), TypeError, "plan_matmul"),
        (lambda: eye(3) * eye(3), TypeError, "use @"),
        (lambda: smm.matmul(eye(3), eye(3), alpha=1j), TypeError, "blocks are real"),
        (lambda: eye(3) / 0, ValueError, "divisor is 0"),
        (lambda: np.eye(4) @ eye(3), ValueError, "of 3 columns"),
        (lambda: eye(3) @ np.ones(4), ValueError, "of 3 rows"),
        (lambda: eye(3).filter(np.nan), ValueError, "eps is nan"),
        (lambda: eye(3).block(0, 1), IndexError, "j is 1"),
        (lambda: eye(3).block(-1, 0), IndexError, "i is -1"),
        (lambda: eye(3, 0), ValueError, r"sizes\[1\] is 0"),
        (lambda: eye(8193), ValueError, "1 to 8192"),
        (lambda: eye(2.0), TypeError, "must hold integers"),
        (lambda: smm.matmul(eye(3), eye(3), beta=1), ValueError, "pass out"),
        (lambda: smm.matmul(eye(3), eye(3), keep_pattern=True), ValueError, "needs out"),
        (lambda: smm.matmul(eye(3), eye(3), out=eye(1, 2)), ValueError, "out.row_sizes"),
        (lambda: BlockMatrix(np.eye(3)), TypeError, "from_dense"),
        (lambda: BlockMatrix.from_dense(np.eye(3), [2, 2]), ValueError, r"add up to \(4, 4\)"),
        (lambda: BlockMatrix.from_dense(np.eye(3, dtype=int), [3]), TypeError, "int64"),
        (lambda: BlockMatrix.from_dense(np.ones((1, 2)), [1], [2]).trace(), ValueError, "square"),
        (lambda: BlockMatrix.from_scipy(sparse.eye_array(3).tocsr()), ValueError, "pass row_sizes"),
        (lambda: BlockMatrix.from_scipy(np.eye(3), [3]), TypeError, "SciPy sparse"),
        (lambda: blocks(indices=[0, 2]), IndexError, r"indices\[1\] is 2"),
        (lambda: blocks(indices=[0, 2**32 + 1]), IndexError, "is 4294967297"),
        (lambda: blocks(indptr=[0, 3, 2]), ValueError, "never fall"),
        (lambda: blocks(indptr=[0, 2]), ValueError, "need 3"),
        (lambda: blocks(data=np.ones(4)), ValueError, "have 5 elements"),
        (lambda: blocks(indptr=[0, 2, 2], indices=[1, 1], data=np.ones(4)), ValueError, "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, smm.SmmError)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "gfx90a"])
def test_other_architectures_are_right_on_the_emulator_and_compile(arch, emulate):
    backend, sources = emulate(arch)
    for dtype, sizes in (("float64", FEW), ("complex64", [3, 40])):
        A, a = matrix(backend, sizes, sizes, dtype, 0.8)
        assert_equals(smm.matmul(A, A.H, eps=1e-20) + A, a @ a.conj().T + a, 43)
        assert (A.trace(), smm.vdot(A, A)) == pytest.approx((a.trace(), np.vdot(a, a)), rel=1e-5)
    compiler = compiler_or_skip(backend.target)
    assert compiler.compile("\n".join(sources))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
def test_a_filtered_product_for_compute_sanitizer(cuda, sizes):
    A, a = matrix(cuda, sizes, sizes)
    assert_equals(smm.matmul(A, A.T, eps=1e-20) + A, a @ a.T + a, len(a))


def test_so_many_small_blocks_that_a_warp_takes_several(backend):
    sizes = [3, 7] * 34
    A, a = matrix(backend, sizes, sizes, density=0.2)
    assert_equals(A @ A, a @ a, len(a))


def test_a_matrix_does_not_keep_a_chain_of_transposes(cpu):
    A, a = matrix(cpu, FEW, MANY)
    X, patterns = A, weakref.WeakSet()
    for _ in range(20):
        X = X.T
        patterns.add(X._values.pattern)
    assert_equals(X, a)
    assert len(patterns) <= 3
    assert A.T.T._values.pattern is A.T.T._values.pattern


def test_long_stretches_of_empty_rows_cost_no_launches(backend, monkeypatch):
    monkeypatch.setattr(backend.target.fitted, "most_mask_words", 1)
    a, b = np.zeros((2, 200, 200))
    a[np.ix_([5, 7, 8, 199], [0, 8, 90])], b[np.ix_([0, 90], [3, 199])] = 2, 3
    A, B = (BlockMatrix.from_dense(each, [1] * 200, device=backend.name) for each in (a, b))
    launched, load = [], backend.load
    monkeypatch.setattr(
        backend, "load", lambda source: launched.append(source.name) or load(source)
    )
    assert_equals(A @ B, a @ b)
    assert launched.count("smm_spgemm_mark_products") == 2
    assert_equals((A + B).filter(2.5), b)
    assert_equals(A - B, a - b)
