"""A GPU's primary context, which PyTorch and CuPy use too, and the arrays that lie in it."""

import os

from cuda.bindings import driver as cu

from smm._core.arrays import Array
from smm._core.errors import DeviceError, SmmValueError
from smm._devices.cuda.driver import RELAXED, call
from smm._devices.gpu import fork_message

_MOST_PLACED = 1024
_PLACE = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("MEMORY_TYPE", "DEVICE_ORDINAL", "CONTEXT")
]


def place_of(pointer: int) -> tuple[int | None, int]:
    """Return a pointer's GPU, or None for unknown memory; and its context, or 0."""
    memory_type, ordinal, context = call(cu.cuPointerGetAttributes, len(_PLACE), _PLACE, pointer)
    return ordinal if memory_type else None, int(context)


class Context:
    """It is current only inside smm's calls, so that a thread's own choice of GPU stays."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.is_forked = ordinal, False
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))
        self.device = call(cu.cuDeviceGet, ordinal)
        self._handle = int(call(cu.cuDevicePrimaryCtxRetain, self.device))
        self.placed: dict[int, int] = {}
        """The identity of the array that was last found here at each pointer."""

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self.device))

    def push(self, again: bool = False) -> bool:
        """Become current, and tell whether `pop` must follow."""
        if self.is_forked:
            raise DeviceError(fork_message("CUDA"))
        if int(cu.cuCtxGetCurrent()[1] or 0) == self._handle and not again:
            return False
        call(cu.cuCtxPushCurrent, self._handle)
        return True

    def pop(self) -> None:
        cu.cuCtxPopCurrent()

    def current(self, *, apart: bool = False) -> "_SetUp":
        """Run set-up work, such as allocating and loading, which no graph capture may record.

        Work that runs `apart` may replace the current context, and that is undone.
        """
        return _SetUp(self, apart)

    def check_placement(self, array: Array) -> None:
        """Refuse memory that this context's kernels cannot use, or cannot be ordered with."""
        ordinal, context = array.ordinal, 0
        if ordinal is None:
            if not array.nbytes:
                return
            ordinal, context = place_of(array.pointer)
        if ordinal != self.ordinal:
            place = "in memory that CUDA does not know" if ordinal is None else f"on cuda:{ordinal}"
            raise SmmValueError(
                f"{array.name} is {place}, but the work runs on cuda:{self.ordinal}; move it"
            )
        if context and context != self._handle:
            raise SmmValueError(
                f"{array.name} belongs to a CUDA context of its own, but smm uses the primary "
                "one; import pycuda.autoprimaryctx in place of pycuda.autoinit"
            )
        if len(self.placed) >= _MOST_PLACED:
            self.placed.clear()
        self.placed[array.pointer] = id(array.owner)


class _SetUp:
    def __init__(self, context: Context, apart: bool) -> None:
        self._context, self._apart = context, apart

    def __enter__(self) -> None:
        self._is_pushed = self._context.push(self._apart)
        self._mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)[1]

    def __exit__(self, *failure: object) -> None:
        if self._mode not in (None, RELAXED):
            cu.cuThreadExchangeStreamCaptureMode(self._mode)
        if self._is_pushed:
            self._context.pop()
