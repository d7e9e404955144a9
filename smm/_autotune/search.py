"""The strategy for one problem: measure promising guesses, then climb from the best.

Compiling costs far more than timing. So the search asks for a generation of kernels at a time, to
be compiled together, and explores launch settings, which need no compiler, on the spot.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Protocol

from smm._stacks.kernels.family import Kernel, Parameters


class Referee(Protocol):
    def measure(self, kernel: Kernel, to_beat: float) -> float:
        """Return a kernel's seconds, or infinity if it does not run."""

    def is_right(self, kernel: Kernel) -> bool:
        """Check a kernel's answer."""


_GAIN = 0.99
"""A step must take the time below this share to count as one."""
_HOPELESS_STEP = 1.04
_CONTENDING = 1.12
_MOST_GENERATIONS = 6


class Search:
    """`next_generation` and `measure_generation` alternate until a generation is empty."""

    def __init__(self, starts: Iterable[Kernel], referee: Referee) -> None:
        self._referee = referee
        self.best: Kernel | None = None
        """The fastest kernel so far. Its answer has been checked."""
        self._seconds: dict[Kernel, float] = {}
        self._seen: set[object] = set()
        self._climbed: dict[str, Kernel] = {}
        self._steps: dict[Kernel, Kernel] = {}
        """The kernel that each of the last generation's is a step from."""
        self._hopeless: set[tuple[str, str, bool]] = set()
        self._generations = 0
        self._starts = self._unseen(starts)

    def next_generation(self) -> list[Kernel]:
        self._generations += 1
        if self._generations == 1:
            return self._starts
        if self._generations > _MOST_GENERATIONS:
            return []
        merged = self._learn_from_steps()
        self._steps = {step: origin for origin in self._leaders() for step in self._from(origin)}
        return self._unseen([*merged, *self._steps])

    def measure_generation(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels:
            self._time(kernel)
            if self._is_contending(kernel):
                self._climb_launch_settings(kernel)
            while (leader := self._fastest(self._seconds)) and not self._referee.is_right(leader):
                self._seconds[leader] = math.inf
            self.best = leader

    def _time(self, kernel: Kernel) -> float:
        best = min(self._seconds.values(), default=math.inf)
        self._seconds[kernel] = self._referee.measure(kernel, best)
        return self._seconds[kernel]

    def _is_contending(self, kernel: Kernel) -> bool:
        return self._seconds[kernel] < _CONTENDING * min(self._seconds.values())

    def _climb_launch_settings(self, kernel: Kernel) -> None:
        """Look two settings to each side, since the time is ragged in them."""
        while relaunches := self._unseen(kernel.relaunches(reach=2)):
            fastest = min(relaunches, key=self._time)
            if self._seconds[fastest] > _GAIN * self._seconds[kernel]:
                return
            kernel = fastest

    def _leaders(self) -> Iterator[Kernel]:
        """Yield each family's best, if it is in contention and has gained since the last time."""
        for family in dict.fromkeys(kernel.parameters.family for kernel in self._seconds):
            leader = self._fastest(k for k in self._seconds if k.parameters.family == family)
            before = self._climbed.get(family)
            bar = _GAIN * self._seconds[before] if before else math.inf
            if leader and self._is_contending(leader) and self._seconds[leader] < bar:
                self._climbed[family] = leader
                yield leader

    def _from(self, origin: Kernel) -> Iterator[Kernel]:
        for parameters in origin.parameters.neighbours(origin.problem, origin.target):
            if _direction(origin.parameters, parameters) not in self._hopeless:
                yield dataclasses.replace(origin, parameters=parameters)

    def _learn_from_steps(self) -> list[Kernel]:
        """Give up the directions that lost clearly, and take all that gained at once."""
        gains: dict[Kernel, dict[str, object]] = {}
        for step, origin in self._steps.items():
            times = [time for k, time in self._seconds.items() if k.config == step.config]
            direction = _direction(origin.parameters, step.parameters)
            ratio = min(times, default=math.inf) / self._seconds[origin]
            if ratio > _HOPELESS_STEP:
                self._hopeless.add(direction)
            elif ratio < _GAIN:
                gains.setdefault(origin, {})[direction[1]] = getattr(step.parameters, direction[1])
        merged = (
            Kernel.if_fit(k.problem, k.target, dataclasses.replace(k.parameters, **changes))
            for k, changes in gains.items()
        )
        return [kernel for kernel in merged if kernel]

    def _fastest(self, kernels: Iterable[Kernel]) -> Kernel | None:
        right = (kernel for kernel in kernels if self._seconds[kernel] < math.inf)
        return min(right, key=self._seconds.__getitem__, default=None)

    def _unseen(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        fresh = []
        for kernel in kernels:
            if kernel.behaviour not in self._seen:
                self._seen.add(kernel.behaviour)
                fresh.append(kernel)
        return fresh


def _direction(origin: Parameters, step: Parameters) -> tuple[str, str, bool]:
    """Return the family, the one knob that differs, and whether it went up."""
    name = next(name for name, value in vars(step).items() if value != getattr(origin, name))
    return origin.family, name, getattr(step, name) > getattr(origin, name)
