"""op(A) times n columns on a GPU, with all but the values bound ahead."""

from typing import Any

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div, round_up
from smm._devices.device import Launch, Queue
from smm._sparse.pattern import Pattern
from smm._spmm.bands import bands_of
from smm._spmm.kernels import light_kernel, segment_config, segment_kernel
from smm._spmm.rows import rows_of
from smm._spmm.segments import share_out

_LIGHT_WAVES = 8
_MOST_KEPT_BYTES = 2**21
"""Of room for partial sums. A product that needs more has the time to ask for it."""


class GpuProduct:
    """It serves only queues for block matrices, whose one order lets them share scratch memory."""

    def __init__(
        self, queue: Queue, stored: Pattern, dtype: np.dtype[Any], op: str, n: int, has_pairs: bool
    ) -> None:
        bands, members, bound = bands_of(queue, stored, dtype, op, n), 0, dict[str, Any]()
        if bands:
            rows, members, bound["own"], bound["member_offsets"], bound["owners"] = bands
        else:
            rows = rows_of(queue, stored, op)
        device, target, pattern = queue.device, queue.device.target, rows.pattern
        config = segment_config(
            target, dtype, op, pattern.rows, n, has_pairs=has_pairs, members=members
        )
        tile, shape = config.tile, target.fitted.dense_shape
        slabs = ceil_div(n, tile.rows)
        wave = device.multiprocessors * config.resident * config.warps
        is_one_wave = slabs == 1 and len(pattern.rows) <= wave
        wanted = wave if is_one_wave else ceil_div(shape.waves[slabs > 1] * wave, slabs)
        least_light = len(pattern.rows) + 1 if bands else device.resident_warps  # No band is light.
        segments, slots, light = share_out(rows, tile.columns, wanted, least_light)
        self._segments = self._light = self._tickets = self._partials = None
        if len(segments):
            across = min(slabs, shape.slabs_across)
            grid = ceil_div(len(segments) * round_up(slabs, across), config.warps)
            self._segments = Launch(
                device.load(segment_kernel(target, op, config)), grid, pattern=pattern, n=n,
                segments=device.upload(segments), count=len(segments), slabs=slabs, across=across,
                **bound,
            )  # fmt: skip
        if slots:
            self._tickets = device.upload(np.zeros(slots * slabs, np.uint32))
            values = slots * slabs * config.stored_tile.accumulators * target.warp
            self._room = values, tile.engine.summed
            if values * tile.engine.value_bytes <= _MOST_KEPT_BYTES:
                self._partials = device.empty(*self._room)
        if len(light):
            source, tallest = light_kernel(target, dtype, op), pattern.rows.host_sizes[light].max()
            threads = len(light) * int(tallest) * n
            threads = min(threads, _LIGHT_WAVES * device.resident_warps * target.warp)
            self._light = Launch(
                device.load(source), ceil_div(threads, source.threads), pattern=pattern, n=n,
                light_rows=device.upload(light), count=len(light), tallest=tallest,
            )  # fmt: skip

    def __call__(
        self, queue: Queue, a: Array, x: Array, y: Array, alpha: complex, beta: complex
    ) -> None:
        if self._segments:
            partials, tickets = self._partials, self._tickets
            if tickets and queue.is_capturing:  # A graph stands outside that order.
                partials, tickets = None, queue.zeros(tickets.shape, tickets.dtype)
            if tickets and not partials:
                partials = queue.scratch(*self._room)
            self._segments(
                queue, a=a, x=x, y=y, alpha=alpha, beta=beta, partials=partials, tickets=tickets
            )
        if self._light:
            self._light(queue, a=a, x=x, y=y, alpha=alpha, beta=beta)
        if queue.is_capturing:
            queue.hold(a)
