"""smm-timer matmul."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from smm._bench import distributed as on_ranks
from smm._bench import products
from smm._bench.patterns import GENERATED, BlockPattern
from smm._bench.products import BASELINES, time_product
from smm._bench.reports import figure, one_line
from smm._commands.pattern_options import chosen_patterns, pattern_options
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
from smm._devices.registry import chosen_device
from smm._distributed.communicator import communicator_of
from smm._distributed.placing import own_device

_FIELDS = (
    *("planned_ms", "symbolic_ms", "whole_ms", "first_ms", "products"),
    *("ranks", "balance", "sent_bytes"),
)


@click.command(cls=Command)
@pattern_options
@click.option("--eps", type=float, default=0.0, metavar="E", help="Filter the whole product.")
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

    def load(is_host: bool) -> list[BlockPattern]:
        check_outputs([json_file, csv_file], [Path(x) for x in names if x not in GENERATED])
        return chosen_patterns(names, rows, block_sizes, seed, is_host=is_host)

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
