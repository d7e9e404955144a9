"""Time a block matrix times dense arrays, and a sparse product from host to host."""

import importlib
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import click
import numpy as np

import smm
from smm._bench.measuring import wall_milliseconds
from smm._bench.reports import figure
from smm._commands.pattern_options import chosen_patterns, pattern_options
from smm._commands.selection import device_option
from smm._devices.device import Device
from smm._devices.registry import chosen_device

_COLUMNS = 1, 16, 256
_ROUNDS, _SLOW_ROUNDS = 25, 3

Calls = Iterator[tuple[str, Callable[[], object], int]]


def dense_calls(A: smm.BlockMatrix, device: Device) -> Calls:
    """On a GPU the arrays are CuPy's."""
    upload: Any = np.asarray if device.is_host else importlib.import_module("cupy").asarray
    for n in _COLUMNS:
        x = np.random.default_rng(0).random((A.shape[0], n))
        right, left = upload(x), upload(x.T.copy())
        yield f"A @ x, {n} columns", partial(operator.matmul, A, right), _ROUNDS
        yield f'op_a="T", {n} columns', partial(smm.matmul, A, right, op_a="T"), _ROUNDS
        yield f"x @ A, {n} rows", partial(operator.matmul, left, A), _ROUNDS
    if device.is_host:
        bsr, vector = A.to_scipy(), np.ones(A.shape[0])
        yield f"SciPy's {bsr.format.upper()} @ v", lambda: bsr @ vector, _ROUNDS


def host_calls(A: smm.BlockMatrix, arrays: tuple[Any, ...], device: Device) -> Calls:
    if device.is_host:
        return
    out = (A @ A).to_blocks()[-1]
    build = partial(smm.BlockMatrix.from_blocks, *arrays, device=device.name)
    yield "A @ B from host to host", lambda: (build() @ build()).to_blocks(out), _SLOW_ROUNDS


@click.command()
@pattern_options
@device_option
def main(
    names: tuple[str, ...], rows: int | None, block_sizes: tuple[int, ...], device: str | None
) -> int:
    """Print milliseconds by the wall clock."""
    home = chosen_device(device)
    click.echo(f"# {home.describe()}")
    for pattern in chosen_patterns(names, rows, block_sizes, 0, is_host=home.is_host):
        arrays = pattern.filled("float64", 0)
        click.echo(f"{pattern.name}: {len(pattern.indices):,} blocks, {arrays[-1].nbytes:,} bytes")
        A = smm.BlockMatrix.from_blocks(*arrays, device=home.name)
        for name, call, rounds in (*dense_calls(A, home), *host_calls(A, arrays, home)):
            call()
            click.echo(f"  {name:28}{figure(wall_milliseconds(home, call, rounds)):>10}")
    return 0


if __name__ == "__main__":
    main()
