"""Time what `eps` and `hermitian` save a product, and check each result against the plain one."""

from functools import partial

import click

import smm
from smm._bench.measuring import wall_milliseconds
from smm._bench.reports import figure
from smm._commands.pattern_options import chosen_patterns, pattern_options
from smm._commands.running import Command
from smm._commands.selection import device_option
from smm._devices.device import Device
from smm._devices.registry import chosen_device

_ROUNDS, _ITERATIONS, _ROUNDING = 7, 4, 1e-12


def step_factors(A: smm.BlockMatrix, eps: float) -> tuple[smm.BlockMatrix, smm.BlockMatrix]:
    """Return the root of I + (A + A.T) / 10 and its inverse, from Newton-Schulz's iteration."""
    Z = identity = A.identity_like()
    Y = (identity + 0.1 * (A + A.T)) / 1.5
    for _ in range(_ITERATIONS):
        T = 1.5 * identity - 0.5 * smm.matmul(Z, Y, eps=eps)
        Y, Z = smm.matmul(Y, T, eps=eps), smm.matmul(T, Z, eps=eps)
    return Z, Y


def compare(name: str, A: smm.BlockMatrix, B: smm.BlockMatrix, eps: float, device: Device) -> int:
    """Print a line of times, and return the number of wrong results."""
    exact, words, faults = A @ B, [f"  {name:12}"], 0
    for hermitian in (False, True) if A is B else (False,):
        for each in 0, eps:
            call = partial(smm.matmul, A, B, eps=each, hermitian=hermitian)
            error = (call() - exact).block_norms().max(initial=0)
            is_right = error <= 2 * each + _ROUNDING * exact.max_abs()
            time = figure(wall_milliseconds(device, call, _ROUNDS)) if is_right else "ERROR"
            words.append(f"{time:>12}")
            faults += not is_right
    click.echo("".join(words))
    return faults


@click.command(cls=Command)
@pattern_options
@click.option("--eps", type=float, default=1e-6, show_default=True, metavar="E")
@device_option
def main(
    names: tuple[str, ...], rows: int | None, block_sizes: tuple[int, ...], eps: float,
    device: str | None,
) -> int:  # fmt: skip
    """Print milliseconds by the wall clock, for a step of an iteration and for two squares."""
    home, faults = chosen_device(device), 0
    click.echo(f"# {home.describe()}")
    for pattern in chosen_patterns(names, rows, block_sizes, 0, is_host=home.is_host):
        titles = "plain", "eps", "hermitian", "both"
        click.echo(f"{pattern.name:14}" + "".join(f"{title:>12}" for title in titles))
        A = smm.BlockMatrix.from_blocks(*pattern.filled("float64", 0), device=home.name)
        (Z, Y), S = step_factors(A, eps), (A + A.T) / 2
        Z_symmetric = (Z + Z.T) / 2
        faults += compare("step", Z, Y, eps, home)
        faults += compare("S @ S", S, S, eps, home)
        faults += compare("Z @ Z", Z_symmetric, Z_symmetric, eps, home)
    return faults


if __name__ == "__main__":
    main()
