"""The Python that generates the bindings, as their library must find it again."""

import encodings
import os
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from smm._core.errors import SmmError


@dataclass(frozen=True)
class Environment:
    executable: str
    """It names the virtual environment, and is never run."""
    library: str
    headers: str
    first_module: str
    """Without this file, Python would print before it fails."""
    search_path: list[str]
    """What goes before the environment's own packages."""
    has_user_site: bool


def this_environment() -> Environment:
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    library = Path(sysconfig.get_config_var("LIBDIR"), name)
    headers = Path(sysconfig.get_path("include"))
    for needed in library, headers / "Python.h":
        if not needed.is_file():
            raise SmmError(
                f"the bindings embed this Python, but it has no {needed}; install its development "
                "package, such as python3-dev, or use one that was built with --enable-shared"
            )
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [*(Path(each).absolute() for each in named), Path(__file__).parents[2]]
    return Environment(
        sys.executable, str(library), str(headers), encodings.__file__,
        list(dict.fromkeys(map(str, folders))), bool(site.ENABLE_USER_SITE),
    )  # fmt: skip
