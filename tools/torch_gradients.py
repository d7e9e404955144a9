"""Time a stack's forward and backward pass, beside PyTorch's gather, `bmm` and `index_add`."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import click
import torch

import smm
import smm.torch

OPERAND_BLOCKS, RUN, REPEAT = 10_000, 16, 15

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def milliseconds(call: Callable[[], object], device: str) -> float:
    """Return the median by the wall clock, with a wait before and after each call."""
    wait, times = torch.get_device_module(device).synchronize, []
    for _ in range(REPEAT):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def prepare(size: int, entries: int, device: str) -> dict[str, Callable[[], object]]:
    """Return both ways to make a step, once they have been seen to agree."""
    torch.manual_seed(0)
    counts = OPERAND_BLOCKS, OPERAND_BLOCKS, max(entries // RUN, 1)
    a, b, gradient = (
        torch.randn(x, size, size, dtype=torch.float64, device=device) for x in counts
    )
    in_a, in_b, in_c = columns = [torch.randint(x, (entries,), device=device) for x in counts]
    plan = smm.plan_stack(a, b, gradient, torch.stack(columns, dim=1))
    operands = a.requires_grad_(), b.requires_grad_()

    def gathering(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        products = torch.bmm(a.index_select(0, in_a), b.index_select(0, in_b))
        return torch.zeros_like(gradient).index_add_(0, in_c, products)

    def step(product: Product) -> object:
        return (c := product(*operands)), torch.autograd.grad(c, operands, gradient)

    products: dict[str, Product] = {"smm": partial(smm.torch.apply, plan), "PyTorch": gathering}
    torch.testing.assert_close(*map(step, products.values()), rtol=1e-10, atol=1e-10)
    return {name: partial(step, product) for name, product in products.items()}


@click.command(help=__doc__)
@click.argument("size", type=click.IntRange(1))
@click.argument("entries", type=click.IntRange(1))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cuda")
def main(size: int, entries: int, device: str) -> None:
    for name, step in prepare(size, entries, device).items():
        click.echo(f"{name}: {milliseconds(step, device):.3f} ms")


if __name__ == "__main__":
    main()
