"""The frame of every mode: check smm's calls on a case, time them, and then try the baselines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from smm._bench.calls.setting import Setting
from smm._bench.checking import Verdict
from smm._bench.measuring import wall_milliseconds
from smm._bench.trials import Contender
from smm._core.errors import SmmError, host_memory

FEWEST_ROUNDS, MOST_ROUNDS = 3, 41
_MILLISECONDS_OF_ROUNDS = 100


class Contest(ABC):
    """One case, with its data on the device and NumPy's answer."""

    setting: Setting
    flops: int
    nbytes: int
    in_a_row = 1
    """The calls between two waits."""

    @abstractmethod
    def own_calls(self) -> Mapping[str, Contender]:
        """Return smm's ways to do it, under the names in `Mode.calls`."""

    @abstractmethod
    def check(self, contender: Contender) -> Verdict:
        """Run a contender once, on an output that holds nothing of an earlier run."""


class Entrant(NamedTuple):
    """A case before any memory is spent on it."""

    title: str
    description: Mapping[str, Any]
    """The first keys of its result."""
    prepare: Callable[[], Contest]


class Rival(NamedTuple):
    contender: Callable[[Any], Contender]
    """Takes a contest of its own mode."""
    about: str
    """What is inside its figure."""


@dataclass(frozen=True)
class Mode:
    name: str
    things: str
    """What its cases are called."""
    counts: tuple[str, ...]
    """The keys of a description that a line shows."""
    calls: tuple[str, ...]
    """The first gives the speed, and is what the baselines are compared with."""
    unit: Literal["GFlop/s", "TB/s"]
    rivals: Mapping[str, Rival]
    device_time: Callable[[Any, int], float] | None = None
    """Takes a contest and the rounds, and gives the first call's milliseconds on the device."""

    @property
    def times(self) -> list[str]:
        """The keys of smm's own times."""
        return [f"{name}_ms" for name in self.calls] + ["device_ms"] * bool(self.device_time)


def run_contest(
    mode: Mode, setting: Setting, entrant: Entrant, rounds: int | None
) -> dict[str, Any]:
    """Return a case's result. It has times only if all of smm's calls are right."""
    figures = "gflops", "gbytes_per_second", *mode.times
    row = {**entrant.description, "ok": False, **dict.fromkeys((*figures, "max_error", "failure"))}
    for name in setting.libraries:
        row |= dict.fromkeys(f"{name}_{key}" for key in ("ms", "ratio", "failure"))
    try:
        with host_memory():
            contest = entrant.prepare()
            row |= _own_results(mode, contest, rounds)
    except SmmError as error:
        return row | {"failure": str(error)}
    for name in setting.libraries if row["ok"] else ():
        try:
            contender = mode.rivals[name].contender(contest)
            if not (verdict := contest.check(contender)).ok:
                raise SmmError(f"max_error {verdict.max_error:.2g}")
            row[f"{name}_ms"] = _milliseconds(contest, contender, rounds)
            row[f"{name}_ratio"] = row[f"{name}_ms"] / row[f"{mode.calls[0]}_ms"]
        except Exception as error:  # Another library may raise anything.
            row[f"{name}_failure"] = str(error) or type(error).__name__
    return row


def _own_results(mode: Mode, contest: Contest, rounds: int | None) -> dict[str, Any]:
    calls = contest.own_calls()
    verdicts = {name: contest.check(calls[name]) for name in mode.calls}
    largest = float(np.max([verdict.max_error for verdict in verdicts.values()]))
    results: dict[str, Any] = {"max_error": largest if np.isfinite(largest) else None}
    if wrong := [name for name, verdict in verdicts.items() if not verdict.ok]:
        return results | {"failure": f"max_error {largest:.2g} in {', '.join(wrong)}"}
    results |= {f"{name}_ms": _milliseconds(contest, calls[name], rounds) for name in mode.calls}
    if mode.device_time:
        results["device_ms"] = mode.device_time(contest, rounds or FEWEST_ROUNDS)
    nanoseconds = results[f"{mode.calls[0]}_ms"] * 1e6
    return results | {
        "ok": True,
        "gflops": contest.flops / nanoseconds,
        "gbytes_per_second": contest.nbytes / nanoseconds,
    }


def _milliseconds(contest: Contest, contender: Contender, rounds: int | None) -> float:
    device, in_a_row = contest.setting.device, contest.in_a_row
    if rounds is None:
        first = wall_milliseconds(device, contender.call, 1) * in_a_row
        rounds = int(np.clip(_MILLISECONDS_OF_ROUNDS / first, FEWEST_ROUNDS, MOST_ROUNDS))
    return wall_milliseconds(device, contender.call, rounds, in_a_row)
