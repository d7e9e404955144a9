"""`bmm` against `numpy.matmul`."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from cases import assert_close, compiler_or_skip, get, put, random_array, seeded
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import smm
from smm._batches.kernel import batch_kernel
from smm._batches.stretches import ENTRIES_AT_ONCE
from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._devices import registry
from smm._devices.cpu import CpuDevice
from smm._stacks.problem import Triplet

VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "sliced": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "fortran": np.asfortranarray,
}


def random(shape, dtype="float64", seed=0):
    return random_array(np.random.default_rng(seed), shape, dtype)


def placed(backend, view):
    """Return a view on a device, with the strides that it has on the host."""
    if backend.is_host or not view.size:
        return put(backend, view) if not view.size else view
    low, high = np.lib.array_utils.byte_bounds(view)
    start = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    memory = backend.upload(np.array(SimpleNamespace(__array_interface__=start)))
    data = memory.pointer + view.ctypes.data - low, False
    interface = view.__array_interface__ | {"data": data}
    return SimpleNamespace(memory=memory, __cuda_array_interface__=interface)


def check(backend, a, b):
    found = smm.bmm(placed(backend, a), placed(backend, b))
    assert_close(get(backend, found), a @ b, max(a.shape[-1], 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(200, 2, 2, 2), (9, 13, 7, 10), (2, 37, 33, 70)], ids=str)
def test_factors_and_dtypes_for_compute_sanitizer(backend, shape, dtype):
    count, m, n, k = shape
    a, b, c = (random((count, *x), dtype, i) for i, x in enumerate([(m, k), (k, n), (m, n)]))
    alpha, out = 2j if "complex" in dtype else 2, put(backend, c.copy())
    assert smm.bmm(put(backend, a), put(backend, b), out=out, alpha=alpha, beta=-0.5) is out
    assert_close(get(backend, out), alpha * (a @ b) - c / 2, 2 * k)


@pytest.mark.parametrize(
    ("triplet", "dtype", "view"),
    [((1, 1, 1), "float64", "plain"), ((3, 2, 21), "complex64", "transposed")],
    ids=str,
)
def test_many_tiny_matrices_on_the_cpu(triplet, dtype, view):
    m, n, k = triplet
    a, b = VIEWS[view](random((2500, m, k), dtype)), VIEWS[view](random((k, n), dtype, seed=1))
    out = np.full((2500, m, n), np.nan, dtype)
    smm.bmm(a, b, out=out)
    smm.bmm(a, b, out=out, alpha=2, beta=1)
    assert_close(out, 3 * (a @ b), 3 * k)


@seeded(30)
@given(
    shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3),
    views=st.tuples(*[st.sampled_from(list(VIEWS))] * 2),
    triplet=st.sampled_from([(3, 5, 2), (1, 1, 4)]),
)
def test_any_broadcast_of_any_views(backend, shapes, views, triplet):
    (m, n, k), (left, right) = triplet, shapes.input_shapes
    a, b = random((*left, m, k)), random((*right, k, n), seed=1)
    check(backend, VIEWS[views[0]](a), VIEWS[views[1]](b))


@pytest.mark.parametrize("view", ["transposed", "sliced"])
def test_matrices_of_several_tiles(backend, view):
    check(backend, VIEWS[view](random((2, 1, 67, 3))), random((2, 3, 65), seed=1))


def test_on_amds_matrix_cores(stand_in):
    check(registry.named_device("hip"), random((2, 37, 6)), random((2, 6, 41), seed=1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_shape_fits_in_shared_memory(dtype):
    sizes = 1, 3, 4, 5, 17, 33, 64, 65, 8192
    for target in gpu_target("cuda", "sm_75"), gpu_target("hip", "gfx90a"):
        for m, n in itertools.combinations_with_replacement(sizes, 2):
            _, source = batch_kernel(target, np.dtype(dtype), Triplet(m, n, 8192), "NN", 1)
            assert source.shared_bytes <= target.shared_bytes


def test_host_views_go_to_the_gpu_whole_without_a_c_compiler(emulated, monkeypatch):
    monkeypatch.setenv("CC", "no-compiler-for-batches")
    monkeypatch.setenv("SMM_DEVICE", "cuda")
    monkeypatch.setitem(registry._opened, "cpu", CpuDevice())
    a, b = random((6, 2, 4, 3))[::2].mT, random((2, 3, 4, 5), seed=1).swapaxes(0, 1)
    with pytest.warns(UserWarning, match="host arrays are copied"):
        assert_close(smm.bmm(a, b), a @ b, 4)


def test_matrices_further_apart_than_an_index_reaches(tmp_path):
    x = np.memmap(tmp_path / "holes", np.float32, "w+", shape=(2**31 + 1, 1, 1))[:: 2**31]
    x[:, 0, 0] = 1, 2
    assert smm.bmm(x, np.ones((1, 1), np.float32)).ravel().tolist() == [1, 2]


def test_a_long_batch_with_a_repeated_operand(cpu):
    b = np.broadcast_to(VIEWS["sliced"](random((7, 2, 2))), (10_000, 7, 2, 2))
    check(cpu, random((10_000, 1, 2, 2)), b)


def test_what_has_the_factor_zero_is_not_read(backend):
    ones, nans = np.ones((3, 2, 2)), np.full((3, 2, 2), np.nan)
    for a, out, factors in (ones, nans, {}), (nans, ones, {"alpha": 0, "beta": 2}):
        found = smm.bmm(
            put(backend, a), put(backend, ones), out=put(backend, out.copy()), **factors
        )
        assert (get(backend, found) == 2).all()


@pytest.mark.parametrize("empty", range(3))
def test_a_dimension_of_zero(backend, empty):
    m, n, k = np.arange(3) != empty
    check(backend, np.ones((2, 2 * m, 3 * k)), np.ones((3 * k, 4 * n)))


def test_as_many_axes_as_numpy_allows(backend):
    check(backend, np.ones((2, *[1] * 61, 2, 3)), np.ones((3, 3, 4)))


A = np.ones((4, 2, 2))


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (np.ones(2), {}, "axis of size 1"),
        (np.ones((3, 2)), {}, "2 columns must match b's 3 rows"),
        (np.ones((3, 2, 2)), {}, "equal, or of size 1"),
        (np.ones((2, 8193)), {}, "up to 8192 rows and columns, so use multiply_tasks"),
        (A.astype("float32"), {}, "one dtype"),
        (np.broadcast_to(1.0, (2**30, 1, 2, 2)), {}, "above the limit"),
        (A, {"beta": 1}, "no out to scale"),
        (A, {"out": np.ones((2, 2))}, r"the product has \(4, 2, 2\)"),
        (A, {"out": A.astype("float32")}, "one dtype"),
        (A.copy(), {"out": A}, "shares memory with a"),
    ],
)
def test_wrong_arguments_are_named(b, options, message):
    with pytest.raises(smm.SmmError, match=message):
        smm.bmm(A, b, **options)


def test_both_operands_must_be_on_one_side(emulated):
    with pytest.raises(ValueError, match="move them to one side"):
        smm.bmm(A, emulated.upload(A))


def test_a_tensor_gives_a_tensor():
    torch = pytest.importorskip("torch")
    x = torch.arange(12.0).reshape(2, 2, 3)
    assert torch.equal(smm.bmm(x, x.mT), x @ x.mT)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx90a"])
def test_the_vendors_compile_it(arch):
    target = gpu_target("cuda" if "sm" in arch else "hip", arch)
    kinds = zip(
        DTYPES,
        [(64, 64, 64), (2, 2, 2), (70, 1, 900), (5, 6, 7)],
        ["NN", "TT", "nt", "NT"],
        strict=True,
    )
    sources = [batch_kernel(target, np.dtype(x), Triplet(*mnk), ops, 2)[1] for x, mnk, ops in kinds]
    assert max(each.shared_bytes for each in sources) <= target.shared_bytes
    assert compiler_or_skip(target).compile("\n".join(each.text for each in sources))


def test_operands_of_one_form_are_told_apart_by_their_strides_and_addresses(backend):
    rng = np.random.default_rng(0)
    for _ in range(2):
        a, b = rng.integers(-4, 5, (2, 6, 4, 4)).astype(float)
        for view in (np.s_[:3], np.s_[3:], np.s_[::2], np.s_[::-2]):
            check(backend, a[view], b[:3])


@pytest.mark.parametrize("repeated", ["a", "b"])
def test_a_batch_longer_than_one_launch_on_the_cpu(repeated):
    count = ENTRIES_AT_ONCE + 5
    a, b = random((2 * count, 4, 2))[::2], random((count, 2, 5), seed=1)
    a, b = (a[0], b) if repeated == "a" else (a, b[0])
    assert_close(smm.bmm(a, b), a @ b, 2)
