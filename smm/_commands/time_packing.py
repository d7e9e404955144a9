"""smm-timer pack, and smm-timer unpack."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Literal

import click

from smm._bench.inputs.cells import shown
from smm._bench.measuring import Method
from smm._bench.packing import VARIANTS, PackingResult, matrix_shape, time_packing
from smm._bench.reports import figure, one_line
from smm._commands.running import Command, check_outputs, show_progress
from smm._commands.selection import device_option
from smm._commands.timing_options import (
    announce,
    conclude,
    method_options,
    report_options,
    save_reports,
    working_set_option,
)
from smm._core.checks import check_dimension
from smm._devices.registry import chosen_device
from smm._layout.packing import PACKING_DTYPES


def _tile(context: Any, parameter: Any, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[x,]\s*([0-9]{1,9})\s*", text.lower())
    if not match:
        raise click.BadParameter(f"{shown(text)} is not rows and columns, as in 8x8")
    return check_dimension("--tile", int(match[1])), check_dimension("--tile", int(match[2]))


@click.command(cls=Command)
@click.option("--tile", default="8x8", show_default=True, callback=_tile, metavar="ROWSxCOLS")
@working_set_option("256MB", "The matrix and its tiles together.")
@click.option(
    "--padding",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="The rows and columns by which the matrix falls short of whole tiles.",
)
@click.option(
    "--dtype",
    "dtypes",
    type=click.Choice(PACKING_DTYPES, case_sensitive=False),
    multiple=True,
    default=("float32", "int32"),
    show_default=True,
)
@device_option
@method_options
@report_options
@click.pass_obj
def main(
    direction: Literal["pack", "unpack"],
    tile: tuple[int, int],
    working_set: int,
    padding: int,
    dtypes: tuple[str, ...],
    device: str | None,
    method: Method,
    json_file: Path | None,
    csv_file: Path | None,
) -> int:
    """Check the four variants of pack or unpack against NumPy, and time them beside a copy."""
    shapes = {dtype: matrix_shape(tile, dtype, working_set, padding) for dtype in dtypes}
    check_outputs([json_file, csv_file], [])
    home = chosen_device(device)
    announce(direction, len(shapes) * len(VARIANTS), "variants", home.describe())

    rows: list[dict[str, Any]] = []
    about = {"device": home.describe(), "direction": direction, "tile": tile}
    try:
        with show_progress(len(shapes) * len(VARIANTS)) as progress:
            for dtype, shape in shapes.items():
                for result in time_packing(direction, home, dtype, tile, shape, method):
                    rows.append({"dtype": dtype, **dataclasses.asdict(result)})
                    progress.advance(_line("{} x {} {}".format(*tile, dtype), result))
    finally:
        save_reports(about, rows, json_file, csv_file)
    return conclude(rows)


def _line(tile: str, result: PackingResult) -> str:
    if result.gbytes_per_second is None:
        return f"ERROR {tile} {result.variant}: {one_line(str(result.failure))}"
    speeds = f"{figure(result.gbytes_per_second)} | copy {figure(result.copy_gbytes_per_second)}"
    return f"OK {tile} {result.variant} GB/s {speeds} {result.ratio:.2f}x"
