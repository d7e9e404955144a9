"""smm-timer bmm."""

import click

from smm._bench.calls import batches
from smm._commands.running import Command
from smm._commands.timing_calls import Run, run_options, triplets_argument
from smm._commands.timing_options import working_set_option
from smm._stacks.problem import Triplet


@click.command(cls=Command)
@triplets_argument
@working_set_option("1GB", "Both operands and the result together.")
@run_options(batches.MODE)
def main(run: Run, triplets: list[Triplet], working_set: int) -> int:
    """Check and time bmm; by default, for every cube from 2 to 64."""
    return run(lambda setting: batches.entrants(setting, triplets, working_set))
