"""smm-timer tasks."""

from pathlib import Path

import click
import numpy as np

from smm._bench.calls import tasks
from smm._bench.calls.generated import GENERATED, gemm
from smm._bench.inputs.tasks import TaskList, fused, read_tasks
from smm._bench.inputs.triplets import parse_triplet
from smm._commands.running import Command
from smm._commands.selection import atomic_option
from smm._commands.timing_calls import Run, run_options
from smm._core.errors import SmmValueError
from smm._core.limits import MAX_INDEX


def _task_list(name: str, seed: int) -> TaskList:
    if name in GENERATED:
        return fused(GENERATED[name](np.random.default_rng(seed)))
    if Path(name).suffix or Path(name).exists():
        return read_tasks(Path(name))
    if name[:1].isdecimal():
        return fused(gemm(parse_triplet(name, MAX_INDEX)))
    raise SmmValueError(f"{name} is not a file, a triplet or one of {', '.join(GENERATED)}")


@click.command(cls=Command)
@click.argument(
    "names", nargs=-1, metavar=f"[TASKS.npy | CONTRACTION.npz | MxNxK | {' | '.join(GENERATED)}]..."
)
@atomic_option
@run_options(tasks.MODE)
def main(run: Run, names: tuple[str, ...], atomic: bool) -> int:
    """Check and time plan_tasks and multiply_tasks; by default, on the generated lists."""
    lists = {name: _task_list(name, run.seed) for name in names or GENERATED}
    return run(
        lambda setting: [
            tasks.entrant(setting, Path(name).name, listed, atomic)
            for name, listed in lists.items()
        ],
        inputs=map(Path, names),
    )
