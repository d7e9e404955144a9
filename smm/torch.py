"""Any plan as a differentiable operator of PyTorch. `import smm` does not import this module."""

import inspect
from typing import Any

import torch
from torch.autograd import forward_ad

from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._core.handles import give_tensors
from smm._core.libraries import operand
from smm._devices.registry import device_for
from smm._gradients.catalogue import form_for
from smm._gradients.forms import OTHERS, C

__all__ = ["apply"]

_NAMES = "a", "b", "the result's gradient"

# The handle comes last, since the compiler takes an operator's device from its first tensor.
_SCHEMA = (
    "(Tensor x, Tensor y, int side, SymInt[] shape, ScalarType dtype, Tensor handle) -> Tensor"
)


def apply(plan: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return a plan's product of a and b in a new tensor, which can be differentiated.

    Args:
        plan: From `plan_stack`, `plan_tasks`, `plan_matmul` or `plan_einsum`.
        a, b: Tensors of the planned dtype, on the plan's device. A block matrix or a block tensor
            goes in as its `data`, and so it comes out.
    """
    if (handle := getattr(plan, "_handle", None)) is None:
        raise SmmTypeError(
            f"plan has type {type(plan).__name__}; get one from plan_stack, plan_tasks, "
            "plan_matmul or plan_einsum"
        )
    for name, tensor in ("a", a), ("b", b):
        if not isinstance(tensor, torch.Tensor):
            raise SmmTypeError(
                f"{name} has type {type(tensor).__name__}; pass a tensor, such as "
                f"torch.from_dlpack({name}.data).clone() for a block matrix"
            )
        if tensor.layout != torch.strided:
            raise SmmTypeError(f"{name} has the layout {tensor.layout}; pass {name}.to_dense()")
    if a.device != b.device:
        raise SmmValueError(f"a is on {a.device} but b is on {b.device}; move them to one device")
    # The compiler reads no function with a `jvp`, and `torch.func` none inside an operator.
    product = torch.ops.smm.apply if torch.compiler.is_compiling() else _product
    return product(a, b, C, handle.shape, b.dtype, handle.tensor)


def _product(x: torch.Tensor, y: torch.Tensor, *others: Any) -> torch.Tensor:
    """Go through `_Product` only if a derivative may be asked for, since that costs the host."""
    is_followed = (
        (torch.is_grad_enabled() and (x.requires_grad or y.requires_grad))
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )
    return (_Product.apply if is_followed else torch.ops.smm.product.default)(x, y, *others)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """One side of a plan's form, given the two others as x and y. See `_gradients/forms.py`."""

    @staticmethod
    def forward(*arguments: Any) -> torch.Tensor:
        return torch.ops.smm.product.default(*arguments)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        x, y, side, shape, dtype, context.handle = inputs
        needs_x, needs_y = context.needs_input_grad[:2]
        context.save_for_backward(x if needs_y else None, y if needs_x else None)
        context.save_for_forward(x, y)
        context.set_materialize_grads(False)
        context.result, (first, second) = (side, shape, dtype), OTHERS[side]
        context.operands = (first, x.shape, x.dtype), (second, y.shape, y.dtype)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found: list[torch.Tensor | None] = [None] * len(context.needs_input_grad)
        if gradient is not None:
            side = context.result[0]
            tensors = dict(zip(OTHERS[side], context.saved_tensors, strict=True))
            tensors[side] = gradient.contiguous()
            for place, wanted in enumerate(context.operands):
                if context.needs_input_grad[place]:
                    x, y = (tensors[each] for each in OTHERS[wanted[0]])
                    found[place] = _product(x, y, *wanted, context.handle)
        return tuple(found)

    @staticmethod
    def jvp(context: Any, dx: Any, dy: Any, *_: None) -> torch.Tensor:
        # PyTorch turns forward mode off here, which would lose an outer `jvp`'s terms in silence.
        with forward_ad._set_fwd_grad_enabled(True):
            x, y = (forward_ad.unpack_dual(each).primal for each in context.saved_tensors)
            pairs = [(dx, y)] * (dx is not None) + [(x, dy)] * (dy is not None)
            terms = [_Product.apply(*pair, *context.result, context.handle) for pair in pairs]
            return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[torch.Tensor, int]:
        count = max(info.batch_size, 1)  # A member of zeros keeps an empty batch in the graph.
        xs, ys = (
            [tensor] * count if axis is None else tensor.unbind(axis) or [tensor.sum(axis)]
            for tensor, axis in zip(arguments[:2], axes, strict=False)
        )
        products = [_Product.apply(x, y, *arguments[2:]) for x, y in zip(xs, ys, strict=True)]
        return torch.stack(products)[: info.batch_size], 0


# PyTorch asks for this at every call.
vars(_Product.forward)["__signature__"] = inspect.signature(_Product.forward)


def _allocate(
    x: torch.Tensor, y: torch.Tensor, side: int, shape: list[int], dtype: torch.dtype,
    handle: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    return x.new_empty(shape, dtype=dtype)


def _multiply(
    x: torch.Tensor, y: torch.Tensor, side: int, shape: list[int], dtype: torch.dtype,
    handle: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    form, arrays = form_for(handle.item()), []
    out = _allocate(x, y, side, shape, dtype, handle)
    for each, tensor in zip(OTHERS[side], (x, y), strict=True):
        arrays.append(found := operand(_NAMES[each], tensor.detach().contiguous()))
        if (device := device_for(None, found)) is not form.device:
            raise SmmValueError(
                f"{found.name} is on {device.name}, but the plan is for {form.device.name}; move "
                "it, or plan again"
            )
    # Not `out` itself: a stream may hold what it is given, and that gets a history.
    result = operand("the result", out.detach(), output=True)
    try:
        form(side, arrays[0], arrays[1], result)
    except MemoryError:
        with host_memory():  # Only here, since entering it takes microseconds.
            raise
    return out


def _as_tensor(number: Any) -> torch.Tensor:
    with torch.inference_mode(False):  # A backward pass may save it.
        return torch.from_numpy(number)


give_tensors(_as_tensor)

# A replay of a CUDA graph would not look at the handle, which may name another plan by then.
torch.library.define("smm::product", _SCHEMA, tags=(torch.Tag.cudagraph_unsafe,))
torch.library.impl("smm::product", "default", _multiply)
torch.library.register_fake("smm::product", _allocate)
torch.library.define("smm::apply", _SCHEMA)
torch.library.impl("smm::apply", "CompositeImplicitAutograd", _Product.apply)
