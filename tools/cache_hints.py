"""Measure what a plan's hints for the cache gain in a call, and what they cost in planning."""

import itertools
import timeit
from collections.abc import Sequence

import click

from smm._bench.measuring import Method
from smm._bench.trials import Bench, Case, Trial
from smm._devices.registry import named_device
from smm._stacks.plans import StackPlan
from smm._stacks.problem import make_problem
from smm._stacks.selection.choice import choose_kernel

_COPIES = 4


def measure(trial: Trial, *, once: bool) -> tuple[float, float, float]:
    """Return the seconds to plan, to call on the same arrays, and to call on others each time."""
    device, workload = trial.device, trial.workload
    choice = choose_kernel(trial.problem, device.target, device.model)

    def make_plan() -> StackPlan:
        return StackPlan(device, choice, workload.runs, workload.block_counts, once=once)

    plan = make_plan()
    arrays = [device.download(array) for array in (trial.a, trial.b, trial.c)]
    copies = [[device.upload(array).exported() for array in arrays] for _ in range(_COPIES)]
    in_turn = itertools.cycle(copies)
    return (
        min(timeit.repeat(make_plan, number=1)),
        Method().time(device, lambda: plan(*copies[0])).device,
        Method().time(device, lambda: plan(*next(in_turn))).device,
    )


@click.command(help=__doc__)
@click.argument("cubes", nargs=-1, required=True, type=click.IntRange(1, 128))
def main(cubes: Sequence[int]) -> None:
    cases = [Case(make_problem((size,) * 3, deterministic=False)) for size in cubes]
    bench = Bench(named_device("cuda"), cases)
    for case in cases:
        trial = Trial(bench, case)
        for word, once in (("plain", True), ("hints", False)):
            planning, same, others = measure(trial, once=once)
            click.echo(
                f"{case.problem.triplet} {word}: {planning * 1e3:.2f} ms to plan, {same * 1e6:.1f} "
                f"us on the same arrays, {others * 1e6:.1f} us on {_COPIES} sets in turn"
            )


if __name__ == "__main__":
    main()
