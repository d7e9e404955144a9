"""What the commands share: how they end, show progress and write files."""

import os
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich import progress
from rich.console import Console

from smm._core.errors import SmmError, SmmValueError, host_memory
from smm._core.files import real_path, rewriting

WRONG_CALL = 255
MOST_ERRORS = 254


class Command(click.Command):
    """Its callback returns the number of errors, which becomes the exit status."""

    def main(self, args: Sequence[str] | None = None, *_: Any, **options: Any) -> Any:
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
        try:
            with _interruptible(), host_memory():
                errors = super().main(
                    args, standalone_mode=False, help_option_names=["-h", "--help"], **options
                )
        except click.ClickException as error:
            error.show()
            sys.exit(WRONG_CALL)
        except (SmmError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(WRONG_CALL)
        sys.exit(min(errors, MOST_ERRORS))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # As under `| head`. Click would end with 1, which means one error.
            _die_by(signal.SIGPIPE)
            raise


def _die_by(number: signal.Signals) -> None:
    """Dying by a signal is no count of errors, and Ctrl-C then stops a calling script too."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Treat a batch system's SIGTERM, and a lost terminal, like Ctrl-C: save, and then end."""
    received = signal.SIGINT

    def interrupt(number: int, frame: Any) -> None:
        nonlocal received
        received = signal.Signals(number)
        raise KeyboardInterrupt

    # A signal that is ignored, as under nohup, stays so.
    fatal = [
        each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL
    ]
    for each in fatal:
        signal.signal(each, interrupt)
    try:
        yield
    except click.Abort:
        _die_by(received)
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


class Progress:
    """Lines on standard output, above a bar that only a terminal gets."""

    def __init__(self, bar: progress.Progress, total: int) -> None:
        self._bar, self._task = bar, bar.add_task("", total=total)

    def advance(self, line: str | None = None) -> None:
        if line is not None and sys.stdout.isatty() and not self._bar.disable:
            self._bar.console.out(line, highlight=False)
        elif line is not None:
            click.echo(line)
        self._bar.advance(self._task)


@contextmanager
def show_progress(total: int) -> Iterator[Progress]:
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        yield Progress(bar, total)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before the work starts, a file that cannot be written or would replace another."""
    taken = {real_path(path) for path in inputs if path}
    for path in filter(None, outputs):
        if _is_special(path):
            continue
        if real_path(path) in taken:
            raise SmmValueError(
                f"{path} is named twice, and would be overwritten; use another name"
            )
        taken.add(real_path(path))
        folder = next(parent for parent in real_path(path).parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise SmmValueError(f"cannot write {path}: {folder} is not a writable folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise SmmValueError(f"cannot write {path}: it is read-only; use another name")


def write_output(path: Path, content: str | bytes) -> None:
    """Write a file whole or not at all, and make its folder."""
    data = content.encode() if isinstance(content, str) else content
    try:
        if _is_special(path):
            with path.open("ab") as file:
                file.write(data)
            return
        real_path(path).parent.mkdir(parents=True, exist_ok=True)
        with rewriting(path) as temporary:
            temporary.write_bytes(data)
    except OSError as error:
        raise SmmError(f"cannot write {path}: {error.strerror}") from error


def _is_special(path: Path) -> bool:
    """Tell pipes, devices and the command's own output, none of which may be replaced."""
    return path.exists() and (not path.is_file() or os.path.samestat(path.stat(), os.fstat(1)))
