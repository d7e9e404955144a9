"""The timing methods: the median of a few rounds of calls, on the device or by the wall clock."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from smm._devices.device import Device, Queue, Timing
from smm._spgemm.recent import forget_products

_MOST_REPEATS = 20


@dataclass(frozen=True)
class Method:
    warmup: int = 2
    repeat: int | None = None
    """Calls in a round. By default 20, or as many as fit in `round_seconds`."""
    rounds: int = 5
    round_seconds: float = 0.1

    def time(self, device: Device, call: Callable[[], object]) -> Timing:
        """Return the seconds for one call."""
        for _ in range(self.warmup):
            call()
        repeat = self.repeat or self.repeat_for(device.time(call, 1).device)
        timings = [device.time(call, repeat) for _ in range(self.rounds)]
        return Timing(*map(statistics.median, zip(*timings, strict=True)))

    def time_queued(self, device: Device, work: Callable[[Queue], object]) -> float:
        """Return the device's seconds for work that is given a queue."""

        def call() -> None:
            with device.queue() as queue:
                work(queue)

        return self.time(device, call).device

    def repeat_for(self, seconds: float) -> int:
        return max(1, min(_MOST_REPEATS, int(self.round_seconds / max(seconds, 1e-9))))


def wall_milliseconds(
    device: Device, call: Callable[[], object], rounds: int, in_a_row: int = 1
) -> float:
    """Return a call's median time by the wall clock, with a wait before and after each round.

    No call gains from the structure of a product that an earlier one has found.
    """
    times = []
    for _ in range(rounds):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(in_a_row):
            forget_products()
            call()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3 / in_a_row
