"""smm-timer task-batches."""

from pathlib import Path

import click

from smm._bench.calls import task_batches
from smm._commands.pattern_options import chosen_patterns, pattern_options
from smm._commands.running import Command
from smm._commands.timing_calls import Run, run_options
from smm._core.limits import MAX_INDEX


@click.command(cls=Command)
@pattern_options
@click.option(
    "--batch",
    type=click.IntRange(1, MAX_INDEX),
    default=30_000,
    show_default=True,
    metavar="N",
    help="The tasks in one call.",
)
@run_options(task_batches.MODE)
def main(
    run: Run, names: tuple[str, ...], rows: int | None, block_sizes: tuple[int, ...], batch: int
) -> int:
    """Check and time the products of a pattern times itself, as atomic batches of tasks."""
    return run(
        lambda setting: [
            task_batches.entrant(setting, pattern, batch)
            for pattern in chosen_patterns(
                names, rows, block_sizes, run.seed, is_host=setting.device.is_host
            )
        ],
        inputs=map(Path, names),
    )
