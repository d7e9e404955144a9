"""Which kernel serves a problem: the user's tuned one, the shipped one, or a prediction."""

import dataclasses
import functools
import os
import time
from pathlib import Path
from typing import NamedTuple

from smm._codegen.targets import Target
from smm._core.errors import SmmValueError
from smm._stacks.kernels.catalogue import from_settings
from smm._stacks.kernels.family import Kernel
from smm._stacks.problem import Problem
from smm._stacks.selection.predictor import Predictor
from smm._stacks.selection.tables import (
    SHIPPED_DIRECTORY,
    SUFFIX,
    Table,
    Tuned,
    read_table,
    table_names,
    user_directory,
)

_RECENT_SECONDS = 10


class Choice(NamedTuple):
    kernel: Kernel
    source: str
    """Either "autotuned" or "predicted"."""


class Selector:
    """All that the tables say about one device."""

    def __init__(self, tables: list[Table], target: Target, device: str | None) -> None:
        self._target = target
        names = (None,) if device is None else table_names(device)
        self._own = [table for name in names for table in tables if _describes(table, target, name)]
        # Another model of the same architecture is a good guide, but it is no measurement.
        alike = [table for table in tables if _describes(table, target, None)]
        entries: dict[Problem, Tuned] = {}
        for table in (*alike, *self._own):
            entries.update(table.entries)
        self.predictor = Predictor(entries)
        self.choose = functools.lru_cache(maxsize=4096)(self._choose)

    def _choose(self, problem: Problem) -> Choice:
        key = dataclasses.replace(problem, dbcsr=False)
        for table in reversed(self._own):
            tuned = table.entries.get(key)
            if tuned and (kernel := from_settings(tuned.settings, problem, self._target)):
                return Choice(kernel, "autotuned")
        return Choice(self.predictor.predict(problem, self._target), "predicted")


def selector(target: Target, device: str | None) -> Selector:
    """Return what today's tables say. With no device, any GPU of the architecture counts."""
    return _selector(target, device, _user_files())


def recent_selector(target: Target, device: str) -> Selector:
    """The same, for calls without a plan: it looks at the folder, which may be remote, seldom."""
    period = int(time.monotonic() / _RECENT_SECONDS), os.environ.get("SMM_TUNING_DIR")
    return _selector_in(period, target, device)


@functools.lru_cache(maxsize=16)
def _selector_in(period: object, target: Target, device: str) -> Selector:
    return selector(target, device)


def choose_kernel(problem: Problem, target: Target, device: str | None) -> Choice:
    """Return the kernel for a problem, and where its parameters come from."""
    return selector(target, device).choose(problem)


def _describes(table: Table, target: Target, device: str | None) -> bool:
    if device is None:
        return target.platform != "c" and table.arch == target.arch
    return table.device == device


def _user_files() -> tuple[tuple[str, int, int, int], ...]:
    """List the user's tables, each with what changes when it is replaced or edited."""
    folder = user_directory()
    try:
        names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208
        paths = (folder / name for name in names if name.endswith(SUFFIX) and name[0] != ".")
        files = [(str(path), path.stat()) for path in paths]
    except OSError as error:
        raise SmmValueError(
            f"cannot read {error.filename}: {error.strerror}; remove it, or set $SMM_TUNING_DIR"
        ) from error
    return tuple(sorted((path, s.st_ino, s.st_mtime_ns, s.st_size) for path, s in files))


@functools.lru_cache(maxsize=16)
def _selector(
    target: Target, device: str | None, user_files: tuple[tuple[str, int, int, int], ...]
) -> Selector:
    shipped = _shipped_tables() if target.platform != "c" else []
    return Selector([*shipped, *(read_table(Path(f[0])) for f in user_files)], target, device)


@functools.cache
def _shipped_tables() -> list[Table]:
    return [read_table(path) for path in sorted(SHIPPED_DIRECTORY.glob(f"*{SUFFIX}"))]
