"""The files of the CMake project."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from smm._bindings import interface, kinds
from smm._bindings.environment import this_environment
from smm._codegen.rendering import render_text
from smm._core.version import __version__
from smm._library.interface import TYPES
from smm._library.project import BUILD_FILE, RELEASE

MARK = f"# smm-bindings, version {interface.VERSION}"

_FILES = (
    BUILD_FILE,  # First, since it marks the folder.
    *("include/smm_matrices.h", "include/smm_matrices.f90"),
    *("src/python.h", "src/python.c", "src/functions.c"),
    *("examples/example.c", "examples/example.F90"),
    *("include/smm_matrices_dbcsr.F90", "examples/example_dbcsr.F90"),
)
_COLUMNS = 110


def write_bindings(folder: Path, write: Callable[[Path, str], None]) -> None:
    values = {
        "mark": MARK,
        "version": __version__,
        "release": RELEASE,
        "interface": interface.VERSION,
        "functions": interface.FUNCTIONS.values(),
        "statuses": list(interface.STATUSES),
        "types": TYPES,
        "kinds": kinds,
        "python": this_environment(),
        "listed": _listed,
        "c_string": _c_string,
        "cmake_string": _cmake_string,
        "python_literal": ascii,
    }
    for path in _FILES:
        write(folder / path, render_text(f"bindings/{Path(path).name}", **values))


def _listed(start: str, items: Iterable[str], end: str, continuation: str = "") -> str:
    """Return items between two texts, with commas, in lines that break only between items."""
    indent = " " * (len(start) - len(start.lstrip()) + 4)
    words = [f"{item}," for item in items] or [""]
    words[-1] = words[-1].removesuffix(",") + end
    lines = [start + words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < _COLUMNS:
            lines[-1] += f" {word}"
        else:
            lines.append(indent + word)
    return f"{continuation}\n".join(lines)


def _c_string(text: str) -> str:
    """A question mark could start a trigraph."""
    special = re.compile(rb'[^ -~]|["\\?]')
    return '"' + special.sub(lambda x: b"\\%03o" % ord(x[0]), os.fsencode(text)).decode() + '"'


def _cmake_string(text: str) -> str:
    return '"' + re.sub(r'["\\$;]', r"\\\g<0>", text) + '"'
