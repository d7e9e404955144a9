"""Measuring one problem's candidates. No time counts until the answer behind it is checked."""

import math
import time

from smm._bench.measuring import Method
from smm._bench.trials import Contender, Trial
from smm._core.errors import SmmError
from smm._stacks.kernels.family import Kernel
from smm._stacks.selection.choice import Choice

MARGIN = 1.02
"""How many times faster than the incumbent a challenger must be."""

_SLOW = 1.25
_GPU_ROUND_SECONDS, _CPU_ROUND_SECONDS = 0.0004, 0.01
_FINAL_TURNS = 3


class OutOfTimeError(Exception):
    """The budget is spent. It never reaches a user."""


class Judge:
    """Times kernels on one trial, and keeps the reason for each rejection."""

    def __init__(self, trial: Trial, deadline: float) -> None:
        self._deadline = deadline
        self._right: set[Kernel] = set()
        self._trial, self._device = trial, trial.device
        seconds = _CPU_ROUND_SECONDS if self._device.is_host else _GPU_ROUND_SECONDS
        self._method = Method(round_seconds=seconds)
        self.tried = 0
        self.rejected: dict[Kernel, str] = {}

    def measure(self, kernel: Kernel, to_beat: float) -> float:
        """Return a kernel's seconds. A slow one is dropped after one round."""
        if time.monotonic() > self._deadline:
            raise OutOfTimeError
        self.tried += 1
        try:
            contender = self._contender(kernel)
            repeat = self._method.repeat_for(min(to_beat, self._round(contender, 1)))
            seconds = self._round(contender, repeat)
            if seconds < _SLOW * to_beat:
                seconds = min(seconds, self._round(contender, repeat))
        except SmmError as error:
            self.rejected[kernel] = str(error)
            return math.inf
        return seconds

    def is_right(self, kernel: Kernel) -> bool:
        if kernel not in self._right and kernel not in self.rejected:
            verdict = self._trial.check(self._contender(kernel))
            if verdict.ok:
                self._right.add(kernel)
            else:
                self.rejected[kernel] = f"a wrong answer, with max_error {verdict.max_error:.2g}"
        return kernel in self._right

    def decide(self, incumbent: Kernel, challenger: Kernel) -> tuple[Kernel, float, float | None]:
        """Return the winner, its GFLOP/s, and the incumbent's unless that was rejected.

        The two take turns anew, since the search favours kernels that were timed luckily.
        """
        finalists = [k for k in dict.fromkeys((incumbent, challenger)) if self.is_right(k)]
        contenders = {kernel: self._contender(kernel) for kernel in finalists}
        seconds = dict.fromkeys(finalists, math.inf)
        method = Method(warmup=1, rounds=1, round_seconds=5 * self._method.round_seconds)
        for _ in range(_FINAL_TURNS):
            for kernel, contender in contenders.items():
                seconds[kernel] = min(
                    seconds[kernel], method.time(self._device, contender.call).device
                )
        speeds = {kernel: self._trial.flops / least / 1e9 for kernel, least in seconds.items()}
        before = speeds.get(incumbent)
        winner = incumbent if before and speeds[challenger] < MARGIN * before else challenger
        return winner, speeds[winner], before

    def _contender(self, kernel: Kernel) -> Contender:
        return self._trial.planned(Choice(kernel, "autotuned"))

    def _round(self, contender: Contender, repeat: int) -> float:
        return self._device.time(contender.call, repeat).device
