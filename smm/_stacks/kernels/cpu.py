"""What the C kernel families share."""

from dataclasses import dataclass
from typing import Any

from smm._stacks.kernels.family import KernelConfig


@dataclass(frozen=True)
class CpuConfig(KernelConfig):
    """What a launch on the CPU must know of a kernel."""

    cache_tiles: int
    """The tasks in one segment: a large block of c is split into cache tiles."""
    partial_bytes: int
    """Scratch memory for one cache tile of one part of a long run."""
    workspace_bytes: int
    """Scratch memory for each thread. The kernel aligns it as it needs."""

    @property
    def geometry(self) -> dict[str, int]:
        sizes = {name: getattr(self, name) for name in ("partial_bytes", "workspace_bytes")}
        return {"tiles": self.cache_tiles, **sizes}

    @property
    def rendering(self) -> dict[str, Any]:
        return {"shared_bytes": self.workspace_bytes}
