"""smm-timer once."""

import click

from smm._bench.calls import once
from smm._commands.running import Command
from smm._commands.selection import atomic_option, entries_option
from smm._commands.timing_calls import Run, run_options, triplets_argument
from smm._stacks.problem import Triplet


@click.command(cls=Command)
@triplets_argument
@entries_option
@atomic_option
@run_options(once.MODE)
def main(run: Run, triplets: list[Triplet], entries: int | None, atomic: bool) -> int:
    """Check and time multiply_stack: checked, with check=False, and as a plan.

    By default, on short stacks of the cubes 5 and 23, and a long one of 13.
    """
    return run(lambda setting: once.entrants(setting, triplets, entries, atomic))
