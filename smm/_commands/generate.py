"""smm-generate: kernel source files, and a manifest of how to launch them, or a whole library."""

import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from smm._codegen.compilers import compiler_for, find_target
from smm._codegen.targets import PLATFORMS, SUFFIXES, Target
from smm._commands.running import Command, check_outputs, show_progress, write_output
from smm._commands.selection import Selection, selection_options
from smm._core.errors import SmmValueError
from smm._core.files import read_text
from smm._core.threads import worker_count
from smm._core.version import __version__
from smm._library.project import BUILD_FILE, check_folder, write_project
from smm._stacks.kernels.catalogue import to_settings
from smm._stacks.kernels.family import kernel_stem, render_kernel
from smm._stacks.problem import Problem
from smm._stacks.selection.choice import Choice
from smm._stacks.sources import choose_offline

MANIFEST, FORMAT, VERSION = "manifest.json", "smm-manifest", 1

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command("smm-generate", cls=Command)
@selection_options
@click.option(
    "--target", "platform", type=click.Choice(PLATFORMS), default="cuda", show_default=True
)
@click.option("--arch", metavar="A", help="[default: sm_90, gfx90a or native]")
@click.option("--out", type=_FOLDER, default="generated", show_default=True)
@click.option("--compile", "compiles", is_flag=True, help="Also build each file. Needs no GPU.")
@click.option("--library", type=_FOLDER, help="Write a CMake project for C and Fortran instead.")
@click.option("--bindings", type=_FOLDER, help="Write one for block matrices, which embeds Python.")
@click.version_option(__version__)
def main(
    selection: Selection,
    platform: str,
    arch: str | None,
    out: Path,
    compiles: bool,
    library: Path | None,
    bindings: Path | None,
) -> int:
    """Write one self-contained source file for each triplet, and a manifest.

    With --library, write a CMake project instead, which has DBCSR's layout and entry points.
    With --bindings, write one for whole block matrices and their solvers.
    """
    if bindings is not None:
        _write_bindings(bindings)
        return 0
    target = find_target(platform, arch)
    if library is None:
        _write_kernels(selection, target, out, compiles)
    elif compiles or _was_given("out"):
        raise click.UsageError(
            "--library names its own folder, and CMake builds it; leave out --out and --compile"
        )
    else:
        _write_library(selection, target, library)
    return 0


def _was_given(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) != ParameterSource.DEFAULT


def _write_bindings(folder: Path) -> None:
    from smm._bindings.project import MARK, write_bindings  # Here, since it imports much of SciPy.

    if any(map(_was_given, set(click.get_current_context().params) - {"bindings"})):
        raise click.UsageError("--bindings serves every shape and device; pass it alone")
    check_outputs([folder / BUILD_FILE], ())
    check_folder(folder, MARK, "bindings")
    write_bindings(folder, write_output)
    click.echo(f"Wrote the bindings for {sys.prefix}; see {folder / BUILD_FILE}")


def _write_library(selection: Selection, target: Target, folder: Path) -> None:
    if not _was_given("layout"):
        selection = dataclasses.replace(selection, layout="dbcsr")
    problems = list(dict.fromkeys(case.problem for case in selection.cases()))
    if not all(problem.dbcsr for problem in problems):
        raise SmmValueError(
            "a library has DBCSR's layout, but native was asked for; leave that out"
        )
    check_outputs([folder / BUILD_FILE], selection.files)
    check_folder(folder)
    with show_progress(len(problems)) as progress:
        write_project(folder, problems, target, write_output, progress.advance)
    click.echo(
        f"Wrote a library of {len(problems)} shapes for {target.arch}; see {folder / BUILD_FILE}"
    )


def _write_kernels(selection: Selection, target: Target, out: Path, compiles: bool) -> None:
    problems = dict.fromkeys(case.problem for case in selection.cases())
    compiler = compiler_for(target) if compiles else None
    check_outputs([out / MANIFEST], selection.files)
    kernels = _earlier_kernels(out / MANIFEST)
    written: dict[Problem, dict[str, Any]] = {}

    def generate(problem: Problem) -> None:
        """Replace a kernel's files only once it has compiled, so that they stay a pair."""
        choice = choose_offline(problem, target)
        source, stem = render_kernel(choice.kernel), kernel_stem(problem)
        entry = _describe(choice, source.name, stem + SUFFIXES[target.platform])
        if compiler:
            # Not from the cache, whose binaries may hold other kernels too.
            entry["binary"] = stem + compiler.suffix
            write_output(out / entry["binary"], compiler.compile(source.text))
        elif stale := kernels.get(entry["file"], {}).get("binary"):
            (out / Path(str(stale)).name).unlink(missing_ok=True)
        write_output(out / entry["file"], source.text)
        written[problem] = entry

    try:
        with (
            show_progress(len(problems)) as progress,
            ThreadPoolExecutor(worker_count()) as threads,
        ):
            for _ in threads.map(generate, problems):
                progress.advance()
    finally:
        kernels |= {written[each]["file"]: written[each] for each in problems if each in written}
        manifest = {"format": FORMAT, "version": VERSION, "kernels": list(kernels.values())}
        write_output(out / MANIFEST, json.dumps(manifest, indent=1) + "\n")
    done = "Wrote and compiled" if compiles else "Wrote"
    click.echo(f"{done} {len(problems)} kernels for {target.arch}; see {out / MANIFEST}")


def _earlier_kernels(path: Path) -> dict[str, Any]:
    """Return the kernels of earlier runs whose files are still there, by the file's name."""
    if not path.exists():
        return {}
    with suppress(ValueError, TypeError, KeyError):
        manifest = json.loads(read_text(path))
        if (manifest["format"], manifest["version"]) == (FORMAT, VERSION):
            return {k["file"]: k for k in manifest["kernels"] if (path.parent / k["file"]).exists()}
    raise SmmValueError(f"{path} is not a manifest that this smm can extend; use another --out")


def _describe(choice: Choice, name: str, file: str) -> dict[str, Any]:
    kernel, problem = choice.kernel, choice.kernel.problem
    return {
        "name": name,
        "file": file,
        "target": kernel.target.platform,
        "arch": kernel.target.arch,
        **problem.description,
        "source": choice.source,
        "parameters": to_settings(kernel.parameters),
        "launch": kernel.config.geometry,
    }
