"""Measure how smm's CPU kernels scale with threads, on float64 cubes."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import click
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import smm
from smm._bench.workloads import make_workload
from smm._core.threads import core_count
from smm._devices.cpu import CpuDevice
from smm._stacks.problem import make_problem

CUBES = (4, 5, 6, 13, 23, 32, 64)
_SECONDS_PER_TURN = 0.02

Key = TypeVar("Key")
Blocks = NDArray[np.float64]
Contender = Callable[[Blocks], object]
"""Adds a case's products to the c that it is given."""


class Case:
    """The `standard` workload for one cube, with random blocks and NumPy's answer."""

    def __init__(self, size: int) -> None:
        problem = make_problem((size, size, size))
        workload = make_workload("standard", problem, entries=None, seed=0)
        rng = np.random.default_rng(0)
        self.name = str(problem.triplet)
        self.stack = np.ascontiguousarray(workload.stack, np.int32)
        self.a, self.b, self.c = (
            rng.uniform(-1, 1, (count, size, size)) for count in workload.block_counts
        )
        self._flops = problem.flops * len(self.stack)
        self._expected = self.c.copy()
        # Idle BLAS threads would spin on the cores that are about to be timed.
        with threadpool_limits(1):
            for ia, ib, ic in self.stack:
                self._expected[ic] += self.a[ia] @ self.b[ib]

    def race(self, contenders: Mapping[Key, Contender], rounds: int) -> dict[Key, float]:
        """Check each contender, and return its median GFLOP/s.

        They take turns, so that a change in the machine's load falls on all of them alike.
        """
        c = np.empty_like(self.c)
        for key, contender in contenders.items():
            c[...] = self.c
            contender(c)
            if not np.allclose(c, self._expected, rtol=0, atol=1e-9):
                raise click.ClickException(f"{self.name}: '{key}' disagrees with NumPy")
        seconds: dict[Key, list[float]] = {key: [] for key in contenders}
        for _ in range(rounds):
            for key, contender in contenders.items():
                seconds[key].append(_time_one_turn(partial(contender, c)))
        return {key: self._flops / statistics.median(seconds[key]) / 1e9 for key in contenders}

    def smm_on(self, threads: int) -> Contender:
        """Return smm as a user calls it, with a plan."""
        plan = smm.plan_stack(self.a, self.b, self.c, self.stack)

        def multiply(c: Blocks) -> None:
            os.environ["SMM_NUM_THREADS"] = str(threads)
            plan(self.a, self.b, c)

        return multiply


def _time_one_turn(call: Callable[[], object]) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS_PER_TURN or not calls:
        call()
        calls += 1
    return elapsed / calls


def _thread_counts(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    count = click.IntRange(min=1)
    return sorted({count(word, parameter, context) for word in text.split(",")})


@click.command()
@click.argument("cubes", nargs=-1, type=click.IntRange(1, 128))
@click.option("--threads", default="1,2,4,8,16", show_default=True, callback=_thread_counts)
@click.option("--rounds", default=15, show_default=True, type=click.IntRange(min=1))
def main(cubes: tuple[int, ...], threads: list[int], rounds: int) -> None:
    """Print GFLOP/s on the standard workload for each of CUBES and each number of threads."""
    # The pool of threads takes its size from the first call that needs it.
    os.environ["SMM_NUM_THREADS"] = str(threads[-1])
    click.echo(f"# {CpuDevice().describe()}; {core_count()} cores available")
    click.echo(f"{'threads':<12}" + "".join(f"{count:>9}" for count in threads))
    results = []
    for size in cubes or CUBES:
        case = Case(size)
        speeds = case.race({count: case.smm_on(count) for count in reversed(threads)}, rounds)
        click.echo(f"{case.name:<12}" + "".join(f"{speeds[count]:9.1f}" for count in threads))
        results.append(speeds)
    gains = (statistics.geometric_mean(r[n] / r[threads[0]] for r in results) for n in threads)
    click.echo(f"{'speed-up':<12}" + "".join(f"{gain:9.2f}" for gain in gains))


if __name__ == "__main__":
    main()
