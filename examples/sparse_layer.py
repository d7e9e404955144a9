"""A block-sparse layer in PyTorch, which learns to imitate a dense one with the same blocks.

\b
    python examples/sparse_layer.py [--device cuda] [--compile]

It first compares its output and its gradients with those of a dense product.
"""

import click
import numpy as np
import torch

import smm
import smm.torch

SIZES = [16, 32, 16, 24] * 2
BATCH, DENSITY = 512, 0.3


class BlockSparseLinear(torch.nn.Module):  # type: ignore[misc]
    """Computes `x @ W.T` for batches of one size. Only the stored blocks of W are parameters."""

    def __init__(self, W: smm.BlockMatrix, batch: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(W.to_blocks()[-1], device=W.device))
        self.plan = smm.plan_matmul(W, np.zeros((batch, W.shape[1]), W.dtype), op_b="T")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return smm.torch.apply(self.plan, self.weight, x).T


def random_weights(mask: torch.Tensor) -> torch.Tensor:
    return mask * torch.randn_like(mask) / mask.sum(dim=1, keepdim=True).sqrt()


def check(layer: BlockSparseLinear, W: smm.BlockMatrix, mask: torch.Tensor) -> None:
    dense = torch.tensor(W.to_dense(), device=W.device, requires_grad=True)
    x = torch.randn((BATCH, len(dense)), device=W.device, requires_grad=True)
    found, expected = layer(x), x @ dense.T
    by_blocks, by_x = torch.autograd.grad(found.square().mean(), (layer.weight, x))
    by_dense, expected_by_x = torch.autograd.grad(expected.square().mean(), (dense, x))
    by_weights = torch.tensor(W.with_data(by_blocks).to_dense(), device=W.device)
    for pair in (found, expected), (by_x, expected_by_x), (by_weights, mask * by_dense):
        torch.testing.assert_close(*pair, rtol=0, atol=1e-4 * pair[1].abs().max().item())


def train(device: str, steps: int = 200, compiles: bool = False) -> tuple[float, float]:
    """Return the first and the last loss."""
    torch.manual_seed(0)
    sizes = torch.tensor(SIZES)
    blocks = (torch.rand(len(sizes), len(sizes)) < DENSITY) | torch.eye(
        len(sizes), dtype=torch.bool
    )
    mask = blocks.repeat_interleave(sizes, 0).repeat_interleave(sizes, 1).float().to(device)
    teacher = random_weights(mask)
    W = smm.BlockMatrix.from_dense(random_weights(mask), SIZES, device=device)
    layer = BlockSparseLinear(W, BATCH)
    check(layer, W, mask)

    model = torch.compile(layer, fullgraph=True) if compiles else layer
    optimiser, losses = torch.optim.SGD(layer.parameters(), lr=20), []
    for _ in range(steps):
        x = torch.randn((BATCH, len(mask)), device=device)
        loss = torch.nn.functional.mse_loss(model(x), x @ teacher.T)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses[0], losses[-1]


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--compile", "compiles", is_flag=True, help="Use torch.compile.")
def main(device: str, compiles: bool) -> None:
    first, last = train(device, compiles=compiles)
    click.echo(f"The loss fell from {first:.3g} to {last:.3g}.")
    if not last < 1e-6 * first:
        raise click.ClickException("the layer has not learnt its teacher")


if __name__ == "__main__":
    main()
