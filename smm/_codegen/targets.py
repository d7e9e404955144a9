"""What kernels are generated for: a platform, an architecture, and its resource limits."""

import re
from dataclasses import dataclass
from typing import Any

from smm._codegen.fitted import Cpu, Fitted, Sm90
from smm._core.errors import SmmValueError
from smm._core.memo import remembered

PLATFORMS = ("cuda", "hip", "c")
SUFFIXES = {"cuda": ".cu", "hip": ".hip", "c": ".c"}
DEFAULT_ARCHS = {"cuda": "sm_90", "hip": "gfx90a", "c": "native"}

# The most shared memory that one thread block may ask for, in KiB.
_CUDA_SHARED = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_CUDA_SHARED_OTHERS = 99
_CUDA_FAST_FLOAT64 = (70, 80, 90, 100)

# hiprtc crashes the process on an architecture that it does not know, so only these reach it.
_HIP_WARPS = {
    "gfx906": 64,
    "gfx908": 64,
    "gfx90a": 64,
    "gfx942": 64,
    "gfx1030": 32,
    "gfx1100": 32,
}
_HIP_MATRIX_CORES = ("gfx90a", "gfx942")


@dataclass(frozen=True)
class Target:
    """A platform and an architecture, with the limits that kernels must keep to."""

    platform: str
    arch: str
    warp: int = 0
    shared_bytes: int = 0
    """The most shared memory for one thread block."""
    capability: int = 0
    """CUDA's compute capability, as 90 for sm_90."""
    vector_bytes: int = 0
    vector_registers: int = 0

    @property
    def has_tensor_cores(self) -> bool:
        """Whether the float64 `mma` instructions exist."""
        return self.capability >= 80

    @property
    def has_tma(self) -> bool:
        """Whether the tensor memory accelerator exists, which copies in bulk."""
        return self.capability >= 90

    @remembered
    def fitted(self) -> type[Fitted]:
        return Cpu if self.platform == "c" else Sm90 if self.capability == 90 else Fitted

    @property
    def has_matrix_cores(self) -> bool:
        """Whether AMD's float64 `mfma` instructions exist."""
        return self.arch in _HIP_MATRIX_CORES

    @property
    def has_fast_float64(self) -> bool:
        """Whether float64 arithmetic is fast enough to serve float32 blocks too."""
        return self.capability in _CUDA_FAST_FLOAT64 or self.has_matrix_cores

    def lane_registers(self, warps: int) -> int:
        """Return the registers for a lane, if a multiprocessor is to hold so many warps."""
        return (131072 if self.has_matrix_cores else 65536) // (warps * self.warp)


def gpu_target(platform: str, arch: Any) -> Target:
    """Return the target for a CUDA or HIP architecture."""
    if platform == "hip":
        if not isinstance(arch, str) or arch not in _HIP_WARPS:
            raise SmmValueError(f"arch is {arch!r}; for hip use one of {', '.join(_HIP_WARPS)}")
        return Target("hip", arch, warp=_HIP_WARPS[arch], shared_bytes=64 * 1024)
    match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch) if isinstance(arch, str) else None
    if not match or int(match[1]) < 70:
        raise SmmValueError(f"arch is {arch!r}; for cuda use sm_70 or later, such as 'sm_90'")
    capability = int(match[1])
    shared = _CUDA_SHARED.get(capability, _CUDA_SHARED_OTHERS) * 1024
    return Target("cuda", arch, warp=32, shared_bytes=shared, capability=capability)


def cpu_target(arch: str, macros: str) -> Target:
    """Return the target for a processor, from the macros that the C compiler defines for it."""
    if "__AVX512F__" in macros:
        return Target("c", arch, vector_bytes=64, vector_registers=32)
    if "__AVX__" in macros:
        return Target("c", arch, vector_bytes=32, vector_registers=16)
    return Target(
        "c", arch, vector_bytes=16, vector_registers=32 if "__aarch64__" in macros else 16
    )
