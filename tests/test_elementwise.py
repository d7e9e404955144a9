"""Element-wise operations and reductions agree with NumPy, on equal patterns and on others."""

import numpy as np
import pytest
from cases import assert_close, compiler_or_skip, get, put, random_array, seeded
from hypothesis import given
from hypothesis import strategies as st
from matrices import (
    FEW,
    MANY,
    assert_equals,
    axes,
    blocky,
    densities,
    dtypes,
    eye,
    mask_of,
    matrix,
    norms_of,
    seeds,
)

import smm
from smm import BlockMatrix
from smm._core.checks import DTYPES
from smm._core.libraries import look_at
from smm._sparse import flat


def pair(backend, rows, columns, dtype, density, seed, is_alike):
    A, a = matrix(backend, rows, columns, dtype, density, seed)
    b = blocky(rows, columns, dtype, 1 if is_alike else 0.5, seed + 1)
    b *= mask_of(A) if is_alike else 1
    return A, a, BlockMatrix.from_dense(b, rows, columns, device=backend.name), b


@seeded(16)
@given(axes, axes, dtypes, densities, seeds, st.booleans())
def test_any_two_matrices(backend, pieces, rows, columns, dtype, density, seed, is_alike):
    A, a, B, b = pair(backend, rows, columns, dtype, density, seed, is_alike)
    in_a, in_b = mask_of(A), mask_of(B)
    for found, expected, mask in [
        (A - B, a - b, in_a | in_b),
        (smm.add(A, B, alpha=-3, beta=0.5), -3 * a + 0.5 * b, in_a | in_b),
        (A.multiply(B), a * b, in_a & in_b),
        (A.restrict(B), a * in_b, in_b),
    ]:
        assert (found.dtype, found.device) == (A.dtype, backend.name)
        assert_equals(found, expected)
        np.testing.assert_array_equal(mask_of(found), mask)
    assert smm.vdot(A, B) == pytest.approx(np.vdot(a.astype(complex), b), rel=1e-12, abs=1e-12)
    farthest = float(np.abs(a.astype(complex) - b).max(initial=0))
    assert smm.allclose(A, B, rtol=0, atol=farthest * 1.000001)
    assert smm.allclose(A, B, rtol=0, atol=farthest * 0.999999) == (farthest == 0)


@seeded(16)
@given(axes, axes, dtypes, densities, seeds)
def test_any_one_matrix(backend, pieces, rows, columns, dtype, density, seed):
    A, a = matrix(backend, rows, columns, dtype, density, seed)
    rng, wide = np.random.default_rng(seed), a.astype(complex)
    left, right = (random_array(rng, (count,), dtype) for count in a.shape)
    same_number = np.eye(len(rows), len(columns), dtype=bool).repeat(rows, 0).repeat(columns, 1)
    for found, expected in [(A.conj(), a.conj()), (A.real, a.real), (A.imag, a.imag), (A.T, a.T)]:
        np.testing.assert_array_equal(found.to_dense(), expected, strict=True)
    assert_equals(A.scale(left, put(backend, right)), left[:, None] * a * right)
    assert_equals(
        A.scale(cols=range(a.shape[1])) / 100, a * np.arange(a.shape[1], dtype=dtype) / 100
    )
    np.testing.assert_array_equal(mask_of(A.block_diagonal()), mask_of(A) & same_number)
    np.testing.assert_array_equal(A.block_diagonal().to_dense(), a * same_number)
    np.testing.assert_array_equal(A.diagonal(), a.diagonal(), strict=True)
    assert A.max_abs() == pytest.approx(np.abs(wide).max(initial=0), rel=1e-15)
    assert A.norm() == pytest.approx(np.linalg.norm(wide), rel=1e-13)
    if a.size:
        norms = norms_of(wide, rows, columns)
        np.testing.assert_allclose(A.block_norms(), norms[norms > 0], rtol=1e-13)


@seeded(8)
@given(axes.filter(len), dtypes, densities, seeds)
def test_any_square_matrix(backend, pieces, rows, dtype, density, seed):
    A, a = matrix(backend, rows * 2, rows[::-1] * 2, dtype, density, seed)
    centres = (a := a.astype(complex)).diagonal()
    radii = np.abs(a - np.diag(centres)).sum(axis=1)
    assert A.trace() == pytest.approx(centres.sum(), rel=1e-12, abs=1e-12)
    assert A.gershgorin() == pytest.approx((min(centres.real - radii), max(centres.real + radii)))


def test_a_trace_passes_over_billions_of_empty_rows():
    sizes, last = [*[8191] * 300_000, 70], [300_000]
    A = BlockMatrix.from_coo(sizes, sizes, last, last, [np.ones((70, 70))], device="cpu")
    assert A.trace() == 70


@pytest.mark.parametrize("dtype", DTYPES)
def test_astype_gives_what_numpy_gives(backend, dtype):
    A, a = matrix(backend, FEW, FEW, dtype)
    for other in DTYPES:
        if "complex" in dtype and "complex" not in other:
            with pytest.raises(smm.SmmError, match=r"A\.real"):
                A.astype(other)
        else:
            np.testing.assert_array_equal(A.astype(other).to_dense(), a.astype(other), strict=True)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_real_matrix_times_something_complex_is_complex(backend, dtype):
    A, a, B, b = pair(backend, FEW, FEW, dtype, 0.5, 0, is_alike=False)
    phases = np.exp(1j * np.arange(41)).astype(np.result_type(dtype, 1j))
    for found, expected in [
        ((1 - 2j) * A, (1 - 2j) * a),
        (A / np.complex128(2j), a / 2j),
        (smm.add(A, B, beta=1j), a + 1j * b),
        (smm.add(A, A, alpha=1j), 1j * a + a),
        (A.scale(np.ones(41), phases), a * phases),
        (A * (2 + 0j), a * 2),
    ]:
        assert found.dtype == expected.dtype
        assert_equals(found, expected)


def test_a_term_whose_factor_is_zero_is_not_read(backend):
    A, a = matrix(backend, FEW, FEW)
    spoilt = matrix(backend, FEW, FEW, seed=1)[0] * np.nan
    assert_equals(smm.add(A, spoilt, alpha=2, beta=0), 2 * a)
    assert_equals(smm.add(spoilt, A, alpha=0, beta=3), 3 * a)
    assert smm.add(spoilt, spoilt, alpha=0, beta=0).nblocks == 0


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("scale", [1e-310, 1e-200, 1e200, 1e305])
def test_norms_of_large_and_small_blocks_neither_vanish_nor_overflow(backend, dtype, scale):
    a = blocky(sizes := [1, 2, 60], sizes, dtype, density=1)
    A = BlockMatrix.from_dense(a * scale, sizes, device=backend.name)
    np.testing.assert_allclose(A.block_norms() / scale, norms_of(a, sizes, sizes).ravel())
    assert (A.norm() / scale, A.max_abs() / scale) == pytest.approx(
        (np.linalg.norm(a), np.abs(a).max())
    )


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
@pytest.mark.parametrize("place", [0, 1500, -1])
def test_reductions_pass_on_what_is_not_finite(backend, dtype, value, place):
    data = np.zeros(51 * 51, dtype)
    data[place] = -value
    A = BlockMatrix.from_blocks([51], [51], [0, 1], [0], data, device=backend.name)
    np.testing.assert_array_equal([A.norm(), A.max_abs(), *A.block_norms()], [value] * 3)


@pytest.mark.parametrize("equal_nan", [False, True])
def test_allclose_treats_each_pair_of_numbers_as_numpy_does(backend, equal_nan):
    numbers = [0, 1e-9, 1, 1.000005, 1.00002, 1 + 1j, np.inf, -np.inf, np.nan]
    ones = [BlockMatrix.from_dense([[complex(x)]], [1], device=backend.name) for x in numbers]
    found = [[smm.allclose(X, Y, equal_nan=equal_nan) for Y in ones] for X in ones]
    np.testing.assert_array_equal(found, np.isclose(np.c_[numbers], numbers, equal_nan=equal_nan))


@pytest.mark.parametrize("divisor", [1.5e308 + 1.5e308j, 1.7e308])
def test_a_divisor_whose_reciprocal_would_vanish_or_lose_digits(backend, divisor):
    A = BlockMatrix.from_dense([[1e300 + 0j]], [1], device=backend.name)
    assert (A / divisor).trace() == pytest.approx(1e290 / (divisor / 1e10), rel=4e-16, abs=0)


def test_a_real_factor_keeps_an_infinite_part_from_the_other(backend):
    A = BlockMatrix.from_dense([[complex(np.inf, 5)]], [1], device=backend.name)
    B = BlockMatrix.from_dense([[1j]], [1], device=backend.name)
    for found in A + B, B + A, smm.add(A, B, alpha=1 + 0j), 1.2 * A, A.scale([1.2]):
        assert found.trace() == complex(np.inf, 6)


@pytest.mark.parametrize("has_host_copy", [False, True])
def test_equal_patterns_are_compared_once_and_others_told_apart(emulated, has_host_copy):
    def built(M):
        if has_host_copy:
            return BlockMatrix.from_blocks(*M.to_blocks(), device="cuda")
        return M @ M.identity_like()

    M, a = matrix(emulated, FEW, FEW)
    A, B, C = built(M), built(M), built(M)
    emulated.launched.clear()
    for found in A + B, B + C, A + C, C + B:
        assert found._values.pattern in (A._values.pattern, B._values.pattern, C._values.pattern)
    comparisons = 0 if has_host_copy else 2
    assert emulated.launched.count("smm_sparse_compare") == comparisons
    assert len(emulated.launched) == comparisons + 4
    assert_equals(found, 2 * a)
    for x, y in ([[1.0, 0], [0, 0]], [[0, 1.0], [0, 0]]), ([[1.0, 0], [0, 0]], [[0, 0], [1.0, 0]]):
        X, Y = (built(BlockMatrix.from_dense(each, [1, 1], device="cuda")) for each in (x, y))
        assert_equals(X + Y, np.add(x, y))


def test_the_bits_of_a_reduction_depend_on_neither_threads_nor_their_order(backend, monkeypatch):
    monkeypatch.setattr(flat, "PIECE", 8)
    monkeypatch.setattr(flat, "_MOST_LEAVES", 300)
    monkeypatch.setattr(flat, "_trees", {})
    A, a, B, b = pair(backend, MANY, MANY, "float64", 0.7, 0, is_alike=False)
    first = A.norm(), smm.vdot(A, B)
    assert first == pytest.approx((np.linalg.norm(a), np.vdot(a, b)), rel=1e-12)
    monkeypatch.setattr("smm._devices.parallel._WORK_PER_THREAD", 1)
    monkeypatch.setenv("SMM_NUM_THREADS", "3")
    monkeypatch.setattr(backend, "seed", 5, raising=False)
    assert (A.norm(), smm.vdot(A, B)) == first


def test_data_is_the_matrixs_own_and_read_only(backend):
    A, a = matrix(backend, FEW, FEW)
    *_, indptr, indices, data = A.to_blocks()
    for found, expected in (A.indptr, indptr), (A.indices, indices), (get(backend, A.data), data):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert look_at(A.data).pointer == A._values.data.pointer
    assert not any(look_at(each).writable for each in (A.data, A.indptr, A.indices))
    assert_equals(A.with_data(A.data, copy=False), a)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_with_data_copies_unless_told_not_to(backend, dtype):
    A, a = matrix(backend, FEW, FEW)
    data = (2 * A.to_blocks()[4]).astype(dtype)
    own = backend.upload(np.r_[data[:1], data]).view(1, len(data)).exported()  # Not aligned.
    B, C, D = (A.with_data(x, copy=copy) for x, copy in ((data, True), (own, True), (own, False)))
    data[:] = 0
    assert [look_at(x.data).pointer == look_at(own).pointer for x in (C, D)] == [False, True]
    for each in B, C, D:
        assert_close((each + D).to_dense(), (4 * a).astype(dtype), 1)
        assert smm.vdot(each, D) == pytest.approx(4 * np.vdot(a, a), rel=1e-6)


def every_operation(device, dtype):
    A, a, B, _ = pair(device, [3, 40], [3, 40], dtype, 0.8, 0, is_alike=False)
    for Y in A * 2, B:
        _ = A + Y, A.multiply(Y), smm.vdot(A, Y), smm.allclose(A, Y)
    assert_equals(A.conj().imag.astype("complex64").scale(np.ones(43)), -a.imag.astype("complex64"))
    assert (A.max_abs(), A.norm()) == pytest.approx((np.abs(a).max(), np.linalg.norm(a)), rel=1e-5)
    assert A.gershgorin()[0] < 0
    back = BlockMatrix.from_scipy(A.to_scipy(), [40, 3], device=device.name).reblock([1, 42])
    assert_equals(back.with_blocks([0, 0], [0, 0], [1, -1], add=True), a)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "float32"), ("gfx90a", "complex128")])
def test_other_architectures_are_right_on_the_emulator_and_compile(arch, dtype, emulate):
    backend, sources = emulate(arch)
    every_operation(backend, dtype)
    assert compiler_or_skip(backend.target).compile("\n".join(sources))


@pytest.mark.gpu
def test_every_operation_for_compute_sanitizer(cuda):
    every_operation(cuda, "complex64")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: eye(3) + 1.0, TypeError, "no sum with .* float.*identity_like"),
        (lambda: smm.add(eye(3), np.eye(3)), TypeError, "B has type ndarray"),
        (lambda: smm.add(eye(3), eye(3), alpha="2"), TypeError, "alpha has type str"),
        (lambda: eye(3).multiply(2), TypeError, "pass a BlockMatrix"),
        (lambda: eye(3).restrict(eye(1, 2)), ValueError, "A.row_sizes and B.row_sizes"),
        (lambda: eye(3).astype(int), TypeError, "use one of float64"),
        (lambda: eye(1, 2).scale([1, 2]), ValueError, "vector of 3 factors"),
        (lambda: eye(3).scale(cols=2.0), TypeError, r"use 2.0 \* A"),
        (lambda: eye(3).scale(["a"] * 3), TypeError, "dtype of rows"),
        (lambda: eye(3).with_data(np.eye(3)), ValueError, "have 9 elements"),
        (lambda: eye(3).with_data(np.ones(9), copy="no"), TypeError, "True or False"),
        (lambda: smm.allclose(eye(3), eye(3), atol=-1), ValueError, "atol is -1"),
        (lambda: smm.allclose(eye(3), eye(3, dtype="float32")), TypeError, "one dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, smm.SmmError)


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("sizes", [[1] * 45, [1, 1, 2, 40, 5] * 3], ids=["tiny", "ragged"])
def test_one_vector_scales_the_rows_and_columns_of_many_blocks(backend, sizes):
    A, a = matrix(backend, sizes, sizes, density=0.8)
    v = np.linspace(0.5, 1, len(a))
    assert_equals(A.scale(v, v), v[:, None] * a * v)
