"""`smm.torch.apply`: its derivatives, the compiler, the lifetime of plans, and its errors."""

import gc
import inspect
import runpy
import weakref
from functools import partial
from pathlib import Path

import pytest
from cases import assert_close
from plans import KINDS, of_dense, of_stack
from programs import run

import smm

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", autouse=True)
def _own_graph_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("graphs")))
        yield


def leaves(case, device="cpu"):
    return [torch.tensor(each, device=device, requires_grad=True) for each in (case.a, case.b)]


def loss(plan, a, b):
    return smm.torch.apply(plan, 2 * a, b).square().sum()


def assert_gradients(value, tensors, expected):
    torch.testing.assert_close(torch.autograd.grad(value, tensors), expected)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("kind", KINDS)
def test_first_and_second_derivatives(device, kind, dtype):
    case = KINDS[kind](device, dtype)
    product, tensors = partial(smm.torch.apply, case.plan), leaves(case, device.name)
    assert_close(product(*tensors).numpy(force=True), case.reference(case.a, case.b), 50)
    assert torch.autograd.gradcheck(product, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, tensors, check_fwd_over_rev=True, fast_mode=True)


def test_the_transforms_of_torch_func(cpu):
    case = of_stack(cpu, "float64")
    a, b = (each.detach() for each in leaves(case))
    function = partial(loss, case.plan, b=b)
    expected = torch.autograd.functional.hessian(function, a)
    torch.testing.assert_close(torch.func.hessian(function)(a), expected)
    batch = torch.stack([a, -3 * a], dim=1)
    expected = torch.stack([function(a), 9 * function(a)])
    torch.testing.assert_close(torch.vmap(function, in_dims=1)(batch), expected)


def test_vmap_takes_an_empty_batch(cpu):
    case = of_stack(cpu, "float64")
    a, b = leaves(case)
    c = torch.vmap(lambda x: smm.torch.apply(case.plan, x, b))(a.new_empty((0, *a.shape)))
    assert c.shape == (0, *smm.torch.apply(case.plan, a, b).shape)
    assert not torch.autograd.grad(c.sum(), b)[0].any()


def test_forward_mode_within_forward_mode(cpu):
    case = of_stack(cpu, "float64")
    a, b = leaves(case)
    second = torch.func.jacfwd(
        torch.func.jacfwd(lambda x: smm.torch.apply(case.plan, x * a, x * b))
    )
    torch.testing.assert_close(second(a.new_ones(())), 2 * smm.torch.apply(case.plan, a, b))


def test_views_and_one_tensor_on_both_sides(cpu):
    x = torch.randn((2, 2, 2), dtype=torch.complex128, requires_grad=True)
    plan = smm.plan_tasks(*torch.zeros((3, *x.shape), dtype=x.dtype), [(2, 2, 2, 0, 4, 4)])
    found, expected = smm.torch.apply(plan, x.mH, x)[1], x[0].mH @ x[1]
    torch.testing.assert_close(found, expected)
    assert_gradients(found.sum().imag, x, torch.autograd.grad(expected.sum().imag, x))


def test_only_the_products_that_are_needed_are_planned_and_only_once(cpu, monkeypatch):
    case, planned = of_stack(cpu, "float64"), []
    plan_on = smm._stacks.plans.plan_on
    monkeypatch.setattr(
        "smm._gradients.stacks.plan_on", lambda *given: planned.append(given) or plan_on(*given)
    )
    a, b = leaves(case)
    for _ in range(2):
        loss(case.plan, a, b.detach()).backward()
    assert len(planned) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_works_as_long_as_its_result_and_is_then_freed(cpu, kind):
    case = KINDS[kind](cpu, "float64")
    tensors, memory = leaves(case), weakref.ref(case.plan._handle.number)
    expected = torch.autograd.grad(loss(case.plan, *tensors), tensors)
    value = loss(case.plan, *tensors)
    del case
    assert_gradients(value, tensors, expected)
    del value
    assert memory() is None


def test_one_compiled_graph_serves_many_plans_and_outlives_them(device):
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for entries in 12, 5:
        case = of_stack(device, "float64", entries=entries)
        tensors, memory = leaves(case, device.name), weakref.ref(case.plan._handle.number)
        expected = torch.autograd.grad(loss(case.plan, *tensors), tensors)
        with torch.compiler.set_stance("default" if entries == 12 else "fail_on_recompile"):
            value = compiled(case.plan, *tensors)
        del case
        gc.collect()
        assert_gradients(value, tensors, expected)
    del value
    assert memory() is None


def test_the_default_compiler_takes_every_kind(device):
    cases = [make(device, "float64") for make in KINDS.values()]
    tensors = [each for case in cases for each in leaves(case, device.name)]

    def products(*tensors):
        operands = zip(cases, tensors[::2], tensors[1::2], strict=True)
        return [smm.torch.apply(case.plan, a, b) for case, a, b in operands]

    found, expected = torch.compile(products, fullgraph=True)(*tensors), products(*tensors)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each, tensors, expected) for each in (found, expected))
    torch.testing.assert_close(*gradients)


def test_a_plan_from_inference_mode_runs_there_and_trains_later(cpu):
    compiled = torch.compile(smm.torch.apply, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        case = of_stack(cpu, "float64")
        expected = compiled(case.plan, torch.tensor(case.a), torch.tensor(case.b))
    found = compiled(case.plan, *leaves(case))
    found.sum().backward()
    torch.testing.assert_close(found, expected)


def test_wrong_arguments_get_the_remedy(cpu):
    stack, dense = of_stack(cpu, "float64"), of_dense(cpu, "float64")
    (a, b), (data, x) = leaves(stack), leaves(dense)
    for arguments, error, message in [
        ((None, a, b), TypeError, "get one from plan_stack"),
        ((stack.plan, stack.a, b), TypeError, "a has type ndarray; pass a tensor"),
        ((stack.plan, a, b.float()), TypeError, "b has dtype float32, but the plan is for float64"),
        ((stack.plan, a.bfloat16(), b), TypeError, "a has dtype torch.bfloat16"),
        ((stack.plan, a.to_sparse(), b), TypeError, "pass a.to_dense"),
        ((stack.plan, a, b.to("meta")), ValueError, "a is on cpu but b is on meta"),
        ((stack.plan, a[1:], b), ValueError, r"a has shape \(3, 2, 4\), but the plan is for \(4,"),
        ((dense.plan, data[1:], x), ValueError, f"the plan is for {len(data)} elements"),
        ((dense.plan, data, x.T), ValueError, r"b has shape \(3, 8\)"),
    ]:
        with pytest.raises(error, match=message) as caught:
            smm.torch.apply(*arguments)
        assert isinstance(caught.value, smm.SmmError)


def test_tensors_must_be_on_the_plans_device(emulated):
    case = of_stack(emulated, "float64")
    with pytest.raises(ValueError, match="a is on cpu, but the plan is for cuda:0"):
        smm.torch.apply(case.plan, *leaves(case))


def test_a_write_after_the_product_is_noticed(cpu):
    case = of_stack(cpu, "float64")
    a, b = leaves(case)
    value = loss(case.plan, a, b)
    b.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_the_public_names_stay():
    assert smm.torch.__all__ == ["apply"]
    assert list(inspect.signature(smm.torch.apply).parameters) == ["plan", "a", "b"]


def test_pytorch_is_imported_only_on_first_use():
    program = """
        import sys
        from smm import *
        a = np.ones((1, 2, 2))
        plan = plan_stack(a, a, a.copy(), [(0, 0, 0)])
        assert "torch" not in sys.modules and not hasattr(smm, "tensorflow")
        apply = smm.torch.apply
        x = sys.modules["torch"].tensor(a)
        print(apply(plan, x, x).sum().item())
    """
    assert run(program) == "8.0\n"


def test_the_example_learns(device):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sparse_layer.py"))
    first, last = example["train"](device.name, steps=60)
    assert last < first / 100


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_on_another_stream_and_in_a_cuda_graph(cuda, kind):
    case, stream, graph = KINDS[kind](cuda, "float64"), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step(*tensors):
        return torch.autograd.grad(loss(case.plan, *tensors), tensors)

    with torch.cuda.stream(stream):
        a, b = leaves(case, "cuda")
        torch.cuda._sleep(10**7)
        a.detach().mul_(3)
        first = step(a, b)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(a, b)
    a.detach().div_(3)
    graph.replay()
    by_a, by_b = step(*leaves(case, "cuda"))
    torch.testing.assert_close((first, captured), ((3 * by_a, 9 * by_b), (by_a, by_b)))
