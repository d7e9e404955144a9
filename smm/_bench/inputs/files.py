"""Read triplet files, case files and files of speeds. docs/input-files.md gives the formats."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from smm._bench.inputs.cells import parse_count, parse_positive, parse_switch, shown
from smm._bench.inputs.sheets import Row, line_error, read_rows
from smm._bench.inputs.triplets import triplet_from_cells
from smm._core.checks import DTYPES
from smm._core.errors import SmmValueError
from smm._core.files import DATA_ROOT, read_text
from smm._core.limits import MAX_ENTRIES, MAX_TRIPLETS
from smm._stacks.problem import LAYOUTS, OPS, SCHEDULES, Triplet

_Value = TypeVar("_Value")
_SETTINGS = {"dtype": DTYPES, "op_a": OPS, "op_b": OPS, "schedule": SCHEDULES, "layout": LAYOUTS}


@dataclass(frozen=True)
class CaseRow:
    """One row of a case file. None leaves the choice to the command line."""

    triplet: Triplet
    dtype: str | None = None
    entries: int | None = None
    trans_a: bool | None = None
    trans_b: bool | None = None
    tune: bool = False
    op_a: str | None = None
    op_b: str | None = None
    schedule: str | None = None
    layout: str | None = None


class Speed(NamedTuple):
    """One row of a speed file."""

    triplet: Triplet
    settings: Mapping[str, str]
    """Those of dtype, op_a, op_b, schedule and layout that the row has."""
    gflops: float


def read_triplets(path: Path) -> list[Triplet]:
    """Return the triplets in a table or in DBCSR's JSON, once each, in the order of the file."""
    text = read_text(path)
    if _is_json(text):
        triplets = _parse_json(path, text, triplet_from_cells)
    else:
        triplets = _parse_rows(path, read_rows(path, text), _triplet)
    return list(dict.fromkeys(triplets))


def autotuned_triplets() -> list[Triplet]:
    """Return the packaged list of triplets."""
    return read_triplets(DATA_ROOT / "autotuned.txt")


def read_cases(path: Path) -> list[CaseRow]:
    """Return every row of a case file."""
    optional = (*_SETTINGS, "entries", "trans_A", "trans_B", "tune")
    return _parse_rows(path, read_rows(path, read_text(path), optional=optional), _case)


def read_speeds(path: Path) -> list[Speed]:
    """Return the speeds in a table or in DBCSR's JSON, once each. Empty ones are left out."""
    speeds: dict[object, tuple[Speed, int]] = {}

    def add(row: Row) -> None:
        triplet, text = _triplet(row), row.cells["gflops"]
        if not text:
            return
        speed = Speed(triplet, _settings(row), parse_positive("gflops", text, row.decimal))
        first, line = speeds.setdefault((triplet, *speed.settings.items()), (speed, row.line))
        if first != speed:
            raise SmmValueError(
                f"{triplet} has the speed {speed.gflops} here and {first.gflops} in {unit} {line}; "
                "keep one of the two"
            )

    def add_item(item: dict[str, str]) -> None:
        if not isinstance(perf := item.get("perf"), str):
            raise SmmValueError("perf is missing or not a number; give the speed in GFLOP/s")
        cells = {name: item[name] for name in "mnk"} | {"dtype": "float64", "schedule": "atomic"}
        add(Row(next(numbers), cells | {"gflops": perf if perf.strip("0.") else ""}, "."))

    text, numbers = read_text(path), itertools.count(1)
    unit = "item" if (is_json := _is_json(text)) else "line"
    if is_json:
        _parse_json(path, text, add_item)
    else:
        rows = read_rows(path, text, required=("gflops",), optional=tuple(_SETTINGS))
        _parse_rows(path, rows, add)
    return [speed for speed, _ in speeds.values()]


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


def _settings(row: Row) -> dict[str, str]:
    """Return the cells that choose a kernel, as smm spells them."""
    settings = {}
    for name, allowed in _SETTINGS.items():
        if text := row.cells.get(name):
            spellings = {value.lower(): value for value in allowed}
            if text.lower() not in spellings:
                raise SmmValueError(f"{name} is {shown(text)}; use one of {', '.join(allowed)}")
            settings[name] = spellings[text.lower()]
    return settings


def _case(row: Row) -> CaseRow:
    triplet, settings, entries = _triplet(row), _settings(row), row.cells.get("entries")
    switches: dict[str, bool] = {
        name: parse_switch(name, row.cells[name])
        for name in ("trans_A", "trans_B", "tune")
        if name in row.cells
    }
    for op, switch in (("op_a", "trans_A"), ("op_b", "trans_B")):
        if op in settings and row.cells.get(switch) and switches[switch] == (settings[op] == "N"):
            raise SmmValueError(f"{op} and {switch} contradict each other; leave one empty")
    return CaseRow(
        triplet,
        **settings,
        entries=parse_count("entries", entries, MAX_ENTRIES, row.decimal) if entries else None,
        trans_a=switches.get("trans_A"),
        trans_b=switches.get("trans_B"),
        tune=switches.get("tune", False),
    )


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("[", "{"))


def _parse_json(path: Path, text: str, parse: Callable[[dict[str, str]], _Value]) -> list[_Value]:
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
    values = []
    for number, item in enumerate(items, 1):
        try:
            for name in "mnk":
                if not isinstance(item, dict) or not isinstance(item.get(name), str):
                    raise SmmValueError(f"{name} is missing or not a number; {remedy}")
            values.append(parse(item))
        except SmmValueError as error:
            raise SmmValueError(f"{path}, item {number}: {error}") from None
    return values
