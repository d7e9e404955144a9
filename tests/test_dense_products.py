"""A block matrix times a dense array, from either side, beside NumPy."""

import gc
import weakref

import numpy as np
import pytest
from cases import assert_close, compiler_or_skip, get, put, random_array
from emulator import EmulatedDevice
from matrices import FEW, MANY, matrix
from scipy import sparse
from scipy.sparse import linalg

import smm
from smm import BlockMatrix
from smm._codegen.fitted import Sm90
from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._devices import registry
from smm._devices.parallel import team_kernel
from smm._spmm import cpu as cpu_products
from smm._spmm import segments
from smm._spmm.kernels import light_kernel, segment_config, segment_kernel
from smm._spmm.rows import rows_of

OPS = {"N": lambda x: x, "T": np.transpose, "C": lambda x: x.conj().T}


def dense_array(*shape, dtype="float64"):
    return random_array(np.random.default_rng(1), shape, dtype)


def check_both_sides(backend, A, a, columns):
    for shape in columns:
        x = dense_array(a.shape[1], *shape, dtype=a.dtype)
        assert_close(get(backend, A @ put(backend, x)), a @ x, len(x))
        x = dense_array(*shape, len(a), dtype=a.dtype)
        assert_close(get(backend, put(backend, x) @ A), x @ a, len(a))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_vector_and_many_columns_on_either_side(backend, dtype):
    check_both_sides(backend, *matrix(backend, MANY, MANY[::-1], dtype), [(), (70,)])


def test_any_number_of_columns(backend):
    A, a = matrix(backend, FEW, FEW)
    check_both_sides(backend, A, a, [(0,), (1,), (2,), (37,)])


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "float32"), ("gfx90a", "complex128")])
def test_the_engines_of_other_gpus(emulated, monkeypatch, arch, dtype):
    other = EmulatedDevice(arch, seed=3)
    other.name = "cuda:0"
    monkeypatch.setitem(registry._opened, "cuda:0", other)
    A, a = matrix(other, [23, 40, 5], [5, 13] * 40, dtype, 0.9)
    for x in dense_array(720, dtype=dtype), dense_array(720, 38, dtype=dtype):
        assert_close(A @ x, a @ x, 720)


@pytest.mark.parametrize(
    ("rows", "columns", "density"),
    [
        ([300, 1, 70], [400, 2, 270], 0.8),
        ([2], [1, 3, 2] * 900, 1),
        ([1, 2, 1] * 200, [2, 1] * 100, 0.02),
        ([4] * 90, [4] * 80, 0.1),
        ([3, 9], [2, 2], 0),
        ([], [2, 2], 1),
    ],
    ids=["huge blocks", "one dense row", "tiny rows", "one size", "no blocks", "no rows"],
)
def test_patterns_of_any_shape(backend, monkeypatch, rows, columns, density):
    monkeypatch.setattr(cpu_products, "_LEAST_SHARE_WORK", 500)
    A, a = matrix(backend, rows, columns, density=density) if rows else empty_matrix(backend)
    check_both_sides(backend, A, a, [(), (4,)])


def empty_matrix(backend):
    return BlockMatrix.from_dense(a := np.zeros((0, 4)), [], [2, 2], device=backend.name), a


def test_an_arrow_is_shared_evenly_between_warps_and_threads(emulated):
    a = np.diag(dense_array(1500))
    a[0] = a[:, 0] = dense_array(1500)
    A = BlockMatrix.from_scipy(sparse.bsr_array(a, blocksize=(1, 1)), device="cuda")
    emulated.launched.clear()
    assert_close(A @ a[0], a @ a[0], 1500)
    assert ["light" in name for name in emulated.launched] == [False, True]
    with A._queue() as queue:
        shares = segments.share_out(rows_of(queue, A._values.pattern, "N"), 1, 10, 64)
    assert shares.segments["depth"].tolist() == [150] * 10
    assert shares.light_rows.tolist() == [*range(1, 1500)]


def test_what_no_block_meets_stays_out_of_the_result(backend):
    a = np.kron(np.eye(3), np.ones((5, 5)))
    A, x = BlockMatrix.from_dense(a, [5] * 3, device=backend.name), np.ones((15, 4))
    x[5:10] = np.nan
    np.testing.assert_array_equal(A @ x, 5 * x)
    np.testing.assert_array_equal(A @ x[:, 0], 5 * x[:, 0])


@pytest.fixture
def banded(monkeypatch):
    """Small products get bands too."""
    shape = Sm90.dense_shape._replace(least_banded_columns=3, least_banded_terms=0)
    monkeypatch.setattr(Sm90, "dense_shape", shape)


@pytest.mark.usefixtures("banded")
@pytest.mark.parametrize("op", "NT")
@pytest.mark.parametrize("n", [37, 70])
def test_short_rows_in_bands_keep_their_own_sums(backend, op, n):
    short, long = [13, 5, 5, 1, 2, 7, 3, 5, *[1] * 9, 6], [5, 13, 1] * 25
    A, a = matrix(backend, *((short, long) if op == "N" else (long, short)), density=0.7)
    a, x = OPS[op](a), dense_array(475, n)
    old, expected = dense_array(len(a), n), a @ x
    found = smm.matmul(A, x, op_a=op, alpha=2, beta=-1, out=old.copy())
    assert_close(found, 2 * expected - old, 950)
    x[30, 1], meets = np.inf, a[:, 30] != 0
    expected[meets, 1] = np.inf * a[meets, 30]
    assert 0 < meets.sum() < len(a)
    assert_close(smm.matmul(A, x, op_a=op), expected, 475)


@pytest.mark.gpu
@pytest.mark.usefixtures("banded")
@pytest.mark.parametrize(("sizes", "n"), [([6] * 8, 70), ([23] * 3, 256), ([5, 13] * 3, 1)])
def test_a_dense_product_for_compute_sanitizer(cuda, sizes, n):
    (A, a), x = matrix(cuda, sizes, [13] * 100, density=0.9), dense_array(1300, n)
    assert_close(A @ x, a @ x, 1300)


@pytest.mark.usefixtures("banded")
@pytest.mark.parametrize(("density", "has_bands"), [(0.9, True), (0.15, False)])
def test_only_rows_that_share_columns_form_bands(emulated, density, has_bands):
    (A, a), x = matrix(emulated, [6] * 8, [13] * 100, density=density), dense_array(1300, 70)
    emulated.launched.clear()
    assert_close(A @ x, a @ x, 1300)
    assert any("find_members" in name for name in emulated.launched) == has_bands
    indices = weakref.ref(A._values.pattern.indices)
    del A
    gc.collect()
    assert indices() is None


def test_columns_at_an_odd_address(backend):
    (A, a), x = matrix(backend, FEW, FEW), dense_array(1 + 41 * 70)
    shifted = backend.upload(x).view(1, 41, 70).exported()
    assert_close(get(backend, A @ shifted), a @ x[1:].reshape(41, 70), 41)


def test_the_bits_do_not_depend_on_the_order_of_warps(emulated, monkeypatch):
    (A, _), x = matrix(emulated, [5, 13], [5, 13] * 150, density=1), dense_array(2700, 3)
    first = A @ x
    monkeypatch.setattr(emulated, "seed", 7)
    np.testing.assert_array_equal(A @ x, first)


@pytest.mark.parametrize("columns", [(), (600,)])
def test_nor_on_the_number_of_threads(cpu, monkeypatch, columns):
    (A, a), x = matrix(cpu, [13] * 40 + [300], [13] * 60, density=1), dense_array(780, *columns)
    monkeypatch.setenv("SMM_NUM_THREADS", "1")
    assert_close(first := A @ x, a @ x, 780)
    monkeypatch.setenv("SMM_NUM_THREADS", "3")
    np.testing.assert_array_equal(A @ x, first)


def test_a_real_matrix_times_a_complex_array_is_complex(backend):
    (A, a), x = matrix(backend, FEW, FEW), dense_array(41, dtype="complex128")
    assert_close(get(backend, A @ put(backend, x)), a @ x, 41)
    assert_close(A.rmatvec(x), a.T @ x, 41)
    x = dense_array(3, 41, dtype="complex128")
    assert_close(x @ A, x @ a, 41)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("float32", "float64"), ("float32", "complex128"), ("float32", "int64"),
        ("float32", "int8"), ("complex64", "float64"), ("float64", "complex64"),
    ],
)  # fmt: skip
def test_matvec_promotes_as_numpy_does(backend, dtype, given):
    A, a = matrix(backend, FEW, FEW, dtype)
    x = (np.arange(41) / 7 * (1 + 2j if "complex" in given else 1)).astype(given)
    for found, expected in (A.matvec(x), a @ x), (A.rmatvec(x), a.conj().T @ x):
        assert found.dtype == expected.dtype
        assert_close(found, expected, 41 * 6)


@pytest.mark.parametrize("columns", [(), (5,)])
@pytest.mark.parametrize(("alpha", "beta"), [(2, 0), (1, 1), (-1.5, 0.5), (0, 3), (0, 0), (2j, 1j)])
def test_factors_and_out(backend, columns, alpha, beta):
    A, a = matrix(backend, FEW, FEW, density=0.3)
    dtype = np.result_type(alpha, 1.0)
    x, old = dense_array(41, *columns, dtype=dtype), dense_array(41, *columns, dtype=dtype)[::-1]
    for place in (lambda array: put(backend, array)), np.asarray:
        out = place(old.copy() if beta else np.full_like(old, np.nan))
        assert smm.matmul(A, place(x), alpha=alpha, beta=beta, out=out) is out
        found = out if isinstance(out, np.ndarray) else get(backend, out)
        assert_close(found, alpha * a @ x + beta * old, 82)


@pytest.mark.parametrize("op_b", OPS)
@pytest.mark.parametrize("op_a", OPS)
def test_ops_on_either_side(backend, op_a, op_b):
    A, a = matrix(backend, [5, 2], [2, 5, 5], "complex128", 0.8)
    for shape in (), (3,):
        op_of_a = OPS[op_a](a)
        x = dense_array(op_of_a.shape[1], *shape, dtype=a.dtype)
        found = smm.matmul(A, OPS[op_b](x), op_a=op_a, op_b=op_b, alpha=1j)
        assert_close(found, 1j * op_of_a @ x, 12)
        x = dense_array(*shape, len(op_of_a), dtype=a.dtype)
        out = np.ones((*shape, op_of_a.shape[1]), a.dtype)
        smm.matmul(OPS[op_b](x), A, op_a=op_b, op_b=op_a, alpha=1j, beta=2j, out=out)
        assert_close(out, 1j * x @ op_of_a + 2j, 12)


def test_a_plan_takes_new_values_of_both_factors(backend):
    (A, a), x = matrix(backend, FEW, FEW), dense_array(41, 3)
    plan = smm.plan_matmul(A, put(backend, x), op_a="T")
    twice = BlockMatrix.from_dense(2 * a, FEW, device=backend.name)
    assert_close(get(backend, plan(twice, put(backend, -x), alpha=3)), -6 * a.T @ x, 250)


def test_a_planned_product_is_replayed_with_new_values(driver):
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    (A, a), x = matrix(gpu, [5, 13], [5, 13] * 40, density=1), dense_array(720)
    given, out = gpu.upload(x), gpu.empty(18, "float64")
    plan, unplanned = smm.plan_matmul(A, given), A.T
    driver.begin_capture(stream)
    plan(A, given, out=out, stream=stream)
    with pytest.raises(ValueError, match="make a plan beforehand"):
        smm.matmul(given, unplanned, out=out, stream=stream)
    graph = driver.end_capture(stream)
    del A, plan
    for factor in 2, 3:
        with gpu.queue(stream) as queue:
            queue.copy(given, gpu.upload(factor * x))
        graph.replay(driver.stream(stream))
        assert_close(gpu.download(out, stream), factor * a @ x, 2160)
    graph.destroy()


V, EYE = np.ones(3), lambda size=3: BlockMatrix.identity([size], device="cpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: EYE() @ np.ones((3, 1, 1)), ValueError, "a vector or a matrix of 3 rows"),
        (lambda: EYE() @ np.ones(3, "complex64"), TypeError, "use one dtype"),
        (lambda: (1j * EYE()) @ V, TypeError, "use one dtype"),
        (lambda: EYE().matvec(EYE()), ValueError, "to_dense"),
        (lambda: V @ EYE(4), ValueError, "of 4 columns"),
        (lambda: smm.matmul(EYE(), V, beta=1), ValueError, "no out"),
        (lambda: smm.matmul(EYE(), V, alpha=1j), TypeError, "alpha is 1j"),
        (lambda: smm.matmul(EYE(), V, eps=1e-6), ValueError, "eps is only for"),
        (lambda: smm.matmul(V, EYE(), keep_pattern=True), ValueError, "keep_pattern is only for"),
        (lambda: smm.matmul(EYE(), V, out=V), ValueError, "out shares memory with B"),
        (lambda: smm.matmul(EYE(), V, out=np.ones(4)), ValueError, r"the product has \(3,\)"),
        (lambda: smm.matmul(EYE(), V, out=np.ones(6)[::2]), ValueError, "not C-contiguous"),
        (lambda: smm.matmul(EYE(), V, out=V + 0j), TypeError, "out has dtype complex128"),
        (lambda: smm.matmul(EYE(), V, out=EYE()), TypeError, "out has type BlockMatrix"),
        (lambda: smm.plan_matmul(V, EYE()), TypeError, "needs a BlockMatrix"),
        (lambda: smm.plan_matmul(EYE(), V)(EYE(), np.eye(3)), ValueError, r"shape \(3,\); plan"),
        (lambda: smm.plan_matmul(EYE(), V)(EYE().filter(9), V), ValueError, "other blocks"),
        (lambda: smm.plan_matmul(EYE(), V)(EYE(), EYE()), TypeError, "for a dense array"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, smm.SmmError)


def test_scipys_solvers_take_a_block_matrix(backend):
    _, a = matrix(backend, FEW, FEW)
    a, b = a + a.T + 40 * np.eye(41), dense_array(41)
    A = BlockMatrix.from_dense(a, FEW, device=backend.name)
    np.testing.assert_allclose(linalg.cg(A, b, rtol=1e-12)[0], np.linalg.solve(a, b))
    np.testing.assert_allclose(linalg.eigsh(A, 2, which="LA")[0], np.linalg.eigvalsh(a)[-2:])


def test_so_do_those_that_need_the_adjoint(cpu):
    A, a = matrix(cpu, MANY, FEW, "complex128", 1)
    b = dense_array(len(a))
    solution = linalg.lsqr(A, b, atol=1e-14, btol=1e-14, iter_lim=500)[0]
    np.testing.assert_allclose(solution, np.linalg.lstsq(a, b)[0])
    largest = linalg.svds(A, 1, return_singular_vectors=False)
    np.testing.assert_allclose(largest, np.linalg.norm(a, 2))


def test_what_a_product_has_learnt_goes_with_the_matrix(backend):
    A, a = matrix(backend, FEW, FEW)
    assert_close(A @ a[0] + a[0] @ A, a @ a[0] + a[0] @ a, 82)
    indices = weakref.ref(A._values.pattern.indices)
    del A
    gc.collect()
    assert indices() is None


@pytest.mark.parametrize(
    ("platform", "arch", "dtype", "op"),
    [
        ("cuda", "sm_75", "float32", "T"),
        ("cuda", "sm_80", "complex64", "C"),
        ("cuda", "sm_90", "float64", "N"),
        ("hip", "gfx90a", "float32", "N"),
        ("hip", "gfx942", "complex128", "C"),
    ],
)
def test_the_vendors_compilers_take_the_kernels(platform, arch, dtype, op):
    target, dtype = gpu_target(platform, arch), np.dtype(dtype)
    rows = BlockMatrix.identity([16, 23], device="cpu")._values.pattern.rows
    configs = (
        segment_config(target, dtype, op, rows, n, has_pairs=dtype.kind == "f") for n in (1, 64)
    )
    sources = [segment_kernel(target, op, config) for config in configs]
    sources += light_kernel(target, dtype, op), team_kernel("spmm/rearrange", dtype)(target)
    binary = compiler_or_skip(target).compile("\n".join(source.text for source in sources))
    assert not [source.name for source in sources if source.name.encode() not in binary]
