"""Tuning many problems at once, so that the compilers always have work, within a budget."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from smm._autotune.judging import Judge, OutOfTimeError
from smm._autotune.search import Search
from smm._bench.trials import Bench, Case, Trial
from smm._core.threads import worker_count
from smm._stacks.kernels.catalogue import all_guesses, from_settings, to_settings
from smm._stacks.kernels.family import Kernel
from smm._stacks.problem import Problem
from smm._stacks.selection.choice import selector
from smm._stacks.selection.tables import Table, Tuned, add_to_table, own_table

_BORROWED = 4
_ACTIVE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Finding:
    """What tuning one problem came to."""

    problem: Problem
    tuned: Tuned | None
    """None if no kernel gave the right answer."""
    gflops_before: float | None
    tried: int
    rejected: Mapping[Kernel, str]


class _Tuning:
    """One problem's search, and the generation that it waits for."""

    def __init__(self, bench: Bench, case: Case, starts: list[Kernel], deadline: float) -> None:
        self.case, self.incumbent, self.footprint = case, starts[0], bench.footprint(case)
        self.judge = Judge(Trial(bench, case), deadline)
        self.search = Search(starts, self.judge)
        self.generation = self.search.next_generation()


class Tuner:
    """Tunes cases into one table. Each result is saved as it comes, and on an interrupt."""

    def __init__(self, bench: Bench, table: Path) -> None:
        self._bench, self._device, self._table = bench, bench.device, table
        self._saved = dict(own_table(table, self._device.model).entries)
        self._active: list[_Tuning] = []
        self._batch_size = worker_count() * self._device.compiler.bundle

    def is_finished(self, case: Case) -> bool:
        """Tell whether the table has a usable entry from a whole search."""
        tuned = self._saved.get(case.problem)
        return bool(tuned and tuned.finished and self._saved_kernel(case.problem))

    def reopen(self, cases: Iterable[Case]) -> None:
        """Mark these cases' entries as unfinished, so that this run and later ones search them."""
        problems = {case.problem for case in cases} & self._saved.keys()
        entries = {problem: replace(self._saved[problem], finished=False) for problem in problems}
        self._save(entries)

    def _save(self, entries: Mapping[Problem, Tuned]) -> None:
        if entries:
            add_to_table(self._table, Table(self._device.model, self._device.target.arch, entries))
            self._saved.update(entries)

    def run(
        self, cases: Sequence[Case], report: Callable[[Finding], None], budget: float = math.inf
    ) -> None:
        self._report = report
        self._waiting, self._deadline = deque(cases), time.monotonic() + budget
        try:
            with suppress(OutOfTimeError), ThreadPoolExecutor(1) as background:
                self._search_all(background)
        finally:
            self._conclude(
                [tuning for tuning in self._active if tuning.search.best], finished=False
            )

    def _search_all(self, background: ThreadPoolExecutor) -> None:
        """A GPU times one batch while the next compiles. A CPU needs its cores for timing."""
        compiling: deque[tuple[list[_Tuning], Future[None]]] = deque()
        while self._waiting or self._active:
            if time.monotonic() > self._deadline:
                return
            batch = self._next_batch([tuning for tunings, _ in compiling for tuning in tunings])
            if batch:
                sources = [
                    self._bench.source(tuning.case, k)
                    for tuning in batch
                    for k in tuning.generation
                ]
                build = self._device.compiler.build_ahead
                compiling.append((batch, background.submit(build, sources, self._deadline)))
            if len(compiling) > 1 or not batch or self._device.is_host:
                tunings, compiled = compiling.popleft()
                compiled.result()
                for tuning in tunings:
                    tuning.search.measure_generation(tuning.generation)
                    tuning.generation = tuning.search.next_generation()
                self._conclude(
                    [tuning for tuning in tunings if not tuning.generation], finished=True
                )

    def _next_batch(self, busy: list[_Tuning]) -> list[_Tuning]:
        """Return the idle tunings, with new ones until their generations fill the compilers."""
        batch = [tuning for tuning in self._active if tuning not in busy]
        kernels = sum(len(tuning.generation) for tuning in batch)
        room = _ACTIVE_BYTES - sum(tuning.footprint for tuning in self._active)
        admitted: list[tuple[Case, list[Kernel]]] = []
        while self._waiting and kernels < self._batch_size:
            footprint = self._bench.footprint(self._waiting[0])
            if footprint > room and (self._active or admitted):
                break
            case = self._waiting.popleft()
            self._bench.pool(case.problem.dtype)
            admitted.append((case, self._starts(case.problem)))
            kernels, room = kernels + len(admitted[-1][1]), room - footprint

        def start(case: Case, starts: list[Kernel]) -> _Tuning:
            return _Tuning(self._bench, case, starts, self._deadline)

        with threadpool_limits(1), ThreadPoolExecutor(worker_count()) as threads:
            started = list(threads.map(lambda each: start(*each), admitted))
        self._active += started
        return batch + started

    def _starts(self, problem: Problem) -> list[Kernel]:
        """Return the incumbent, the winners of neighbours and the other schedule, and guesses."""
        target = self._device.target
        known = selector(target, self._device.model)
        twin = known.choose(replace(problem, deterministic=not problem.deterministic)).kernel
        starts = [
            self._saved_kernel(problem) or known.choose(problem).kernel,
            *known.predictor.proposals(problem, target)[:_BORROWED],
            Kernel.if_fit(problem, target, twin.parameters),
            *all_guesses(problem, target),
        ]
        return [kernel for kernel in starts if kernel]

    def _saved_kernel(self, problem: Problem) -> Kernel | None:
        tuned = self._saved.get(problem)
        return from_settings(tuned.settings, problem, self._device.target) if tuned else None

    def _conclude(self, tunings: list[_Tuning], *, finished: bool) -> None:
        device, findings = self._device, []
        for tuning in tunings:
            tuned = before = None
            if best := tuning.search.best:
                winner, gflops, before = tuning.judge.decide(tuning.incumbent, best)
                settings = to_settings(winner.parameters)
                tuned = Tuned(settings, gflops, device.compiler.version, finished)
            problem = tuning.case.problem
            findings.append(
                Finding(problem, tuned, before, tuning.judge.tried, tuning.judge.rejected)
            )
        self._save({each.problem: each.tuned for each in findings if each.tuned})
        self._active = [tuning for tuning in self._active if tuning not in tunings]
        for finding in findings:
            self._report(finding)
