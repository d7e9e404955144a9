"""A GPU back end that needs no GPU: rendered kernels run on the host, lane by lane.

It is stricter than a card. A launch raises `KernelFault` for an access that is misaligned or
lies outside the arrays, a race in shared memory, a copy that is used before it is awaited, and a
shuffle, mma or barrier that only some of its threads reach. New memory is full of NaN.

It does not run the text of the dialect's primitives, and it runs one thread block at a time, so
faults in the PTX or in the ordering of global memory show only on a card.
"""

from .compiler import PRIMITIVES
from .device import EmulatedDevice, KernelFault

__all__ = ["PRIMITIVES", "EmulatedDevice", "KernelFault"]
