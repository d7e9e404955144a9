"""One program serves both kinds of matrix. Every rank runs these tests at once."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from cases import assert_close, random_array
from matrices import FEW, MANY, blocky
from ranks import (
    COMM,
    DEVICE,
    LAST,
    RAGGED,
    RANK,
    assert_equals,
    dense_of,
    in_order,
    last,
    placed,
    spread,
    whole,
)
from scipy.sparse.linalg import cg, eigsh
from spectra import chain, dense_density, of_levels

import smm
from smm import BlockMatrix
from smm._devices import registry
from smm._distributed import files, payloads
from smm.distributed import DistributedMatrix

FORMAT_1 = Path(__file__).parent / "data" / "matrix-format-1.npz"
OPS = {"N": lambda x: x, "T": np.transpose, "C": lambda x: x.conj().T}
CHANGES = (
    [0, 14, 14, 0],
    [8, 0, 1, 8],
    [np.ones(each) for each in [(5, 40), (13, 1), (13, 2), (5, 40)]],
)


def doubled_block_by_block(A):
    blocks = list(A.blocks())
    return A.with_blocks(*([each[place] for each in blocks] for place in range(3)), add=True)


PROGRAMS = {
    "with_blocks": lambda A: A.with_blocks(*CHANGES),
    "with_blocks, add": lambda A: A.with_blocks(*CHANGES, add=True),
    "blocks": doubled_block_by_block,
    "with_data": lambda A: A.with_data(A.to_blocks()[-1] ** 2),
    "data": lambda A: A.with_data(A.data),
    "submatrix": lambda A: A.submatrix([14, 3, 3, 0, 9], slice(1, None, 2)),
    "empty submatrix": lambda A: A.submatrix([], [1]),
    "finer blocks": lambda A: A.reblock([5, 6, 7, 5, 5, 13] * 3, [60, 60]),
    "coarser blocks": lambda A: A.reblock([3, 100, 20], [7, 113]),
    "to": lambda A: A.to("cpu"),
    "block": lambda A: np.hstack([A.block(14, j) for j in range(len(MANY))]),
    "diagonal": lambda A: A.diagonal(),
    "max_abs": lambda A: A.max_abs(),
    "to_dense": lambda A: A.to_dense(),
    "to_scipy": lambda A: A.to_scipy().toarray(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_operation_gives_what_it_does_for_a_block_matrix(name):
    a = blocky(RAGGED, MANY)
    found, expected = (PROGRAMS[name](kind(a, RAGGED, MANY)) for kind in (spread, whole))
    if isinstance(expected, BlockMatrix):
        assert (found.nblocks, found.shape) == (expected.nblocks, expected.shape)
        assert_equals(found, expected.to_dense())
    else:
        np.testing.assert_array_equal(found, expected)


def test_each_rank_may_change_other_blocks_in_any_rows():
    a = blocky([2] * 4, [2] * 4)
    A = spread(a, [2] * 4).with_blocks([3 - RANK], [RANK], np.full(4, RANK))
    for rank in range(COMM.size):
        a[6 - 2 * rank : 8 - 2 * rank, 2 * rank : 2 * rank + 2] = rank
    assert_equals(A, a)
    assert len(A.block_norms()) == len(A.indices) == A.indptr[-1] == A.local.nblocks


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_products_with_dense_arrays(monkeypatch, dtype):
    monkeypatch.setattr(payloads, "MESSAGE_BYTES", 2000)
    a, rng = blocky(FEW, FEW[1:], dtype), np.random.default_rng(0)
    A, (x, y) = spread(a, FEW, FEW[1:]), (random_array(rng, (n, 5), dtype) for n in a.shape[::-1])
    for found, expected in [
        (A @ x, a @ x),
        (A @ x[:, :0], a @ x[:, :0]),
        (y.T @ A, y.T @ a),
        (A.matvec(np.arange(36)), a @ np.arange(36)),
        (A.rmatvec(1j * y[:, 0]), a.conj().T @ y[:, 0] * 1j),
        (smm.matmul(A, y, op_a="T", alpha=2, beta=3, out=x.copy()), 2 * a.T @ y + 3 * x),
        (smm.matmul(A, x, out=np.full_like(y, np.nan)), a @ x),
        (smm.plan_matmul(A, y, op_a="C")(2 * A, -y), -2 * a.conj().T @ y),
    ]:
        assert_close(found, expected, 41)
        assert len(set(COMM.allgather(found.tobytes()))) == 1


def test_dense_arrays_stay_on_their_device():
    a, x, device = blocky(FEW, FEW), np.arange(41.0), registry.named_device(DEVICE)
    A, given = spread(a, FEW), device.upload(x).exported()
    out = A @ given
    assert smm.matmul(A, given, beta=2, out=out) is out
    assert type(out) is np.ndarray if device.is_host else not isinstance(out, np.ndarray)
    assert_close(registry.on_host("out", out), 3 * a @ x, 41)


def test_scipys_solvers_run_on_every_rank():
    _, s, sizes = chain(12, 1)
    S, ones = spread(s, sizes), np.ones(len(s))
    np.testing.assert_allclose(s @ cg(S, ones, rtol=1e-12)[0], 1)
    assert eigsh(S, k=1, v0=ones)[0] == pytest.approx(np.linalg.eigvalsh(s)[-1:])


@pytest.mark.parametrize("ops", ["NN", "CN", "NT"])
def test_plans_and_ops(ops):
    shapes = [(RAGGED, FEW)[:: 1 if op == "N" else -1] for op in ops]
    shapes[1] = shapes[1][::-1]
    a, b = (blocky(*shape, "complex128", 0.2, seed) for seed, shape in enumerate(shapes))
    A, B, p = spread(a, *shapes[0]), spread(b, *shapes[1]), blocky(RAGGED, RAGGED)
    options, expected = {"op_a": ops[0], "op_b": ops[1]}, OPS[ops[0]](a) @ OPS[ops[1]](b)
    assert_equals(smm.matmul(A, B, **options), expected, 41)
    plan = smm.plan_matmul(A, B, **options)
    assert isinstance(plan, smm.MatmulPlan)
    C = plan(A, 2 * B)
    elsewhere = DistributedMatrix.from_local(A.local, owners=LAST - A.owners)
    assert plan(elsewhere, B, alpha=1j, beta=1, out=C) is C
    assert_equals(C, (2 + 1j) * expected, 41)
    P = spread(p, RAGGED)
    within = smm.plan_matmul(A, B, pattern=P, **options)(A, B)
    assert within.nblocks == P.nblocks
    assert_equals(within, expected * (p != 0), 41)


@pytest.fixture
def path(tmp_path):
    """Rank 0's."""
    return COMM.bcast(tmp_path / "a.npz")


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 8000)


@pytest.mark.parametrize(
    ("rows", "dtype", "density"),
    [(RAGGED, "float64", 0.5), ([40], "complex128", 1), (FEW, "float32", 0), ([], "float64", 1)],
    ids=["ragged", "one-row", "no-blocks", "no-rows"],
)
def test_both_kinds_have_one_file(path, short_pieces, rows, dtype, density):
    a, own = blocky(rows, MANY, dtype, density), path.with_name(f"{RANK}.npz")
    A = spread(a, rows, MANY)
    A.save(path)
    whole(a, rows, MANY).save(own)
    with zipfile.ZipFile(path) as found, zipfile.ZipFile(own) as expected:
        assert found.namelist() == expected.namelist()
        assert all(found.read(name) == expected.read(name) for name in found.namelist())
    for comm, owners, file in (COMM, None, path), (COMM.Split(RANK), [0] * len(rows), own):
        B = DistributedMatrix.load(file, comm, owners=owners, device=DEVICE)
        np.testing.assert_array_equal(B.to_dense(), a, strict=True)
        np.testing.assert_array_equal(B.owners, A.owners if owners is None else owners)


def test_no_rank_holds_more_than_its_rows_and_a_piece(monkeypatch, path, short_pieces):
    def watched(*arguments):
        lengths.append(len((values := send(*arguments)).data.owner))
        return values

    a, lengths = blocky(RAGGED, RAGGED), []
    A = spread(a, RAGGED)
    for name, call in ("sent", A.save), ("to_owners", lambda path: A.load(path, device="cpu")):
        send = getattr(files, name)
        monkeypatch.setattr(files, name, watched)
        call(path)
    assert len(lengths) > 10
    assert max(lengths) <= 8000 // 8 + 13 * 13


def test_a_file_from_elsewhere_may_be_compressed_swapped_and_unsorted(path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 16)
    arrays = {"row_sizes": [1, 1], "col_sizes": [1, 1, 1], "indptr": [0, 3, 5]}
    arrays |= {"indices": [2, 1, 0, 2, 0], "data": np.arange(5, dtype=">f8")}
    if not RANK:
        np.savez_compressed(path, format="smm-block-matrix", version=1, **arrays)
    A = DistributedMatrix.load(path, owners=in_order(2), device=DEVICE)
    assert_equals(A, np.array([[2.0, 1, 0], [4, 0, 3]]))
    released = DistributedMatrix.load(FORMAT_1, device=DEVICE)
    assert_equals(released, BlockMatrix.load(FORMAT_1, device="cpu").to_dense())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"data": None}, "'data' is missing"),
        ({"indices": [1, 0, 2]}, r"inconsistent: indices\[2\] is 2"),
        ({"indices": [1, 1, 1]}, r"inconsistent: indices names the block \(1, 1\) twice"),
        ({"data": np.ones(6)}, "inconsistent: data has shape"),
        ({"data": np.ones(7, int)}, "inconsistent: the dtype of data"),
        ({"data": np.array([{}], object)}, "plain arrays"),
    ],
)
def test_a_wrong_file_is_named_on_every_rank(path, changes, message):
    if not RANK:
        with np.load(FORMAT_1) as arrays:
            np.savez(path, **{k: x for k, x in (dict(arrays) | changes).items() if x is not None})
    with pytest.raises(ValueError, match=f"a.npz.*{message}"):
        DistributedMatrix.load(path, device="cpu")


def test_damage_in_the_data_is_noticed_after_the_last_piece(path, short_pieces):
    spread(blocky(RAGGED, RAGGED), RAGGED).save(path)
    if not RANK:
        contents = bytearray(path.read_bytes())
        contents[len(contents) // 2] ^= 1
        path.write_bytes(contents)
    with pytest.raises(ValueError, match=r"a\.npz.*damaged.*CRC"):
        DistributedMatrix.load(path, device="cpu")


def test_a_save_that_fails_on_one_rank_leaves_the_old_file(monkeypatch, path, short_pieces):
    def failing(*arguments):
        if next(pieces) == 2:
            raise MemoryError
        return send(*arguments)

    a, send, pieces = blocky(RAGGED, RAGGED), files.sent, iter(range(99))
    A = spread(a, RAGGED)
    A.save(path)
    with pytest.raises(smm.SmmError, match="cannot write"):
        A.save(path / "below")
    monkeypatch.setattr(files, "sent", last(failing, send))
    with pytest.raises(MemoryError):
        (2 * A).save(path)
    assert_equals(DistributedMatrix.load(path, device="cpu"), a)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("dtype", "temperature"), [("complex128", 0), ("float64", 0.02)])
def test_the_solvers(dtype, temperature):
    (h, s, sizes), heard = chain(12, 0 if temperature else 1, dtype), []
    H, S = spread(h, sizes), placed(s, sizes, in_order(12))
    result = smm.linalg.density_matrix(
        H, S, n_occupied=12, eps=1e-9, temperature=temperature, callback=last(heard.append, None)
    )
    assert len(heard) == last(result.iterations, 0)
    assert len(set(COMM.allgather((result.band_energy, result.chemical_potential)))) == 1
    results = [(result.density, dense_density(h, s, 12, temperature)[0])]
    if not temperature:
        results += [
            (smm.linalg.inverse_sqrt(S, eps=1e-9), of_levels(lambda x: x**-0.5, s)),
            (smm.linalg.sqrt(S, eps=1e-9), of_levels(np.sqrt, s)),
            (smm.linalg.inverse(S, eps=1e-9), np.linalg.inv(s)),
            (smm.linalg.sign(H, eps=1e-9), of_levels(np.sign, h)),
            (smm.linalg.matrix_function(H, np.exp, eps=1e-9), of_levels(np.exp, h)),
        ]
        with pytest.raises(ValueError, match="not positive definite"):
            smm.linalg.inverse(H, eps=1e-9)
    for found, expected in results:
        assert abs(dense_of(found) - expected).max() < 1e-7


def test_a_solver_in_single_precision_where_ranks_have_no_rows():
    h, s, sizes = chain(4, 1, "float32")
    H, S = placed(h, sizes, np.full(4, LAST)), placed(s, sizes, np.zeros(4, int))
    density = smm.linalg.density_matrix(H, S, n_occupied=4, eps=0).density
    assert abs(dense_of(density) - dense_density(h, s, 4)[0]).max() < 1e-5


def test_a_solver_stops_on_all_ranks():
    _, s, sizes = chain(12, 1)
    S = spread(s, sizes)
    with pytest.raises(smm.SmmError, match="ZeroDivisionError"):
        smm.linalg.inverse(S, eps=1e-9, callback=last(lambda step: 1 / 0, None))
    if COMM.size > 1:
        with pytest.raises(ValueError, match="same calls"):
            smm.linalg.inverse(S, eps=1e-9, callback=last(lambda step: S.norm(), None))
        with pytest.raises(ValueError, match="the same"):
            smm.linalg.matrix_function(S, last(np.sin, np.exp), eps=1e-9)
