"""Other libraries' arrays on the CPU: PyTorch's, JAX's, and any with DLPack."""

from types import SimpleNamespace

import numpy as np
import pytest
from cases import RUNS, OnlyDlpack, assert_close, make_case, reference
from programs import run

import smm
from smm import BlockMatrix
from smm._core.arrays import Array
from smm._core.checks import DTYPES
from smm._devices import registry
from smm._stacks.problem import make_problem

PROBLEM, DENSE = make_problem((5, 3, 4)), np.triu(np.arange(36.0).reshape(6, 6))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_are_used_in_place(torch, dtype):
    host = make_case(problem := make_problem((5, 3, 4), dtype), RUNS)
    a, b, c, stack = map(torch.tensor, host)
    assert smm.multiply_stack(a, b, c, stack, beta=2, stream=torch.Stream("cpu")) is c
    assert_close(c.clone().numpy(), reference(problem, *host, beta=2, named_only=False), 200)
    c.resize_(2 * c.numel())


@pytest.mark.parametrize("call", ["plan", "process", "transpose"])
def test_a_write_in_place_makes_pytorch_refuse_a_stale_gradient(torch, call):
    a, c = torch.ones((1, 2, 2)), torch.ones((1, 2, 2))
    loss = (torch.ones_like(c, requires_grad=True) * c).sum()
    plan = smm.plan_stack(a, a, c, [(0, 0, 0)])
    loss.backward(retain_graph=True)
    {
        "plan": lambda: plan(a, a, c),
        "process": lambda: smm.dbcsr.process([(1, 1, 1)], a.ravel(), a.ravel(), c.ravel(), 2, 2, 2),
        "transpose": lambda: smm.dbcsr.transpose([0], c.ravel(), 2, 2),
    }[call]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_and_empty_ones(torch):
    with torch.inference_mode():
        a, c = torch.ones((0, 2, 2)), torch.ones((1, 2, 2))
        assert smm.multiply_stack(a, a, c, torch.ones((0, 3), dtype=int), beta=3).sum() == 12


def test_tensors_that_hide_something_get_the_remedy(torch):
    A, x = BlockMatrix.from_dense(DENSE + 0j, [2, 4], device="cpu"), torch.tensor(DENSE + 0j)
    for wrong, remedy in [
        (x.clone().requires_grad_(), r"dense\.detach\(\)"),
        (x.conj(), "resolve_conj"),
        (x.to_sparse(), "to_dense"),
        (x.to("meta"), r"dense\.cpu\(\)"),
    ]:
        with pytest.raises(smm.SmmError, match=remedy):
            A @ wrong


def test_a_stream_of_the_cpu_is_no_handle(torch):
    with pytest.raises(TypeError, match="stream has type Stream"):
        smm.pack(DENSE, (2, 2), stream=torch.cpu.Stream())


def test_packing_answers_in_tensors_and_a_matrix_in_numpy(torch):
    x = torch.tensor(DENSE)
    tiles = smm.pack(x, (4, 4))
    assert type(tiles) is torch.Tensor
    assert torch.equal(smm.unpack(tiles, (6, 6)), x)
    product = BlockMatrix.from_dense(x.T, torch.tensor([2, 4]), device="cpu") @ x
    assert type(product) is np.ndarray
    np.testing.assert_array_equal(product, DENSE.T @ DENSE)


def test_jax_arrays_are_read_and_never_written():
    pytest.importorskip("jax")
    program = """
        import jax, jax.numpy as jnp
        a, stack = 2 * jnp.ones((1, 2, 2)), jnp.zeros((1, 3), int)
        print(smm.multiply_stack(a, a, np.zeros((1, 2, 2), "f"), stack).sum())
        print(isinstance(tiles := smm.pack(a[0], (4, 4)), jax.Array), tiles.sum())
        print((smm.BlockMatrix.from_dense(a[0], [1, 1], device="cpu") @ a[0]).sum())
        with jax.enable_x64():
            wide = jnp.ones((2, 2), float)
        assert smm.pack(wide, (2, 2)).dtype == np.float64
        for call in (
            lambda: smm.multiply_stack(a, a, a + 1, stack),
            lambda: jax.jit(lambda x: smm.pack(x, (4, 4)))(a[0]),
        ):
            try:
                call()
            except smm.SmmError as error:
                print(str(error)[:14])
    """
    said = "32.0\nTrue 8.0\n32.0\nc is read-only\nmatrix "
    assert run(program, JAX_PLATFORMS="cpu").startswith(said)


def test_dlpack_alone_is_enough():
    a, b, c, stack = host = make_case(PROBLEM, RUNS)
    expected = reference(PROBLEM, *host, named_only=False)
    assert_close(
        smm.multiply_stack(OnlyDlpack(a), OnlyDlpack(b), c, OnlyDlpack(stack)), expected, 200
    )
    A = BlockMatrix.from_dense(OnlyDlpack(DENSE), OnlyDlpack(np.array([2, 4])), device="cpu")
    np.testing.assert_array_equal(A @ OnlyDlpack(DENSE), DENSE @ DENSE)


def test_an_array_that_names_its_platform_goes_there(monkeypatch):
    monkeypatch.setattr(registry, "_driver", lambda: SimpleNamespace())
    monkeypatch.setattr(registry, "_has_amd_driver", lambda: True)
    monkeypatch.setattr(registry, "_opened", {})
    array = Array(None, 4096, (1,), np.dtype(float), 8, platform="hip")
    assert registry._platform_of([array]) == "hip"
