"""Checking and timing many cases: compiling and checking on all cores, timing one at a time."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from threadpoolctl import threadpool_limits

from smm._bench.measuring import Method
from smm._bench.trials import Bench, Case, Contender, Trial
from smm._core.errors import SmmError
from smm._core.threads import worker_count
from smm._stacks.kernels.catalogue import to_settings
from smm._stacks.problem import Problem
from smm._stacks.selection.choice import Choice, selector

_GROUP_BYTES = 2 * 2**30

Baseline = Callable[[Trial], Contender]


@dataclass(frozen=True)
class Outcome:
    """How one contender did. Only a right answer has a speed."""

    max_error: float | None = None
    """None if it could not be run."""
    failure: str | None = None
    seconds: float | None = None
    host_seconds: float | None = None
    gflops: float | None = None
    gbytes_per_second: float | None = None

    @property
    def ok(self) -> bool:
        return self.gflops is not None


@dataclass(frozen=True)
class Result:
    """All that a sweep learns of one case."""

    problem: Problem
    source: str
    parameters: Mapping[str, Any]
    outcome: Outcome
    entries: int | None = None
    plan_seconds: float | None = None
    baselines: Mapping[str, Outcome] = field(default_factory=dict)


def sweep(
    bench: Bench, cases: Sequence[Case], method: Method, baselines: Mapping[str, Baseline]
) -> Iterator[Result]:
    """Yield each case's result, in order. A failure ends only its own case."""
    device = bench.device
    for group in _groups(bench, cases):
        known = selector(device.target, device.model)
        choices = [known.choose(case.problem) for case in group]
        kernels = [choice.kernel for choice in choices]
        device.compiler.build_ahead(list(map(bench.source, group, kernels)))
        for case in group:
            bench.pool(case.problem.dtype)
        with threadpool_limits(1), ThreadPoolExecutor(worker_count()) as threads:
            checked = list(threads.map(_check, [bench] * len(group), group, choices))
        for choice, (trial, outcome) in zip(choices, checked, strict=True):
            kernel = choice.kernel
            result = Result(kernel.problem, choice.source, to_settings(kernel.parameters), outcome)
            yield _time_all(result, trial, choice, method, baselines) if trial else result


def _groups(bench: Bench, cases: Sequence[Case]) -> Iterator[list[Case]]:
    """Split the cases into groups that keep the compilers busy and fit in memory."""
    most = worker_count() * max(2, bench.device.compiler.bundle)
    group: list[Case] = []
    total = 0
    for case in cases:
        needed = bench.footprint(case)
        if group and (len(group) == most or total + needed > _GROUP_BYTES):
            yield group
            group, total = [], 0
        group.append(case)
        total += needed
    if group:
        yield group


def _check(bench: Bench, case: Case, choice: Choice) -> tuple[Trial | None, Outcome]:
    """Return the trial too if the kernel's answer is right."""
    try:
        trial = Trial(bench, case)
        verdict = trial.check(trial.as_users_do(choice))
    except SmmError as error:
        return None, Outcome(failure=str(error))
    return trial if verdict.ok else None, Outcome(verdict.max_error)


def _time_all(
    result: Result, trial: Trial, choice: Choice, method: Method, baselines: Mapping[str, Baseline]
) -> Result:
    try:
        start = time.perf_counter()
        contender = trial.as_users_do(choice)
        plan_seconds = time.perf_counter() - start
        outcome = _time(trial, contender, method, result.outcome.max_error)
    except SmmError as error:
        return dataclasses.replace(result, outcome=Outcome(failure=str(error)))
    return dataclasses.replace(
        result,
        outcome=outcome,
        entries=len(trial.workload.stack),
        plan_seconds=None if trial.problem.dbcsr else plan_seconds,
        baselines={name: _try_baseline(trial, each, method) for name, each in baselines.items()},
    )


def _try_baseline(trial: Trial, baseline: Baseline, method: Method) -> Outcome:
    try:
        contender = baseline(trial)
        ok, max_error = trial.check(contender)
        return _time(trial, contender, method, max_error) if ok else Outcome(max_error)
    except (SmmError, RuntimeError, MemoryError) as error:  # PyTorch raises the last two.
        return Outcome(failure=str(error))


def _time(trial: Trial, contender: Contender, method: Method, max_error: float | None) -> Outcome:
    seconds, host_seconds = method.time(trial.device, contender.call)
    gflops, gbytes = trial.flops / seconds / 1e9, trial.requested_bytes / seconds / 1e9
    return Outcome(max_error, None, seconds, host_seconds, gflops, gbytes)
