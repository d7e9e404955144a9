"""What the C kernel families share."""

from dataclasses import dataclass

from smm._stacks.kernels.family import Layout

CACHE_LINE = 64


@dataclass(frozen=True)
class HostLayout(Layout):
    """What the CPU back end must know to call a kernel."""

    tiles: int
    """The tasks in one segment: a large block of c is cut into tiles."""
    partial_bytes: int
    """Scratch memory for one tile of one part of a long run."""
    workspace_bytes: int
    """Scratch memory for each thread. The kernel aligns it as it needs."""

    @property
    def geometry(self) -> dict[str, int]:
        names = "tiles", "partial_bytes", "workspace_bytes"
        return {name: getattr(self, name) for name in names}
