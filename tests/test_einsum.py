"""Contractions give what `numpy.einsum` does, by every method and layout."""

import contextlib
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from cases import seeded
from hypothesis import given
from hypothesis import strategies as st
from matrices import FEW, densities, dtypes, matrix, seeds
from tensors import assert_holds, block_of, grid_of, mode_sizes, spread, tensor

import smm
from smm import BlockTensor
from smm._codegen.fitted import Sm90
from smm._codegen.targets import gpu_target
from smm._grouped import listing
from smm._grouped.kernels import tall_tiles_pay
from smm._tensor import by_tasks, contraction, layouts, permutation
from smm._tensor.subscripts import Subscripts

WAYS = ["cheapest", "elements", "matrices", *range(8)]


@contextlib.contextmanager
def by(way):
    """Force a method where it fits. A number is for tasks, in that one of their layouts."""
    verdicts = {
        "_matrices_pay": lambda *_: way == "matrices",
        "_elements_pay": lambda *_: way == "elements",
    }
    if isinstance(way, int):
        verdicts["cheapest"] = lambda layouts, *_: layouts[way % len(layouts)]
    with contextlib.ExitStack() as patches:
        if way != "cheapest":
            patches.enter_context(mock.patch.multiple(contraction, **verdicts))
            patches.enter_context(mock.patch.multiple(permutation, _BOX=24, _SOURCE_RUN=4))
        yield


@st.composite
def contractions(draw, most_modes=6):
    """Return subscripts, and the sizes of each mode."""
    owners = draw(st.lists(st.sampled_from(["ab", "ac", "bc", "abc"]), max_size=most_modes))
    modes = dict(zip("ijklmnopqrstuvwx", owners, strict=False))
    a, b, c = (
        "".join(draw(st.permutations([mode for mode in modes if name in modes[mode]])))
        for name in "abc"
    )
    return Subscripts(a, b, c), {mode: draw(mode_sizes) for mode in modes}


def operands(backend, subscripts, sizes, *options, seed=0, **others):
    """Return A, B and a tensor with the result's sizes, each with its dense twin."""
    return [
        tensor(backend, [sizes[mode] for mode in modes], *options, seed=seed + place, **others)
        for place, modes in enumerate(subscripts)
    ]


def check(backend, subscripts, sizes, way, dtype="float64", conj_a=False, conj_b=False, **options):
    (A, a), (B, b), (P, p) = operands(backend, subscripts, sizes, dtype, **options)
    text, conjugates = str(subscripts), {"conj_a": conj_a, "conj_b": conj_b}
    expected = np.einsum(text, a.conj() if conj_a else a, b.conj() if conj_b else b)
    terms = np.prod([sum(sizes[mode]) or 1 for mode in sizes if mode not in subscripts.c])
    alpha = 1 - 2j if "complex" in dtype else -2
    with by(way):
        C = smm.einsum(text, A, B, alpha=alpha, **conjugates)
        plan = smm.plan_einsum(text, A, B, pattern=P, **conjugates)
    assert_holds(C, alpha * expected, 2 * terms)
    assert np.array_equal(grid_of(C), np.einsum(text, grid_of(A), grid_of(B)))
    for factor in (1, 2):
        assert_holds(C := plan(A * factor, B), factor * expected * (p != 0), 2 * terms)
        assert np.array_equal(C.coords, P.coords)
    return plan._method.name


@seeded(300)
@given(contractions(), st.sampled_from(WAYS), densities, seeds)
def test_any_contraction_equals_numpys(cpu, drawn, way, density, seed):
    with mock.patch("smm._grouped.sizes._MOST_EXACT_SIZES", 0):  # Fewer kernels serve matrices.
        check(cpu, *drawn, way, density=density, seed=seed)


@seeded(60)
@given(contractions(5), st.sampled_from(WAYS[3:]), st.booleans(), st.booleans(), seeds)
def test_any_operand_may_be_conjugated(cpu, drawn, way, conj_a, conj_b, seed):
    check(cpu, *drawn, way, "complex128", conj_a, conj_b, seed=seed)


SIZES = {
    "h": [1, 1], "i": [3, 1, 6], "j": [2, 5], "k": [4, 2, 1], "l": [1, 3], "m": [5, 2], "z": [0, 2],
    "y": [19, 50],
}  # fmt: skip


@pytest.mark.parametrize(
    ("text", "way", "method", "dtype"),
    [
        ("hizj,hjk,hizk", 0, "tasks", "float64"),
        ("ikjl,lmk,jmi", 7, "tasks", "float64"),
        ("kilj,jlkm,lmi", "elements", "elements", "complex64"),
        ("ji,ji,ji", "elements", "elements", "complex64"),
        ("yj,jy,j", "elements", "elements", "complex64"),
        ("jhli,hkmj,mhikl", "matrices", "matrices", "float64"),
    ],
)
def test_each_method_on_each_back_end(backend, text, way, method, dtype):
    subscripts = Subscripts(*text.split(","))
    sizes = {mode: SIZES[mode] for mode in "".join(subscripts)}
    assert check(backend, subscripts, sizes, way, dtype, conj_b=True) == method


@pytest.mark.parametrize("text", ["ij,jk,ik", "ji,kj,ik"])
def test_tall_tiles_sum_ragged_blocks_and_runs_in_parts(backend, monkeypatch, text):
    monkeypatch.setattr(Sm90, "least_tall_side", 30)
    monkeypatch.setattr(Sm90, "least_tall_terms", 1)
    names, load = [], backend.load
    monkeypatch.setattr(backend, "load", lambda source: names.append(source.name) or load(source))
    sizes = {"i": [150, 9], "j": [45, 3, 500], "k": [70]}
    check(backend, Subscripts(*text.split(",")), sizes, 0, density=1)
    assert any("tall" in name for name in names) == bool(backend.target.fitted.tall_shape)


@pytest.mark.parametrize(
    ("arch", "dtype", "shapes", "pays"),
    [
        ("sm_90", "float64", {(600, 600, 600): 100, (3, 900, 5): 5000}, True),
        ("sm_90", "float64", {(600, 600, 600): 2}, False),
        ("sm_90", "float64", {(600, 600, 600): 2, (250, 250, 250): 5000}, False),
        ("sm_90", "float64", {(60_000, 600, 60): 100}, False),
        ("sm_90", "complex128", {(600, 600, 600): 100}, False),
        ("sm_80", "float64", {(600, 600, 600): 100}, False),
    ],
)
def test_only_much_work_in_very_large_blocks_gets_tall_tiles(arch, dtype, shapes, pays):
    sides = np.array([*shapes], np.int32).repeat([*shapes.values()], axis=0).T
    assert tall_tiles_pay(gpu_target("cuda", arch), np.dtype(dtype), sides) == pays


@pytest.mark.parametrize(("text", "is_sorted"), [("lij,jk,lik", True), ("ij,ljk,lik", False)])
def test_a_gpu_sorts_only_tasks_that_loops_have_put_out_of_order(
    emulated, monkeypatch, text, is_sorted
):
    monkeypatch.setattr(
        listing, "ascending_order", sort := mock.Mock(wraps=listing.ascending_order)
    )
    check(emulated, Subscripts(*text.split(",")), {x: SIZES[x] for x in "ijkl"}, 0, density=1)
    assert sort.called != is_sorted


def test_offsets_of_64_bits_serve_too(backend, monkeypatch):
    monkeypatch.setattr(by_tasks, "MAX_INDEX", 20)
    check(backend, Subscripts("lij", "jk", "lik"), {mode: SIZES[mode] for mode in "ijkl"}, 7)
    with pytest.raises(ValueError, match="a side of 50"):
        check(backend, Subscripts("y", "y", ""), {"y": SIZES["y"]}, 7, density=1)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("way", [7, "elements", "matrices"])
def test_single_precision(cpu, dtype, way):
    sizes = {mode: SIZES[mode] for mode in "ijkl"}
    check(cpu, Subscripts("jil", "kj", "lki"), sizes, way, dtype, conj_a=True)


def test_many_pairs_of_small_blocks_take_the_tiled_product(emulated, in_tiles):
    sizes = {"p": [3, 5], "i": [2, 4], "j": FEW, "k": FEW}
    assert check(emulated, Subscripts("pji", "jk", "pik"), sizes, "matrices") == "matrices"
    assert len(in_tiles) == 3


def test_operands_of_eight_modes(cpu):
    sizes = dict.fromkeys("abcdefgh", (2,)) | dict.fromkeys("ijkl", (1, 2))
    check(cpu, Subscripts("aibjckdl", "lekfjgih", "hagbfced"), sizes, "cheapest")


@pytest.mark.parametrize(
    ("text", "ops", "is_swapped", "loops"),
    [
        ("ac,cd,ad", "NN", False, ""),
        ("ca,dc,ad", "TT", False, ""),
        ("ac,cd,da", "TT", True, ""),
        ("ca,dc,da", "NN", True, ""),
        ("pca,cd,pad", "TN", False, "p"),
        ("pic,pjc,ij", "NT", False, "p"),
    ],
)
def test_large_blocks_are_not_copied_if_ops_or_loops_serve(text, ops, is_swapped, loops):
    extents, elements = dict.fromkeys("acdijp", 100), [10**8] * 3
    found = layouts.layouts_of(Subscripts(*text.split(",")), False, False)
    for prices in (layouts.CPU_PRICES, layouts.GPU_PRICES):
        layout = layouts.cheapest(found, extents, 100, elements, prices)
        assert (layout.op_a + layout.op_b, layout.is_swapped) == (ops, is_swapped)
        assert (layout.loops, any(layout.is_copied)) == (loops, False)


def test_the_method_follows_the_work(cpu):
    def method(text, sizes):
        A = BlockTensor.from_dense(np.ones([sum(sizes)] * 2), [sizes] * 2, device="cpu")
        return smm.plan_einsum(text, A, A)._method.name

    assert method("ij,jk->ik", [50, 60]) == "tasks"
    assert method("ij,ij->ij", [50, 60]) == "elements"
    assert method("ij,jk->ik", [2] * 45) == "matrices"
    assert method("ij,kl->ijkl", [1] * 16) == "tasks"  # Its pairs share no block of the result.


def test_limits_are_for_each_mode_and_memory_follows_the_blocks(cpu):
    """The modes' blocks make 10^24 places, and two modes fuse to over 8,192."""
    sizes = [[1] * 1000] * 6 + [[100] * 1000] * 2
    coords = [[999] * 8, [999] * 7 + [0], [0] * 7 + [999]]
    data = np.random.default_rng(0).random((3, 100 * 100))
    A = BlockTensor.from_blocks(sizes, coords, data.ravel(), device="cpu")
    smm.einsum("abcdefgh,ijklmngh->abcdefijklmn", A, A)  # Compiles.
    tracemalloc.start()
    C = smm.einsum("abcdefgh,ijklmngh->abcdefijklmn", A, A)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert C.coords.tolist() == [[0] * 12, [999] * 12]
    assert np.allclose(C.data, [data[2] @ data[2], np.vdot(data[:2], data[:2])])
    assert peak < 4 * 2**20


CHAIN = Subscripts("ikj", "kl", "jli")


@pytest.mark.parametrize("way", ["cheapest", "matrices"])
@pytest.mark.parametrize("keep_pattern", [False, True])
@pytest.mark.parametrize("eps", [0, 1e-4, 1e-2])
def test_out_and_eps_are_as_for_matrices(cpu, way, keep_pattern, eps):
    sizes = dict.fromkeys("ijkl", (2, 3, 2, 2, 3))
    (A, a), (B, b), (out, old) = operands(cpu, CHAIN, sizes, decades=6)
    earlier, options = out.copy(), {"eps": eps, "keep_pattern": keep_pattern}
    with by(way):
        assert smm.einsum(str(CHAIN), A, B, alpha=3, beta=0.5, out=out, **options) is out
    exact = 3 * np.einsum(str(CHAIN), a, b) + 0.5 * old
    if keep_pattern:
        assert np.array_equal(out.coords, earlier.coords)
        exact *= spread(grid_of(out), out.sizes)
    errors = out.to_dense() - exact
    worst = max(np.linalg.norm(block_of(errors, out.sizes, x)) for x in np.ndindex(5, 5, 5))
    assert (eps / 100 < worst <= 2 * eps) if eps else worst < 1e-14
    assert keep_pattern or out.filter(eps).nblocks == out.nblocks
    assert_holds(earlier, old)


def test_a_factor_of_zero_leaves_its_term_unread_and_eps_keeps_a_nan(cpu):
    (A, a), (B, b), (out, old) = operands(cpu, CHAIN, SIZES)
    text, nan = str(CHAIN), float("nan")
    assert_holds(smm.einsum(text, A, B, out=out * nan), np.einsum(text, a, b), 9)
    for keeps in (False, True):
        options = {"alpha": 0, "beta": 2, "out": out.copy(), "keep_pattern": keeps}
        assert_holds(smm.einsum(text, A * nan, B, **options), 2 * old)
    assert smm.einsum(text, A, B, alpha=0).nblocks == 0
    assert smm.einsum(text, A * nan, B, eps=1e9).nblocks == smm.einsum(text, A, B).nblocks


def test_matrices_are_operands_and_the_result_may_be_implicit(cpu):
    (M, m), (T, t) = matrix(cpu, FEW, [2, 5]), tensor(cpu, [[2, 5], [3], FEW])
    assert_holds(smm.einsum("ij, jal", M, T), np.einsum("ij,jal", m, t), 7)
    assert_holds(smm.einsum("ij,ij", M, M), np.vdot(m, m), 300)
    assert_holds(smm.plan_einsum("ij,ij->ij", M, M, pattern=M)(M, 2 * M), 2 * m * m)


@seeded(10)
@given(dtypes, seeds)
def test_a_plan_gives_the_same_bits_for_any_equal_structure(cpu, dtype, seed):
    (A, _), (B, _), _ = operands(cpu, Subscripts("ij", "jk", "ik"), SIZES, dtype, seed=seed)
    twin = BlockTensor.from_blocks(*A.to_blocks(), device="cpu")
    planned = smm.plan_einsum("ij,jk", A, B)(twin, B)
    assert planned.data.tobytes() == smm.einsum("ij,jk", A, B).data.tobytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (5, "has type int"),
        ("ij", "two tensors"),
        ("ij,jk,kl->il", "two tensors"),
        ("...j,jk", "two tensors"),
        ("ij,jk->ik" * 10**4, r"'\.\.\.; write"),
        ("ii,ik->k", "A has the mode i twice"),
        ("ij,jk->ikk", "the result has the mode k twice"),
        ("ij,jk->iz", "only B has the mode k"),
        ("ij,jk->ikz", "only the result has the mode z"),
        ("abcdefghi,jklmnopq", "the result has 17 modes"),
        ("ijl,jk", "A has 2 modes, but the subscripts give it 3"),
        ("ij,kj", r"mode j and B.sizes\[1\] must be equal, but they have 2 and 3 blocks"),
        ("ij,ki", r"mode i and B.sizes\[1\] must be equal, but block 0 has the sizes 3 and 4"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_subscripts_are_explained(cpu, text, message):
    (A, _), (B, _), _ = operands(cpu, Subscripts("ij", "jk", "ik"), SIZES)
    for call in (smm.einsum, smm.plan_einsum):
        with pytest.raises(smm.SmmError, match=message):
            call(text, A, B)


def test_wrong_arguments_are_explained(cpu):
    (A, a), (B, _), (C, _) = operands(cpu, Subscripts("ij", "jk", "ik"), SIZES)
    plan = smm.plan_einsum("ij,jk", A, B)
    line = BlockTensor.from_dense(np.ones(20_000), [[1] * 20_000], device="cpu")
    for call, message in [
        (lambda: smm.einsum("ij,jk", a, B), "A has type ndarray"),
        (lambda: smm.einsum("ij,jk", A, B.astype("float32")), "use one dtype"),
        (lambda: smm.einsum("ij,jk", A, B, beta=1), "no out"),
        (lambda: smm.einsum("ij,jk", A, B, keep_pattern=True), "needs out"),
        (lambda: smm.einsum("ij,jk", A, B, out=A), r"out.sizes\[1\]"),
        (lambda: smm.einsum("ij,jk", A, B, out=C.to_matrix([0])), "out has type BlockMatrix"),
        (lambda: smm.einsum("ij,jk", A, B, conj_b="no"), "conj_b"),
        (lambda: smm.einsum("ij,jk", A, B, eps=-1), "eps"),
        (lambda: smm.plan_einsum("ij,jk", A, B, pattern=B), r"pattern.sizes\[0\]"),
        (lambda: plan(A.filter(1e9), B), "A has other blocks"),
        (lambda: plan(A, line), "B has other blocks"),
        (lambda: plan(A * 1j, B * 1j), "the plan is for float64"),
        (lambda: pickle.dumps(plan), "cannot be pickled"),
    ]:
        with pytest.raises(smm.SmmError, match=message):
            call()
    with by(0), pytest.raises(ValueError, match="400,000,000 products"):
        smm.einsum("i,j", line, line)
