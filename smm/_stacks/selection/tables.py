"""Tuning tables: a header line, then one line of JSON for each problem. See docs/tuning.md."""

import fcntl
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from smm._core.errors import SmmError, SmmValueError
from smm._core.files import DATA_ROOT, folder_setting, read_text, real_path, rewriting
from smm._devices.cpu import processor_model, processor_names
from smm._stacks.problem import SCHEDULES, Problem, make_problem

FORMAT, VERSION = "smm-tuning-table", 1
SUFFIX = ".jsonl"
SHIPPED_DIRECTORY = DATA_ROOT / "generated" / "tables"


@dataclass(frozen=True)
class Tuned:
    """The winner for one problem."""

    settings: Mapping[str, Any]
    gflops: float
    toolchain: str
    finished: bool = True
    """False if the search was cut short, and a later run should go on with it."""


@dataclass(frozen=True, eq=False)
class Table:
    """What was tuned on one model of device."""

    device: str
    arch: str
    entries: Mapping[Problem, Tuned]


def user_directory() -> Path:
    """Return the folder of the user's tables: `$SMM_TUNING_DIR`, or the user's data folder."""
    return folder_setting(
        "SMM_TUNING_DIR", lambda name: f"{platformdirs.user_data_dir(name)}/tuning"
    )


def user_table(device: str) -> Path:
    """Return the usual place of a device's table, with a name like nvidia-h100-80gb-hbm3.jsonl."""
    return user_directory() / (re.sub(r"[^a-z0-9]+", "-", device.lower()).strip("-") + SUFFIX)


def table_names(device: str) -> tuple[str, ...]:
    """Return the names that a device's tables may bear. A table of a later one wins."""
    return processor_names() if device == processor_model() else (device,)


def read_table(path: Path) -> Table:
    """Read a table, or raise an error that names the file and the line."""
    lines = [(n, line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    number, entries = 1, {}
    try:
        header = json.loads(lines[0][1]) if lines else {}
        if header.get("format") != FORMAT:
            raise ValueError("this is not the header of a tuning table")
        if header["version"] != VERSION:
            raise _NewerError(
                f"{path} has format version {header['version']!r}, but this smm reads version "
                f"{VERSION}; upgrade smm"
            )
        device, arch = _typed(header, "device", str), _typed(header, "arch", str)
        for number, line in lines[1:]:  # noqa: B007
            problem, tuned = _parse_entry(json.loads(line))
            entries[problem] = tuned
    except _NewerError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = (
            f"{error} is missing" if isinstance(error, KeyError) else getattr(error, "msg", error)
        )
        raise SmmValueError(
            f"the tuning table {path} is damaged at line {number}: {cause}; mend or delete that "
            "line, or move the file away"
        ) from None
    return Table(device, arch, entries)


def add_to_table(path: Path, additions: Table) -> None:
    """Merge entries into a table, under a lock. A table that cannot be read is left as it is."""
    path = real_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f".{path.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            table = own_table(path, additions.device)
            entries = {**table.entries, **additions.entries}
            header = {
                "format": FORMAT,
                "version": VERSION,
                "device": table.device,
                "arch": additions.arch,
            }
            with rewriting(path) as temporary, temporary.open("w") as file:
                file.writelines(f"{json.dumps(row)}\n" for row in (header, *_rows(entries)))
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise SmmError(
            f"cannot write {path}: {error.strerror}; set $SMM_TUNING_DIR to a writable folder"
        ) from error


def own_table(path: Path, device: str) -> Table:
    """Read the table that a tuner is to extend. It may not exist yet."""
    table = read_table(path) if path.exists() else Table(device, "", {})
    if table.device not in table_names(device):
        raise SmmValueError(f"{path} is the table for {table.device}, not {device}; name another")
    return table


class _NewerError(SmmValueError):
    """The table is whole, but from a later release."""


def _typed(row: Mapping[str, Any], key: str, kind: Any) -> Any:
    if not isinstance(row[key], kind):
        raise TypeError(f"{key} cannot be {row[key]!r}")
    return row[key]


def _parse_entry(row: Mapping[str, Any]) -> tuple[Problem, Tuned]:
    if row["schedule"] not in SCHEDULES:
        raise ValueError(f"schedule cannot be {row['schedule']!r}")
    triplet = row["m"], row["n"], row["k"]
    problem = make_problem(
        triplet,
        _typed(row, "dtype", str),
        row["op_a"],
        row["op_b"],
        row["schedule"] == "deterministic",
    )
    gflops = _typed(row, "gflops", int | float)
    if not 0 < gflops < math.inf:
        raise ValueError(f"gflops cannot be {gflops}")
    settings, toolchain = _typed(row, "kernel", dict), _typed(row, "toolchain", str)
    return problem, Tuned(settings, gflops, toolchain, _typed(row, "finished", bool))


def _rows(entries: Mapping[Problem, Tuned]) -> Iterable[dict[str, Any]]:
    for problem in sorted(entries, key=lambda p: (p.dtype, p.op_a, p.op_b, p.schedule, p.triplet)):
        tuned = entries[problem]
        yield {
            **problem.triplet._asdict(),
            "dtype": problem.dtype,
            "op_a": problem.op_a,
            "op_b": problem.op_b,
            "schedule": problem.schedule,
            "kernel": tuned.settings,
            "gflops": float(f"{tuned.gflops:.5g}"),
            "toolchain": tuned.toolchain,
            "finished": tuned.finished,
        }
