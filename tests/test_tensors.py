"""Block tensors: building, converting, permuting, sums and files."""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from cases import compiler_or_skip, get, put, seeded
from hypothesis import given
from hypothesis import strategies as st
from matrices import densities, dtypes, seeds
from tensors import assert_holds, block_of, grid_of, mode_sizes, spread, tensor

import smm
from smm import BlockMatrix, BlockTensor
from smm._core.libraries import look_at
from smm._devices import registry
from smm._tensor import operations, permutation

SIZES = [[2, 0, 3], [1, 1], [4, 1]]
any_sizes = st.lists(mode_sizes, max_size=5)


def ones(*sizes):
    return BlockTensor.from_dense(np.ones([*map(sum, sizes)]), sizes, device="cpu")


@seeded(60)
@given(any_sizes, dtypes, densities, seeds, st.sampled_from([6, 1024]), st.randoms())
def test_any_tensor_is_built_converted_and_permuted(cpu, sizes, dtype, density, seed, box, random):
    axes = random.sample(range(len(sizes)), len(sizes))
    with mock.patch.multiple(permutation, _BOX=box, _SOURCE_RUN=3):
        T, dense = tensor(cpu, sizes, dtype, density, seed)
        assert_holds(T, dense, 0)
        assert_holds(T.transpose(axes), dense.transpose(axes), 0)
        np.testing.assert_array_equal(T.to_dense(), dense, strict=True)
        assert_holds(again := BlockTensor.from_dense(dense, sizes, device="cpu"), dense, 0)
    assert again.coords.tolist() == [x for x in T.coords.tolist() if block_of(dense, sizes, x).size]


@pytest.mark.parametrize(
    ("sizes", "axes"),
    [
        ([[70, 1], [33, 64]], (1, 0)),
        ([[1500], [3]], (1, 0)),
        ([[2, 1], [2], [90, 9], [2], [3]], (0, 2, 3, 4, 1)),
        ([[2]] * 9 + [[3, 1]], range(9, -1, -1)),
    ],
)
def test_blocks_of_many_boxes_are_permuted(backend, sizes, axes):
    T, dense = tensor(backend, sizes, density=1)
    assert_holds(T.transpose(axes), dense.transpose(axes), 0)
    np.testing.assert_array_equal(T.to_dense(), dense)


@seeded(30)
@given(st.lists(mode_sizes, max_size=4), seeds, st.randoms())
def test_a_matrix_fuses_modes_block_by_block(cpu, sizes, seed, random):
    T, dense = tensor(cpu, sizes, seed=seed)
    rows = random.sample(range(len(sizes)), random.randint(0, len(sizes)))
    columns = [axis for axis in range(len(sizes)) if axis not in rows]

    def lines(axes):
        own = [sizes[axis] for axis in axes]
        places = np.arange(np.prod([*map(sum, own)], dtype=int)).reshape([*map(sum, own)])
        blocks = [block_of(places, own, x).ravel() for x in np.ndindex(*map(len, own))]
        return [x.size for x in blocks if x.size], np.concatenate([np.arange(0), *blocks])

    (heights, down), (widths, across), M = lines(rows), lines(columns), T.to_matrix(rows)
    assert (M.row_sizes.tolist(), M.col_sizes.tolist()) == (heights, widths)
    expected = dense.transpose(rows + columns).reshape(len(down), len(across))
    np.testing.assert_array_equal(M.to_dense(), expected[down][:, across])


@seeded(25)
@given(any_sizes, st.sampled_from(["float64", "complex128"]), densities, st.integers(0, 1))
def test_sums_and_scalars_are_those_of_dense_arrays(cpu, sizes, dtype, density, seed):
    (A, a), (B, b) = (tensor(cpu, sizes, dtype, density, each) for each in (0, seed))
    assert_holds(C := 2 * A - B.conj() / 4, np.asarray(2 * a - b.conj() / 4), 2)
    assert np.array_equal(grid_of(C), grid_of(A) | grid_of(B))
    assert_holds(smm.add(A, -B, alpha=1j, beta=3), np.asarray(1j * a - 3 * b), 4)
    assert smm.add(A, B, alpha=0, beta=0).nblocks == 0
    assert (A.norm(), smm.vdot(A, B)) == pytest.approx((np.linalg.norm(a), np.vdot(a, b)))
    assert (smm.allclose(A, B), smm.allclose(A, A + 0 * B)) == (np.allclose(a, b), True)


def test_a_block_that_one_tensor_lacks_is_not_part_of_vdot():
    A = BlockTensor.from_blocks([[1, 1]], [[0], [1]], [2.0, np.inf], device="cpu")
    assert smm.vdot(A, BlockTensor.from_dense([3.0, 0], [[1, 1]], device="cpu")) == 6


@pytest.mark.parametrize("stretch", [5, operations._STRETCH])
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_filtering_goes_by_norms(backend, monkeypatch, stretch, scale):
    monkeypatch.setattr(operations, "_STRETCH", stretch)
    T, dense = tensor(backend, SIZES, density=1, decades=3)
    norms = np.reshape([np.linalg.norm(block_of(dense, SIZES, x)) for x in T.coords], (3, 2, 2))
    eps = np.sort(norms, None)[7] * 0.999
    for found in (
        (T * scale).filter(eps * scale),
        BlockTensor.from_dense(put(backend, dense * scale), SIZES, eps=eps * scale),
    ):
        assert np.array_equal(grid_of(found), norms > eps)
        assert_holds(found, dense * scale * spread(norms > eps, SIZES), 0)
    assert (T * np.nan).filter(1).nblocks == 8


def test_data_is_shared_only_on_request(backend):
    data = put(backend, np.arange(3.0))
    T = BlockTensor.from_blocks([[1, 2, 0]], put(backend, np.array([[2], [0], [1]])), data)
    copied, shared = T.with_data(data), T.with_data(data, copy=False)
    assert (T.device, T.coords.tolist()) == (backend.name, [[0], [1], [2]])
    assert len({each._data.pointer for each in (T, copied, shared)}) == 3
    assert shared._data.pointer == look_at(data).pointer
    assert get(backend, T.data).tolist() == T.to("cpu").data.tolist() == [0, 1, 2]
    assert not any(x.flags.writeable for x in (T.coords, T.sizes[0], T.to("cpu").data))
    assert repr(T) == f"<BlockTensor (3,), 3 of 3 blocks, float64 on {backend.name}>"


def every_kernel(device, dtype):
    (A, a), (B, b) = (tensor(device, [[3, 40], [2, 5], [2]], dtype, 1, seed) for seed in (0, 1))
    expected = np.einsum("ijk,ijk->ki", a.conj(), b)
    assert_holds(smm.einsum("ijk,ijk->ki", A, B, conj_a=True), expected, 7)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "float32"), ("gfx90a", "complex128")])
def test_other_architectures_are_right_on_the_emulator_and_compile(arch, dtype, emulate):
    backend, sources = emulate(arch)
    every_kernel(backend, dtype)
    assert compiler_or_skip(backend.target).compile("\n".join(sources))


@pytest.mark.gpu
def test_every_kernel_for_compute_sanitizer(cuda):
    every_kernel(cuda, "complex64")


@pytest.mark.parametrize(("fixture", "name"), [("driver", "cuda"), ("stand_in", "hip")])
def test_a_plan_runs_through_each_gpus_back_end(request, fixture, name):
    request.getfixturevalue(fixture)
    (A, a), (B, b) = (tensor(registry.named_device(name), SIZES, seed=seed) for seed in (0, 1))
    plan = smm.plan_einsum("ijk,ljm->kmil", A, B)
    assert_holds(plan(A, B) + plan(2 * A, B), 3 * np.einsum("ijk,ljm->kmil", a, b), 6)


def test_a_plan_is_captured_in_a_graph_that_outlives_it(driver, monkeypatch):
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    A, a = tensor(gpu, SIZES)
    plan, data = smm.plan_einsum("ijk,ljm->kmil", A, A), A.to_blocks()[2].copy()
    with monkeypatch.context() as patch:
        patch.setattr("smm._devices.cuda.device.current_stream", lambda *_: stream)
        driver.begin_capture(stream)
        C = plan(A, A)
        with pytest.raises(ValueError, match="make a plan beforehand"):
            smm.einsum("ijk,ljm->kmil", A, A)
        graph = driver.end_capture(stream)
    del plan
    results = []
    for factor in 2, 3:
        with gpu.queue(stream) as queue:
            queue.copy(A._data, gpu.upload(factor * data))
        graph.replay(driver.stream(stream))
        smm.synchronize()
        results.append(C.transpose(range(4)))
    for factor, result in zip((4, 9), results, strict=True):
        assert_holds(result, factor * np.einsum("ijk,ljm->kmil", a, a), 20)
    graph.destroy()


def build(sizes=([1, 2], [3]), coords=((1, 0),), data=(0.0,) * 6):
    return BlockTensor.from_blocks(sizes, coords, data, device="cpu")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: BlockTensor(np.ones(2)), TypeError, "from_blocks"),
        (lambda: build(sizes=3), TypeError, "sizes has type int"),
        (lambda: build(sizes=[2, 3]), ValueError, r"sizes\[0\] has shape \(\)"),
        (lambda: build(sizes=[[1.0], [3]]), TypeError, r"sizes\[0\] has dtype float64"),
        (lambda: build(sizes=[[1, -2], [3]]), ValueError, r"sizes\[0\]\[1\] is -2"),
        (lambda: build(sizes=[[1]] * 17), ValueError, "17 modes"),
        (lambda: build([[2**30]] * 3, [[0, 0, 0]]), ValueError, "no device holds"),
        (lambda: build(coords=[1, 0]), ValueError, r"must be \(blocks, 2\)"),
        (lambda: build(coords=[[1.0, 0]]), TypeError, "coords has dtype float64"),
        (lambda: build(coords=[[1, 0], [0, 1]]), IndexError, r"coords\[1, 1\] is 1.*use 0 to 0"),
        (lambda: build(coords=[[-1, 0]]), IndexError, r"coords\[0, 0\] is -1"),
        (lambda: build(coords=[[1, 0], [0, 0], [1, 0]]), ValueError, r"0\] and coords\[2\] are"),
        (lambda: build([], np.empty((10**12, 0), int)), ValueError, r"both \[\]"),
        (lambda: build(data=[0.0]), ValueError, "the blocks have 6 elements"),
        (lambda: build(data=[0] * 6), TypeError, "use one of float64"),
        (lambda: build().with_data(np.ones((2, 3))), ValueError, "pass them flat"),
        (lambda: BlockTensor.from_dense(np.ones(3), [[2]]), ValueError, r"add up to \(2,\)"),
        (lambda: build().transpose([0]), ValueError, "name them all"),
        (lambda: build().transpose([0, -2]), ValueError, "at most once"),
        (lambda: build().transpose("ji"), TypeError, "modes' numbers"),
        (lambda: build().to_matrix([2]), ValueError, "has 2 modes"),
        (lambda: ones([100], [100]).to_matrix([]), ValueError, "block size of 10,000"),
        (lambda: build([[1] * 999] * 4, [], []).to_matrix([0]), ValueError, "997,002,999 blocks"),
        (lambda: build([[2**30]] * 3, [], []).to_dense(), MemoryError, "use to_blocks"),
        (lambda: build() + 1, TypeError, "no sum with .* int"),
        (lambda: build() * build(), TypeError, "einsum"),
        (lambda: build() + ones([3]), ValueError, "A has 2 modes, but B has 1"),
        (lambda: build() - ones([2, 1], [3]), ValueError, r"A.sizes\[0\] and B.sizes\[0\]"),
        (lambda: smm.vdot(build(), build().to_matrix([0])), TypeError, "pass a BlockTensor"),
        (lambda: smm.vdot(1, build()), TypeError, "A has type int; pass a BlockTensor"),
        (lambda: smm.add(build(), build() * 1j), TypeError, "use one dtype"),
        (lambda: smm.matmul(build(), build()), TypeError, "BlockMatrix"),
        (lambda: np.asarray(build()), TypeError, "to_dense"),
    ],
)
def test_wrong_input_is_explained(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, smm.SmmError)


@pytest.mark.parametrize("sizes", [SIZES, [], [[], [2]]], ids=str)
def test_a_saved_or_pickled_tensor_comes_back(cpu, tmp_path, sizes):
    T, dense = tensor(cpu, sizes, "complex64", 0.8)
    T.save(tmp_path / "t")
    for found in BlockTensor.load(tmp_path / "t", device="cpu"), pickle.loads(pickle.dumps(T)):
        assert (found.dtype, found.coords.tolist()) == (T.dtype, T.coords.tolist())
        assert_holds(found, dense, 0)


def test_the_first_format_still_opens():
    T = BlockTensor.load(Path(__file__).parent / "data" / "tensor-format-1.npz", device="cpu")
    assert ([x.tolist() for x in T.sizes], T.nblocks) == ([[1, 2], [2], [0, 1]], 1)
    assert T.to_dense().tolist() == [[[0], [0]], [[1], [2]], [[3], [4j]]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2.*upgrade"),
        ({"format": "other", "sizes_0": None}, "not a saved BlockTensor"),
        ({"format": "smm-block-matrix"}, "use BlockMatrix.load"),
        ({"sizes_0": None}, "'sizes_0' is missing"),
        ({"sizes_1": None}, "inconsistent: coords has shape"),
        ({"coords": [[2, 0]]}, r"inconsistent: coords\[0, 0\] is 2"),
        ({"sizes_1": [2**31 - 1]}, "inconsistent: data has shape"),
        ({"data": np.array([None] * 6)}, "Python objects"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, changes, message):
    build().save(path := tmp_path / "t.npz")
    with np.load(path) as saved:
        arrays = {key: value for key, value in (dict(saved) | changes).items() if value is not None}
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=f"t.npz.*{message}"):
        BlockTensor.load(path, device="cpu")


def test_a_matrix_names_the_reader_of_a_tensors_file_and_a_cut_one_is_refused(tmp_path):
    build().save(path := tmp_path / "t.npz")
    with pytest.raises(ValueError, match=r"use BlockTensor\.load"):
        BlockMatrix.load(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cut short"):
        BlockTensor.load(path)
