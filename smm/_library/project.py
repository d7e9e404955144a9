"""The files of the CMake project."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from smm._codegen.rendering import render
from smm._codegen.targets import SUFFIXES, Target
from smm._core.errors import SmmValueError
from smm._core.files import read_text
from smm._core.limits import MAX_DIMENSION, MAX_ENTRIES
from smm._core.version import __version__
from smm._devices.cpu import CACHE_LINE
from smm._grouped import atomic
from smm._layout import transposition
from smm._library import interface
from smm._library.kernels import (
    StackKernel,
    general_kernels,
    helper_kernels,
    listed_kernel,
    with_plain_b,
)
from smm._stacks.problem import Problem, Triplet

BUILD_FILE = "CMakeLists.txt"
RELEASE = ".".join(re.findall(r"[0-9]+", __version__)[:3])
"""The version as CMake takes it."""

_MARK = f"# smm-library, version {interface.VERSION}"
_GPU_KERNELS_IN_A_FILE = 8  # A GPU's compiler takes longer to start than to compile a kernel.
_VARYING_FILE = re.compile(r"(kernels/(listed|general|helpers)_[0-9]+|src/[cg]pu)\.(c|cu|hip)")
_DBM_FILE = "dbm/dbm_multiply_gpu_kernel.cu"  # CP2K has this name for HIP too.
_SHARED_FILES = (
    *("include/smm.h", "include/smm_dbcsr.h", "include/smm.f90"),
    *("src/internal.h", "src/smm.c", "src/dbcsr.c", "src/table.c"),
    *("examples/example.c", "examples/example.f90"),
)
_LARGEST_EXAMPLE = 128


def check_folder(folder: Path, mark: str = _MARK, noun: str = "library") -> None:
    """Refuse a folder in which the project would replace files that smm did not write."""
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    build_file = folder / BUILD_FILE
    if not build_file.is_file() or read_text(build_file).partition("\n")[0] != mark:
        raise SmmValueError(
            f"{folder} is not empty, and holds no {noun} of this smm; name a new folder"
        )


def write_project(
    folder: Path,
    problems: Sequence[Problem],
    target: Target,
    write: Callable[[Path, str], None],
    advance: Callable[[], None],
) -> None:
    """Write the project for problems in DBCSR's layout, and call `advance` after each."""
    # Until the last line, the folder is marked as smm's but does not build.
    write(folder / BUILD_FILE, f'{_MARK}\nmessage(FATAL_ERROR "smm-generate did not finish")\n')
    listed: list[StackKernel] = []
    sources: list[str] = []

    def listed_texts() -> Iterator[str]:
        for problem in problems:
            for variant in with_plain_b(problem):
                row, text = listed_kernel(variant, target)
                listed.append(row)
                yield text
            advance()

    def write_kernels(stem: str, texts: Iterable[str], on_gpu: int) -> None:
        size, rest = 1 if target.platform == "c" else on_gpu, iter(texts)
        for number in itertools.count():
            if not (bundle := list(itertools.islice(rest, size))):
                break
            sources.append(f"kernels/{stem}_{number}{SUFFIXES[target.platform]}")
            write(folder / sources[-1], "\n".join(bundle))

    general = general_kernels(target)
    write_kernels("general", (text for _, text in general), len(general) // len(interface.TYPES))
    write_kernels("listed", listed_texts(), _GPU_KERNELS_IN_A_FILE)
    write_kernels("helpers", (helpers := helper_kernels(target)).values(), _GPU_KERNELS_IN_A_FILE)
    values = _values(target, listed, [row for row, _ in general])

    device = "cpu" if target.platform == "c" else "gpu"
    templates = {path: Path(path).name for path in _SHARED_FILES}
    templates[f"src/{device}{SUFFIXES[target.platform]}"] = device
    if device == "gpu":
        templates[_DBM_FILE] = Path(_DBM_FILE).name
    sources += [path for path in templates if path.startswith("src/")]
    for path, template in {**templates, BUILD_FILE: BUILD_FILE}.items():
        text = render(
            f"library/{template}", "smm", target, sources=sources, helpers=helpers, **values
        ).text
        write(folder / path, text)

    present = {str(file.relative_to(folder)) for file in folder.glob("*/*")}
    for stale in present - {*sources, *templates}:
        if stale == _DBM_FILE or _VARYING_FILE.fullmatch(stale):
            (folder / stale).unlink()


def _values(
    target: Target, listed: list[StackKernel], general: list[StackKernel]
) -> dict[str, Any]:
    """Return what the templates substitute."""
    types, on_host = interface.TYPES, target.platform == "c"
    examples = (
        row.triplet
        for row in listed
        if row.type.dtype == "float64" and max(row.triplet) <= _LARGEST_EXAMPLE
    )
    return {
        "mark": _MARK,
        "version": __version__,
        "release": RELEASE,
        "interface": interface.VERSION,
        "types": types,
        "statuses": interface.STATUSES,
        "alignments": [each.real_bytes if on_host else each.itemsize for each in types],
        "max_dimension": MAX_DIMENSION,
        "max_entries": MAX_ENTRIES,
        "cache_line": CACHE_LINE,
        "listed": sorted(listed, key=lambda row: row.order),
        "general": general,
        "most_general": max(Counter(row.type for row in general).values()),
        "atomic": atomic,
        "transposition": transposition,
        "example": next(examples, Triplet(23, 23, 23)),
    }
