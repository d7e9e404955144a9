"""smm-generate: kernel source files, and a manifest of how to launch them."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from smm._commands.running import Command, check_outputs, show_progress, write_output
from smm._commands.selection import Selection, selection_options
from smm._compilers import compiler_for, find_target
from smm._core.errors import SmmValueError
from smm._core.files import read_text
from smm._core.problem import Problem
from smm._core.threads import core_count
from smm._core.version import __version__
from smm._kernels.catalogue import to_settings
from smm._kernels.rendering import kernel_stem, render_kernel
from smm._kernels.targets import PLATFORMS, SUFFIXES
from smm._sources import choose_offline
from smm._tuning.choice import Choice

MANIFEST, FORMAT, VERSION = "manifest.json", "smm-manifest", 1


@click.command("smm-generate", cls=Command)
@selection_options
@click.option(
    "--target", "platform", type=click.Choice(PLATFORMS), default="cuda", show_default=True
)
@click.option("--arch", metavar="A", help="[default: sm_90, gfx90a or native]")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="generated",
    show_default=True,
)
@click.option("--compile", "compiles", is_flag=True, help="Also build each file. Needs no GPU.")
@click.version_option(__version__)
def main(selection: Selection, platform: str, arch: str | None, out: Path, compiles: bool) -> int:
    """Write one self-contained source file for each triplet, and a manifest."""
    target = find_target(platform, arch)
    problems = dict.fromkeys(case.problem for case in selection.cases())
    compiler = compiler_for(target) if compiles else None
    check_outputs([out / MANIFEST], selection.files)
    kernels = _earlier_kernels(out / MANIFEST)

    def generate(problem: Problem) -> dict[str, Any]:
        choice = choose_offline(problem, target)
        source, path = render_kernel(choice.kernel), out / kernel_stem(problem)
        entry = _describe(choice, source.name, path.name + SUFFIXES[platform])
        write_output(out / entry["file"], source.text)
        if compiler:
            # Not from the cache, whose binaries may hold other kernels too.
            write_output(path.with_suffix(compiler.suffix), compiler.compile(source.text))
            entry["binary"] = path.name + compiler.suffix
        return entry

    try:
        with show_progress(len(problems)) as progress, ThreadPoolExecutor(core_count()) as threads:
            for entry in threads.map(generate, problems):
                kernels[entry["file"]] = entry
                progress.advance()
    finally:
        manifest = {"format": FORMAT, "version": VERSION, "kernels": list(kernels.values())}
        write_output(out / MANIFEST, json.dumps(manifest, indent=1) + "\n")
    done = "Wrote and compiled" if compiles else "Wrote"
    click.echo(f"{done} {len(problems)} kernels for {target.arch}; see {out / MANIFEST}")
    return 0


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
        "launch": kernel.layout.geometry,
    }
