"""smm-timer matmul."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from smm._bench import distributed as on_ranks
from smm._bench import products
from smm._bench.inputs.cells import parse_count
from smm._bench.patterns import GENERATED, BlockPattern, generate_pattern, read_pattern
from smm._bench.products import BASELINES, time_product
from smm._bench.reports import figure, one_line
from smm._commands.running import WRONG_CALL, Command, check_outputs, show_progress
from smm._commands.selection import device_option, dtype_option, seed_option
from smm._commands.timing_options import (
    announce,
    baseline_option,
    conclude,
    report_options,
    save_reports,
)
from smm._core.checks import check_eps
from smm._core.errors import SmmError, SmmValueError
from smm._core.limits import MAX_DIMENSION
from smm._devices.registry import chosen_device
from smm._distributed.communicator import communicator_of
from smm._distributed.placing import own_device

_GPU_ROWS, _CPU_ROWS, _MOST_ROWS = 1728, 216, 1_000_000
_FIELDS = (
    *("planned_ms", "symbolic_ms", "whole_ms", "first_ms", "products"),
    *("ranks", "balance", "sent_bytes"),
)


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
    help="The block rows of a generated pattern.  "
    f"[default: {_GPU_ROWS} on a GPU, {_CPU_ROWS} on the CPU]",
)
@click.option(
    "--block-sizes",
    default="",
    callback=_sizes,
    metavar="13,26",
    help="The sizes of a generated pattern's blocks.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 10_000),
    default=5,
    show_default=True,
    metavar="N",
    help="The calls whose median is the time.",
)
@click.option("--distributed", is_flag=True, help="Share the product among the ranks of mpiexec.")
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
    distributed: bool,
    dtype: str,
    seed: int,
    device: str | None,
    baseline_names: list[str],
    json_file: Path | None,
    csv_file: Path | None,
) -> int:
    """Check and time A @ B for block matrices of one pattern; by default, a generated solid."""
    names = names or ("solid",)

    def load(is_host: bool) -> list[BlockPattern]:
        for name in names:
            if name not in GENERATED and not Path(name).exists():
                raise SmmValueError(f"{name} is neither a file nor one of {', '.join(GENERATED)}")
        files = [Path(name) for name in names if name not in GENERATED]
        check_outputs([json_file, csv_file], files)
        count = rows or (_CPU_ROWS if is_host else _GPU_ROWS)
        return [
            generate_pattern(name, count, block_sizes or GENERATED[name], seed)
            if name in GENERATED
            else read_pattern(Path(name))
            for name in names
        ]

    if distributed:
        ranks = communicator_of(None)
        try:
            with ranks.together("smm-timer"):
                if baseline_names:
                    raise SmmValueError("--baseline runs on one device; leave --distributed out")
                eps, home = check_eps(eps), own_device(ranks, device)
                patterns = ranks.from_first(partial(load, home.is_host))
        except SmmError:
            if ranks.rank:  # Rank 0 speaks for all.
                sys.exit(WRONG_CALL)
            raise
        measure = partial(on_ranks.measure, ranks, home, seed=seed, repeat=repeat)
        if ranks.rank:
            return sum(not time_product(each, dtype, eps, measure)["ok"] for each in patterns)
    else:
        eps, home = check_eps(eps), chosen_device(device)
        patterns = load(home.is_host)
        baselines = {name: BASELINES[name](home) for name in baseline_names}
        measure = partial(products.measure, home, seed=seed, repeat=repeat, baselines=baselines)
    about = {"device": home.describe(), "seed": seed}
    announce("matmul", len(patterns), "patterns", home.describe())

    results: list[dict[str, Any]] = []
    try:
        with show_progress(len(patterns)) as progress:
            for pattern in patterns:
                results.append(time_product(pattern, dtype, eps, measure))
                progress.advance(_line(results[-1], baseline_names))
    finally:
        save_reports(about, results, json_file, csv_file)
    return conclude(results)


def _line(result: dict[str, Any], baselines: Sequence[str]) -> str:
    if not result["ok"]:
        return one_line(f"ERROR {result['pattern']} {result['failure']}")
    words = [f"OK {one_line(result['pattern'])} GFlop/s {_shown(result['gflops'])}"]
    words += [f"{key} {_shown(result[key])}" for key in _FIELDS if key in result]
    for name in baselines:
        time = result[f"{name}_ms"]
        outcome = f"{figure(time)} ms {time / result['whole_ms']:.2f}x" if time else "failed"
        words.append(f"| {name} {outcome}")
    shares = (
        "# " + " ".join(f"{key} {_shown(value)}" for key, value in each.items())
        for each in result.get("by_rank", ())
    )
    return "\n".join([" ".join(words), *shares])


def _shown(value: Any) -> str:
    return figure(value) if isinstance(value, float) and value > 0 else str(value)
