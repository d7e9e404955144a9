"""Read triplet files, case files and files of speeds. docs/input-files.md gives the formats."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from smm._core.cells import parse_count, parse_positive, parse_switch, shown
from smm._core.errors import SmmValueError
from smm._core.files import DATA_ROOT, read_text
from smm._core.limits import MAX_ENTRIES, MAX_TRIPLETS
from smm._core.problem import DTYPES, Triplet
from smm._core.sheets import Row, line_error, read_rows
from smm._core.triplets import triplet_from_cells

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class CaseRow:
    """One row of a case file. None leaves the choice to the command line."""

    triplet: Triplet
    dtype: str | None = None
    entries: int | None = None
    trans_a: bool | None = None
    trans_b: bool | None = None
    tune: bool = False


def read_triplets(path: Path) -> list[Triplet]:
    """Return the triplets in a table or in DBCSR's JSON, once each, in the order of the file."""
    text = read_text(path)
    if text.lstrip().startswith(("[", "{")):
        triplets = _parse_json(path, text)
    else:
        triplets = _parse_rows(path, read_rows(path, text), _triplet)
    return list(dict.fromkeys(triplets))


def autotuned_triplets() -> list[Triplet]:
    """Return the packaged list of triplets."""
    return read_triplets(DATA_ROOT / "autotuned.txt")


def read_cases(path: Path) -> list[CaseRow]:
    """Return every row of a case file."""
    optional = ("dtype", "entries", "trans_A", "trans_B", "tune")
    return _parse_rows(path, read_rows(path, read_text(path), optional=optional), _case)


def read_speeds(path: Path) -> dict[Triplet, float]:
    """Return the GFLOP/s of each triplet in a table. Rows with no speed are left out."""
    speeds: dict[Triplet, float] = {}
    lines: dict[Triplet, int] = {}

    def add(row: Row) -> None:
        triplet, text = _triplet(row), row.cells["gflops"]
        if not text:
            return
        speed = parse_positive("gflops", text, row.decimal)
        if speeds.setdefault(triplet, speed) != speed:
            raise SmmValueError(
                f"{triplet} has the speed {speed} here and {speeds[triplet]} in line "
                f"{lines[triplet]}; keep one of the two"
            )
        lines.setdefault(triplet, row.line)

    _parse_rows(path, read_rows(path, read_text(path), required=("gflops",)), add)
    return speeds


def _parse_rows(path: Path, rows: Iterable[Row], parse: Callable[[Row], _Value]) -> list[_Value]:
    values = []
    for row in rows:
        try:
            values.append(parse(row))
        except SmmValueError as error:
            raise line_error(path, row.line, error) from None
    if not values:
        raise SmmValueError(f"{path} has no triplets; write one a line, as in 23,23,23")
    return values


def _triplet(row: Row) -> Triplet:
    return triplet_from_cells(row.cells, row.decimal)


def _case(row: Row) -> CaseRow:
    triplet = _triplet(row)
    dtype, entries = row.cells.get("dtype"), row.cells.get("entries")
    if dtype and dtype.lower() not in DTYPES:
        raise SmmValueError(f"dtype is {shown(dtype)}; use one of {', '.join(DTYPES)}")
    switches = {
        name: parse_switch(name, row.cells[name])
        for name in ("trans_A", "trans_B", "tune")
        if name in row.cells
    }
    return CaseRow(
        triplet,
        dtype=dtype.lower() if dtype else None,
        entries=parse_count("entries", entries, MAX_ENTRIES, row.decimal) if entries else None,
        trans_a=switches.get("trans_A"),
        trans_b=switches.get("trans_B"),
        tune=switches.get("tune", False),
    )


def _parse_json(path: Path, text: str) -> list[Triplet]:
    remedy = 'use a list of objects such as {"m": 23, "n": 23, "k": 23}'
    try:
        # Numbers stay text, to be checked as cells are.
        items = json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        found = shown(text[error.pos : error.pos + 20])
        message = f"broken JSON at {found} ({error.msg}); {remedy}"
        raise line_error(path, error.lineno, message) from None
    except RecursionError:
        raise SmmValueError(f"{path} is JSON nested too deeply; {remedy}") from None
    if not isinstance(items, list) or not items:
        raise SmmValueError(f"{path} has no triplets; {remedy}")
    if len(items) > MAX_TRIPLETS:
        raise SmmValueError(f"{path} has more than the limit of {MAX_TRIPLETS:,} items; split it")
    triplets = []
    for number, item in enumerate(items, 1):
        try:
            for name in "mnk":
                if not isinstance(item, dict) or not isinstance(item.get(name), str):
                    raise SmmValueError(f"{name} is missing or not a number; {remedy}")
            triplets.append(triplet_from_cells(item))
        except SmmValueError as error:
            raise SmmValueError(f"{path}, item {number}: {error}") from None
    return triplets
