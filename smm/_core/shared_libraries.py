"""The shared libraries that this process has loaded."""

import os
from pathlib import Path


def mapped_library(name: str) -> Path | None:
    """Return the file of a loaded library such as "libhiprtc", whatever its version."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        path = Path(os.fsdecode(line.split(maxsplit=5)[-1])) if name.encode() in line else None
        if path and path.name.startswith(f"{name}.so"):
            return path
    return None
