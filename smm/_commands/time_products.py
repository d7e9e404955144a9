"""smm-timer matmul."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from smm._backends.devices import chosen_backend
from smm._blocks.building import check_eps
from smm._commands.running import Command, check_outputs, show_progress
from smm._commands.selection import device_option, dtype_option, seed_option
from smm._commands.timing_options import (
    announce,
    baseline_option,
    conclude,
    report_options,
    save_reports,
)
from smm._core.cells import parse_count
from smm._core.errors import SmmValueError
from smm._core.limits import MAX_DIMENSION
from smm._timer.patterns import GENERATED, generate_pattern, read_pattern
from smm._timer.products import BASELINES, time_product
from smm._timer.reports import figure, one_line

_GPU_ROWS, _CPU_ROWS, _MOST_ROWS = 1728, 216, 1_000_000


def _sizes(context: Any, parameter: Any, text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    return tuple(parse_count("--block-sizes", word, MAX_DIMENSION) for word in words)


@click.command(cls=Command)
@click.argument("names", nargs=-1, metavar=f"[PATTERN.npz | {' | '.join(GENERATED)}]...")
@click.option("--eps", type=float, default=0.0, metavar="E", help="Filter the whole product.")
@click.option(
    "--rows",
    type=click.IntRange(1, _MOST_ROWS),
    metavar="N",
    help=f"Of a generated pattern.  [default: {_GPU_ROWS} on a GPU, {_CPU_ROWS} on the CPU]",
)
@click.option("--block-sizes", default="", callback=_sizes, metavar="13,26", help="The same.")
@click.option("--repeat", type=click.IntRange(1, 10_000), default=5, show_default=True, metavar="N")
@dtype_option
@seed_option
@device_option
@baseline_option(BASELINES)
@report_options
def main(
    names: tuple[str, ...],
    eps: float,
    rows: int | None,
    block_sizes: tuple[int, ...],
    repeat: int,
    dtype: str,
    seed: int,
    device: str | None,
    baseline_names: list[str],
    json_file: Path | None,
    csv_file: Path | None,
) -> int:
    """Check and time A @ B for block matrices of one pattern; by default, a generated solid."""
    eps, names = check_eps(eps), names or ("solid",)
    for name in names:
        if name not in GENERATED and not Path(name).exists():
            raise SmmValueError(f"{name} is neither a file nor one of {', '.join(GENERATED)}")
    check_outputs([json_file, csv_file], [Path(name) for name in names if name not in GENERATED])
    backend = chosen_backend(device)
    rows = rows or (_CPU_ROWS if backend.is_host else _GPU_ROWS)
    patterns = [
        generate_pattern(name, rows, block_sizes or GENERATED[name], seed)
        if name in GENERATED
        else read_pattern(Path(name))
        for name in names
    ]
    baselines = {name: BASELINES[name](backend) for name in baseline_names}
    about = {"device": backend.describe(), "seed": seed}
    announce("matmul", len(patterns), "patterns", backend.describe())

    results: list[dict[str, Any]] = []
    try:
        with show_progress(len(patterns)) as progress:
            for pattern in patterns:
                results.append(time_product(backend, pattern, dtype, eps, seed, repeat, baselines))
                progress.advance(_line(results[-1], baseline_names))
    finally:
        save_reports(about, results, json_file, csv_file)
    return conclude(results)


def _line(result: dict[str, Any], baselines: Sequence[str]) -> str:
    if not result["ok"]:
        return one_line(f"ERROR {result['pattern']} {result['failure']}")
    words = [f"OK {one_line(result['pattern'])} GFlop/s {figure(result['gflops'])}"]
    words += [
        f"{key} {figure(result[key])}"
        for key in ("planned_ms", "symbolic_ms", "whole_ms", "first_ms")
    ]
    words.append(f"products {result['products']}")
    for name in baselines:
        time = result[f"{name}_ms"]
        outcome = f"{figure(time)} ms {time / result['whole_ms']:.2f}x" if time else "failed"
        words.append(f"| {name} {outcome}")
    return " ".join(words)
