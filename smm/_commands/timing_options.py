"""What the timer's modes share: how often to call, their fixed lines, and where results go."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from smm._bench import reports
from smm._bench.inputs.cells import shown
from smm._bench.measuring import Method
from smm._commands.running import write_output
from smm._commands.selection import FILE

_MOST_CALLS = 1_000_000
_MOST_WORKING_SET = 16 * 10**9
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def method_options(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command --warmup and --repeat, as one `method`."""

    @click.option(
        "--warmup",
        type=click.IntRange(0, _MOST_CALLS),
        default=Method.warmup,
        metavar="N",
        help=f"Calls before the timing.  [default: {Method.warmup}]",
    )
    @click.option(
        "--repeat",
        type=click.IntRange(1, _MOST_CALLS),
        metavar="N",
        help="Calls in each of five rounds.  [default: 20, fewer if slow]",
    )
    @functools.wraps(command)
    def with_method(warmup: int, repeat: int | None, **options: Any) -> int:
        return command(method=Method(warmup, repeat), **options)

    return with_method


def baseline_option(
    known: Iterable[str], meaning: str = "Also time these, on the same data."
) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Return the option that gives a command `baseline_names`."""
    choice = click.Choice(list(known), case_sensitive=False)

    def names(context: Any, parameter: Any, lists: Sequence[str]) -> list[str]:
        words = ",".join(lists).replace(",", " ").split()
        return list(dict.fromkeys(choice(word, parameter, context) for word in words))

    return click.option(
        "--baseline",
        "baseline_names",
        multiple=True,
        callback=names,
        metavar=",".join(choice.choices),
        help=meaning,
    )


def _bytes(context: Any, parameter: Any, text: str) -> int:
    number = r"[0-9]+(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?"
    match = re.fullmatch(rf"\s*({number})\s*([kmg]i?|)b?\s*", text.lower())
    if not match or float(match[1]) * _UNITS[match[2]] > _MOST_WORKING_SET:
        raise click.BadParameter(f"{shown(text)} is not a size of up to 16GB, as in 4096 or 64MB")
    return int(float(match[1]) * _UNITS[match[2]])


def working_set_option(
    default: str, meaning: str
) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Return the option that gives a command `working_set`, in bytes."""
    return click.option(
        "--working-set",
        default=default,
        show_default=True,
        callback=_bytes,
        metavar="BYTES",
        help=meaning,
    )


def report_options(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command `json_file` and `csv_file`."""
    as_json = click.option("--json", "json_file", type=FILE, help="Write the results as JSON.")
    as_csv = click.option("--csv", "csv_file", type=FILE, help="Write the results as CSV.")
    return as_json(as_csv(command))


def announce(title: str, count: int, things: str, device: str) -> None:
    """Print the opening lines, which scripts written for DBCSR's timer look for."""
    click.echo(f"Time kernels: {title}")
    click.echo(f"# Time {count} {things} ...")
    click.echo(f"# Device: {device}")


def conclude(rows: Sequence[Mapping[str, Any]]) -> int:
    """Print the closing line, and return the number of errors."""
    errors = sum(not row["ok"] for row in rows)
    click.echo(f"# Done, found {errors} errors.")
    return errors


def save_reports(
    about: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    json_file: Path | None,
    csv_file: Path | None,
) -> None:
    """Write the files that were asked for. A run without results leaves older files alone."""
    if rows and json_file:
        write_output(json_file, reports.json_text(about, rows))
    if rows and csv_file:
        write_output(csv_file, reports.csv_text(rows))
