"""The kernel families of each platform, and the rules that rank them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from smm._core.problem import Problem
from smm._kernels.direct import Direct
from smm._kernels.family import Kernel, Parameters
from smm._kernels.loops import Loops
from smm._kernels.naive import Naive
from smm._kernels.staged import Staged
from smm._kernels.targets import Target
from smm._kernels.vector import Vector

_WIDEST_DIRECT = 32


def families(problem: Problem, target: Target) -> tuple[type[Parameters], ...]:
    """Return the families that compete for a problem, the likely winner first."""
    if target.platform == "c":
        return (Vector,)
    m, n, _ = problem.triplet
    return (Direct, Staged) if m * n <= _WIDEST_DIRECT**2 else (Staged, Direct)


def guesses(problem: Problem, target: Target, family: type[Parameters]) -> list[Kernel]:
    """Return a family's guesses that fit, best first."""
    kernels = (Kernel.if_fit(problem, target, each) for each in family.guesses(problem, target))
    return [kernel for kernel in kernels if kernel]


def by_rule(problem: Problem, target: Target) -> Kernel:
    """Return the best guess that needs no measurement."""
    ranked = families(problem, target)
    return next(kernel for family in ranked for kernel in guesses(problem, target, family))


def naive_kernel(problem: Problem, target: Target) -> Kernel:
    """Return the baseline that spends no thought on the hardware."""
    if target.platform == "c":
        return Kernel(problem, target, Loops())
    return Kernel(dataclasses.replace(problem, deterministic=False), target, Naive(chunk=1))


def to_settings(parameters: Parameters) -> dict[str, Any]:
    """Return parameters as tables and reports hold them."""
    return {"family": parameters.family, **dataclasses.asdict(parameters)}


def from_settings(settings: Mapping[str, Any], problem: Problem, target: Target) -> Kernel | None:
    """Return the kernel for stored settings, or None if they are retired or do not fit."""
    for family in families(problem, target):
        if family.family == settings.get("family"):
            steps = family.knobs()
            if settings.keys() - {"family"} != steps.keys():
                return None
            if all(settings[name] in allowed for name, allowed in steps.items()):
                # The knob's own value, not the file's, is what reaches the template.
                values = {name: each[each.index(settings[name])] for name, each in steps.items()}
                return Kernel.if_fit(problem, target, family(**values))
    return None
