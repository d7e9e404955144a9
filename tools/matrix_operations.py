"""Time what surrounds a product: a block matrix's sums, reductions, updates and conversions."""

from collections.abc import Callable
from typing import Any

import click
import numpy as np

import smm
from smm._bench.measuring import wall_milliseconds
from smm._bench.patterns import BlockPattern
from smm._bench.reports import figure
from smm._commands.pattern_options import chosen_patterns, pattern_options
from smm._commands.selection import device_option
from smm._devices.device import Device
from smm._devices.registry import chosen_device

Calls = dict[str, Callable[[], object]]

_ROUNDS, _SLOW_ROUNDS = 25, 3


def uneven_patterns() -> list[BlockPattern]:
    """Return 15 large blocks, a long diagonal, and as many blocks as that has in a full matrix."""
    large = np.maximum(1500 * np.exp(-(np.linspace(-3, 3, 15) ** 2)), 1).astype(int)
    ones, count = np.ones(10**6, int), np.arange(10**6 + 1)
    return [
        BlockPattern("large", large, count[:16], count[:15], ones[:15]),
        BlockPattern("diagonal", ones, count, count[:-1], ones),
        BlockPattern("full", ones[:1000], count[::1000], count[:-1] % 1000, ones),
    ]


def quick_calls(arrays: tuple[Any, ...], device: Device) -> Calls:
    """A and B are built apart, with equal patterns. C has half of their blocks."""
    A, B = (smm.BlockMatrix.from_blocks(*arrays, device=device.name) for _ in range(2))
    C = A.filter(float(np.median(A.block_norms())))
    factors = device.upload(np.ones(A.shape[0])).exported()
    return {
        "A + B": lambda: A + B,
        "2 * A": lambda: 2 * A,
        "A.multiply(B)": lambda: A.multiply(B),
        "A.scale(v, v)": lambda: A.scale(factors, factors),
        "vdot(A, B)": lambda: smm.vdot(A, B),
        "A.norm()": A.norm,
        "A.trace()": A.trace,
        "A + C": lambda: A + C,
        "A.T": lambda: A.T,
    }


def slow_calls(pattern: BlockPattern, arrays: tuple[Any, ...], device: Device) -> Calls:
    """The calls that work on the host too. The list of blocks is shuffled."""
    A, sizes, name = (
        smm.BlockMatrix.from_blocks(*arrays, device=device.name),
        arrays[0],
        device.name,
    )
    order = np.random.default_rng(0).permutation(A.nblocks)
    listed = sizes, sizes, pattern.block_rows[order], pattern.indices[order], A.data
    one = [0], [0], [np.ones((sizes[0], sizes[0]))]
    pairs, csr = np.add.reduceat(sizes, np.arange(0, len(sizes), 2)), A.to_scipy().tocsr()
    return {
        "with_blocks, one": lambda: A.with_blocks(*one),
        "from_coo": lambda: smm.BlockMatrix.from_coo(*listed, device=name),
        "submatrix, half": lambda: A.submatrix(slice(0, None, 2), slice(None)),
        "reblock, in pairs": lambda: A.reblock(pairs),
        "from_scipy, CSR": lambda: smm.BlockMatrix.from_scipy(csr, sizes, device=name),
        "to_scipy": A.to_scipy,
    }


def report(calls: Calls, device: Device, rounds: int) -> None:
    for name, call in calls.items():
        call()
        click.echo(f"  {name:28}{figure(wall_milliseconds(device, call, rounds)):>10}")


@click.command()
@pattern_options
@device_option
def main(
    names: tuple[str, ...], rows: int | None, block_sizes: tuple[int, ...], device: str | None
) -> int:
    """Print milliseconds by the wall clock, for these patterns and for three uneven ones."""
    home = chosen_device(device)
    click.echo(f"# {home.describe()}")
    patterns = chosen_patterns(names, rows, block_sizes, 0, is_host=home.is_host)
    for pattern in patterns + uneven_patterns():
        arrays = pattern.filled("float64", 0)
        click.echo(f"{pattern.name}: {len(pattern.indices):,} blocks, {arrays[-1].nbytes:,} bytes")
        report(quick_calls(arrays, home), home, _ROUNDS)
        report(slow_calls(pattern, arrays, home), home, _SLOW_ROUNDS)
    return 0


if __name__ == "__main__":
    main()
