"""Kernels that transpose DBCSR's column-major blocks in place: their geometry and source."""

from dataclasses import dataclass

from smm._codegen.rendering import Source, render
from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._layout.patches import transposing_lanes

GPU_THREADS = 256
GPU_GROUP_BYTES = 8 * 1024
"""Small blocks share a thread block, up to so many bytes of them."""
GPU_PATCH_BYTES = 16 * 1024
"""The most that a thread block takes of a block that does not fit in its shared memory."""

_GPU_SHARED_BYTES = 48 * 1024
_GPU_PATCH_SIDE = 32


@dataclass(frozen=True)
class Transposition:
    """What the kernels are specialised for: blocks of m x n elements."""

    m: int
    n: int
    itemsize: int

    @property
    def size(self) -> int:
        return self.m * self.n

    @property
    def block_bytes(self) -> int:
        return self.size * self.itemsize

    @property
    def name(self) -> str:
        return f"smm_transpose_{self.m}x{self.n}_b{8 * self.itemsize}"


@dataclass(frozen=True)
class GpuTransposition:
    """A thread block takes `group` whole blocks, or one patch of `rows` x `columns` of a block."""

    blocks: Transposition
    rows: int
    columns: int
    group: int

    @classmethod
    def of(cls, blocks: Transposition) -> "GpuTransposition":
        whole = cls(blocks, blocks.m, blocks.n, max(GPU_GROUP_BYTES // blocks.block_bytes, 1))
        if whole.shared_bytes <= _GPU_SHARED_BYTES:
            return whole
        elements = GPU_PATCH_BYTES // blocks.itemsize
        columns = min(blocks.n, elements // min(blocks.m, _GPU_PATCH_SIDE))
        return cls(blocks, min(blocks.m, elements // columns), columns, 1)

    @property
    def pitch(self) -> int:
        """From one column to the next in shared memory: odd, to spread a row over the banks."""
        return self.rows | 1

    @property
    def shared_bytes(self) -> int:
        return self.group * self.columns * self.pitch * self.blocks.itemsize

    @property
    def patches_down(self) -> int:
        return ceil_div(self.blocks.m, self.rows)

    @property
    def patches(self) -> int:
        """Of one block. With several, one would overwrite what another has yet to read."""
        return self.patches_down * ceil_div(self.blocks.n, self.columns)

    def source(self, target: Target) -> Source:
        """Render the kernel that transposes: from scratch memory, if there are several patches."""
        return render("transpose", self.blocks.name, target, layout=self, threads=GPU_THREADS)

    def saving_source(self, target: Target) -> Source:
        """Render the kernel that copies blocks to scratch memory, in as many thread blocks."""
        name = f"{self.blocks.name}_save"
        return render("transpose_save", name, target, layout=self, threads=GPU_THREADS)


def cpu_source(blocks: Transposition, target: Target) -> Source:
    """Render the kernel in which each thread transposes whole blocks."""
    lanes = transposing_lanes(blocks.m, blocks.n, blocks.itemsize, target)
    return render("transpose", blocks.name, target, blocks=blocks, lanes=lanes)
