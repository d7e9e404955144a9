"""Tests that every rank runs at once. test_distributed.py starts them under mpiexec."""

import copy
import pickle
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from matrices import FEW, MANY, blocky, norms_of
from ranks import (
    COMM,
    DEVICE,
    KIND,
    LAST,
    RAGGED,
    RANK,
    assert_equals,
    banded,
    dense_of,
    in_order,
    last,
    placed,
    several,
    spread,
    whole,
)

import smm
from smm._devices import registry
from smm._distributed import communicator, exchange, payloads, placing, product
from smm._matrix import products
from smm._spgemm import cost
from smm._spgemm.product import Product
from smm._spgemm.tiled.product import TiledProduct
from smm.distributed import DistributedMatrix, local_device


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


def test_hermitian_products():
    a = blocky(RAGGED, FEW, "complex128", 0.2)
    A, exact = spread(a, RAGGED, FEW), a @ a.conj().T
    C = smm.matmul(A, A, op_b="C", hermitian=True, eps=1e-12)
    assert_equals(C, exact, sum(FEW))
    assert (C - C.H).max_abs() == 0
    smm.matmul(A, A.H, hermitian=True, beta=2, out=C, keep_pattern=True)
    assert_equals(C, 3 * exact, 3 * sum(FEW))
    with pytest.raises(ValueError, match="out has a block without its mirror image"):
        smm.matmul(A, A.H, hermitian=True, out=spread(np.triu(exact), RAGGED), keep_pattern=True)
    for pattern in None, C:
        plan = smm.plan_matmul(A, A, op_b="C", hermitian=True, pattern=pattern)
        assert_equals(plan(A, 2 * A, beta=1, out=C.copy()), 5 * exact, 5 * sum(FEW))
    with pytest.raises(ValueError, match="pattern has a block without its mirror image"):
        smm.plan_matmul(A, A.H, hermitian=True, pattern=spread(np.triu(exact), RAGGED))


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


def test_a_block_that_several_ranks_bring_is_added_up_on_request():
    terms = [blocky(RAGGED, MANY, seed=rank) for rank in range(COMM.size)]
    part = whole(terms[RANK], RAGGED, MANY, DEVICE)
    for owners in (None, in_order(len(RAGGED))):
        A = DistributedMatrix.from_local(part, owners=owners, add=True)
        np.testing.assert_array_equal(dense_of(A), sum(terms))
        chosen = spread(sum(terms), RAGGED, MANY).owners if owners is None else owners
        np.testing.assert_array_equal(A.owners, chosen)


def test_owners_that_a_user_gave_stay():
    s, q, owners = banded(RAGGED, 4), banded(RAGGED, 0), np.arange(len(RAGGED)) % COMM.size
    S, Q = spread(s, RAGGED), placed(q, RAGGED, owners)
    scattered = DistributedMatrix.scatter(
        whole(q, RAGGED), owners=None if RANK else owners, device=DEVICE
    )
    for found, expected in [
        (scattered, q),
        (smm.matmul(S, S, out=scattered.copy()), s @ s),
        (smm.matmul(S, S, beta=1, out=Q.copy(), keep_pattern=True), q + s @ s * (q != 0)),
        (smm.plan_matmul(S, S)(S, S, beta=2, out=Q.copy()), s @ s + 2 * q),
        (smm.matmul(S, S, out=(S + Q).T.reblock(RAGGED)), s @ s),
        (Q - S, q - s),
        (Q + placed(s, RAGGED, LAST - owners), q + s),
        (smm.add(S, Q, beta=0), s),
        (Q.restrict(S), q),
        (Q @ S, q @ s),
    ]:
        np.testing.assert_array_equal(found.owners, owners)
        assert_equals(found, expected, len(s))


@pytest.mark.skipif(KIND == "cpu", reason="tiles need a GPU")
def test_a_product_in_tiles(monkeypatch):
    sizes, calls, call = [13, 23] * 4 * COMM.size, [], TiledProduct.__call__
    monkeypatch.setattr(TiledProduct, "__call__", lambda *each: calls.append(1) or call(*each))
    for verdict in ("is_large", "tiles_may_pay", "tiles_pay", "filtered_tiles_pay"):
        monkeypatch.setattr(cost, verdict, lambda *arguments: True)
    a, b = (banded(sizes, 2, seed=seed, decades=4) for seed in (0, 1))
    A, B = (placed(each, sizes, in_order(len(sizes))) for each in (a, b))
    assert_equals(smm.matmul(A, B, alpha=2), 2 * a @ b, len(a))
    assert_equals(smm.plan_matmul(A, B, pattern=A)(A, -B), -a @ b * (a != 0), len(a))
    assert norms_of(dense_of(smm.matmul(A, B, eps=0.01)) - a @ b, sizes, sizes).max() <= 0.02
    assert len(calls) == 3 * min(COMM.size, 2)  # The interior rows, and the boundary rows.

    # Blocks that stay behind, and those that tiles skip, share one allowance.
    sizes, owners = [1] * 46, np.r_[0, [LAST] * 45]
    for small in 0.021, 0.0105:
        a, b = np.outer(np.eye(46)[0], np.ones(46)), np.zeros((46, 47))
        b[:, 0] = [9, *[small] * 30, *[0.06] * 15]
        A = placed(a, sizes, owners)
        B = DistributedMatrix.scatter(whole(b, sizes, [47]), owners=owners, device=DEVICE)
        assert abs(dense_of(smm.matmul(A, B, eps=1)) - a @ b).max() < 1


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


def part_of(sizes=FEW, dtype="float64"):
    return whole(np.zeros((sum(sizes),) * 2, dtype), sizes)


from_local, identity = DistributedMatrix.from_local, DistributedMatrix.identity
scatter = DistributedMatrix.scatter
FAULTS = [
    (TypeError, "matrix has type NoneType", lambda A: scatter(None)),
    (TypeError, "comm is 3", lambda A: scatter(A.local, 3)),
    (ValueError, "'tpu'", lambda A: scatter(A.local, device=last("tpu", "cpu"))),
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
    (TypeError, "A has type NoneType", lambda A: smm.matmul(*[last(None, A)] * 2, out=A)),
    (ValueError, "dense has shape", lambda A: A @ np.ones(last(40, 41))),
    (TypeError, "product is dense", lambda A: smm.matmul(A.local, np.ones(41), out=A)),
    (ValueError, "eps is only", lambda A: smm.matmul(np.ones(41), A, eps=last(1, 0))),
    (IndexError, r"owners\[0\] is 9", lambda A: scatter(A.local, owners=[last(9, 0)] * 5)),
    (TypeError, "add is 'no'", lambda A: from_local(A.local, add=last("no", False))),
    (IndexError, r"rows\[0\] is 5", lambda A: A.with_blocks([last(5, 0)], [0], np.ones(25))),
    (IndexError, r"block_cols\[0\] is 5", lambda A: A.submatrix([0], [last(5, 0)])),
    (ValueError, "add up to", lambda A: A.reblock([last(40, 41)])),
    (ValueError, "data has shape", lambda A: A.with_data(last(np.ones(1), A.data))),
    (IndexError, "i is 5", lambda A: A.block(last(5, 0), 0)),
    (ValueError, "'tpu'", lambda A: A.to(last("tpu", "cpu"))),
    (TypeError, "path has type int", lambda A: A.save(last(1, "never"))),
    (TypeError, "B has type BlockMatrix", lambda A: A + last(A.local, A)),
    (TypeError, "B has type DistributedMatrix", lambda A: last(A.local, A) @ A),
    (TypeError, "out has type BlockMatrix", lambda A: smm.matmul(A, A, out=last(A.local, A))),
    (TypeError, "B has type str", lambda A: smm.vdot(A, last("A", A))),
    (TypeError, "pattern has type", lambda A: smm.plan_matmul(A, A, pattern=last(A.local, A))),
    (TypeError, "needs a Distributed", lambda A: smm.plan_matmul(A, A)(*[last(A.local, A)] * 2)),
    (TypeError, "needs a Distributed", lambda A: smm.plan_matmul(np.ones(41), A)),
    (TypeError, "plan is for a BlockMatrix", lambda A: smm.plan_matmul(A.local, A.local)(A, A)),
    (ValueError, "B has other blocks", lambda A: smm.plan_matmul(A, A)(A, A.block_diagonal())),
    (ValueError, "A has other blocks", lambda A: smm.plan_matmul(A, A)(A.submatrix([0], [0]), A)),
    (TypeError, "pickled", lambda A: pickle.dumps(smm.plan_matmul(A, A))),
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
    ("same calls", lambda A: A @ last(np.ones(41), A)),
    ("op_a='N', .* op_a='T', ", lambda A: smm.matmul(A, A, op_a=last("T", "N"))),
    ("same calls", lambda A: last(*(smm.plan_matmul(A, A, op_b=op) for op in "TN"))(A, A)),
    ("same calls", lambda A: A.block(0, last(1, 0))),
    ("same dense array", lambda A: A @ np.full(41, last(1 + 1e-15, 1.0))),
    ("same dense array", lambda A: np.ones((last(2, 1), 41)) @ A),
    ("same out", lambda A: smm.matmul(A, np.ones(41), beta=1, out=np.full(41, last(1.0, 0.0)))),
    ("same cols", lambda A: A.scale(cols=np.full(41, last(1, 2)))),
    ("same block_rows", lambda A: A.submatrix(slice(last(1, 2)), [0])),
    ("same row_sizes", lambda A: A.reblock(last([1, 40], [40, 1]))),
    ("same path", lambda A: A.save(last("never", "ever"))),
    ("same path", lambda A: DistributedMatrix.load(last("never", "ever"), device="cpu")),
    ("same add", lambda A: from_local(A.local, add=last(True, False))),
    ("same owners", lambda A: scatter(A.local, owners=[last(1, 0)] * 5)),
    ("both have", lambda A: A.with_blocks([0], [0], np.full(25, RANK))),
    ("same dtype", lambda A: A.astype(last(np.float32, np.float64))),
    ("same dtype", lambda A: A.with_data(A.data.astype(last("float32", "float64")))),
    ("same dtype", lambda A: from_local(part_of(dtype=last("float32", "float64")))),
    ("same row_sizes", lambda A: from_local(part_of(last(FEW[::-1], FEW)))),
    ("same row_sizes", lambda A: identity(last([1], [1, 1]), device="cpu")),
    ("same owners", lambda A: from_local(A.local, owners=last([0] * 5, None))),
    ("ranks 0 and 1 both have", lambda A: from_local(whole(np.ones((2, 2)), [2]))),
    ("ranks 0 and 1 both have", lambda A: from_local(whole(np.ones((2, 2)), [2]), owners=[1])),
]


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
