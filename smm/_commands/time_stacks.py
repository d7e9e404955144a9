"""smm-timer for stacks."""

from pathlib import Path

import click

from smm._bench import plot, reports
from smm._bench.baselines import BASELINES
from smm._bench.ceilings import measure_ceilings
from smm._bench.inputs.files import read_speeds
from smm._bench.measuring import Method
from smm._bench.pools import LARGEST_VALUES
from smm._bench.sweep import Result, sweep
from smm._bench.trials import Bench
from smm._commands.running import Command, check_outputs, show_progress, write_output
from smm._commands.selection import (
    FILE,
    Selection,
    device_option,
    entries_option,
    selection_options,
    workload_option,
)
from smm._commands.timing_options import (
    announce,
    baseline_option,
    conclude,
    method_options,
    report_options,
    save_reports,
)
from smm._commands.tune import tune
from smm._core.version import __version__
from smm._devices.registry import chosen_device
from smm._stacks.selection.tables import user_table


@click.command("smm-timer", cls=Command)
@selection_options
@device_option
@workload_option
@entries_option
@method_options
@click.option(
    "--init",
    type=click.Choice(list(LARGEST_VALUES)),
    default="random",
    show_default=True,
    help="Values from -1 to 1, or small whole numbers.",
)
@baseline_option(BASELINES)
@click.option("--compare", type=FILE, help="A CSV file of m, n, k and gflops, to show ratios to.")
@report_options
@click.option("--plot", "plot_file", type=FILE, help="Draw the speeds, as .png, .svg or .pdf.")
@click.version_option(__version__)
def main(
    selection: Selection,
    device: str | None,
    workload: str,
    entries: int | None,
    method: Method,
    init: str,
    baseline_names: list[str],
    compare: Path | None,
    json_file: Path | None,
    csv_file: Path | None,
    plot_file: Path | None,
) -> int:
    """Check stack kernels against numpy.einsum in every element, and time the right ones.

    The exit status is the number of errors, at most 254, or 255 for a wrong call. The other modes
    are once, bmm, tasks, einsum, task-batches, matmul, pack and unpack, as in smm-timer once
    --help.
    """
    cases = selection.cases(entries)
    problems = [case.problem for case in cases]
    compared, notes = reports.match_speeds(read_speeds(compare), problems) if compare else ({}, [])
    check_outputs([json_file, csv_file, plot_file], [*selection.files, compare])
    if plot_file:
        plot.check_can_plot(plot_file)
    home = chosen_device(device)
    bench = Bench(home, cases, workload, init, selection.seed)
    opened = {name: BASELINES[name](home) for name in baseline_names}
    about = {"device": home.describe(), "workload": workload, "init": init, "seed": bench.seed}
    if to_tune := [case for case in cases if case.tune]:
        tune(bench, to_tune, user_table(home.model))

    kinds = {reports.kind(problem) for problem in problems}
    announce(selection.title, len(cases), "blocksizes", home.describe())
    setting = f"{workload} workload" + (f", {min(kinds)}" if len(kinds) == 1 else "")
    click.echo(f"# {setting}, {init} data")
    for name, each in opened.items():
        click.echo(f"# Baseline {name}: {each.about}")
    for note in notes:
        click.echo(f"# Compare: {note}")

    results: list[Result] = []
    baselines = {name: each.baseline for name, each in opened.items()}
    try:
        with show_progress(len(cases)) as progress:
            for result in sweep(bench, cases, method, baselines):
                results.append(result)
                progress.advance(reports.result_line(result, compared, name_kind=len(kinds) > 1))
    finally:  # An interrupted sweep keeps what it has.
        rows = [reports.result_row(result, compared) for result in results]
        save_reports(about, rows, json_file, csv_file)

    for line in reports.summary_lines(results, compared):
        click.echo(line)
    if plot_file:
        ceilings = measure_ceilings(home, all(problem.is_double for problem in problems))
        labels = {reports.COMPARED: compare.stem} if compare else {}
        title = f"{home.model}: {setting}"
        write_output(plot_file, plot.draw(plot_file, results, compared, ceilings, title, labels))
    return conclude(rows)
