"""Tests that every rank runs at once. test_distributed.py starts them under mpiexec.

`$ON_RANKS_DEVICE` is cpu, emulated or cuda. All ranks draw the same dense matrices.
"""

import copy
import os
import pickle
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from cases import assert_close
from emulator import EmulatedDevice
from matrices import FEW, MANY, blocky, norms_of
from mpi4py import MPI
from spectra import chain, dense_density, of_levels

import smm
from smm import BlockMatrix
from smm._devices import registry
from smm._distributed import communicator, exchange, payloads, placing, product
from smm._matrix import products
from smm._spgemm.product import Product
from smm.distributed import DistributedMatrix, local_device

COMM = MPI.COMM_WORLD
RANK, LAST = COMM.rank, COMM.size - 1
KIND = os.environ["ON_RANKS_DEVICE"]
DEVICE = "cpu" if KIND == "cpu" else "cuda"
RAGGED = FEW * 3
several = pytest.mark.skipif(COMM.size == 1, reason="needs several ranks")

if KIND == "emulated":
    registry._opened["cuda:0"] = EmulatedDevice()
    registry._cuda = lambda: SimpleNamespace(ordinal_of=lambda operand: 0, device_count=lambda: 1)
    registry._has_amd_driver = lambda: False


def whole(dense, rows, columns=None, device="cpu"):
    return BlockMatrix.from_dense(dense, rows, columns, device=device)


def spread(dense, rows, columns=None, comm=COMM):
    matrix = None if comm.rank else whole(dense, rows, columns)
    return DistributedMatrix.scatter(matrix, comm, device=DEVICE)


def placed(dense, sizes, owners):
    """Return a square matrix of which each rank brings and keeps its own rows."""
    part = whole(np.where(np.repeat(owners == RANK, sizes)[:, None], dense, 0), sizes)
    return DistributedMatrix.from_local(part, COMM, owners=owners, device=DEVICE)


def banded(sizes, reach, **options):
    rows = np.repeat(np.arange(len(sizes)), sizes)
    return blocky(sizes, sizes, density=1, **options) * (abs(rows[:, None] - rows) <= reach)


def in_order(count):
    return np.arange(count) * COMM.size // count


def dense_of(matrix):
    gathered = matrix.gather(device="cpu")
    assert (gathered is None) == (matrix.comm.rank > 0)
    assert gathered is None or gathered.nblocks == matrix.nblocks
    return matrix.comm.bcast(gathered and gathered.to_dense())


def assert_equals(matrix, expected, terms=1):
    assert_close(dense_of(matrix), expected, terms)
    assert (matrix.owners[np.diff(matrix.local.to_blocks()[2]) > 0] == matrix.comm.rank).all()


@pytest.fixture
def messages(monkeypatch):
    """All that this rank sends and receives."""
    seen, buffer = [], communicator._buffer
    monkeypatch.setattr(
        communicator, "_buffer", lambda each, *rest: seen.append(each) or buffer(each, *rest)
    )
    return seen


def received(call):
    traffic = communicator.communicator_of(COMM).traffic
    before = traffic.received_bytes
    return call(), traffic.received_bytes - before


def test_elementwise_operations_on_matrices_whose_rows_lie_apart():
    a, b = (blocky(RAGGED, RAGGED, "complex128", seed=seed) for seed in (1, 2))
    owners, factors = in_order(len(RAGGED)), np.linspace(0, 1, len(a))
    A, B = placed(a, RAGGED, owners), placed(b, RAGGED, LAST - owners)
    assert_equals(smm.add(A, B, alpha=2, beta=1j), 2 * a + 1j * b)
    assert_equals(A.multiply(B.conj()), a * b.conj())
    assert_equals(A.restrict(B).imag, a.imag * (b != 0))
    assert_equals(
        A.scale(factors).block_diagonal(), factors[:, None] * a * (banded(RAGGED, 0) != 0)
    )
    assert smm.allclose(A, placed(a, RAGGED, LAST - owners))
    a[-1, -1] += 1
    assert not smm.allclose(A, placed(a, RAGGED, owners))


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "dtype", "density"),
    [
        (RAGGED, RAGGED, RAGGED, "float64", 0.3),
        (MANY, RAGGED, MANY[::-1], "complex128", 0.5),
        (RAGGED, MANY, FEW, "float32", 0.15),
        (FEW, FEW, FEW, "complex64", 1),
        ([5], [13, 5], [13], "float64", 1),
        (FEW, FEW, FEW, "float64", 0),
        (FEW, [], FEW, "float64", 1),
        ([], FEW, [], "float64", 1),
    ],
    ids=["ragged", "wide", "thin", "full", "one-row", "no-blocks", "no-inner", "no-rows"],
)
def test_products(rows, inner, columns, dtype, density):
    shapes = (rows, inner), (inner, columns), (rows, columns)
    a, b, c = (blocky(*shape, dtype, density, seed) for seed, shape in enumerate(shapes))
    A, B, C = (spread(each, *shape) for each, shape in zip((a, b, c), shapes, strict=True))
    assert_equals(A @ B, a @ b, sum(inner))
    assert_equals(B.H @ A.H, (a @ b).conj().T, sum(inner))
    kept, mask = C.copy(), c != 0
    assert smm.matmul(A, B, alpha=-0.5, beta=2, out=C) is C
    assert_equals(C, 2 * c - 0.5 * a @ b, sum(inner))
    assert_equals(smm.matmul(A, B, out=kept, keep_pattern=True), a @ b * mask, sum(inner))
    assert smm.matmul(A, B, alpha=0).nblocks == 0


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_other_operations(dtype):
    a, b = (blocky(RAGGED, RAGGED, dtype, 0.3, seed, decades=3) for seed in (0, 1))
    A, B = spread(a, RAGGED), spread(b, RAGGED)
    identity = DistributedMatrix.identity(RAGGED, COMM, dtype=dtype, device=DEVICE)
    assert_equals(A @ A.T - 2 * A, a @ a.T - 2 * a, len(a))
    assert_equals(-A + B / 4, b / 4 - a)
    assert_equals(B.H - np.float64(3) * identity, b.conj().T - 3 * np.eye(len(b)))
    assert_equals(copy.deepcopy(A).filter(0.3), whole(a, RAGGED).filter(0.3).to_dense())
    assert A.trace() == pytest.approx(np.trace(a))
    assert A.norm() == pytest.approx(np.linalg.norm(a))
    assert (1e200 * A).norm() == pytest.approx(1e200 * np.linalg.norm(a))
    assert smm.vdot(A, B) == pytest.approx(np.vdot(a, b))
    for shift in (-99, 99):  # The rows of other ranks must not count as discs around zero.
        expected = whole(a + shift * np.eye(len(a)), RAGGED).gershgorin()
        assert (A + shift * identity).gershgorin() == pytest.approx(expected)
    assert len(set(COMM.allgather((A.trace(), A.norm(), smm.vdot(A, B), A.nblocks)))) == 1
    assert f"{A.nblocks} of 15 x 15 blocks, {dtype} on {COMM.size} rank" in repr(A)


@pytest.mark.parametrize("eps", [0, 1e-3, 0.05])
@pytest.mark.parametrize("reach", [1, 9])
def test_a_filter_keeps_its_bound_and_the_cpu_its_bits(eps, reach):
    sizes = FEW * 6
    a, b = (banded(sizes, reach, seed=seed, decades=5) for seed in (0, 1))
    A, B = (placed(each, sizes, in_order(30)) for each in (a, b))
    found, again = (dense_of(smm.matmul(A, B, alpha=3, eps=eps)) for _ in range(2))
    assert norms_of(found - 3 * a @ b, sizes, sizes).max() <= 2 * eps + 1e-12
    np.testing.assert_array_equal(found, again)
    if KIND == "cpu":
        alone = smm.matmul(whole(a, sizes), whole(b, sizes), alpha=3, eps=eps)
        np.testing.assert_array_equal(found, alone.to_dense())


def test_small_products_from_all_ranks_share_one_allowance():
    """Each product is 0.9 eps / 3, so a rank's share of them is skipped if it is judged alone."""
    a, sizes = np.full((12, 12), 0.3**0.5), [1] * 12
    A = placed(a, sizes, in_order(12))
    assert_equals(smm.matmul(A, A, eps=1), a @ a, 12)


def test_a_filter_lets_nan_through():
    a = banded([2] * 8, 8) * 1e-9
    a[0, -1] = a[-1, 2] = np.nan
    A, alone = placed(a, [2] * 8, in_order(8)), whole(a, [2] * 8)
    expected = smm.matmul(alone, alone, eps=1).to_dense()
    assert np.isnan(expected).any()
    np.testing.assert_allclose(dense_of(smm.matmul(A, A, eps=1)), expected, atol=1e-30)


@pytest.mark.parametrize("device_buffers", ["0"] if KIND == "cuda" else ["0", "1"])
def test_long_messages_go_in_pieces(monkeypatch, messages, device_buffers):
    monkeypatch.setenv("SMM_MPI_DEVICE_BUFFERS", device_buffers)
    monkeypatch.setattr(payloads, "MESSAGE_BYTES", 200)
    monkeypatch.setattr(payloads, "LEAST_LONE_BYTES", 4000)
    a = blocky(RAGGED, RAGGED)
    A = spread(a, RAGGED)
    assert_equals(smm.matmul(A, A.T, eps=1e-20), a @ a.T, len(a))
    assert max((sum(each.lengths) for each in messages), default=200) == 200
    assert len(messages) > 20 or COMM.size == 1


@several
@pytest.mark.parametrize(("size", "alone"), [(32, True), (2, False)])
def test_long_rows_travel_whole_and_short_ones_together(messages, size, alone):
    sizes = [size] * 8
    a = blocky(sizes, sizes, density=1)
    A = placed(a, sizes, np.arange(8) % COMM.size)
    messages.clear()
    C = A @ A
    if alone:
        assert {len(each.lengths) for each in messages} == {1}
    else:  # Requests, labels and blocks, in both directions.
        assert len(messages) <= 6 * COMM.size
        assert max(len(each.lengths) for each in messages) > 1
    assert_equals(C, a @ a, len(a))


@pytest.mark.skipif(KIND != "emulated", reason="only the emulator's memory suits any MPI")
@pytest.mark.parametrize("setting", ["", "1"])
def test_device_buffers_are_used_only_if_mpi_takes_them(monkeypatch, setting):
    A, transfer, kinds = (
        spread(blocky(FEW, FEW, density=1), FEW),
        communicator.Communicator.transfer,
        set(),
    )

    def watched(self, going, coming, *others, **options):
        if going.array.dtype == A.dtype:
            kinds.update(each.array.on_device for each in (going, coming))
        return transfer(self, going, coming, *others, **options)

    monkeypatch.setenv("SMM_MPI_DEVICE_BUFFERS", setting)
    monkeypatch.setattr(communicator.Communicator, "transfer", watched)
    A @ A
    assert kinds == {bool(setting)}


def test_parts_may_hold_any_blocks_and_ranks_may_stay_empty():
    a = blocky(RAGGED, MANY)
    holders = np.random.default_rng(0).integers(COMM.size, size=(len(RAGGED), len(MANY)))
    own = a * np.repeat(np.repeat(holders == RANK, RAGGED, 0), MANY, 1)
    part = whole(own, RAGGED, MANY, DEVICE)
    A = DistributedMatrix.from_local(part)
    assert A.device == part.device
    np.testing.assert_array_equal(A.owners, spread(a, RAGGED, MANY).owners)
    B = DistributedMatrix.from_local(part, owners=[LAST] * len(RAGGED))
    assert B.local.nblocks == (B.nblocks if RANK == LAST else 0)
    assert_equals(A + B, 2 * a)
    assert_equals(B @ A.T, a @ a.T, sum(MANY))
    gathered = A.gather()
    assert gathered is None or gathered.device == A.device


def test_rows_are_shared_by_locality_and_by_work():
    sizes = np.array([2] * 150 + [4] * 50)
    order = np.random.default_rng(0).permutation(200)
    elements = np.concatenate([np.split(np.arange(500), np.cumsum(sizes))[row] for row in order])
    a = banded(sizes, 3)[elements][:, elements]
    A, present = spread(a, sizes[order]), (a != 0).astype(float)
    work = np.bincount(np.repeat(A.owners, sizes[order]), present @ present.sum(axis=1))
    assert work.max() < 1.1 * work.mean()
    _, count = received(lambda: A @ A)
    assert count < 0.15 * 8 * present.sum()

    identity = DistributedMatrix.identity(sizes[order], device=DEVICE)
    for result in (identity + A, identity @ A, smm.matmul(A, A, beta=1, out=identity.copy())):
        np.testing.assert_array_equal(result.owners, A.owners)


@several
def test_only_touched_rows_travel_and_interior_rows_do_not_wait(monkeypatch):
    count = 8 * COMM.size
    a, events = banded([5] * count, 1), []
    A = placed(a, [5] * count, in_order(count))
    transfer, multiply = communicator.Communicator.transfer, Product.__call__

    def watched_transfer(*arguments, **options):
        events.append("posted")
        pending = ExitStack()
        pending.callback(events.append, "arrived")
        pending.push(transfer(*arguments, **options))
        return pending

    def watched_multiply(self, queue, left, *others):
        events.append(np.count_nonzero(np.diff(left.pattern.host_indptr)))
        return multiply(self, queue, left, *others)

    with monkeypatch.context() as patch:
        patch.setattr(communicator.Communicator, "transfer", watched_transfer)
        patch.setattr(Product, "__call__", watched_multiply)
        C, count = received(lambda: A @ A)
    sides = (RANK > 0) + (RANK < LAST)
    assert events[-4:] == ["posted", 8 - sides, "arrived", sides]
    assert count == sides * (product.REQUEST.itemsize + 3 * (exchange.LABEL.itemsize + 25 * 8))
    assert_equals(C, a @ a, 15)
    assert_equals(smm.matmul(A, A, out=A.copy(), keep_pattern=True), a @ a * (a != 0), 15)


def test_products_start_no_threads_since_each_would_leave_a_record_in_ucx(monkeypatch):
    a, started = banded(FEW, 1), []
    A = spread(a, FEW)
    A @ A
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(self) or start(self))
    assert_equals(A @ A, a @ a, len(a))
    assert not started


@several
def test_blocks_that_a_filter_would_skip_stay_at_home():
    A = spread(banded(RAGGED, 15, decades=8), RAGGED)
    assert received(lambda: smm.matmul(A, A, eps=0.1))[1] < 0.7 * received(lambda: A @ A)[1]


@pytest.mark.parametrize(("platform", "setting"), [("cuda", ""), ("cuda", "cuda"), ("hip", "hip")])
def test_ranks_take_the_gpus_of_their_node_in_turn_and_open_no_other(
    monkeypatch, platform, setting
):
    opened = {"cpu": registry.named_device("cpu")}
    module = SimpleNamespace(device_count=lambda: 3)
    module.CudaDevice = module.HipDevice = lambda ordinal: SimpleNamespace(
        name=f"{platform}:{ordinal}", compiler=None
    )
    monkeypatch.setattr(registry, "_opened", opened)
    monkeypatch.setattr(registry, "gpu_module", lambda platform: module)
    monkeypatch.setattr(registry, "_driver", lambda: SimpleNamespace(cuInit=lambda flags: 0))
    monkeypatch.setattr(registry, "_best_device", registry._best_device.__wrapped__)
    monkeypatch.setenv("SMM_DEVICE", setting)
    own = f"{platform}:{RANK % 3}"
    assert local_device() == own
    assert placing.own_device(communicator.communicator_of(COMM), platform).name == own
    assert (
        placing.own_device(communicator.communicator_of(COMM), None, origin=f"{platform}:0").name
        == own
    )
    assert set(opened) == {"cpu", own}
    monkeypatch.setenv("SMM_DEVICE", f"{platform}:2")
    assert local_device() == f"{platform}:2"


def test_a_communicator_of_the_users_own():
    half, a = COMM.Split(RANK % 2), blocky(FEW, FEW, seed=RANK % 2)
    pending = half.irecv()  # It must not catch one of smm's messages.
    A = spread(a, FEW, comm=half)
    C = A @ A
    half.send("mine", half.rank)
    assert pending.wait() == "mine"
    assert_equals(C - A.identity_like(), a @ a - np.eye(len(a)), len(a))
    with pytest.raises(ValueError, match="different communicators"):
        A + spread(a, FEW)
    half.Free()
    with pytest.raises(ValueError, match="freed"):
        A.norm()


def last(bad, good):
    """Return the bad value on the last rank alone."""
    return bad if RANK == LAST else good


def part_of(sizes=FEW, dtype="float64"):
    return whole(np.zeros((sum(sizes),) * 2, dtype), sizes)


from_local, identity = DistributedMatrix.from_local, DistributedMatrix.identity
FAULTS = [
    (TypeError, "matrix has type NoneType", lambda A: DistributedMatrix.scatter(None)),
    (TypeError, "comm is 3", lambda A: DistributedMatrix.scatter(A.local, 3)),
    (ValueError, "'tpu'", lambda A: DistributedMatrix.scatter(A.local, device=last("tpu", "cpu"))),
    (TypeError, "part has type list", lambda A: from_local(last([], A.local))),
    (IndexError, r"owners\[0\] is 9", lambda A: from_local(A.local, owners=[last(9, 0)] * 5)),
    (ValueError, "owners has 4", lambda A: from_local(A.local, owners=[0] * last(4, 5))),
    (ValueError, r"sizes\[0\] is 0", lambda A: identity([last(0, 1)], device="cpu")),
    (ValueError, "'tpu'", lambda A: A.gather(device="tpu")),
    (ValueError, "eps is -1", lambda A: A.filter(last(-1, 1))),
    (ValueError, "eps is nan", lambda A: smm.matmul(A, A, eps=last(np.nan, 0), out=A)),
    (ValueError, "too large", lambda A: A * last(10**400, 1)),
    (ValueError, "reciprocal", lambda A: A / last(0, 1)),
    (TypeError, "has type str", lambda A: last("2", 1) * A),
    (TypeError, "A has type NoneType", lambda A: smm.matmul(last(None, A), A)),
    (TypeError, "B has type ndarray", lambda A: A @ last(np.ones(41), A)),
    (TypeError, "B has type BlockMatrix", lambda A: A + last(A.local, A)),
    (TypeError, "B has type DistributedMatrix", lambda A: last(A.local, A) @ A),
    (TypeError, "out has type BlockMatrix", lambda A: smm.matmul(A, A, out=last(A.local, A))),
    (TypeError, "B has type str", lambda A: smm.vdot(A, last("A", A))),
    (TypeError, "no plans", lambda A: smm.plan_matmul(A, A)),
    (TypeError, "pickled", pickle.dumps),
    (ValueError, "A.col_sizes", lambda A: A @ last(identity([41], device=DEVICE), A)),
    (ValueError, "square", lambda A: last(spread(np.ones((2, 3)), [2], [3]), A).trace()),
    (TypeError, "esp", lambda A: smm.matmul(A, A, **last({"esp": 1}, {}))),
]
DISAGREEMENTS = [
    ("same calls", lambda A: last(A.norm, A.trace)()),
    ("same calls", lambda A: last(A.gather, lambda: A.T)()),
    ("same calls", lambda A: last(2 * A, A) @ A),
    ("eps=0, .* eps=1e-09, ", lambda A: smm.matmul(A, A, eps=last(1e-9, 0), out=A)),
    ("same calls", lambda A: smm.matmul(A, A, out=A, keep_pattern=last(True, False))),
    ("same dtype", lambda A: from_local(part_of(dtype=last("float32", "float64")))),
    ("same row_sizes", lambda A: from_local(part_of(last(FEW[::-1], FEW)))),
    ("same row_sizes", lambda A: identity(last([1], [1, 1]), device="cpu")),
    ("same owners", lambda A: from_local(A.local, owners=last([0] * 5, None))),
    ("ranks 0 and 1 both have", lambda A: from_local(whole(np.ones((2, 2)), [2]))),
    ("ranks 0 and 1 both have", lambda A: from_local(whole(np.ones((2, 2)), [2]), owners=[1])),
]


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


def test_bad_input_on_one_rank_raises_on_all_and_changes_nothing():
    a = blocky(FEW, FEW)
    A = spread(a, FEW)
    disagreements = [(ValueError, *each) for each in DISAGREEMENTS if COMM.size > 1]
    for kind, message, call in FAULTS + disagreements:
        with pytest.raises(kind, match=message) as caught:
            call(A)
        assert isinstance(caught.value, smm.SmmError)
    assert_equals(smm.matmul(A, A, **last({"eps": np.float32(0), "alpha": 1.0}, {})), a @ a, len(a))


@several
def test_ranks_that_fail_in_different_ways_raise_one_class():
    A = spread(blocky(FEW, FEW), FEW)
    with pytest.raises(ValueError, match="eps is -1"):
        A.filter(last("small", -1))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (product, "_requests"),
        (product, "_requested_blocks"),
        (exchange, "pattern_of"),
        (Product, "__init__"),
        (products, "filtered"),
    ],
)
def test_a_rank_that_runs_out_of_memory_at_any_step_stops_all(monkeypatch, module, name):
    def exhausted(*arguments, **options):
        raise MemoryError

    a = blocky(RAGGED, RAGGED)
    A = spread(a, RAGGED)
    with monkeypatch.context() as patch:
        patch.setattr(module, name, last(exhausted, getattr(module, name)))
        with pytest.raises(MemoryError, match=last("^the host", f"^on rank {LAST}: the host")):
            smm.matmul(A, A, out=A)
    assert_equals(A @ A, a @ a, len(a))
