"""What the modes that time whole calls share: their options, and the course of a run."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from threadpoolctl import threadpool_limits

from smm._bench.calls import lines
from smm._bench.calls.contests import FEWEST_ROUNDS, MOST_ROUNDS, Entrant, Mode, run_contest
from smm._bench.calls.setting import Setting, open_library, runs_on
from smm._bench.inputs.triplets import parse_triplet
from smm._bench.reports import one_line
from smm._commands.running import check_outputs, show_progress
from smm._commands.selection import device_option, dtype_option, seed_option
from smm._commands.timing_options import (
    announce,
    baseline_option,
    conclude,
    report_options,
    save_reports,
)
from smm._core.threads import thread_count
from smm._devices.device import Device
from smm._devices.registry import chosen_device

triplets_argument = click.argument(
    "triplets",
    nargs=-1,
    metavar="[MxNxK]...",
    callback=lambda context, parameter, words: list(dict.fromkeys(map(parse_triplet, words))),
)
_repeat_option = click.option(
    "--repeat",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help=f"The rounds whose median is the time.  [default: {MOST_ROUNDS}, down to "
    f"{FEWEST_ROUNDS} if slow]",
)


@dataclass(frozen=True)
class Run:
    """A mode, with the shared options as they were given."""

    mode: Mode
    repeat: int | None
    dtype: str
    seed: int
    device: str | None
    baseline_names: list[str]
    json_file: Path | None
    csv_file: Path | None

    def __call__(
        self, entrants_for: Callable[[Setting], Sequence[Entrant]], inputs: Iterable[Path] = ()
    ) -> int:
        """Check and time the cases, and return the number of errors."""
        check_outputs([self.json_file, self.csv_file], inputs)
        mode, device = self.mode, chosen_device(self.device)
        libraries, notes = self._open_baselines(device)
        setting = Setting(device, self.dtype, self.seed, libraries)
        entrants = entrants_for(setting)
        announce(mode.name, len(entrants), mode.things, device.describe())
        click.echo(f"# {self.dtype} in {setting.arrays}'s arrays, by the wall clock")
        for name, note in notes.items():
            click.echo(one_line(f"# Baseline {name}: {note}"))

        about = {"device": device.describe(), "arrays": setting.arrays, "seed": self.seed}
        results: list[tuple[str, dict[str, Any]]] = []
        try:
            with threadpool_limits(thread_count()), show_progress(len(entrants)) as progress:
                for each in entrants:
                    results.append((each.title, run_contest(mode, setting, each, self.repeat)))
                    progress.advance(lines.result_line(mode, *results[-1], libraries))
        finally:
            rows = [row for _, row in results]
            save_reports(about, rows, self.json_file, self.csv_file)
        for line in lines.summary_lines(mode, results, libraries):
            click.echo(line)
        return conclude(rows)

    def _open_baselines(self, device: Device) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the libraries that could be opened, and a note on every baseline."""
        names = self.baseline_names or [x for x in self.mode.rivals if runs_on(x, device)]
        libraries, notes = {}, {}
        # PyTorch comes before cuBLAS, so that both use the copy that PyTorch brings.
        for name in (name for name in self.mode.rivals if name in names):
            try:
                libraries[name] = open_library(name, device)
                notes[name] = self.mode.rivals[name].about
            except Exception as error:  # A broken installation may raise anything.
                notes[name] = f"left out, since {error}"
        return libraries, notes


def run_options(mode: Mode) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Return what gives a command the shared options, as one `run`."""
    baselines = baseline_option(
        [*mode.rivals, "none"], "What to time beside smm.  [default: all that can run]"
    )

    def decorate(command: Callable[..., int]) -> Callable[..., int]:
        @_repeat_option
        @dtype_option
        @seed_option
        @device_option
        @baselines
        @report_options
        @functools.wraps(command)
        def with_run(**options: Any) -> int:
            _, *shared = (field.name for field in dataclasses.fields(Run))
            return command(run=Run(mode, *[options.pop(name) for name in shared]), **options)

        return with_run

    return decorate
