"""Time a generated library beside the Python path, on the same data and by smm-timer's method."""

import ctypes
import dataclasses
import functools
import statistics
from pathlib import Path

import click
import numpy as np

from smm._bench.measuring import Method
from smm._bench.sweep import sweep
from smm._bench.trials import Bench, Contender, Trial
from smm._commands.running import Command
from smm._commands.selection import Selection, device_option, selection_options
from smm._core.checks import DTYPES
from smm._devices.registry import chosen_device


def through(library: ctypes.CDLL, trial: Trial) -> Contender:
    """Return `smm_multiply` on the default stream. The trial's a is the library's b."""
    problem = trial.problem
    offsets = trial.workload.stack * np.array(problem.block_sizes, np.int32)
    stack = trial.device.upload(np.ascontiguousarray(offsets[:, [1, 0, 2]]))
    trial.device.synchronize()
    kind = DTYPES.index(problem.dtype)
    arrays = trial.b, trial.a, trial.c, stack

    def call() -> None:
        pointers = (ctypes.c_void_p(array.pointer) for array in arrays)
        if status := library.smm_multiply(
            kind, *problem.users_triplet, *pointers, len(offsets), None
        ):
            raise RuntimeError(library.smm_message(status).decode())

    return Contender(call)


@click.command(cls=Command)
@click.option("--library", "path", type=click.Path(exists=True, path_type=Path), required=True)
@selection_options
@device_option
def main(path: Path, selection: Selection, device: str | None) -> int:
    """Print the GFLOP/s of smm.dbcsr.process and of a libsmm.so, each checked in every element.

    On the CPU, set SMM_NUM_THREADS=1: a call to the library uses one thread.
    """
    library = ctypes.CDLL(str(path.resolve()))
    library.smm_message.restype = ctypes.c_char_p
    cases, home = dataclasses.replace(selection, layout="dbcsr").cases(), chosen_device(device)
    click.echo(f"# {home.describe()}")
    click.echo(f"{'triplet':<14}{'kernel':<9}{'Python':>9}{'library':>9}{'ratio':>7}")
    ratios: dict[str, list[float]] = {}
    baselines = {"library": functools.partial(through, library)}
    for result in sweep(Bench(home, cases), cases, Method(), baselines):
        triplet, ours = (
            result.problem.users_triplet,
            result.baselines.get("library", result.outcome),
        )
        if not (result.outcome.gflops and ours.gflops):
            click.echo(f"{triplet!s:<14}ERROR {ours.failure or f'max_error {ours.max_error}'}")
            continue
        is_listed = library.smm_is_listed(DTYPES.index(result.problem.dtype), *triplet)
        kernel, ratio = "listed" if is_listed else "general", ours.gflops / result.outcome.gflops
        ratios.setdefault(kernel, []).append(ratio)
        speeds = f"{result.outcome.gflops:9.1f}{ours.gflops:9.1f}"
        click.echo(f"{triplet!s:<14}{kernel:<9}{speeds}{ratio:7.3f}")
    for kernel, found in ratios.items():
        mean, span = statistics.geometric_mean(found), f"{min(found):.3f} to {max(found):.3f}"
        click.echo(f"# {len(found)} {kernel}: geometric mean {mean:.3f}, from {span}")
    return len(cases) - sum(map(len, ratios.values()))


if __name__ == "__main__":
    main()
