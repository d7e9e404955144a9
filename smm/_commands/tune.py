"""smm-tune: search for the fastest kernels on this device, and save them in a table."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from smm._autotune.tuning import Finding, Tuner
from smm._bench.reports import figure, one_line
from smm._bench.trials import Bench, Case
from smm._commands.running import Command, check_outputs, show_progress
from smm._commands.selection import (
    FILE,
    Selection,
    device_option,
    entries_option,
    selection_options,
    workload_option,
)
from smm._core.files import real_path
from smm._core.version import __version__
from smm._devices.registry import chosen_device
from smm._stacks.kernels.catalogue import to_settings
from smm._stacks.selection.tables import SUFFIX, user_directory, user_table


@click.command("smm-tune", cls=Command)
@selection_options
@device_option
@workload_option
@entries_option
@click.option(
    "--budget",
    type=click.FloatRange(min=0, min_open=True),
    default=math.inf,
    metavar="SECONDS",
    help="Stop after this long. The next run goes on from there.",
)
@click.option("--table", type=FILE, help="[default: the device's table in $SMM_TUNING_DIR]")
@click.option("--again", is_flag=True, help="Also search the triplets that the table has.")
@click.version_option(__version__)
def main(
    selection: Selection,
    device: str | None,
    workload: str,
    entries: int | None,
    budget: float,
    table: Path | None,
    again: bool,
) -> int:
    """Tune stack kernels for a device; by default, the autotuned triplets.

    Stacks use the table at once; block matrices have kernels of their own. The exit status is the
    number of triplets for which no kernel was right, or 255 for a wrong call.
    """
    if math.isnan(budget):
        raise click.BadParameter("nan is not a number of seconds", param_hint="--budget")
    if not selection.title:
        selection = dataclasses.replace(selection, names=("autotuned",))
    cases = selection.cases(entries)
    home = chosen_device(device)
    table = table or user_table(home.model)
    check_outputs([table], selection.files)
    click.echo(f"# Device: {home.describe()}")
    errors = tune(Bench(home, cases, workload, seed=selection.seed), cases, table, budget, again)
    if real_path(table).parent != real_path(user_directory()) or table.suffix != SUFFIX:
        click.echo(
            f"# To use the table, put it in {user_directory()} with a name ending in {SUFFIX}"
        )
    return errors


def tune(
    bench: Bench, cases: Sequence[Case], table: Path, budget: float = math.inf, again: bool = False
) -> int:
    """Tune with a line for each triplet, and return how many had no right kernel."""
    tuner, findings = Tuner(bench, table), []
    # DBCSR's layout shares the entry of the native problem that it is computed as.
    native = (
        Case(dataclasses.replace(c.problem, dbcsr=False), c.entries, once=c.problem.dbcsr)
        for c in cases
    )
    distinct = {case.problem: case for case in native}.values()
    if again:
        tuner.reopen(distinct)
    wanted = [case for case in distinct if not tuner.is_finished(case)]
    click.echo(f"# Tune {len(wanted)} blocksizes ({len(distinct) - len(wanted)} are in the table)")
    with show_progress(len(wanted)) as progress:

        def report(finding: Finding) -> None:
            findings.append(finding)
            progress.advance("\n".join(_lines(finding)))

        tuner.run(wanted, report, budget)
    errors = sum(finding.tuned is None for finding in findings)
    finished = sum(bool(finding.tuned and finding.tuned.finished) for finding in findings)
    click.echo(f"# Tuned {finished} blocksizes into {table}")
    if left := len(wanted) - finished - errors:
        command = "it without --again" if again else "the same command"
        click.echo(f"# The budget is spent, with {left} to go; run {command} to go on")
    return errors


def _lines(finding: Finding) -> list[str]:
    shape = "{} x {} x {}".format(*finding.problem.triplet)
    lines = [
        f"# Rejected for {shape}: {_words(to_settings(kernel.parameters))}: {one_line(why)}"
        for kernel, why in finding.rejected.items()
    ]
    if finding.tuned is None:
        return [*lines, f"FAILED {shape}: no kernel gave the right answer"]
    tuned, before = finding.tuned, finding.gflops_before
    gain = f" ({tuned.gflops / before:.2f}x)" if before else ""
    word = "TUNED" if tuned.finished else "BEGUN"
    speed = f"GFlop/s {figure(tuned.gflops)}{gain}"
    return [*lines, f"{word} {shape} {speed} of {finding.tried} tried: {_words(tuned.settings)}"]


def _words(settings: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
