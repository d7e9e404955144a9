"""The kernel families of each platform, and the rules that rank them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from smm._codegen.targets import Target
from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.family import Kernel, Parameters
from smm._stacks.kernels.loops import Loops
from smm._stacks.kernels.naive import Naive
from smm._stacks.kernels.staged import Staged
from smm._stacks.kernels.vector import Vector
from smm._stacks.problem import Problem


def families(target: Target) -> tuple[type[Parameters], ...]:
    """Return the families that a table may name."""
    return (Vector,) if target.platform == "c" else (Direct, Staged)


def all_guesses(problem: Problem, target: Target) -> Iterator[Kernel]:
    """Yield the guesses of the families that are worth trying, the likely winner first."""
    m, n, k = problem.triplet
    ranked = families(target)
    if target.platform != "c" and m * n > target.fitted.largest_direct:
        ranked = Staged, Direct
    elif target.platform != "c" and max(m * n, (m + n) * k) <= target.fitted.largest_unstaged:
        ranked = (Direct,)
    for family in ranked:
        for parameters in family.guesses(problem, target):
            if kernel := Kernel.if_fit(problem, target, parameters):
                yield kernel


def by_rule(problem: Problem, target: Target) -> Kernel:
    """Return the best guess that needs no measurement."""
    return next(all_guesses(problem, target))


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
    for family in families(target):
        if family.family == settings.get("family"):
            steps = family.knobs()
            if settings.keys() - {"family"} != steps.keys():
                return None
            if all(settings[name] in allowed for name, allowed in steps.items()):
                # The knob's own value, not the file's, is what reaches the template.
                values = {name: each[each.index(settings[name])] for name, each in steps.items()}
                return Kernel.if_fit(problem, target, family(**values))
    return None
