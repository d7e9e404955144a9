"""Compare smm with LIBXSMM on one core, on float64 cubes. Needs Debian's libxsmm-dev."""

import ctypes
import os
import shlex
import statistics
from pathlib import Path

import click
from cpu_scaling import CUBES, Blocks, Case, Contender

from smm._codegen.compilers import compile_file
from smm._core.errors import CompileError
from smm._devices.cpu import CpuDevice, load_library

METHODS = ("plain", "prefetch", "ahead", "caller", "reduce")
"""The ways to call LIBXSMM, in the order of `enum Method` in the driver."""

_DRIVER = Path(__file__).with_name("libxsmm_driver.c")
# The libraries are static and come before the source, so the linker is told what it will need.
_FLAGS = (
    *("-O3", "-march=native", "-fPIC", "-shared", "-pthread"),
    *("-Wl,--whole-archive", "-lxsmm", "-lxsmmnoblas", "-Wl,--no-whole-archive"),
)


def build_driver() -> ctypes.CDLL:
    """Compile and load the loop that feeds a stack to LIBXSMM."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    try:
        binary = compile_file(command, _DRIVER.read_text(), _DRIVER.name, "Install libxsmm-dev.")
        driver = load_library(binary)
    except CompileError as error:
        raise click.ClickException(str(error)) from error
    integer, pointer = ctypes.c_int, ctypes.c_void_p
    driver.multiply_stack.argtypes = (integer, integer, *[pointer] * 4, integer)
    driver.release.restype = driver.instruction_set.restype = ctypes.c_char_p
    return driver


def libxsmm_by(driver: ctypes.CDLL, method: str, case: Case) -> Contender:
    """Return LIBXSMM, called in one of `METHODS`."""
    number, size = METHODS.index(method), case.c.shape[-1]
    a, b, stack = (array.ctypes.data for array in (case.a, case.b, case.stack))

    def multiply(c: Blocks) -> None:
        if not driver.multiply_stack(number, size, a, b, c.ctypes.data, stack, len(case.stack)):
            raise click.ClickException(f"{case.name}: LIBXSMM has no '{method}' kernel")

    return multiply


@click.command()
@click.argument("cubes", nargs=-1, type=click.IntRange(1, 128))
@click.option("--rounds", default=15, show_default=True, type=click.IntRange(min=1))
def main(cubes: tuple[int, ...], rounds: int) -> None:
    """Print GFLOP/s on the standard workload for each of CUBES, and smm's ratio to LIBXSMM.

    The ratio is to the fastest of five ways to call LIBXSMM:

    \b
    plain     no prefetch
    prefetch  the kernel prefetches the next entry (AL2BL2_VIA_C)
    ahead     the same, with AL2BL2_VIA_C_AHEAD
    caller    the calling loop prefetches the next entry
    reduce    the batch-reduce kernel, one call for each run
    """
    driver = build_driver()
    os.environ["SMM_NUM_THREADS"] = "1"
    click.echo(f"# {CpuDevice().describe()}")
    click.echo(f"# LIBXSMM {driver.release().decode()} for {driver.instruction_set().decode()}")
    click.echo(f"{'triplet':<12}" + "".join(f"{name:>9}" for name in (*METHODS, "smm", "ratio")))
    ratios = []
    for size in cubes or CUBES:
        case = Case(size)
        peers = {method: libxsmm_by(driver, method, case) for method in METHODS}
        speeds = case.race({**peers, "smm": case.smm_on(1)}, rounds)
        ratios.append(speeds["smm"] / max(speeds[method] for method in METHODS))
        columns = "".join(f"{speed:9.1f}" for speed in speeds.values())
        click.echo(f"{case.name:<12}{columns}{ratios[-1]:9.2f}")
    click.echo(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
