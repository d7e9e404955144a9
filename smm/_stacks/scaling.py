"""Applying beta to all of c, where a stack kernel cannot."""

import functools
import math
from typing import Any

import numpy as np

from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.arrays import Array
from smm._core.integers import ceil_div
from smm._devices.device import Queue

_THREADS, _WAVES = 256, 4


def scale(queue: Queue, c: Array, beta: complex) -> None:
    """Start to multiply an array by beta. With beta 0 it is not read."""
    device, count = queue.device, math.prod(c.shape)
    if not count:
        return
    if beta == 0:
        queue.clear(c)
    elif device.is_host:
        with np.errstate(all="ignore"):
            np.multiply(c.owner, beta, out=c.owner)
    else:
        threads = min(count, _WAVES * device.resident_warps * device.target.warp)
        source = scaling_kernel(device.target, c.dtype)
        queue.launch(source, ceil_div(threads, _THREADS), c=c, count=count, beta=beta)


@functools.cache
def scaling_kernel(target: Target, dtype: np.dtype[Any]) -> Source:
    return render("stacks/scale", f"smm_scale_{dtype}", target, dtype=dtype, threads=_THREADS)
