"""The solvers give what diagonalising gives, or an error that names the cause."""

import math

import numpy as np
import pytest
from scipy import linalg as scipy_linalg
from scipy import sparse
from spectra import chain, dense_density, of_levels, with_levels

import smm
from smm import BlockMatrix, linalg
from smm._core.checks import DTYPES
from smm._linalg import purification
from smm._linalg.lanczos import Interval


def blocked(dense, sizes=None, device="cpu"):
    if sizes is None:
        sizes = np.diff([*range(0, len(dense), 3), len(dense)])
    return BlockMatrix.from_dense(dense, sizes, device=device)


def error_of(found, expected):
    return abs(found.to_dense() - expected).max() / np.linalg.norm(expected, 2)


def two_bands(gap, below=20, above=16):
    return np.r_[np.linspace(-1, -gap / 2, below), np.linspace(gap / 2, 1, above)]


def check_density(h, s, occupied, bound, sizes=None, device="cpu", **options):
    H, S = (None if each is None else blocked(each, sizes, device) for each in (h, s))
    result = linalg.density_matrix(H, S, n_occupied=occupied, **options)
    expected, (low, high) = dense_density(h, s, occupied, options.get("temperature", 0))
    assert result.density.dtype == h.dtype
    assert error_of(result.density, expected) < bound
    assert result.band_energy == pytest.approx(2 * np.vdot(expected, h).real, rel=bound)
    return result, low, high


POWERS = {
    "inverse_sqrt": lambda s: scipy_linalg.inv(scipy_linalg.sqrtm(s)),
    "sqrt": scipy_linalg.sqrtm,
    "inverse": scipy_linalg.inv,
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_solver_agrees_with_scipy(dtype):
    h, s, sizes = chain(24, 1, dtype)
    H, S, bound = blocked(h, sizes), blocked(s, sizes), 200 * float(np.finfo(dtype).eps)
    for name, expected in POWERS.items():
        assert error_of(getattr(linalg, name)(S, eps=0), expected(s)) < bound
    assert error_of(linalg.sign(H, eps=0), scipy_linalg.signm(h)) < bound
    assert error_of(linalg.matrix_function(H, np.exp, eps=0), scipy_linalg.expm(h)) < bound
    _, low, high = found = check_density(h, s, 24, bound, sizes, eps=0)
    assert found[0].chemical_potential == pytest.approx((low + high) / 2, abs=(high - low) / 4)
    check_density(h, s, 24, bound, sizes, eps=0, temperature=0.2)


@pytest.mark.parametrize("eps", [1e-4, 1e-8])
def test_a_filter_keeps_results_sparse_and_within_a_few_eps(eps):
    h, s, sizes = chain(120, 1)
    H, S = blocked(h, sizes).filter(eps / 100), blocked(s, sizes).filter(eps / 100)
    results = [(getattr(linalg, name)(S, eps=eps), power(s)) for name, power in POWERS.items()]
    results += [
        (linalg.sign(H, eps=eps), of_levels(np.sign, h)),
        (linalg.matrix_function(S, np.log, eps=eps), of_levels(np.log, s)),
        (linalg.density_matrix(H, S, n_occupied=120, eps=eps).density, dense_density(h, s, 120)[0]),
    ]
    for found, expected in results:
        assert error_of(found, expected) < 10 * eps
        assert found.nblocks < 120**2 / 3


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_density_matrix_on_a_gpu(request, device):
    request.getfixturevalue(device)
    h, s, sizes = chain(4 if device == "emulated" else 200, 1)
    result, *_ = check_density(h, s, len(sizes), 1e-6, sizes, "cuda", eps=1e-7)
    assert result.density.device == "cuda:0"


@pytest.mark.parametrize("temperature", [1e-3, 0.03, 10])
@pytest.mark.parametrize(("dtype", "occupied"), [("float64", 30), ("complex128", 7.5)])
def test_a_metal_at_a_temperature(dtype, occupied, temperature):
    h, s, sizes = chain(24, 0, dtype)
    options = {"eps": 1e-9, "temperature": temperature}
    result, level, _ = check_density(h, s, occupied, 1e-7, sizes, **options)
    assert result.chemical_potential == pytest.approx(level, abs=1e-6)
    assert smm.vdot(result.density, blocked(s, sizes)) == pytest.approx(occupied, abs=1e-6)


def test_a_first_guess_of_the_chemical_potential_is_refined_even_if_it_is_near():
    h = -np.eye(200, k=1) - np.eye(200, k=-1)
    result, level, _ = check_density(h, None, 70, 1e-7, [20] * 10, eps=1e-7, temperature=0.002)
    assert result.chemical_potential == pytest.approx(level, abs=1e-7)


def test_a_few_carriers_in_an_insulator():
    h = with_levels(two_bands(1))
    result, level, _ = check_density(h, None, 20.001, 1e-7, [18, 18], eps=1e-8, temperature=0.002)
    assert result.chemical_potential == pytest.approx(level, abs=1e-5)


def test_a_temperature_far_below_the_gap_costs_nothing():
    h = with_levels(two_bands(1))
    cold, warm = (check_density(h, None, 20, 1e-7, eps=1e-8, temperature=t)[0] for t in (0, 1e-3))
    assert warm.iterations == cold.iterations <= 10


@pytest.mark.parametrize(
    ("levels", "occupied"),
    [
        (two_bands(1e-5), 20),
        (two_bands(1), 19),
        (two_bands(1), 21),
        (two_bands(0.1), 1),
        (two_bands(0.1), 35),
        (np.r_[two_bands(1), -0.01, 0.01], 21),
        (np.r_[two_bands(0.2), -300, -301], 22),
        (np.repeat([-1.0, 0, 1], 9), 9),
        (two_bands(1) + 1000, 20),
        (np.array([-0.001, 0.001, 1]), 1),
        (np.array([0.0, 1]), 1),
    ],
)
def test_any_gap_is_found(levels, occupied):
    result, low, high = check_density(with_levels(levels), None, occupied, 1e-8, eps=0)
    assert low < result.chemical_potential < high


@pytest.mark.parametrize(
    "seen", [((-1, 1), (-0.9, -0.8)), ((-0.6, 1), (-0.01, 0.01)), ((-1, 1), (-0.8, 0.8))]
)
def test_a_wrong_estimate_of_the_spectrum_gives_no_wrong_density(monkeypatch, seen):
    wrong = purification.Look(*(Interval(*each) for each in seen))
    monkeypatch.setattr("smm._linalg.density.look", lambda *arguments: wrong)
    check_density(with_levels(two_bands(0.2)), None, 20, 1e-10, eps=0)


def test_the_noise_of_many_rows_does_not_change_the_count_of_orbitals():
    order = 12_000  # The errors on the diagonal of this projector add up to about 1.
    bands = [0.2, 1, np.resize([-1.5, 1.5], order), 1, 0.2]
    h = sparse.diags_array(bands, offsets=range(-2, 3), shape=(order, order), format="csr")
    H, half = BlockMatrix.from_scipy(h, [1] * order, device="cpu"), order // 2
    density = linalg.density_matrix(H, n_occupied=half, eps=1e-3).density
    expected = dense_density(h[:100, :100].toarray(), None, 50)[0]
    corner = density.submatrix(slice(50), slice(50)).to_dense()
    assert abs(corner - expected[:50, :50]).max() < 0.005
    with pytest.raises(ValueError, match="no gap"):
        linalg.density_matrix(H, n_occupied=half + 1, eps=1e-3)


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_units_do_not_matter(unit):
    h, s, sizes = chain(10, 1)
    result, low, high = check_density(h * unit**2, s * unit, 10, 1e-7, sizes, eps=1e-8)
    assert low < result.chemical_potential < high
    for name, power in ("inverse_sqrt", -0.5), ("sqrt", 0.5), ("inverse", -1):
        found = getattr(linalg, name)(blocked(s * unit, sizes), eps=1e-8)
        assert error_of(found, POWERS[name](s) * unit**power) < 1e-7


def test_an_ill_conditioned_overlap():
    s = with_levels(np.geomspace(1e-8, 1, 36), seed=1)
    for name, power in ("inverse_sqrt", -0.5), ("sqrt", 0.5), ("inverse", -1):
        found = getattr(linalg, name)(blocked(s), eps=1e-12)
        assert error_of(found, of_levels(lambda x, power=power: x**power, s)) < 1e-7


def test_a_given_factor_saves_its_products_and_is_checked():
    h, s, sizes = chain(10, 1)
    cholesky = scipy_linalg.inv(scipy_linalg.cholesky(s))
    whole = check_density(h, s, 10, 1e-12, sizes, eps=0)[0].iterations
    for Z in linalg.inverse_sqrt(blocked(s, sizes), eps=0), blocked(cholesky, sizes):
        assert check_density(h, s, 10, 1e-12, sizes, eps=0, inverse_sqrt=Z)[0].iterations < whole
    with pytest.raises(ValueError, match="away from the identity"):
        check_density(h, s, 10, 1, sizes, eps=0, inverse_sqrt=2 * Z)


@pytest.mark.parametrize("change", [1e-5, 1e-2])
def test_the_factor_of_a_slightly_other_overlap_is_refined(change):
    h, s, sizes = chain(10, 1)
    Z = linalg.inverse_sqrt(blocked(s + change * h, sizes), eps=1e-8)
    check_density(h, s, 10, 1e-7, sizes, eps=1e-8, inverse_sqrt=Z)


def test_no_orbital_or_all_of_them():
    h, s, sizes = chain(4, 1)
    H, S = blocked(h, sizes), blocked(s, sizes)
    none, full = (linalg.density_matrix(H, S, n_occupied=n, eps=0) for n in (0, 10))
    assert (none.density.norm(), none.band_energy, none.chemical_potential) == (0, 0, -math.inf)
    assert error_of(full.density, scipy_linalg.inv(s)) < 1e-13


@pytest.mark.parametrize(
    ("levels", "f"),
    [
        (two_bands(0), lambda x: np.exp(-20j * x)),
        (two_bands(0), lambda x: np.exp(-((x / 0.01) ** 2))),
        (two_bands(0), lambda x: 1e-30 * x**2),
        (two_bands(0), lambda x: x),
        (two_bands(0), lambda x: 2),
        (np.geomspace(1e-3, 1, 36), np.log),
        (np.full(5, 3.0), np.sqrt),
        (np.zeros(5), np.cos),
    ],
)
def test_functions(levels, f):
    a = with_levels(levels)
    assert error_of(linalg.matrix_function(blocked(a), f, eps=1e-10), of_levels(f, a)) < 1e-9


def test_a_callback_hears_of_every_product_and_the_arguments_stay():
    h, s, sizes = chain(10, 1)
    H, S, heard = blocked(h, sizes), blocked(s, sizes), []
    result = linalg.density_matrix(H, S, n_occupied=10, eps=1e-6, callback=heard.append)
    assert [each.iterations for each in heard] == list(range(1, result.iterations + 1))
    assert {each.stage for each in heard} == {
        "inverse square root",
        "change of basis",
        "purification",
    }
    assert heard[-1].nblocks == result.density.nblocks
    assert np.array_equal(H.to_dense(), h) and np.array_equal(S.to_dense(), s)


GAPPED, POSITIVE = with_levels(two_bands(1)), with_levels(np.linspace(1, 2, 36))


def density(h=GAPPED, s=None, **options):
    options = {"n_occupied": 20, "eps": 1e-8} | options
    return linalg.density_matrix(blocked(h), None if s is None else blocked(s), **options)


def changed(dense, value):
    dense = dense.astype(type(value))
    dense[0, 7] += value
    return dense


def of(solver, levels, *arguments, eps=1e-8):
    return lambda: solver(blocked(with_levels(np.array(levels, float))), *arguments, eps=eps)


REFUSALS = [
    ("H is not Hermitian", lambda: density(changed(GAPPED, 1e-4))),
    ("H is not Hermitian", lambda: density(GAPPED + 1e-3j * POSITIVE)),
    ("S is not Hermitian", lambda: density(s=changed(POSITIVE, 1e-4))),
    ("H holds an inf or a NaN", lambda: density(changed(GAPPED, math.nan))),
    ("S holds an inf or a NaN", lambda: density(s=changed(POSITIVE, math.inf))),
    ("S is not positive definite", lambda: density(s=GAPPED)),
    ("S is not positive definite", of(linalg.sqrt, [-1e-6, *np.linspace(1e-4, 1, 99)])),
    ("S is not positive definite", of(linalg.inverse, [0, *np.linspace(0.01, 1, 35)])),
    ("S is not positive definite", of(linalg.inverse_sqrt, [0, 0])),
    ("H has no gap", lambda: density(with_levels(two_bands(0)))),
    ("H has no gap", lambda: density(with_levels(two_bands(0)), eps=0)),
    ("H has no gap", lambda: density(np.eye(36))),
    ("H has no gap", lambda: density(np.zeros((36, 36)))),
    ("smaller eps than 0.001", lambda: density(with_levels(two_bands(0.01)), eps=1e-3)),
    ("too coarse", lambda: density(eps=0.5)),
    ("temperature is lost", lambda: density(n_occupied=19.5, temperature=1e-12)),
    ("A has no gap around 0", of(linalg.sign, two_bands(0))),
    ("A has no gap around 0", of(linalg.sign, [0, 0])),
    ("not finite, or too rough", of(linalg.matrix_function, two_bands(1), np.log)),
    ("not finite, or too rough", of(linalg.matrix_function, two_bands(1), np.sign)),
    ("numpy.vectorize", of(linalg.matrix_function, [1, 2], math.exp)),
    ("f has type str", of(linalg.matrix_function, [1, 2], "exp")),
    ("eps is -1", lambda: density(eps=-1)),
    ("use 0 to 36", lambda: density(n_occupied=37)),
    ("use 0 to 36", lambda: density(n_occupied=math.nan)),
    ("whole number", lambda: density(n_occupied=1.5)),
    ("temperature is -1", lambda: density(temperature=-1)),
    ("callback has type int", lambda: density(callback=1)),
    ("without S", lambda: density(inverse_sqrt=blocked(POSITIVE))),
    ("one dtype", lambda: density(s=POSITIVE.astype("float32"))),
    ("S.row_sizes", lambda: density(s=np.eye(5))),
    ("type ndarray", lambda: linalg.sign(GAPPED, eps=0)),
    ("A.col_sizes", lambda: linalg.sign(BlockMatrix.from_dense(np.eye(3), [1, 2], [3]), eps=0)),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS)
def test_a_problem_without_an_answer_gets_its_cause(message, call):
    with pytest.raises(smm.SmmError, match=message):
        call()


def test_a_coarse_filter_that_spoils_a_root_is_noticed():
    S = blocked(with_levels(np.geomspace(1e-4, 1, 90)), [1] * 90)
    with pytest.raises(ValueError, match=r"would be off by .* smaller eps"):
        linalg.inverse_sqrt(S, eps=0.01)
